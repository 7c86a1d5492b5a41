#include "ops/elementwise/binary.h"

#include "core/traits.h"

namespace opreg {
namespace {

void broadcast_args(Schema& schema) {
  schema.arg("broadcast", 0, "Whether B alone is broadcast, from `axis`, in place of NumPy's rule.")
      .with(legacy_alignment_args);
}

}  // namespace

Schema& declare_binary(std::string_view name, DTypes types, Planner plan, std::string_view doc,
                       const Kernel& kernel) {
  return declare(name)
      .doc(doc)
      .input("A", types, "The first operand.")
      .input("B", like("A"), "The second operand.")
      .output("C", "The result, in the shape that A and B broadcast to.")
      .with(broadcast_args)
      .allow_in_place("A", "C")
      .allow_in_place("B", "C")
      .plan(plan)
      .cpu(kernel);
}

Map::Operands binary_operands(const PlanContext& c, int a, int b) {
  if (c.bool_arg("broadcast")) {
    return {operand(c, a), operand(c, b).reshaped(legacy_alignment(c, b, a))};
  }
  OPREG_CHECK(c.int_arg("axis") == -1 && c.string_arg("axis_str").empty(),
              "arguments 'axis' and 'axis_str' need broadcast=1");
  broadcast_inputs(c, {a, b});
  return {operand(c, a), operand(c, b)};
}

namespace {

void check_integer_divisors(const RunContext& c, int i) {
  const Tensor& divisors = c.input(i);
  if (c.output(0).size() == 0) return;
  visit_plain_dtype(divisors.dtype(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (kIntegers.contains(dtype_of<T>)) {
      const T *first = divisors.data<T>(), *last = first + divisors.size();
      const T* zero = std::find(first, last, 0);
      OPREG_CHECK(zero == last, "integer division by zero: ", c.input_name(i),
                  " has 0 at position ", zero - first);
    }
  });
}

void run_div(RunContext& c, const Program& program) {
  if (!kFloats.contains(c.input(1).dtype())) check_integer_divisors(c, 1);
  program.run(c);
}

// Each gradient is summed over the dimensions along which its operand was broadcast.
template <class Terms>
Program plan_binary_gradient(PlanContext& c, Terms terms) {
  const Map::Operands ab = binary_operands(c, 1, 2);
  c.expect_shape(0, broadcast_shapes(ab[0].shape, ab[1].shape));
  const Operand dc = operand(c, 0);
  const std::pair<Map, Map> maps = terms(dc, ab[0], ab[1]);
  Program program(c);
  program.write(c, 0, dc.dtype, c.input(1).shape, {Reducer::Sum, maps.first, ab[0].shape});
  program.write(c, 1, dc.dtype, c.input(2).shape, {Reducer::Sum, maps.second, ab[1].shape});
  return program;
}

using Term = const Operand&;

Program plan_add_gradient(PlanContext& c) {
  return plan_binary_gradient(
      c, [](Term dc, Term, Term) { return std::pair(summands(dc), summands(dc)); });
}

Program plan_sub_gradient(PlanContext& c) {
  return plan_binary_gradient(c, [](Term dc, Term, Term) {
    return std::pair(summands(dc), Map(on_numbers<fn::Negative>, {dc}));
  });
}

Program plan_mul_gradient(PlanContext& c) {
  return plan_binary_gradient(c, [](Term dc, Term a, Term b) {
    return std::pair(Map(on_numbers<fn::Mul>, {dc, b}), Map(on_numbers<fn::Mul>, {dc, a}));
  });
}

std::pair<Map, Map> quotient_terms(Term dc, Term b, Term quotient) {
  return {Map(on_numbers<fn::Div>, {dc, b}),
          Map(on_floats<fn::DivisorGradient>, {dc, b, quotient})};
}

Program plan_div_gradient(PlanContext& c) {
  if (c.has_input(3)) {
    c.expect_same_shape(3, 0);
    return plan_binary_gradient(
        c, [&](Term dc, Term, Term b) { return quotient_terms(dc, b, operand(c, 3)); });
  }
  // Older nets pass B, C and dC, and their A has the shape of C.
  const Operand b = binary_operands(c, 1, 0)[1];
  c.expect_shape(1, broadcast_shapes(c.input(1).shape, b.shape));
  c.expect_same_shape(2, 1);
  const std::pair<Map, Map> maps = quotient_terms(operand(c, 2), b, operand(c, 1));
  Program program(c, maps.first);
  program.write(c, 1, b.dtype, c.input(0).shape, {Reducer::Sum, maps.second, b.shape});
  return program;
}

Schema& declare_binary_gradient(const std::string& forward, DTypes types, Planner plan) {
  return declare(forward + "Gradient")
      .doc("The gradient of " + forward + ".")
      .input("dC", types, "The gradient of the result.")
      .input("A", like("dC"), "The first operand.")
      .input("B", like("dC"), "The second operand.")
      .output("dA", "The gradient of A.")
      .output("dB", "The gradient of B.")
      .with(broadcast_args)
      .plan(plan)
      .cpu(run_program);
}

OPREG_DECLARATIONS {
  declare_binary("Add", kNumbers, plan_binary<on_numbers<fn::Add>>, "A + B.")
      .trait(traits::kElementwise, "+")
      .gradient("AddGradient", {"dC", "A", "B"}, {"dA", "dB"});
  declare_binary("Sub", kNumbers, plan_binary<on_numbers<fn::Sub>>, "A - B.")
      .trait(traits::kElementwise, "-")
      .gradient("SubGradient", {"dC", "A", "B"}, {"dA", "dB"});
  declare_binary("Mul", kNumbers, plan_binary<on_numbers<fn::Mul>>, "A * B.")
      .trait(traits::kElementwise, "*")
      .gradient("MulGradient", {"dC", "A", "B"}, {"dA", "dB"});
  declare_binary("Div", kNumbers, plan_binary<on_numbers<fn::Div>>,
                 "A / B. Integers round toward zero, and refuse a divisor of 0.", run_div)
      .trait(traits::kElementwise, "/")
      .gradient("DivGradient", {"dC", "A", "B", "C"}, {"dA", "dB"});

  declare_binary_gradient("Add", kNumbers, plan_add_gradient);
  declare_binary_gradient("Sub", kNumbers, plan_sub_gradient);
  declare_binary_gradient("Mul", kNumbers, plan_mul_gradient);
  declare_binary_gradient("Div", kFloats, plan_div_gradient)
      .optional_input("C", like("dC"), "The quotient. Without it the inputs are B, C and dC.");
}

Function power_function(double exponent) {
  if (exponent == 2) return on_numbers<fn::Sqr>;
  if (exponent == 3) return on_numbers<fn::Cube>;
  if (exponent == 0.5) return on_floats<fn::Sqrt>;
  if (exponent == -0.5) return on_floats<fn::Rsqrt>;
  if (exponent == -1) return on_floats<fn::Reciprocal>;
  // Each multiplication rounds, so larger ones would lose digits.
  if (std::abs(exponent) <= 8 && exponent == std::rint(exponent)) return on_floats<fn::PowByWhole>;
  return on_floats<fn::PowBy>;
}

Program plan_pow(PlanContext& c) {
  OPREG_CHECK(c.has_input(1) != c.has_arg("exponent"),
              "give the exponent either as a second input or as the argument 'exponent'");
  const DType base = c.input(0).dtype;
  if (!c.has_input(1)) {
    const double exponent = c.float_arg("exponent");
    return {c, Map(power_function(exponent), {operand(c, 0)}, {exponent}, real_type(base))};
  }
  const DType dtype = kFloats.contains(base) || c.input(1).dtype == base ? compute_type(base)
                      : kFloats.contains(c.input(1).dtype)               ? DType::Float64
                                                                         : DType::Int64;
  return {c, Map(on_numbers<fn::Pow>, binary_operands(c), {}, dtype)};
}

OPREG_OPERATOR(Pow)
    .doc("Raises A to a power, which is a tensor or a constant.")
    .input("A", kNumbers, "The base.")
    .optional_input("B", kNumbers, "The exponent.")
    .output("C", "Of A's type, in the shape that A and B broadcast to.")
    .optional_arg("exponent", ArgType::Float, "The exponent, in place of B.")
    .with(broadcast_args)
    .allow_in_place("A", "C")
    .allow_in_place("B", "C")
    .plan(plan_pow)
    .cpu(run_program);

struct Modulus {
  Program program;
  int64_t divisor;
};

Modulus plan_mod(PlanContext& c) {
  OPREG_CHECK(c.has_input(1) != c.has_arg("divisor"),
              "give the divisor either as a second input or as the argument 'divisor'");
  const Function function =
      c.bool_arg("sign_follow_divisor") ? on_numbers<fn::Modulo> : on_numbers<fn::Remainder>;
  if (c.has_input(1)) {
    broadcast_inputs(c, {0, 1});
    return {{c, Map(function, operands(c))}, 0};
  }
  const int64_t divisor = c.int_arg("divisor");
  OPREG_CHECK(divisor != 0, "argument 'divisor' must not be 0");
  const Operand x = operand(c, 0), constant = Program(c).supplied(DType::Int64, {});
  return {{c, Map(function, {x, constant}, {}, widened(x.dtype))}, divisor};
}

void run_mod(RunContext& c, const Modulus& modulus) {
  if (c.has_input(1)) check_integer_divisors(c, 1);
  modulus.program.run(c, &modulus.divisor);
}

OPREG_OPERATOR(Mod)
    .doc("The remainder of a division, by a tensor or a constant.")
    .input("A", kNumbers, "The dividend.")
    .optional_input("B", like("A"), "The divisor, which broadcasts with A.")
    .output("C", "The remainders.")
    .optional_arg("divisor", ArgType::Int, "The divisor, in place of B.")
    .arg("sign_follow_divisor", 0,
         "Whether a remainder has the divisor's sign, as in Python, and not the dividend's, as in "
         "C.")
    .allow_in_place("A", "C")
    .plan(plan_mod)
    .cpu(run_mod)
    .not_differentiable();

template <Function F>
Program plan_by_row(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  c.expect_size(1, shape[0]);
  return {c, Map(F, {operand(c, 0), operand(c, 1).reshaped(aligned_at({shape[0]}, shape, 0))})};
}

OPREG_OPERATOR(RowMul)
    .doc("Multiplies each row by its own weight.")
    .input("X", kNumbers, "Rows, along dimension 0.")
    .input("weights", like("X"), "One per row.")
    .output("Y", "Shaped like X.")
    .allow_in_place("X", "Y")
    .plan(plan_by_row<on_numbers<fn::Mul>>)
    .cpu(run_program);

void run_square_root_divide(RunContext& c, const Program& program) {
  const Tensor& given = c.input(1);
  const Scratch<double> scales(given.size());
  convert_elements(DType::Float64, scales.data(), given.dtype(), given.raw(), given.size());
  for (int64_t row = 0; row < given.size(); ++row) {
    OPREG_CHECK(!(scales[row] < 0), c.input_name(1), " has the negative value ", scales[row],
                " at position ", row);
  }
  program.run(c);
}

OPREG_OPERATOR(SquareRootDivide)
    .doc("Divides each row by the square root of its scale, unless that is 0.")
    .input("X", kFloats, "Rows, along dimension 0.")
    .input("scales", kNumbers, "One per row, such as a count. They get no gradient.")
    .output("Y", "Shaped like X.")
    .allow_in_place("X", "Y")
    .plan(plan_by_row<on_floats<fn::SquareRootDivide>>)
    .cpu(run_square_root_divide)
    .gradient("SquareRootDivide", {"dY", "scales"}, {"dX"});

}  // namespace
}  // namespace opreg
