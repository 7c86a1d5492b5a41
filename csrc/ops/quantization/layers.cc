// Products and convolutions of codes: ONNX's, and those that `opreg.optimize` makes.
#include "ops/quantization/layers.h"

#include "core/operator.h"
#include "core/traits.h"
#include "kernels/movement/strided_copy.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

using Result = IntegerLayer::Result;

IntegerFilter measure_filter(const Shape& w, int64_t groups) {
  OPREG_CHECK(w.rank() >= 2, "the filter must have rank 2 or more, but has shape ", w);
  w.checked_size();
  OPREG_CHECK(w[0] % groups == 0, "the ", w[0], " output channels do not divide into ", groups,
              " groups");
  return {groups, w[0] / groups, w.product(1, w.rank() - 1), w.back()};
}

}  // namespace

Coding read_coding(const OperatorContext& c, const std::string& prefix, DType dtype) {
  Coding coding = {static_cast<float>(c.float_arg(prefix + "_scale")), 0, dtype == DType::Int8};
  OPREG_CHECK(coding.scale > 0 && std::isfinite(coding.scale), "argument '", prefix,
              "_scale' must be positive and finite, but is ", coding.scale);
  const int64_t least = coding.least();
  coding.zero = static_cast<int32_t>(c.int_arg(prefix + "_zero_point", least, least + 255));
  return coding;
}

Measured measure_integer_conv(const OperatorContext& c, const Shape& x, const Shape& filter) {
  IntegerLayer layer = {};
  const IntegerFilter& f = layer.filter = measure_filter(filter, c.int_arg("group", 1));
  const Shape ordered =
      image_shape(filter[0], f.inputs, spatial_dims(filter, true), is_channels_last(c));
  layer.window = plan_window(c, x, &ordered);
  OPREG_CHECK(layer.window.channels == checked_mul(f.groups, f.inputs), "the filter takes ",
              f.groups * f.inputs, " channels, but the image has ", layer.window.channels);
  return {layer, output_shape(layer.window, filter[0])};
}

Measured measure_integer_matrix(const Shape& x, int axis, const Shape& filter) {
  IntegerLayer layer = {};
  layer.filter = measure_filter(filter, 1);
  const int64_t features = x.product_from(axis);
  OPREG_CHECK(features == layer.filter.depth(), "the weights take ", layer.filter.depth(),
              " features, but the input of shape ", x, " has ", features, " from axis ", axis,
              " on");
  layer.filter.taps = 1;
  layer.window.channels_last = true;
  layer.window.batch = x.product(0, axis);
  layer.window.channels = layer.filter.inputs = features;
  return {layer, x.slice(0, axis) + Shape{filter[0]}};
}

void pack_checked(const IntegerFilter& filter, const Tensor& weights, ZeroPoints zeros,
                  int32_t* packed) {
  const bool is_signed = weights.dtype() == DType::Int8;
  const int64_t most = pack_integer_filter(filter, bytes_of(weights), is_signed, zeros, packed);
  OPREG_CHECK(most <= INT32_MAX, "a sum over these weights could reach ", most,
              ", which overflows 32 bits");
}

