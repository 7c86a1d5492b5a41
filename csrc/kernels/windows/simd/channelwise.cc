#include "kernels/gemm/simd/tile.h"
#include "kernels/math/simd/sum.h"
#include "kernels/windows/channelwise_kernels.h"

namespace opreg {
namespace {

using namespace vec;

#define OPREG_INLINE_LAMBDA __attribute__((always_inline))

template <int Value>
struct Constant {
  static constexpr int kValue = Value;
};

// `Count` windows side by side, which all have the same taps on the image, and a vector of
// channels.
template <class T, int Count, class N>
struct Group {
  static constexpr int kCount = Count;
  const ChannelwiseJob<T>& job;
  int64_t od, oh, ow, pixel;
  Interval planes, rows, columns;
  int64_t channel;
  N n;

  // Calls `body(i, at)` for each window, where `at` is the offset of its output.
  template <class Body>
  OPREG_INLINE void each_window(Body body) const {
    OPREG_UNROLL for (int i = 0; i < Count; ++i) body(i, (pixel + i) * job.pitch + channel);
  }

  // Calls `body(tap, at, step)` for each tap, which window i reads at offset `at + i * step`.
  template <class Body>
  OPREG_INLINE void each_tap(Body body) const {
    const WindowAxis &d = job.window.depth, &h = job.window.height, &w = job.window.width;
    if (columns.size() == 0) return;
    const int64_t left = w.position(ow, columns.begin);
    for (int64_t td = planes.begin; td < planes.end; ++td) {
      for (int64_t th = rows.begin; th < rows.end; ++th) {
        const int64_t row = d.position(od, td) * h.input + h.position(oh, th);
        int64_t at = (row * w.input + left) * job.pitch + channel;
        int64_t tap = (td * h.kernel + th) * w.kernel + columns.begin;
        for (int64_t left_over = columns.size(); left_over > 0; --left_over) {
          body(tap++, at, w.stride * job.pitch);
          at += w.dilation * job.pitch;
        }
      }
    }
  }

