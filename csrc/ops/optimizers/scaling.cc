// Operators that rescale a tensor or a learning rate from norms or from the iteration.
#include "kernels/optimizers/rules.h"
#include "ops/optimizers/rows.h"
#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

// Of two inputs of one size.
Totals products_of(const RunContext& c, int param, int grad) {
  Walk walk = Walk::over_elements(c.input(param).size());
  walk.grad = rows_of(c.input(grad), walk.width);
  return total_products(walk, rows_of(c.input(param), walk.width));
}

LayerRate plan_lars(PlanContext& c) {
  c.expect_same_shape(1, 0);
  for (const int i : {2, 3, 4}) c.expect_size(i, 1);
  c.set_output(0, DType::Float32, {1});
  return {0, float_arg_in(c, "offset", kFinite), float_arg_in(c, "lr_min", kFinite), 0};
}

void run_lars(RunContext& c, const LayerRate& planned) {
  const Totals totals = products_of(c, 0, 1);
  const LayerRate rate = {c.scalar(3), planned.damping + c.scalar(2), planned.least, c.scalar(4)};
  write_scalar(c.output(0), rate(totals.param_param, totals.grad_grad));
}

OPREG_OPERATOR(Lars)
    .doc("A layer's own factor of the learning rate: trust / (|dX| / |X| + wd + offset), clipped.")
    .input("X", kStored, "The parameter.")
    .input("dX", kStored, "Its gradient.")
    .input("wd", kFloats, "The weight decay: one number.")
    .input("trust", kFloats, "The step's size relative to the parameter: one number.")
    .input("lr_max", kFloats, "The greatest result: one number.")
    .output("lr_rescaled", "One float32.")
    .arg("offset", 0.5, "Added to the ratio of the norms.")
    .arg("lr_min", 0.02, "The least result.")
    .plan(plan_lars)
    .cpu(run_lars)
    .not_differentiable();

struct Adaption {
  double alpha;
  bool normalized;
};

Adaption plan_adaption(PlanContext& c) {
  c.expect_size(0, 1);
  c.expect_same_shape(2, 1);
  c.set_output(0, c.input(0));
  return {float_arg_in(c, "lr_alpha", kFinite), c.bool_arg("normalized_lr_adaption")};
}

void run_adaption(RunContext& c, const Adaption& plan) {
  const Totals totals = products_of(c, 1, 2);
  const auto norm = [](double squares) { return std::max(std::sqrt(squares), 1e-12); };
  const double lr = c.scalar(0);
  const double unit = plan.normalized ? lr / norm(totals.param_param) / norm(totals.grad_grad) : 1;
  write_scalar(c.output(0), lr - plan.alpha * unit * totals.param_grad);
}

OPREG_OPERATOR(LearningRateAdaption)
    .doc("One step of gradient descent on the learning rate itself (Baydin et al. 2018).")
    .input("lr", kFloats, "The learning rate: one number.")
    .input("grad", kStored, "The present gradient.")
    .input("effgrad", kStored, "The direction of the previous step.")
    .output("output_lr", "The new learning rate.")
    .arg("lr_alpha", 0.01, "The size of this step.")
    .arg("normalized_lr_adaption", 1, "Steps by `lr` times the cosine instead of the dot product.")
    .allow_in_place("lr", "output_lr")
    .plan(plan_adaption)
    .cpu(run_adaption)
    .not_differentiable();

// Output 0 is input 0 times `factor`.
template <class T>
void write_scaled(RunContext& c, double factor) {
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  if (factor == 1) return copy_elements(dtype_of<T>, y, x, c.input(0).size());
  parallel_for(c.input(0).size(), grain_for(1), [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = x[i] * static_cast<T>(factor);
  });
}

double plan_clip(PlanContext& c) {
  c.expect_size(1, 1);
  if (c.has_input(2)) c.expect_size(2, 1);
  c.set_output(0, c.input(0));
  return float_arg_in(c, "threshold", kPositive);
}

template <class T>
void run_clip(RunContext& c, const double& threshold) {
  const double limit = threshold * (c.has_input(2) ? c.scalar(2) : 1), value = c.scalar(1);
  write_scaled<T>(c, value > limit ? limit / value : 1);
}

OPREG_OPERATOR(ClipTensorByScaling)
    .doc("Multiplies a tensor by threshold / val if val exceeds the threshold.")
    .input("input_tensor", kFloats, "Usually a gradient.")
    .input("val", kFloats, "One number: usually a norm.")
    .optional_input("additional_threshold", kFloats, "One number that multiplies `threshold`.")
    .output("clipped", "Shaped like input_tensor.")
    .required_arg("threshold", ArgType::Float, "Above 0.")
    .allow_in_place("input_tensor", "clipped")
    .plan(plan_clip)
    .cpu(OPREG_EACH(run_clip, float, double))
    .not_differentiable();

struct Rescaling {
  int64_t every, until;
  double scale;
};

Rescaling plan_weight_scale(PlanContext& c) {
  c.expect_size(1, 1);
  c.set_output(0, c.input(0));
  return {c.int_arg("stepsize", 1), c.int_arg("upper_bound_iter"), c.float_arg("scale")};
}

template <class T>
void run_weight_scale(RunContext& c, const Rescaling& plan) {
  const int64_t step = read_iter(c, 1) + 1;
  write_scaled<T>(c, step % plan.every == 0 && step < plan.until ? plan.scale : 1);
}

OPREG_OPERATOR(WeightScale)
    .doc("Multiplies weights by `scale` whenever iter + 1 is a multiple of `stepsize`.")
    .input("w", kFloats, "The weights.")
    .input("iter", kIndices, "The iteration: one number.")
    .output("nw", "The new weights.")
    .arg("stepsize", int64_t{INT64_MAX}, "Iterations from one scaling to the next.")
    .arg("upper_bound_iter", int64_t{INT64_MAX}, "No scaling once iter + 1 has reached this.")
    .arg("scale", 1.0, "The factor.")
    .allow_in_place("w", "nw")
    .plan(plan_weight_scale)
    .cpu(OPREG_EACH(run_weight_scale, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg::optimizers
