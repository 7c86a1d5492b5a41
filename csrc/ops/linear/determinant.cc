#include "core/operator.h"

namespace opreg {
namespace {

// The product of the pivots of Gaussian elimination, which destroys `a`.
double determinant(double* a, int64_t n) {
  double product = 1;
  for (int64_t k = 0; k < n; ++k) {
    double *row = a + k * n, *pivot = row, *end = a + n * n;
    for (double* below = row + n; below < end; below += n) {
      if (std::abs(below[k]) > std::abs(pivot[k]) || std::isnan(below[k])) pivot = below;
    }
    if (pivot[k] == 0) return 0;
    if (pivot != row) std::swap_ranges(row, row + n, pivot);
    product *= pivot == row ? row[k] : -row[k];
    for (double* below = row + n; below < end; below += n) {
      const double factor = below[k] / row[k];
      for (int64_t j = k + 1; j < n; ++j) below[j] -= factor * row[j];
    }
  }
  return product;
}

void plan_determinant(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 2);
  OPREG_CHECK(x.shape.back() == x.shape[x.rank() - 2], c.input_name(0),
              " must hold square matrices, got shape ", x.shape);
  c.set_output(0, x.dtype, x.shape.slice(0, x.rank() - 2));
}

template <class T>
void run_determinant(RunContext& c) {
  const int64_t n = c.input(0).shape().back();
  parallel_for(c.output(0).size(), grain_for(n * n * 16), [&](int64_t begin, int64_t end) {
    const Scratch<double> work(n * n);
    for (int64_t i = begin; i < end; ++i) {
      std::copy_n(c.input<T>(0) + i * n * n, n * n, work.data());
      c.output<T>(0)[i] = static_cast<T>(determinant(work.data(), n));
    }
  });
}

OPREG_OPERATOR(BatchDeterminant)
    .doc("The determinant of each matrix of a stack, in float64. Its gradient needs the inverse.")
    .input("X", kFloats, "Square matrices in the last two dimensions.")
    .output("Y", "Shaped like the other dimensions.")
    .plan(plan_determinant)
    .cpu(OPREG_EACH(run_determinant, float, double));

}  // namespace
}  // namespace opreg
