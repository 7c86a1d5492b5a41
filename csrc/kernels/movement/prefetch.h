// Asking for scattered rows ahead of their use.
#pragma once

#include <cstdint>

#include "core/tuning.h"

namespace opreg {

// Into the second-level cache, which can wait on several times as many misses as the first. That
// makes a lookup in a large table about 1.7 times as fast on Zen 4. `bytes` is positive.
OPREG_INLINE void prefetch_bytes(const char* start, int64_t bytes) {
  constexpr int kRead = 0, kSecondLevel = 2;
  const char* last = start + bytes - 1;
  for (; start < last; start += tuning::kCacheLine) __builtin_prefetch(start, kRead, kSecondLevel);
  __builtin_prefetch(last, kRead, kSecondLevel);
}

}  // namespace opreg