namespace {

// Transposes a channels-first image on the way in and out. Such a layer has no residual.
void convolve_in_order(IntegerLayer layer, DType dtype) {
  const Window& w = layer.window;
  if (w.channels_last) return convolve(layer);
  const int64_t outputs = layer.filter.groups * layer.filter.outputs;
  const Scratch<uint8_t> x(w.batch * w.input_pixels() * w.channels);
  const Scratch<uint8_t> y(w.batch * w.output_pixels() * outputs * element_size(dtype));
  transposition(DType::UInt8, w.batch, w.channels, w.input_pixels())(x.data(), layer.x);
  void* result = layer.y;
  layer.x = x.data();
  layer.y = y.data();
  convolve(layer);
  transposition(dtype, w.batch, w.output_pixels(), outputs)(result, y.data());
}

void bind_codes(const RunContext& c, int zero_point, IntegerLayer& layer) {
  layer.x = bytes_of(c.input(0));
  layer.x_coding.is_signed = c.input(0).dtype() == DType::Int8;
  layer.x_coding.zero = c.has_input(zero_point) ? static_cast<int32_t>(c.scalar(zero_point)) : 0;
  layer.y = c.output(0).raw();
}

void expect_one_or_each(const PlanContext& c, int i, int64_t outputs) {
  if (!c.has_input(i)) return;
  const int64_t count = c.expect_rank(i, 0, 1).size();
  OPREG_CHECK(count == 1 || count == outputs, c.input_name(i), " must have one value, or ", outputs,
              " for the output channels, but has ", count);
}

ZeroPoints zero_points(const RunContext& c, int i) {
  if (!c.has_input(i)) return {};
  return {bytes_of(c.input(i)), c.input(i).size()};
}

// ONNX's layers, which pack their weights on each run.

struct Plain {
  IntegerLayer layer;
  StridedCopy to_rows;  // Makes [outputs, ..., inputs] of the weights.
};

Plain plan_plain(PlanContext& c, const Measured& m, const StridedCopy& to_rows) {
  if (c.has_input(2)) c.expect_size(2, 1);
  expect_one_or_each(c, 3, m.layer.filter.groups * m.layer.filter.outputs);
  c.set_output(0, DType::Int32, m.result);
  return {m.layer, to_rows};
}

Plain plan_matmul(PlanContext& c) {
  const Shape &x = c.expect_min_rank(0, 1).shape, &w = c.expect_rank(1, 2).shape;
  return plan_plain(c, measure_integer_matrix(x, x.rank() - 1, {w[1], w[0]}),
                    transposition(DType::UInt8, 1, w[0], w[1]));
}

Plain plan_conv(PlanContext& c) {
  const Shape& w = c.expect_min_rank(1, 3).shape;
  const int axis = is_channels_last(c) ? 1 : 2;
  const Shape filter = is_channels_last(c) ? w : image_shape(w[0], w[1], w.from(2), true);
  return plan_plain(c, measure_integer_conv(c, c.input(0).shape, filter),
                    transposition(DType::UInt8, w[0], w.product(1, axis), w.product_from(axis)));
}

void run_plain(RunContext& c, const Plain& plan) {
  if (c.output(0).size() == 0) return;
  IntegerLayer layer = plan.layer;
  const Scratch<uint8_t> rows(c.input(1).size());
  const Scratch<int32_t> packed(layer.filter.size());
  plan.to_rows(rows.data(), c.input(1).raw());
  pack_integer_filter(layer.filter, rows.data(), c.input(1).dtype() == DType::Int8,
                      zero_points(c, 3), packed.data());
  layer.packed = packed.data();
  layer.result = Result::Sums;
  bind_codes(c, 2, layer);
  convolve_in_order(layer, DType::Int32);
}

void plain_layer(Schema& s) {
  s.optional_input("X_zero_point", like("X"), "One value; 0 if left out.")
      .optional_input("W_zero_point", like("W"), "One value, or one for each output channel.")
      .output("Y", "int32 sums, which wrap if they overflow.")
      .cpu(run_plain)
      .zero_gradient();
}

void group_arg(Schema& s) { s.arg("group", 1, "How many groups the channels are split into."); }

OPREG_OPERATOR(MatMulInteger)
    .doc("The exact product of codes and a matrix of codes, each less its zero point.")
    .input("X", kBytes, "[..., K].")
    .input("W", kBytes, "[K, N].")
    .with(plain_layer)
    .plan(plan_matmul);

OPREG_OPERATOR(ConvInteger)
    .doc("The exact Conv of codes, each less its zero point.")
    .input("X", kBytes, "Images with up to three spatial axes.")
    .input("W", kBytes, "[M, C / group, ...] or [M, ..., C / group], by `order`.")
    .with(plain_layer)
    .with(window_args)
    .with(group_arg)
    .plan(plan_conv);

// The fused layers.

IntegerFilter plan_pack(PlanContext& c) {
  const IntegerFilter filter = measure_filter(c.input(0).shape, c.int_arg("group", 1));
  expect_one_or_each(c, 1, c.input(0).shape[0]);
  c.set_output(0, DType::Int32, {filter.size()});
  return filter;
}

void run_pack(RunContext& c, const IntegerFilter& filter) {
  const Scratch<int32_t> packed(filter.size());  // A refusal leaves the output as it was.
  pack_checked(filter, c.input(0), zero_points(c, 1), packed.data());
  std::copy_n(packed.data(), filter.size(), c.output<int32_t>(0));
}

OPREG_OPERATOR(PackIntegerFilter)
    .doc(
        "Packs weights for FusedIntegerConv and FusedIntegerFC, alike on every CPU. It refuses "
        "those whose sums could overflow 32 bits.")
    .input("W", kBytes, "[outputs, ..., inputs of a group].")
    .optional_input("zero_point", like("W"), "One value, or one for each output.")
    .output("packed", "An int32 vector, with four weights to an element.")
    .with(group_arg)
    .plan(plan_pack)
    .cpu(run_pack)
    .not_differentiable();

enum Input { kX, kXScale, kXZero, kW, kWScale, kBias, kResidual };

Rounding read_rounding(const PlanContext& c, const std::string& prefix, const Coding* coding) {
  const auto low = static_cast<float>(c.float_arg(prefix + "min"));
  const auto high = static_cast<float>(c.float_arg(prefix + "max"));
  OPREG_CHECK(low <= high, "argument '", prefix, "min' must not exceed '", prefix,
              "max', but they are ", low, " and ", high);
  return coding ? rounding_to(*coding, low, high) : Rounding{low, high, 0};
}

void read_result(const PlanContext& c, DType dtype, IntegerLayer& layer) {
  OPREG_CHECK((kBytes | DType::Int32 | DType::Float32).contains(dtype),
              "argument 'dtype' must be float32, int32, uint8 or int8, but is ", dtype);
  const bool codes = kBytes.contains(dtype);
  const Coding y = codes ? read_coding(c, "Y", dtype) : Coding{1, 0, false};
  layer.result = codes ? Result::Codes : dtype == DType::Int32 ? Result::Sums : Result::Floats;
  layer.y_scale = y.scale;
  layer.rounding = read_rounding(c, "", codes ? &y : nullptr);
  if (!c.has_input(kResidual)) return;
  OPREG_CHECK(c.input(kResidual).dtype == dtype, c.input_name(kResidual), " must be ", dtype,
              " like the result, but is ", c.input(kResidual).dtype);
  if (!codes) return;
  const Coding sum = read_coding(c, "sum", dtype);
  layer.sum = code_sum(y, read_coding(c, "residual", dtype), sum, read_rounding(c, "sum_", &sum));
}

Measured plan_fused(PlanContext& c, Measured m) {
  const int64_t outputs = m.layer.filter.groups * m.layer.filter.outputs;
  const DType dtype = c.dtype_arg("dtype");
  c.expect_size(kXScale, 1);
  c.expect_size(kXZero, 1);
  c.expect_shape(kW, {m.layer.filter.size()});
  expect_one_or_each(c, kWScale, outputs);
  m.layer.scale_step = c.input(kWScale).size() != 1;
  if (c.has_input(kBias)) {
    c.expect_shape(kBias, {outputs});
    OPREG_CHECK(dtype != DType::Int32 || c.input(kBias).dtype == dtype, c.input_name(kBias),
                " must be int32 like the result");
  }
  read_result(c, dtype, m.layer);
  m.result.checked_size();
  const bool adds = c.has_input(kResidual);
  c.set_output(0, dtype, adds ? broadcast_shapes(m.result, c.input(kResidual).shape) : m.result);
  return m;
}

Measured plan_fused_conv(PlanContext& c) {
  return plan_fused(c, measure_integer_conv(c, c.input(kX).shape, c.ints_arg("filter_shape")));
}

Measured plan_fused_fc(PlanContext& c) {
  const Shape& x = c.input(kX).shape;
  return plan_fused(
      c, measure_integer_matrix(x, c.axis_arg("axis", x.rank()), c.ints_arg("filter_shape")));
}

Tensor broadcast(const Tensor& x, const Shape& shape) {
  View view(Shape::filled(shape.rank() - x.rank(), 1) + x.shape());
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (view.axes[axis].size != shape[axis]) view.axes[axis] = {shape[axis], 0};
  }
  Tensor result(x.dtype(), shape);
  StridedCopy(x.dtype(), view)(result.raw(), x.raw());
  return result;
}

