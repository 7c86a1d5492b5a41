// The operators that `opreg.optimize` puts in place of Conv, FC and what follows them.
#include <utility>

#include "core/operator.h"
#include "core/traits.h"
#include "kernels/convolution/packed_conv.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

struct Layer {
  PackedConv conv;  // Without its pointers.
  ConvAlgorithm algorithm;
  Shape product;  // Of the result before the residual, which may broadcast it to a larger one.
};

// Input `i` holds the weights. Returns their shape as [outputs, height, width, inputs].
Shape expect_packed(const PlanContext& c, int i, int64_t groups, int64_t outputs) {
  const Shape& w = c.expect_rank(i, 6).shape;
  const int64_t blocks = ceil_div(outputs, kFilterBlock);
  OPREG_CHECK(w[0] == groups && w[1] == blocks && w[4] > 0 && w[5] == kFilterBlock, c.input_name(i),
              " must be packed as [", groups, ", ", blocks, ", height, width, inputs, ",
              kFilterBlock, "], but has shape ", w);
  return {groups * outputs, w[2], w[3], w[4]};
}

void read_clamp(const PlanContext& c, const std::string& prefix, PackedConv& conv) {
  conv.low = static_cast<float>(c.float_arg(prefix + "min"));
  conv.high = static_cast<float>(c.float_arg(prefix + "max"));
  OPREG_CHECK(conv.low <= conv.high, "argument '", prefix, "min' must not exceed '", prefix,
              "max', but they are ", conv.low, " and ", conv.high);
}

// The convolution of an image of shape `x` with inputs 1 and 2.
PackedConv measure_conv(const PlanContext& c, const Shape& x, int64_t groups) {
  OPREG_CHECK(is_channels_last(c), "argument 'order' must be NHWC");
  const int64_t outputs = c.expect_rank(2, 1).size();
  OPREG_CHECK(groups > 0 && outputs % groups == 0, "the ", outputs,
              " output channels do not divide into ", groups, " groups");
  PackedConv conv = {};
  conv.groups = groups;
  conv.inputs = c.expect_rank(1, 6).shape[4];
  conv.outputs = outputs / groups;
  const int64_t packed_groups = is_depthwise(groups, conv.inputs, conv.outputs) ? 1 : groups;
  Shape filter = expect_packed(c, 1, packed_groups, outputs / packed_groups);
  OPREG_CHECK(x.back() == checked_mul(groups, conv.inputs), c.input_name(1), " takes ",
              groups * conv.inputs, " channels, but the image has ", x.back());
  if (x.rank() == 3) {
    OPREG_CHECK(filter[1] == 1, c.input_name(1),
                " must have the height 1 for a 1-D image, but has ", filter[1]);
    filter = filter.erased(1);
  }
  conv.window = plan_window(c, x, &filter);
  read_clamp(c, "", conv);
  return conv;
}

// The product of input 0, as a matrix whose columns start at `axis`, with inputs `i` and `i + 1`.
PackedConv measure_matrix(const PlanContext& c, int axis, int i, const char* prefix) {
  const Shape& x = c.input(0).shape;
  const Shape w = expect_packed(c, i, 1, c.expect_rank(i + 1, 1).size());
  OPREG_CHECK(w[1] == 1 && w[2] == 1, c.input_name(i), " must be a 1 x 1 filter, but is ", w[1],
              " x ", w[2]);
  OPREG_CHECK(x.product_from(axis) == w[3], c.input_name(i), " takes ", w[3], " features, but ",
              c.input_name(0), " of shape ", x, " has ", x.product_from(axis), " from axis ", axis,
              " on");
  PackedConv conv = {};
  conv.window.batch = x.product(0, axis);
  conv.window.channels = conv.inputs = w[3];
  conv.groups = 1;
  conv.outputs = w[0];
  read_clamp(c, prefix, conv);
  return conv;
}

Layer plan_layer(PlanContext& c, PackedConv conv, const Shape& product, bool allow_winograd) {
  conv.finite_filter = c.bool_arg("finite_weights");
  product.checked_size();
  c.set_output(0, DType::Float32,
               c.has_input(3) ? broadcast_shapes(product, c.input(3).shape) : product);
  return {conv, choose_algorithm(conv, allow_winograd), product};
}

Layer plan_conv(PlanContext& c) {
  const PackedConv conv = measure_conv(c, c.expect_rank(0, 3, 4).shape, c.int_arg("group", 1));
  return plan_layer(c, conv, output_shape(conv.window, c.input(2).size()), c.bool_arg("winograd"));
}

Layer plan_fc(PlanContext& c) {
  const Shape& x = c.input(0).shape;
  const int axis = c.axis_arg("axis", x.rank());
  const PackedConv conv = measure_matrix(c, axis, 1, "");
  return plan_layer(c, conv, x.slice(0, axis) + Shape{conv.outputs}, false);
}

PackedConv bind(const RunContext& c, PackedConv conv, int weights) {
  conv.x = c.input<float>(0);
  conv.filter = c.input(weights).raw();
  conv.format = row_format(c.input(weights).dtype());
  conv.bias = c.input<float>(weights + 1);
  conv.y = c.output<float>(0);
  return conv;
}

