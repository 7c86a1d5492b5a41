// Resizing as one sparse linear map for each axis, in float and double. Threaded, with the same
// bits at any thread count.
#pragma once

#include <vector>

#include "core/shape.h"

namespace opreg {

// Output `o` is the sum of terms `ends[o - 1]` up to `ends[o]`.
struct AxisMap {
  struct Term {
    int64_t source;
    double weight;
  };
  int axis;
  int64_t inputs;
  std::vector<Term> terms = {};
  std::vector<int64_t> ends = {};

  int64_t outputs() const { return static_cast<int64_t>(ends.size()); }
  int64_t begin(int64_t o) const { return o == 0 ? 0 : ends[o - 1]; }
  void end_output() { ends.push_back(static_cast<int64_t>(terms.size())); }
  AxisMap adjoint() const;
};

// `shape` is that of `x`. Neither tensor may be empty, and no axis may have two maps.
template <class T>
void resample(const Shape& shape, const std::vector<AxisMap>& maps, const T* x, T* y);

}  // namespace opreg
