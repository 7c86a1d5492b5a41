// FTRL with a group lasso. Its groups are columns, so it has no row-by-row form.
#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

struct GroupFtrl {
  float alpha, beta, lambda1, lambda2;
};

GroupFtrl plan_group_ftrl(PlanContext& c) {
  const TensorInfo& param = c.expect_min_rank(0, 1);
  c.expect_shape(1, param.shape + Shape{2});
  c.expect_same_shape(2, 0);
  if (c.has_input(3)) c.expect_size(3, 1);
  c.set_output(0, param);
  for (const int i : {1, 2}) {
    const DType dtype = c.input(i).dtype;
    OPREG_CHECK(dtype == DType::Float32 || dtype == param.dtype, c.input_name(i),
                " must be float32 or of the type of ", c.input_name(0), ", got ", dtype);
  }
  const bool widen = c.input(1).dtype == DType::Float16 && c.bool_arg("widen_state");
  c.set_output(1, widen ? DType::Float32 : c.input(1).dtype, c.input(1).shape);
  const auto arg = [&](const char* name, const Range& range) {
    return static_cast<float>(float_arg_in(c, name, range));
  };
  return {arg("alpha", kPositive), arg("beta", kFinite), arg("lambda1", kFinite),
          arg("lambda2", kFinite)};
}

void run_group_ftrl(RunContext& c, const GroupFtrl& plan) {
  const int64_t rows = c.input(0).shape()[0], width = c.input(0).shape().product_from(1);
  if (rows == 0) return;
  const float alpha = c.has_input(3) ? static_cast<float>(c.scalar(3)) : plan.alpha;
  const float threshold = plan.lambda1 * std::sqrt(static_cast<float>(rows));
  const float *param = c.input<float>(0), *old = c.input<float>(1), *grad = c.input<float>(2);
  float *result = c.output<float>(0), *n_z = c.output<float>(1);
  parallel_for(width, grain_for(16 * rows), [&](int64_t begin, int64_t end) {
    std::vector<double> squares(end - begin);
    const auto each = [&](const auto& body) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = begin; i < end; ++i) body(row * width + i, squares[i - begin]);
      }
    };
    each([&](int64_t i, double& square) {
      const float n = old[2 * i] + grad[i] * grad[i];
      const float sigma = (std::sqrt(n) - std::sqrt(old[2 * i])) / alpha;
      const float z = old[2 * i + 1] + grad[i] - sigma * param[i];
      n_z[2 * i] = n;
      n_z[2 * i + 1] = z;
      square += double{z} * z;
    });
    each([&](int64_t i, double square) {
      const auto norm = static_cast<float>(std::sqrt(square));
      const float curvature = (plan.beta + std::sqrt(n_z[2 * i])) / alpha + plan.lambda2;
      result[i] = norm <= threshold ? 0 : n_z[2 * i + 1] * (threshold / norm - 1) / curvature;
    });
  });
}

OPREG_OPERATOR(GFtrl)
    .doc(
        "FTRL with a group lasso, which zeroes all the weights of an input together. It is Ftrl "
        "with "
        "the norm of each column of `z` in place of `|z|`.")
    .input("param", kHalves | DType::Float32, "The weights. A group runs along axis 0.")
    .input("n_z", kStored, "As in Ftrl: float32, or of the type of param.")
    .input("grad", kStored, "The gradient: float32, or of the type of param.")
    .optional_input("alpha", kFloats, "Overrides the argument.")
    .output("output_param", "The new param.")
    .output("output_n_z", "The new n_z.")
    .arg("alpha", 0.005, "The learning rate, which is positive.")
    .arg("beta", 1.0, "Damps the first steps.")
    .arg("lambda1", 0.001, "The penalty on each group's norm.")
    .arg("lambda2", 0.001, "The L2 penalty.")
    .arg("widen_state", 0, "A float16 n_z is replaced by a float32 one.")
    .allow_in_place("param", "output_param")
    .allow_in_place("n_z", "output_n_z")
    .plan(plan_group_ftrl)
    .cpu(Kernel(run_group_ftrl, DType::Float32))
    .not_differentiable();

}  // namespace
}  // namespace opreg::optimizers
