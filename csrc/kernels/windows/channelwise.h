// Windows that keep channels apart: pooling and depthwise convolution, in float and double. All are
// threaded, give the same bits at any thread count, and accept empty tensors.
//
// `x` and `dx` are shaped like the window's input, `y` and `dy` like its output.
#pragma once

#include "kernels/windows/window.h"

namespace opreg {

// NaN wins. A window that misses the image gives -infinity.
template <class T>
void max_pool(const Window& window, const T* x, T* y);

// Each dy goes to every element of its window that equals y.
template <class T>
void spread_to_maxima(const Window& window, const T* x, const T* y, const T* dy, T* dx);

// The adjoint of that.
template <class T>
void sum_at_maxima(const Window& window, const T* x, const T* y, const T* dx, T* dy);

// `scales` has a factor for each output pixel, or is null.
template <class T>
void sum_pool(const Window& window, const T* x, const T* scales, T* y);

// The adjoint of that.
template <class T>
void spread(const Window& window, const T* y, const T* scales, T* x);

// As in convolution.h, with one filter for each channel. The image must not be empty.
template <class T>
void depthwise(const Window& window, const T* x, const T* w, const T* bias, T* y);
template <class T>
void depthwise_transposed(const Window& window, const T* y, const T* w, const T* bias, T* x);
template <class T>
void depthwise_filter_gradient(const Window& window, const T* x, const T* y, T* w);

}  // namespace opreg
