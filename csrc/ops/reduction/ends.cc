// Reductions over the leading or the trailing dimensions, and over a batch of matrices.
#include "core/traits.h"
#include "kernels/elementwise/function.h"
#include "kernels/elementwise/functors/logic.h"
#include "ops/reduction/statistics.h"

namespace opreg {
namespace {

enum class End { Front, Back };

// With lengths, each result takes only its first so many elements. The kernel supplies a mask of
// those, and the others are replaced by a value that changes nothing.
struct Ragged {
  Program program;
  Extent extent;
  End end;
  int lengths;  // The input, or -1.
};

Ragged plan_end(PlanContext& c, End end, const Shape& shape) {
  const int rank = shape.rank(), count = static_cast<int>(c.int_arg("num_reduce_dim", 0, rank));
  const Extent extent = end == End::Front ? extent_between(shape, 0, count)
                                          : extent_between(shape, rank - count, rank);
  const int lengths = static_cast<int>(c.schema()->inputs.size()) - 1;
  if (c.has_input(lengths)) c.expect_size(lengths, extent.kept.size());
  return {Program(c), extent, end, c.has_input(lengths) ? lengths : -1};
}

Map masked(const Ragged& plan, const Operand& x, double fill) {
  return Map(on_floats<fn::Masked>, {x, plan.program.supplied(DType::Bool, plan.extent.whole)},
             {fill}, real_type(x.dtype));
}

Map per_length(const PlanContext& c, const Ragged& plan, const Operand& x) {
  return Map(on_numbers<fn::Div>, {x, operand(c, plan.lengths).reshaped(plan.extent.kept)});
}

Ragged plan_reduce_end(PlanContext& c, Statistic statistic, End end) {
  const Operand x = operand(c, 0);
  Ragged plan = plan_end(c, end, x.shape);
  if (plan.lengths < 0) {
    plan.program = plan_statistic(c, statistic, plan.extent);
    return plan;
  }
  const bool max = statistic == Statistic::Max;
  Reduction work(max ? Reducer::Max : Reducer::Sum, masked(plan, x, max ? -HUGE_VAL : 0),
                 plan.extent.kept);
  if (statistic == Statistic::Mean) work = per_length(c, plan, plan.program.temporary(work));
  plan.program.write(c, 0, x.dtype, plan.extent.result, work);
  return plan;
}

Ragged plan_reduce_end_gradient(PlanContext& c, Statistic statistic, End end) {
  // Older nets pass X's shape in its place.
  const bool by_shape = c.input(1).dtype == DType::Int64 && c.input(1).rank() == 1;
  const Shape shape = by_shape ? Shape(c.input_ints(1)) : c.input(1).shape;
  shape.checked_size();
  Ragged plan = plan_end(c, end, shape);
  const bool by_length = plan.lengths >= 0 && statistic == Statistic::Mean;
  Map terms = statistic_gradient(c, by_length ? Statistic::Sum : statistic, plan.extent, {0, 1, 2});
  if (by_length) terms = per_length(c, plan, operand(c, 0).reshaped(plan.extent.kept));
  if (plan.lengths >= 0) terms = masked(plan, plan.program.temporary(terms), 0);
  plan.program.write(c, 0, c.input(0).dtype, shape, terms);
  return plan;
}

void run_ragged(RunContext& c, const Ragged& plan) {
  if (plan.lengths < 0) return plan.program.run(c);
  const int64_t count = plan.extent.count;
  const Indices lengths = c.checked_indices(plan.lengths, count + 1);
  const Scratch<bool> mask(count * lengths.size);
  if (plan.end == End::Back) {
    for (int64_t row = 0; row < lengths.size; ++row) {
      std::fill_n(std::fill_n(&mask[row * count], lengths[row], true), count - lengths[row], false);
    }
  } else if (lengths.size > 0) {
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t j = 0; j < lengths.size; ++j) mask[row * lengths.size + j] = row < lengths[j];
    }
  }
  plan.program.run(c, mask.data());
}

void end_args(Schema& schema) {
  schema.optional_input("lengths", kIndices, "For each result, how many of its elements count.")
      .arg("num_reduce_dim", 1, "How many dimensions are reduced.");
}

