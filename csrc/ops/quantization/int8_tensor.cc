// Making Caffe2's Int8 tensors, and taking them apart.
#include "ops/quantization/int8_tensor.h"

#include "core/operator.h"

namespace opreg {

// The content is the scale and the zero point as they lie in memory, which
// opreg/runtime/int8.py reads.
SavedObject Int8Tensor::save() {
  static_assert(offsetof(Coding, zero) == 4);
  return {"Int8TensorCPU", codes, std::string(reinterpret_cast<const char*>(&coding), 8)};
}

Tensor Int8Tensor::dequantized() const {
  Tensor real(DType::Float32, codes.shape());
  if (codes.dtype() == DType::UInt8) {
    dequantize(real.data<float>(), bytes_of(codes), codes.size(), coding);
  } else {
    std::transform(codes.data<int32_t>(), codes.data<int32_t>() + codes.size(), real.data<float>(),
                   [&](int64_t code) { return (code - coding.zero) * coding.scale; });
  }
  return real;
}

Tensor Int8Tensor::packed(const IntegerFilter& filter) const {
  const std::lock_guard lock(mutex_);
  if (packed_groups_ != filter.groups) {
    Tensor result(DType::Int32, {filter.size()});
    const auto zero = static_cast<uint8_t>(coding.zero);
    pack_checked(filter, codes, {&zero, 1}, result.data<int32_t>());
    packed_ = result;
    packed_groups_ = filter.groups;
  }
  return packed_;
}

const Int8Tensor& int8_input(const RunContext& c, int i, DType dtype) {
  const Int8Tensor& x = c.object<Int8Tensor>(i);
  OPREG_CHECK(x.codes.dtype() == dtype, c.input_name(i), " must have codes of ", dtype,
              ", but has ", x.codes.info());
  return x;
}

void set_int8_output(RunContext& c, Tensor codes, const Coding& coding) {
  c.set_output(0, Tensor(std::make_shared<Int8Tensor>(std::move(codes), coding)));
}

Tensor quantized(const Tensor& real, const Coding& coding) {
  Tensor codes(DType::UInt8, real.shape());
  quantize(bytes_of(codes), real.data<float>(), real.size(), coding);
  return codes;
}

void int8_result(Schema& schema) {
  schema.output("Y", "An Int8 tensor.")
      .arg("Y_scale", 1.0, "The step between the result's codes.")
      .arg("Y_zero_point", 0, "The result's code for 0.")
      .not_differentiable();
}

Coding plan_int8_result(PlanContext& c) {
  c.defer_output(0, DType::Object);
  return read_coding(c, "Y", DType::UInt8);
}

namespace {

std::shared_ptr<Object> load(const SavedObject& saved) {
  Coding coding = {};
  OPREG_CHECK(saved.content.size() == 8, "an Int8 tensor needs a scale and a zero point");
  std::memcpy(&coding, saved.content.data(), 8);
  const DType dtype = saved.tensor.dtype();
  OPREG_CHECK(dtype == DType::UInt8 || dtype == DType::Int32,
              "an Int8 tensor has codes of uint8 or int32, got ", dtype);
  OPREG_CHECK(dtype == DType::Int32 || (coding.zero >= 0 && coding.zero <= 255),
              "the zero point of uint8 codes must be from 0 to 255, got ", coding.zero);
  return std::make_shared<Int8Tensor>(saved.tensor.clone(), coding);
}

OPREG_DECLARATIONS { object_loaders()["Int8TensorCPU"] = load; }

OPREG_OPERATOR(Int8Quantize)
    .doc("Makes an Int8 tensor: round(X / Y_scale) + Y_zero_point, saturated to uint8.")
    .input("X", DType::Float32, "Any tensor.")
    .with(int8_result)
    .plan(plan_int8_result)
    .cpu(+[](RunContext& c, const Coding& y) { set_int8_output(c, quantized(c.input(0), y), y); });

OPREG_OPERATOR(Int8Dequantize)
    .doc("The real numbers that an Int8 tensor stands for.")
    .input("X", DType::Object, "An Int8 tensor.")
    .output("Y", "float32.")
    .ignore_args({"Y_scale", "Y_zero_point"})
    .plan(+[](PlanContext& c) { c.defer_output(0, DType::Float32); })
    .cpu(+[](RunContext& c) { c.set_output(0, c.object<Int8Tensor>(0).dequantized()); })
    .not_differentiable();

Tensor given_codes(const RunContext& c, DType dtype, int64_t count) {
  const Shape shape = c.ints_arg("shape");
  OPREG_CHECK(shape.checked_size() == count, "argument 'values' has ", count,
              " values, but the shape ", shape, " takes ", shape.size());
  return {dtype, shape};
}

void run_given_bytes(RunContext& c, const Coding& y) {
  const std::string& values = c.string_arg("values");
  Tensor codes = given_codes(c, DType::UInt8, values.size());
  std::copy(values.begin(), values.end(), bytes_of(codes));
  set_int8_output(c, codes, y);
}

// A bias's scale is a product of two, which may have underflowed. Layers do not read it.
Coding plan_given_ints(PlanContext& c) {
  c.defer_output(0, DType::Object);
  return {static_cast<float>(c.float_arg("Y_scale")),
          static_cast<int32_t>(c.int_arg("Y_zero_point", INT32_MIN, INT32_MAX)), true};
}

void run_given_ints(RunContext& c, const Coding& y) {
  const Ints& values = c.ints_arg("values");
  Tensor codes = given_codes(c, DType::Int32, values.size());
  std::transform(values.begin(), values.end(), codes.data<int32_t>(), [](int64_t value) {
    OPREG_CHECK(value >= INT32_MIN && value <= INT32_MAX, "the value ", value, " is no int32");
    return static_cast<int32_t>(value);
  });
  set_int8_output(c, codes, y);
}

void given(Schema& schema) {
  schema.with(int8_result).optional_arg("shape", ArgType::Ints, "The result's shape.");
}

OPREG_OPERATOR(Int8GivenTensorFill)
    .doc("An Int8 tensor of the given uint8 codes.")
    .with(given)
    .arg("values", "", "The codes, as a string of bytes.")
    .plan(plan_int8_result)
    .cpu(run_given_bytes);

OPREG_OPERATOR(Int8GivenIntTensorFill)
    .doc("An Int8 tensor of the given int32 codes, for a bias.")
    .with(given)
    .optional_arg("values", ArgType::Ints, "The codes.")
    .plan(plan_given_ints)
    .cpu(run_given_ints);

}  // namespace
}  // namespace opreg
