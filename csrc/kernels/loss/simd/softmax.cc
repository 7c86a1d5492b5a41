#include "kernels/loss/softmax.h"

#include "kernels/math/simd/exp_log.h"

namespace opreg {
namespace {

using namespace vec;

// The kernels are written once, over two ways to walk lanes. `each` visits their vectors, and
// `sum` and `peak` turn a vector of partial results into one that has each lane's in every place.

// Calls `body(i, n)` as `lanes.each` does, which adds to the `sums`. They start afresh after each
// run of classes and are totalled apart, or a long one would stop growing.
template <class Lanes, class Body, class... V>
OPREG_INLINE void add_up(Lanes lanes, Body body, V&... sums) {
  constexpr int64_t kRun = 1024 * Lanes::kClassesPerVector;
  for (int64_t first = 0; first < lanes.classes; first += kRun) {
    const auto add_run = [&](auto... earlier) __attribute__((always_inline)) {
      ((sums = V{}), ...);
      lanes.part(first, lanes.classes - first < kRun ? lanes.classes - first : kRun).each(body);
      ((sums += earlier), ...);
    };
    add_run(sums...);
  }
}

// One contiguous lane.
template <class T>
struct Row {
  int64_t start, classes;
  static constexpr int count = 1, kClassesPerVector = kLanes<T>;

  OPREG_INLINE Row part(int64_t first, int64_t size) const { return {start + first, size}; }
  template <class Body>
  OPREG_INLINE void each(Body body) const {
    for_each<T>(classes, [&](int64_t i, auto n) { body(start + i, n); });
  }
  OPREG_INLINE Of<T> sum(Of<T> v) const { return splat(sum_lanes(v)); }
  OPREG_INLINE Of<T> peak(Of<T> v) const { return splat(max_lane(v)); }
};

// `count` adjacent lanes, each in its own place of a vector.
template <class T>
struct Columns {
  int64_t start, classes, stride;
  int count;
  static constexpr int kClassesPerVector = 1;

  OPREG_INLINE Columns part(int64_t first, int64_t size) const {
    return {start + first * stride, size, stride, count};
  }
  template <class Body>
  OPREG_INLINE void each(Body body) const {
    for (int64_t i = 0; i < classes; ++i) body(start + i * stride, count);
  }
  OPREG_INLINE Of<T> sum(Of<T> v) const { return v; }
  OPREG_INLINE Of<T> peak(Of<T> v) const { return v; }
};

template <class T, class Visit>
OPREG_INLINE void walk(const SoftmaxLayout layout, int64_t begin, int64_t end, Visit visit) {
  if (layout.inner == 1) {
    for (int64_t i = begin; i < end; ++i) visit(i, Row<T>{i * layout.classes, layout.classes});
    return;
  }
  for (int64_t lane = begin, count; lane < end; lane += count) {
    count = layout.inner - lane % layout.inner;
    if (count > end - lane) count = end - lane;
    if (count > kLanes<T>) count = kLanes<T>;
    visit(lane,
          Columns<T>{layout.start(lane), layout.classes, layout.inner, static_cast<int>(count)});
  }
}

template <class T>
void forward(const SoftmaxLayout& layout, int64_t begin, int64_t end, T* y, const T* x,
             double* log_totals) {
  constexpr auto kLowest = static_cast<T>(-__builtin_inf());
  const bool logarithm = layout.log;
  walk<T>(layout, begin, end, [=](int64_t first, auto lanes) {
    Of<T> peak = splat(kLowest), total = {}, whole = {};
    lanes.each(
        [&](int64_t i, auto n) { peak = max(peak, keep_first(load(x + i, n), n, kLowest)); });
    peak = lanes.peak(peak);
    const auto weigh = [&](int64_t i, auto n) {
      const Of<T> weight = keep_first(exp(keep_first(load(x + i, n) - peak, n, T{0})), n, T{0});
      if (logarithm) {
        // Weights of 1 are counted apart, or they would round away the others' sum.
        const Of<T> one = weight == 1 ? weight : Of<T>{};
        whole += one;
        total += weight - one;
      } else {
        store(y + i, weight, n);
        total += weight;
      }
    };
    add_up(lanes, weigh, total, whole);
    total = lanes.sum(total);
    const Of<T> scale = 1 / total;
    Of<T> log_total = total;
    if (logarithm) {
      const Of<T> excess = total + (lanes.sum(whole) - 1), rounded = 1 + excess;
      log_total = log(rounded) + (excess - (rounded - 1)) / rounded;  // log1p(excess).
    } else if (log_totals) {
      log_total = log(total);
    }
    if (logarithm) {
      lanes.each([&](int64_t i, auto n) { store(y + i, load(x + i, n) - peak - log_total, n); });
    } else {
      lanes.each([&](int64_t i, auto n) { store(y + i, load(y + i, n) * scale, n); });
    }
    for (int i = 0; log_totals && i < lanes.count; ++i) {
      log_totals[first + i] = double{peak[i]} + log_total[i];
    }
  });
}

template <class T>
void backward(const SoftmaxLayout& layout, int64_t begin, int64_t end, T* dx, const T* y,
              const T* dy) {
  const bool logarithm = layout.log;
  walk<T>(layout, begin, end, [=](int64_t, auto lanes) {
    Of<T> total = {};
    const auto add = [&](int64_t i, auto n) {
      total += logarithm ? load(dy + i, n) : load(y + i, n) * load(dy + i, n);
    };
    add_up(lanes, add, total);
    total = lanes.sum(total);
    lanes.each([&](int64_t i, auto n) {
      const Of<T> value = load(y + i, n), seed = load(dy + i, n);
      store(dx + i, logarithm ? seed - exp(value) * total : value * (seed - total), n);
    });
  });
}

}  // namespace

OPREG_DEFINE_SIMD(SoftmaxKernels<float>, forward, backward)
OPREG_DEFINE_SIMD(SoftmaxKernels<double>, forward, backward)

}  // namespace opreg
