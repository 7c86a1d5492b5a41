// The rest of <cmath> on vectors of floats or of doubles, built on exp and log. Each is within a
// few ulp, and treats infinities and NaN as libm does.
#pragma once

#include "kernels/math/simd/exp_log.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// As many doubles as Floats has lanes. Only arithmetic on these compiles to vector code.
using WideFloats = VectorOf<double, kLanes<float>>::type;

inline constexpr double kHalfPi = 1.5707963267948966;

template <class V>
OPREG_INLINE V copysign(V magnitude, V sign) {
  return (V)(bits(abs(magnitude)) | (bits(sign) & bits(-V{})));
}

#if defined(__AVX512F__)
OPREG_INLINE Floats rint(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
OPREG_INLINE Doubles rint(Doubles x) { return _mm512_roundscale_pd(x, _MM_FROUND_TO_NEAREST_INT); }
OPREG_INLINE Floats floor(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
OPREG_INLINE Doubles floor(Doubles x) { return _mm512_roundscale_pd(x, _MM_FROUND_TO_NEG_INF); }
#elif defined(__AVX2__)
OPREG_INLINE Floats rint(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
OPREG_INLINE Doubles rint(Doubles x) { return _mm256_round_pd(x, _MM_FROUND_TO_NEAREST_INT); }
OPREG_INLINE Floats floor(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF); }
OPREG_INLINE Doubles floor(Doubles x) { return _mm256_round_pd(x, _MM_FROUND_TO_NEG_INF); }
#else
// From kWhole up numbers have no fraction, so adding it rounds, ties to even.
template <class V>
OPREG_INLINE V rint(V x) {
  constexpr auto kWhole = Format<V>::kWhole;
  return abs(x) < kWhole ? copysign(abs(x) + kWhole - kWhole, x) : x;
}

template <class V>
OPREG_INLINE V floor(V x) {
  const V nearest = rint(x);
  return nearest > x ? nearest - 1 : nearest;
}
#endif

template <class V>
OPREG_INLINE V ceil(V x) {
  return -floor(-x);
}

template <class V>
OPREG_INLINE V expm1(V x) {
  return abs(x) < 0.7f ? x + x * x * series<exp_term<2>, 8, 16>(x) : exp(x) - 1;
}

// The second term gives back what rounding 1 + x lost.
template <class V>
OPREG_INLINE V log1p(V x) {
  const V sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log(sum) + (lost == lost ? lost : V{});
}

template <class V>
OPREG_INLINE V cbrt(V x) {
  const V third = all<V>(1. / 3), guess = exp(log(abs(x)) * third);
  const V refined = guess + (abs(x) / (guess * guess) - guess) * third;
  return refined == refined ? copysign(refined, x) : x;
}

// A number, and what rounding it lost.
template <class V>
struct Extended {
  V high, low;
};

// y log(x) for a positive, finite x. The logarithm needs extra precision, since y magnifies its
// error. Floats get that from doubles.
OPREG_INLINE Extended<Floats> times_log(Floats y, Floats x) {
  const Factored<Floats> parts(x);
  const auto f = __builtin_convertvector(parts.f, WideFloats);
  const WideFloats s = f / (f + 2.), z = s * s;
  const WideFloats logarithm =
      __builtin_convertvector(parts.e, WideFloats) * kLn2 +
      s * (2. + z * (2. / 3 + z * (2. / 5 + z * (2. / 7 + z * (2. / 9 + z * (2. / 11))))));
  const WideFloats product = __builtin_convertvector(y, WideFloats) * logarithm;
  const auto high = __builtin_convertvector(product, Floats);
  return {high,
          __builtin_convertvector(product - __builtin_convertvector(high, WideFloats), Floats)};
}

template <int Digits>
OPREG_INLINE Doubles leading_bits(Doubles x) {
  return (Doubles)(bits(x) & (~uint64_t{0} << (53 - Digits)));
}

// Doubles get it from numbers so short that their products are exact, with or without fused
// multiply-adds. log(1 + f) = 2 atanh(s) + 2 atanh(d), where s is short and d is tiny.
OPREG_INLINE Extended<Doubles> times_log(Doubles y, Doubles x) {
  using F = Format<Doubles>;
  const auto [e, f] = Factored<Doubles>(x);
  const Doubles s = leading_bits<17>(f / (f + 2)), z = s * s, cube = 2 * s * z;
  const Doubles f_high = leading_bits<26>(f), third = leading_bits<26>(cube * (1. / 3));
  const Doubles d = (f - 2 * s - s * f_high - s * (f - f_high)) / (f + 2 - s * f);
  const Doubles rest = (cube - 3 * third + 2 * d * d * d) * (1. / 3) + 2 * d + e * F::kLn2Low +
                       s * z * z * series<atanh_term<2>, 0, 10>(z);
  const Doubles head = leading_bits<26>(e * F::kLn2High + 2 * s + third + rest);
  const Doubles tail = e * F::kLn2High - head + 2 * s + third + rest;

  y = min(splat(0x1p900), max(splat(-0x1p900), y));  // Keeps the parts finite.
  const Doubles y_high = leading_bits<26>(y), large = y_high * head;
  const Doubles small = (y - y_high) * head + y * tail, high = large + small;
  return {high, large - high + small};
}

// So close that a result which the type can hold, such as that of 3^2, comes out exact.
template <class V>
OPREG_INLINE V exp(Extended<V> x) {
  const Octaves<V> parts(x.high);
  const V low = parts.low + (abs(x.high) < Format<V>::kExpLimit ? x.low : V{});
  const V r = parts.high + low, first = 1 + parts.high, lost = 1 - first + parts.high;
  return parts.scale(first + (lost + low + r * r * series<exp_term<2>, 7, 13>(r)));
}

template <class V>
OPREG_INLINE V pow(V x, V y) {
  const V base = abs(x), one = all<V>(1);
  Extended<V> power = times_log(y, base);
  power.high = base < kInfinity ? power.high : y * base;
  power.high = base == 0 ? y * -kInfinity : power.high;
  V result = y == 0 ? one : exp(power);
  result = base == 1 ? (y == y ? one : x == 1 ? one : y) : result;
  const V fractional = base > 0 ? (base < kInfinity ? all<V>(__builtin_nan("")) : result) : result;
  const V negative_base = rint(y) == y ? (rint(y / 2) == y / 2 ? result : -result) : fractional;
  return copysign(one, x) < 0 ? negative_base : result;
}

template <class V>
OPREG_INLINE V tanh(V x) {
  const V grown = expm1(min(all<V>(40), 2 * abs(x)));
  return copysign(grown / (grown + 2), x);
}

// Both square exp(|x| / 2) where exp(|x|) would overflow before the result does.
template <class V>
OPREG_INLINE V sinh(V x) {
  const auto large = abs(x) > 80;
  const V grown = expm1(large ? abs(x) / 2 : abs(x));
  return copysign(grown / 2 * (large ? grown : 1 + 1 / (grown + 1)), x);
}

template <class V>
OPREG_INLINE V cosh(V x) {
  const auto large = abs(x) > 80;
  const V grown = exp(large ? abs(x) / 2 : abs(x));
  return large ? grown / 2 * grown : grown / 2 + 0.5f / grown;
}

template <class V>
OPREG_INLINE V asinh(V x) {
  const auto large = abs(x) > 0x1p60f;
  const V excess = large ? V{} : x * x / (1 + sqrt(1 + x * x));
  return copysign(log1p(abs(x) + excess) + (large ? all<V>(kLn2) : V{}), x);
}

template <class V>
OPREG_INLINE V acosh(V x) {
  const auto large = x > 0x1p60f;
  const V excess = large ? V{} : sqrt(x - 1) * sqrt(x + 1);
  return log1p(x - 1 + excess) + (large ? all<V>(kLn2) : V{});
}

template <class V>
OPREG_INLINE V atanh(V x) {
  return copysign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x);
}

// Fits of erfc(x) exp(x^2) / t in t - 1/2, with t = 2 / (2 + x), up to where erfc underflows: by
// least squares for floats, and at Chebyshev's nodes for doubles.
template <class V>
constexpr double erfc_term(int k) {
  constexpr double kOfFloats[] = {0.510791361,  0.687160969,  0.558943093,  0.145741358,
                                  -0.172023341, -0.102922648, 0.0973510072, 0.0462642945,
                                  -0.067481786, 0.0120546594};
  constexpr double kOfDoubles[] = {
      0.5107913526210115,   0.6871606844138107,    0.5589441851121102,   0.14576892602746458,
      -0.17208529511603682, -0.10366696107536648,  0.09889958590717411,  0.053586947348802545,
      -0.08487340923170664, -0.008799059505328761, 0.07396903268908732,  -0.03496922203482441,
      -0.04443375602484066, 0.06604423103587702,   -0.00922852833377858, -0.059846399137150876,
      0.06575952726063981,  0.0009500171376727861, -0.07659734631855797, 0.0799658201159692,
      0.0092131559130286,   -0.10216887660230456,  0.08004660226737213,  0.029082502714708046,
      -0.07488366140362163, 0.03179015701182507};
  return __is_same(V, Floats) ? kOfFloats[k] : kOfDoubles[k];
}

template <class V>
OPREG_INLINE V erfc(V x) {
  const V t = 2 / (2 + abs(x));
  const V tail = exp(-x * x) * t * series<erfc_term<V>, 10, 26>(t - 0.5f);
  return x < 0 ? 2 - tail : tail;
}

// These series are in -x^2, and those of sin and atan start at their second terms.
constexpr double erf_term(int k) { return 1.1283791670955126 / (factorial(k) * (2 * k + 1)); }
constexpr double sin_term(int k) { return 1 / factorial(2 * k + 3); }
constexpr double cos_term(int k) { return 1 / factorial(2 * k); }
constexpr double atan_term(int k) { return 1. / (2 * k + 3); }

template <class V>
OPREG_INLINE V erf(V x) {
  return abs(x) < 0.85f ? x * series<erf_term, 9, 16>(-x * x) : copysign(1 - erfc(abs(x)), x);
}

// x - n pi / 2, with pi in parts whose products with n are exact.
OPREG_INLINE Floats turned_back(Floats x, Floats n) {
  const auto wide = __builtin_convertvector(n, WideFloats);
  return __builtin_convertvector(
      __builtin_convertvector(x, WideFloats) - wide * 0x1.921fb544p0 - wide * 0x1.0b4611a626331p-34,
      Floats);
}

OPREG_INLINE Doubles turned_back(Doubles x, Doubles n) {
  return x - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2ep-69 -
         n * 0x1.b839a252049c1p-104;
}

template <class V>
struct Angle {
  using F = Format<V>;
  V sine, cosine;

  OPREG_INLINE explicit Angle(V x) {
    const V shifted = x * all<V>(1 / kHalfPi) + F::kRounder;
    const V r = turned_back(x, shifted - F::kRounder), z = -r * r;
    const V s = r + r * z * series<sin_term, 4, 8>(z), c = series<cos_term, 6, 9>(z);
    // The quadrant's two bits, as a number's sign and as whether it is 2 or 0.
    const auto quadrant = bits(shifted) << (F::kWidth - 2), sign = bits(-V{});
    const auto swap = (V)quadrant != 0;
    sine = (V)(bits(swap ? c : s) ^ (quadrant & sign));
    cosine = (V)(bits(swap ? s : c) ^ ((quadrant + (sign >> 1)) & sign));
  }
};

// Angles too large for the reduction above are rare, and go to libm.
template <class V>
OPREG_INLINE V with_large_angles(V result, V x, double (*exact)(double)) {
  const auto large = abs(x) > 0x1p17f;
  if (OPREG_UNLIKELY(reduce(large, [](auto a, auto b) { return a | b; }))) {
#pragma GCC unroll 1
    for (unsigned i = 0; i < sizeof(V) / sizeof(x[0]); ++i) {
      if (large[i]) result[i] = exact(x[i]);
    }
  }
  return result;
}

template <class V>
OPREG_INLINE V sin(V x) {
  return with_large_angles(Angle<V>(x).sine, x, [](double a) { return __builtin_sin(a); });
}

template <class V>
OPREG_INLINE V cos(V x) {
  return with_large_angles(Angle<V>(x).cosine, x, [](double a) { return __builtin_cos(a); });
}

template <class V>
OPREG_INLINE V tan(V x) {
  const Angle<V> angle(x);
  return with_large_angles(angle.sine / angle.cosine, x, [](double a) { return __builtin_tan(a); });
}

// Turns the angle back by 0, 45 or 90 degrees, to where the series converges quickly.
template <class V>
OPREG_INLINE V atan(V x) {
  const V a = abs(x), one = all<V>(1);
  const auto steep = a > 2.41421356f, flat = a < 0.41421356f;
  const V r = (flat ? a : steep ? -one : a - 1) / (flat ? one : steep ? a : a + 1), z = -r * r;
  const V turned = flat ? V{} : steep ? all<V>(kHalfPi) : all<V>(kHalfPi / 2);
  return copysign(turned + (r + r * z * series<atan_term, 8, 19>(z)), x);
}

template <class V>
OPREG_INLINE V asin(V x) {
  return atan(x / sqrt((1 - x) * (1 + x)));
}

template <class V>
OPREG_INLINE V acos(V x) {
  return 2 * atan(sqrt((1 - x) / (1 + x)));
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
