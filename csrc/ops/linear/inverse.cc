#include <utility>

#include "core/operator.h"

namespace opreg {
namespace {

// Gauss-Jordan elimination with partial pivoting, in place. False if the matrix is singular.
bool invert(double* a, int64_t n, int64_t* pivots) {
  for (int64_t k = 0; k < n; ++k) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < n; ++i) {
      if (std::abs(a[i * n + k]) > std::abs(a[pivot * n + k]) || std::isnan(a[i * n + k]))
        pivot = i;
    }
    if (a[pivot * n + k] == 0) return false;
    pivots[k] = pivot;
    double* row = a + k * n;
    if (pivot != k) std::swap_ranges(row, row + n, a + pivot * n);

    // Column k of A is known from here on, so it makes room for a column of the inverse.
    const double divisor = std::exchange(row[k], 1.0);
    for (int64_t j = 0; j < n; ++j) row[j] /= divisor;
    for (double* other = a; other < a + n * n; other += n) {
      if (other == row) continue;
      const double factor = std::exchange(other[k], 0.0);
      for (int64_t j = 0; j < n; ++j) other[j] -= factor * row[j];
    }
  }
  for (int64_t k = n - 1; k >= 0; --k) {
    for (int64_t i = 0; i < n; ++i) std::swap(a[i * n + k], a[i * n + pivots[k]]);
  }
  return true;
}

void plan_inverse(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 2);
  OPREG_CHECK(x.shape.back() == x.shape[x.rank() - 2], c.input_name(0),
              " must hold square matrices, got shape ", x.shape);
  c.set_output(0, x);
}

template <class T>
void run_inverse(RunContext& c) {
  const int64_t size = c.input(0).size(), n = c.input(0).shape().back();
  if (size == 0) return;
  const int64_t count = size / (n * n);
  const Scratch<double> work(size);
  const Scratch<bool> inverted(count);
  std::copy_n(c.input<T>(0), size, work.data());
  parallel_for(count, grain_for(n * n * (n + 16)), [&](int64_t begin, int64_t end) {
    const Scratch<int64_t> pivots(n);
    for (int64_t i = begin; i < end; ++i) inverted[i] = invert(&work[i * n * n], n, pivots.data());
  });
  for (int64_t i = 0; i < count; ++i) {
    OPREG_CHECK(inverted[i], "matrix ", i, " of ", c.input_name(0), " is singular");
  }
  std::copy_n(work.data(), size, c.output<T>(0));
}

OPREG_OPERATOR(BatchInverse)
    .doc("Inverts each matrix of a stack, in float64. A singular matrix is an error.")
    .input("X", kFloats, "Square matrices in the last two dimensions.")
    .output("Y", "Their inverses.")
    .allow_in_place("X", "Y")
    .plan(plan_inverse)
    .cpu(OPREG_EACH(run_inverse, float, double));

}  // namespace
}  // namespace opreg