// The position in a tensor of shape `from` that position `index` of its broadcast to `to` reads.
int64_t broadcast_source(const Shape& from, const Shape& to, int64_t index) {
  int64_t at = 0, stride = 1;
  for (int back = 1; back <= from.rank(); ++back) {
    const int64_t own = from[from.rank() - back], extent = to[to.rank() - back];
    if (own != 1) at += index % extent * stride;
    index /= extent;
    stride *= own;
  }
  return at;
}

// The optimizer cannot know the shapes to come, so a fused Add must be ready to broadcast.
void run_with_broadcast(RunContext& c, const Layer& layer, PackedConv conv) {
  const Scratch<float> product(layer.product.size());
  const float* residual = std::exchange(conv.residual, nullptr);
  float* y = std::exchange(conv.y, product.data());
  const float low = std::exchange(conv.low, -INFINITY), high = std::exchange(conv.high, INFINITY);
  convolve(conv, layer.algorithm);
  const Shape &other = c.input(3).shape(), &result = c.output(0).shape();
  const int64_t width = result.back();
  const int64_t a_step = layer.product.back() != 1, b_step = other.rank() > 0 && other.back() != 1;
  parallel_for(result.size() / width, grain_for(width + 32), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      const float* a = &product[broadcast_source(layer.product, result, at)];
      const float* b = residual + broadcast_source(other, result, at);
      for (int64_t j = 0; j < width; ++j)
        y[at + j] = std::clamp(a[j * a_step] + b[j * b_step], low, high);
    }
  });
}

void run_layer(RunContext& c, const Layer& layer) {
  if (c.output(0).size() == 0) return;
  PackedConv conv = bind(c, layer.conv, 1);
  conv.residual = c.input<float>(3);
  if (conv.residual && c.input(3).shape() != layer.product)
    return run_with_broadcast(c, layer, conv);
  convolve(conv, layer.algorithm);
}

template <bool kTakesHalves>
void packed_layer(Schema& s) {
  s.input(
       "W", kTakesHalves ? kHalves | DType::Float32 : DTypes{DType::Float32},
       "Packed weights: [group, block, height, width, input channel, 16], where each block is 16 "
       "of a group's output channels. A depthwise filter is packed as one group, and a 1-D one has "
       "the height 1.")
      .input("b", DType::Float32, "One bias for each output channel.")
      .output("Y", "The result, channels last.")
      .arg("min", -double{INFINITY}, "The least value of Y; 0 makes a Relu.")
      .arg("max", double{INFINITY}, "The greatest value of Y.")
      .not_differentiable();
}

template <bool kTakesHalves>
void fused_layer(Schema& s) {
  s.with(packed_layer<kTakesHalves>)
      .optional_input("residual", DType::Float32,
                      "Added before the clamp, with NumPy's broadcasting.")
      .arg("finite_weights", 0,
           "Promises that W has no infinity or NaN, so that zeros of X may be skipped.")
      .allow_in_place("residual", "Y")
      .trait(traits::kKeepsSize)
      .trait(traits::kPackedLayer, std::to_string(kFilterBlock))
      .cpu(run_layer);
}

OPREG_OPERATOR(FusedConv)
    .doc(
        "A 1-D or 2-D Conv for inference, with a residual sum and a clamp. `opreg.optimize` makes "
        "these.")
    .input("X", DType::Float32, "Images, channels last.")
    .with(fused_layer<false>)
    .with(window_args)
    .arg("group", 1, "How many groups the channels are split into.")
    .arg("winograd", 1, "Whether Winograd's algorithm may be used where it is faster.")
    .plan(plan_conv);

OPREG_OPERATOR(FusedFC)
    .doc("FC for inference, with a residual sum and a clamp. `opreg.optimize` makes these.")
    .input("X", DType::Float32, "Features, read as a matrix whose columns start at `axis`.")
    .with(fused_layer<true>)
    .arg("axis", 1, "The first dimension of X that holds features.")
    .plan(plan_fc);

struct Pair {
  PackedConv expand, depthwise;
};

Pair plan_pair(PlanContext& c) {
  const Shape& x = c.expect_rank(0, 3, 4).shape;
  const PackedConv expand = measure_matrix(c, x.rank() - 1, 3, "expand_");
  const Shape wide = x.with(x.rank() - 1, expand.outputs);
  wide.checked_size();
  c.expect_shape(2, {expand.outputs});
  const PackedConv depthwise = measure_conv(c, wide, expand.outputs);
  c.set_output(0, DType::Float32, output_shape(depthwise.window, expand.outputs));
  return {expand, depthwise};
}

void run_pair(RunContext& c, const Pair& pair) {
  expand_and_convolve(bind(c, pair.expand, 3), bind(c, pair.depthwise, 1));
}

OPREG_OPERATOR(FusedExpandDepthwise)
    .doc("A 1 x 1 FusedConv, then a depthwise one, in strips that stay in the cache.")
    .input("X", DType::Float32, "Images, channels last.")
    .with(packed_layer<false>)
    .input("expand_W", DType::Float32, "The packed weights of the 1 x 1 convolution.")
    .input("expand_b", DType::Float32, "Its bias.")
    .arg("expand_min", -double{INFINITY}, "The least value of its result.")
    .arg("expand_max", double{INFINITY}, "The greatest value of its result.")
    .with(window_args)
    .plan(plan_pair)
    .cpu(run_pair);

}  // namespace
}  // namespace opreg
