// Convolution and its two adjoints, in float and double. All are threaded, give the same bits at
// any thread count, and accept empty tensors.
#pragma once

#include "kernels/windows/window.h"

namespace opreg {

// X has `window.channels` channels and Y has `filters`. W is [filters, channels / groups, taps], or
// [filters, taps, channels / groups] when channels are last.
struct Convolution {
  Window window;
  int64_t filters, groups;

  int64_t group_channels() const { return window.channels / groups; }
  int64_t group_filters() const { return filters / groups; }
  int64_t filter_size() const { return group_channels() * window.taps(); }
  bool is_depthwise() const { return group_channels() == 1 && group_filters() == 1; }
};

// Y = X * W + bias. The bias may be null.
template <class T>
void convolve(const Convolution& conv, const T* x, const T* w, const T* bias, T* y);

// The adjoint in X, plus a bias for each channel of X, which may be null.
template <class T>
void convolve_transposed(const Convolution& conv, const T* y, const T* w, const T* bias, T* x);

// The adjoint in W.
template <class T>
void filter_gradient(const Convolution& conv, const T* x, const T* y, T* w);

// The sum of each channel of [batch, channels, pixels]. Channels-last images have 1 pixel here.
template <class T>
void bias_gradient(int64_t batch, int64_t channels, int64_t pixels, const T* y, T* bias);

}  // namespace opreg
