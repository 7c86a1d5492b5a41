#include "kernels/windows/overlapping_maxima.h"

#include "kernels/gemm/simd/tile.h"

namespace opreg {
namespace {

using namespace vec;

// Like `for_each`, but the last vector overlaps its neighbour rather than being partial.
template <class T, class Body>
OPREG_INLINE void cover(int64_t count, Body body) {
  if (count < kLanes<T>) return body(0, static_cast<int>(count));
  for (int64_t i = 0; i < count; i += kLanes<T>) body(at_most(i, count - kLanes<T>), All{});
}

template <class T>
void collect_pixels(const MaximaJob<T>& shared, Interval pixels) {
  const MaximaJob<T> job = shared;  // A copy, which stores cannot be thought to change.
  const WindowAxis &h = job.window.height, &w = job.window.width;
  const int64_t channels = job.window.channels, down = w.output * channels;
  for (int64_t row = pixels.begin / w.input, next = pixels.begin; next < pixels.end; ++row) {
    const Interval above = job.rows[row % h.input];
    const int64_t top = (row / h.input * h.output + above.begin) * down;
    for (const int64_t end = at_most((row + 1) * w.input, pixels.end); next < end; ++next) {
      const Interval beside = job.columns[next - row * w.input];
      const int64_t pixel = next * channels;
      cover<T>(channels, [&](int64_t c, auto n) __attribute__((always_inline)) {
        const Of<T> value = load(job.x + pixel + c, n);
        Of<T> sum = {};
        for (int64_t i = 0; i < above.size(); ++i) {
          for (int64_t ow = beside.begin; ow < beside.end; ++ow) {
            const int64_t at = top + i * down + ow * channels + c;
            const Of<T> more = sum + load(job.dy + at, n);
            sum = value == load(job.y + at, n) ? more : sum;
          }
        }
        store(job.dx + pixel + c, sum, n);
      });
    }
  }
}

// Puts each window's value at the last column that the window covers, with NaN in between.
template <class T>
OPREG_INLINE void stage_row(const WindowAxis& w, const T* from, T* to) {
  constexpr auto kNan = static_cast<T>(__builtin_nan(""));
  to += w.position(0, w.kernel - 1);
  cover<T>(w.output, [&](int64_t o, auto n) __attribute__((always_inline)) {
    const Of<T> values = keep_first(load(from + o, n), n, kNan);
    if (w.stride == 1) return store(to + o, values);
    store(to + 2 * o, interleave<0>(values, splat(kNan)));
    store(to + 2 * o + kLanes<T>, interleave<1>(values, splat(kNan)));
  });
}

// `Taps` is the kernel's width, or 0 for any.
template <class T, int Taps>
void collect_planes_with(const MaximaJob<T>& shared, Interval planes, T* staged, int64_t pitch) {
  const MaximaJob<T> job = shared;
  const WindowAxis h = job.window.height, w = job.window.width;
  const int64_t taps = Taps ? Taps : w.kernel;
  for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
    for (int64_t oh = 0; oh < h.output; ++oh) {
      const int64_t at = (plane * h.output + oh) * w.output;
      stage_row(w, job.y + at, staged + 2 * oh * pitch);
      stage_row(w, job.dy + at, staged + (2 * oh + 1) * pitch);
    }
    for (int64_t row = 0; row < h.input; ++row) {
      const Interval above = job.rows[row];
      const int64_t at = (plane * h.input + row) * w.input;
      cover<T>(w.input, [&](int64_t column, auto n) __attribute__((always_inline)) {
        const Of<T> value = load(job.x + at + column, n);
        Of<T> sum = {};
        for (int64_t oh = above.begin; oh < above.end; ++oh) {
          const T* y = staged + 2 * oh * pitch + column;
          for (int64_t t = 0; t < taps; ++t) {
            const Of<T> more = sum + load(y + pitch + t);
            sum = value == load(y + t) ? more : sum;
          }
        }
        store(job.dx + at + column, sum, n);
      });
    }
  }
}

template <class T>
void collect_planes(const MaximaJob<T>& job, Interval planes, T* staged, int64_t pitch) {
  (job.window.width.kernel == 3 ? collect_planes_with<T, 3>
                                : collect_planes_with<T, 0>)(job, planes, staged, pitch);
}

}  // namespace

OPREG_DEFINE_SIMD(MaximaKernels<float>, collect_pixels, collect_planes, kLanes<float>)
OPREG_DEFINE_SIMD(MaximaKernels<double>, collect_pixels, collect_planes, kLanes<double>)

}  // namespace opreg
