#include "kernels/softmax.h"

#include "kernels/simd/exp_log.h"

namespace opreg {
namespace {

using namespace vec;

template <class T>
void forward(T* y, const T* x, int64_t rows, int64_t width) {
  constexpr auto kLowest = static_cast<T>(-__builtin_inf());
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    Of<T> peaks = splat(kLowest), totals = {};
    for_each<T>(width, [&](int64_t i, auto n) {
      peaks = max(peaks, keep_first(load(x + i, n), n, kLowest));
    });
    const T peak = max_lane(peaks);
    for_each<T>(width, [&](int64_t i, auto n) {
      const Of<T> weight = keep_first(exp(load(x + i, n) - peak), n, T{0});
      store(y + i, weight, n);
      totals += weight;
    });
    const T scale = 1 / sum_lanes(totals);
    for_each<T>(width, [&](int64_t i, auto n) { store(y + i, load(y + i, n) * scale, n); });
  }
}

template <class T>
void backward(T* dx, const T* y, const T* dy, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, dx += width, y += width, dy += width) {
    Of<T> products = {};
    for_each<T>(width, [&](int64_t i, auto n) { products += load(y + i, n) * load(dy + i, n); });
    const T mean = sum_lanes(products);
    for_each<T>(width, [&](int64_t i, auto n) {
      store(dx + i, load(y + i, n) * (load(dy + i, n) - mean), n);
    });
  }
}

}  // namespace

OPREG_DEFINE_SIMD(SoftmaxKernels<float>, forward, backward)
OPREG_DEFINE_SIMD(SoftmaxKernels<double>, forward, backward)

}  // namespace opreg
