// Reading and writing slices or single elements by index.
#include "kernels/movement/gather_scatter.h"

#include "core/traits.h"
#include "ops/embeddings/segments.h"
#include "ops/embeddings/slices.h"

namespace opreg {

Tensor resolved_indices(const RunContext& c, int i, int64_t limit, bool wrap) {
  const Indices given = wrap ? c.indices(i) : c.checked_indices(i, limit);
  if (!wrap || find_out_of_range(given, limit) == given.size) return c.input(i);
  Tensor resolved(DType::Int64, c.input(i).shape());
  int64_t* index = resolved.data<int64_t>();
  for (int64_t k = 0; k < given.size; ++k) {
    OPREG_CHECK(given[k] >= -limit && given[k] < limit, c.input_name(i), " has ", given[k],
                " at position ", k, ", which is out of the range [", -limit, ", ", limit, ")");
    index[k] = given[k] < 0 ? given[k] + limit : given[k];
  }
  return resolved;
}

namespace {

Indices view(const Tensor& indices) {
  return {indices.raw(), indices.size(), indices.dtype() == DType::Int64};
}

// Slices along an axis.

Slices select_slices(PlanContext& c) {
  const Shape &data = c.expect_min_rank(0, 1).shape, &indices = c.input(1).shape;
  const int axis = c.axis_arg("axis", data.rank());
  Slices s;
  s.separate = c.bool_arg("match_outer");
  OPREG_CHECK(
      !s.separate || (indices.rank() >= axis && indices.slice(0, axis) == data.slice(0, axis)),
      "with match_outer, the shape of ", c.input_name(1), " must begin with ", data.slice(0, axis),
      ", got ", indices);
  const Shape picks = indices.from(s.separate ? axis : 0);
  s.blocks = data.product(0, axis);
  s.rows = data[axis];
  s.width = data.product_from(axis + 1);
  s.picks = picks.size();
  s.shape = data.slice(0, axis) + picks + data.from(axis + 1);
  s.wrap = c.has_arg("wrap_indices") ? c.bool_arg("wrap_indices") : axis == 0;
  return s;
}

Slices plan_gather(PlanContext& c) {
  Slices s = select_slices(c);
  const TensorInfo& data = c.input(0);
  // Inherited: any lookup along the first axis of a table without rows is empty, not an error.
  if (s.rows == 0 && s.picks > 0 && s.wrap && !c.has_arg("wrap_indices")) {
    s.shape = data.shape;
    s.picks = 0;
  }
  c.set_output(0, data.dtype, s.shape);
  return s;
}

void run_gather(RunContext& c, const Slices& s) {
  if (s.picks == 0) return;
  const Tensor indices = resolved_indices(c, 1, s.rows, s.wrap);
  gather_rows(c.input(0).dtype(), c.output(0).raw(), c.input(0).raw(), view(indices), s);
}

template <int Axis>
void slice_arguments(Schema& schema) {
  schema.arg("axis", Axis, "The dimension that is indexed.")
      .arg("match_outer", 0,
           "Whether INDICES begins with the dimensions before `axis`, and so differs among them.")
      .optional_arg("wrap_indices", ArgType::Int,
                    "Whether negative indices count from the end. By default they do on axis 0.");
}

void gather_ports(Schema& schema) {
  schema.input("DATA", kTensors, "What to pick from.")
      .input("INDICES", kIndices, "Positions along `axis`, in any shape.")
      .output("Y", "Shaped like DATA, with the dimensions of INDICES in place of `axis`.")
      .plan(plan_gather)
      .cpu(run_gather);
}

OPREG_OPERATOR(Gather)
    .doc("Picks slices of DATA along an axis. On axis 0 the gradient is sparse.")
    .with(gather_ports)
    .with(slice_arguments<0>)
    .trait(traits::kPooling, "none")
    .arg("dense_gradient", 0, "Whether the gradient is dense on axis 0 too.");

OPREG_OPERATOR(BatchGather)
    .doc("Gather along axis 1.")
    .with(gather_ports)
    .with(slice_arguments<1>)
    .gradient("BatchGatherGradient", {"DATA", "INDICES", "dY"}, {"dDATA"});

Slices plan_gather_gradient(PlanContext& c) {
  const Slices s = select_slices(c);
  c.expect_shape(2, s.shape);
  c.set_output(0, c.input(2).dtype, c.input(0).shape);
  return s;
}

// Halves are summed in float32 and rounded once.
void sum_into_zeros(Tensor& out, const Tensor& slices, Indices indices, const RowSelection& s) {
  const DType dtype = kIndices.contains(out.dtype()) ? out.dtype() : widened(out.dtype());
  const Tensor terms = segments::as_type(slices, dtype);
  segments::compute_as(dtype, out, [&](void* sums) {
    clear_elements(dtype, sums, out.size());
    scatter_rows(dtype, ScatterMode::Add, sums, terms.raw(), indices, s);
  });
}

void run_gather_gradient(RunContext& c, const Slices& s) {
  const Tensor indices = resolved_indices(c, 1, s.rows, s.wrap);
  sum_into_zeros(c.output(0), c.input(2), view(indices), s);
}

OPREG_OPERATOR(BatchGatherGradient)
    .doc("The dense gradient of Gather and BatchGather.")
    .input("DATA", kNumbers, "Gives the shape.")
    .input("INDICES", kIndices, "As in Gather.")
    .input("dY", kFloats, "The gradient of the slices.")
    .output("dDATA", "The gradient of DATA.")
    .with(slice_arguments<1>)
    .ignore_args({"dense_gradient"})
    .trait(traits::kAddedBy, "BatchGatherAdd")
    .plan(plan_gather_gradient)
    .cpu(run_gather_gradient);

void scatter_into_copy(RunContext& c, ScatterMode mode, Indices indices, const RowSelection& s) {
  const Tensor& data = c.input(0);
  copy_elements(data.dtype(), c.output(0).raw(), data.raw(), data.size());
  scatter_rows(data.dtype(), mode, c.output(0).raw(), c.input(2).raw(), indices, s);
}

void run_gather_add(RunContext& c, const Slices& s) {
  const Tensor indices = resolved_indices(c, 1, s.rows, s.wrap);
  scatter_into_copy(c, ScatterMode::Add, view(indices), s);
}

OPREG_OPERATOR(BatchGatherAdd)
    .doc("Adds to the slices of DATA that BatchGather would pick. In place, it touches no others.")
    .input("DATA", kScatterArithmetic, "Any tensor.")
    .input("INDICES", kIndices, "As in Gather. They may repeat.")
    .input("dY", like("DATA"), "Shaped like the slices.")
    .output("sum", "Shaped like DATA.")
    .with(slice_arguments<1>)
    .allow_in_place("DATA", "sum")
    .plan(plan_gather_gradient)
    .cpu(run_gather_add);

// Rows.

// The number of rows is -1 if the largest index decides.
Slices plan_sparse_to_dense(PlanContext& c) {
  const Shape &indices = c.input(0).shape, &values = c.input(1).shape;
  OPREG_CHECK(values.rank() >= indices.rank() && values.slice(0, indices.rank()) == indices,
              "the shape of ", c.input_name(1), " must begin with that of ", c.input_name(0), ", ",
              indices, ", got ", values);
  Slices s;
  s.shape = values.from(indices.rank());
  s.width = s.shape.size();
  s.picks = indices.size();
  const int64_t asked = c.int_arg("output_first_dim", 0);
  s.rows = c.has_input(2) ? c.expect_min_rank(2, 1).shape[0] : asked > 0 ? asked : -1;
  OPREG_CHECK(asked == 0 || asked == s.rows, "output_first_dim is ", asked, ", but ",
              c.input_name(2), " has ", s.rows, " rows");
  DType dtype = c.input(1).dtype;
  // A pooled lookup gives a half table float32 rows of gradient, which must not spread further.
  if (c.has_input(2) && dtype == DType::Float32 && widened(c.input(2).dtype) == dtype) {
    dtype = c.input(2).dtype;
  }
  if (c.bool_arg("widen") && kHalves.contains(dtype)) dtype = DType::Float32;
  if (s.rows < 0) {
    c.defer_output(0, dtype);
  } else {
    c.set_output(0, dtype, s.shape.inserted(0, s.rows));
  }
  return s;
}

void run_sparse_to_dense(RunContext& c, const Slices& planned) {
  RowSelection s = planned;
  if (planned.rows < 0) {
    s.rows = segments::id_limit(c, 0);
    c.allocate_output(0, planned.shape.inserted(0, s.rows));
  }
  sum_into_zeros(c.output(0), c.input(1), c.checked_indices(0, s.rows), s);
}

OPREG_OPERATOR(SparseToDense)
    .doc("Adds each row of `values` to the row of a zero tensor that its index names.")
    .input("indices", kIndices, "Row numbers, in any shape.")
    .input("values", kScatterArithmetic, "A row for each index.")
    .optional_input("data_to_infer_dim", kTensors,
                    "Has as many rows as the output should. If it is of half precision and "
                    "`values` float32, the output takes its type too.")
    .output("output", "By default, it ends with the largest index.")
    .arg("output_first_dim", 0, "The number of rows, if not 0.")
    .arg("widen", 0, "Whether sums of half precision stay in float32, where they are made.")
    .ignore_args({"dense_gradient", "axis"})
    .plan(plan_sparse_to_dense)
    .cpu(run_sparse_to_dense);

RowSelection plan_scatter_rows(PlanContext& c) {
  const TensorInfo& data = c.expect_min_rank(0, 1);
  const RowSelection s{1, data.shape[0], data.shape.product_from(1), c.input(1).size()};
  c.expect_size(2, checked_mul(s.picks, s.width));
  c.set_output(0, data);
  return s;
}

template <ScatterMode Mode>
void run_scatter_rows(RunContext& c, const RowSelection& s) {
  scatter_into_copy(c, Mode, c.checked_indices(1, s.rows), s);
}

OPREG_OPERATOR(ScatterAssign)
    .doc("Overwrites rows of DATA in place. Of repeated indices, the last wins.")
    .input("DATA", kTensors, "The table.")
    .input("INDICES", kIndices, "Row numbers.")
    .input("SLICES", like("DATA"), "A row for each index.")
    .output("Y", "DATA itself.")
    .require_in_place("DATA", "Y")
    .plan(plan_scatter_rows)
    .cpu(run_scatter_rows<ScatterMode::Assign>)
    .gradient("ScatterAssignGradient", {"dY", "INDICES", "SLICES"}, {"dDATA", "dSLICES"});

RowSelection plan_assign_gradient(PlanContext& c) {
  c.set_output(1, c.input(0).dtype, c.input(2).shape);
  return plan_scatter_rows(c);
}

// From the last index to the first, so that a row which was overwritten again finds zeros.
void run_assign_gradient(RunContext& c, const RowSelection& s) {
  const Indices indices = c.checked_indices(1, s.rows);
  const Tensor& dy = c.input(0);
  copy_elements(dy.dtype(), c.output(0).raw(), dy.raw(), dy.size());
  const int64_t bytes = s.width * element_size(dy.dtype());
  for (int64_t k = s.picks - 1; k >= 0; --k) {
    char* row = static_cast<char*>(c.output(0).raw()) + indices[k] * bytes;
    std::memcpy(static_cast<char*>(c.output(1).raw()) + k * bytes, row, bytes);
    std::memset(row, 0, bytes);
  }
}

OPREG_OPERATOR(ScatterAssignGradient)
    .doc(
        "The gradient of ScatterAssign. In place, it takes time only for the rows that it touches.")
    .input("dY", kNumbers, "The gradient of Y.")
    .input("INDICES", kIndices, "As in ScatterAssign.")
    .input("SLICES", kNumbers, "Only its shape is read.")
    .output("dDATA", "dY, with zeros in the rows that were overwritten.")
    .output("dSLICES", "Those rows of dY.")
    .allow_in_place("dY", "dDATA")
    .plan(plan_assign_gradient)
    .cpu(run_assign_gradient);

OPREG_OPERATOR(ScatterAdd)
    .doc("Adds to rows of DATA. In place, it takes time only for the rows that it touches.")
    .input("DATA", kScatterArithmetic, "The table.")
    .input("INDICES", kIndices, "Row numbers, which may repeat.")
    .input("SLICES", like("DATA"), "A row for each index.")
    .output("Y", "Shaped like DATA.")
    .allow_in_place("DATA", "Y")
    .plan(plan_scatter_rows)
    .cpu(run_scatter_rows<ScatterMode::Add>);

// Single elements. The indices become positions in the flattened tensor: rows of width one.

struct Elements {
  int axis;
  ScatterMode mode = ScatterMode::Assign;
};

Elements select_elements(PlanContext& c) {
  const Shape& data = c.expect_min_rank(0, 1).shape;
  const Shape& indices = c.expect_rank(1, data.rank()).shape;
  const int axis = c.axis_arg("axis", data.rank());
  for (int d = 0; d < data.rank(); ++d) {
    OPREG_CHECK(d == axis || indices[d] <= data[d], c.input_name(1), " of shape ", indices,
                " is larger than ", c.input_name(0), " of shape ", data, " in dimension ", d);
  }
  return {axis};
}

Tensor flat_positions(const RunContext& c, int axis) {
  const Shape &shape = c.input(1).shape(), strides = c.input(0).shape().strides();
  const Tensor resolved = resolved_indices(c, 1, c.input(0).shape()[axis], true);
  const Indices indices = view(resolved);
  Tensor positions(DType::Int64, shape);
  if (indices.size == 0) return positions;
  int64_t* position = positions.data<int64_t>();
  const int last = shape.rank() - 1;
  const int64_t run = shape[last], step = axis == last ? 0 : 1, jump = strides[axis];
  parallel_for(indices.size / run, grain_for(2 * run), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      int64_t base = 0, rest = line;
      for (int d = last - 1; d >= 0; rest /= shape[d--]) {
        if (d != axis) base += rest % shape[d] * strides[d];
      }
      for (int64_t k = line * run; k < (line + 1) * run; ++k, base += step) {
        position[k] = base + indices[k] * jump;
      }
    }
  });
  return positions;
}

