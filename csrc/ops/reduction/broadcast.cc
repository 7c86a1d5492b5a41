// Broadcasting as an operator, and the sum that is its adjoint.
#include "core/traits.h"
#include "ops/elementwise/program.h"

namespace opreg {
namespace {

// Input `part`'s shape, as it lines up with input `whole`'s.
Shape alignment(const PlanContext& c, int part, int whole) {
  const Shape &shape = c.input(part).shape, &target = c.input(whole).shape;
  if (c.schema().find_parameter("axis") && c.has_arg("axis")) {
    return aligned_at(shape, target, c.int_arg("axis"));
  }
  OPREG_CHECK(broadcast_inputs(c, {part, whole}) == target, c.input_name(part), " of shape ", shape,
              " does not broadcast to ", c.input_name(whole), " of shape ", target);
  return shape;
}

Program sum_like(PlanContext& c, const Shape& kept) {
  Program program(c);
  program.write(c, 0, c.input(0).dtype, c.input(1).shape,
                {Reducer::Sum, summands(operand(c, 0)), kept});
  return program;
}

Program plan_sum_to_shape(PlanContext& c) { return sum_like(c, alignment(c, 1, 0)); }

Program plan_broadcast_like(PlanContext& c) {
  return {c, Map(operand(c, 0).reshaped(alignment(c, 0, 1)).expanded(c.input(1).shape))};
}

OPREG_OPERATOR(BroadcastLike)
    .doc("Repeats X to the shape of another tensor.")
    .input("X", kTensors, "A tensor that broadcasts to `like`.")
    .input("like", kTensors, "Gives only its shape.")
    .output("Y", "Shaped like `like`.")
    .optional_arg("axis", ArgType::Int,
                  "The dimension at which X's begin; by default their ends line up.")
    .plan(plan_broadcast_like)
    .cpu(run_program)
    .gradient("SumToShape", {"dY", "X"}, {"dX"});

OPREG_OPERATOR(SumToShape)
    .doc("Sums X over the dimensions along which another tensor would be broadcast to it.")
    .input("X", kNumbers, "What is summed.")
    .input("like", kTensors, "Gives only its shape, which broadcasts to X's.")
    .output("Y", "Shaped like `like`.")
    .optional_arg("axis", ArgType::Int,
                  "The dimension at which those of `like` begin; by default their ends line up.")
    .trait(traits::kAlong, "like")
    .plan(plan_sum_to_shape)
    .cpu(run_program)
    .gradient("BroadcastLike", {"dY", "X"}, {"dX"});

OPREG_OPERATOR(SumReduceLike)
    .doc("SumToShape, for a B that was broadcast to A with `broadcast=1`.")
    .input("A", kNumbers, "What is summed.")
    .input("B", kTensors, "Gives only its shape.")
    .output("C", "Shaped like B.")
    .with(legacy_alignment_args)
    .ignore_args({"broadcast"})
    .trait(traits::kAlong, "like")
    .plan(+[](PlanContext& c) { return sum_like(c, legacy_alignment(c, 1, 0)); })
    .cpu(run_program);

Program plan_expand(PlanContext& c) {
  c.expect_rank(1, 0, 1);
  c.defer_output(0, c.input(0).dtype);
  Shape asked = c.input_ints(1);
  for (int axis = 0; axis < asked.rank(); ++axis) {
    if (asked[axis] == -1) asked[axis] = 1;
  }
  asked.checked_size();
  const Operand x = operand(c, 0);
  return {c, Map(x.expanded(broadcast_shapes(x.shape, asked)))};
}

OPREG_OPERATOR(Expand)
    .doc("Broadcasts X together with a shape.")
    .input("X", kTensors, "A tensor of any shape.")
    .input("shape", kIndices, "A vector, in which 1 or -1 leaves a dimension as it is.")
    .output("Y", "X, repeated.")
    .plan(plan_expand)
    .cpu(run_program)
    .gradient("ExpandGradient", {"dY", "X"}, {"dX"});

OPREG_OPERATOR(ExpandGradient)
    .doc("The gradient of Expand.")
    .input("dY", kNumbers, "The gradient of Y.")
    .input("X", kTensors, "What was expanded.")
    .output("dX", "The gradient of X.")
    .trait(traits::kAlong, "like")
    .plan(plan_sum_to_shape)
    .cpu(run_program)
    .gradient("BroadcastLike", {"ddX", "dY"}, {"ddY"});

}  // namespace
}  // namespace opreg
