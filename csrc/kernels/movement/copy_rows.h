// Copying contiguous rows, on one thread. For short ones, calls of memcpy fall behind a loop.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

struct CopyKernels {
  // A row is at least a vector long.
  void (*rows)(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t count,
               int64_t bytes);
};
OPREG_DECLARE_SIMD(CopyKernels);

// Strides are in bytes.
void copy_rows(void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t count,
               int64_t bytes);

}  // namespace opreg
