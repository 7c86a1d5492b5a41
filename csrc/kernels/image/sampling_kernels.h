// The per-instruction-set half of sampling.h: finding the pixels around points, and their weights.
#pragma once

#include "core/isa.h"
#include "kernels/image/sampling.h"

namespace opreg {

// The pixels around some consecutive points, or corners. Each is then used for a few channels at a
// time, since all the planes of an image would compete for the same cache sets.
template <class T>
struct alignas(64) CornerBlock {
  static constexpr int kMaxPoints = 256, kMaxCorners = 1024;
  static constexpr int kPadding = 8;  // Points come in multiples of this, with zeros at the end.

  // In pixels. `scales` are how fast they move with the coordinates.
  double positions[kMaxSampledAxes][kMaxPoints];

  // A point's corners are `spacing` apart in these. One that is a zero is not `inside`, and is
  // zero in the others too.
  int64_t offsets[kMaxCorners];
  T inside[kMaxCorners];
  T weights[kMaxCorners];
  T slopes[kMaxSampledAxes][kMaxCorners];  // The weights' derivatives in the coordinates.

  double scales[kMaxSampledAxes];
  int64_t first;
  int points, corners, spacing;
};

template <class T>
struct SamplingKernels {
  // From the block's positions and scales, sets its other arrays.
  void (*find_corners)(CornerBlock<T>&, const Sampler&, const Samples<T>&, bool with_slopes);
};
OPREG_DECLARE_SIMD(SamplingKernels<float>);
OPREG_DECLARE_SIMD(SamplingKernels<double>);

}  // namespace opreg