Elements plan_gather_elements(PlanContext& c) {
  c.set_output(0, c.input(0).dtype, c.input(1).shape);
  return select_elements(c);
}

void run_gather_elements(RunContext& c, const Elements& e) {
  const Tensor &data = c.input(0), positions = flat_positions(c, e.axis);
  gather_rows(data.dtype(), c.output(0).raw(), data.raw(), view(positions),
              {1, data.size(), 1, positions.size()});
}

OPREG_OPERATOR(GatherElements)
    .doc("Picks one element for each index: on axis 0, Y[i, j] = DATA[INDICES[i, j], j].")
    .input("DATA", kTensors, "What to pick from.")
    .input("INDICES", kIndices, "Of the same rank. Negative values count from the end.")
    .output("Y", "Shaped like INDICES.")
    .arg("axis", 0, "The dimension that is indexed.")
    .plan(plan_gather_elements)
    .cpu(run_gather_elements);

Elements plan_scatter(PlanContext& c) {
  c.expect_same_shape(2, 1);
  c.set_output(0, c.input(0));
  return select_elements(c);
}

Elements plan_scatter_elements(PlanContext& c) {
  Elements e = plan_scatter(c);
  e.mode = ScatterMode(c.choice_arg("reduction", {"none", "add", "mul", "max", "min"}));
  OPREG_CHECK(e.mode == ScatterMode::Assign || kScatterArithmetic.contains(c.input(0).dtype),
              "with a reduction, ", c.input_name(0), " must be ", kScatterArithmetic, ", got ",
              c.input(0).dtype);
  return e;
}

