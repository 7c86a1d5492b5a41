// Operators that change a shape and leave the elements in their order, or that report a shape.
#include "core/traits.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

Schema& declare_reshaping(const char* name, const char* doc, Planner plan) {
  return declare(name)
      .doc(doc)
      .input("X", kTensors, "Any tensor.")
      .output("Y", "The elements of X, in the same order.")
      .allow_in_place("X", "Y")
      .trait(traits::kKeepsValues)
      .plan(plan)
      .cpu(run_copy);
}

void set_shape(PlanContext& c, const Shape& shape) { c.set_output(0, c.input(0).dtype, shape); }

void write_ints(Tensor& to, const int64_t* values) {
  convert_elements(to.dtype(), to.raw(), DType::Int64, values, to.size());
}

Shape resolve_shape(const Shape& wanted, const Shape& old, bool zero_copies) {
  Shape shape = wanted;
  int unknown = -1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    OPREG_CHECK(shape[axis] >= 0 || (shape[axis] == -1 && unknown < 0), "shape ", wanted,
                " may have one -1, and no other negative size");
    if (shape[axis] == -1) {
      shape[unknown = axis] = 1;
    } else if (shape[axis] == 0 && zero_copies) {
      OPREG_CHECK(axis < old.rank(), "the 0 in shape ", wanted, " copies dimension ", axis,
                  ", but the input has shape ", old);
      shape[axis] = old[axis];
    }
  }
  const int64_t known = shape.checked_size();
  if (unknown >= 0) shape[unknown] = known ? old.size() / known : 0;
  OPREG_CHECK(shape.size() == old.size(), "cannot reshape ", old, ", of size ", old.size(),
              ", to shape ", wanted);
  return shape;
}

Shape plan_reshape(PlanContext& c) {
  const Shape& old = c.input(0).shape;
  OPREG_CHECK(c.has_input(1) || c.has_arg("shape"),
              "the new shape is missing: give argument 'shape' or a second input");
  c.set_output(1, c.has_input(1) ? c.input(1).dtype : DType::Int64, {old.rank()});
  const bool zero_copies = c.has_arg("allow_zero") ? !c.bool_arg("allow_zero") : old.size() > 0;
  set_shape(c, resolve_shape(input_or_arg(c, 1, "shape"), old, zero_copies));
  return old;
}

void run_reshape(RunContext& c, const Shape& old) {
  run_copy(c);
  if (c.has_output(1)) write_ints(c.output(1), old.begin());
}

OPREG_OPERATOR(Reshape)
    .doc("Gives X another shape of the same size.")
    .input("X", kTensors, "Any tensor.")
    .optional_input("new_shape", kIndices, "In place of the argument `shape`.")
    .output("Y", "The elements of X, in the same order.")
    .optional_output("old_shape", "The shape of X.")
    .optional_arg("shape", ArgType::Ints,
                  "One size may be -1, for whatever is left. A 0 keeps X's size on that axis.")
    .optional_arg("allow_zero", ArgType::Int,
                  "Whether a 0 means zero instead. By default it does only if X is empty.")
    .allow_in_place("X", "Y")
    .trait(traits::kMovesAxes, "reshape")
    .trait(traits::kKeepsValues)
    .plan(plan_reshape)
    .cpu(run_reshape);

void plan_resize_like(PlanContext& c) {
  c.expect_size(0, c.input(1).size());
  set_shape(c, c.input(1).shape);
}

void plan_flatten(PlanContext& c) {
  const Shape& x = c.input(0).shape;
  const auto given = static_cast<int>(c.int_arg("axis", -x.rank(), x.rank()));
  const int axis = given < 0 ? given + x.rank() : given;
  set_shape(c, {x.product(0, axis), x.product_from(axis)});
}

void plan_flatten_to_vec(PlanContext& c) { set_shape(c, {c.input(0).size()}); }

// Caffe2 counts an axis once, however often it is listed.
Ints listed_dims(PlanContext& c) {
  Ints dims = input_or_arg(c, 1, "dims");
  std::sort(dims.begin(), dims.end());
  dims.erase(std::unique(dims.begin(), dims.end()), dims.end());
  OPREG_CHECK(dims.size() <= kMaxRank, dims.size(), " axes are over the limit of ", kMaxRank);
  return dims;
}

void plan_squeeze(PlanContext& c) {
  const Shape& x = c.input(0).shape;
  const bool listed = c.has_input(1) || c.has_arg("dims");
  const Ints dims = distinct_axes(listed_dims(c), x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool removed = listed ? std::count(dims.begin(), dims.end(), axis) : x[axis] == 1;
    OPREG_CHECK(!removed || x[axis] == 1, "cannot squeeze axis ", axis, " of shape ", x,
                ": its size is not 1");
    if (!removed) shape.push_back(x[axis]);
  }
  set_shape(c, shape);
}

