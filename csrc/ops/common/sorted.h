// Searching sorted values.
#pragma once

#include <cstdint>

namespace opreg {

// How many of the sorted values are not known to be at least x, so NaN comes after all of them.
// It halves the range without a branch, which random data would mispredict.
template <class Sorted, class T>
int64_t rank_among(const Sorted* sorted, int64_t size, const T& x) {
  if (size == 0) return 0;
  int64_t first = 0;
  for (uint64_t count = size; count > 1; count -= count / 2) {
    first += count / 2 * !(sorted[first + count / 2 - 1] >= x);
  }
  return first + !(sorted[first] >= x);
}

}  // namespace opreg
