// Caffe2's Int8 operators that are an ordinary operator, run on codes or on real values.
#include <utility>

#include "core/bound_operator.h"
#include "core/operator.h"
#include "core/validate.h"
#include "ops/convolution/window_args.h"
#include "ops/quantization/int8_tensor.h"

namespace opreg {
namespace {

Argument setting(const char* name, int64_t value) {
  Argument arg;
  arg.name = name, arg.type = ArgType::Int, arg.i = value;
  return arg;
}

Argument channels_last() {
  Argument arg;
  arg.name = "order", arg.type = ArgType::String, arg.s = "NHWC";
  return arg;
}

struct Wrapped {
  std::string type;
  bool on_codes;  // It only moves or picks elements, so it can run on codes as they are.
  bool relu;
  std::vector<Argument> fixed;  // What the Int8 form means by arguments that it lacks.
};

// The ordinary operator, in a workspace of its own. It has the same blobs and arguments.
class Inner {
 public:
  Inner(const PlanContext& c, const Wrapped& wrapped) {
    const Schema& schema = schema_for(wrapped.type);
    spec_ = {wrapped.type, c.spec().inputs, {}, wrapped.fixed, {}, {}, {}};
    for (int j = 0; j < c.num_outputs(); ++j) spec_.outputs.push_back(concat({"int8 result ", j}));
    for (const Argument& arg : c.spec().args) {
      if (c.schema().find_parameter(arg.name) && schema.find_parameter(arg.name)) {
        spec_.args.push_back(arg);
      }
    }
    if (wrapped.type == "Concat" && !c.has_arg("axis") && !is_channels_last(c)) {
      spec_.args.push_back(setting("axis", 0));  // Caffe2's two operators differ in this.
    }
    validate_spec(schema, spec_);
    op_.emplace(schema, spec_, workspace_, false);
  }

  void feed(int i, Tensor value) { workspace_.set(spec_.inputs[i], std::move(value)); }
  void run() { op_->run(); }
  Tensor take(int j) { return std::exchange(workspace_.blob(spec_.outputs[j])->tensor, {}); }

