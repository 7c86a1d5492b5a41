// Taking part of a tensor, by ranges or by a mask. Each gradient puts dY back among zeros.
#include "core/traits.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

Shape shape_of(const View& view) {
  Shape shape;
  for (const View::Axis& axis : view.axes) shape.push_back(axis.size);
  return shape;
}

StridedCopy plan_take(PlanContext& c, const View& part) {
  c.set_output(0, c.input(0).dtype, shape_of(part));
  return {c.input(0).dtype, part};
}

struct PutBack {
  StridedCopy copy;
  int dy;
};

PutBack plan_put_back(PlanContext& c, const View& part, int dy) {
  c.expect_shape(dy, shape_of(part));
  c.set_output(0, c.input(dy).dtype, c.input(0).shape);
  return {{c.input(dy).dtype, part, part.dense()}, dy};
}

void run_put_back(RunContext& c, const PutBack& plan) {
  Tensor& dx = c.output(0);
  fill_elements(dx.dtype(), dx.raw(), nullptr, dx.size());
  plan.copy(dx.raw(), c.input(plan.dy).raw());
}

struct AddBack {
  StridedCopy take, put;
  int dy;
};

AddBack plan_add_back(PlanContext& c, const View& part, int dy) {
  c.expect_shape(dy, shape_of(part));
  c.set_output(0, c.input(0));
  const DType dtype = widened(c.input(0).dtype);  // What the kernel sees.
  return {{dtype, part}, {dtype, part, part.dense()}, dy};
}

template <class T>
T wrapping_sum(T a, T b) {
  return std::is_integral_v<T> ? static_cast<T>(static_cast<uint64_t>(a) + b) : a + b;
}

template <class T>
void run_add_back(RunContext& c, const AddBack& plan) {
  const int64_t size = c.input(plan.dy).size();
  const T* terms = c.input<T>(plan.dy);
  const Scratch<T> sums(size);
  plan.take(sums.data(), c.input(0).raw());
  for (int64_t i = 0; i < size; ++i) sums[i] = wrapping_sum(sums[i], terms[i]);
  run_copy(c);
  plan.put(c.output(0).raw(), sums.data());
}

void declare_add_back(Schema& schema) {
  schema.output("sum", "Shaped like X.")
      .allow_in_place("X", "sum")
      .cpu(OPREG_EACH(run_add_back, float, double, int64_t));
}

// `bounds` is how many inputs follow X to give the starts and the ends.
View slice_view(PlanContext& c, int bounds) {
  OPREG_CHECK(bounds == 0 || bounds == 2, "starts and ends must both be inputs, or neither");
  const Shape& x = c.input(0).shape;
  const Ints starts = bounds ? input_or_arg(c, 1, "starts") : c.ints_arg("starts");
  const Ints ends = bounds ? input_or_arg(c, 2, "ends") : c.ints_arg("ends");
  OPREG_CHECK(starts.size() == ends.size() && starts.size() <= static_cast<size_t>(x.rank()),
              "starts ", starts, " and ends ", ends,
              " must have one length, at most the rank of shape ", x);
  View view(x);
  for (int axis = 0; axis < static_cast<int>(starts.size()); ++axis) {
    const auto place = [&](int64_t at) {
      return at < 0 ? x[axis] + 1 + at : std::min(at, x[axis]);
    };
    const int64_t start = place(starts[axis]), end = place(ends[axis]);
    OPREG_CHECK(0 <= start && start <= end, "start ", starts[axis], " and end ", ends[axis],
                " are not a range on axis ", axis, " of shape ", x);
    view.narrow(axis, start, end - start);
  }
  return view;
}

void declare_bounds(Schema& schema) {
  schema.optional_arg("starts", ArgType::Ints, "The first position on each leading axis.")
      .optional_arg("ends", ArgType::Ints, "One past the last position on each leading axis.");
}

StridedCopy plan_slice(PlanContext& c) {
  return plan_take(c, slice_view(c, c.has_input(1) + c.has_input(2)));
}

OPREG_OPERATOR(Slice)
    .doc("Takes a range on each axis. Unlike in NumPy, -1 is the end itself, -2 one before it.")
    .input("X", kTensors, "Any tensor.")
    .optional_input("starts", kIndices, "In place of the argument.")
    .optional_input("ends", kIndices, "In place of the argument.")
    .output("Y", "The part of X.")
    .with(declare_bounds)
    .trait(traits::kAlong, "slice")
    .plan(plan_slice)
    .cpu(run_strided_copy);

