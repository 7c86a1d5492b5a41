// The single-threaded, per-instruction-set half of resample.h.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

struct RowTerm {
  int64_t source;
  double weight;
};

// Weighted sums of rows that are `width` long. Sum `o` has terms `starts[o]` up to `starts[o + 1]`.
struct RowSums {
  const RowTerm* terms;
  const int64_t* starts;
  int64_t count, width;
};

template <class T>
struct ResampleKernels {
  // Rows [begin, end) of `y`. Row `o` is the weighted sum of the rows of `x` in terms `starts[o]`
  // up to `starts[o + 1]`.
  void (*combine_rows)(const RowTerm* terms, const int64_t* starts, int64_t begin, int64_t end,
                       int64_t width, const T* x, T* y);
  // The same for short rows with many terms, which are summed in registers.
  void (*collect)(const RowSums&, const T* x, int64_t x_stride, T* y, int64_t y_stride);
  // Its adjoint, added to `dx`.
  void (*spread)(const RowSums&, const T* dy, int64_t dy_stride, T* dx, int64_t dx_stride);
};
OPREG_DECLARE_SIMD(ResampleKernels<float>);
OPREG_DECLARE_SIMD(ResampleKernels<double>);

}  // namespace opreg