// The optimizer cannot know the shapes to come, so a fused Add must be ready to broadcast.
void convolve_then_add(RunContext& c, IntegerLayer layer, const Shape& shape) {
  Tensor &y = c.output(0), product(y.dtype(), shape);
  const Rounding clamp = layer.rounding;
  if (layer.result == Result::Floats) layer.rounding = {-INFINITY, INFINITY, 0};
  layer.y = product.raw();
  convolve_in_order(layer, y.dtype());
  const Tensor a = broadcast(product, y.shape()), b = broadcast(c.input(kResidual), y.shape());
  if (layer.result == Result::Codes) {
    return add_codes(bytes_of(y), bytes_of(a), bytes_of(b), y.size(), layer.sum);
  }
  std::transform(a.data<float>(), a.data<float>() + y.size(), b.data<float>(), y.data<float>(),
                 [&](float p, float q) { return std::clamp(p + q, clamp.low, clamp.high); });
}

void run_fused(RunContext& c, const Measured& m) {
  if (c.output(0).size() == 0) return;
  IntegerLayer layer = m.layer;
  bind_codes(c, kXZero, layer);
  layer.x_coding.scale = *c.input<float>(kXScale);
  layer.packed = c.input<int32_t>(kW);
  layer.scales = c.input<float>(kWScale);
  const bool is_sum = c.has_input(kBias) && c.input(kBias).dtype() == DType::Int32;
  layer.bias = is_sum ? c.input<int32_t>(kBias) : nullptr;
  layer.shifts = is_sum ? nullptr : c.input<float>(kBias);
  if (c.has_input(kResidual)) {
    if (c.input(kResidual).shape() != m.result || !layer.window.channels_last) {
      return convolve_then_add(c, layer, m.result);
    }
    layer.residual = c.input(kResidual).raw();
  }
  convolve_in_order(layer, c.output(0).dtype());
}

