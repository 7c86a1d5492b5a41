// The inner loop of products that skip the zeros of A. After a ReLU, half or more of the
// activations and of their gradients are zero.
//
// One row is summed at a time, so every multiply-add loads a vector of B. That keeps pace with the
// dense tile while those rows of B stay in the first-level cache, so all the rows of a strip take
// one chunk of k before the next. The terms that remain are added in the dense tile's order, and
// the two give equal results, provided that B is finite: zero times infinity is NaN.
#pragma once

#include "core/tuning.h"
#include "kernels/gemm/simd/tile.h"
#include "kernels/movement/prefetch.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

OPREG_INLINE uint64_t nonzero_lanes(Floats x) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, Floats{}, _CMP_NEQ_UQ);
#elif defined(OPREG_X86)
  return OPREG_X86(movemask_ps)((Floats)(x != 0));
#else
  return sum_lanes((x != 0) & Int32s{1, 2, 4, 8});
#endif
}

// A bit for each of up to 64 floats.
OPREG_INLINE uint64_t nonzero_bits(const float* from, int64_t count) {
  uint64_t bits = 0;
  for_each<float>(count, [&](int64_t i, auto n) { bits |= nonzero_lanes(load(from + i, n)) << i; });
  return bits;
}

// Whether a sample along the diagonal has enough zeros to repay skipping them. Rows are at least
// 16 long.
inline bool has_many_zeros(const float* data, int64_t rows, int64_t stride, int64_t length) {
  constexpr int kSamples = 32, kRun = 16;
  int nonzeros = 0;
  for (int i = 0; i < kSamples; ++i) {
    const float* run = data + rows * i / kSamples * stride + (length - kRun) * i / (kSamples - 1);
    nonzeros += __builtin_popcountll(nonzero_bits(run, kRun));
  }
  return nonzeros < tuning::skipping_break_even() * kSamples * kRun;
}

// Asks for the row of the result that will be finished a few rows after `row`.
OPREG_INLINE void prefetch_output(const float* row, int64_t stride, int64_t columns) {
  prefetch_bytes(reinterpret_cast<const char*>(row + 4 * stride), columns * sizeof(float));
}

// Some rows of A, as where their elements lie and which are not zero.
class SkippingStrip {
 public:
  static constexpr int kRows = 64, kChunk = 64, kMaxChunks = 32;
  static constexpr int kVectors = 8;  // Enough sums at once to hide the latency of a multiply-add.

  explicit OPREG_INLINE SkippingStrip(int64_t rows) : rows_(rows) {}

  // Adds `length` columns, which for row i start at `run(i)`.
  template <class Run>
  OPREG_INLINE void append(int64_t length, Run run) {
    const int64_t count = ceil_div(length, kChunk);
    for (int64_t i = 0; i < rows_; ++i) {
      const float* from = run(i);
      for (int64_t c = 0; c < count; ++c, from += kChunk) {
        chunks_[count_ + c].rows[i] = {from,
                                       nonzero_bits(from, at_most(length - c * kChunk, kChunk))};
      }
    }
    for (int64_t c = 0; c < count; ++c) chunks_[count_++].start = depth_ + c * kChunk;
    depth_ += length;
  }

  // Multiplies by some columns of B. Each row's sums begin as `start`, which is whole vectors.
  // The panel is in blocks of `kTogether` columns; it has `from(k)`, `column(j)`, and `step()`, the
  // distance between rows.
  // `visit(row, last)` comes before each chunk of each row, and `finish(row, sums)` after the last.
  template <class Panel, class Visit, class Finish>
  OPREG_INLINE void multiply(Panel b, int64_t columns, const float* start, Visit visit,
                             Finish finish) const {
    const auto add = kernel_for<Panel>(ceil_div(columns, kLanes<float>), FirstLanes<kVectors>{});
    alignas(kBytes) float sums[kRows][kVectors * kLanes<float>];
    for (int64_t c = 0; c < count_; ++c) {
      const bool last = c == count_ - 1;
      const Panel chunk = b.from(chunks_[c].start);
      for (int64_t i = 0; i < rows_; ++i) {
        visit(i, last);
        add(sums[i], c == 0 ? start : sums[i], chunks_[c].rows[i], chunk);
        if (last) finish(i, sums[i]);
      }
    }
  }

 private:
  struct Row {
    const float* values;
    uint64_t nonzeros;
  };
  struct Chunk {
    int64_t start;
    Row rows[kRows];
  };

  // One row and no more: with a loop around this, GCC spills sums. Without the empty `asm`s, it
  // works each address out afresh at every step.
  template <int Vectors, class Panel>
  static void add_row(float* to, const float* from, Row row, Panel panel) {
    constexpr int kGroup = Panel::kTogether, kGroups = ceil_div(Vectors * kLanes<float>, kGroup);
    const float* b[kGroups];
    OPREG_UNROLL for (int g = 0; g < kGroups; ++g) {
      b[g] = panel.column(g * kGroup);
      asm("" : "+r"(b[g]));
    }
    Tile<float, 1, Vectors> tile;
    tile.each([&](auto& sum, int, int j) { sum = load(from + j); });
    for (uint64_t left = row.nonzeros; left != 0; left &= left - 1) {
      const int64_t at = __builtin_ctzll(left);
      int64_t offset = at * panel.step();
      asm("" : "+r"(offset));
      tile.add_scattered_product({row.values}, at,
                                 [&](int j) { return b[j / kGroup] + offset + j % kGroup; });
    }
    tile.unsign_zeros();
    tile.each([&](auto& sum, int, int j) { store(to + j, sum); });
  }

  template <class Panel, int... Is>
  static OPREG_INLINE auto kernel_for(int64_t vectors, LaneList<Is...>) {
    static constexpr decltype(&add_row<1, Panel>) kKernels[] = {add_row<Is + 1, Panel>...};
    return kKernels[vectors - 1];
  }

  int64_t rows_, count_ = 0, depth_ = 0;
  Chunk chunks_[kMaxChunks];
};

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
