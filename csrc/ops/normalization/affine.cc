// A scale and a bias for each channel, with no statistics.
#include "core/traits.h"
#include "ops/normalization/grouping.h"

namespace opreg {
namespace {

Grouping group_by_column(const PlanContext& c, int x) {
  const ChannelLayout rows = group_by_row(c, x);
  return {{1, rows.batches, rows.channels, 1}};
}

using Group = Grouping (*)(const PlanContext&, int);

template <Group group>
Grouping plan_affine(PlanContext& c) {
  Grouping grouping = group(c, 0);
  expect_parameters(c, 0, {1, 2}, grouping.layout.channels);
  c.set_output(0, c.input(0));
  return grouping;
}

template <class T>
void scale_channels(const ChannelLayout& layout, T* y, const T* x, const T* scale, const T* bias) {
  const AffineBuffer<T> zeros(layout.channels);
  const T* zero = zeros.map().shift;
  Normalization<T>::affine(layout, y, x, {scale, zero, bias ? bias : zero});
}

template <class T>
void run_affine(RunContext& c, const Grouping& grouping) {
  grouping.run<T>(c.output<T>(0), c.input<T>(0), nullptr, [&](T* y, const T* x, const T*) {
    scale_channels(grouping.layout, y, x, c.input<T>(1), c.input<T>(2));
  });
}

// The inputs are (dY, X, scale), or (dY, scale) for dX alone.
template <Group group>
Grouping plan_gradient(PlanContext& c) {
  Grouping grouping = group(c, 0);
  const int scale = c.has_input(2) ? 2 : 1;
  expect_parameters(c, 0, {scale}, grouping.layout.channels);
  if (c.has_input(2)) {
    c.expect_same_shape(1, 0);
    expect_parameters(c, 0, {1}, c.input(0).size());
  } else {
    OPREG_CHECK(c.num_outputs() == 1, "the gradients of the scale and the bias need X as an input");
  }
  c.set_output(0, c.input(0));
  for (int j = 1; j < c.num_outputs(); ++j) c.set_output(j, c.input(scale));
  return grouping;
}

template <class T>
void run_gradient(RunContext& c, const Grouping& grouping) {
  const ChannelLayout& layout = grouping.layout;
  const bool learns = c.num_outputs() > 1;
  const T* data = learns ? c.input<T>(1) : nullptr;
  grouping.run(c.output<T>(0), c.input<T>(0), data, [&](T* dx, const T* dy, const T* x) {
    if (learns) {
      const Scratch<double> sums(layout.channels), dots(layout.channels);
      Normalization<T>::sums(layout, sums.data(), dots.data(), dy, x);
      T *dscale = c.output<T>(1), *dbias = c.output<T>(2);
      for (int64_t i = 0; i < layout.channels; ++i) {
        set_if_wanted(dscale, i, dots[i]);
        set_if_wanted(dbias, i, sums[i]);
      }
    }
    scale_channels<T>(layout, dx, dy, c.input<T>(c.has_input(2) ? 2 : 1), nullptr);
  });
}

void affine(Schema& s) {
  s.input("X", kFloats, "The data. With halves, the other inputs may be float32.")
      .input("scale", kFloats, "The factors.")
      .optional_input("bias", kFloats, "The offsets.")
      .output("Y", "Shaped like X.")
      .allow_in_place("X", "Y")
      .cpu(OPREG_EACH(run_affine, float, double));
}

void gradient_outputs(Schema& s) {
  s.output("dX", "The gradient of X.")
      .optional_output("dscale", "The gradient of the scale.")
      .optional_output("dbias", "The gradient of the bias.")
      .allow_in_place("dY", "dX")
      .cpu(OPREG_EACH(run_gradient, float, double));
}

OPREG_OPERATOR(AffineChannel)
    .doc("X * scale + bias, with one scale and one bias for each channel: a frozen SpatialBN.")
    .with(affine)
    .with(channel_arguments)
    .arg("is_learnable", 0, "Whether the scale and the bias get gradients.")
    .trait(traits::kOrdered)
    .plan(plan_affine<group_by_channel>);

OPREG_OPERATOR(AffineChannelGradient)
    .doc("The gradient of AffineChannel.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("X", kFloats, "The data; or the scale, if there is no third input.")
    .optional_input("scale", kFloats, "The factors.")
    .with(gradient_outputs)
    .with(channel_arguments)
    .ignore_args({"is_learnable"})
    .trait(traits::kGradientOf, "AffineChannel")
    .plan(plan_gradient<group_by_channel>);

OPREG_OPERATOR(ElementwiseLinear)
    .doc("X * scale + bias, with one of each for each position in the dimensions from `axis` on.")
    .with(affine)
    .arg("axis", 1, "First dimension that the scale and the bias cover.")
    .plan(plan_affine<group_by_column>)
    .gradient("ElementwiseLinearGradient", {"dY", "X", "scale"}, {"dX", "dscale", "dbias"});

OPREG_OPERATOR(ElementwiseLinearGradient)
    .doc("The gradient of ElementwiseLinear.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("X", like("dY"), "The data.")
    .input("scale", kFloats, "The factors.")
    .with(gradient_outputs)
    .arg("axis", 1, "As in ElementwiseLinear.")
    .plan(plan_gradient<group_by_column>);

}  // namespace
}  // namespace opreg