void run_scatter_elements(RunContext& c, const Elements& e) {
  const Tensor positions = flat_positions(c, e.axis);
  scatter_into_copy(c, e.mode, view(positions), {1, c.input(0).size(), 1, positions.size()});
}

void scatter_ports(Schema& schema) {
  schema.input("DATA", kTensors, "What to write to.")
      .input("INDICES", kIndices, "Of the same rank. Negative values count from the end.")
      .input("UPDATES", like("DATA"), "Shaped like INDICES.")
      .output("Y", "Shaped like DATA.")
      .allow_in_place("DATA", "Y")
      .cpu(run_scatter_elements);
}

OPREG_OPERATOR(Scatter)
    .doc("Writes one element for each index: on axis 1, Y[i, INDICES[i, j]] = UPDATES[i, j].")
    .with(scatter_ports)
    .arg("axis", 1, "The dimension that is indexed.")
    .plan(plan_scatter);

OPREG_OPERATOR(ScatterElements)
    .doc("Scatter as ONNX has it, which can also combine the updates with what is there.")
    .with(scatter_ports)
    .arg("axis", 0, "The dimension that is indexed.")
    .arg("reduction", "none", "One of none, add, mul, max and min. The first two have gradients.")
    .plan(plan_scatter_elements);

}  // namespace
}  // namespace opreg
