#include "kernels/elementwise/functors/logic.h"

#include "ops/elementwise/binary.h"
#include "ops/elementwise/unary.h"

namespace opreg {
namespace {

template <Function F>
Program plan_comparison(PlanContext& c) {
  return {c, Map(F, binary_operands(c)), DType::Bool};
}

template <template <class> class F>
Program plan_bitwise(PlanContext& c) {
  return {c, Map::of_bits(on_bits<F>, c.num_inputs() == 1 ? operands(c) : binary_operands(c))};
}

Program plan_is_nan(PlanContext& c) {
  const Operand x = operand(c, 0);
  return {c, Map(on_floats<fn::IsNaN>, {x}, {}, real_type(x.dtype)), DType::Bool};
}

Program plan_is_inf(PlanContext& c) {
  const fn::Parameters sought{c.bool_arg("detect_negative") ? -HUGE_VAL : NAN,
                              c.bool_arg("detect_positive") ? HUGE_VAL : NAN};
  return {c, Map(on_floats<fn::IsInf>, operands(c), sought), DType::Bool};
}

OPREG_DECLARATIONS {
  const auto binary = [](const char* name, DTypes types, Planner plan, const char* doc) {
    declare_binary(name, types, plan, doc).zero_gradient();
  };
  binary("EQ", kTensors, plan_comparison<on_tensors<fn::Equal>>, "A == B, exactly.");
  binary("NE", kTensors, plan_comparison<on_tensors<fn::NotEqual>>, "A != B.");
  binary("LT", kPlain, plan_comparison<on_numbers<fn::Less>>, "A < B.");
  binary("LE", kPlain, plan_comparison<on_numbers<fn::LessOrEqual>>, "A <= B.");
  binary("GT", kPlain, plan_comparison<on_numbers<fn::Greater>>, "A > B.");
  binary("GE", kPlain, plan_comparison<on_numbers<fn::GreaterOrEqual>>, "A >= B.");

  binary("And", DType::Bool, plan_bitwise<fn::BitwiseAnd>, "Whether both hold.");
  binary("Or", DType::Bool, plan_bitwise<fn::BitwiseOr>, "Whether either holds.");
  binary("Xor", DType::Bool, plan_bitwise<fn::BitwiseXor>, "Whether just one holds.");
  declare_unary("Not", DType::Bool, plan_bitwise<fn::Not>, "Logical negation.").zero_gradient();

  constexpr DTypes kBits = kIntegers | DType::Bool;
  binary("BitwiseAnd", kBits, plan_bitwise<fn::BitwiseAnd>, "A & B.");
  binary("BitwiseOr", kBits, plan_bitwise<fn::BitwiseOr>, "A | B.");
  binary("BitwiseXor", kBits, plan_bitwise<fn::BitwiseXor>, "A ^ B.");
  declare_unary("BitwiseNot", kIntegers, plan_bitwise<fn::BitwiseNot>, "~X.").zero_gradient();
  binary("LeftShift", kIntegers, plan_binary<on_integers<fn::LeftShift>>,
         "A << B. A count that is negative or too large shifts every bit out.");
  binary("RightShift", kIntegers, plan_binary<on_integers<fn::RightShift>>,
         "A >> B, keeping the sign. A count that is negative or too large shifts every bit out.");

  declare_unary("IsNaN", kNumbers, plan_is_nan, "Whether X is NaN.").zero_gradient();
  declare_unary("IsInf", kFloats, plan_is_inf, "Whether X is infinite.")
      .arg("detect_negative", 1, "Whether minus infinity counts.")
      .arg("detect_positive", 1, "Whether plus infinity counts.")
      .zero_gradient();
}

Program plan_where(PlanContext& c) {
  Map::Operands all = operands(c);
  if (c.bool_arg("broadcast_on_rows")) {
    const Shape shape = broadcast_inputs(c, {1, 2});
    OPREG_CHECK(shape.rank() > 0, "with broadcast_on_rows, A and B must have rows, got scalars");
    c.expect_shape(0, {shape[0]});
    all[0] = all[0].reshaped(aligned_at(all[0].shape, shape, 0));
  } else {
    broadcast_inputs(c);
  }
  constexpr Function kSelect =
      on_types<fn::Select, uint8_t, uint16_t, uint32_t, uint64_t, const std::string&>;
  return {c, Map::of_bits(kSelect, all), c.input(1).dtype};
}

OPREG_OPERATOR(Where)
    .doc("A where the condition holds, and else B. All three broadcast together.")
    .input("condition", DType::Bool, "Which to take.")
    .input("A", kTensors, "Taken where it is true.")
    .input("B", like("A"), "Taken where it is false.")
    .output("C", "The chosen elements.")
    .arg("broadcast_on_rows", 0, "Whether the condition is a vector with an element for each row.")
    .allow_in_place("A", "C")
    .allow_in_place("B", "C")
    .plan(plan_where)
    .cpu(run_program);

}  // namespace
}  // namespace opreg
