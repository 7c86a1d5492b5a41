#include "core/operator.h"
#include "core/traits.h"
#include "ops/common/long_sums.h"
#include "ops/convolution/window_args.h"
#include "ops/image/resize_job.h"

namespace opreg {
namespace {

// The most that an axis of `from` shrinks in `to`.
int64_t most_shrinking(const Shape& from, const Shape& to) {
  int64_t most = 1;
  for (int i = 0; i < from.rank(); ++i)
    most = std::max(most, from[i] / std::max<int64_t>(to[i], 1));
  return most;
}
int64_t gathered(const Resizing& r) { return r.antialias ? most_shrinking(r.input, r.output) : 1; }
int64_t scattered(const Resizing& r) { return most_shrinking(r.output, r.input); }

constexpr DTypes kScales = DType::Float32 | DType::Float64;

void check_scale(double scale) {
  OPREG_CHECK(scale > 0 && std::isfinite(scale), "a scale must be positive and finite, but is ",
              scale);
}

// Caffe2's operators, which work in float32. The image is input `x`, and its scales come next.
template <Resizing::Mode Mode>
Resizing plan_scaled(PlanContext& c, int x, const Shape* dy) {
  const Shape& shape = c.expect_rank(x, 4).shape;
  std::vector<double> scales{c.float_arg("height_scale"), c.float_arg("width_scale")};
  if (c.has_input(x + 1)) {
    c.expect_shape(x + 1, {2});
    scales = input_reals(c, x + 1);
  }
  Resizing resizing{shape,
                    shape,
                    {},
                    Mode,
                    Mode == Resizing::Mode::Nearest ? Resizing::Transform::AsymmetricInFloat
                                                    : Resizing::Transform::AlignCorners};
  for (int i = 0; i < 2; ++i) {
    const int axis = i + (is_channels_last(c) ? 1 : 2);
    check_scale(scales[i]);
    double size = std::floor(static_cast<float>(shape[axis]) * static_cast<float>(scales[i]));
    // Callers work out dY's size in float64, which can round to the next pixel.
    if (dy && std::abs(static_cast<double>((*dy)[axis]) - size) == 1) {
      const double exact = static_cast<double>(shape[axis]) * scales[i];
      if (std::abs(exact - std::round(exact)) < 1e-6 * exact)
        size = static_cast<double>((*dy)[axis]);
    }
    resizing.add({axis, scales[i]}, size);
  }
  return resizing;
}

template <Resizing::Mode Mode>
Resizing plan_scaled_forward(PlanContext& c) {
  const Resizing resizing = plan_scaled<Mode>(c, 0, nullptr);
  c.set_output(0, c.input(0).dtype, resizing.output);
  return resizing;
}

template <Resizing::Mode Mode>
Resizing plan_scaled_gradient(PlanContext& c) {
  const Resizing resizing = plan_scaled<Mode>(c, 1, &c.expect_rank(0, 4).shape);
  c.expect_shape(0, resizing.output);
  c.set_output(0, c.input(1));
  return resizing;
}

void scale_args(Schema& schema) {
  schema
      .optional_input("scales", kScales, "The height's and the width's, in place of the arguments.")
      .arg("height_scale", 1.0, "The height is multiplied by this, and rounded down.")
      .arg("width_scale", 1.0, "The width is multiplied by this, and rounded down.")
      .with(order_arg);
}

Schema& declare_gradient(const std::string& name) {
  return declare(name + "Gradient")
      .doc("The gradient of " + name + ".")
      .input("dY", kFloats, "The gradient of Y.")
      .input("X", like("dY"), "The input of " + name + ". Only its shape is used.")
      .output("dX", "The gradient of X.")
      .cpu(OPREG_SUMMING(run_resizing_gradient, scattered));
}

void declare_scaled(const std::string& name, std::string_view doc, Planner forward,
                    Planner gradient) {
  declare(name)
      .doc(doc)
      .input("X", kFloats, "[N, C, H, W] or [N, H, W, C], by `order`.")
      .output("Y", "The resized images.")
      .with(scale_args)
      .trait(traits::kOrdered)
      .plan(forward)
      .cpu(OPREG_SUMMING(run_resizing, gathered))
      .gradient(name + "Gradient", {"dY", "X", "scales"}, {"dX"});
  declare_gradient(name).with(scale_args).plan(gradient).gradient(name, {"ddX", "scales"}, {"ddY"});
}

// Detectron's operator, whose gradient takes X first.
Resizing plan_repeated(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(0, 3).shape;
  const auto scale = static_cast<double>(c.int_arg("scale", 1));
  const int rows = shape.rank() - (is_channels_last(c) ? 3 : 2);
  Resizing resizing{shape, shape, {}, Resizing::Mode::Nearest, Resizing::Transform::Asymmetric};
  for (const int axis : {rows, rows + 1}) resizing.add({axis, scale}, scale * shape[axis]);
  resizing.gradient_input = 1;
  if (c.has_input(1)) c.expect_shape(1, resizing.output);
  c.set_output(0, c.input(0).dtype, c.has_input(1) ? shape : resizing.output);
  return resizing;
}

void declare_repeated(Schema& schema) {
  schema.input("X", kFloats, "[..., C, H, W] or [..., H, W, C], by `order`.")
      .arg("scale", 2, "How many times each row and each column appears.")
      .with(order_arg)
      .plan(plan_repeated);
}

OPREG_OPERATOR(UpsampleNearest)
    .doc("Enlarges images by repeating their pixels.")
    .with(declare_repeated)
    .output("Y", "The enlarged images.")
    .trait(traits::kOrdered)
    .cpu(OPREG_SUMMING(run_resizing, gathered))
    .gradient("UpsampleNearestGradient", {"X", "dY"}, {"dX"});

OPREG_OPERATOR(UpsampleNearestGradient)
    .doc("The gradient of UpsampleNearest.")
    .with(declare_repeated)
    .input("dY", like("X"), "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .cpu(OPREG_SUMMING(run_resizing_gradient, scattered))
    .gradient("UpsampleNearest", {"ddX"}, {"ddY"});

std::vector<int> read_axes(const PlanContext& c, int rank) {
  std::vector<int> axes;
  for (const int64_t given : c.ints_arg("axes")) {
    const int axis = normalize_axis(given, rank, "axes");
    OPREG_CHECK(std::count(axes.begin(), axes.end(), axis) == 0, "argument 'axes' names axis ",
                axis, " twice: ", c.ints_arg("axes"));
    axes.push_back(axis);
  }
  if (axes.empty()) {
    for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
  }
  return axes;
}

Resizing read_method(const PlanContext& c, const Shape& shape) {
  return {shape,
          shape,
          {},
          static_cast<Resizing::Mode>(c.choice_arg("mode", {"nearest", "linear", "cubic"})),
          static_cast<Resizing::Transform>(
              c.choice_arg("coordinate_transformation_mode",
                           {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                            "align_corners", "asymmetric", "tf_crop_and_resize"})),
          static_cast<Resizing::Rounding>(c.choice_arg(
              "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
          c.bool_arg("antialias"),
          c.bool_arg("exclude_outside"),
          c.float_arg("cubic_coeff_a"),
          c.float_arg("extrapolation_value")};
}

// The tensor is input `x`, followed by roi, scales and sizes. An empty one counts as left out.
Resizing plan_general(PlanContext& c, int x) {
  const Shape& shape = c.input(x).shape;
  Resizing resizing = read_method(c, shape);
  const std::vector<int> axes = read_axes(c, shape.rank());
  const auto count = static_cast<int64_t>(axes.size());
  const auto given = [&](int i) { return c.has_input(i) && c.input(i).size() > 0; };
  const bool crops = resizing.transform == Resizing::Transform::CropAndResize;
  const bool sized = given(x + 3);
  OPREG_CHECK(given(x + 2) != sized, "give exactly one of the inputs 'scales' and 'sizes'");
  OPREG_CHECK(!crops || given(x + 1), "tf_crop_and_resize needs the input 'roi'");
  c.expect_shape(sized ? x + 3 : x + 2, {count});
  if (crops) c.expect_shape(x + 1, {2 * count});
  const std::vector<double> roi = crops ? input_reals(c, x + 1) : std::vector<double>{};
  const std::vector<double> values = input_reals(c, sized ? x + 3 : x + 2);

  const auto length = [&](int64_t i) { return static_cast<double>(shape[axes[i]]); };
  const auto ratio = [&](int64_t i) { return length(i) == 0 ? 1 : values[i] / length(i); };
  const int policy =
      c.choice_arg("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  double common = ratio(0);
  for (int64_t i = 1; i < count; ++i) {
    common = policy == 1 ? std::min(common, ratio(i)) : std::max(common, ratio(i));
  }
  for (int64_t i = 0; i < count; ++i) {
    if (!sized) check_scale(values[i]);
    OPREG_CHECK(values[i] >= 0, "'sizes' must not be negative, but has ", values[i]);
    Resizing::Axis axis{axes[i], !sized ? values[i] : policy == 0 ? ratio(i) : common};
    if (crops) axis.start = roi[i], axis.end = roi[count + i];
    const double size = axis.scale * length(i);
    resizing.add(axis, !sized ? size : policy == 0 ? values[i] : size + 0.5);
  }
  return resizing;
}

Resizing plan_resize(PlanContext& c) {
  const Resizing resizing = plan_general(c, 0);
  c.set_output(0, c.input(0).dtype, resizing.output);
  return resizing;
}

Resizing plan_resize_gradient(PlanContext& c) {
  const Resizing resizing = plan_general(c, 1);
  c.expect_shape(0, resizing.output);
  c.set_output(0, c.input(1));
  return resizing;
}

void general_args(Schema& schema) {
  schema
      .optional_input(
          "roi", kFloats,
          "For `tf_crop_and_resize`: each axis's start, then each one's end, from 0 to 1.")
      .optional_input("scales", kScales, "A factor for each axis. Sizes are rounded down.")
      .optional_input("sizes", kIndices, "A size for each axis, in place of `scales`.")
      .optional_arg("axes", ArgType::Ints, "The axes to resize; all if left out.")
      .arg("mode", "nearest", "`nearest`, `linear` or `cubic`.")
      .arg("coordinate_transformation_mode", "half_pixel",
           "Where outputs fall on the input: `half_pixel`, `half_pixel_symmetric`, "
           "`pytorch_half_pixel`, `align_corners`, `asymmetric` or `tf_crop_and_resize`.")
      .arg("nearest_mode", "round_prefer_floor",
           "`round_prefer_floor`, `round_prefer_ceil`, `floor` or `ceil`.")
      .arg("keep_aspect_ratio_policy", "stretch",
           "`not_larger` and `not_smaller` use one scale for all axes, bounded by `sizes`.")
      .arg("antialias", 0, "When shrinking, widen the linear or cubic kernel to match.")
      .arg("exclude_outside", 0, "Leave out taps beyond the edge, which otherwise repeats.")
      .arg("cubic_coeff_a", -0.75, "The parameter of Keys' cubic kernel.")
      .arg("extrapolation_value", 0.0, "What `tf_crop_and_resize` gives outside the input.");
}

OPREG_DECLARATIONS {
  using Mode = Resizing::Mode;
  declare_scaled("ResizeNearest", "Resizes images: output pixel i is input pixel floor(i / scale).",
                 plan_scaled_forward<Mode::Nearest>, plan_scaled_gradient<Mode::Nearest>);
  declare_scaled("UpsampleBilinear",
                 "Resizes images by linear interpolation, keeping the corner pixels in place.",
                 plan_scaled_forward<Mode::Linear>, plan_scaled_gradient<Mode::Linear>);
  declare("Resize")
      .doc("Resizes any axes of a tensor, as ONNX's Resize does.")
      .input("X", kFloats, "A tensor of any rank.")
      .output("Y", "The resized tensor.")
      .with(general_args)
      .plan(plan_resize)
      .cpu(OPREG_SUMMING(run_resizing, gathered))
      .gradient("ResizeGradient", {"dY", "X", "roi", "scales", "sizes"}, {"dX"});
  declare_gradient("Resize").with(general_args).plan(plan_resize_gradient);
}

}  // namespace
}  // namespace opreg
