// Softmax and its mean cross entropy in one step, which stays exact where probabilities underflow.
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/loss/softmax.h"

namespace opreg {
namespace {

constexpr int64_t kIgnored = -1;

struct SoftmaxLoss {
  SoftmaxLayout layout;
  double scale;
  bool soft_labels, by_batch_size, may_ignore;
  bool weighted = false;
};

// The gradient operators take (X, label, [weights,] P, dloss).
template <bool kGradient>
SoftmaxLoss plan_ports(PlanContext& c, SoftmaxLoss plan) {
  const TensorInfo& x = c.input(0);
  const DTypes label_types = plan.soft_labels ? DTypes(x.dtype) : kIndices;
  OPREG_CHECK(label_types.contains(c.input(1).dtype), c.input_name(1), " must be ", label_types,
              plan.soft_labels ? " with" : " without", " label_prob, got ", c.input(1).dtype);
  c.expect_size(1, plan.soft_labels ? x.size() : plan.layout.lanes());
  plan.weighted = c.has_input(kGradient ? 4 : 2);
  if (plan.weighted) c.expect_size(2, plan.layout.lanes());
  c.set_output(0, x);
  if (kGradient) {
    c.expect_same_shape(2 + plan.weighted, 0);
    c.expect_size(3 + plan.weighted, 1);
  } else {
    c.set_output(1, x.dtype, {});
  }
  return plan;
}

template <bool kGradient>
SoftmaxLoss plan_rows(PlanContext& c) {
  const Shape& shape = c.input(0).shape;
  const int axis = c.axis_arg("axis", shape.rank());
  return plan_ports<kGradient>(c, {{shape.product(0, axis), shape.product_from(axis), 1},
                                   c.float_arg("scale"),
                                   c.bool_arg("label_prob"),
                                   c.bool_arg("average_by_batch_size"),
                                   false});
}

template <bool kGradient>
SoftmaxLoss plan_spatial(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(0, 2).shape;
  c.choice_arg("order", {"NCHW"});
  return plan_ports<kGradient>(
      c, {{shape[0], shape[1], shape.product_from(2)}, c.float_arg("scale"), false, false, true});
}

// The checked labels, and what each lane's loss is multiplied by.
template <class T>
class Targets {
 public:
  Indices labels;
  const T* distributions = nullptr;

  Targets(RunContext& c, const SoftmaxLoss& plan)
      : weights_(plan.weighted ? c.input<T>(2) : nullptr) {
    const int64_t lanes = plan.layout.lanes(), classes = plan.layout.classes;
    OPREG_CHECK(classes > 0 || lanes == 0, c.input_name(0), " has no classes");
    if (plan.soft_labels) {
      distributions = c.input<T>(1);
    } else {
      labels = c.indices(1);
    }
    double total = 0;
    for (int64_t i = 0; i < lanes; ++i) {
      if (!distributions) {
        if (plan.may_ignore && labels[i] == kIgnored) continue;
        OPREG_CHECK(labels[i] >= 0 && labels[i] < classes, c.input_name(1), " has ", labels[i],
                    " at position ", i, ", which is out of the range [0, ", classes, ")");
      }
      total += weights_ && !plan.by_batch_size ? weights_[i] : 1;
    }
    factor_ = total != 0 ? plan.scale / total : 0;
  }

  bool ignored(int64_t lane) const { return !distributions && labels[lane] == kIgnored; }
  double share(int64_t lane) const {
    return ignored(lane) ? 0 : weights_ ? weights_[lane] * factor_ : factor_;
  }

 private:
  const T* weights_;
  double factor_;
};

template <class T>
void check_distributions(RunContext& c, const SoftmaxLayout& layout, const T* distributions) {
  parallel_for(layout.outer, grain_for(4 * layout.classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      double total = 0;
      bool negative = false;
      for (int64_t i = row * layout.classes; i < (row + 1) * layout.classes; ++i) {
        total += distributions[i];
        negative |= distributions[i] < 0;
      }
      // Loose enough for bfloat16.
      OPREG_CHECK(!negative && std::abs(total - 1) < 0.01, "with label_prob, each row of ",
                  c.input_name(1), " must be probabilities that sum to 1, but row ", row,
                  negative ? " has a negative value and" : "", " sums to ", total);
    }
  });
}

template <class T>
void run_loss(RunContext& c, const SoftmaxLoss& plan) {
  const SoftmaxLayout& layout = plan.layout;
  const Targets<T> targets(c, plan);
  if (plan.soft_labels) check_distributions(c, layout, targets.distributions);
  const T* x = c.input<T>(0);
  const Scratch<double> losses(layout.lanes());
  softmax(layout, c.output<T>(0), x, losses.data());
  const int64_t grain = grain_for(plan.soft_labels ? 4 * layout.classes : 16);
  parallel_for(layout.lanes(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t lane = begin; lane < end; ++lane) {
      const int64_t start = layout.start(lane);
      double loss = 0;
      if (plan.soft_labels) {
        for (int64_t i = start; i < start + layout.classes; ++i) {
          // A score of -inf is how a class is masked.
          if (targets.distributions[i] > 0)
            loss += targets.distributions[i] * (losses[lane] - x[i]);
        }
      } else if (!targets.ignored(lane)) {
        loss = losses[lane] - x[start + targets.labels[lane] * layout.inner];
      }
      losses[lane] = loss * targets.share(lane);
    }
  });
  double total = 0;
  for (int64_t lane = 0; lane < layout.lanes(); ++lane) total += losses[lane];
  *c.output<T>(1) = static_cast<T>(total);
}

