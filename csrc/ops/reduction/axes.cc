// Reductions over any chosen dimensions.
#include <utility>

#include "core/traits.h"
#include "kernels/elementwise/function.h"
#include "ops/reduction/statistics.h"

namespace opreg {
namespace {

void axes_args(Schema& schema) {
  schema.optional_input("axes", kIndices, "In place of the argument `axes`.")
      .optional_arg("axes", ArgType::Ints, "The dimensions to reduce; all of them by default.")
      .optional_arg("from_axis", ArgType::Int, "In place of `axes`: this one and all that follow.")
      .arg("keepdims", 1, "Whether reduced dimensions remain, with length 1.")
      .arg("noop_with_empty_axes", 0, "Whether an empty `axes` means none, and not all.");
}

Extent chosen_extent(PlanContext& c, int x) {
  const Shape& shape = c.input(x).shape;
  const int rank = shape.rank(), axes_input = static_cast<int>(c.schema()->inputs.size()) - 1;
  const Ints axes = c.has_input(axes_input) ? c.input_ints(axes_input) : c.ints_arg("axes");
  bool reduced[kMaxRank] = {};
  for (const int64_t given : axes) {
    const int axis = normalize_axis(given, rank);
    OPREG_CHECK(!reduced[axis], "'axes' must not repeat a dimension, got ", axes);
    reduced[axis] = true;
  }
  if (c.has_arg("from_axis")) {
    OPREG_CHECK(axes.empty(), "give either 'axes' or 'from_axis', not both");
    const int64_t first = c.int_arg("from_axis", -rank, rank);
    std::fill(reduced + (first < 0 ? first + rank : first), reduced + rank, true);
  } else if (axes.empty() && !c.bool_arg("noop_with_empty_axes")) {
    std::fill_n(reduced, rank, true);
  }
  Extent extent{shape, shape, {}};
  for (int axis = 0; axis < rank; ++axis) {
    if (reduced[axis]) extent.count *= std::exchange(extent.kept[axis], 1);
    if (!reduced[axis] || c.bool_arg("keepdims")) extent.result.push_back(extent.kept[axis]);
  }
  return extent;
}

template <Statistic S>
Program plan_reduce(PlanContext& c) {
  return plan_statistic(c, S, chosen_extent(c, 0));
}

template <Statistic S>
Program plan_reduce_gradient(PlanContext& c) {
  return {c, statistic_gradient(c, S, chosen_extent(c, 1), {0, 1, 2})};
}

Schema& declare_reduce(std::string_view name, DTypes types, Planner plan, std::string_view doc) {
  return declare(name)
      .doc(doc)
      .input("X", types, "A tensor of any shape.")
      .output("Y", "A result for each position along the other dimensions.")
      .with(axes_args)
      .trait(traits::kAlong, "axes")
      .plan(plan)
      .cpu(run_program);
}

void declare_reduce_gradient(Schema& forward, Planner plan) {
  const std::string name = forward->name + "Gradient";
  forward.gradient(name, {"dY", "X", "Y", "axes"}, {"dX"});
  declare(name)
      .doc("The gradient of " + forward->name + ".")
      .input("dY", kFloats, "The gradient of Y.")
      .input("X", like("dY"), "What was reduced.")
      .input("Y", like("dY"), "The result.")
      .output("dX", "The gradient of X.")
      .with(axes_args)
      .plan(plan)
      .cpu(run_program);
}

template <Statistic S>
Schema& declare_with_gradient(std::string_view name, DTypes types, std::string_view doc) {
  Schema& forward = declare_reduce(name, types, plan_reduce<S>, doc);
  declare_reduce_gradient(forward, plan_reduce_gradient<S>);
  return forward;
}

// log(sum(exp(omega X)), or the mean) / omega.
Program plan_soft_maximum(PlanContext& c, double omega, bool mean) {
  const Extent extent = chosen_extent(c, 0);
  const Operand x = operand(c, 0);
  Program program(c);
  const Operand peak =
      program.temporary({omega > 0 ? Reducer::Max : Reducer::Min, summands(x), extent.kept});
  const Operand sum = program.temporary(
      {Reducer::Sum, Map(on_floats<fn::ExpBelowPeak>, {x, peak}, {omega}), extent.kept});
  program.write(c, 0, x.dtype, extent.result,
                Map(on_floats<fn::LogAbovePeak>, {sum, peak},
                    {omega, mean ? static_cast<double>(extent.count) : 1}));
  return program;
}

Program plan_log_sum_exp(PlanContext& c) { return plan_soft_maximum(c, 1, false); }

Program plan_mellowmax(PlanContext& c) {
  const double omega = c.float_arg("omega");
  OPREG_CHECK(omega != 0 && std::isfinite(omega), "argument 'omega' must be finite and not 0, got ",
              omega);
  return plan_soft_maximum(c, omega, true);
}

OPREG_DECLARATIONS {
  declare_with_gradient<Statistic::Sum>("ReduceSum", kNumbers, "The sum over some dimensions.")
      .trait(traits::kStatistic, "sum");
  declare_with_gradient<Statistic::Mean>("ReduceMean", kNumbers, "The mean over some dimensions.")
      .trait(traits::kStatistic, "mean");
  declare_with_gradient<Statistic::Max>(
      "ReduceMax", kPlain, "The maximum over some dimensions, or NaN if there is one.");
  declare_with_gradient<Statistic::Min>(
      "ReduceMin", kPlain, "The minimum over some dimensions, or NaN if there is one.");
  declare_with_gradient<Statistic::L1>("ReduceL1", kNumbers,
                                       "The sum of absolute values over some dimensions.")
      .trait(traits::kStatistic, "sum");
  declare_with_gradient<Statistic::L2>("ReduceL2", kNumbers,
                                       "The Euclidean norm over some dimensions.");
  declare_reduce("ReduceProd", kNumbers, plan_reduce<Statistic::Product>,
                 "The product over some dimensions.");
  declare_reduce("ReduceLogSumExp", kFloats, plan_log_sum_exp,
                 "log(sum(exp(X))) over some dimensions, without overflow.");
  declare_reduce("Mellowmax", kFloats, plan_mellowmax,
                 "log(mean(exp(omega X))) / omega over some dimensions (Asadi and Littman 2017).")
      .arg("omega", 1.0, "Near 0 it gives the mean, and when large the maximum.");
}

Program plan_moments(PlanContext& c) {
  const Extent extent = chosen_extent(c, 0);
  const Operand x = operand(c, 0);
  Program program(c);
  const auto mean_of = [&](const Map& terms) {
    return Map(on_floats<fn::DivideBy>, {program.temporary({Reducer::Sum, terms, extent.kept})},
               {static_cast<double>(extent.count)});
  };
  const Operand mean = program.temporary(mean_of(summands(x)));
  program.write(c, 0, x.dtype, extent.result, Map(mean));
  program.write(c, 1, x.dtype, extent.result,
                mean_of(Map(on_floats<fn::SquaredDifference>, {x, mean})));
  return program;
}

OPREG_OPERATOR(Moments)
    .doc("The mean and the variance over some dimensions.")
    .input("X", kFloats, "A tensor of any shape.")
    .output("mean", "The mean.")
    .output("variance", "The mean squared difference from it.")
    .with(axes_args)
    .trait(traits::kAlong, "axes")
    .plan(plan_moments)
    .cpu(run_program)
    .gradient("MomentsGradient", {"dmean", "dvariance", "X", "mean", "axes"}, {"dX"});

Program plan_moments_gradient(PlanContext& c) {
  const Extent extent = chosen_extent(c, 2);
  const auto kept = [&](int i) {
    c.expect_size(i, extent.kept.size());
    return operand(c, i).reshaped(extent.kept);
  };
  const auto count = static_cast<double>(extent.count);
  Program program(c);
  const Operand centred = program.temporary(Map(on_numbers<fn::Sub>, {operand(c, 2), kept(3)}));
  program.write(c, 0, c.input(0).dtype, extent.whole,
                Map(on_floats<fn::MomentsGradient>, {centred, kept(0), kept(1)}, {1 / count}));
  return program;
}

OPREG_OPERATOR(MomentsGradient)
    .doc("The gradient of Moments.")
    .input("dmean", kFloats, "The gradient of the mean.")
    .input("dvariance", like("dmean"), "The gradient of the variance.")
    .input("X", like("dmean"), "What was reduced.")
    .input("mean", like("dmean"), "Its mean.")
    .output("dX", "The gradient of X.")
    .with(axes_args)
    .plan(plan_moments_gradient)
    .cpu(run_program);

}  // namespace
}  // namespace opreg
