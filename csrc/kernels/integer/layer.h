// Convolution of 8-bit codes with 8-bit weights, channels last, with exact 32-bit sums that are
// scaled, clamped and rounded while they are in the cache. A matrix product is the 1 x 1 case.
#pragma once

#include "kernels/integer/codes.h"

namespace opreg {

inline constexpr int kIntegerBlock = 16;  // Output channels that are packed together.
inline constexpr int kIntegerPanel = 64;  // Output channels that are finished together.

// A filter of [group][output][tap][input] is packed as these runs of int32s, alike for every
// instruction set. Unsigned weights and their zero points are first made signed.
//
//   flags    kIntegerBlock of them, of which `Flag` names those in use
//   totals   for each output, the sum of its weights less their zero point
//   zeros    for each output, that zero point
//   weights  [group][block][quad][kIntegerBlock], where each is four weights of one output
//
// A group's outputs are padded to whole blocks, and their weights to whole quads, with zeros. A
// depthwise filter is packed as one group, whose weights are [tap][output], each less its zero
// point.
struct IntegerFilter {
  enum Flag {
    kHasZeros,  // Some zero point is not 0.
    kIsWide,    // Two neighbours' products with bytes can add up to more than 16 bits.
  };
  int64_t groups, outputs, taps, inputs;  // Channels are counted in one group.

  OPREG_INLINE bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }
  OPREG_INLINE int64_t depth() const { return taps * inputs; }
  OPREG_INLINE int64_t quads() const { return is_depthwise() ? taps : ceil_div(depth(), 4); }
  OPREG_INLINE int64_t packed_groups() const { return is_depthwise() ? 1 : groups; }
  // These count the outputs of a packed group.
  OPREG_INLINE int64_t width() const { return is_depthwise() ? groups : outputs; }
  OPREG_INLINE int64_t padded_width() const { return round_up(width(), kIntegerBlock); }
  OPREG_INLINE int64_t panels() const { return ceil_div(width(), kIntegerPanel); }

  OPREG_INLINE int64_t totals_at() const { return kIntegerBlock; }
  OPREG_INLINE int64_t zeros_at() const { return totals_at() + packed_groups() * padded_width(); }
  OPREG_INLINE int64_t weights_at() const { return zeros_at() + packed_groups() * padded_width(); }
  OPREG_INLINE int64_t size() const {
    return weights_at() + packed_groups() * padded_width() * quads();
  }
};

// Bytes of either sign: one for each output channel, one for all, or with a count of 0 none.
struct ZeroPoints {
  const uint8_t* bytes;
  int64_t count;
};

// Returns the greatest magnitude that a sum can have.
int64_t pack_integer_filter(const IntegerFilter& filter, const uint8_t* weights, bool is_signed,
                            ZeroPoints zeros, int32_t* packed);

// With `s` for the sum of an output's products and its `bias`, wrapped to 32 bits:
//
//   Sums    s
//   Floats  clamp(s * (x_coding.scale * scales) + shifts + residual)
//   Codes   the code of that without the residual, and then the `sum` of that code and the residual
struct IntegerLayer {
  enum class Result { Sums, Floats, Codes };

  Window window;
  IntegerFilter filter;
  Result result;
  Coding x_coding;
  const uint8_t* x;
  const int32_t* packed;
  const float* scales;
  int64_t scale_step;   // 0 if all outputs have one scale, or else 1.
  const int32_t* bias;  // Each of these three may be null.
  const float* shifts;
  const void* residual;  // Shaped and typed like Y. It may be Y.
  void* y;
  float y_scale;      // 1 but for codes.
  Rounding rounding;  // Floats are only clamped.
  CodeSum sum;
};

void convolve(const IntegerLayer& layer);

// Some panels of one packed group, at some output pixels, which are taken `band` at a time.
struct IntegerTask {
  int64_t group;
  Interval panels, pixels;
  int64_t band;
  int32_t* starts;  // Scratch for each channel of the panels.
  float *scales, *shifts;
  uint8_t* rows;      // Scratch for a band's windows: `row_bytes` each.
  int64_t row_bytes;  // Whole cache lines, with room for a vector to spill over the end.
  int32_t* row_sums;  // Scratch for each of those.
};

struct IntegerProductKernels {
  void (*run)(const IntegerLayer& layer, const IntegerTask& task);
};
OPREG_DECLARE_DOT_SIMD(IntegerProductKernels);

struct IntegerDepthwiseKernels {
  void (*run)(const IntegerLayer& layer, const IntegerTask& task);
};
OPREG_DECLARE_SIMD(IntegerDepthwiseKernels);

}  // namespace opreg
