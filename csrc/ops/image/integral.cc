// Summed-area tables.
#include "ops/common/row_writer.h"

namespace opreg {
namespace {

Shape table_shape(const PlanContext& c) {
  const Shape& x = c.expect_rank(0, 4).shape;
  return {x[0], x[1], x[2] + 1, x[3] + 1};
}

// Each element of `to` becomes the sum of those of `from` that are not below it or to its right.
template <class T>
void integrate(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t height,
               int64_t width) {
  const Scratch<double> above(width);
  std::fill_n(above.data(), width, 0);
  for (int64_t row = 0; row < height; ++row, to += to_stride, from += from_stride) {
    double left = 0;
    for (int64_t i = 0; i < width; ++i) to[i] = above[i] += left += from[i];
  }
}

template <class T>
void run_integral(RunContext& c) {
  const Shape& x = c.input(0).shape();
  const int64_t height = x[2], width = x[3], size = (height + 1) * (width + 1);
  for_each_part(c.output(0), x[0] * x[1], [&](int64_t plane) {
    T* table = c.output<T>(0) + plane * size;
    std::fill_n(table, size, T{0});
    if (height * width == 0) return;
    integrate(table + width + 2, width + 1, c.input<T>(0) + plane * height * width, width, height,
              width);
  });
}

OPREG_OPERATOR(IntegralImage)
    .doc("Y[n, c, i, j] is the sum of X[n, c, :i, :j], so any box's sum takes four elements.")
    .input("X", kFloats, "[N, C, H, W].")
    .output("Y", "[N, C, H + 1, W + 1].")
    .plan(+[](PlanContext& c) { c.set_output(0, c.input(0).dtype, table_shape(c)); })
    .cpu(OPREG_EACH(run_integral, float, double));

void plan_old_gradient(PlanContext& c) {
  c.expect_shape(1, table_shape(c));
  c.set_output(0, c.input(0));
}

template <class T>
void run_old_gradient(RunContext& c) {
  const Shape& x = c.input(0).shape();
  const int64_t height = x[2], width = x[3];
  for_each_part(c.output(0), x[0] * x[1], [&](int64_t plane) {
    integrate(c.output<T>(0) + plane * height * width, width,
              c.input<T>(1) + plane * (height + 1) * (width + 1), width + 1, height, width);
  });
}

OPREG_OPERATOR(IntegralImageGradient)
    .doc(
        "What Caffe2 took for the gradient of IntegralImage, and saved in training nets: dX[n, c, "
        "i, j] is the sum of dY[n, c, :i + 1, :j + 1]. Autodiff gives the true one instead.")
    .input("X", kFloats, "[N, C, H, W].")
    .input("dY", like("X"), "[N, C, H + 1, W + 1].")
    .output("dX", "Shaped like X.")
    .plan(plan_old_gradient)
    .cpu(OPREG_EACH(run_old_gradient, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
