// Division by a norm along some axes, and the sum that gradients of normalizations are made of.
#include "core/traits.h"
#include "ops/normalization/grouping.h"

namespace opreg {
namespace {

constexpr double kLeastNorm = 1e-12;

Grouping plan_unit(PlanContext& c) {
  if (c.has_input(1)) c.expect_same_shape(1, 0);
  c.set_output(0, c.input(0));
  return group_along_axes(c, 0);
}

// Calls `kernel(y, x, dy, sums, affine)` with room for each channel's sum and coefficients, then
// applies the coefficients.
template <class T, class Kernel>
void sum_then_map(RunContext& c, const Grouping& grouping, const Kernel& kernel) {
  const ChannelLayout& layout = grouping.layout;
  if (layout.size() == 0) return;
  const int64_t count = layout.batches * layout.channels;
  const Scratch<double> sums(count);
  const AffineBuffer<T> affine(count);
  grouping.run(c.output<T>(0), c.input<T>(0), c.input<T>(1), [&](T* y, const T* x, const T* dy) {
    kernel(y, x, dy, count, sums.data(), affine);
    Normalization<T>::affine(layout, y, x, affine.map(), dy);
  });
}

template <class T>
void run_l2(RunContext& c, const Grouping& grouping) {
  sum_then_map<T>(c, grouping, [&](T*, auto* x, auto*, int64_t count, double* sums, auto& affine) {
    Normalization<T>::sums(grouping.layout, nullptr, sums, x, x);
    for (int64_t i = 0; i < count; ++i) affine.set(i, 1 / std::max(std::sqrt(sums[i]), kLeastNorm));
  });
}

template <class T>
void run_l2_gradient(RunContext& c, const Grouping& grouping) {
  sum_then_map<T>(c, grouping,
                  [&](T*, auto* x, auto* dy, int64_t count, double* sums, auto& affine) {
                    const Scratch<double> dots(count);
                    Normalization<T>::sums(grouping.layout, nullptr, sums, x, x);
                    Normalization<T>::sums(grouping.layout, nullptr, dots.data(), dy, x);
                    for (int64_t i = 0; i < count; ++i) {
                      const double inverse = 1 / std::max(std::sqrt(sums[i]), kLeastNorm);
                      affine.set(i, -dots[i] * inverse * inverse * inverse, 0, 0, inverse);
                    }
                  });
}

template <class T>
void run_l1(RunContext& c, const Grouping& grouping) {
  sum_then_map<T>(
      c, grouping, [&](T* y, auto* x, auto*, int64_t count, double* sums, auto& affine) {
        parallel_for(grouping.layout.size(), grain_for(1), [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) y[i] = std::abs(x[i]);
        });
        Normalization<T>::sums(grouping.layout, sums, nullptr, y, y);
        const double least = std::numeric_limits<T>::min();
        for (int64_t i = 0; i < count; ++i) affine.set(i, 1 / std::max(sums[i], least));
      });
}

void axis_arguments(Schema& s) {
  s.arg("axis", -1, "The axis that a norm is taken along.")
      .optional_arg("axes", ArgType::Ints, "Several axes, in place of `axis`.")
      .plan(plan_unit);
}

OPREG_OPERATOR(Normalize)
    .doc("Divides X by its L2 norm along some axes. Norms below 1e-12 count as 1e-12.")
    .input("X", kFloats, "The data.")
    .output("Y", "Shaped like X.")
    .with(axis_arguments)
    .allow_in_place("X", "Y")
    .trait(traits::kAlong, "axis")
    .cpu(OPREG_EACH(run_l2, float, double))
    .gradient("NormalizeGradient", {"X", "dY"}, {"dX"});

OPREG_OPERATOR(NormalizeGradient)
    .doc("The gradient of Normalize.")
    .input("X", kFloats, "The data.")
    .input("dY", like("X"), "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(axis_arguments)
    .cpu(OPREG_EACH(run_l2_gradient, float, double));

OPREG_OPERATOR(NormalizeL1)
    .doc("Divides X by its L1 norm along some axes. What is all zero stays so.")
    .input("X", kFloats, "The data.")
    .output("Y", "Shaped like X.")
    .with(axis_arguments)
    .trait(traits::kAlong, "axis")
    .cpu(OPREG_EACH(run_l1, float, double));

struct GroupSum {
  Grouping grouping;
  bool average;
};

Grouping chosen_grouping(const PlanContext& c) {
  switch (c.choice_arg("over", {"axes", "row", "channel", "group"})) {
    case 0: return group_along_axes(c, 0);
    case 1: {
      const ChannelLayout rows = group_by_row(c, 0);
      return {{1, 1, rows.batches, rows.channels}};
    }
    case 2: return group_by_channel(c, 0);
    default: return group_by_example(c, 0, c.int_arg("group", 0));
  }
}

GroupSum plan_group_sum(PlanContext& c) {
  c.set_output(0, c.input(0));
  return {chosen_grouping(c), c.bool_arg("average")};
}

template <class T>
void run_group_sum(RunContext& c, const GroupSum& plan) {
  const ChannelLayout& layout = plan.grouping.layout;
  const double divisor = plan.average ? static_cast<double>(layout.group_elements()) : 1;
  sum_then_map<T>(c, plan.grouping,
                  [&](T*, auto* x, auto*, int64_t count, double* sums, auto& affine) {
                    Normalization<T>::sums(layout, sums, nullptr, x, x);
                    for (int64_t first = 0; first < count; first += layout.group_size) {
                      double total = 0;
                      for (int64_t i = 0; i < layout.group_size; ++i) total += sums[first + i];
                      for (int64_t i = 0; i < layout.group_size; ++i)
                        affine.set(first + i, 0, 0, total / divisor);
                    }
                  });
}

OPREG_OPERATOR(GroupSum)
    .doc(
        "Replaces each element with the sum of those that a normalization would group it with. "
        "Second-order gradients are written with it.")
    .input("X", kFloats, "The data.")
    .output("Y", "Shaped like X.")
    .arg("over", "axes",
         "Groups as Normalize does (\"axes\"), or LayerNorm (\"row\"), SpatialBN (\"channel\") or "
         "GroupNorm (\"group\"), by the arguments that those take.")
    .arg("average", 0, "Give the mean instead.")
    .arg("axis", -1, "As in Normalize or LayerNorm.")
    .arg("group", 0, "As in GroupNorm; 0 makes each channel a group.")
    .with(channel_arguments)
    .allow_in_place("X", "Y")
    .trait(traits::kAlong, "group")
    .plan(plan_group_sum)
    .cpu(OPREG_EACH(run_group_sum, float, double))
    .gradient("GroupSum", {"dY"}, {"dX"});

}  // namespace
}  // namespace opreg
