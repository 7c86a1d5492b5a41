// Reductions of a whole tensor to one number.
#include "core/traits.h"
#include "kernels/elementwise/function.h"
#include "ops/elementwise/program.h"

namespace opreg {
namespace {

// An empty tensor averages to 0, so that an empty batch leaves a loss finite.
double divisor(const PlanContext& c) {
  const bool average = c.schema().find_parameter("average") && c.bool_arg("average");
  return average ? static_cast<double>(std::max<int64_t>(c.input(0).size(), 1)) : 1;
}

Program plan_total(PlanContext& c, const Map& terms, const Shape& result) {
  Program program(c);
  Reduction work(Reducer::Sum, terms, {});
  if (divisor(c) != 1) {
    const Operand sum = program.temporary(work);
    work = Map(on_floats<fn::DivideBy>, {sum}, {divisor(c)}, real_type(sum.dtype));
  }
  program.write(c, 0, c.input(0).dtype, result, work);
  return program;
}

Program plan_sum_elements(PlanContext& c) { return plan_total(c, summands(operand(c, 0)), {}); }

void average_arg(Schema& schema) {
  schema.arg("average", 0, "Whether to divide by the number of elements, if there are any.");
}

void total_gradient_ports(Schema& schema) {
  schema.input("X", kFloats, "What was reduced.")
      .input("dY", like("X"), "The gradient of the result.")
      .output("dX", "The gradient of X.")
      .with(average_arg);
}

OPREG_OPERATOR(SumElements)
    .doc("The sum of all the elements.")
    .input("X", kNumbers, "A tensor of any shape.")
    .output("Y", "A scalar.")
    .with(average_arg)
    .trait(traits::kAlong, "all")
    .trait(traits::kStatistic, "sum")
    .plan(plan_sum_elements)
    .cpu(run_program)
    .gradient("SumElementsGradient", {"X", "dY"}, {"dX"});

OPREG_OPERATOR(SumElementsGradient)
    .doc("The gradient of SumElements.")
    .with(total_gradient_ports)
    .plan(+[](PlanContext& c) {
      c.expect_size(1, 1);
      const Operand dy = operand(c, 1).reshaped({}).expanded(c.input(0).shape);
      return Program(c, Map(on_floats<fn::DivideBy>, {dy}, {divisor(c)}));
    })
    .cpu(run_program);

OPREG_OPERATOR(SumElementsInt)
    .doc("SumElements, for integers only.")
    .input("X", kIntegers, "A tensor of any shape.")
    .output("Y", "A scalar.")
    .trait(traits::kAlong, "all")
    .trait(traits::kStatistic, "sum")
    .plan(plan_sum_elements)
    .cpu(run_program)
    .not_differentiable();

OPREG_OPERATOR(SumSqrElements)
    .doc("The sum of the squares of all the elements.")
    .input("X", kFloats, "A tensor of any shape.")
    .output("Y", "A scalar.")
    .with(average_arg)
    .trait(traits::kAlong, "all")
    .trait(traits::kStatistic, "sum")
    .plan(+[](PlanContext& c) { return plan_total(c, Map(on_floats<fn::Sqr>, operands(c)), {}); })
    .cpu(run_program)
    .gradient("LpNormGradient", {"X", "dY"}, {"dX"});

Program plan_lp_norm(PlanContext& c) {
  const Function power = c.int_arg("p", 1, 2) == 1 ? on_floats<fn::Abs> : on_floats<fn::Sqr>;
  return plan_total(c, Map(power, operands(c)), {1});
}

OPREG_OPERATOR(LpNorm)
    .doc("The sum of |X|^p over all the elements. No root is taken.")
    .input("X", kFloats, "A tensor of any shape.")
    .output("Y", "A vector of one element.")
    .arg("p", 2, "1 or 2.")
    .with(average_arg)
    .trait(traits::kAlong, "all")
    .trait(traits::kStatistic, "sum")
    .plan(plan_lp_norm)
    .cpu(run_program)
    .gradient("LpNormGradient", {"X", "dY"}, {"dX"});

Program plan_lp_norm_gradient(PlanContext& c) {
  const int64_t p = c.int_arg("p", 1, 2);
  c.expect_size(1, 1);
  Program program(c);
  const Operand x = operand(c, 0);
  const Operand factor = program.temporary(Map(on_floats<fn::Scale>, {operand(c, 1).reshaped({})},
                                               {static_cast<double>(p) / divisor(c)}));
  program.write(c, 0, x.dtype, x.shape,
                Map(p == 1 ? on_floats<fn::AbsGradient> : on_floats<fn::Mul>, {x, factor}));
  return program;
}

OPREG_OPERATOR(LpNormGradient)
    .doc("The gradient of LpNorm.")
    .with(total_gradient_ports)
    .arg("p", 2, "1 or 2.")
    .plan(plan_lp_norm_gradient)
    .cpu(run_program);

}  // namespace
}  // namespace opreg
