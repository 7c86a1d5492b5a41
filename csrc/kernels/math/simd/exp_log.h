// exp and log on vectors of floats or of doubles, within 2 ulp.
#pragma once

#include "core/vec.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr double kLn2 = 0.6931471805599453;

// What differs between the two types. Adding kRounder leaves the nearest integer in the low bits.
// ln 2 is in two parts, the first short enough that its products with exponents are exact. Beyond
// kExpLimit either way, exp is 0 or infinite.
template <class V>
struct Format;

template <>
struct Format<Floats> {
  using Bits = UInt32s;
  static constexpr int kWidth = 32, kFraction = 23, kBias = 127;
  static constexpr float kWhole = 0x1p23f, kRounder = 0x1.8p23f, kLeastNormal = 0x1p-126f;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f, kExpLimit = 104;
};

template <>
struct Format<Doubles> {
  using Bits = Of<uint64_t>;
  static constexpr int kWidth = 64, kFraction = 52, kBias = 1023;
  static constexpr double kWhole = 0x1p52, kRounder = 0x1.8p52, kLeastNormal = 0x1p-1022;
  static constexpr double kLn2High = 0x1.62e42fefp-1, kLn2Low = 0x1.473de6af278edp-34,
                          kExpLimit = 746;
};

template <class V>
OPREG_INLINE typename Format<V>::Bits bits(V x) {
  return (typename Format<V>::Bits)x;
}

// `x`, rounded to V's type, in every lane.
template <class V>
OPREG_INLINE V all(double x) {
  return splat(static_cast<decltype(+V{}[0])>(x));
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum of Coefficient(k) x^k by Horner's rule, with as many terms as V's type needs.
template <double (*Coefficient)(int), int FloatTerms, int DoubleTerms, int K = 0, class V>
OPREG_INLINE V series(V x) {
  constexpr double kCoefficient = Coefficient(K);
  if constexpr (K + 1 == (__is_same(V, Floats) ? FloatTerms : DoubleTerms)) {
    return all<V>(kCoefficient);
  } else {
    return series<Coefficient, FloatTerms, DoubleTerms, K + 1>(x) * x + all<V>(kCoefficient);
  }
}

// The series of exp(x), and of 2 atanh(x) / x in x^2, each from its term `First` on.
template <int First>
constexpr double exp_term(int k) {
  return 1 / factorial(First + k);
}

template <int First>
constexpr double atanh_term(int k) {
  return 2. / (2 * (First + k) + 1);
}

// x as n ln(2) + high + low, with n whole, `high` exact, and |high + low| <= ln(2) / 2.
template <class V>
struct Octaves {
  using F = Format<V>;
  V n, high, low;

  OPREG_INLINE explicit Octaves(V x) {
    x = min(splat(F::kExpLimit), max(splat(-F::kExpLimit), x));  // In this order NaN survives.
    n = x * all<V>(1 / kLn2) + F::kRounder - F::kRounder;
    high = x - n * F::kLn2High;
    low = n * -F::kLn2Low;
  }

  // y 2^n.
  OPREG_INLINE V scale(V y) const {
#ifdef __AVX512F__
    if constexpr (__is_same(V, Floats)) return _mm512_scalef_ps(y, n);
    if constexpr (__is_same(V, Doubles)) return _mm512_scalef_pd(y, n);
#else
    // Two factors, so that results overflow and turn subnormal where they should.
    const V bias = splat(F::kRounder + F::kBias), first = n / 2 + bias;
    const V second = n - (first - bias) + bias;
    return y * (V)(bits(first) << F::kFraction) * (V)(bits(second) << F::kFraction);
#endif
  }
};

template <class V>
OPREG_INLINE V exp(V x) {
  const Octaves<V> parts(x);
  return parts.scale(series<exp_term<0>, 8, 14>(parts.high + parts.low));
}

// A positive, finite x as 2^e (1 + f), with 1 + f in [1/sqrt(2), sqrt(2)).
template <class V>
struct Factored {
  using F = Format<V>;
  V e, f;

  OPREG_INLINE explicit Factored(V x) {
    const auto subnormal = x < F::kLeastNormal;
    const auto least = bits(all<V>(0.7071067811865476));
    const auto offset = bits(subnormal ? x * F::kWhole : x) + (bits(all<V>(1)) - least);
    const auto exponent = offset >> F::kFraction;
    e = (V)(exponent | bits(splat(F::kWhole))) - (F::kWhole + F::kBias);
    e = subnormal ? e - F::kFraction : e;
    f = (V)((offset & (bits(splat(F::kLeastNormal)) - 1)) + least) - 1;
  }
};

// log(1 + f) = 2 atanh(s), with s = f / (f + 2).
template <class V>
OPREG_INLINE V log(V x) {
  const auto [e, f] = Factored<V>(x);
  const V s = f / (f + 2), s2 = s * s;
  // 2s = f - sf, which keeps the division's rounding out of the leading term.
  const V tail = s * (s2 * series<atanh_term<1>, 4, 10>(s2) - f);
  const V result = e * Format<V>::kLn2High + (f + (tail + e * Format<V>::kLn2Low));
  const V not_positive = x == 0 ? all<V>(-kInfinity) : all<V>(__builtin_nan(""));
  return x > 0 ? (x < kInfinity ? result : x) : not_positive;
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
