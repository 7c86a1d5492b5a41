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

struct WinogradConvKernels {
  int64_t (*scratch_size)(const PackedConv& conv, int64_t tiles);
  void (*convolve)(const PackedConv& conv, Interval tiles, Interval blocks, float* scratch);
};
OPREG_DECLARE_SIMD(WinogradConvKernels);

}  // namespace opreg
