// How direct convolution divides its filter.
//
// The filter is taken a slab at a time. A slab stays in the second-level cache while all the pixels
// go by, and meanwhile the next one is fetched: a large net's weights come from main memory.
#pragma once

#include "core/tuning.h"
#include "kernels/convolution/simd/packed_conv.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

inline constexpr int kSlabSize = tuning::filter_slab_bytes(kBytes) / sizeof(float);
inline constexpr int kSlabDepth = 1024;
inline constexpr int kMaxSegments = 32;            // In a slab.
inline constexpr int kMaxPatch = 64;               // The longest run that spans several pixels.
inline constexpr float kPadding[kSlabDepth] = {};  // Read in place of a run outside the image.

// Part of the filter: some blocks of output channels, and `length` floats from `start` on in each
// of some segments.
struct Slab {
  Interval blocks, segments;
  int64_t start, length;
};

// How a window is cut into segments, each one run of memory, and the filter into slabs. A segment
// is a tap, or with few channels a whole row of taps.
struct Cuts {
  int64_t pixels_per_run, run, segments;
  int64_t slab_segments, slab_length, slab_blocks;

  // A slab is a whole number of panels, each of `panel_blocks`.
  Cuts(const PackedConv& c, int64_t panel_blocks) {
    const WindowAxis& w = c.window.width;
    const bool by_rows = c.groups == 1 && w.dilation == 1 && c.inputs < kFilterBlock &&
                         w.kernel * c.inputs <= kMaxPatch;
    pixels_per_run = by_rows ? w.kernel : 1;
    run = pixels_per_run * c.inputs;
    segments = c.window.taps() / pixels_per_run;
    slab_length = ceil_div(run, ceil_div(run, kSlabDepth));
    slab_segments = at_most(segments, at_most(kSlabDepth / slab_length, kMaxSegments));
    const int64_t panel_size = slab_segments * slab_length * panel_blocks * kFilterBlock;
    slab_blocks = (panel_size < kSlabSize ? kSlabSize / panel_size : 1) * panel_blocks;
  }

  Slab slab(int64_t block, int64_t last_block, int64_t segment, int64_t start) const {
    return {{block, at_most(block + slab_blocks, last_block)},
            {segment, at_most(segment + slab_segments, segments)},
            start,
            at_most(slab_length, run - start)};
  }

  // It has no blocks if `s` was the last.
  Slab after(const Slab& s, int64_t last_block) const {
    if (s.start + s.length < run) {
      return slab(s.blocks.begin, last_block, s.segments.begin, s.start + s.length);
    }
    if (s.segments.end < segments) return slab(s.blocks.begin, last_block, s.segments.end, 0);
    return slab(s.blocks.end, last_block, 0, 0);
  }
};

// One slab's part in the result.
struct SlabWork {
  Slab slab;
  const void* weights;
  RowFormat format;
  int64_t block_stride, y_stride;
  int64_t width;               // In output channels.
  const float *bias, *addend;  // Either may be null. They and `y` start at the slab's channels.
  float* y;
  float low, high;
  Lookahead next;  // The next slab's weights, with no pace yet.

  SlabWork(const PackedConv& c, const Cuts& cuts, int64_t group, const Slab& s, const Slab& after)
      : slab(s),
        format(c.format),
        block_stride(c.depth() * kFilterBlock),
        y_stride(c.groups * c.outputs) {
    const auto weights_of = [&](const Slab& of) {
      return weights_from(c.filter, format,
                          (group * c.blocks() + of.blocks.begin) * block_stride +
                              (of.segments.begin * cuts.run + of.start) * kFilterBlock);
    };
    const bool first = s.segments.begin == 0 && s.start == 0;
    const bool last = after.blocks.begin != s.blocks.begin;
    const int64_t begin = group * c.outputs + s.blocks.begin * kFilterBlock;
    weights = weights_of(s);
    width = at_most(s.blocks.end * kFilterBlock, c.outputs) - s.blocks.begin * kFilterBlock;
    y = c.y + begin;
    bias = first ? c.bias + begin : nullptr;
    addend = !first ? y : c.residual ? c.residual + begin : nullptr;
    low = last ? c.low : -kInfinity;
    high = last ? c.high : kInfinity;
    if (after.blocks.size() == 0) return;
    const int64_t bytes =
        after.segments.size() * after.length * kFilterBlock * weight_bytes(format);
    next = {static_cast<const float*>(weights_of(after)), after.blocks.size(), bytes,
            block_stride * weight_bytes(format) / int64_t{sizeof(float)}};
  }
};

inline constexpr int kSkippingPanelBlocks = tuning::skipping_panel_blocks(kBytes);

// Whether a sample of the image has enough zeros, and the layer enough work, to repay skipping
// them.
bool worth_skipping_zeros(const PackedConv& conv, int64_t group, Interval pixels, Interval blocks);
void multiply_skipping_zeros(const PackedConv& conv, int64_t group, Interval pixels,
                             const SlabWork& work);

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
