// Matrix products that skip the zeros of A. After a ReLU, half or more of the activations and of
// their gradients are zero.
//
// One row of C is summed at a time, so every multiply-add loads a vector of B. That keeps pace with
// the dense tile as long as those rows of B stay in the first-level cache. The terms that remain
// are added in the dense kernel's order, so the two give equal results.
#include "kernels/simd/gemm_blocks.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {
namespace {

constexpr int kFloats = kLanes<float>;
constexpr int kRowVectors = 8;  // Enough sums at once to hide the latency of a multiply-add.
constexpr int kChunk = 64;      // Elements of a row of A, with a bit for each.

OPREG_INLINE uint64_t nonzero_lanes(Floats x) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, Floats{}, _CMP_NEQ_UQ);
#elif defined(OPREG_X86)
  return OPREG_X86(movemask_ps)((Floats)(x != 0));
#else
  return sum_lanes((x != 0) & Int32s{1, 2, 4, 8});
#endif
}

OPREG_INLINE uint64_t nonzero_bits(const float* from, int64_t count) {
  uint64_t bits = 0;
  for_each<float>(count, [&](int64_t i, auto n) { bits |= nonzero_lanes(load(from + i, n)) << i; });
  return bits;
}

// Zero times infinity is NaN, so only a finite B lets zeros be skipped. `count` is whole vectors.
bool all_finite(const float* from, int64_t count) {
  UInt32s carries = {};
  for (int64_t i = 0; i < count; i += kFloats) {
    carries |= (UInt32s)abs(load(from + i)) + 0x800000u;  // An exponent of all ones overflows.
  }
  return max_lane(carries) >> 31 == 0;
}

using Bits = uint64_t[kMaxDepth / kChunk][kPackedRows];

// sums = A B, for a strip of A and a packed panel of B.
template <int Vectors>
void multiply_panel(const Gemm<float>& strip, const Bits& bits, const float* b, float* sums) {
  constexpr int kWidth = Vectors * kFloats;
  const int64_t rows = strip.m, depth = strip.k, a_stride = strip.a.row_stride;
  for (int64_t done = 0; done < depth; done += kChunk, b += kChunk * kWidth) {
    const float* a = strip.a.data + done;
    for (int64_t i = 0; i < rows; ++i, a += a_stride) {
      float* row = sums + i * kWidth;
      Tile<float, 1, Vectors> tile = {};
      if (done > 0) tile.each([&](auto& sum, int, int j) { sum = load(row + j); });
      for (uint64_t left = bits[done / kChunk][i]; left != 0; left &= left - 1) {
        const int64_t at = __builtin_ctzll(left);
        tile.add_product({a}, at, b + at * kWidth);
      }
      tile.each([&](auto& sum, int, int j) { store(row + j, sum); });
    }
  }
}

template <int... Is>
OPREG_INLINE auto panel_kernel(int64_t vectors, LaneList<Is...>) {
  static constexpr decltype(&multiply_panel<1>) kKernels[] = {multiply_panel<Is + 1>...};
  return kKernels[vectors - 1];
}

}  // namespace

bool worth_skipping_zeros(const Gemm<float>& p) {
  if (p.m < 32 || p.n < 4 * kFloats || p.k < kChunk / 2) return false;
  constexpr int kSamples = 16, kRun = 16;
  const bool by_rows = p.a.column_stride == 1;
  const MatrixView<float> a = p.a.transposed(!by_rows);
  const int64_t lines = by_rows ? p.m : p.k, length = by_rows ? p.k : p.m;
  int nonzeros = 0;
  for (int i = 0; i < kSamples; ++i) {
    const float* run = a.from(lines * i / kSamples, (length - kRun) * i / (kSamples - 1)).data;
    nonzeros += __builtin_popcountll(nonzero_bits(run, kRun));
  }
  return nonzeros < 0.6 * kSamples * kRun;
}

bool multiply_skipping_zeros(const Gemm<float>& p, float* packed_b, float* packed_a) {
  const int64_t vectors = ceil_div(p.n, kFloats);
  const int64_t panel = ceil_div(vectors, ceil_div(vectors, kRowVectors)) * kFloats;
  const auto width_at = [&](int64_t j) { return at_most(vectors * kFloats - j, panel); };
  for (int64_t j = 0; j < p.n; j += panel) {
    pack(packed_b + j * p.k, width_at(j), p.b.from(0, j), p.k, at_most(p.n - j, panel));
    if (!all_finite(packed_b + j * p.k, width_at(j) * p.k)) return false;
  }
  alignas(kBytes) float sums[kPackedRows * kRowVectors * kFloats];
  Bits bits;
  for (int64_t top = 0; top < p.m; top += kPackedRows) {
    const int64_t rows = at_most(p.m - top, kPackedRows);
    const Gemm<float> strip = strip_of(p, top, rows, p.a.column_stride == 1 ? nullptr : packed_a);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t at = 0; at < p.k; at += kChunk) {
        bits[at / kChunk][i] = nonzero_bits(strip.a.from(i, at).data, at_most(p.k - at, kChunk));
      }
    }
    for (int64_t j = 0; j < p.n; j += panel) {
      panel_kernel(width_at(j) / kFloats, FirstLanes<kRowVectors>{})(strip, bits,
                                                                     packed_b + j * p.k, sums);
      finish_tile(strip, 0, j, rows, sums, width_at(j));
    }
  }
  return true;
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
