// Vectorized conversions between float and the half types, on one thread.
#pragma once

#include <cstdint>

#include "core/half.h"
#include "core/isa.h"

namespace opreg {

struct HalfKernels {
  void (*widen_float16)(float* to, const Float16* from, int64_t count);
  void (*widen_bfloat16)(float* to, const BFloat16* from, int64_t count);
  void (*narrow_float16)(Float16* to, const float* from, int64_t count);
  void (*narrow_bfloat16)(BFloat16* to, const float* from, int64_t count);
};
OPREG_DECLARE_SIMD(HalfKernels);

}  // namespace opreg