PutBack plan_slice_gradient(PlanContext& c) {
  return plan_put_back(c, slice_view(c, c.num_inputs() - 2), c.num_inputs() - 1);
}

OPREG_OPERATOR(SliceGradient)
    .doc("The gradient of Slice.")
    .input("X", kNumbers, "Only its shape is read.")
    .variadic_input("bounds", kIndices, "The starts and the ends, if Slice had them as inputs.", 0)
    .input("dY", kNumbers, "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(declare_bounds)
    .trait(traits::kGradientOf, "Slice")
    .trait(traits::kAddedBy, "SliceAdd")
    .plan(plan_slice_gradient)
    .cpu(run_put_back);

AddBack plan_slice_add(PlanContext& c) {
  return plan_add_back(c, slice_view(c, c.num_inputs() - 2), c.num_inputs() - 1);
}

OPREG_OPERATOR(SliceAdd)
    .doc("Adds to the part of X that Slice would take. In place, it touches no other.")
    .input("X", kFloats | kIndices, "Any tensor.")
    .variadic_input("bounds", kIndices, "The starts and the ends, in place of the arguments.", 0)
    .input("dY", like("X"), "Shaped like the part.")
    .with(declare_bounds)
    .with(declare_add_back)
    .plan(plan_slice_add);

// The four lists are the inputs from `first` on, or arguments.
View strided_view(PlanContext& c, int first) {
  const Shape& x = c.input(0).shape;
  const Ints starts = input_or_arg(c, first, "starts"), ends = input_or_arg(c, first + 1, "ends");
  Ints axes = input_or_arg(c, first + 2, "axes"), steps = input_or_arg(c, first + 3, "steps");
  const size_t count = starts.size();
  if (steps.empty()) steps.assign(count, 1);
  if (axes.empty()) {
    for (size_t k = 0; k < count; ++k) axes.push_back(k);
  }
  OPREG_CHECK(ends.size() == count && axes.size() == count && steps.size() == count, "starts ",
              starts, ", ends ", ends, ", axes ", axes, " and steps ", steps,
              " must have one length");
  axes = distinct_axes(axes, x.rank());
  View view(x);
  for (size_t k = 0; k < count; ++k) {
    const auto axis = static_cast<int>(axes[k]);
    const int64_t size = x[axis], step = std::max(steps[k], -INT64_MAX);
    OPREG_CHECK(step != 0, "steps ", steps, " must not have a 0");
    const int64_t back = step < 0;
    const auto place = [&](int64_t at) {
      return std::clamp(at < 0 ? at + size : at, -back, size - back);
    };
    const int64_t start = place(starts[k]), end = place(ends[k]);
    const int64_t span = std::max<int64_t>(back ? start - end : end - start, 0);
    view.narrow(axis, start, ceil_div(span, std::abs(step)), step);
  }
  return view;
}

void declare_ranges(Schema& schema) {
  for (const char* name : {"starts", "ends", "axes", "steps"}) {
    schema.optional_input(name, kIndices, "In place of the argument.");
  }
  schema.optional_arg("starts", ArgType::Ints, "The first position on each sliced axis.")
      .optional_arg("ends", ArgType::Ints, "The position to stop before on each sliced axis.")
      .optional_arg("axes", ArgType::Ints, "The sliced axes. By default, the leading ones.")
      .optional_arg("steps", ArgType::Ints, "By default 1. A negative step goes backward.");
}

StridedCopy plan_strided_slice(PlanContext& c) { return plan_take(c, strided_view(c, 1)); }

OPREG_OPERATOR(StridedSlice)
    .doc("Takes `start:end:step` on some axes, as NumPy does.")
    .input("X", kTensors, "Any tensor.")
    .with(declare_ranges)
    .output("Y", "The part of X.")
    .plan(plan_strided_slice)
    .cpu(run_strided_copy)
    .gradient("StridedSliceGradient", {"X", "dY", "starts", "ends", "axes", "steps"}, {"dX"});

PutBack plan_strided_gradient(PlanContext& c) { return plan_put_back(c, strided_view(c, 2), 1); }

OPREG_OPERATOR(StridedSliceGradient)
    .doc("The gradient of StridedSlice.")
    .input("X", kNumbers, "Only its shape is read.")
    .input("dY", kNumbers, "The gradient of Y.")
    .with(declare_ranges)
    .output("dX", "The gradient of X.")
    .trait(traits::kAddedBy, "StridedSliceAdd")
    .plan(plan_strided_gradient)
    .cpu(run_put_back)
    .gradient("StridedSlice", {"ddX", "starts", "ends", "axes", "steps"}, {"ddY"});

AddBack plan_strided_add(PlanContext& c) { return plan_add_back(c, strided_view(c, 2), 1); }

OPREG_OPERATOR(StridedSliceAdd)
    .doc("Adds to the part of X that StridedSlice would take. In place, it touches no other.")
    .input("X", kFloats | kIndices, "Any tensor.")
    .input("dY", like("X"), "Shaped like the part.")
    .with(declare_ranges)
    .with(declare_add_back)
    .plan(plan_strided_add);

// The positions at which a mask is set.
struct Chosen {
  Scratch<int64_t> rows;
  int64_t count = 0;

  explicit Chosen(const Tensor& mask) : rows(mask.size()) {
    const auto* flags = static_cast<const uint8_t*>(mask.raw());
    int64_t found = 0;
    for (int64_t i = 0, size = mask.size(); i < size; ++i) {
      rows[found] = i;
      found += flags[i] != 0;
    }
    count = found;
  }
};

// From the chosen rows to consecutive ones, or with `spreads` the other way.
void move_rows(Tensor& to, const Tensor& from, const Chosen& chosen, bool spreads) {
  const DType dtype = to.dtype();
  const int64_t width = to.shape().product_from(1), bytes = width * element_size(dtype);
  parallel_for(chosen.count, grain_for(width + 4), [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      char* out = static_cast<char*>(to.raw()) + (spreads ? chosen.rows[k] : k) * bytes;
      const char* in =
          static_cast<const char*>(from.raw()) + (spreads ? k : chosen.rows[k]) * bytes;
      if (bytes == 4) {
        std::memcpy(out, in, 4);
      } else {
        copy_elements(dtype, out, in, width);
      }
    }
  });
}