void plan_expand_dims(PlanContext& c) {
  OPREG_CHECK(c.has_input(1) || c.has_arg("dims"), "argument 'dims' is required");
  Shape shape = c.input(0).shape;
  Ints dims = listed_dims(c);
  dims = distinct_axes(dims, shape.rank() + static_cast<int>(dims.size()));
  std::sort(dims.begin(), dims.end());
  for (const int64_t axis : dims) shape = shape.inserted(static_cast<int>(axis), 1);
  set_shape(c, shape);
}

void plan_prepend_dim(PlanContext& c) {
  const Shape& x = c.expect_min_rank(0, 1).shape;
  const int64_t size = c.int_arg("dim_size", 1);
  OPREG_CHECK(x[0] % size == 0, "dim_size ", size, " does not divide the first dimension of ", x);
  set_shape(c, Shape{size, x[0] / size} + x.from(1));
}

void plan_merge_dim(PlanContext& c) {
  const Shape& x = c.expect_min_rank(0, 2).shape;
  set_shape(c, Shape{x[0] * x[1]} + x.from(2));
}

OPREG_DECLARATIONS {
  declare_reshaping("ResizeLike", "Gives X the shape of another tensor of its size.",
                    plan_resize_like)
      .input("like", kTensors, "Only its shape is read.")
      .gradient("ResizeLike", {"dY", "X"}, {"dX"});
  declare_reshaping("Flatten", "Makes a matrix of X.", plan_flatten)
      .trait(traits::kMovesAxes, "reshape")
      .arg("axis", 1, "The first dimension that goes to the columns. It may equal the rank.")
      .gradient("ResizeLike", {"dY", "X"}, {"dX"});
  declare_reshaping("FlattenToVec", "Makes a vector of X.", plan_flatten_to_vec)
      .trait(traits::kMovesAxes, "reshape")
      .gradient("ResizeLike", {"dY", "X"}, {"dX"});
  declare_reshaping("Squeeze", "Removes dimensions of size 1.", plan_squeeze)
      .trait(traits::kMovesAxes, "remove")
      .optional_input("axes", kIndices, "In place of the argument `dims`.")
      .optional_arg("dims", ArgType::Ints, "The axes to remove. By default, all of size 1.");
  declare_reshaping("ExpandDims", "Inserts dimensions of size 1.", plan_expand_dims)
      .trait(traits::kMovesAxes, "insert")
      .optional_input("axes", kIndices, "In place of the argument `dims`.")
      .optional_arg("dims", ArgType::Ints, "Where the new axes are in Y.");
  declare_reshaping("PrependDim", "Splits the first dimension in two.", plan_prepend_dim)
      .trait(traits::kMovesAxes, "reshape")
      .required_arg("dim_size", ArgType::Int, "The first dimension of Y.")
      .gradient("MergeDim", {"dY"}, {"dX"});
  declare_reshaping("MergeDim", "Joins the first two dimensions.", plan_merge_dim)
      .trait(traits::kMovesAxes, "reshape")
      .gradient("ResizeLike", {"dY", "X"}, {"dX"});
}

void run_report(RunContext& c, const Ints& values) { write_ints(c.output(0), values.data()); }

Ints plan_shape(PlanContext& c) {
  const Shape& x = c.input(0).shape;
  Ints sizes;
  for (const int64_t axis : c.ints_arg("axes")) sizes.push_back(x[normalize_axis(axis, x.rank())]);
  if (sizes.empty()) sizes = x.to_vector();
  c.set_output(0, DType::Int64, {static_cast<int64_t>(sizes.size())});
  return sizes;
}

OPREG_OPERATOR(Shape)
    .doc("The dimensions of X.")
    .input("X", kTensors, "Any tensor.")
    .output("shape", "An int64 vector.")
    .optional_arg("axes", ArgType::Ints, "The axes to report. By default, all.")
    .plan(plan_shape)
    .cpu(run_report)
    .zero_gradient();

Ints plan_size(PlanContext& c) {
  c.set_output(0, DType::Int64, {});
  return {c.input(0).size()};
}

OPREG_OPERATOR(Size)
    .doc("The number of elements in X.")
    .input("X", kTensors, "Any tensor.")
    .output("size", "An int64 scalar.")
    .trait(traits::kAlong, "all")
    .trait(traits::kStatistic, "sum")
    .plan(plan_size)
    .cpu(run_report)
    .zero_gradient();

}  // namespace
}  // namespace opreg
