#include "core/traits.h"
#include "ops/elementwise/unary.h"

namespace opreg {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <Function Exact, Function Fast>
Program plan_gelu(PlanContext& c) {
  return plan_pointwise_with(c, c.bool_arg("fast_gelu") ? Fast : Exact);
}

// Y shows where a limit was reached only against that limit as Y's type rounds it.
template <Function F>
Program plan_limited_gradient(PlanContext& c) {
  const DType dtype = c.input(0).dtype;
  fn::Parameters limits = parameters(c);
  for (double* limit : {&limits.first, &limits.second}) {
    alignas(double) char stored[sizeof(double)];
    convert_elements(dtype, stored, DType::Float64, limit, 1);
    convert_elements(DType::Float64, limit, dtype, stored, 1);
  }
  c.expect_same_shape(1, 0);
  return {c, Map(F, operands(c), limits)};
}

OPREG_DECLARATIONS {
  gradient<fn::ReluGradient>({"Y", "dY"}, numeric_unary<fn::Relu>("Relu", "max(X, 0)."));
  declare_gradient(unary<fn::ReluN>("ReluN", "min(max(X, 0), n).").arg("n", 6.0, "The ceiling."),
                   {"Y", "dY"}, plan_limited_gradient<on_floats<fn::ReluNGradient>>);
  declare_gradient(
      unary<fn::Clip>("Clip", "Raises X to at least `min`, then lowers it to at most `max`.")
          .arg("min", -kInfinity, "The lower limit.")
          .arg("max", kInfinity, "The upper limit."),
      {"Y", "dY"}, plan_limited_gradient<on_floats<fn::ClipGradient>>);
  gradient<fn::ThresholdedReluGradient>(
      {"Y", "dY"},
      unary<fn::ThresholdedRelu>("ThresholdedRelu", "X where it exceeds `alpha`, and else 0.")
          .arg("alpha", 1.0, "The threshold."));
  gradient<fn::LeakyReluGradient>(
      {"Y", "dY"}, unary<fn::LeakyRelu>("LeakyRelu", "X where it is positive, and else alpha X.")
                       .arg("alpha", 0.01, "The slope below 0."));
  gradient<fn::EluGradient>(
      {"Y", "dY"}, unary<fn::Elu>("Elu", "X where it is positive, and else alpha (exp(X) - 1).")
                       .arg("alpha", 1.0, "How far below 0 the result levels off."));
  gradient<fn::SeluGradient>(
      {"Y", "dY"},
      unary<fn::Selu>("Selu", "Elu, scaled to preserve unit variance (Klambauer et al. 2017).")
          .arg("alpha", 1.6732632423543772, "As in Elu.")
          .arg("scale", 1.0507009873554805, "The factor."));

  gradient<fn::SigmoidGradient>({"Y", "dY"}, unary<fn::Sigmoid>("Sigmoid", "1 / (1 + exp(-X))."));
  gradient<fn::HardSigmoidGradient>(
      {"Y", "dY"}, unary<fn::HardSigmoid>("HardSigmoid", "alpha X + beta, limited to [0, 1].")
                       .arg("alpha", 0.2, "The slope.")
                       .arg("beta", 0.5, "The value at 0."));
  gradient<fn::LogitGradient>({"X", "dY"},
                              unary<fn::Logit>("Logit", "log(X / (1 - X)), the inverse of Sigmoid.")
                                  .arg("eps", 1e-6, "X is first limited to [eps, 1 - eps]."));
  gradient<fn::SoftplusGradient>({"Y", "dY"}, unary<fn::Softplus>("Softplus", "log(1 + exp(X))."));
  gradient<fn::SoftsignGradient>({"X", "dY"}, unary<fn::Softsign>("Softsign", "X / (1 + |X|)."));
  gradient<fn::SwishGradient>({"X", "Y", "dY"}, unary<fn::Swish>("Swish", "X sigmoid(X)."));
  gradient<fn::MishGradient>({"X", "Y", "dY"}, unary<fn::Mish>("Mish", "X tanh(softplus(X))."));
  declare_gradient(
      declare_unary("Gelu", kFloats, plan_gelu<on_floats<fn::Gelu>, on_floats<fn::FastGelu>>,
                    "X times the standard normal distribution function of X.")
          .arg("fast_gelu", 0, "Whether to use the approximation by tanh.")
          .trait(traits::kPointwise),
      {"dY", "X"}, plan_gelu<on_floats<fn::GeluGradient>, on_floats<fn::FastGeluGradient>>);
}

Program plan_glu(PlanContext& c) {
  Operand values = operand(c, 0);
  const int axis = c.axis_arg("dim", values.shape.rank());
  OPREG_CHECK(values.shape[axis] % 2 == 0, "dimension ", axis, " of ", c.input_name(0),
              " must be even, got shape ", values.shape);
  values.shape[axis] /= 2;
  Operand gates = values;
  gates.offset = values.shape.product_from(axis);
  return {c, Map(on_floats<fn::Glu>, {values, gates})};
}

OPREG_OPERATOR(Glu)
    .doc("The gated linear unit: the first half of X times the sigmoid of its second half.")
    .input("X", kFloats, "Values, then their gates.")
    .output("Y", "Like X, with `dim` halved.")
    .arg("dim", -1, "The dimension that is split.")
    .plan(plan_glu)
    .cpu(run_program);

Operand slope_operand(const PlanContext& c, int slope, int x) {
  const Operand slopes = operand(c, slope);
  const Shape& shape = c.input(x).shape;
  const bool channels_last = c.choice_arg("order", {"NCHW", "NHWC"}) == 1;
  if (slopes.shape.size() == 1) return slopes.reshaped({});
  c.expect_min_rank(x, channels_last ? slopes.shape.rank() : 2);
  if (channels_last) {
    return slopes.reshaped(aligned_at(slopes.shape, shape, shape.rank() - slopes.shape.rank()));
  }
  c.expect_size(slope, shape[1]);
  return slopes.reshaped(aligned_at({shape[1]}, shape, 1));
}

Program plan_prelu(PlanContext& c) {
  return {c, Map(on_floats<fn::PRelu>, {operand(c, 0), slope_operand(c, 1, 0)})};
}

OPREG_OPERATOR(PRelu)
    .doc("X where it is positive, and else X times a learned slope.")
    .input("X", kFloats, "Activations.")
    .input("slope", like("X"), "One slope, or one per channel. With NHWC, any that broadcast to X.")
    .output("Y", "Shaped like X.")
    .arg("order", "NCHW", "NCHW or NHWC: whether channels are dimension 1 or the last.")
    .ignore_args({"alpha"})
    .allow_in_place("X", "Y")
    .trait(traits::kOrdered)
    .trait(traits::kKeepsSize)
    .plan(plan_prelu)
    .cpu(run_program)
    .gradient("PReluGradient", {"Y", "dY", "X", "slope"}, {"dX", "dslope"});

Program plan_prelu_gradient(PlanContext& c) {
  c.expect_same_shape(1, 2);
  const Operand dy = operand(c, 1), x = operand(c, 2), slope = slope_operand(c, 3, 2);
  Program program(c, Map(on_floats<fn::PReluGradient>, {x, slope, dy}));
  program.write(c, 1, x.dtype, c.input(3).shape,
                {Reducer::Sum, Map(on_floats<fn::PReluSlopeGradient>, {x, dy}), slope.shape});
  return program;
}

OPREG_OPERATOR(PReluGradient)
    .doc("The gradient of PRelu.")
    .input("Y", kFloats, "The output of PRelu, which is not used.")
    .input("dY", like("Y"), "The gradient of Y.")
    .input("X", like("Y"), "The activations.")
    .input("slope", like("Y"), "The slopes.")
    .output("dX", "The gradient of X.")
    .output("dslope", "The gradient of the slopes.")
    .arg("order", "NCHW", "As in PRelu.")
    .ignore_args({"alpha"})
    .plan(plan_prelu_gradient)
    .cpu(run_program);

struct Slopes {
  double lowest, range;
};

Slopes plan_rrelu(PlanContext& c) {
  const double lower = c.float_arg("lower"), upper = c.float_arg("upper");
  OPREG_CHECK(lower <= upper, "argument 'lower' must not exceed 'upper', got ", lower, " and ",
              upper);
  c.set_output(0, c.input(0));
  c.set_output(1, c.input(0));
  return c.bool_arg("is_test") ? Slopes{(lower + upper) / 2, 0} : Slopes{lower, upper - lower};
}

template <class T>
void run_rrelu(RunContext& c, const Slopes& slopes) {
  const T* x = c.input<T>(0);
  T *y = c.output<T>(0), *factors = c.output<T>(1);
  const RandomStream random = c.random();
  parallel_for(c.input(0).size(), grain_for(8), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T choices[] = {static_cast<T>(slopes.lowest + slopes.range * random.uniform(i)), 1};
      factors[i] = choices[x[i] > 0];  // A branch would be mispredicted half the time.
      y[i] = x[i] * factors[i];
    }
  });
}

OPREG_OPERATOR(RReLU)
    .doc("LeakyRelu with a slope drawn uniformly for each element (Xu et al. 2015).")
    .input("X", kFloats, "Activations.")
    .output("Y", "X times `slopes`.")
    .output("slopes", "What each element was multiplied by: 1 where X is positive.")
    .arg("lower", 1.0 / 8, "The least slope.")
    .arg("upper", 1.0 / 3, "The greatest slope.")
    .arg("is_test", 0, "Whether to use the mean slope everywhere.")
    .allow_in_place("X", "Y")
    .effect(Effect::Random)
    .plan(plan_rrelu)
    .cpu(OPREG_EACH(run_rrelu, float, double));

}  // namespace
}  // namespace opreg
