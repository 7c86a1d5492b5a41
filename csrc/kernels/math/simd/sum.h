// Sums of any length. A float32 total stops growing at 2^24 times its terms, and loses digits long
// before, so only runs of terms are added in the type itself, and the runs in double.
#pragma once

#include "core/vec.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// `term(i, n)` is called as by `for_each`, and gives zeros in the lanes past `n`.
template <class T, class Term>
OPREG_INLINE T sum_terms(int64_t count, Term term) {
  constexpr int64_t kRun = 1024 * kLanes<T>;
  const auto sum_run = [&](int64_t first, int64_t length) __attribute__((always_inline)) {
    Of<T> even = {}, odd = {};
    for (; length >= 2 * kLanes<T>; length -= 2 * kLanes<T>, first += 2 * kLanes<T>) {
      even += term(first, All{});
      odd += term(first + kLanes<T>, All{});
    }
    for_each<T>(length, [&](int64_t i, auto n) { even += term(first + i, n); });
    return sum_lanes(even + odd);
  };
  if (!OPREG_UNLIKELY(count > kRun)) return sum_run(0, count);
  double total = 0;
  for (int64_t i = 0; i < count; i += kRun)
    total += sum_run(i, count - i < kRun ? count - i : kRun);
  return static_cast<T>(total);
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