  OPREG_INLINE int64_t weight(int64_t tap) const { return tap * job.window.channels + channel; }
};

template <class T, class Body>
OPREG_INLINE void for_each_group(const ChannelwiseJob<T>& job, Body body) {
  // Doubles go one window at a time, which halves the code.
  constexpr int kWide = sizeof(T) == 4 ? 4 : 1;
  const WindowAxis &d = job.window.depth, &h = job.window.height, &w = job.window.width;
  const int64_t first_whole = w.windows_of(0).begin, end_whole = w.windows_of(w.kernel - 1).end;
  int64_t pixel = 0;
  for (int64_t od = 0; od < d.output; ++od) {
    for (int64_t oh = 0; oh < h.output; ++oh) {
      const Interval planes = d.taps_of(od), rows = h.taps_of(oh);
      int64_t ow = 0;
      const auto visit = [&](auto count, Interval columns) OPREG_INLINE_LAMBDA {
        constexpr int kCount = decltype(count)::kValue;
        for_each<T>(job.channels, [&](int64_t c, auto n) OPREG_INLINE_LAMBDA {
          body(Group<T, kCount, decltype(n)>{job, od, oh, ow, pixel, planes, rows, columns, c, n});
        });
        ow += kCount;
        pixel += kCount;
      };
      while (ow < w.output) {
        if (kWide > 1 && ow >= first_whole && ow + kWide <= end_whole) {
          visit(Constant<kWide>{}, {0, w.kernel});
        } else {
          visit(Constant<1>{}, w.taps_of(ow));
        }
      }
    }
  }
}

template <class T, Tap Kind>
void gather(const ChannelwiseJob<T>& shared) {
  const ChannelwiseJob<T> job = shared;  // A copy, which stores cannot be thought to change.
  for_each_group(job, [&](const auto group) OPREG_INLINE_LAMBDA {
    constexpr int kCount = decltype(group)::kCount;
    Of<T> start = {}, results[kCount], maxima[kCount];
    if (Kind == Tap::Max) start = splat(static_cast<T>(-__builtin_inf()));
    if (Kind == Tap::Weighted && job.bias) start = load(job.bias + group.channel, group.n);
    group.each_window([&](int i, int64_t at) OPREG_INLINE_LAMBDA {
      results[i] = start;
      maxima[i] = Kind == Tap::AtMaximum ? load(job.y + at, group.n) : start;
    });
    group.each_tap([&](int64_t tap, int64_t at, int64_t step) OPREG_INLINE_LAMBDA {
      Of<T> weight = {};
      if (Kind == Tap::Weighted) weight = load(job.weights + group.weight(tap), group.n);
      OPREG_UNROLL for (int i = 0; i < kCount; ++i, at += step) {
        const Of<T> value = load(job.from + at, group.n);
        if (Kind == Tap::Max) results[i] = value != value ? value : max(value, results[i]);
        if (Kind == Tap::Sum) results[i] += value;
        if (Kind == Tap::Weighted) results[i] += value * weight;
        if (Kind == Tap::AtMaximum) {
          results[i] += load(job.x + at, group.n) == maxima[i] ? value : Of<T>{};
        }
      }
    });
    group.each_window([&](int i, int64_t at) OPREG_INLINE_LAMBDA {
      if (Kind == Tap::Sum && job.scales) results[i] *= job.scales[group.pixel + i];
      store(job.to + at, results[i], group.n);
    });
  });
}

template <class T, Tap Kind>
void scatter(const ChannelwiseJob<T>& shared) {
  const ChannelwiseJob<T> job = shared;
  for_each_group(job, [&](const auto group) OPREG_INLINE_LAMBDA {
    constexpr int kCount = decltype(group)::kCount;
    Of<T> values[kCount], maxima[kCount];
    group.each_window([&](int i, int64_t at) OPREG_INLINE_LAMBDA {
      values[i] = load(job.from + at, group.n);
      if (Kind == Tap::Sum && job.scales) values[i] *= job.scales[group.pixel + i];
      maxima[i] = Kind == Tap::AtMaximum ? load(job.y + at, group.n) : Of<T>{};
    });
    group.each_tap([&](int64_t tap, int64_t at, int64_t step) OPREG_INLINE_LAMBDA {
      Of<T> weight = {};
      if (Kind == Tap::Weighted) weight = load(job.weights + group.weight(tap), group.n);
      OPREG_UNROLL for (int i = 0; i < kCount; ++i, at += step) {
        Of<T> value = values[i];
        if (Kind == Tap::Weighted) value *= weight;
        if (Kind == Tap::AtMaximum)
          value = load(job.x + at, group.n) == maxima[i] ? value : Of<T>{};
        store(job.to + at, load(job.to + at, group.n) + value, group.n);
      }
    });
  });
}

template <class T>
void correlate(const ChannelwiseJob<T>& shared) {
  const ChannelwiseJob<T> job = shared;
  for_each_group(job, [&](const auto group) OPREG_INLINE_LAMBDA {
    constexpr int kCount = decltype(group)::kCount;
    Of<T> values[kCount];
    group.each_window([&](int i, int64_t at)
                          OPREG_INLINE_LAMBDA { values[i] = load(job.y + at, group.n); });
    group.each_tap([&](int64_t tap, int64_t at, int64_t step) OPREG_INLINE_LAMBDA {
      Of<T> sum = {};
      OPREG_UNROLL for (int i = 0; i < kCount; ++i, at += step) {
        sum += values[i] * load(job.x + at, group.n);
      }
      T* total = job.to + group.weight(tap);
      store(total, load(total, group.n) + sum, group.n);
    });
  });
}

template <class T>
T max_of(const T* plane, int64_t size) {
  constexpr auto kLowest = static_cast<T>(-__builtin_inf());
  const auto larger = [](auto a, auto b) { return a != a ? a : a > b ? a : b; };
  Of<T> most = splat(kLowest);
  for_each<T>(size, [&](int64_t i, auto n) {
    most = larger(keep_first(load(plane + i, n), n, kLowest), most);
  });
  return reduce(most, larger);
}

template <class T>
T sum_of(const T* plane, int64_t size) {
  return sum_terms<T>(size, [&](int64_t i, auto n) { return load(plane + i, n); });
}

template <class T>
void double_at_maxima(const T* x, const T* y, const T* dy, T* dx, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each<T>(2 * width, [&](int64_t i, auto n) {
      const int64_t window = row * width + i / 2;
      const int count = at_most(width - i / 2, kLanes<T> / 2);
      const Of<T> most = load(y + window, count), share = load(dy + window, count);
      for (int64_t at = 4 * row * width + i, half = 0; half < 2; ++half, at += 2 * width) {
        const auto wins = load(x + at, n) == interleave<0>(most, most);
        store(dx + at, wins ? interleave<0>(share, share) : Of<T>{}, n);
      }
    });
  }
}

}  // namespace

#define OPREG_DEFINE_FOR(T)                                                                   \
  OPREG_DEFINE_SIMD(                                                                          \
      ChannelwiseKernels<T>,                                                                  \
      {gather<T, Tap::Max>, gather<T, Tap::Sum>, gather<T, Tap::Weighted>,                    \
       gather<T, Tap::AtMaximum>},                                                            \
      {nullptr, scatter<T, Tap::Sum>, scatter<T, Tap::Weighted>, scatter<T, Tap::AtMaximum>}, \
      correlate, max_of, sum_of, double_at_maxima)
OPREG_DEFINE_FOR(float)
OPREG_DEFINE_FOR(double)

}  // namespace opreg
