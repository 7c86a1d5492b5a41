// Caffe2's Int8 operators that have integer kernels.
#include "core/operator.h"
#include "ops/convolution/window_args.h"
#include "ops/quantization/int8_tensor.h"

namespace opreg {
namespace {

struct Output {
  Coding coding;
  Rounding rounding;
};

template <bool Relu>
Output plan_output(PlanContext& c) {
  const Coding y = plan_int8_result(c);
  return {y, rounding_to(y, Relu ? 0 : -INFINITY)};
}

void run_layer(RunContext& c, const Output& y, Measured m) {
  const Int8Tensor &x = int8_input(c, 0), &w = int8_input(c, 1);
  const Tensor& bias = int8_input(c, 2, DType::Int32).codes;
  OPREG_CHECK(bias.size() == m.result.back(), c.input_name(2), " must have ", m.result.back(),
              " values, but has ", bias.size());
  const Tensor packed = w.packed(m.layer.filter);
  Tensor codes(DType::UInt8, m.result);
  IntegerLayer& layer = m.layer;
  layer.result = IntegerLayer::Result::Codes;
  layer.x = bytes_of(x.codes);
  layer.x_coding = x.coding;
  layer.packed = packed.data<int32_t>();
  layer.scales = &w.coding.scale;
  layer.bias = bias.data<int32_t>();
  layer.y = codes.raw();
  layer.y_scale = y.coding.scale;
  layer.rounding = y.rounding;
  convolve(layer);
  set_int8_output(c, codes, y.coding);
}

void run_conv(RunContext& c, const Output& y) {
  OPREG_CHECK(is_channels_last(c), "argument 'order' must be NHWC");
  const Shape &x = int8_input(c, 0).codes.shape(), &w = int8_input(c, 1).codes.shape();
  run_layer(c, y, measure_integer_conv(c, x, w));
}

void run_fc(RunContext& c, const Output& y) {
  const Shape &x = int8_input(c, 0).codes.shape(), &w = int8_input(c, 1).codes.shape();
  run_layer(c, y, measure_integer_matrix(x, c.axis_arg("axis", x.rank()), w));
}

Schema& declare_layer(const std::string& name, std::string_view doc, std::string_view weights) {
  return declare(name)
      .doc(doc)
      .input("X", DType::Object, "An Int8 tensor.")
      .input("W", DType::Object, weights)
      .input("b", DType::Object, "int32 codes, whose scale is taken to be X's times W's.")
      .with(int8_result);
}

void run_add(RunContext& c, const Output& y) {
  const Int8Tensor &a = int8_input(c, 0), &b = int8_input(c, 1);
  OPREG_CHECK(a.codes.shape() == b.codes.shape(), "the inputs must have one shape, but have ",
              a.codes.shape(), " and ", b.codes.shape());
  Tensor codes(DType::UInt8, a.codes.shape());
  add_codes(bytes_of(codes), bytes_of(a.codes), bytes_of(b.codes), codes.size(),
            code_sum(a.coding, b.coding, y.coding, y.rounding));
  set_int8_output(c, codes, y.coding);
}

OPREG_DECLARATIONS {
  declare_layer("Int8FC", "FC of Int8 tensors, in integers.", "A row for each output.")
      .arg("axis", 1, "The first dimension of X that holds features.")
      .plan(plan_output<false>)
      .cpu(run_fc);
  for (const std::string relu : {"", "Relu"}) {
    const std::string end = relu.empty() ? "." : ", then Relu.";
    const auto plan = relu.empty() ? plan_output<false> : plan_output<true>;
    declare_layer("Int8Conv" + relu, "Conv of Int8 images in NHWC, in integers" + end,
                  "[M, ..., C / group].")
        .with(window_args)
        .arg("group", 1, "How many groups the channels are split into.")
        .ignore_args({"shared_buffer", "exhaustive_search", "ws_nbytes_limit"})
        .plan(plan)
        .cpu(run_conv);
    for (const char* name : {"Int8Add", "Int8Sum"}) {
      declare(name + relu)
          .doc("The sum of two Int8 tensors" + end)
          .input("A", DType::Object, "An Int8 tensor.")
          .input("B", DType::Object, "Another, of the same shape.")
          .with(int8_result)
          .plan(plan)
          .cpu(run_add);
    }
  }
}

}  // namespace
}  // namespace opreg
