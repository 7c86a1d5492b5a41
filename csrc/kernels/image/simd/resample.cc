#include "core/vec.h"
#include "kernels/image/resample_kernels.h"

namespace opreg {
namespace {

using namespace vec;

template <class T>
void combine_rows(const RowTerm* terms, const int64_t* starts, int64_t begin, int64_t end,
                  int64_t width, const T* x, T* y) {
  for (int64_t o = begin; o < end; ++o) {
    T* to = y + o * width;
    const RowTerm *term = terms + starts[o], *last = terms + starts[o + 1];
    if (term == last) __builtin_memset(to, 0, width * sizeof(T));
    // Two terms at a time, so that most rows are written once and never read.
    for (bool started = false; term != last; started = true) {
      const bool pair = last - term >= 2;
      const T *a = x + term[0].source * width, *b = x + term[pair].source * width;
      const T u = static_cast<T>(term[0].weight), v = static_cast<T>(term[pair].weight);
      for_each<T>(width, [&](int64_t i, auto n) {
        Of<T> sum = u * load(a + i, n);
        if (pair) sum += v * load(b + i, n);
        if (started) sum += load(to + i, n);
        store(to + i, sum, n);
      });
      term += 1 + pair;
    }
  }
}

// A few vectors of a row, each with `n` lanes.
template <class T, int Vectors, class N>
struct Strip {
  int64_t first;
  N n;
  Of<T> values[Vectors] = {};

  // Calls `body(value, column)` for each vector.
  template <class Body>
  OPREG_INLINE void each(Body body) {
#pragma GCC unroll 4
    for (int k = 0; k < Vectors; ++k) body(values[k], first + k * kLanes<T>);
  }
};

template <class T, class Body>
OPREG_INLINE void for_each_strip(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + 4 * kLanes<T> <= width; i += 4 * kLanes<T>) body(Strip<T, 4, All>{i, {}});
  for_each<T>(width - i, [&](int64_t j, auto n) { body(Strip<T, 1, decltype(n)>{i + j, n}); });
}

template <class T>
void collect(const RowSums& sums, const T* x, int64_t x_stride, T* y, int64_t y_stride) {
  for_each_strip<T>(sums.width, [&](auto strip) {
    for (int64_t o = 0; o < sums.count; ++o) {
      auto total = strip;
      for (int64_t k = sums.starts[o]; k < sums.starts[o + 1]; ++k) {
        const T weight = static_cast<T>(sums.terms[k].weight);
        const T* row = x + sums.terms[k].source * x_stride;
        total.each([&](Of<T>& sum, int64_t i) { sum += weight * load(row + i, strip.n); });
      }
      total.each([&](Of<T>& sum, int64_t i) { store(y + o * y_stride + i, sum, strip.n); });
    }
  });
}

template <class T>
void spread(const RowSums& sums, const T* dy, int64_t dy_stride, T* dx, int64_t dx_stride) {
  for_each_strip<T>(sums.width, [&](auto strip) {
    for (int64_t o = 0; o < sums.count; ++o) {
      strip.each([&](Of<T>& value, int64_t i) { value = load(dy + o * dy_stride + i, strip.n); });
      for (int64_t k = sums.starts[o], end = sums.starts[o + 1]; k < end; ++k) {
        const T weight = static_cast<T>(sums.terms[k].weight);
        T* row = dx + sums.terms[k].source * dx_stride;
        strip.each([&](Of<T>& value, int64_t i) {
          store(row + i, load(row + i, strip.n) + weight * value, strip.n);
        });
      }
    }
  });
}

}  // namespace

OPREG_DEFINE_SIMD(ResampleKernels<float>, combine_rows, collect, spread)
OPREG_DEFINE_SIMD(ResampleKernels<double>, combine_rows, collect, spread)

}  // namespace opreg
