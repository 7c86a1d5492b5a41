#include "kernels/windows/overlapping_maxima.h"

#include <algorithm>
#include <limits>

#include "core/memory.h"
#include "core/parallel.h"

namespace opreg {
namespace {

constexpr int64_t kMostKernel = 16;  // Keeps the margins of a staged row small.
constexpr int64_t kLeastWidth = 12;  // Narrower planes fill vectors better when transposed.

// The windows that cover each pixel of an axis.
struct Coverage : Scratch<Interval> {
  explicit Coverage(const WindowAxis& a) : Scratch<Interval>(a.input) {
    for (int64_t i = 0; i < a.input; ++i) {
      data()[i] = steps_inside(a.position(0, a.kernel - 1) - i, a.stride, a.output, a.kernel);
    }
  }
};

}  // namespace

bool can_collect_at_maxima(const Window& window) {
  const WindowAxis &h = window.height, &w = window.width;
  if (window.rank > 2 || h.dilation > 1 || w.dilation > 1 || w.stride >= w.kernel) return false;
  return window.channels_last || (w.input >= kLeastWidth && w.kernel <= kMostKernel &&
                                  w.stride <= 2 && w.pad_begin >= 0 && w.pad_begin < w.kernel);
}

template <class T>
void collect_at_maxima(const Window& window, const T* x, const T* y, const T* dy, T* dx) {
  const WindowAxis &h = window.height, &w = window.width;
  const int64_t planes = window.batch * window.channels;
  if (planes == 0 || window.input_pixels() == 0) return;
  const MaximaKernels<T>& kernels = simd<MaximaKernels<T>>();
  const Coverage rows(h), columns(window.channels_last ? w : WindowAxis{});
  const MaximaJob<T> job{window, rows.data(), columns.data(), x, y, dy, dx};
  if (window.channels_last) {
    return parallel_for(
        window.batch * window.input_pixels(), grain_for(4 * window.channels),
        [&](int64_t begin, int64_t end) { kernels.collect_pixels(job, {begin, end}); });
  }
  // Whole vectors are loaded and stored past the ends.
  const int64_t used = std::max(w.input, w.output * w.stride) + w.kernel;
  const int64_t pitch = (used / kernels.lanes + 3) * kernels.lanes, size = 2 * h.output * pitch;
  parallel_for(planes, grain_for(4 * window.input_pixels()), [&](int64_t begin, int64_t end) {
    const Scratch<T> staged(size);
    std::fill_n(staged.data(), size, std::numeric_limits<T>::quiet_NaN());
    kernels.collect_planes(job, {begin, end}, staged.data(), pitch);
  });
}

template void collect_at_maxima(const Window&, const float*, const float*, const float*, float*);
template void collect_at_maxima(const Window&, const double*, const double*, const double*,
                                double*);

}  // namespace opreg
