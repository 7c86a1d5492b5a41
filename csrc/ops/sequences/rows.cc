// Repeating, dropping and choosing between whole rows.
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

void plan_tile(PlanContext& c) {
  c.expect_shape(1, {c.expect_min_rank(0, 1).shape[0]});
  c.defer_output(0, c.input(0).dtype);
}

void run_tile(RunContext& c) {
  const Tensor& data = c.input(0);
  const Indices lengths = c.indices(1);
  RowWriter out(c.allocate_output(0, data.shape().with(0, segments::total_length(c, 1))),
                data.shape().product_from(1));
  for (int64_t row = 0; row < lengths.size; ++row) out.repeat(data, row, lengths[row]);
}

OPREG_OPERATOR(LengthsTile)
    .doc("Repeats each row a number of times of its own.")
    .input("data", kTensors, "The rows.")
    .input("lengths", kIndices, "How many times to give each.")
    .output("tiled", "A segment for each row.")
    .plan(plan_tile)
    .cpu(run_tile)
    .gradient("LengthsSum", {"dtiled", "lengths"}, {"ddata"});

void plan_remove(PlanContext& c) {
  const TensorInfo& indices = c.expect_rank(1, 1);
  // NumPy makes an empty list float64.
  OPREG_CHECK(kIndices.contains(indices.dtype) || indices.size() == 0, c.input_name(1), " must be ",
              kIndices, ", got ", indices.dtype);
  c.defer_output(0, c.expect_min_rank(0, 1).dtype);
}

void run_remove(RunContext& c) {
  const Tensor& data = c.input(0);
  const int64_t rows = data.shape()[0];
  const Indices given = c.input(1).size() > 0 ? c.checked_indices(1, rows) : Indices{};
  Ints ends(given.size + 1, rows);  // Of the runs that stay.
  for (int64_t k = 0; k < given.size; ++k) ends[k] = given[k];
  std::sort(ends.begin(), ends.end());
  ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
  RowWriter out(c.allocate_output(0, data.shape().with(0, rows + 1 - ends.size())),
                data.shape().product_from(1));
  int64_t first = 0;
  for (const int64_t end : ends) {
    out.copy(data, first, end - first);
    first = end + 1;
  }
}

OPREG_OPERATOR(RemoveDataBlocks)
    .doc("Drops some rows.")
    .input("data", kTensors, "The rows.")
    .input("indices", kNumbers, "Which to drop: int32 or int64, in any order and with repeats.")
    .output("rest", "The others, in order.")
    .plan(plan_remove)
    .cpu(run_remove)
    .not_differentiable();

void plan_conditional(PlanContext& c) {
  c.expect_shape(0, {c.expect_min_rank(1, 1).shape[0]});
  c.expect_same_shape(2, 1);
  c.set_output(0, c.input(1));
}

void run_conditional(RunContext& c) {
  const bool* condition = c.input<bool>(0);
  const RowWriter out(c.output(0), c.input(1).shape().product_from(1));
  for_each_part(c.output(0), c.input(0).size(),
                [&](int64_t row) { out.skipping(row).copy(c.input(2 - condition[row]), row); });
}

OPREG_OPERATOR(Conditional)
    .doc("Takes each row from one tensor or another. Unlike Where, it stops gradients.")
    .input("condition", DType::Bool, "One for each row.")
    .input("if_true", kTensors, "The rows to take where it holds.")
    .input("if_false", like("if_true"), "The rows to take elsewhere.")
    .output("chosen", "Of the same shape.")
    .plan(plan_conditional)
    .cpu(run_conditional)
    .zero_gradient();

void plan_unmask(PlanContext& c) {
  OPREG_CHECK(c.num_inputs() % 2 == 0, "the inputs come in pairs, got ", c.num_inputs());
  for (int i = 0; i < c.num_inputs(); ++i) {
    const DType dtype = i % 2 ? c.input(1).dtype : DType::Bool;
    OPREG_CHECK(c.expect_rank(i, 1).dtype == dtype, c.input_name(i), " must be ", dtype, ", got ",
                c.input(i).dtype);
    if (i % 2 == 0) c.expect_same_shape(i, 0);
  }
  c.set_output(0, c.input(1).dtype, c.input(0).shape);
}

void run_unmask(RunContext& c) {
  const int64_t size = c.output(0).size();
  const Scratch<int> sources(size);
  Ints taken(c.num_inputs());
  for (int64_t k = 0; k < size; ++k) {
    int i = 0;
    while (i < c.num_inputs() && !c.input<bool>(i)[k]) i += 2;
    OPREG_CHECK(i < c.num_inputs(), "every mask is false at position ", k);
    ++taken[sources[k] = i + 1];
  }
  for (int i = 1; i < c.num_inputs(); i += 2) {
    OPREG_CHECK(c.input(i).size() == taken[i], c.input_name(i), " must have ", taken[i],
                " values, one for each position that its mask claims, got ", c.input(i).size());
    taken[i] = 0;
  }
  RowWriter out(c.output(0));
  for (int64_t k = 0; k < size; ++k) out.copy(c.input(sources[k]), taken[sources[k]]++);
}

OPREG_OPERATOR(BooleanUnmask)
    .doc("Undoes BooleanMask: each position takes the next value of the first mask that has it.")
    .variadic_input("masks_and_values", kTensors, "Vectors, in pairs: a mask, then its values.", 2)
    .output("unmasked", "As long as the masks.")
    .plan(plan_unmask)
    .cpu(run_unmask)
    .zero_gradient();

void plan_copy_rows(PlanContext& c) {
  c.expect_shape(2, c.expect_min_rank(0, 1).shape.from(1));
  c.expect_rank(1, 1);
  c.set_output(0, c.input(0));
}

void run_copy_rows(RunContext& c) {
  const Indices rows = c.checked_indices(1, c.input(0).shape()[0]);
  const RowWriter out(c.output(0), c.input(2).size());
  for (int64_t k = 0; k < rows.size; ++k) out.skipping(rows[k]).copy(c.input(2), 0);
}

OPREG_OPERATOR(CopyRowsToTensor)
    .doc("Overwrites some rows of a tensor, in place, with one row.")
    .input("data", kTensors, "The rows.")
    .input("indices", kIndices, "Which to overwrite.")
    .input("row", like("data"), "What to write.")
    .output("updated", "The same blob as `data`.")
    .require_in_place("data", "updated")
    .plan(plan_copy_rows)
    .cpu(run_copy_rows);

void plan_couple(PlanContext& c) {
  OPREG_CHECK(c.num_outputs() <= c.num_inputs(), "there are more outputs than the ", c.num_inputs(),
              " inputs");
  for (int j = 0; j < c.num_outputs(); ++j) c.set_output(j, c.input(j));
}

OPREG_OPERATOR(DataCouple)
    .doc("Changes nothing, but makes the first inputs depend on all the others.")
    .variadic_input("blobs", kTensors, "Any tensors.")
    .variadic_output("same", "The first of them.")
    .require_in_place("blobs", "same")
    .plan(plan_couple)
    .cpu(+[](RunContext&) {})
    .not_differentiable();

}  // namespace
}  // namespace opreg