void fused_layer(Schema& s) {
  s.input("X_scale", DType::Float32, "One value.")
      .input("X_zero_point", like("X"), "One value.")
      .input("W", DType::Int32, "From PackIntegerFilter.")
      .input("W_scale", DType::Float32, "One value, or one for each output channel.")
      .optional_input("b", DType::Int32 | DType::Float32,
                      "For each output channel, an int32 that is added to the sum, or a float32 "
                      "that is added once that is scaled.")
      .optional_input("residual", kBytes | DType::Float32,
                      "Added with NumPy's broadcasting: floats before the clamp, and codes to the "
                      "result's codes, which gives new ones.")
      .output("Y", "The result.")
      .required_arg("filter_shape", ArgType::Ints, "The shape of the weights before packing.")
      .arg("dtype", 1,
           "The result's TensorProto.DataType: float32, codes of uint8 or int8, or the bare int32 "
           "sums.")
      .arg("min", -double{INFINITY}, "The least real value of the result; 0 makes a Relu.")
      .arg("max", double{INFINITY}, "Its greatest real value.")
      .arg("sum_min", -double{INFINITY}, "The least real value of a sum of codes.")
      .arg("sum_max", double{INFINITY}, "Its greatest real value.")
      .allow_in_place("residual", "Y")
      .trait(traits::kKeepsSize)
      .cpu(run_fused)
      .not_differentiable();
  for (const auto& [name, what] : {std::pair<std::string, std::string>{"Y", "the result's codes"},
                                   {"residual", "the residual's codes"},
                                   {"sum", "the codes of their sum"}}) {
    s.arg(name + "_scale", 1.0, "The scale of " + what + ".")
        .arg(name + "_zero_point", 0, "The zero point of " + what + ".");
  }
}

OPREG_OPERATOR(FusedIntegerConv)
    .doc(
        "Conv of codes in integers, with its scaling, clamp, quantization and residual sum. "
        "`opreg.optimize` makes these.")
    .input("X", kBytes, "Images with up to three spatial axes.")
    .with(fused_layer)
    .with(window_args)
    .with(group_arg)
    .plan(plan_fused_conv);

OPREG_OPERATOR(FusedIntegerFC)
    .doc(
        "FC of codes in integers, with its scaling, clamp, quantization and residual sum. "
        "`opreg.optimize` makes these.")
    .input("X", kBytes, "Codes, read as a matrix whose columns start at `axis`.")
    .with(fused_layer)
    .arg("axis", 1, "The first dimension of X that holds features.")
    .plan(plan_fused_fc);

}  // namespace
}  // namespace opreg
