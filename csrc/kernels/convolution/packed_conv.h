// 2-D float convolution for inference: channels last, filters packed once, and the bias, a residual
// and a clamp applied while the sums are still in registers. A fully connected layer is the 1 x 1
// case.
#pragma once

#include "kernels/rows.h"
#include "kernels/windows/window.h"

namespace opreg {

// Filters are packed as [group][block][height][width][input channel][kFilterBlock], where a block
// is that many of a group's output channels and the last one is padded. The format is the same for
// every instruction set and every algorithm, so one copy serves any machine and any input shape.
// A depthwise filter is packed as one group with one input channel.
inline constexpr int kFilterBlock = 16;

struct PackedConv {
  Window window;
  int64_t groups;
  int64_t inputs, outputs;  // Channels in each group.
  const float *x, *bias;
  const void* filter;
  RowFormat format;       // Of the filter. Only the direct algorithm takes halves.
  const float* residual;  // Null, or shaped like Y. It may be Y.
  float* y;
  float low, high;     // Of the clamp, which lets NaN through.
  bool finite_filter;  // If so, zeros of X may be skipped.

  OPREG_INLINE const float* float_filter() const { return static_cast<const float*>(filter); }
  OPREG_INLINE int64_t blocks() const { return ceil_div(outputs, kFilterBlock); }
  OPREG_INLINE int64_t depth() const { return window.taps() * inputs; }
};

enum class ConvAlgorithm { Direct, Depthwise, Winograd };

inline bool is_depthwise(int64_t groups, int64_t inputs, int64_t outputs) {
  return groups > 1 && inputs == 1 && outputs == 1;
}

// Depends on the shapes alone.
ConvAlgorithm choose_algorithm(const PackedConv& conv, bool allow_winograd);

void convolve(const PackedConv& conv, ConvAlgorithm algorithm);

// A 1 x 1 convolution, then a depthwise one of its result, neither with a residual. The wide image
// between them, MobileNet's largest, never leaves the cache. `expand.y` and `depthwise.x` are
// unused.
void expand_and_convolve(PackedConv expand, PackedConv depthwise);

}  // namespace opreg
