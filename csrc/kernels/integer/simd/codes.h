// Codes in vectors, one to each 32-bit lane, and a walk over the windows of an image of codes.
#pragma once

#include "kernels/gemm/simd/tile.h"
#include "kernels/integer/codes.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

using Bytes = Of<uint8_t>;
using LaneBytes = VectorOf<uint8_t, kLanes<float>>::type;

OPREG_INLINE Floats to_floats(Int32s x) { return __builtin_convertvector(x, Floats); }

// A product that the compiler cannot fuse with a sum, which would round in another way on some
// instruction sets, and so change a code now and then.
OPREG_INLINE Floats rounded_product(Floats a, Floats b) {
  Floats product = a * b;
#if defined(__x86_64__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// GCC converts between bytes and 32-bit lanes one element at a time, so these spell it out.
OPREG_INLINE Int32s widen_bytes(LaneBytes bytes) {
#if defined(__AVX512F__)
  return (Int32s)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  return (Int32s)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#elif defined(__x86_64__)
  const __m128i zero = {};
  return (Int32s)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128((int)bytes), zero), zero);
#elif defined(OPREG_ISA_NEON)
  return (Int32s)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32((uint32_t)bytes))));
#else
  return __builtin_convertvector(bytes, Int32s);
#endif
}

OPREG_INLINE LaneBytes low_bytes(Int32s x) {
#if defined(__AVX512F__)
  return (LaneBytes)_mm512_cvtepi32_epi8((__m512i)x);
#elif defined(__AVX2__)
  const __m256i quads = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m256i both = _mm256_permutevar8x32_epi32(quads, _mm256_set1_epi64x(int64_t{4} << 32));
  return (LaneBytes)_mm_cvtsi128_si64(_mm256_castsi256_si128(both));
#elif defined(__x86_64__)
  const __m128i shorts = _mm_packs_epi32((__m128i)(x & 0xff), __m128i{});
  return (LaneBytes)_mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
#elif defined(OPREG_ISA_NEON)
  return (LaneBytes)((uint32x2_t)vqtbl1_u8((uint8x16_t)x, (uint8x8_t)vdup_n_u32(0x0c080400)))[0];
#else
  return __builtin_convertvector(x, LaneBytes);
#endif
}

#if defined(__x86_64__)
using Register = VectorOf<long long, kBytes / 8>::type;

// x86 packs each 128 bits apart, which deals the quads of four vectors out among them.
template <int... Lanes>
OPREG_INLINE Int32s unzip_quads(Int32s v, LaneList<Lanes...>) {
  constexpr int kParts = kBytes / 16;
  return OPREG_SHUFFLE(v, v, (Lanes % kParts * 4 + Lanes / kParts));
}
#endif

// Adding this rounds a small number to the nearest even integer, and leaves that in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

// The codes less their zero point.
template <class N>
OPREG_INLINE Floats load_centred(const uint8_t* from, const Coding& coding, N n) {
  const Int32s codes = widen_bytes(load_bits<LaneBytes>(from, n));
  const auto raised = (Floats)(codes ^ (bit_cast<int32_t>(kRounder) | coding.sign_bit()));
  return raised - (kRounder + static_cast<float>(coding.zero - coding.least()));
}

OPREG_INLINE Floats clamp_and_round(Floats x, const Rounding& r) {
  return min(max(x, splat(r.low)), splat(r.high)) + kRounder;
}

// Writes `count` codes, of the numbers that `units(i, lanes)` gives.
template <class Units>
OPREG_INLINE void write_codes(uint8_t* to, int64_t count, const Rounding& r, Units units) {
  int64_t i = 0;
#if defined(__x86_64__)
  // Saturating packs narrow four vectors at once, and apply the lower bound on the way.
  const int32_t low = bit_cast<int32_t>(r.low + kRounder) - bit_cast<int32_t>(kRounder);
  const auto whole = [&](int64_t at) {
    return OPREG_X86(cvtps_epi32)(min(splat(r.high), units(at, All{})));
  };
  const auto above_low = [&](int64_t at) {
    const Register shorts = OPREG_X86(packs_epi32)(whole(at), whole(at + kLanes<float>));
    return OPREG_X86(subs_epi16)(shorts, (Register)splat(static_cast<int16_t>(low)));
  };
  for (; i + kBytes <= count; i += kBytes) {
    auto quads = (Int32s)OPREG_X86(packus_epi16)(above_low(i), above_low(i + 2 * kLanes<float>));
    quads = unzip_quads(quads, FirstLanes<kLanes<float>>{});
    store(to + i, (Bytes)quads + static_cast<uint8_t>(low + r.zero));
  }
#endif
  for_each<float>(count - i, [&](int64_t j, auto n) {
    store_bits(to + i + j, low_bytes((Int32s)clamp_and_round(units(i + j, n), r) + r.zero), n);
  });
}

// The sum of centred codes and those at `b`, in units of its scale.
template <class N>
OPREG_INLINE Floats add_centred(Floats a, const uint8_t* b, const CodeSum& sum, N n) {
  return rounded_product(a, splat(sum.a.scale)) +
         rounded_product(load_centred(b, sum.b, n), splat(sum.b.scale));
}

// Steps through the output pixels of a batch.
class PixelWalk {
 public:
  PixelWalk(const Window& window, int64_t pixel)
      : d_(window.depth),
        h_(window.height),
        w_(window.width),
        clear_{w_.windows_of(0).begin, w_.windows_of(w_.kernel - 1).end},
        column_(pixel % w_.output),
        row_(pixel / w_.output % h_.output),
        plane_(pixel / w_.output / h_.output % d_.output),
        image_(pixel / window.output_pixels()) {
    start_row();
  }

  // It cannot skip past the end of a row.
  OPREG_INLINE void next(int64_t pixels = 1) {
    if ((column_ += pixels) < w_.output) return;
    column_ = 0;
    if (++row_ == h_.output) {
      row_ = 0;
      if (++plane_ == d_.output) plane_ = 0, ++image_;
    }
    start_row();
  }

  // The taps of each row of the window that fall on the image.
  OPREG_INLINE Interval columns() const { return w_.taps_of(column_); }

  // How many windows of this row, from this one on, are clear of the padding.
  OPREG_INLINE int64_t clear() const {
    const bool is_clear = planes_.size() == d_.kernel && rows_.size() == h_.kernel &&
                          column_ >= clear_.begin && column_ < clear_.end;
    return is_clear ? clear_.end - column_ : 0;
  }

  // Calls `body(row, pixel)` for each row of the window that falls on the image, with its number
  // in the window, and the input pixel that its first tap would read.
  template <class Body>
  OPREG_INLINE void each_row(Body body) const {
    for (int64_t i = planes_.begin; i < planes_.end; ++i) {
      const int64_t top = (image_ * d_.input + d_.position(plane_, i)) * h_.input;
      for (int64_t j = rows_.begin; j < rows_.end; ++j) {
        body(i * h_.kernel + j, (top + h_.position(row_, j)) * w_.input + w_.position(column_));
      }
    }
  }

 private:
  OPREG_INLINE void start_row() {
    planes_ = d_.taps_of(plane_);
    rows_ = h_.taps_of(row_);
  }

  const WindowAxis d_, h_, w_;
  const Interval clear_;
  int64_t column_, row_, plane_, image_;
  Interval planes_, rows_;
};

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
