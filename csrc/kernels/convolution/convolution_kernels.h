// The single-threaded, per-instruction-set half of convolution.h.
#pragma once

#include "core/isa.h"
#include "kernels/gemm/gemm.h"

namespace opreg {

// A matrix product whose A is never built: A(i, j) is a[a_rows[i] + a_columns[j]]. With windows for
// rows and taps for columns it is a convolution, and the other way round a filter's gradient.
template <class T>
struct GatheredProduct {
  int64_t m, n, k;  // n is at most one panel.
  const T* a;
  const int64_t *a_rows, *a_columns;
  const T* b;  // Row-major, with rows padded to whole vectors.
  T* c;
  int64_t c_stride;
  const int64_t* c_rows = nullptr;  // Which row of C each row of the product is, if not its own.
  const T* bias = nullptr;          // n values.
  bool accumulate = false;
};

template <class T>
struct ConvolutionKernels {
  int lanes, panel;
  void (*multiply)(const GatheredProduct<T>& product);
  // Into row-major order. `from` may have any strides, but is read fastest if one of them is 1.
  void (*copy)(T* to, int64_t stride, MatrixView<T> from, int64_t rows, int64_t columns);
};
OPREG_DECLARE_SIMD(ConvolutionKernels<float>);
OPREG_DECLARE_SIMD(ConvolutionKernels<double>);

}  // namespace opreg
