// Resizing as one sparse linear map for each axis, in float and double. Threaded, with the same
// bits at any thread count.
#pragma once

#include <vector>

#include "core/shape.h"
#include "kernels/image/resample_kernels.h"

namespace opreg {

// Output `o` is the sum of terms `starts[o]` up to `starts[o + 1]`.
struct AxisMap {
  int axis;
  int64_t inputs;
  std::vector<RowTerm> terms = {};
  Ints starts = {0};

  int64_t outputs() const { return static_cast<int64_t>(starts.size()) - 1; }
  void end_output() { starts.push_back(static_cast<int64_t>(terms.size())); }
  AxisMap adjoint() const;
};

// `shape` is that of `x`. Neither tensor may be empty, and no axis may have two maps.
template <class T>
void resample(const Shape& shape, const std::vector<AxisMap>& maps, const T* x, T* y);

}  // namespace opreg
