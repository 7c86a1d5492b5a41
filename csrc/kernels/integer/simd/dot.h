// Each instruction set's way to add four products of bytes to every 32-bit lane, exactly.
//
// A way has `codes` and `weights`, which get a vector ready once for its several uses, and `add`.
#pragma once

#include "kernels/integer/simd/finish.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// The even and the odd bytes are widened to 16 bits, which hold any one product.
struct WideningDot {
  using Shorts = Of<int16_t>;
  using UShorts = Of<uint16_t>;
  struct Halves {
    Shorts even, odd;
  };
  static constexpr int kRows = 4, kVectors = kRegisters / 8;
  static constexpr bool kSignedCodes = false;

  static OPREG_INLINE Halves codes(Int32s v) {
    return {(Shorts)((UShorts)v & 0xff), (Shorts)((UShorts)v >> 8)};
  }
  static OPREG_INLINE Halves weights(Int32s v) {
    return {(Shorts)((UShorts)v << 8) >> 8, (Shorts)v >> 8};
  }
  static OPREG_INLINE Sums add_pairs(Sums sums, Shorts a, Shorts b) {
#if defined(__x86_64__)
    return sums + (Sums)OPREG_X86(madd_epi16)((Register)a, (Register)b);
#elif defined(OPREG_ISA_NEON)
    return (Sums)vpadalq_s16((int32x4_t)sums, (int16x8_t)(a * b));
#else
    const auto products = (Sums)(a * b);
    return sums + (Sums)(((Int32s)(products << 16) >> 16) + ((Int32s)products >> 16));
#endif
  }
  static OPREG_INLINE Sums add(Sums sums, Halves x, Halves w) {
    return add_pairs(add_pairs(sums, x.even, w.even), x.odd, w.odd);
  }
};

struct AsLoaded {
  static OPREG_INLINE Int32s codes(Int32s v) { return v; }
  static OPREG_INLINE Int32s weights(Int32s v) { return v; }
};

// `Dot` serves any filter, and `NarrowDot` those that lack IntegerFilter::kIsWide.
#if defined(__AVX512VNNI__)
struct Dot : AsLoaded {
  static constexpr int kRows = 6, kVectors = 4;
  static constexpr bool kSignedCodes = false;

  static OPREG_INLINE Sums add(Sums sums, Int32s x, Int32s w) {
    // With the intrinsic, GCC 12 copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
    return sums;
  }
};
using NarrowDot = Dot;
#elif defined(OPREG_ISA_NEON) && defined(__ARM_FEATURE_DOTPROD)
struct Dot : AsLoaded {
  static constexpr int kRows = 5, kVectors = 4;
  static constexpr bool kSignedCodes = true;

  static OPREG_INLINE Sums add(Sums sums, Int32s x, Int32s w) {
    return (Sums)vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)w);
  }
};
using NarrowDot = Dot;
#elif defined(__AVX2__)
using Dot = WideningDot;
// vpmaddubsw saturates the sum of two products at 16 bits, which narrow weights never reach.
struct NarrowDot : AsLoaded {
  static constexpr int kRows = 4, kVectors = kRegisters / 8;

  static OPREG_INLINE Sums add(Sums sums, Int32s x, Int32s w) {
    const Register pairs = OPREG_X86(maddubs_epi16)((Register)x, (Register)w);
    return sums + (Sums)OPREG_X86(madd_epi16)(pairs, OPREG_X86(set1_epi16)(1));
  }
};
#else
using Dot = WideningDot;
using NarrowDot = Dot;
#endif

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
