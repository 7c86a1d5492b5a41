// Normalizations by the statistics of the whole batch, with running averages for inference.
#include "core/traits.h"
#include "ops/normalization/grouping.h"

namespace opreg {
namespace {

enum Input { kX, kScale, kBias, kMean, kVar, kSums, kSquareSums };
enum Output { kY, kRunningMean, kRunningVar, kSavedMean, kSavedRstd, kRatio, kShift };

struct BatchNorm {
  Grouping grouping;
  double epsilon;
  bool is_test;
  double batches = 1;  // That the given sums cover.
  double momentum = 0, variance_factor = 1;
  double max_ratio = 1, max_shift = 0;

  int64_t channels() const { return grouping.layout.channels; }
  double count() const { return static_cast<double>(grouping.layout.group_elements()); }
};

// Inputs 5 and 6, of the operator and of its gradient, are sums over several batches.
void plan_modes(const PlanContext& c, BatchNorm& plan) {
  const int64_t batches = c.int_arg("num_batches", 1);
  const bool summed = batches > 1 && !plan.is_test;
  OPREG_CHECK(c.has_input(5) == c.has_input(6) && (c.has_input(5) || !summed),
              "sums over num_batches batches take 7 inputs, got ", c.num_inputs());
  plan.batches = summed ? static_cast<double>(batches) : 1;
}

BatchNorm plan_forward(PlanContext& c) {
  BatchNorm plan{group_by_channel(c, kX), epsilon_arg(c), c.bool_arg("is_test")};
  expect_parameters(c, kX, {kScale, kBias, kMean, kVar, kSums, kSquareSums}, plan.channels());
  plan.momentum = c.float_arg("momentum");
  OPREG_CHECK(plan.momentum >= 0 && plan.momentum <= 1, "momentum must be in [0, 1], got ",
              plan.momentum);
  c.set_output(kY, c.input(kX));
  c.set_output(kRunningMean, c.input(kMean));
  c.set_output(kRunningVar, c.input(kVar));
  for (int j = kSavedMean; j < c.num_outputs(); ++j) c.set_output(j, c.input(kScale));
  return plan;
}

void plan_variance(const PlanContext& c, BatchNorm& plan) {
  const double count = plan.count() * plan.batches;
  if (c.bool_arg("unbiased") && count > 1) plan.variance_factor = count / (count - 1);
}

BatchNorm plan_batch_norm(PlanContext& c) {
  BatchNorm plan = plan_forward(c);
  plan_modes(c, plan);
  plan_variance(c, plan);
  OPREG_CHECK(plan.is_test || c.num_outputs() > kRunningVar,
              "training needs outputs for the running mean and variance; for inference, set "
              "is_test=1");
  return plan;
}

// The batch's moments, or those that stand in for them.
template <class T>
struct Moments {
  Scratch<T> mean;
  Scratch<double> variance;

  explicit Moments(const BatchNorm& plan) : mean(plan.channels()), variance(plan.channels()) {}

