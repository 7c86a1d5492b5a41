// A view of int32 or int64 values, so that kernels need not be built once for each.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg {

struct Indices {
  const void* data = nullptr;
  int64_t size = 0;
  bool wide = true;

  OPREG_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// The position of the first value outside [0, limit), or `indices.size`.
int64_t find_out_of_range(Indices indices, int64_t limit);

}  // namespace opreg