Schema& declare_end(const std::string& name, const std::string& doc, bool max, Planner plan,
                    Planner plan_gradient) {
  Schema& forward = declare(name)
                        .doc(doc)
                        .input("X", kNumbers, "A tensor of any shape.")
                        .output("Y", "Like X, without those dimensions.")
                        .with(end_args)
                        .plan(plan)
                        .cpu(run_ragged);
  Schema& gradient = declare(name + "Gradient")
                         .doc("The gradient of " + name + ".")
                         .input("dY", kFloats, "The gradient of Y.");
  if (max) {
    forward.gradient(name + "Gradient", {"dY", "X", "Y", "lengths"}, {"dX"});
    gradient.input("X", like("dY"), "What was reduced.").input("Y", like("dY"), "The result.");
  } else {
    forward.gradient(name + "Gradient", {"dY", "X", "lengths"}, {"dX"});
    gradient.input("X", kNumbers, "What was reduced, or its shape as an int64 vector.");
  }
  gradient.output("dX", "The gradient of X.").with(end_args).plan(plan_gradient).cpu(run_ragged);
  return forward;
}

template <Statistic S, End E>
void declare_end(const char* name, const char* doc) {
  Schema& forward = declare_end(
      name, doc, S == Statistic::Max, +[](PlanContext& c) { return plan_reduce_end(c, S, E); },
      +[](PlanContext& c) { return plan_reduce_end_gradient(c, S, E); });
  forward.trait(traits::kAlong, E == End::Front ? "front" : "back");
  if (S != Statistic::Max) forward.trait(traits::kStatistic, S == Statistic::Sum ? "sum" : "mean");
}

template <int Axis>
Extent matrix_extent(const PlanContext& c) {
  return extent_between(c.expect_rank(0, 3).shape, Axis, Axis + 1);
}

template <int Axis>
void declare_matrix_max(const std::string& name, const char* doc) {
  declare(name)
      .doc(doc)
      .input("X", kNumbers, "[batch, rows, columns].")
      .output("Y", Axis == 1 ? "[batch, columns]." : "[batch, rows].")
      .plan(
          +[](PlanContext& c) { return plan_statistic(c, Statistic::Max, matrix_extent<Axis>(c)); })
      .cpu(run_program)
      .gradient(name + "Gradient", {"X", "Y", "dY"}, {"dX"});
  declare(name + "Gradient")
      .doc("The gradient of " + name + ".")
      .input("X", kFloats, "The matrices.")
      .input("Y", like("X"), "Their maxima.")
      .input("dY", like("X"), "The gradient of Y.")
      .output("dX", "The gradient of X.")
      .plan(+[](PlanContext& c) {
        return Program(c, statistic_gradient(c, Statistic::Max, matrix_extent<Axis>(c), {2, 0, 1}));
      })
      .cpu(run_program);
}

OPREG_DECLARATIONS {
  declare_end<Statistic::Sum, End::Front>("ReduceFrontSum", "The sum over the first dimensions.");
  declare_end<Statistic::Mean, End::Front>("ReduceFrontMean",
                                           "The mean over the first dimensions.");
  declare_end<Statistic::Max, End::Front>("ReduceFrontMax",
                                          "The maximum over the first dimensions.");
  declare_end<Statistic::Sum, End::Back>("ReduceBackSum", "The sum over the last dimensions.");
  declare_end<Statistic::Mean, End::Back>("ReduceBackMean", "The mean over the last dimensions.");
  declare_end<Statistic::Max, End::Back>("ReduceBackMax", "The maximum over the last dimensions.");
  declare_matrix_max<1>("ColwiseMax", "The maximum of each column, in a batch of matrices.");
  declare_matrix_max<2>("RowwiseMax", "The maximum of each row, in a batch of matrices.");
}

OPREG_OPERATOR(ReduceTailSum)
    .doc("The sum over every dimension but the first.")
    .input("X", kNumbers, "A tensor with at least one dimension.")
    .output("Y", "A vector.")
    .plan(+[](PlanContext& c) {
      const Shape& shape = c.expect_min_rank(0, 1).shape;
      return plan_statistic(c, Statistic::Sum, extent_between(shape, 1, shape.rank()));
    })
    .cpu(run_program);

}  // namespace
}  // namespace opreg
