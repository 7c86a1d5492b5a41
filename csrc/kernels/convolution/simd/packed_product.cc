// The inner loop of direct and Winograd convolution.
#include "kernels/convolution/simd/packed_conv.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {
namespace {

// One tile and no more: with a loop around this, GCC hoists addresses until it has to spill sums.
template <class Weight, int Rows, int Vectors>
void multiply_tile(const PackedProduct& p, int64_t row, const float* bias, const char* ahead,
                   int64_t pace) {
  Tile<float, Rows, Vectors> tile;
  tile.each([&](auto& sum, int, int j) { sum = load(bias + j); });
  const auto* weights = static_cast<const Weight*>(p.weights);
  const int64_t block_stride = p.block_stride, first = p.offset + row * p.row_step,
                last = first + p.length;
  const float *const *runs = p.runs, *const *const end = runs + p.segments * kTileRows;
  do {
    const float* a[Rows];
    OPREG_UNROLL for (int i = 0; i < Rows; ++i) a[i] = runs[i];
    int64_t at = first;
    do {
      __builtin_prefetch(ahead, 0, 2);
      tile.add_scattered_product(a, at,
                                 [&](int j) { return weights + packed_offset(j, block_stride); });
      weights += kFilterBlock;
      ahead += pace;
    } while (++at != last);
  } while ((runs += kTileRows) != end);
  tile.unsign_zeros();

  constexpr int kLast = (Vectors - 1) * kFloatLanes;
  const int lanes = p.channels - kLast;  // Of the last vector.
  const bool partial = lanes < kFloatLanes;
  const int64_t y_stride = p.y_stride;
  if (p.addend) {
    const float* from = p.addend + row * y_stride;
    tile.each([&](auto& sum, int i, int j) {
      if (i > 0 && j == 0) from += y_stride;
      sum += j == kLast && partial ? load(from + j, lanes) : load(from + j);
    });
  }
  if (p.low > -kInfinity) tile.each([&](auto& sum, int, int) { sum = max(splat(p.low), sum); });
  if (p.high < kInfinity) tile.each([&](auto& sum, int, int) { sum = min(splat(p.high), sum); });
  float* to = p.y + row * y_stride;
  tile.each([&](auto& sum, int i, int j) {
    if (i > 0 && j == 0) to += y_stride;
    j == kLast&& partial ? store(to + j, sum, lanes) : store(to + j, sum);
  });
}

// In the order of RowFormat.
template <int... Is>
OPREG_INLINE auto kernel_for(const PackedProduct& p, int64_t rows, LaneList<Is...>) {
  static constexpr decltype(&multiply_tile<float, 1, 1>) kKernels[][sizeof...(Is)] = {
      {multiply_tile<float, Is / kTileVectors + 1, Is % kTileVectors + 1>...},
      {multiply_tile<Float16, Is / kTileVectors + 1, Is % kTileVectors + 1>...},
      {multiply_tile<BFloat16, Is / kTileVectors + 1, Is % kTileVectors + 1>...}};
  const int64_t shape = (rows - 1) * kTileVectors + (p.channels - 1) / kFloatLanes;
  return kKernels[static_cast<int>(p.format)][shape];
}

}  // namespace

void multiply(const PackedProduct& p, Lookahead& lookahead) {
  alignas(kBytes) float bias[kTileChannels];
  OPREG_UNROLL for (int j = 0; j < kTileChannels; j += kFloatLanes) {
    const int lanes = at_most(p.channels - j, kFloatLanes);
    store(bias + j, p.bias && lanes > 0 ? load(p.bias + j, lanes) : Floats{});
  }
  for (int64_t row = 0, rows; row < p.rows; row += rows) {
    rows = next_piece<kTileRows>(p.rows - row);
    const auto kernel = kernel_for(p, rows, FirstLanes<kTileRows * kTileVectors>{});
    const void* ahead = lookahead.blocks > 0 ? lookahead.block : p.weights;
    kernel(p, row, bias, static_cast<const char*>(ahead) + lookahead.done, lookahead.pace);
    lookahead.advance(p.segments * p.length);
  }
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
