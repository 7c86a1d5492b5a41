// Softmax over contiguous rows, on one thread. Outputs may be inputs.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

template <class T>
struct SoftmaxKernels {
  void (*forward)(T* y, const T* x, int64_t rows, int64_t width);
  void (*backward)(T* dx, const T* y, const T* dy, int64_t rows, int64_t width);
};
OPREG_DECLARE_SIMD(SoftmaxKernels<float>);
OPREG_DECLARE_SIMD(SoftmaxKernels<double>);

}  // namespace opreg
