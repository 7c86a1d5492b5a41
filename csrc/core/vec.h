// The native vector of the instruction set being built. For files in `simd/` folders only.
//
// These are the compiler's own vector types, so arithmetic, comparisons, `mask ? a : b`, mixing
// with scalars and `v[lane]` all work. This header adds what the language leaves out.
#pragma once

#include <cstdint>

#include "core/half.h"
#include "core/isa.h"

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#ifdef __AVX2__
#include <immintrin.h>
#else
#include <emmintrin.h>
#endif
#pragma GCC diagnostic pop
#elif defined(OPREG_ISA_NEON)
#include <arm_neon.h>
#endif

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

#if defined(__AVX512F__)
inline constexpr int kBytes = 64, kRegisters = 32;
#define OPREG_X86(name) _mm512_##name
#elif defined(__AVX2__)
inline constexpr int kBytes = 32, kRegisters = 16;
#define OPREG_X86(name) _mm256_##name
#elif defined(__x86_64__)
inline constexpr int kBytes = 16, kRegisters = 16;
#define OPREG_X86(name) _mm_##name
#else
inline constexpr int kBytes = 16, kRegisters = 32;
#endif

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
};

template <class T>
inline constexpr int kLanes = kBytes / sizeof(T);
template <class T>
using Of = typename VectorOf<T, kLanes<T>>::type;

using Floats = Of<float>;
using Doubles = Of<double>;
using Int32s = Of<int32_t>;
using UInt32s = Of<uint32_t>;
using HalfBits = VectorOf<uint16_t, kLanes<float>>::type;

template <class T>
OPREG_INLINE Of<T> splat(T x) {
  return x - Of<T>{};  // Not a sum, which would turn -0 into +0 and cost an instruction.
}

// Loads and stores take a lane count: an int for the first few lanes, or `All`, the default, for
// a whole vector. A loop's tail can so share its body's code, and therefore its rounding.
struct All {};

// Calls `body(i, All{})` for each whole vector of T in [0, count), then `body(i, n)` for the rest.
template <class T, class Body>
OPREG_INLINE void for_each(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, All{});
  if (i < count) body(i, static_cast<int>(count - i));
}

// The first `n` lanes of `v`, and `fill` in the others.
template <class V, class T>
OPREG_INLINE V keep_first(V v, All, T) {
  return v;
}

template <class V, class T>
OPREG_INLINE V keep_first(V v, int n, T fill) {
  Of<T> lane = {};
  for (int i = 0; i < kLanes<T>; ++i) lane[i] = static_cast<T>(i);
  return lane < static_cast<T>(n) ? v : splat(fill);
}

template <class V, class T>
OPREG_INLINE V load_bits(const T* from, All) {
  typedef V Unaligned __attribute__((aligned(1), may_alias));
  return *reinterpret_cast<const Unaligned*>(from);
}

// Lanes past `n` are zero, and their memory is not touched.
template <class V, class T>
OPREG_INLINE V load_bits(const T* from, int n) {
#if defined(__AVX512F__)
  const uint64_t bytes = n == sizeof(V) / sizeof(T) ? ~0ull : (1ull << n * sizeof(T)) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(bytes, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(bytes, from);
  if constexpr (sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(bytes, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) >= 4) {
    const Int32s mask = Int32s{0, 1, 2, 3, 4, 5, 6, 7} < n * int{sizeof(T) / 4};
    return (V)_mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)mask);
  }
#endif
  V v = {};
  __builtin_memcpy(&v, from, n * sizeof(T));
  return v;
}

template <class V, class T>
OPREG_INLINE void store_bits(T* to, V v, All) {
  typedef V Unaligned __attribute__((aligned(1), may_alias));
  *reinterpret_cast<Unaligned*>(to) = v;
}

template <class V, class T>
OPREG_INLINE void store_bits(T* to, V v, int n) {
#if defined(__AVX512F__)
  const uint64_t bytes = n == sizeof(V) / sizeof(T) ? ~0ull : (1ull << n * sizeof(T)) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, bytes, (__m512i)v);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, bytes, (__m256i)v);
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(to, bytes, (__m128i)v);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) >= 4) {
    const Int32s mask = Int32s{0, 1, 2, 3, 4, 5, 6, 7} < n * int{sizeof(T) / 4};
    return _mm256_maskstore_ps(reinterpret_cast<float*>(to), (__m256i)mask, (__m256)v);
  }
#endif
  __builtin_memcpy(to, &v, n * sizeof(T));
}

OPREG_INLINE UInt32s zero_extend(HalfBits bits) {
#ifdef __AVX2__
  return (UInt32s)OPREG_X86(cvtepu16_epi32)((VectorOf<long long, kBytes / 16>::type) bits);
#else
  return __builtin_convertvector(bits, UInt32s);
#endif
}

OPREG_INLINE Floats widen(HalfBits bits, Tag<BFloat16>) {
  return (Floats)(zero_extend(bits) << 16);
}

