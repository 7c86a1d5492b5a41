// Choosing the greatest or least few of a line of elements.
#pragma once

#include "core/operator.h"

namespace opreg {

// Unsigned integers that are in the same order as the values, so that one sort serves every type.
template <class T>
uint64_t order_key(T x) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  if constexpr (std::is_integral_v<T>) {
    return static_cast<uint64_t>(x) ^ (std::is_signed_v<T> ? kSign : 0);
  } else {
    const auto bits = bit_cast<uint64_t>(x + 0.0);  // Adding 0 makes the two zeros alike.
    return x != x ? UINT64_MAX : bits ^ (static_cast<int64_t>(bits) >> 63 | kSign);
  }
}

struct Candidate {
  uint64_t key;
  int64_t position;

  bool operator<(const Candidate& other) const {
    return key != other.key ? key > other.key : position < other.position;
  }
};

// Leaves the best `k` of a line, in order, at the start of `pool`, which has room for 2k. Whenever
// the pool fills, its worse half goes, and later elements must beat what is left to get in.
template <class T>
void select_best(Candidate* pool, int64_t k, const T* x, int64_t length, int64_t stride,
                 bool largest) {
  const uint64_t flip = largest ? 0 : UINT64_MAX;
  int64_t size = 0;
  for (int64_t at = 0; at < length; ++at) {
    if (at >= 2 * k) {
      const T bar = x[pool[k - 1].position * stride];
      while (at < length && (flip ? x[at * stride] >= bar : x[at * stride] <= bar)) ++at;
      if (at == length) break;
    }
    pool[size++] = {order_key(x[at * stride]) ^ flip, at};
    if (size < 2 * k) continue;
    std::nth_element(pool, pool + k - 1, pool + size);
    size = k;
  }
  std::nth_element(pool, pool + k - 1, pool + size);
  std::sort(pool, pool + k);
}

}  // namespace opreg
