// The two 16-bit float formats. They are storage only: arithmetic happens in float.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

OPREG_INLINE float to_float(float x) { return x; }

OPREG_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

OPREG_INLINE float to_float(Float16 x) {
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16;
  const uint32_t magnitude = x.bits & 0x7fffu;
  uint32_t bits = (magnitude << 13) + (112u << 23);  // The exponent biases differ by 112.
  if (magnitude >= 0x7c00u) bits |= 0x7f800000u;
  if (magnitude < 0x0400u) bits = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return bit_cast<float>(sign | bits);
}

// Rounds to nearest, ties to even.
template <class T>
OPREG_INLINE T from_float(float x) {
  return static_cast<T>(x);
}

template <>
OPREG_INLINE BFloat16 from_float<BFloat16>(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  if (x != x) return {static_cast<uint16_t>(bits >> 16 | 0x40u)};
  return {static_cast<uint16_t>((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
}

template <>
OPREG_INLINE Float16 from_float<Float16>(float x) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u;
  const uint32_t magnitude = bit_cast<uint32_t>(x) & 0x7fffffffu;
  uint32_t bits = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  if (magnitude >= 143u << 23) bits = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  // Floats near 0.5 are spaced like float16 subnormals, so the addition does the rounding.
  if (magnitude < 113u << 23) bits = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ffu;
  return {static_cast<uint16_t>(sign | bits)};
}

}  // namespace opreg
