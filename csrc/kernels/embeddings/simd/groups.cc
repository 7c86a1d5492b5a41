#include "kernels/embeddings/groups.h"

#include "core/tuning.h"
#include "core/vec.h"
#include "kernels/movement/prefetch.h"

namespace opreg::lookup {
namespace {

using namespace vec;

constexpr int64_t kStep = kLanes<float>;
// A longer group is summed in runs, so that a large total does not swallow its last terms.
constexpr int64_t kRun = 2048;

template <class T, int Vectors, class N>
OPREG_INLINE void sum_columns(float* sum, int64_t column, const Term* term, const Term* end,
                              bool adding, N n) {
  const auto scaled = [&](int v) __attribute__((always_inline)) {
    return term->factor * load(reinterpret_cast<const T*>(term->source) + column + v * kStep, n);
  };
  Floats totals[Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) totals[v] = scaled(v);
  while (++term < end) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) totals[v] += scaled(v);
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    float* to = sum + column + v * kStep;
    store(to, OPREG_UNLIKELY(adding) ? load(to, n) + totals[v] : totals[v], n);
  }
}

template <class T>
void sum_as(const Rows& given, const uint32_t* targets, const GroupedTerms& grouped, int64_t first,
            int64_t last) {
  const Rows sums = given;
  const auto [terms, starts, format, cold] = grouped;
  const int64_t width = sums.width, horizon = cold ? starts[last] : 0;
  int64_t requested = starts[first];
  for (int64_t group = first; group < last; ++group) {
    auto* sum = reinterpret_cast<float*>(sums[targets ? targets[group] : group - first]);
    const int64_t begin = starts[group], end = starts[group + 1];
    for (int64_t k = begin; k < end; k += kRun) {
      const int64_t stop = end - k < kRun ? end : k + kRun;
      for (; requested < horizon && requested < stop + tuning::kTermsAhead; ++requested) {
        prefetch_bytes(terms[requested].source, width * sizeof(T));
      }
      const Term *from = terms + k, *to = terms + stop;
      int64_t i = 0;
      for (; i + 4 * kStep <= width; i += 4 * kStep)
        sum_columns<T, 4>(sum, i, from, to, k > begin, All{});
      for (; i + kStep <= width; i += kStep) sum_columns<T, 1>(sum, i, from, to, k > begin, All{});
      if (i < width) sum_columns<T, 1>(sum, i, from, to, k > begin, static_cast<int>(width - i));
    }
  }
}

void sum(const Rows& sums, const uint32_t* targets, const GroupedTerms& grouped, int64_t first,
         int64_t last) {
  constexpr decltype(&sum) kByFormat[] = {sum_as<float>, sum_as<Float16>, sum_as<BFloat16>};
  if (sums.width == 0) return;
  kByFormat[static_cast<int>(grouped.format)](sums, targets, grouped, first, last);
}

}  // namespace

OPREG_DEFINE_SIMD(GroupKernels, sum)

}  // namespace opreg::lookup
