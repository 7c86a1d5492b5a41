#include "core/operator.h"
#include "core/traits.h"
#include "ops/common/long_sums.h"
#include "ops/convolution/plan.h"

namespace opreg {
namespace {

void group_args(Schema& schema) {
  schema.arg("group", 1, "Number of groups of channels, each with filters of its own.")
      .arg("no_gradient_to_input", 0, "Leave X without a gradient, as for a first layer.");
}

int64_t plan_groups(const PlanContext& c, int64_t channels, int64_t filters) {
  const int64_t groups = c.int_arg("group", 1);
  OPREG_CHECK(channels % groups == 0, "argument 'group' is ", groups,
              ", which does not divide the ", channels, " channels of ", c.input_name(0));
  OPREG_CHECK(filters % groups == 0, "argument 'group' is ", groups, ", which does not divide the ",
              filters, " filters");
  return groups;
}

int64_t channels_of(const Shape& shape, bool channels_last) {
  return channels_last ? shape.back() : shape[1];
}

NdConvolution plan_transposed(const PlanContext& c) {
  const Shape& filter = c.input(1).shape;
  NdWindow window = plan_transposed_window(c, c.input(0).shape, &filter);
  OPREG_CHECK(filter[0] == window.inner.channels, c.input_name(1),
              " must have one filter for each of the ", window.inner.channels, " channels of ",
              c.input_name(0), ", but has shape ", filter);
  const int64_t groups = plan_groups(c, window.inner.channels, filter[0]);
  window.inner.channels = checked_mul(channels_of(filter, window.inner.channels_last), groups);
  return {window, filter[0], groups};
}

// Conv and ConvTranspose are the same three products, with X and Y on opposite sides.
template <bool Transposed>
struct Side {
  static NdConvolution plan(const PlanContext& c) {
    return Transposed ? plan_transposed(c) : plan_convolution(c, 1);
  }
  static int64_t y_channels(const NdConvolution& conv) {
    return Transposed ? conv.window.inner.channels : conv.filters;
  }
  static Shape y_shape(const NdConvolution& conv) {
    return (Transposed ? input_shape : output_shape)(conv.window, y_channels(conv));
  }
};

template <bool Transposed>
NdConvolution plan_forward(PlanContext& c) {
  const NdConvolution conv = Side<Transposed>::plan(c);
  if (c.has_input(2)) c.expect_shape(2, {Side<Transposed>::y_channels(conv)});
  c.set_output(0, c.input(0).dtype, Side<Transposed>::y_shape(conv));
  return conv;
}

// Products over channels are added in runs of a few hundred. A depthwise filter's taps are added
// one by one.
int64_t gathered(const NdConvolution& conv) {
  const Convolution inner = conv.inner();
  if (inner.is_depthwise()) return conv.window.taps();
  return conv.window.taps() * inner.group_channels() / 256;
}

int64_t scattered(const NdConvolution& conv) { return conv.window.overlap(); }

template <class T>
void run_conv(RunContext& c, const NdConvolution& conv) {
  convolve(conv, c.input<T>(0), c.input<T>(1), c.input<T>(2), c.output<T>(0));
}

template <class T>
void run_conv_transpose(RunContext& c, const NdConvolution& conv) {
  convolve_transposed(conv, c.input<T>(0), c.input<T>(1), c.input<T>(2), c.output<T>(0));
}

// The gradients that are asked for, by their outputs' positions; -1 for none.
struct Gradients {
  NdConvolution conv;
  bool transposed;
  int filter = -1, bias = -1, image = -1;
};

// A depthwise filter's gradient is added by bands of whole rows, four windows at a time.
int64_t gradient_terms(const Gradients& plan) {
  const Convolution inner = plan.conv.inner();
  const int64_t rows = std::max<int64_t>(inner.window.axis(0).output, 1);
  const int64_t row = inner.is_depthwise() ? inner.window.output_pixels() / rows / 4 : 0;
  return std::max(row, plan.transposed ? gathered(plan.conv) : scattered(plan.conv));
}

template <bool Transposed>
Gradients plan_gradient_inputs(const PlanContext& c) {
  const NdConvolution conv = Side<Transposed>::plan(c);
  c.expect_shape(2, Side<Transposed>::y_shape(conv));
  return {conv, Transposed};
}

template <bool Transposed>
Gradients plan_gradients(PlanContext& c) {
  const NdConvolution conv = plan_gradient_inputs<Transposed>(c).conv;
  c.set_output(0, c.input(1));
  const auto [bias, image] = plan_bias_and_image(c, 1, Side<Transposed>::y_channels(conv));
  return {conv, Transposed, c.has_output(0) ? 0 : -1, bias, image};
}

Gradients plan_filter_gradient(PlanContext& c) {
  Gradients plan = plan_gradient_inputs<false>(c);
  c.set_output(plan.filter = 0, c.input(1));
  return plan;
}

Gradients plan_data_gradient(PlanContext& c) {
  Gradients plan = plan_gradient_inputs<false>(c);
  c.set_output(plan.image = 0, c.input(0));
  return plan;
}

template <class T>
void run_gradients(RunContext& c, const Gradients& plan) {
  const T *x = c.input<T>(0), *w = c.input<T>(1), *dy = c.input<T>(2);
  if (plan.bias >= 0) {
    sum_channels(c.input(2), plan.conv.window.inner.channels_last, c.output<T>(plan.bias));
  }
  if (plan.filter >= 0) {
    filter_gradient(plan.conv, plan.transposed ? dy : x, plan.transposed ? x : dy,
                    c.output<T>(plan.filter));
  }
  if (plan.image < 0) return;
  if (plan.transposed) return convolve<T>(plan.conv, dy, w, nullptr, c.output<T>(plan.image));
  convolve_transposed<T>(plan.conv, dy, w, nullptr, c.output<T>(plan.image));
}

void gradient_inputs(Schema& schema) {
  schema.input("X", kFloats, "The images that were convolved.")
      .input("filter", like("X"), "The filters.")
      .input("dY", like("X"), "The gradient of Y.")
      .cpu(OPREG_SUMMING(run_gradients, gradient_terms));
}

void gradient_outputs(Schema& schema) {
  schema.optional_output("dfilter", "The gradient of the filters.").with(bias_and_image_outputs);
}

OPREG_DECLARATIONS {
  for (const std::string suffix : {"", "1D", "2D", "3D"}) {
    const std::string name = "Conv" + suffix;
    declare(name)
        .doc(suffix.empty() ? "Slides filters over images with any number of spatial axes, without "
                              "flipping them."
                            : "Another name for Conv.")
        .input("X", kFloats, "Images: [N, C, ...] or [N, ..., C], by `order`.")
        .input("filter", like("X"), "[M, C / group, ...] or [M, ..., C / group], by `order`.")
        .optional_input("bias", like("X"), "[M].")
        .output("Y", "Images with M channels.")
        .with(convolution_args)
        .ignore_args({"no_bias"})
        .trait(traits::kConvolution)
        .plan(plan_forward<false>)
        .cpu(OPREG_SUMMING(run_conv, gathered));
    declare(name + "Gradient")
        .doc("The gradients of " + name + ". One whose name is empty or left out is not computed.")
        .with(gradient_inputs)
        .with(gradient_outputs)
        .with(convolution_args)
        .trait(traits::kGradientOf, name)
        .plan(plan_gradients<false>);
  }
}

OPREG_OPERATOR(ConvFilterGradient)
    .doc("The gradient of Conv's filters alone.")
    .with(gradient_inputs)
    .output("dfilter", "Shaped like the filters.")
    .with(convolution_args)
    .plan(plan_filter_gradient);

OPREG_OPERATOR(ConvDataGradient)
    .doc("The gradient of Conv's images alone.")
    .with(gradient_inputs)
    .output("dX", "Shaped like X.")
    .with(convolution_args)
    .plan(plan_data_gradient);

bool plan_bias_gradient(PlanContext& c) {
  const TensorInfo& dy = c.expect_rank(0, 3, kMaxRank);
  const bool channels_last = is_channels_last(c);
  c.set_output(0, dy.dtype, {channels_of(dy.shape, channels_last)});
  return channels_last;
}

template <class T>
void run_bias_gradient(RunContext& c, const bool& channels_last) {
  sum_channels(c.input(0), channels_last, c.output<T>(0));
}

OPREG_OPERATOR(ConvBiasGradient)
    .doc("The gradient of the bias of Conv or ConvTranspose alone: the sum of each channel of dY.")
    .input("dY", kFloats, "The gradient of Y.")
    .output("dbias", "One value for each channel.")
    .with(order_arg)
    .plan(plan_bias_gradient)
    .cpu(OPREG_EACH(run_bias_gradient, float, double));

OPREG_OPERATOR(ConvTranspose)
    .doc(
        "The adjoint of Conv: each pixel adds a weighted copy of the filters to the result. Each "
        "axis grows to (size - 1) * stride + (kernel - 1) * dilation + 1 + adj - pads.")
    .input("X", kFloats, "Images: [N, M, ...] or [N, ..., M], by `order`.")
    .input("filter", like("X"), "[M, C / group, ...] or [M, ..., C / group], by `order`.")
    .optional_input("bias", like("X"), "[C].")
    .output("Y", "Images with C channels.")
    .with(transposed_window_args)
    .with(group_args)
    .ignore_args({"no_bias"})
    .trait(traits::kTransposedConvolution)
    .plan(plan_forward<true>)
    .cpu(OPREG_SUMMING(run_conv_transpose, scattered));

OPREG_OPERATOR(ConvTransposeGradient)
    .doc("The gradients of ConvTranspose. One whose name is empty or left out is not computed.")
    .with(gradient_inputs)
    .with(gradient_outputs)
    .with(transposed_window_args)
    .with(group_args)
    .trait(traits::kGradientOf, "ConvTranspose")
    .plan(plan_gradients<true>);

}  // namespace

void convolution_args(Schema& schema) { schema.with(window_args).with(group_args); }

NdConvolution plan_convolution(const PlanContext& c, int filter) {
  const Shape& shape = c.input(filter).shape;
  const NdWindow window = plan_nd_window(c, c.input(0).shape, &shape);
  const int64_t groups = plan_groups(c, window.inner.channels, shape[0]);
  OPREG_CHECK(channels_of(shape, window.inner.channels_last) == window.inner.channels / groups,
              c.input_name(filter), " must have ", window.inner.channels / groups, " channels, as ",
              c.input_name(0), " has ", window.inner.channels, " and 'group' is ", groups,
              ", but has shape ", shape, " in order ", c.string_arg("order"));
  return {window, shape[0], groups};
}

void bias_and_image_outputs(Schema& schema) {
  schema.optional_output("dbias", "The gradient of the bias. With `no_bias`, dX takes this place.")
      .optional_output("dX", "The gradient of X.")
      .arg("no_bias", 0, "There is no bias, and so no place for its gradient.");
}

BiasAndImage plan_bias_and_image(PlanContext& c, int first, int64_t biases) {
  const bool no_bias = c.bool_arg("no_bias");
  OPREG_CHECK(!no_bias || c.num_outputs() <= first + 1, "with 'no_bias' there are at most ",
              first + 1, " outputs, but got ", c.num_outputs());
  const int image = no_bias ? first : first + 1;
  if (!no_bias) c.set_output(first, c.input(0).dtype, {biases});
  c.set_output(image, c.input(0));
  return {!no_bias && c.has_output(first) ? first : -1, c.has_output(image) ? image : -1};
}

}  // namespace opreg
