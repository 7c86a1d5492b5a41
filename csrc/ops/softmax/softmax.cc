#include "kernels/loss/softmax.h"

#include "core/operator.h"
#include "core/traits.h"

namespace opreg {
namespace {

template <bool kLog>
SoftmaxLayout plan_softmax(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  if (c.has_input(1)) c.expect_same_shape(1, 0);
  const int first = c.axis_arg("axis", x.rank());
  const int last = c.bool_arg("single_axis") ? first + 1 : x.rank();
  c.set_output(0, x);
  return {x.shape.product(0, first), x.shape.product(first, last), x.shape.product_from(last),
          kLog};
}

template <class T>
void run_softmax(RunContext& c, const SoftmaxLayout& layout) {
  softmax(layout, c.output<T>(0), c.input<T>(0));
}

template <class T>
void run_softmax_gradient(RunContext& c, const SoftmaxLayout& layout) {
  softmax_gradient(layout, c.output<T>(0), c.input<T>(0), c.input<T>(1));
}

void axis_arguments(Schema& s) {
  s.arg("axis", 1, "First normalised dimension.")
      .arg("single_axis", 0, "Normalise along `axis` alone, as ONNX and PyTorch do.");
}

void forward(Schema& s) {
  s.input("X", kFloats, "Scores.")
      .output("Y", "Shaped like X.")
      .with(axis_arguments)
      .allow_in_place("X", "Y")
      .cpu(OPREG_EACH(run_softmax, float, double));
}

void backward(Schema& s) {
  s.input("Y", kFloats, "The output of the forward pass.")
      .input("dY", like("Y"), "The gradient of Y.")
      .output("dX", "The gradient of the scores.")
      .with(axis_arguments)
      .allow_in_place("dY", "dX")
      .cpu(OPREG_EACH(run_softmax_gradient, float, double));
}

OPREG_OPERATOR(Softmax)
    .doc("Normalises exp(X) jointly over the dimensions from `axis` onward.")
    .with(forward)
    .trait(traits::kAlong, "from_axis")
    .plan(plan_softmax<false>)
    .gradient("SoftmaxGradient", {"Y", "dY"}, {"dX"});

OPREG_OPERATOR(SoftmaxGradient)
    .doc("The gradient of Softmax.")
    .with(backward)
    .plan(plan_softmax<false>);

OPREG_OPERATOR(LogSoftmax)
    .doc("The logarithm of Softmax, accurate even where Softmax itself rounds to zero.")
    .with(forward)
    .trait(traits::kAlong, "from_axis")
    .plan(plan_softmax<true>)
    .gradient("LogSoftmaxGradient", {"Y", "dY"}, {"dX"});

OPREG_OPERATOR(LogSoftmaxGradient)
    .doc("The gradient of LogSoftmax.")
    .with(backward)
    .plan(plan_softmax<true>);

}  // namespace
}  // namespace opreg
