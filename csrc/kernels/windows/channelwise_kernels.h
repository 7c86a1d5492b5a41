// The single-threaded, per-instruction-set half of channelwise.h. Vectors run across channels.
#pragma once

#include "core/isa.h"
#include "kernels/windows/window.h"

namespace opreg {

// What a tap's value is multiplied by or combined with.
enum class Tap { Max, Sum, Weighted, AtMaximum };

// One channels-last image. A kernel ignores the operands that its kind of tap has no use for.
template <class T>
struct ChannelwiseJob {
  Window window;
  int64_t channels, pitch;  // Pixels are `pitch` elements apart.
  const T* from = nullptr;
  T* to = nullptr;
  const T *x = nullptr, *y = nullptr;
  const T *weights = nullptr, *bias = nullptr;  // Weights are [taps, window.channels].
  const T* scales = nullptr;                    // One for each output pixel.
};

template <class T>
struct ChannelwiseKernels {
  using Kernel = void (*)(const ChannelwiseJob<T>& job);
  // By `Tap`. From the image to its windows, and back. Scattering adds to what is there.
  Kernel gather[4], scatter[4];
  // Adds each tap's products of `x` and `y` to `to`, which is laid out like weights.
  Kernel correlate;
  // For windows that are whole planes, with vectors along them: the largest value, and the sum.
  T (*max_of)(const T* plane, int64_t size), (*sum_of)(const T* plane, int64_t size);
  // Scatters to maxima where 2x2 windows tile `rows` rows of planes, `width` windows to a row.
  void (*double_at_maxima)(const T* x, const T* y, const T* dy, T* dx, int64_t rows, int64_t width);
};
OPREG_DECLARE_SIMD(ChannelwiseKernels<float>);
OPREG_DECLARE_SIMD(ChannelwiseKernels<double>);

}  // namespace opreg
