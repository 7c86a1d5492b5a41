// Powers of magnitudes, on one thread.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

template <class T>
struct PowerKernels {
  // y = factor * |base|^exponent. `factor` may be null for 1, and y may be either input.
  void (*scale_by_power)(T* y, const T* factor, const T* base, T exponent, int64_t count);
};
OPREG_DECLARE_SIMD(PowerKernels<float>);
OPREG_DECLARE_SIMD(PowerKernels<double>);

}  // namespace opreg
