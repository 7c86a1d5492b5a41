// Stochastic rounding, for a float and a uint32_t or for vectors of them.
#pragma once

#include "core/half.h"

namespace opreg::optimizers {

// Random bits for one element, from its row's key and its column. They do not depend on how
// elements are grouped into vectors or threads.
template <class Bits>
OPREG_INLINE Bits noise_at(uint64_t key, Bits column) {
  Bits x = column + static_cast<uint32_t>(key);
  x = (x ^ x >> 16) * 0x85ebca6bu ^ static_cast<uint32_t>(key >> 32);
  return (x ^ x >> 13) * 0xc2b2ae35u;
}

// The bits for the same element's next tensor.
template <class Bits>
OPREG_INLINE Bits next_noise(Bits noise) {
  return noise << 11 | noise >> 21;
}

// One of the two neighbours of `x` that the narrow type holds, chosen by the high bits of `noise`
// so that the mean is `x`.
template <class V, class Bits>
OPREG_INLINE V round_randomly(V x, Bits noise, Tag<BFloat16>) {
  return x == x ? bit_cast<V>((bit_cast<Bits>(x) + (noise >> 16)) & 0xffff0000u) : x;
}

template <class V, class Bits>
OPREG_INLINE V round_randomly(V x, Bits noise, Tag<Float16>) {
  const Bits sign = bit_cast<Bits>(x) & 0x80000000u;
  const V size = bit_cast<V>(bit_cast<Bits>(x) ^ sign);
  // Subnormals are spaced like the lowest normal numbers, so they are rounded among those.
  const V lift = size < 0x1p-14f ? V{} + 0x1p-14f : V{};
  const V rounded = bit_cast<V>((bit_cast<Bits>(size + lift) + (noise >> 19)) & ~0x1fffu) - lift;
  return x == x ? bit_cast<V>(bit_cast<Bits>(rounded) | sign) : x;
}

}  // namespace opreg::optimizers