OPREG_INLINE HalfBits narrow(Floats x, Tag<BFloat16>) {
  const auto bits = (UInt32s)x;
  const UInt32s rounded = x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u);
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Picks the upper two bytes of each lane in two instructions, where GCC would use four.
  const __m256i pairs =
      _mm256_shuffle_epi8((__m256i)rounded, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return (HalfBits)_mm256_castsi256_si128(_mm256_permute4x64_epi64(pairs, 0b1000));
#else
  return __builtin_convertvector(rounded >> 16, HalfBits);
#endif
}

// The portable branches are the conversions of half.h, on all lanes at once.
OPREG_INLINE Floats widen(HalfBits bits, Tag<Float16>) {
#if defined(__AVX2__)
  return OPREG_X86(cvtph_ps)((VectorOf<long long, kBytes / 16>::type) bits);
#elif defined(OPREG_ISA_NEON)
  return (Floats)vcvt_f32_f16((float16x4_t)bits);
#else
  const auto all = (Int32s)zero_extend(bits), magnitude = all & 0x7fff;
  const Int32s normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  const auto subnormal = (Int32s)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return (Floats)((UInt32s)(all & 0x8000) << 16 |
                  (UInt32s)(magnitude < 0x400 ? subnormal : normal));
#endif
}

OPREG_INLINE HalfBits narrow(Floats x, Tag<Float16>) {
#if defined(__AVX512F__)
  return (HalfBits)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (HalfBits)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(OPREG_ISA_NEON)
  return (HalfBits)vcvt_f16_f32((float32x4_t)x);
#else
  const Int32s magnitude = (Int32s)x & 0x7fffffff;
  const auto wrapping = (UInt32s)magnitude;  // GCC reorders this sum, which a NaN then overflows.
  auto bits = (Int32s)((wrapping - (112u << 23) + 0xfffu + (wrapping >> 13 & 1u)) >> 13);
  bits = magnitude >= 143 << 23 ? 0x7c00 | ((magnitude > 0x7f800000) & 0x200) : bits;
  bits = magnitude < 113 << 23 ? (Int32s)((Floats)magnitude + 0.5f) & 0x7ff : bits;
  return __builtin_convertvector(bits | ((Int32s)x >> 16 & 0x8000), HalfBits);
#endif
}

template <class T>
inline constexpr bool kIsHalf = __is_same(T, Float16) || __is_same(T, BFloat16);

// Halves load as floats.
template <class T, class N = All>
OPREG_INLINE auto load(const T* from, N n = {}) {
  if constexpr (kIsHalf<T>) {
    return widen(load_bits<HalfBits>(from, n), Tag<T>{});
  } else {
    return load_bits<Of<T>>(from, n);
  }
}

// Floats store as halves, rounded to nearest even.
template <class T, class V, class N = All>
OPREG_INLINE void store(T* to, V v, N n = {}) {
  if constexpr (kIsHalf<T>) {
    store_bits(to, narrow(v, Tag<T>{}), n);
  } else {
    store_bits<Of<T>>(to, v, n);
  }
}

// As x86 defines them: `b` if either is NaN.
template <class V>
OPREG_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
OPREG_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

OPREG_INLINE Floats abs(Floats x) { return (Floats)((Int32s)x & INT32_MAX); }
OPREG_INLINE Doubles abs(Doubles x) { return (Doubles)((Of<int64_t>)x & INT64_MAX); }

#ifdef OPREG_X86
OPREG_INLINE Floats max(Floats a, Floats b) { return OPREG_X86(max_ps)(a, b); }
OPREG_INLINE Floats min(Floats a, Floats b) { return OPREG_X86(min_ps)(a, b); }
OPREG_INLINE Floats sqrt(Floats x) { return OPREG_X86(sqrt_ps)(x); }
OPREG_INLINE Doubles sqrt(Doubles x) { return OPREG_X86(sqrt_pd)(x); }
#elif defined(OPREG_ISA_NEON)
OPREG_INLINE Floats sqrt(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
OPREG_INLINE Doubles sqrt(Doubles x) { return (Doubles)vsqrtq_f64((float64x2_t)x); }
#else
OPREG_INLINE Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes<float>; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
OPREG_INLINE Doubles sqrt(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
}
#endif

// Combines the lanes by halving. `combine` takes two vectors of any one width.
template <class V, class Combine>
OPREG_INLINE auto reduce(V v, Combine combine) {
  using T = decltype(+v[0]);
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  struct Halves {
    typename VectorOf<T, kHalf>::type low, high;
  };
  const auto halves = bit_cast<Halves>(v);
  if constexpr (kHalf == 1) {
    return T{combine(halves.low[0], halves.high[0])};
  } else {
    return reduce(combine(halves.low, halves.high), combine);
  }
}

template <class V>
OPREG_INLINE auto sum_lanes(V v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

template <class V>
OPREG_INLINE auto max_lane(V v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
