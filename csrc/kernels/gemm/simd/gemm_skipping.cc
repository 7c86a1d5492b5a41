// Matrix products that skip the zeros of A.
#include "kernels/gemm/simd/gemm_blocks.h"
#include "kernels/gemm/simd/skipping_strip.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {
namespace {

constexpr int kFloats = kLanes<float>;
static_assert(kPackedRows <= SkippingStrip::kRows);
static_assert(kMaxDepth <= SkippingStrip::kMaxChunks * SkippingStrip::kChunk);

// `count` is whole vectors.
bool all_finite(const float* from, int64_t count) {
  UInt32s carries = {};
  for (int64_t i = 0; i < count; i += kFloats) {
    carries |= (UInt32s)abs(load(from + i)) + 0x800000u;  // An exponent of all ones overflows.
  }
  return max_lane(carries) >> 31 == 0;
}

struct Panel {
  static constexpr int kTogether = SkippingStrip::kVectors * kFloats;
  const float* data;
  int64_t width;

  OPREG_INLINE Panel from(int64_t k) const { return {data + k * width, width}; }
  OPREG_INLINE const float* column(int j) const { return data + j; }
  OPREG_INLINE int64_t step() const { return width; }
};

const float kZeros[Panel::kTogether] = {};

}  // namespace

bool worth_skipping_zeros(const Gemm<float>& p) {
  if (p.m < tuning::kSkippingLeastRows || p.n < tuning::kSkippingLeastColumns) return false;
  if (p.k < SkippingStrip::kChunk) return false;
  return p.a.column_stride == 1 ? has_many_zeros(p.a.data, p.m, p.a.row_stride, p.k)
                                : has_many_zeros(p.a.data, p.k, p.a.column_stride, p.m);
}

bool multiply_skipping_zeros(const Gemm<float>& p, float* packed_b, float* packed_a) {
  const int64_t vectors = ceil_div(p.n, kFloats);
  const int64_t step = ceil_div(vectors, ceil_div(vectors, SkippingStrip::kVectors)) * kFloats;
  const auto width_at = [&](int64_t j) { return at_most(vectors * kFloats - j, step); };
  for (int64_t j = 0; j < p.n; j += step) {
    pack(packed_b + j * p.k, width_at(j), p.b.from(0, j), p.k, at_most(p.n - j, step));
    if (!all_finite(packed_b + j * p.k, width_at(j) * p.k)) return false;
  }
  for (int64_t top = 0; top < p.m; top += kPackedRows) {
    const int64_t rows = at_most(p.m - top, kPackedRows);
    const Gemm<float> strip = strip_of(p, top, rows, p.a.column_stride == 1 ? nullptr : packed_a);
    SkippingStrip a(rows);
    a.append(p.k, [&](int64_t i) { return strip.a.from(i, 0).data; });
    for (int64_t j = 0; j < p.n; j += step) {
      const int64_t columns = at_most(p.n - j, step);
      const auto fetch = [&](int64_t i, bool last) {
        if (last) prefetch_output(strip.c + i * p.c_stride + j, p.c_stride, columns);
      };
      const auto take = [&](int64_t i, const float* sums) {
        for_each<float>(columns,
                        [&](int64_t at, auto n) { finish(strip, i, j + at, load(sums + at), n); });
      };
      a.multiply(Panel{packed_b + j * p.k, width_at(j)}, columns, kZeros, fetch, take);
    }
  }
  return true;
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
