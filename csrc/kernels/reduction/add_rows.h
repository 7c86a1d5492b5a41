// Adding up partial sums, on one thread.
#pragma once

#include <algorithm>
#include <cstdint>

namespace opreg {

// `total` gets the sum of `rows` rows, each `stride` after the last. Runs of rows are added in
// their own type and the runs in double, so the result is accurate however many there are.
// `total` may be the first row.
template <class T, class U>
void add_rows(T* total, const U* values, int64_t rows, int64_t width, int64_t stride) {
  constexpr int64_t kRun = 256, kColumns = 512;
  for (int64_t left = 0; left < width; left += kColumns) {
    const int64_t count = std::min(kColumns, width - left);
    U run[kColumns];
    double runs[kColumns];
    std::fill_n(runs, count, 0);
    for (int64_t top = 0; top < rows; top += kRun) {
      std::copy_n(values + top * stride + left, count, run);
      for (int64_t row = top + 1; row < std::min(top + kRun, rows); ++row) {
        for (int64_t i = 0; i < count; ++i) run[i] += values[row * stride + left + i];
      }
      for (int64_t i = 0; i < count; ++i) runs[i] += run[i];
    }
    for (int64_t i = 0; i < count; ++i) total[left + i] = static_cast<T>(runs[i]);
  }
}

template <class T, class U>
void add_rows(T* total, const U* values, int64_t rows, int64_t width) {
  add_rows(total, values, rows, width, width);
}

}  // namespace opreg
