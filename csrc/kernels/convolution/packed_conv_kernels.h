// The single-threaded, per-instruction-set half of packed_conv.h.
#pragma once

#include "core/isa.h"
#include "kernels/convolution/packed_conv.h"

namespace opreg {

struct DirectConvKernels {
  int64_t scratch_size;
  // Pixels are numbered across the batch, and blocks within the group.
  void (*convolve)(const PackedConv& conv, int64_t group, Interval pixels, Interval blocks,
                   float* scratch);
};
OPREG_DECLARE_SIMD(DirectConvKernels);

struct DepthwiseConvKernels {
  // Rows of the output are numbered across the batch.
  void (*convolve)(const PackedConv& conv, Interval rows);
};
OPREG_DECLARE_SIMD(DepthwiseConvKernels);

inline constexpr int kWinogradTile = 4;  // The side of the square of outputs that it makes at once.

// Of a tile's first output. Tiles are numbered across the batch.
struct Corner {
  int64_t image, row, column;

  OPREG_INLINE Corner(const Window& w, int64_t tile) {
    const int64_t across = ceil_div(w.width.output, kWinogradTile);
    const int64_t down = ceil_div(w.height.output, kWinogradTile);
    column = tile % across * kWinogradTile;
    row = tile / across % down * kWinogradTile;
    image = tile / across / down;
  }
};

struct WinogradConvKernels {
  int64_t (*scratch_size)(const PackedConv& conv, int64_t tiles);
  // Leaves unwritten the tiles that are marked in `omitted`.
  void (*convolve)(const PackedConv& conv, Interval tiles, Interval blocks, const bool* omitted,
                   float* scratch);
  // The bits of the largest magnitude among each pixel's channels. They are ordered as the
  // magnitudes are, with NaN above infinity.
  void (*peaks)(int32_t* peaks, const PackedConv& conv, Interval pixels);
};
OPREG_DECLARE_SIMD(WinogradConvKernels);

}  // namespace opreg
