#include "ops/elementwise/unary.h"

namespace opreg {

Schema& declare_unary(std::string_view name, DTypes types, Planner plan, std::string_view doc) {
  return declare(name)
      .doc(doc)
      .input("X", types, "A tensor of any shape.")
      .output("Y", "The result for each element of X.")
      .allow_in_place("X", "Y")
      .plan(plan)
      .cpu(run_program);
}

void declare_gradient(Schema& forward, Schema::Names inputs, Planner plan) {
  const std::string name = forward->name + "Gradient", first(*inputs.begin());
  forward.gradient(name, inputs, {"dX"});
  Schema& schema = declare(name).doc("The gradient of " + forward->name + ".");
  for (const std::string_view port : inputs) {
    schema.input(port, port == first ? Accepts(kFloats) : like(first.c_str()),
                 port == "X"   ? "The input of " + forward->name + "."
                 : port == "Y" ? "The output of " + forward->name + "."
                               : "The gradient of Y.");
  }
  for (const Schema::Parameter& parameter : forward->parameters) {
    const Argument& fallback = parameter.fallback;
    fallback.type == ArgType::Float ? schema.arg(fallback.name, fallback.f, parameter.doc)
                                    : schema.arg(fallback.name, fallback.i, parameter.doc);
  }
  schema.output("dX", "The gradient of X.").allow_in_place("dY", "dX").plan(plan).cpu(run_program);
}

namespace {

OPREG_DECLARATIONS {
  gradient<fn::AbsGradient>({"X", "dY"}, numeric_unary<fn::Abs>("Abs", "The absolute value."));
  numeric_unary<fn::Negative>("Negative", "-X.");
  numeric_unary<fn::Sign>("Sign", "-1, 0 or 1, by the sign of X.").zero_gradient();
  unary<fn::Floor>("Floor", "Rounds down.").zero_gradient();
  unary<fn::Ceil>("Ceil", "Rounds up.").zero_gradient();
  unary<fn::Round>("Round", "Rounds to the nearest whole number, ties to even.").zero_gradient();
  unary<fn::Scale>("Scale", "Multiplies by a constant.").arg("scale", 1.0, "The factor.");
  unary<fn::ReplaceNaN>("ReplaceNaN", "Replaces each NaN.").arg("value", 0.0, "The replacement.");

  numeric_unary<fn::Sqr>("Sqr", "The square.");
  gradient<fn::CubeGradient>({"dY", "X"}, numeric_unary<fn::Cube>("Cube", "The cube."));
  unary<fn::Sqrt>("Sqrt", "The square root.");
  gradient<fn::RsqrtGradient>({"dY", "Y"}, unary<fn::Rsqrt>("Rsqrt", "1 / sqrt(X)."));
  gradient<fn::CbrtGradient>({"dY", "Y"}, unary<fn::Cbrt>("Cbrt", "The cube root."));
  gradient<fn::ReciprocalGradient>({"Y", "dY"}, unary<fn::Reciprocal>("Reciprocal", "1 / X."));

  unary<fn::Exp>("Exp", "The exponential.");
  unary<fn::Expm1>("Expm1", "exp(X) - 1, accurate near 0.");
  unary<fn::Log>("Log", "The natural logarithm.");
  gradient<fn::Log1pGradient>({"X", "dY"},
                              unary<fn::Log1p>("Log1p", "log(1 + X), accurate near 0."));
  gradient<fn::ErfGradient>({"X", "dY"}, unary<fn::Erf>("Erf", "The error function."));

  gradient<fn::SinGradient>({"X", "dY"}, unary<fn::Sin>("Sin", "The sine."));
  gradient<fn::CosGradient>({"X", "dY"}, unary<fn::Cos>("Cos", "The cosine."));
  gradient<fn::TanGradient>({"X", "dY"}, unary<fn::Tan>("Tan", "The tangent."));
  gradient<fn::AsinGradient>({"X", "dY"}, unary<fn::Asin>("Asin", "The inverse sine."));
  gradient<fn::AcosGradient>({"X", "dY"}, unary<fn::Acos>("Acos", "The inverse cosine."));
  gradient<fn::AtanGradient>({"X", "dY"}, unary<fn::Atan>("Atan", "The inverse tangent."));

  gradient<fn::SinhGradient>({"dY", "X"}, unary<fn::Sinh>("Sinh", "The hyperbolic sine."));
  gradient<fn::CoshGradient>({"dY", "X"}, unary<fn::Cosh>("Cosh", "The hyperbolic cosine."));
  gradient<fn::TanhGradient>({"Y", "dY"}, unary<fn::Tanh>("Tanh", "The hyperbolic tangent."));
  unary<fn::Asinh>("Asinh", "The inverse hyperbolic sine.");
  unary<fn::Acosh>("Acosh", "The inverse hyperbolic cosine.");
  unary<fn::Atanh>("Atanh", "The inverse hyperbolic tangent.");

  declare_unary(
      "NegateGradient", kTensors, +[](PlanContext& c) { return Program(c, Map(operand(c, 0))); },
      "Passes X on unchanged, and negates the gradient that comes back.");
}

}  // namespace
}  // namespace opreg
