// The single-threaded, per-instruction-set half of packed_conv.h.
#pragma once

#include "core/isa.h"
#include "kernels/packed_conv.h"

namespace opreg {

// Y = clamp(A W + bias + addend) for a few rows and a few vectors of channels. A row of A is the
// concatenation of `segments` runs of `length` floats, wherever they lie.
struct TileProduct {
  const float* const* runs;  // [segment][row of the largest tile], each read from `offset` on.
  int64_t segments, length, offset;
  const float* weights;  // Packed like a filter, with blocks `block_stride` apart.
  int64_t block_stride;
  const float *bias, *addend;  // Either may be null.
  float* y;
  int64_t y_stride;  // Of the addend too.
  int64_t rows, channels;
  float low, high;
  // Memory that a later tile will need, fetched `ahead_step` bytes for each column of A.
  const float* ahead;
  int64_t ahead_step;
};

struct DirectConvKernels {
  int64_t scratch_size;
  void (*multiply)(const TileProduct& product);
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
  void (*convolve)(const PackedConv& conv, Interval tiles, Interval blocks,
                   void (*multiply)(const TileProduct&), float* scratch);
};
OPREG_DECLARE_SIMD(WinogradConvKernels);

}  // namespace opreg
