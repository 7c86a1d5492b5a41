// exp and log on vectors. Floats are within 2 ulp; doubles go lane by lane through libm.
#pragma once

#include "core/vec.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// ln 2 in two parts, the first short enough that its products with exponents are exact.
inline constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

// Horner's rule, from the constant term up.
template <class V, class T, class... Ts>
OPREG_INLINE V polynomial(V x, T constant, Ts... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return polynomial(x, higher...) * x + constant;
  }
}

// exp(x) = 2^n exp(r), with |r| <= ln(2) / 2.
OPREG_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  x = min(splat(89.f), max(splat(-104.f), x));  // In this order NaN survives.
  const Floats shifted = x * 0x1.715476p0f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  const Floats series =
      polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
#ifdef __AVX512F__
  return _mm512_scalef_ps(series, n);
#else
  // Two factors, so that results overflow and turn subnormal where they should.
  const auto exponent = (Int32s)((UInt32s)shifted - bit_cast<uint32_t>(kRounder));
  const auto power_of_two = [](Int32s e) { return (Floats)(((UInt32s)e + 127) << 23); };
  return series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
#endif
}

// log(x) = e ln(2) + 2 atanh(s), with x = 2^e m, m in [1/sqrt(2), sqrt(2)), s = (m - 1) / (m + 1).
OPREG_INLINE Floats log(Floats x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  constexpr float kInfinity = __builtin_inff();
  const Int32s subnormal = x < 0x1p-126f;
  const UInt32s offset = (UInt32s)(subnormal ? x * 0x1p23f : x) - kSqrtHalf;
  const Floats e = __builtin_convertvector(((Int32s)offset >> 23) - (subnormal & 23), Floats);
  const Floats f = (Floats)((offset & 0x7fffff) + kSqrtHalf) - 1.f;
  const Floats s = f / (f + 2.f), s2 = s * s;
  // 2s = f - sf, which keeps the division's rounding out of the leading term.
  const Floats tail = s * (s2 * polynomial(s2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9) - f);
  const Floats result = e * kLn2High + (f + (tail + e * kLn2Low));
  const Floats not_positive = x == 0.f ? splat(-kInfinity) : splat(__builtin_nanf(""));
  return x > 0.f ? (x < kInfinity ? result : x) : not_positive;
}

OPREG_INLINE Doubles exp(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_exp(x[i]);
  return x;
}

OPREG_INLINE Doubles log(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_log(x[i]);
  return x;
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
