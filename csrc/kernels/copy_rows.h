// The inner loop of StridedCopy for short contiguous rows, where calls of memcpy fall behind.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

struct CopyKernels {
  static constexpr int64_t kLeastBytes = 64;
  void (*rows)(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t count,
               int64_t bytes);
};
OPREG_DECLARE_SIMD(CopyKernels);

}  // namespace opreg
