// The gradient of 1-D and 2-D max pooling whose windows overlap. Each pixel collects from the
// windows that cover it and is written once, where `spread_to_maxima` would update it for each.
#pragma once

#include "core/isa.h"
#include "kernels/windows/window.h"

namespace opreg {

bool can_collect_at_maxima(const Window& window);

// As `spread_to_maxima`, for such a window.
template <class T>
void collect_at_maxima(const Window& window, const T* x, const T* y, const T* dy, T* dx);

// The single-threaded, per-instruction-set half.
template <class T>
struct MaximaJob {
  Window window;
  const Interval *rows, *columns;  // The windows that cover each row, and each column.
  const T *x, *y, *dy;
  T* dx;
};

template <class T>
struct MaximaKernels {
  // With channels last: some pixels of the batch.
  void (*collect_pixels)(const MaximaJob<T>& job, Interval pixels);
  // With channels first: some planes. `staged` is all NaN, and has two rows of `pitch` elements
  // for each row of windows.
  void (*collect_planes)(const MaximaJob<T>& job, Interval planes, T* staged, int64_t pitch);
  int lanes;
};
OPREG_DECLARE_SIMD(MaximaKernels<float>);
OPREG_DECLARE_SIMD(MaximaKernels<double>);

}  // namespace opreg
