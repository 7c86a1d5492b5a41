// The single-threaded, per-instruction-set half of resample.h.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

struct RowTerm {
  int64_t source;
  double weight;
};

template <class T>
struct ResampleKernels {
  // Rows [begin, end) of `y`. Row `o` is the weighted sum of the rows of `x` in terms `starts[o]`
  // up to `starts[o + 1]`.
  void (*combine_rows)(const RowTerm* terms, const int64_t* starts, int64_t begin, int64_t end,
                       int64_t width, const T* x, T* y);
};
OPREG_DECLARE_SIMD(ResampleKernels<float>);
OPREG_DECLARE_SIMD(ResampleKernels<double>);

}  // namespace opreg
