#include "kernels/reduction/reduce_loops.h"

#include "kernels/elementwise/functors/arithmetic.h"

namespace opreg {
namespace {

using namespace vec;

template <class T, template <class> class F>
constexpr T kIdentity = 0;
template <class T>
constexpr T kIdentity<T, fn::Mul> = 1;
template <class T>
constexpr T kIdentity<T, fn::Max> = -kInfinity;
template <class T>
constexpr T kIdentity<T, fn::Min> = kInfinity;

template <class T, template <class> class F>
void rows(void* out, const void* in, int64_t count, int64_t width) {
  constexpr int kStep = kLanes<T>;
  constexpr F<Of<T>> f;
  const T* x = static_cast<const T*>(in);
  for (int64_t row = 0; row < count; ++row, x += width) {
    Of<T> even = splat(kIdentity<T, F>), odd = even;
    int64_t i = 0;
    for (; i + 4 * kStep <= width; i += 4 * kStep) {
      even = f(even, f(load(x + i), load(x + i + kStep)));
      odd = f(odd, f(load(x + i + 2 * kStep), load(x + i + 3 * kStep)));
    }
    for_each<T>(width - i, [&](int64_t j, auto n) {
      even = f(even, keep_first(load(x + i + j, n), n, kIdentity<T, F>));
    });
    static_cast<T*>(out)[row] =
        reduce(f(even, odd), [](auto a, auto b) { return F<decltype(a)>{}(a, b); });
  }
}

template <class T, template <class> class F>
void columns(void* out, const void* in, int64_t count, int64_t width, int64_t stride, bool resume) {
  constexpr F<Of<T>> f;
  T* totals = static_cast<T*>(out);
  // Wide rows go a few at a time, which is as many streams as the prefetcher follows.
  const int64_t band = width > 4 * kLanes<T> ? 8 : count;
  for (int64_t first = 0; first < count; first += band, resume = true) {
    const int64_t last = first + band < count ? first + band : count;
    for_each<T>(width, [&](int64_t j, auto n) {
      Of<T> total = resume ? load(totals + j, n) : splat(kIdentity<T, F>);
      for (int64_t row = first; row < last; ++row) {
        total = f(total, load(static_cast<const T*>(in) + row * stride + j, n));
      }
      store(totals + j, total, n);
    });
  }
}

template <class T, template <class> class... Fs>
constexpr ReduceLoops<T> kLoops{{{rows<T, Fs>, columns<T, Fs>}...}};

}  // namespace

OPREG_DEFINE_SIMD(ReduceLoops<float>, kLoops<float, fn::Add, fn::Mul, fn::Max, fn::Min>)
OPREG_DEFINE_SIMD(ReduceLoops<double>, kLoops<double, fn::Add, fn::Mul, fn::Max, fn::Min>)

}  // namespace opreg
