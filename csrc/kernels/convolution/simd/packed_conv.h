// What the kernels of packed_conv_kernels.h share.
#pragma once

#include "kernels/convolution/packed_conv_kernels.h"
#include "kernels/gemm/simd/tile.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

inline constexpr int kFloatLanes = kLanes<float>;
inline constexpr int kTileChannels = kTileVectors * kFloatLanes;
// A panel is the blocks of a filter that one tile spans, or one block if a tile is narrower.
inline constexpr int kPanelBlocks = ceil_div(kTileChannels, kFilterBlock);
inline constexpr float kInfinity = __builtin_inff();

// Where an output channel starts in packed weights.
OPREG_INLINE int64_t packed_offset(uint64_t channel, int64_t block_stride) {
  return channel / kFilterBlock * block_stride + channel % kFilterBlock;
}

OPREG_INLINE int64_t weight_bytes(RowFormat format) { return format == RowFormat::Float32 ? 4 : 2; }

OPREG_INLINE const void* weights_from(const void* weights, RowFormat format, int64_t index) {
  return static_cast<const char*>(weights) + index * weight_bytes(format);
}

// The size of the next piece, when `left` > 0 items go into the fewest, most even pieces of `Most`.
// A sliver at the end would load as much as a whole piece, for little work.
template <int Most>
OPREG_INLINE int64_t next_piece(uint64_t left) {
  const uint64_t pieces = (left + Most - 1) / Most;
  int64_t size = Most;
  while (pieces * (size - 1) >= left) --size;
  return size;
}

// The windows that touch no padding. Where there are none, `end` may be less than `begin`.
OPREG_INLINE Interval clear_windows(const WindowAxis& a) {
  return {a.windows_of(0).begin, a.windows_of(a.kernel - 1).end};
}

OPREG_INLINE Floats clamp(Floats x, float low, float high) {
  return min(splat(high), max(splat(low), x));
}

// Blocks of memory that will soon be needed, fetched a little with each step of a product. A burst
// of fetches would fill the queue of cache misses, and hold up the loads of the weights.
struct Lookahead {
  const float* block = nullptr;
  int64_t blocks = 0, size = 0, stride = 0;
  int64_t pace = 0, done = 0;  // In bytes: for each step, and of the present block.

  // Spreads the fetches over about `steps` steps, but with at most `lines` lines in each.
  OPREG_INLINE Lookahead paced(int64_t steps, int64_t lines = 1) const {
    return {block, blocks, size, stride, at_most(ceil_div(blocks * size, steps), 64 * lines)};
  }

  OPREG_INLINE static Lookahead over(const float* first, int64_t blocks, int64_t size,
                                     int64_t stride, int64_t steps) {
    return Lookahead{first, blocks, size * int64_t{sizeof(float)}, stride}.paced(steps);
  }

  OPREG_INLINE void advance(int64_t steps) {
    if ((done += pace * steps) < size || blocks == 0) return;
    done = 0;
    if (--blocks == 0)
      pace = 0;
    else
      block += stride;
  }
};

// Y = clamp(A W + bias + addend), for at most kTileChannels channels.
//
// A row of A is `segments` runs of `length` floats, wherever they lie. `runs` points to those of
// the first kTileRows rows, as [segment][row], and each is read from `offset` on. If there are more
// rows, all of them are `row_step` apart.
struct PackedProduct {
  const float* const* runs;
  int64_t rows, segments, length, offset, row_step;
  const void* weights;  // Packed like a filter, with blocks `block_stride` apart.
  int64_t channels, block_stride;
  const float *bias, *addend;  // Either may be null.
  float* y;
  int64_t y_stride;  // Of the addend too.
  float low, high;
  RowFormat format = RowFormat::Float32;  // Of the weights.
};

void multiply(const PackedProduct& product, Lookahead& lookahead);

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
