#include "kernels/softmax.h"

#include "core/operator.h"

namespace opreg {
namespace {

struct Rows {
  int64_t count, width;
};

Rows plan_softmax(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  const int axis = c.axis_arg("axis", x.rank());
  c.set_output(0, x);
  return {x.shape.product(0, axis), x.shape.product_from(axis)};
}

template <class T>
void run_softmax(RunContext& c, const Rows& rows) {
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  parallel_for(rows.count, grain_for(8 * rows.width), [&](int64_t begin, int64_t end) {
    const int64_t at = begin * rows.width;
    simd<SoftmaxKernels<T>>().forward(y + at, x + at, end - begin, rows.width);
  });
}

OPREG_OPERATOR(Softmax)
    .doc("Normalises exp(X) jointly over the dimensions from `axis` onward.")
    .input("X", kFloats, "Scores.")
    .output("Y", "Probabilities, shaped like X.")
    .arg("axis", 1, "First normalised dimension.")
    .allow_in_place("X", "Y")
    .plan(plan_softmax)
    .cpu(OPREG_EACH(run_softmax, float, double))
    .gradient("SoftmaxGradient", {"Y", "dY"}, {"dX"});

Rows plan_softmax_gradient(PlanContext& c) {
  c.expect_same_shape(1, 0);
  return plan_softmax(c);
}

template <class T>
void run_softmax_gradient(RunContext& c, const Rows& rows) {
  const T *y = c.input<T>(0), *dy = c.input<T>(1);
  T* dx = c.output<T>(0);
  parallel_for(rows.count, grain_for(2 * rows.width), [&](int64_t begin, int64_t end) {
    const int64_t at = begin * rows.width;
    simd<SoftmaxKernels<T>>().backward(dx + at, y + at, dy + at, end - begin, rows.width);
  });
}

OPREG_OPERATOR(SoftmaxGradient)
    .doc("The gradient of Softmax.")
    .input("Y", kFloats, "The output of Softmax.")
    .input("dY", like("Y"), "The gradient of Y.")
    .output("dX", "The gradient of the scores.")
    .arg("axis", 1, "As in Softmax.")
    .allow_in_place("dY", "dX")
    .plan(plan_softmax_gradient)
    .cpu(OPREG_EACH(run_softmax_gradient, float, double));

}  // namespace
}  // namespace opreg
