// Normalizations of each example by its own statistics.
#include "core/traits.h"
#include "ops/normalization/grouping.h"

namespace opreg {
namespace {

struct Norm {
  ChannelLayout layout;
  double epsilon = 0;
  bool affine = true;

  int64_t groups() const { return layout.channels / layout.group_size; }
};

int64_t group_arg(const PlanContext& c) {
  return c.schema().find_parameter("group") ? c.int_arg("group", 1) : 0;
}

Norm plan_groups(PlanContext& c) {
  const Norm plan{group_by_example(c, 0, group_arg(c)).layout, epsilon_arg(c)};
  expect_parameters(c, 0, {1, 2}, plan.layout.channels);
  c.set_output(0, c.input(0));
  for (const int j : {1, 2})
    c.set_output(j, c.input(1).dtype, {plan.layout.batches, plan.groups()});
  return plan;
}

template <class T>
void run_groups(RunContext& c, const Norm& plan) {
  Normalization<T>::forward(
      plan.layout, {c.output<T>(0), c.output<T>(1), c.output<T>(2), c.input<T>(0), c.input<T>(1),
                    c.input<T>(2), plan.epsilon});
}

// The two gradient operators order their inputs differently. The bias follows the scale, and the
// statistics come last.
template <int kX, int kDy>
Norm plan_groups_gradient(PlanContext& c) {
  const Norm plan{group_by_example(c, kX, group_arg(c)).layout, epsilon_arg(c)};
  c.expect_same_shape(kDy, kX);
  expect_parameters(c, kX, {kX + 1, kX + 2}, plan.layout.channels);
  expect_parameters(c, kX, {4, 5}, plan.layout.batches * plan.groups());
  for (const int j : {0, 1, 2}) c.set_output(j, c.input(kX + j));
  return plan;
}

template <class T>
void groups_gradient(RunContext& c, const Norm& plan, const T* x, const T* scale, const T* dy) {
  const T *mean = c.input<T>(4), *rstd = c.input<T>(5);
  const bool saved = c.has_input(4) && c.has_input(5);
  const int64_t count = saved || plan.layout.size() == 0 ? 0 : plan.layout.batches * plan.groups();
  const Scratch<T> own(2 * count);
  if (count > 0) {
    Normalization<T>::forward(plan.layout,
                              {nullptr, &own[0], &own[count], x, nullptr, nullptr, plan.epsilon});
    mean = &own[0];
    rstd = &own[count];
  }
  Normalization<T>::backward(
      plan.layout, {c.output<T>(0), c.output<T>(1), c.output<T>(2), dy, x, scale, mean, rstd});
}

template <class T>
void run_group_gradient(RunContext& c, const Norm& plan) {
  groups_gradient(c, plan, c.input<T>(1), c.input<T>(2), c.input<T>(0));
}

template <class T>
void run_instance_gradient(RunContext& c, const Norm& plan) {
  groups_gradient(c, plan, c.input<T>(0), c.input<T>(1), c.input<T>(3));
}

void group_arguments(Schema& s) {
  s.with(order_argument).arg("epsilon", 1e-5, "Added to the variance.").ignore_args({"is_test"});
}

void groups(Schema& s) {
  s.input("X", kFloats, "The data. With halves, the other inputs may be float32.")
      .input("scale", kFloats, "One factor for each channel.")
      .input("bias", kFloats, "One offset for each channel.")
      .output("Y", "Shaped like X.")
      .optional_output("mean", "[examples, groups].")
      .optional_output("rstd", "1 / sqrt(variance + epsilon), [examples, groups].")
      .with(group_arguments)
      .allow_in_place("X", "Y")
      .plan(plan_groups)
      .cpu(OPREG_EACH(run_groups, float, double));
}

void gradient_outputs(Schema& s) {
  s.output("dX", "The gradient of X.")
      .optional_output("dscale", "The gradient of the scale.")
      .optional_output("dbias", "The gradient of the bias.")
      .allow_in_place("dY", "dX");
}

void groups_gradient_ports(Schema& s) {
  s.optional_input("mean", kFloats, "From the forward pass; computed again if left out.")
      .optional_input("rstd", kFloats, "Likewise.")
      .with(gradient_outputs)
      .with(group_arguments);
}

OPREG_OPERATOR(InstanceNorm)
    .doc("Normalizes each channel of each example, then scales and shifts it (Ulyanov 2016).")
    .with(groups)
    .trait(traits::kOrdered)
    .gradient("InstanceNormGradient", {"X", "scale", "bias", "dY", "mean", "rstd"},
              {"dX", "dscale", "dbias"});

OPREG_OPERATOR(InstanceNormGradient)
    .doc("The gradient of InstanceNorm.")
    .input("X", kFloats, "The data.")
    .input("scale", kFloats, "One factor for each channel.")
    .input("bias", kFloats, "Gives its gradient's shape.")
    .input("dY", like("X"), "The gradient of Y.")
    .with(groups_gradient_ports)
    .plan(plan_groups_gradient<0, 3>)
    .cpu(OPREG_EACH(run_instance_gradient, float, double));

OPREG_OPERATOR(GroupNorm)
    .doc(
        "Normalizes each example's groups of adjacent channels, then scales and shifts each "
        "channel (Wu and He 2018).")
    .with(groups)
    .trait(traits::kOrdered)
    .arg("group", 32, "How many groups. It divides the number of channels.")
    .gradient("GroupNormGradient", {"dY", "X", "scale", "bias", "mean", "rstd"},
              {"dX", "dscale", "dbias"});

OPREG_OPERATOR(GroupNormGradient)
    .doc("The gradient of GroupNorm.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("X", like("dY"), "The data.")
    .input("scale", kFloats, "One factor for each channel.")
    .input("bias", kFloats, "Gives its gradient's shape.")
    .with(groups_gradient_ports)
    .arg("group", 32, "As in GroupNorm.")
    .plan(plan_groups_gradient<1, 0>)
    .cpu(OPREG_EACH(run_group_gradient, float, double));

// Checks the parameters, which start at input `scale`.
Norm plan_rows(const PlanContext& c, int x, int scale, const char* epsilon) {
  Norm plan{group_by_row(c, x), epsilon_arg(c, epsilon)};
  if (c.schema().find_parameter("elementwise_affine")) {
    plan.affine = c.bool_arg("elementwise_affine");
    OPREG_CHECK(!plan.affine || c.has_input(scale), "elementwise_affine needs a scale");
  }
  if (plan.affine) expect_parameters(c, x, {scale}, plan.layout.channels);
  return plan;
}

Norm plan_rows_forward(PlanContext& c, const char* epsilon, const Shape& statistic_tail) {
  const Norm plan = plan_rows(c, 0, 1, epsilon);
  if (plan.affine) expect_parameters(c, 0, {2}, plan.layout.channels);
  const TensorInfo& x = c.input(0);
  const Shape shape = x.shape.slice(0, c.axis_arg("axis", x.rank())) + statistic_tail;
  c.set_output(0, x);
  for (int j = 1; j < c.num_outputs(); ++j) c.set_output(j, c.input(plan.affine).dtype, shape);
  return plan;
}

Norm plan_rows_gradient(PlanContext& c, int x, int scale, const char* epsilon) {
  const Norm plan = plan_rows(c, x, scale, epsilon);
  c.expect_same_shape(0, x);
  OPREG_CHECK(plan.affine || c.num_outputs() == 1,
              "without elementwise_affine there is only dX, but there are ", c.num_outputs(),
              " outputs");
  c.set_output(0, c.input(x));
  for (int j = 1; j < c.num_outputs(); ++j) c.set_output(j, c.input(scale));
  return plan;
}

// For rows of no elements.
template <class T>
void clear_statistics(RunContext& c) {
  for (int j = 1; j < c.num_outputs(); ++j) {
    if (c.has_output(j)) std::fill_n(c.output<T>(j), c.output(j).size(), T{0});
  }
}

Norm plan_layer(PlanContext& c) { return plan_rows_forward(c, "epsilon", {1}); }

template <class T>
void run_layer(RunContext& c, const Norm& plan) {
  const int64_t rows = plan.layout.batches, width = plan.layout.channels;
  if (width == 0) return clear_statistics<T>(c);
  const Scratch<T> mean(rows), rstd(rows);
  Normalization<T>::forward_rows(
      rows, width,
      {c.output<T>(0), c.has_output(1) ? c.output<T>(1) : mean.data(), rstd.data(), c.input<T>(0),
       plan.affine ? c.input<T>(1) : nullptr, plan.affine ? c.input<T>(2) : nullptr, plan.epsilon});
  T* deviation = c.output<T>(2);
  for (int64_t i = 0; deviation && i < rows; ++i) deviation[i] = 1 / rstd[i];
}

Norm plan_layer_gradient(PlanContext& c) {
  const Norm plan = plan_rows_gradient(c, 4, 5, "epsilon");
  expect_parameters(c, 4, {2, 3}, plan.layout.batches);
  return plan;
}

template <class T>
void run_layer_gradient(RunContext& c, const Norm& plan) {
  const int64_t rows = plan.layout.batches;
  const T* deviation = c.input<T>(3);
  const Scratch<T> rstd(rows);
  for (int64_t i = 0; i < rows; ++i) rstd[i] = 1 / deviation[i];
  Normalization<T>::backward_rows(
      rows, plan.layout.channels,
      {c.output<T>(0), c.output<T>(1), c.output<T>(2), c.input<T>(0), c.input<T>(4),
       plan.affine ? c.input<T>(5) : nullptr, c.input<T>(2), rstd.data()});
}

void layer_arguments(Schema& s) {
  s.arg("axis", 1, "First normalized dimension.")
      .arg("epsilon", 1e-5, "Added to the variance.")
      .arg("elementwise_affine", 0, "Whether the scale and the bias are used.");
}

OPREG_OPERATOR(LayerNorm)
    .doc("Normalizes X jointly over the dimensions from `axis` onward (Ba et al. 2016).")
    .input("X", kFloats, "The data. With halves, the other inputs may be float32.")
    .optional_input("scale", kFloats, "One factor for each position in those dimensions.")
    .optional_input("bias", kFloats, "One offset for each.")
    .output("Y", "Shaped like X.")
    .optional_output("mean", "Shaped like the dimensions before `axis`, and then 1.")
    .optional_output("std", "sqrt(variance + epsilon), shaped like `mean`.")
    .with(layer_arguments)
    .allow_in_place("X", "Y")
    .trait(traits::kAlong, "from_axis")
    .plan(plan_layer)
    .cpu(OPREG_EACH(run_layer, float, double));

OPREG_OPERATOR(LayerNormGradient)
    .doc("The gradient of LayerNorm.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("Y", kFloats, "Not read.")
    .input("mean", kFloats, "From the forward pass.")
    .input("std", kFloats, "From the forward pass.")
    .input("X", like("dY"), "The data.")
    .optional_input("scale", kFloats, "With `elementwise_affine`.")
    .with(gradient_outputs)
    .with(layer_arguments)
    .trait(traits::kGradientOf, "LayerNorm")
    .plan(plan_layer_gradient)
    .cpu(OPREG_EACH(run_layer_gradient, float, double));

Norm plan_rms(PlanContext& c) { return plan_rows_forward(c, "eps", {}); }

template <class T>
void run_rms(RunContext& c, const Norm& plan) {
  if (plan.layout.channels == 0) return clear_statistics<T>(c);
  const Scratch<T> rrms(plan.layout.batches);
  Normalization<T>::forward_rows(
      plan.layout.batches, plan.layout.channels,
      {c.output<T>(0), nullptr, c.has_output(1) ? c.output<T>(1) : rrms.data(), c.input<T>(0),
       c.input<T>(1), c.input<T>(2), plan.epsilon});
}

Norm plan_rms_gradient(PlanContext& c) {
  const Norm plan = plan_rows_gradient(c, 1, 2, "eps");
  expect_parameters(c, 1, {3}, plan.layout.batches);
  return plan;
}

template <class T>
void run_rms_gradient(RunContext& c, const Norm& plan) {
  Normalization<T>::backward_rows(plan.layout.batches, plan.layout.channels,
                                  {c.output<T>(0), c.output<T>(1), c.output<T>(2), c.input<T>(0),
                                   c.input<T>(1), c.input<T>(2), nullptr, c.input<T>(3)});
}

void rms_arguments(Schema& s) {
  s.arg("axis", 1, "First normalized dimension.").arg("eps", 0.0, "Added to the mean square.");
}

OPREG_OPERATOR(RMSNorm)
    .doc(
        "Divides X by its root mean square over the dimensions from `axis` onward, then scales "
        "and shifts it (Zhang and Sennrich 2019).")
    .input("X", kFloats, "The data. With halves, the other inputs may be float32.")
    .input("scale", kFloats, "One factor for each position in those dimensions.")
    .optional_input("bias", kFloats, "One offset for each.")
    .output("Y", "Shaped like X.")
    .optional_output("rrms",
                     "1 / sqrt(mean square + eps), shaped like the dimensions before `axis`.")
    .with(rms_arguments)
    .allow_in_place("X", "Y")
    .trait(traits::kAlong, "from_axis")
    .plan(plan_rms)
    .cpu(OPREG_EACH(run_rms, float, double));

OPREG_OPERATOR(RMSNormGradient)
    .doc("The gradient of RMSNorm.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("X", like("dY"), "The data.")
    .input("scale", kFloats, "One factor for each normalized position.")
    .input("rrms", kFloats, "From the forward pass.")
    .with(gradient_outputs)
    .with(rms_arguments)
    .trait(traits::kGradientOf, "RMSNorm")
    .plan(plan_rms_gradient)
    .cpu(OPREG_EACH(run_rms_gradient, float, double));

}  // namespace
}  // namespace opreg
