// The sums by channel that batch normalization is made of, as operators of their own.
#include "core/traits.h"
#include "ops/normalization/grouping.h"

namespace opreg {
namespace {

// Of the images in input `x`. The inputs in `vectors` have a value for each channel.
ChannelLayout plan_layout(const PlanContext& c, int x, std::initializer_list<int> vectors = {}) {
  const Shape& shape = c.expect_min_rank(x, 2).shape;
  const int axis = c.choice_arg("order", {"NCHW", "NHWC"}) == 0 ? 1 : shape.rank() - 1;
  for (const int i : vectors) c.expect_size(i, shape[axis]);
  return {1, shape.product(0, axis), shape[axis], shape.product_from(axis + 1)};
}

ChannelLayout plan_sums(PlanContext& c) {
  const ChannelLayout layout = c.num_inputs() > 1 ? plan_layout(c, 0, {1, 2}) : plan_layout(c, 0);
  if (c.num_inputs() > 1) c.expect_same_shape(3, 0);
  for (const int j : {0, 1}) c.set_output(j, c.input(0).dtype, {layout.channels});
  return layout;
}

// Calls `write(channel, sum of u, sum of u (x - shift))`.
template <class T, class Write>
void sum_channels(const RunContext& c, const ChannelLayout& layout, const T* u, const T* shift,
                  const Write& write) {
  const Scratch<double> sums(layout.channels), dots(layout.channels);
  Normalization<T>::sums(layout, sums.data(), dots.data(), u, c.input<T>(0), shift);
  for (int64_t k = 0; k < layout.channels; ++k) write(k, sums[k], dots[k]);
}

template <class T, bool Mean>
void run_powers(RunContext& c, const ChannelLayout& layout) {
  const double count = Mean ? layout.group_elements() : 1;
  sum_channels<T>(c, layout, c.input<T>(0), nullptr, [&](int64_t k, double sum, double squares) {
    c.output<T>(0)[k] = sum / count;
    c.output<T>(1)[k] = squares / count;
  });
}

template <class T>
constexpr auto& run_sums = run_powers<T, false>;
template <class T>
constexpr auto& run_means = run_powers<T, true>;

void images(Schema& schema) {
  schema.input("X", kFloats, "Images, with any number of spatial axes.").with(order_argument);
}

void sums_images(Schema& schema) {
  schema.with(images).trait(traits::kAlong, "all").plan(plan_sums);
}

OPREG_OPERATOR(ChannelStats)
    .doc("The sum of each channel, and of its squares, over the batch and the pixels.")
    .with(sums_images)
    .output("sum", "One for each channel.")
    .output("sum_of_squares", "One for each channel.")
    .cpu(OPREG_EACH(run_sums, float, double))
    .not_differentiable();

OPREG_OPERATOR(BatchMoments)
    .doc("The mean of each channel, and of its squares, over the batch and the pixels.")
    .with(sums_images)
    .output("mean", "One for each channel.")
    .output("mean_square", "One for each channel. It is not centred.")
    .cpu(OPREG_EACH(run_means, float, double))
    .gradient("BatchMomentsGradient", {"dmean", "dmean_square", "X"}, {"dX"});

ChannelLayout plan_moments_gradient(PlanContext& c) {
  c.set_output(0, c.input(2));
  return plan_layout(c, 2, {0, 1});
}

template <class T>
void run_moments_gradient(RunContext& c, const ChannelLayout& layout) {
  if (layout.size() == 0) return;
  const double count = layout.group_elements();
  const AffineBuffer<T> affine(layout.channels);
  for (int64_t k = 0; k < layout.channels; ++k) {
    affine.set(k, 2 * c.input<T>(1)[k] / count, 0, c.input<T>(0)[k] / count);
  }
  Normalization<T>::affine(layout, c.output<T>(0), c.input<T>(2), affine.map());
}

OPREG_OPERATOR(BatchMomentsGradient)
    .doc("The gradient of BatchMoments.")
    .input("dmean", kFloats, "The gradient of the means.")
    .input("dmean_square", like("dmean"), "The gradient of the mean squares.")
    .input("X", like("dmean"), "The images.")
    .with(order_argument)
    .output("dX", "Shaped like X.")
    .plan(plan_moments_gradient)
    .cpu(OPREG_EACH(run_moments_gradient, float, double));

template <class T>
void run_backprop(RunContext& c, const ChannelLayout& layout) {
  sum_channels(c, layout, c.input<T>(3), c.input<T>(1), [&](int64_t k, double sum, double dot) {
    c.output<T>(0)[k] = dot * c.input<T>(2)[k];
    c.output<T>(1)[k] = sum;
  });
}

OPREG_OPERATOR(ChannelBackpropStats)
    .doc("The gradients of SpatialBN's scale and bias alone.")
    .with(sums_images)
    .input("mean", like("X"), "Each channel's mean.")
    .input("inverse_std", like("X"), "One over each channel's standard deviation.")
    .input("dY", like("X"), "The gradient of SpatialBN's result.")
    .output("dscale", "One for each channel.")
    .output("dbias", "One for each channel.")
    .cpu(OPREG_EACH(run_backprop, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
