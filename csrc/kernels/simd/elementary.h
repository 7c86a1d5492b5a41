// The rest of <cmath> on float vectors, built on exp and log. Each is within a few ulp, and treats
// infinities and NaN as libm does.
#pragma once

#include "kernels/simd/exp_log.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// As many doubles as Floats has lanes. Only arithmetic on these compiles to vector code.
using WideFloats = VectorOf<double, kLanes<float>>::type;

inline constexpr float kInfinity = __builtin_inff(), kHalfPi = 1.57079633f, kLn2 = 0.693147181f;

OPREG_INLINE Floats copysign(Floats magnitude, Floats sign) {
  return (Floats)(((Int32s)magnitude & INT32_MAX) | ((Int32s)sign & INT32_MIN));
}

#if defined(__AVX512F__)
OPREG_INLINE Floats rint(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
OPREG_INLINE Floats floor(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
#elif defined(__AVX2__)
OPREG_INLINE Floats rint(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
OPREG_INLINE Floats floor(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF); }
#else
// From 2^23 up floats have no fraction, so adding it rounds, ties to even.
OPREG_INLINE Floats rint(Floats x) {
  return abs(x) < 0x1p23f ? copysign(abs(x) + 0x1p23f - 0x1p23f, x) : x;
}

OPREG_INLINE Floats floor(Floats x) {
  const Floats nearest = rint(x);
  return nearest > x ? nearest - 1.f : nearest;
}
#endif

OPREG_INLINE Floats ceil(Floats x) { return -floor(-x); }

OPREG_INLINE Floats expm1(Floats x) {
  const Floats series = polynomial(x, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040,
                                   1.f / 40320, 1.f / 362880);
  return abs(x) < 0.7f ? x + x * x * series : exp(x) - 1.f;
}

// The second term gives back what rounding 1 + x lost.
OPREG_INLINE Floats log1p(Floats x) {
  const Floats sum = 1.f + x, lost = (x - (sum - 1.f)) / sum;
  return log(sum) + (lost == lost ? lost : Floats{});
}

OPREG_INLINE Floats cbrt(Floats x) {
  const Floats guess = exp(log(abs(x)) * (1.f / 3));
  const Floats refined = guess + (abs(x) / (guess * guess) - guess) * (1.f / 3);
  return refined == refined ? copysign(refined, x) : x;
}

// exp(y log|x|), with the logarithm in double because y magnifies its error.
OPREG_INLINE Floats pow(Floats x, Floats y) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const Floats base = abs(x);
  const Int32s subnormal = base < 0x1p-126f;
  const UInt32s offset = (UInt32s)(subnormal ? base * 0x1p23f : base) - kSqrtHalf;
  const auto e = __builtin_convertvector(((Int32s)offset >> 23) - (subnormal & 23), WideFloats);
  const auto m = __builtin_convertvector((Floats)((offset & 0x7fffff) + kSqrtHalf), WideFloats);
  const WideFloats s = (m - 1.) / (m + 1.), z = s * s;
  const WideFloats series =
      2. + z * (2. / 3 + z * (2. / 5 + z * (2. / 7 + z * (2. / 9 + z * (2. / 11)))));
  const WideFloats power =
      __builtin_convertvector(y, WideFloats) * (e * 0.6931471805599453 + s * series);
  Floats high = __builtin_convertvector(power, Floats);
  const auto low =
      __builtin_convertvector(power - __builtin_convertvector(high, WideFloats), Floats);
  high = base < kInfinity ? high : y * base;
  high = base == 0.f ? y * -kInfinity : high;
  Floats result = exp(high) * (abs(high) < 128.f ? 1.f + low : splat(1.f));
  result = (y == 0.f) | (x == 1.f) ? splat(1.f) : result;
  result = (base == 1.f) & (y == y) ? base : result;
  const Floats negative_base = rint(y) == y ? (rint(y * 0.5f) == y * 0.5f ? result : -result)
                               : (base > 0.f) & (base < kInfinity) ? splat(__builtin_nanf(""))
                                                                   : result;
  return (Int32s)x < 0 ? negative_base : result;
}

OPREG_INLINE Floats tanh(Floats x) {
  const Floats grown = expm1(min(splat(20.f), 2.f * abs(x)));
  return copysign(grown / (grown + 2.f), x);
}

// Both square exp(|x| / 2) where exp(|x|) would overflow before the result does.
OPREG_INLINE Floats sinh(Floats x) {
  const Int32s large = abs(x) > 40.f;
  const Floats grown = expm1(large ? 0.5f * abs(x) : abs(x));
  return copysign(0.5f * grown * (large ? grown : 1.f + 1.f / (grown + 1.f)), x);
}

OPREG_INLINE Floats cosh(Floats x) {
  const Int32s large = abs(x) > 40.f;
  const Floats grown = exp(large ? 0.5f * abs(x) : abs(x));
  return large ? 0.5f * grown * grown : 0.5f * grown + 0.5f / grown;
}

OPREG_INLINE Floats asinh(Floats x) {
  const Int32s large = abs(x) > 0x1p30f;
  const Floats excess = large ? Floats{} : x * x / (1.f + sqrt(1.f + x * x));
  return copysign(log1p(abs(x) + excess) + (large ? splat(kLn2) : Floats{}), x);
}

OPREG_INLINE Floats acosh(Floats x) {
  const Int32s large = x > 0x1p30f;
  const Floats excess = large ? Floats{} : sqrt(x - 1.f) * sqrt(x + 1.f);
  return log1p(x - 1.f + excess) + (large ? splat(kLn2) : Floats{});
}

OPREG_INLINE Floats atanh(Floats x) {
  return copysign(0.5f * log1p(2.f * abs(x) / (1.f - abs(x))), x);
}

// The polynomial is a least-squares fit of the relative error, for |x| up to 10.5.
OPREG_INLINE Floats erfc(Floats x) {
  const Floats t = 2.f / (2.f + abs(x));
  const Floats tail =
      exp(-x * x) * t *
      polynomial(t - 0.5f, 0.510791361f, 0.687160969f, 0.558943093f, 0.145741358f, -0.172023341f,
                 -0.102922648f, 0.0973510072f, 0.0462642945f, -0.067481786f, 0.0120546594f);
  return x < 0.f ? 2.f - tail : tail;
}

OPREG_INLINE Floats erf(Floats x) {
  const Floats series = polynomial(x * x, 1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216,
                                   -1.f / 1320, 1.f / 9360, -1.f / 75600, 1.f / 685440);
  return abs(x) < 0.85f ? x * 1.12837917f * series : copysign(1.f - erfc(abs(x)), x);
}

struct SineAndCosine {
  Floats sine, cosine;
};

OPREG_INLINE SineAndCosine sine_and_cosine(Floats x) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = x * 0.636619772f + kRounder;
  const auto quarter_turns = __builtin_convertvector(shifted - kRounder, WideFloats);
  const WideFloats rest = __builtin_convertvector(x, WideFloats) - quarter_turns * 0x1.921fb544p0 -
                          quarter_turns * 0x1.0b4611a626331p-34;
  const Floats r = __builtin_convertvector(rest, Floats), z = r * r;
  const Floats s = r + r * z * polynomial(z, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Floats c = polynomial(z, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
  const auto quadrant = (UInt32s)shifted;
  const Int32s swap = (quadrant & 1) != 0;
  return {(Floats)((UInt32s)(swap ? c : s) ^ (quadrant & 2) << 30),
          (Floats)((UInt32s)(swap ? s : c) ^ ((quadrant + 1) & 2) << 30)};
}

// Angles too large for the reduction above are rare, and go to libm.
OPREG_INLINE Floats with_large_angles(Floats result, Floats x, float (*exact)(float)) {
  const Int32s large = abs(x) > 0x1p17f;
  if (OPREG_UNLIKELY(reduce(large, [](auto a, auto b) { return a | b; }))) {
    for (int i = 0; i < kLanes<float>; ++i) result[i] = large[i] ? exact(x[i]) : result[i];
  }
  return result;
}

OPREG_INLINE Floats sin(Floats x) {
  return with_large_angles(sine_and_cosine(x).sine, x, [](float a) { return __builtin_sinf(a); });
}

OPREG_INLINE Floats cos(Floats x) {
  return with_large_angles(sine_and_cosine(x).cosine, x, [](float a) { return __builtin_cosf(a); });
}

OPREG_INLINE Floats tan(Floats x) {
  const SineAndCosine both = sine_and_cosine(x);
  return with_large_angles(both.sine / both.cosine, x, [](float a) { return __builtin_tanf(a); });
}

// Turns the angle back by 0, 45 or 90 degrees, to where the series converges quickly.
OPREG_INLINE Floats atan(Floats x) {
  const Floats a = abs(x), one = splat(1.f);
  const Int32s steep = a > 2.41421356f, flat = a < 0.41421356f;
  const Floats r = (flat ? a : steep ? -one : a - 1.f) / (flat ? one : steep ? a : a + 1.f);
  const Floats series = polynomial(r * r, -1.f / 3, 1.f / 5, -1.f / 7, 1.f / 9, -1.f / 11, 1.f / 13,
                                   -1.f / 15, 1.f / 17);
  const Floats turned = flat ? Floats{} : steep ? splat(kHalfPi) : splat(kHalfPi / 2);
  return copysign(turned + (r + r * r * r * series), x);
}

OPREG_INLINE Floats asin(Floats x) { return atan(x / sqrt((1.f - x) * (1.f + x))); }
OPREG_INLINE Floats acos(Floats x) { return 2.f * atan(sqrt((1.f - x) / (1.f + x))); }

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