template <class T>
void run_loss_gradient(RunContext& c, const SoftmaxLoss& plan) {
  const int64_t classes = plan.layout.classes, inner = plan.layout.inner;
  const Targets<T> targets(c, plan);
  if (plan.layout.lanes() == 0) return;
  const T* p = c.input<T>(2 + plan.weighted);
  const double seed = c.scalar(3 + plan.weighted);
  T* dx = c.output<T>(0);
  parallel_for(plan.layout.outer, grain_for(classes * inner), [&](int64_t begin, int64_t end) {
    const Scratch<T> shares(inner);
    for (int64_t n = begin; n < end; ++n) {
      const int64_t first = n * classes * inner, last = first + classes * inner;
      for (int64_t i = 0; i < inner; ++i)
        shares[i] = static_cast<T>(seed * targets.share(n * inner + i));
      const T share = shares[0];
      if (plan.soft_labels) {
        for (int64_t i = first; i < last; ++i) dx[i] = (p[i] - targets.distributions[i]) * share;
        continue;
      }
      if (inner == 1) {
        for (int64_t i = first; i < last; ++i) dx[i] = p[i] * share;
      } else {
        for (int64_t at = first; at < last; at += inner) {
          for (int64_t i = 0; i < inner; ++i) dx[at + i] = p[at + i] * shares[i];
        }
      }
      for (int64_t i = 0; i < inner; ++i) {
        if (targets.ignored(n * inner + i)) continue;
        const int64_t at = first + targets.labels[n * inner + i] * inner + i;
        dx[at] = (p[at] - 1) * shares[i];
      }
    }
  });
}

void forward(Schema& s) {
  s.optional_input("weights", like("X"), "One for each label. The mean is divided by their sum.")
      .output("P", "The probabilities, shaped like X.")
      .output("loss", "A scalar, which is 0 if the weights add up to 0.")
      .trait(traits::kAlong, "all")
      .trait(traits::kStatistic, "weighted_mean")
      .cpu(OPREG_EACH(run_loss, float, double));
}

void backward(Schema& s) {
  s.input("X", kFloats, "Gives the shape.")
      .input("label", kIndices | kFloats, "As in the forward pass.")
      .input("weights_or_P", like("X"), "The weights if there were any, else the probabilities.")
      .input("P_or_dloss", like("X"), "The probabilities after weights, else the loss's gradient.")
      .optional_input("dloss", like("X"), "The loss's gradient, if there were weights.")
      .output("dX", "The gradient of the scores.")
      .cpu(OPREG_EACH(run_loss_gradient, float, double));
}

void row_arguments(Schema& s) {
  s.arg("axis", 1, "First dimension of the classes.")
      .arg("scale", 1.0, "Multiplies the loss.")
      .arg("label_prob", 0, "Whether `label` holds probabilities.")
      .arg("average_by_batch_size", 0, "Divide by the number of examples, whatever the weights.")
      .ignore_args({"only_loss"});
}

void spatial_arguments(Schema& s) {
  s.arg("scale", 1.0, "Multiplies the loss.").arg("order", "NCHW", "Only \"NCHW\".");
}

OPREG_OPERATOR(SoftmaxWithLoss)
    .doc("Softmax, and the mean cross entropy of its result with the labels.")
    .input("X", kFloats, "Scores.")
    .input("label", kIndices | kFloats,
           "Each example's class, or with `label_prob` a distribution shaped like X.")
    .with(forward)
    .with(row_arguments)
    .plan(plan_rows<false>);

OPREG_OPERATOR(SoftmaxWithLossGradient)
    .doc("The gradient of SoftmaxWithLoss.")
    .with(backward)
    .with(row_arguments)
    .trait(traits::kGradientOf, "SoftmaxWithLoss")
    .plan(plan_rows<true>);

OPREG_OPERATOR(SpatialSoftmaxWithLoss)
    .doc("SoftmaxWithLoss over the channels at each position of an image.")
    .input("X", kFloats, "Scores, [examples, classes, ...].")
    .input("label", kIndices, "The class at each position, [examples, ...], or -1 to leave it out.")
    .with(forward)
    .with(spatial_arguments)
    .plan(plan_spatial<false>);

OPREG_OPERATOR(SpatialSoftmaxWithLossGradient)
    .doc("The gradient of SpatialSoftmaxWithLoss.")
    .with(backward)
    .with(spatial_arguments)
    .trait(traits::kGradientOf, "SpatialSoftmaxWithLoss")
    .plan(plan_spatial<true>);

}  // namespace
}  // namespace opreg
