#include "kernels/attention/attention.h"

#include <algorithm>

#include "core/memory.h"

namespace opreg {

// K is packed anew for each batch of queries, so a batch is not made small even if keys are many.
int64_t queries_at_once(int64_t queries, int64_t keys) {
  constexpr int64_t kScores = 72 << 10, kLeast = 48, kMost = 288;
  const int64_t most = std::clamp(kScores / std::max<int64_t>(keys, 1), kLeast, kMost);
  return queries <= most ? std::max<int64_t>(queries, 1)
                         : ceil_div(queries, ceil_div(queries, most));
}

template <class T>
void attend(const Attention<T>& a) {
  const AttentionKernels<T>& kernels = simd<AttentionKernels<T>>();
  const int64_t stride = round_up(a.keys, int64_t{16}) | 16;  // Odd, to spread over the cache.
  const Scratch<T> scores(a.queries * (stride + 1));
  T* factors = &scores[a.queries * stride];
  gemm(Gemm<T>{a.queries, a.one_key ? 1 : a.keys, a.depth, a.q, a.k, scores.data(), stride});
  for (int64_t i = 0; a.one_key && i < a.queries; ++i) {
    std::fill_n(&scores[i * stride], a.keys, T{scores[i * stride]});
  }
  kernels.weigh(a, scores.data(), stride, factors);
  gemm(Gemm<T>{a.queries, a.width, a.keys, row_major<T>(scores.data(), stride), a.v, a.y,
               a.y_stride});
  kernels.scale_results(a, factors);
}

template void attend(const Attention<float>&);
template void attend(const Attention<double>&);

}  // namespace opreg
