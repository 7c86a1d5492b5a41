// What the kernels of packed_conv_kernels.h share.
#pragma once

#include "kernels/packed_conv_kernels.h"
#include "kernels/simd/tile.h"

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

// The size of the next piece, when `left` items go into the fewest, most even pieces of `Most`.
// A sliver at the end would load as much as a whole piece, for little work.
template <int Most>
OPREG_INLINE int64_t next_piece(uint64_t left) {
  return left >= Most * Most
             ? Most
             : ceil_div<uint32_t, uint32_t>(left, ceil_div<uint32_t, uint32_t>(left, Most));
}

OPREG_INLINE Floats clamp(Floats x, float low, float high) {
  return min(splat(high), max(splat(low), x));
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
