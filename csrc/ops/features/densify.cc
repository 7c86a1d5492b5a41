// Between the sparse features of a batch and matrices with a column for each feature.
#include "core/run_state.h"
#include "kernels/movement/gather_scatter.h"
#include "kernels/movement/strided_copy.h"
#include "ops/common/row_writer.h"
#include "ops/features/id_positions.h"

namespace opreg {
namespace {

constexpr char kLengthsDoc[] = "How many consecutive entries each example has.";

struct Mask {
  IdPositions columns;
  int64_t width;
  Shape dense;  // [examples, width], or [width] without lengths.
  int64_t most_skipped;
};

Mask plan_mask(const PlanContext& c, int lengths) {
  c.expect_rank(0, 1);
  const Ints& ids = c.ints_arg("mask");
  const auto width = static_cast<int64_t>(ids.size());
  Mask mask{IdPositions({ids.data(), width}), width, {width}, 0};
  for (int64_t k = 0; k < width; ++k) {
    OPREG_CHECK(ids[k] >= 0, "argument 'mask' has the negative id ", ids[k]);
    OPREG_CHECK(mask.columns[ids[k]] == k, "argument 'mask' has the id ", ids[k], " twice");
  }
  if (c.has_input(lengths)) mask.dense = {c.expect_rank(lengths, 1).size(), width};
  return mask;
}

// Calls `visit(example, first, last)` with each example's entries.
template <class Visit>
void for_each_example(const RunContext& c, int lengths, int64_t entries, const Visit& visit) {
  if (!c.has_input(lengths)) return visit(0, 0, entries);
  const Indices sizes = c.checked_lengths(lengths, entries);
  for (int64_t e = 0, first = 0; e < sizes.size; first += sizes[e++]) {
    visit(e, first, first + sizes[e]);
  }
}

Mask plan_to_dense(PlanContext& c) {
  Mask mask = plan_mask(c, 3);
  c.expect_shape(1, c.input(0).shape + c.input(2).shape);
  c.set_output(0, c.input(1).dtype, mask.dense + c.input(2).shape);
  c.set_output(1, DType::Bool, mask.dense);
  mask.most_skipped = c.int_arg("max_skipped_indices");
  return mask;
}

void run_to_dense(RunContext& c, const Mask& mask) {
  const Indices ids = c.indices(0);
  int64_t skipped = 0;
  for_each_example(c, 3, ids.size, [&](int64_t, int64_t first, int64_t last) {
    bool negative = false;
    for (int64_t k = first; k < last; ++k) negative |= ids[k] < 0;
    skipped += negative;
  });
  const int64_t so_far = run_state<int64_t>(c) += skipped;
  OPREG_CHECK(skipped == 0 || so_far < mask.most_skipped, so_far, " examples have had negative ids",
              " in ", c.input_name(0), ", and max_skipped_indices is ", mask.most_skipped);

  const RowWriter dense(c.output(0), c.input(2).size());
  bool* present = c.output<bool>(1);
  if (present) std::fill_n(present, mask.dense.size(), false);
  for_each_example(c, 3, ids.size, [&](int64_t e, int64_t first, int64_t last) {
    dense.skipping(e * mask.width).repeat(c.input(2), 0, mask.width);
    for (int64_t k = first; k < last; ++k) {
      const int64_t column = mask.columns[ids[k]];
      if (column < 0) continue;
      dense.skipping(e * mask.width + column).copy(c.input(1), k);
      if (present) present[e * mask.width + column] = true;
    }
  });
}

void mask_arg(Schema& schema) {
  schema.optional_arg("mask", ArgType::Ints, "Each column's id.")
      .ignore_args({"return_presence_mask"});
}

OPREG_OPERATOR(SparseToDenseMask)
    .doc(
        "Puts each example's features in the columns that `mask` gives their ids. Other ids are "
        "dropped, and the last of a repeated id counts.")
    .input("indices", kIndices, "Each entry's feature id.")
    .input("values", kTensors, "A row for each entry.")
    .input("default_value", like("values"), "The row for a feature that an example lacks.")
    .optional_input("lengths", kIndices, kLengthsDoc)
    .output("dense", "[examples, columns, ...], or [columns, ...] without `lengths`.")
    .optional_output("presence_mask", "Whether each feature was there.")
    .with(mask_arg)
    .arg("max_skipped_indices", 50,
         "A negative id is an error once this many examples, over all runs, have had one.")
    .plan(plan_to_dense)
    .cpu(run_to_dense)
    .gradient("SparseToDenseMaskGradient", {"indices", "ddense", "lengths"}, {"dvalues"});

Mask plan_from_dense(PlanContext& c) {
  const Mask mask = plan_mask(c, 2);
  const Shape row = c.expect_min_rank(1, mask.dense.rank()).shape.from(mask.dense.rank());
  c.expect_shape(1, mask.dense + row);
  c.set_output(0, c.input(1).dtype, c.input(0).shape + row);
  return mask;
}

// Gives each entry its example's cell of `dense`, or zeros if `column(k)` is -1. With `last_only`,
// so does an entry that a later one of its example would overwrite.
template <class Column>
void read_cells(RunContext& c, int lengths, const Tensor& dense, int64_t width, bool last_only,
                const Column& column) {
  Tensor& out = c.output(0);
  RowWriter values(out, out.shape().product_from(1));
  Ints last_entry(last_only && out.size() > 0 ? width : 0);
  for_each_example(c, lengths, out.shape()[0], [&](int64_t e, int64_t first, int64_t last) {
    if (out.size() == 0) return;
    for (int64_t k = first; k < last && last_only; ++k) {
      if (const int64_t at = column(k); at >= 0) last_entry[at] = k;
    }
    for (int64_t k = first; k < last; ++k) {
      const int64_t at = column(k);
      const bool counts = at >= 0 && (!last_only || last_entry[at] == k);
      counts ? values.copy(dense, e * width + at) : values.clear(1);
    }
  });
}

void run_from_dense(RunContext& c, const Mask& mask) {
  const Indices ids = c.indices(0);
  read_cells(c, 2, c.input(1), mask.width, true, [&](int64_t k) { return mask.columns[ids[k]]; });
}

OPREG_OPERATOR(SparseToDenseMaskGradient)
    .doc("The gradient of SparseToDenseMask for its values.")
    .input("indices", kIndices, "Each entry's feature id.")
    .input("ddense", kFloats, "The gradient of the result.")
    .optional_input("lengths", kIndices, kLengthsDoc)
    .output("dvalues", "A row for each entry.")
    .with(mask_arg)
    .ignore_args({"max_skipped_indices"})
    .plan(plan_from_dense)
    .cpu(run_from_dense);

struct Spread {
  double fallback;
  bool adjoint;
};

Spread plan_batch_to_dense(PlanContext& c) {
  const int64_t examples = c.expect_rank(0, 1).size();
  c.expect_shape(2, c.expect_rank(1, 1).shape);
  OPREG_CHECK(c.has_input(3) || c.has_arg("dense_last_dim"),
              "the width must be given, by `dense_last_dim` or by a fourth input");
  const int64_t given = c.int_arg("dense_last_dim", c.has_input(3) ? -1 : 0);
  const int64_t width = given < 0 ? c.expect_rank(3, 2).shape[1] : given;
  if (c.has_input(3)) c.expect_shape(3, {c.expect_rank(3, 2).shape[0], width});
  c.set_output(0, c.input(2).dtype, {examples, width});
  return {c.float_arg("default_value"), c.bool_arg("adjoint")};
}

// Where each entry of inputs 0 and 1 is in a flattened matrix with a row for each example.
Indices find_cells(const RunContext& c, const Scratch<int64_t>& cells, int64_t width) {
  const Indices columns = c.checked_indices(1, width);
  for_each_example(c, 0, columns.size, [&](int64_t e, int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) cells[k] = e * width + columns[k];
  });
  return {cells.data(), columns.size};
}

void run_batch_to_dense(RunContext& c, const Spread& plan) {
  Tensor& dense = c.output(0);
  const Scratch<int64_t> room(c.input(1).size());
  const Indices cells = find_cells(c, room, dense.shape()[1]);
  fill_elements(dense.dtype(), dense.raw(), filled(dense.dtype(), {}, plan.fallback).raw(),
                dense.size());
  scatter_rows(dense.dtype(), plan.adjoint ? ScatterMode::Add : ScatterMode::Assign, dense.raw(),
               c.input(2).raw(), cells, {1, dense.size(), 1, cells.size});
}

void cell_inputs(Schema& schema) {
  schema.input("lengths", kIndices, kLengthsDoc).input("indices", kIndices, "Each entry's column.");
}

OPREG_OPERATOR(BatchSparseToDense)
    .doc("Writes each example's entries into its row of a matrix. The last of a repeat counts.")
    .with(cell_inputs)
    .input("values", kScatterArithmetic, "Each entry's value.")
    .optional_input("like", kTensors, "A matrix of the width that is wanted.")
    .output("dense", "[examples, width].")
    .arg("dense_last_dim", -1, "The width, unless `like` gives it.")
    .arg("default_value", 0.0, "What the other elements are.")
    .arg("adjoint", 0, "Whether repeats are added, as in the gradient of BatchDenseToSparse.")
    .plan(plan_batch_to_dense)
    .cpu(run_batch_to_dense);

bool plan_batch_to_sparse(PlanContext& c) {
  c.expect_shape(0, {c.expect_rank(2, 2).shape[0]});
  c.set_output(0, c.input(2).dtype, c.expect_rank(1, 1).shape);
  return c.bool_arg("adjoint");
}

void run_batch_to_sparse(RunContext& c, const bool& adjoint) {
  const int64_t width = c.input(2).shape()[1];
  const Indices columns = c.checked_indices(1, width);
  c.checked_lengths(0, columns.size);
  read_cells(c, 0, c.input(2), width, adjoint, [&](int64_t k) { return columns[k]; });
}

OPREG_OPERATOR(BatchDenseToSparse)
    .doc("Reads each example's entries from its row of a matrix.")
    .with(cell_inputs)
    .input("dense", kScatterArithmetic, "[examples, width].")
    .output("values", "Each entry's value.")
    .arg("adjoint", 0,
         "Whether all but the last of a repeat are 0, as in the gradient of BatchSparseToDense.")
    .ignore_args({"dense_last_dim", "default_value"})
    .plan(plan_batch_to_sparse)
    .cpu(run_batch_to_sparse);

void plan_segment_one_hot(PlanContext& c) {
  c.expect_rank(1, 1);
  c.expect_size(2, 1);
  c.defer_output(0, DType::Float32);
  c.set_output(0, DType::Float32, {c.expect_rank(0, 1).size(), c.input_ints(2)[0]});
}

void run_segment_one_hot(RunContext& c) {
  const Scratch<int64_t> room(c.input(1).size());
  const Indices cells = find_cells(c, room, c.output(0).shape()[1]);
  float* hot = c.output<float>(0);
  clear_elements(DType::Float32, hot, c.output(0).size());
  for (int64_t k = 0; k < cells.size; ++k) hot[cells[k]] = 1;
}

OPREG_OPERATOR(SegmentOneHot)
    .doc("A row for each example, with 1 at each of its indices and 0 elsewhere.")
    .with(cell_inputs)
    .input("width", kIndices, "One element: the number of columns.")
    .output("one_hots", "float32, [examples, width].")
    .plan(plan_segment_one_hot)
    .cpu(run_segment_one_hot)
    .zero_gradient();

}  // namespace
}  // namespace opreg