void plan_boolean_mask(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 1);
  c.expect_shape(1, {x.shape[0]});
  c.defer_output(0, x.dtype);
  c.defer_output(1, DType::Int64);
}

void run_boolean_mask(RunContext& c) {
  const Chosen chosen(c.input(1));
  const Tensor& x = c.input(0);
  move_rows(c.allocate_output(0, x.shape().with(0, chosen.count)), x, chosen, false);
  if (!c.has_output(1)) return;
  copy_elements(DType::Int64, c.allocate_output(1, {chosen.count}).raw(), chosen.rows.data(),
                chosen.count);
}

OPREG_OPERATOR(BooleanMask)
    .doc("Keeps the rows of X at which `mask` is true.")
    .input("X", kTensors, "Rows along the first axis.")
    .input("mask", DType::Bool, "One flag for each row.")
    .output("Y", "The rows kept.")
    .optional_output("indices", "Their positions in X, as int64.")
    .plan(plan_boolean_mask)
    .cpu(run_boolean_mask)
    .gradient("BooleanMaskGradient", {"mask", "dY"}, {"dX"});

void plan_boolean_mask_gradient(PlanContext& c) {
  const TensorInfo& dy = c.expect_min_rank(1, 1);
  c.set_output(0, dy.dtype, dy.shape.with(0, c.expect_rank(0, 1).size()));
}

void run_boolean_mask_gradient(RunContext& c) {
  const Chosen chosen(c.input(0));
  const Tensor& dy = c.input(1);
  OPREG_CHECK(dy.shape()[0] == chosen.count, c.input_name(1), " must have the ", chosen.count,
              " rows that the mask keeps, got shape ", dy.shape());
  Tensor& dx = c.output(0);
  fill_elements(dx.dtype(), dx.raw(), nullptr, dx.size());
  move_rows(dx, dy, chosen, true);
}

OPREG_OPERATOR(BooleanMaskGradient)
    .doc("The gradient of BooleanMask.")
    .input("mask", DType::Bool, "As in BooleanMask.")
    .input("dY", kNumbers, "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .plan(plan_boolean_mask_gradient)
    .cpu(run_boolean_mask_gradient)
    .gradient("BooleanMask", {"ddX", "mask"}, {"ddY"});

}  // namespace
}  // namespace opreg
