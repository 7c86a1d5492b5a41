// Counter-based random numbers. Element i's draw depends on the key and on i alone, so a result
// is the same at any thread count.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg {

// The output function of SplitMix64 (Steele, Lea and Flood 2014).
OPREG_INLINE uint64_t mix_bits(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

struct RandomStream {
  uint64_t key;

  OPREG_INLINE uint64_t bits(uint64_t i) const {
    return mix_bits(key + (i + 1) * 0x9e3779b97f4a7c15u);
  }
  // In [0, 1).
  OPREG_INLINE double uniform(uint64_t i) const {
    return static_cast<double>(static_cast<int64_t>(bits(i) >> 11)) * 0x1p-53;
  }
  // An unrelated stream, one for each `i`.
  OPREG_INLINE RandomStream fork(uint64_t i) const { return {mix_bits(~bits(i))}; }
};

}  // namespace opreg
