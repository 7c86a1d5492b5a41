// Fills whose values are given or counted.
#include "kernels/movement/strided_copy.h"
#include "ops/fill/filled_shape.h"

namespace opreg {
namespace {

// Elements that stay where they are, in an argument or an input.
struct Elements {
  DType dtype;
  const void* data;
  size_t count;

  void check_convertible(DType wanted) const {
    OPREG_CHECK(count == 0 || (dtype == DType::String) == (wanted == DType::String),
                "cannot fill a tensor of ", wanted, " with values of ", dtype);
  }
  void write(Tensor& to) const {
    if (to.size() > 0) convert_elements(to.dtype(), to.raw(), dtype, data, to.size());
  }
};

Elements elements_of(const Argument& arg) {
  switch (arg.type) {
    case ArgType::Int: return {DType::Int64, &arg.i, 1};
    case ArgType::Float: return {DType::Float64, &arg.f, 1};
    case ArgType::String: return {DType::String, &arg.s, 1};
    case ArgType::Ints: return {DType::Int64, arg.ints.data(), arg.ints.size()};
    case ArgType::Floats: return {DType::Float32, arg.floats.data(), arg.floats.size()};
    case ArgType::Strings: return {DType::String, arg.strings.data(), arg.strings.size()};
    case ArgType::Tensor:
      return {arg.tensor.dtype(), arg.tensor.raw(), static_cast<size_t>(arg.tensor.size())};
    default: OPREG_FAIL("argument '", arg.name, "' must hold numbers or strings");
  }
}

DType value_dtype(const PlanContext& c) {
  if (!c.has_arg("value") || c.arg("value").type == ArgType::Float) return DType::Float32;
  return elements_of(c.arg("value")).dtype;
}

// Sets output 0, and returns `value` as one of its elements: undefined if that is zero by default.
Tensor plan_value(PlanContext& c, DType dtype) {
  c.defer_output(0, dtype);  // The type is known even if the shape is not.
  c.set_output(0, dtype, filled_shape(c));
  if (!c.has_arg("value")) return {};
  const Elements given = elements_of(c.arg("value"));
  OPREG_CHECK(given.count == 1, "argument 'value' must be one element, got ", given.count);
  given.check_convertible(dtype);
  Tensor value(dtype, {});
  given.write(value);
  return value;
}

Tensor plan_constant_fill(PlanContext& c) {
  const bool like_input = c.bool_arg("like_input");
  OPREG_CHECK(!like_input || (c.has_input(0) && !c.has_arg("dtype")),
              "like_input takes the type from an input, so it needs one, and no 'dtype'");
  const DType implied = like_input       ? c.input(0).dtype
                        : c.has_input(1) ? c.input(1).dtype
                                         : value_dtype(c);
  const DType dtype = filled_dtype(c, implied, kTensors);
  if (c.has_input(1)) {
    c.expect_size(1, 1);
    Elements{c.input(1).dtype, nullptr, 1}.check_convertible(dtype);
  }
  return plan_value(c, dtype);
}

void run_fill(RunContext& c, const Tensor& value) {
  Tensor& y = c.output(0);
  fill_elements(y.dtype(), y.raw(), value.raw(), y.size());
}

void run_constant_fill(RunContext& c, const Tensor& value) {
  if (!c.has_input(1)) return run_fill(c, value);
  Tensor given(c.output(0).dtype(), {});
  Elements{c.input(1).dtype(), c.input(1).raw(), 1}.write(given);
  run_fill(c, given);
}

Tensor plan_float16_fill(PlanContext& c) { return plan_value(c, DType::Float16); }

struct Diagonal {
  Tensor value;
  StridedCopy copy;
};

Diagonal plan_diagonal_fill(PlanContext& c) {
  Tensor value = plan_value(c, filled_dtype(c, value_dtype(c), kPlain));
  const TensorInfo& y = c.outputs()[0].info;
  const bool cubic = std::count(y.shape.begin(), y.shape.end(), y.shape[0]) == y.rank();
  OPREG_CHECK(y.rank() == 2 || (y.rank() > 2 && cubic),
              "the shape must have two dimensions, or more that are all equal, got ", y.shape);
  if (!value.defined() || y.size() == 0) return {};
  int64_t step = 0;
  for (const int64_t stride : y.shape.strides()) step += stride;
  const int64_t count = ceil_div(y.size(), step);
  return {std::move(value),
          {y.dtype, View({y.size()}).narrow(0, 0, count, step), View(Shape{}).repeat(0, count)}};
}

void run_diagonal_fill(RunContext& c, const Diagonal& plan) {
  run_fill(c, {});
  plan.copy(c.output(0).raw(), plan.value.raw());
}

void declare_value(Schema& schema) {
  schema.optional_arg("value", ArgType::Any, "A number, a string or a one-element tensor, or 0.")
      .optional_arg("dtype", ArgType::Any,
                    "By default the value's type: float32 for a float, and int64 for an integer.");
}

OPREG_DECLARATIONS {
  declare_fill("ConstantFill", "Fills a tensor with one value.")
      .optional_input("V", kTensors, "One element, in place of `value`.")
      .with(declare_value)
      .arg("like_input", 0, "Whether Y takes the type of X as well as its shape.")
      .allow_in_place("X", "Y")
      .plan(plan_constant_fill)
      .cpu(run_constant_fill);
  declare_fill("Float16ConstantFill", "Fills a float16 tensor with one value.")
      .arg("value", 0.0, "The value.")
      .plan(plan_float16_fill)
      .cpu(run_fill);
  declare_fill("DiagonalFill",
               "Puts one value on the diagonal, and zeros elsewhere. In a tall matrix the diagonal "
               "starts again after an empty row, as with `numpy.fill_diagonal(wrap=True)`.")
      .with(declare_value)
      .plan(plan_diagonal_fill)
      .cpu(run_diagonal_fill);
}

Elements plan_elements(PlanContext& c, DType dtype, const Elements& values, const Shape& shape) {
  OPREG_CHECK(values.count == static_cast<size_t>(shape.size()), "shape ", shape, " needs ",
              shape.size(), " values, got ", values.count);
  values.check_convertible(dtype);
  c.set_output(0, dtype, shape);
  return values;
}

// `Fixed` is undefined for GivenTensorFill, the only one that reads `dtype`.
template <DType Fixed>
Elements plan_given(PlanContext& c) {
  const Argument& given = c.arg("values");
  const Elements values = elements_of(given);
  const bool is_tensor = given.type == ArgType::Tensor;
  const DType implied = is_tensor || values.dtype == DType::String ? values.dtype : DType::Float32;
  const bool own_shape = is_tensor && !c.has_arg("shape") && !c.has_input(0);
  return plan_elements(c, Fixed == DType::Undefined ? filled_dtype(c, implied, kTensors) : Fixed,
                       values, own_shape ? given.tensor.shape() : filled_shape(c));
}

Elements plan_given_bytes(PlanContext& c) {
  const std::vector<std::string>& values = c.strings_arg("values");
  OPREG_CHECK(values.size() == 1, "argument 'values' must be one string, got ", values.size());
  return plan_elements(c, DType::UInt8, {DType::UInt8, values[0].data(), values[0].size()},
                       filled_shape(c));
}

void run_given(RunContext& c, const Elements& values) { values.write(c.output(0)); }

Schema& declare_given(const char* name, const char* doc, Planner plan) {
  return declare_fill(name, doc)
      .required_arg("values", ArgType::Any,
                    "A list in row-major order, or a tensor, which also gives the default shape.")
      .plan(plan)
      .cpu(run_given);
}

template <DType Fixed>
void declare_typed_given(const char* name) {
  const std::string doc = concat({"Makes a tensor of ", Fixed, " from the values given."});
  declare_given(name, doc.c_str(), plan_given<Fixed>).ignore_args({"dtype"});
}

OPREG_DECLARATIONS {
  declare_given("GivenTensorFill", "Makes a tensor from the values given.",
                plan_given<DType::Undefined>)
      .optional_arg("dtype", ArgType::Any, "By default float32, or the type of a tensor.");
  declare_typed_given<DType::Float64>("GivenTensorDoubleFill");
  declare_typed_given<DType::Bool>("GivenTensorBoolFill");
  declare_typed_given<DType::Int16>("GivenTensorInt16Fill");
  declare_typed_given<DType::Int32>("GivenTensorIntFill");
  declare_typed_given<DType::Int64>("GivenTensorInt64Fill");
  declare_typed_given<DType::String>("GivenTensorStringFill");
  declare_fill("GivenTensorByteStringToUInt8Fill", "Makes a tensor of uint8 from a string's bytes.")
      .required_arg("values", ArgType::Strings, "One string.")
      .ignore_args({"dtype"})
      .plan(plan_given_bytes)
      .cpu(run_given);
}

// Integers count in their own arithmetic, since a double cannot hold them all.
struct Progression {
  double start = 0, step = 1;
  uint64_t whole_start = 0, whole_step = 1;
};

template <class T>
void run_progression(RunContext& c, const Progression& p) {
  T* y = c.output<T>(0);
  parallel_for(c.output(0).size(), grain_for(1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if constexpr (std::is_integral_v<T>) {
        y[i] = static_cast<T>(p.whole_start + i * p.whole_step);
      } else {
        y[i] = static_cast<T>(p.start + static_cast<double>(i) * p.step);
      }
    }
  });
}

Progression plan_range_fill(PlanContext& c) {
  const DType dtype = filled_dtype(c, DType::Float32, kFloats | kSigned);
  c.set_output(0, dtype, filled_shape(c));
  c.dispatch_on(dtype);
  return {};
}

Progression plan_range(PlanContext& c) {
  OPREG_CHECK(c.num_inputs() <= 3, "the number of inputs must be 1 to 3, got ", c.num_inputs());
  const DType dtype = c.input(0).dtype;
  c.defer_output(0, dtype);
  double real[] = {0, 0, 1};  // Start, stop and step.
  int64_t whole[] = {0, 0, 1};
  for (int i = 0; i < c.num_inputs(); ++i) {
    c.expect_size(i, 1);
    const int slot = c.num_inputs() == 1 ? 1 : i;
    convert_elements(DType::Float64, &real[slot], dtype, c.input_value(i).raw(), 1);
    convert_elements(DType::Int64, &whole[slot], dtype, c.input_value(i).raw(), 1);
  }
  OPREG_CHECK(real[2] != 0, "Step size cannot be 0");  // Callers of Caffe2 match these words.
  double count = std::ceil((real[1] - real[0]) / real[2]);
  if (kSigned.contains(dtype)) {
    const __int128 span = __int128{whole[1]} - whole[0], step = whole[2];
    count = static_cast<double>((span + step + (step > 0 ? -1 : 1)) / step);
  }
  OPREG_CHECK(count <= 0x1p48 && std::isfinite(real[2]), "cannot count from ", real[0], " to ",
              real[1], " in steps of ", real[2]);
  c.set_output(0, dtype, {static_cast<int64_t>(std::max(count, 0.0))});
  return {real[0], real[2], static_cast<uint64_t>(whole[0]), static_cast<uint64_t>(whole[2])};
}

OPREG_DECLARATIONS {
  const auto kernels = OPREG_EACH(run_progression, float, double, int32_t, int64_t);
  declare_fill("RangeFill", "Fills a tensor with 0, 1, 2 and so on, in row-major order.")
      .optional_arg("dtype", ArgType::Any, "By default float32.")
      .plan(plan_range_fill)
      .cpu(kernels);
  declare("Range")
      .doc("Counts from start up to but not including stop, as `numpy.arange` does.")
      .same_type_inputs("bounds", kFloats | kSigned,
                        "One element each: (stop), (start, stop) or (start, stop, step).")
      .output("Y", "A vector of the bounds' type.")
      .plan(plan_range)
      .cpu(kernels)
      .zero_gradient();
}

Tensor plan_one_hot(PlanContext& c) {
  c.expect_size(1, 1);
  Tensor one(filled_dtype(c, DType::Float32, kPlain), {});
  const double value = 1;
  Elements{DType::Float64, &value, 1}.write(one);
  c.defer_output(0, one.dtype());
  c.set_output(0, one.dtype(), c.input(0).shape + Shape(c.input_ints(1)));
  return one;
}

void run_one_hot(RunContext& c, const Tensor& one) {
  Tensor& y = c.output(0);
  const int64_t depth = y.shape().back();
  const Indices indices = c.checked_indices(0, depth);
  run_fill(c, {});
  const size_t size = one.bytes();
  for (int64_t i = 0; i < indices.size; ++i) {
    std::memcpy(static_cast<char*>(y.raw()) + (i * depth + indices[i]) * size, one.raw(), size);
  }
}

OPREG_OPERATOR(OneHot)
    .doc("Makes a row for each index, with 1 at the index and 0 elsewhere.")
    .input("indices", kIndices, "Each in [0, depth).")
    .input("depth", kIndices, "One element: the length of a row.")
    .output("Y", "The shape of `indices`, with the rows as a last axis.")
    .optional_arg("dtype", ArgType::Any, "By default float32.")
    .plan(plan_one_hot)
    .cpu(run_one_hot)
    .zero_gradient();

}  // namespace
}  // namespace opreg
