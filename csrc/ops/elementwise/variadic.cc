#include "core/traits.h"
#include "kernels/elementwise/function.h"
#include "ops/elementwise/program.h"

namespace opreg {
namespace {

Map folded(const PlanContext& c, Function function) {
  return c.num_inputs() == 1 ? Map(operand(c, 0)) : Map(function, operands(c));
}

// These do not broadcast, so that their gradients need no shapes.
Map total(const PlanContext& c) {
  for (int i = 1; i < c.num_inputs(); ++i) c.expect_same_shape(i, 0);
  return folded(c, on_numbers<fn::Add>);
}

Program plan_sum(PlanContext& c) { return {c, total(c)}; }

Program plan_mean(PlanContext& c) {
  Program program(c);
  const Operand sum = program.temporary(total(c));
  program.write(c, 0, c.input(0).dtype, sum.shape,
                Map(on_floats<fn::DivideBy>, {sum}, {static_cast<double>(c.num_inputs())}));
  return program;
}

template <Function F>
Program plan_extremum(PlanContext& c) {
  broadcast_inputs(c);
  return {c, folded(c, F)};
}

Schema& declare_fold(std::string_view name, DTypes types, Planner plan, std::string_view doc) {
  return declare(name)
      .doc(doc)
      .same_type_inputs("X", types, "One or more tensors.")
      .output("Y", "The result for each position.")
      .allow_in_place("X", "Y")
      .plan(plan)
      .cpu(run_program);
}

Program plan_extremum_gradient(PlanContext& c) {
  OPREG_CHECK(c.num_outputs() == c.num_inputs() - 2, "expected a gradient for each of the ",
              c.num_inputs() - 2, " operands, got ", c.num_outputs(), " outputs");
  c.expect_same_shape(1, 0);
  c.expect_shape(0, broadcast_inputs(c));
  Program program(c);
  for (int j = 0; j < c.num_outputs(); ++j) {
    const Operand x = operand(c, 2 + j);
    const Map terms(on_floats<fn::ExtremumGradient>, {x, operand(c, 0), operand(c, 1)});
    program.write(c, j, x.dtype, x.shape, {Reducer::Sum, terms, x.shape});
  }
  return program;
}

OPREG_DECLARATIONS {
  declare_fold("Sum", kNumbers, plan_sum, "Adds tensors of one shape.")
      .trait(traits::kElementwise, "+")
      .trait(traits::kCopies)
      .trait(traits::kKeepsSize);
  declare_fold("SumInt", kIntegers, plan_sum, "Sum, for integers only.").not_differentiable();
  declare_fold("Mean", kFloats, plan_mean, "Averages tensors of one shape.");
  declare_fold("Max", kNumbers, plan_extremum<on_numbers<fn::Max>>,
               "The greatest of tensors that broadcast together, or NaN if any is.")
      .trait(traits::kElementwise);
  declare_fold("Min", kNumbers, plan_extremum<on_numbers<fn::Min>>,
               "The least of tensors that broadcast together, or NaN if any is.")
      .trait(traits::kElementwise);
  for (const std::string name : {"Max", "Min"}) {
    declare(name + "Gradient")
        .doc("The gradient of " + name + ". Every operand that ties gets all of it.")
        .input("Y", kFloats, "The result.")
        .input("dY", like("Y"), "The gradient of Y.")
        .variadic_input("X", like("Y"), "The operands.")
        .variadic_output("dX", "The gradient of each.")
        .trait(traits::kGradientOf, name)
        .plan(plan_extremum_gradient)
        .cpu(run_program);
  }
}

Program plan_mean_gradient(PlanContext& c) {
  const Operand dy = operand(c, 0);
  const Map share(on_floats<fn::DivideBy>, {dy}, {static_cast<double>(c.num_outputs())});
  Program program(c);
  for (int j = 0; j < c.num_outputs(); ++j) program.write(c, j, dy.dtype, dy.shape, share);
  return program;
}

OPREG_OPERATOR(MeanGradient)
    .doc("The gradient of Mean.")
    .input("dY", kFloats, "The gradient of the mean.")
    .variadic_output("dX", "The gradient of each operand.")
    .trait(traits::kGradientOf, "Mean")
    .plan(plan_mean_gradient)
    .cpu(run_program);

Program plan_scale_blobs(PlanContext& c) {
  OPREG_CHECK(c.num_outputs() == c.num_inputs(), "expected an output for each of the ",
              c.num_inputs(), " inputs, got ", c.num_outputs());
  Program program(c);
  for (const Operand& x : operands(c)) {
    program.write(c, x.slot, x.dtype, x.shape, Map(on_floats<fn::Scale>, {x}, parameters(c)));
  }
  return program;
}

OPREG_OPERATOR(ScaleBlobs)
    .doc("Multiplies several tensors by one constant.")
    .variadic_input("X", kFloats, "Tensors of any shapes.")
    .variadic_output("Y", "The multiple of each.")
    .arg("scale", 1.0, "The factor.")
    .allow_in_place("X", "Y")
    .plan(plan_scale_blobs)
    .cpu(run_program);

Program plan_linear_interpolate(PlanContext& c) {
  broadcast_inputs(c);
  return {c, Map(on_floats<fn::LinearInterpolate>, operands(c))};
}

OPREG_OPERATOR(LinearInterpolate)
    .doc("P A + (1 - P) B, of tensors that broadcast together.")
    .input("P", kFloats, "The share of A.")
    .input("A", like("P"), "The result where P is 1.")
    .input("B", like("P"), "The result where P is 0.")
    .output("C", "The blend.")
    .allow_in_place("A", "C")
    .allow_in_place("B", "C")
    .plan(plan_linear_interpolate)
    .cpu(run_program);

}  // namespace
}  // namespace opreg