 private:
  OperatorSpec spec_;
  Workspace workspace_;
  std::optional<BoundOperator> op_;
};

struct Plan {
  const Wrapped& wrapped;
  std::shared_ptr<Inner> inner;
  Coding y;
  bool inherits;  // The result is coded as the first input is.
};

Plan plan_wrapper(PlanContext& c) {
  const auto& wrapped = *static_cast<const Wrapped*>(c.schema()->data.get());
  if (c.num_outputs() > 1)
    c.defer_output(1, wrapped.type == "Concat" ? DType::Int32 : DType::Int64);
  const bool inherits = wrapped.on_codes && !c.has_arg("Y_scale") && !c.has_arg("Y_zero_point");
  return {wrapped, std::make_shared<Inner>(c, wrapped), plan_int8_result(c), inherits};
}

Tensor recoded(const Int8Tensor& x, const Coding& y) {
  const bool is_same = x.coding.scale == y.scale && x.coding.zero == y.zero;
  return is_same ? x.codes : quantized(x.dequantized(), y);
}

void run_wrapper(RunContext& c, const Plan& plan) {
  const Coding y = plan.inherits ? int8_input(c, 0).coding : plan.y;
  const bool on_codes = plan.wrapped.on_codes;
  for (int i = 0; i < c.num_inputs(); ++i) {
    if (!c.has_input(i)) continue;
    plan.inner->feed(i, !c.input(i).object() ? c.input(i)
                        : on_codes           ? recoded(int8_input(c, i), y)
                                             : c.object<Int8Tensor>(i).dequantized());
  }
  plan.inner->run();
  Tensor codes = on_codes ? plan.inner->take(0) : quantized(plan.inner->take(0), y);
  if (plan.wrapped.relu) {
    uint8_t* first = bytes_of(codes);
    std::transform(first, first + codes.size(), first,
                   [zero = static_cast<uint8_t>(y.zero)](uint8_t x) { return std::max(x, zero); });
  }
  set_int8_output(c, codes, y);
  if (c.has_output(1)) c.set_output(1, plan.inner->take(1));
}

enum Way { kOnReals, kOnCodes };

Schema& wrap(const std::string& name, const Wrapped& wrapped, std::string_view what) {
  const char* how = wrapped.on_codes ? " Without Y_scale and Y_zero_point, the result has those of "
                                       "the first input."
                                     : " It is computed in float32.";
  return declare("Int8" + name)
      .doc(concat({what, " of Int8 tensors", wrapped.relu ? ", then Relu." : ".", how}))
      .with(int8_result)
      .data(std::make_shared<Wrapped>(wrapped))
      .plan(plan_wrapper)
      .cpu(run_wrapper);
}

Schema& wrap_unary(const std::string& type, Way way, std::vector<Argument> fixed = {},
                   const std::string& relu = "") {
  return wrap(type + relu, {type, way == kOnCodes, !relu.empty(), std::move(fixed)}, type)
      .input("X", DType::Object, "An Int8 tensor.");
}

OPREG_DECLARATIONS {
  for (const char* relu : {"", "Relu"}) {
    wrap_unary("MaxPool", kOnCodes, {}, relu).with(pooling_window_args);
    wrap_unary("AveragePool", kOnReals, {setting("count_include_pad", 1)}, relu)
        .with(pooling_window_args);
  }
  wrap("Relu", {"Copy", true, true, {}}, "A copy").input("X", DType::Object, "An Int8 tensor.");
  wrap_unary("LeakyRelu", kOnReals).arg("alpha", 0.01, "The slope below 0.");
  wrap_unary("Sigmoid", kOnReals);
  wrap_unary("Softmax", kOnReals).arg("axis", 1, "The first dimension that is normalised.");
  wrap_unary("Flatten", kOnCodes).arg("axis", 1, "The first dimension that goes to the columns.");
  wrap_unary("Transpose", kOnCodes).optional_arg("axes", ArgType::Ints, "A permutation.");
  wrap_unary("ChannelShuffle", kOnCodes)
      .arg("group", 1, "The number of groups.")
      .with(order_arg)
      .ignore_args({"kernel"});
  wrap_unary("Reshape", kOnCodes)
      .optional_input("new_shape", kIndices, "In place of the argument `shape`.")
      .optional_output("old_shape", "The shape of X.")
      .optional_arg("shape", ArgType::Ints, "As in Reshape.");
  wrap_unary("Slice", kOnCodes)
      .optional_input("starts", kIndices, "In place of the argument.")
      .optional_input("ends", kIndices, "In place of the argument.")
      .optional_arg("starts", ArgType::Ints, "As in Slice.")
      .optional_arg("ends", ArgType::Ints, "As in Slice.");
  wrap("Concat", {"Concat", true, false, {}}, "Concat")
      .variadic_input("parts", DType::Object, "Int8 tensors.")
      .optional_output("split_info", "Each part's size on the axis.")
      .optional_arg("axis", ArgType::Int, "By default 3 if `order` is NHWC, and else 0.")
      .arg("add_axis", 0, "Whether the parts lack the axis, as in a stack.")
      .with(order_arg);
  wrap_unary("ResizeNearest", kOnReals, {channels_last()})
      .arg("height_scale", 1.0, "The factor for the height of an NHWC image.")
      .arg("width_scale", 1.0, "The factor for its width.")
      .ignore_args({"order"});
  wrap_unary("RoIAlign", kOnReals, {channels_last()})
      .input("RoIs", DType::Float32, "As in RoIAlign, on NHWC images.")
      .arg("pooled_h", 1, "Rows of bins.")
      .arg("pooled_w", 1, "Columns of bins.")
      .arg("spatial_scale", 1.0, "From the regions' coordinates to pixels of X.")
      .arg("sampling_ratio", -1, "Samples along each side of a bin; one a pixel if not positive.")
      .arg("aligned", 0, "Whether pixel i is centred at i + 0.5.")
      .ignore_args({"order"});
  wrap_unary("ConvTranspose", kOnReals)
      .input("W", DType::Object, "[M, ..., C / group] in NHWC.")
      .input("b", DType::Object, "int32 codes.")
      .arg("group", 1, "How many groups the channels are split into.")
      .with(transposed_window_args);
}

}  // namespace
}  // namespace opreg
