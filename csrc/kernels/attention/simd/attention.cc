#include "kernels/attention/attention.h"

#include "kernels/math/simd/exp_log.h"
#include "kernels/math/simd/sum.h"

namespace opreg {
namespace {

using namespace vec;

// Each pass over a row ends in a sum across lanes, whose latency the next row's work hides.
template <class T>
void weigh(const Attention<T>& attention, T* scores, int64_t stride, T* factors) {
  constexpr auto kLowest = static_cast<T>(-__builtin_inf());
  const Attention<T> a = attention;
  T* const peaks = factors;
  for (int64_t i = 0; i < a.queries; ++i) {
    T* row = scores + i * stride;
    const T* mask = a.mask.from(i, 0).data;
    const bool varies = a.mask.column_stride != 0;
    const Of<T> common = splat(varies || a.keys == 0 ? T{0} : *mask);
    Of<T> peak = splat(kLowest);
    for_each<T>(a.keys, [&](int64_t j, auto n) {
      const Of<T> score = load(row + j, n) * a.scale + (varies ? load(mask + j, n) : common);
      store(row + j, score);
      peak = max(peak, keep_first(score, n, kLowest));
    });
    peaks[i] = max_lane(peak);
  }
  for (int64_t i = 0; i < a.queries; ++i) {
    T* row = scores + i * stride;
    const T peak = peaks[i];
    const T total = sum_terms<T>(a.keys, [&](int64_t j, auto n) {
      const Of<T> weight = keep_first(exp(keep_first(load(row + j) - peak, n, T{0})), n, T{0});
      store(row + j, weight);
      return weight;
    });
    const bool dropped = a.keys == 0 || (a.zero_nans && total != total);
    if (dropped) __builtin_memset(row, 0, a.keys * sizeof(T));
    factors[i] = dropped ? 1 : 1 / total;
  }
}

template <class T>
void scale_results(const Attention<T>& a, const T* factors) {
  for (int64_t i = 0; i < a.queries; ++i) {
    T* y = a.y + i * a.y_stride;
    const T factor = factors[i];
    for_each<T>(a.width, [&](int64_t j, auto n) { store(y + j, load(y + j, n) * factor, n); });
  }
}

}  // namespace

OPREG_DEFINE_SIMD(AttentionKernels<float>, weigh, scale_results)
OPREG_DEFINE_SIMD(AttentionKernels<double>, weigh, scale_results)

}  // namespace opreg