  // Writes the running and the saved statistics, and so must come after all reading of inputs.
  void publish(RunContext& c, const BatchNorm& plan) const {
    const T *old_mean = c.input<T>(kMean), *old_var = c.input<T>(kVar);
    T *new_mean = c.output<T>(kRunningMean), *new_var = c.output<T>(kRunningVar);
    T *saved_mean = c.output<T>(kSavedMean), *saved_rstd = c.output<T>(kSavedRstd);
    const bool empty = plan.count() == 0;
    const double keep = plan.is_test || empty ? 1 : plan.momentum;
    for (int64_t i = 0; i < plan.channels(); ++i) {
      const double center = empty ? 0 : mean[i], spread = empty ? 0 : variance[i];
      set_if_wanted(new_mean, i, keep * old_mean[i] + (1 - keep) * center);
      set_if_wanted(new_var, i, keep * old_var[i] + (1 - keep) * plan.variance_factor * spread);
      set_if_wanted(saved_mean, i, center);
      set_if_wanted(saved_rstd, i, empty ? 0 : 1 / std::sqrt(spread + plan.epsilon));
    }
  }
};

template <class T>
void run_batch_norm(RunContext& c, const BatchNorm& plan) {
  const ChannelLayout& layout = plan.grouping.layout;
  const T *scale = c.input<T>(kScale), *bias = c.input<T>(kBias);
  const Moments<T> moments(plan);
  plan.grouping.run<T>(c.output<T>(kY), c.input<T>(kX), nullptr, [&](T* y, const T* x, const T*) {
    if (!plan.is_test && plan.batches == 1) {
      return Normalization<T>::forward(
          layout, {y, moments.mean.data(), nullptr, x, scale, bias, plan.epsilon},
          moments.variance.data());
    }
    const T* first = c.input<T>(plan.is_test ? kMean : kSums);
    const T* second = c.input<T>(plan.is_test ? kVar : kSquareSums);
    const double count = plan.is_test ? 1 : plan.count() * plan.batches;
    const AffineBuffer<T> affine(plan.channels());
    for (int64_t i = 0; i < plan.channels(); ++i) {
      const double mean = first[i] / count;
      const double variance = plan.is_test ? second[i] : second[i] / count - mean * mean;
      moments.mean[i] = static_cast<T>(mean);
      moments.variance[i] = variance;
      affine.set(i, scale[i] / std::sqrt(variance + plan.epsilon), mean, bias[i]);
    }
    Normalization<T>::affine(layout, y, x, affine.map());
  });
  if (c.num_outputs() > 1) moments.publish(c, plan);
}

void forward_ports(Schema& s) {
  s.input("X", kFloats, "The data. With halves, the other inputs may be float32.")
      .input("scale", kFloats, "One factor for each channel.")
      .input("bias", kFloats, "One offset for each channel.")
      .input("mean", kFloats, "The running mean.")
      .input("var", kFloats, "The running variance.")
      .output("Y", "Shaped like X.")
      .optional_output("running_mean", "The new running mean, usually in place.")
      .optional_output("running_var", "The new running variance, usually in place.")
      .optional_output("saved_mean", "The batch's mean.")
      .optional_output("saved_rstd", "1 / sqrt(the batch's variance + epsilon).")
      .with(channel_arguments)
      .arg("epsilon", 1e-5, "Added to the variance.")
      .arg("is_test", 0, "Use the running statistics, and leave them as they are.")
      .arg("momentum", 0.9, "The share of the running statistics that is kept.")
      .arg("unbiased", 1, "Whether the running variance takes in n / (n - 1) times the batch's.")
      .allow_in_place("X", "Y")
      .allow_in_place("mean", "running_mean")
      .allow_in_place("var", "running_var");
}

OPREG_OPERATOR(SpatialBN)
    .doc(
        "Batch normalization (Ioffe and Szegedy 2015): scale (X - mean) / sqrt(var + epsilon) + "
        "bias, by each channel's statistics in this batch, or with `is_test` by the running ones.")
    .with(forward_ports)
    .optional_input("sums", kFloats, "Each channel's sum over `num_batches` batches.")
    .optional_input("square_sums", kFloats, "The same for the squares.")
    .arg("num_batches", 1, "Above 1, the statistics come from `sums` and `square_sums`.")
    .ignore_args({"spatial", "consumed_inputs"})
    .trait(traits::kAlong, "batch")
    .trait(traits::kStatistic, "moments")
    .trait(traits::kOrdered)
    .trait(traits::kKeepsSize)
    .plan(plan_batch_norm)
    .cpu(OPREG_EACH(run_batch_norm, float, double));

BatchNorm plan_gradient(PlanContext& c) {
  BatchNorm plan{group_by_channel(c, 0), epsilon_arg(c), c.bool_arg("is_test")};
  plan_modes(c, plan);
  c.expect_same_shape(2, 0);
  expect_parameters(c, 0, {1, 3, 4, 5, 6}, plan.channels());
  c.set_output(0, c.input(0));
  c.set_output(1, c.input(1));
  c.set_output(2, c.input(1));
  return plan;
}

template <class T>
void run_gradient(RunContext& c, const BatchNorm& plan) {
  const ChannelLayout& layout = plan.grouping.layout;
  const T *scale = c.input<T>(1), *mean = c.input<T>(3), *spread = c.input<T>(4);
  T *dscale = c.output<T>(1), *dbias = c.output<T>(2);
  plan.grouping.run(c.output<T>(0), c.input<T>(0), c.input<T>(2), [&](T* dx, auto* x, auto* dy) {
    if (!plan.is_test && plan.batches == 1) {
      return Normalization<T>::backward(layout, {dx, dscale, dbias, dy, x, scale, mean, spread});
    }
    const AffineBuffer<T> affine(plan.channels());
    if (plan.is_test) {
      const Scratch<double> sums(plan.channels()), dots(plan.channels());
      Normalization<T>::sums(layout, sums.data(), dots.data(), dy, x, mean);
      for (int64_t i = 0; i < plan.channels(); ++i) {
        const double rstd = 1 / std::sqrt(spread[i] + plan.epsilon);
        affine.set(i, scale[i] * rstd);
        set_if_wanted(dscale, i, dots[i] * rstd);
        set_if_wanted(dbias, i, sums[i]);
      }
      return Normalization<T>::affine(layout, dx, dy, affine.map());
    }
    const double share = plan.count() > 0 ? 1 / plan.batches : 0;
    for (int64_t i = 0; i < plan.channels(); ++i) {
      const double along = c.input<T>(5)[i] * share, common = c.input<T>(6)[i] * share;
      const double slope = scale[i] * spread[i], step = -slope / std::max(plan.count(), 1.0);
      affine.set(i, step * along * spread[i], mean[i], step * common, slope);
      set_if_wanted(dscale, i, along);
      set_if_wanted(dbias, i, common);
    }
    Normalization<T>::affine(layout, dx, x, affine.map(), dy);
  });
}

OPREG_OPERATOR(SpatialBNGradient)
    .doc("The gradient of SpatialBN.")
    .input("X", kFloats, "The data.")
    .input("scale", kFloats, "One factor for each channel.")
    .input("dY", like("X"), "The gradient of Y.")
    .input("mean", kFloats, "`saved_mean`, or with `is_test` the running mean.")
    .input("spread", kFloats, "`saved_rstd`, or with `is_test` the running variance.")
    .optional_input("dscale_sum", kFloats, "The scale's gradient, summed over `num_batches`.")
    .optional_input("dbias_sum", kFloats, "The same for the bias.")
    .output("dX", "The gradient of X.")
    .optional_output("dscale", "The gradient of the scale.")
    .optional_output("dbias", "The gradient of the bias.")
    .with(channel_arguments)
    .arg("epsilon", 1e-5, "As in SpatialBN.")
    .arg("is_test", 0, "As in SpatialBN.")
    .arg("num_batches", 1, "As in SpatialBN.")
    .ignore_args({"momentum", "spatial", "consumed_inputs"})
    .allow_in_place("dY", "dX")
    .trait(traits::kGradientOf, "SpatialBN")
    .plan(plan_gradient)
    .cpu(OPREG_EACH(run_gradient, float, double));

BatchNorm plan_renorm(PlanContext& c) {
  BatchNorm plan = plan_forward(c);
  plan_variance(c, plan);
  OPREG_CHECK(!plan.is_test || c.num_outputs() <= kRatio, "with is_test there is no r or d");
  plan.max_ratio = c.float_arg("rmax");
  plan.max_shift = c.float_arg("dmax");
  OPREG_CHECK(plan.max_ratio >= 1, "rmax must be at least 1, got ", plan.max_ratio);
  OPREG_CHECK(plan.max_shift >= 0, "dmax must not be negative, got ", plan.max_shift);
  return plan;
}

template <class T>
void run_renorm(RunContext& c, const BatchNorm& plan) {
  if (plan.is_test) return run_batch_norm<T>(c, plan);
  const ChannelLayout& layout = plan.grouping.layout;
  const T *scale = c.input<T>(kScale), *bias = c.input<T>(kBias);
  const T *mean = c.input<T>(kMean), *var = c.input<T>(kVar);
  const Moments<T> batch(plan);
  plan.grouping.run<T>(c.output<T>(kY), c.input<T>(kX), nullptr, [&](T* y, const T* x, const T*) {
    Normalization<T>::forward(layout, {nullptr, batch.mean.data(), nullptr, x, nullptr, nullptr, 0},
                              batch.variance.data());
    const AffineBuffer<T> affine(plan.channels());
    for (int64_t i = 0; i < plan.channels(); ++i) {
      const double own = std::sqrt(batch.variance[i] + plan.epsilon);
      const double running = std::sqrt(var[i] + plan.epsilon);
      const double r = std::clamp(own / running, 1 / plan.max_ratio, plan.max_ratio);
      const double d =
          std::clamp((batch.mean[i] - mean[i]) / running, -plan.max_shift, plan.max_shift);
      affine.set(i, scale[i] * r / own, batch.mean[i], scale[i] * d + bias[i]);
      set_if_wanted(c.output<T>(kRatio), i, r);
      set_if_wanted(c.output<T>(kShift), i, d);
    }
    Normalization<T>::affine(layout, y, x, affine.map());
  });
  batch.publish(c, plan);
}

OPREG_OPERATOR(BatchRenorm)
    .doc(
        "Batch renormalization (Ioffe 2017): X is normalized by the batch's statistics, then "
        "multiplied by r and shifted by d toward what the running ones would give. Gradients "
        "treat r and d as constants. With `is_test` it is SpatialBN.")
    .with(forward_ports)
    .optional_output("r", "The batch's standard deviation over the running one, clipped.")
    .optional_output("d", "The batch's mean, normalized by the running statistics and clipped.")
    .arg("rmax", 1.0, "r stays within [1 / rmax, rmax].")
    .arg("dmax", 0.0, "d stays within [-dmax, dmax].")
    .trait(traits::kAlong, "batch")
    .plan(plan_renorm)
    .cpu(OPREG_EACH(run_renorm, float, double));

}  // namespace
}  // namespace opreg
