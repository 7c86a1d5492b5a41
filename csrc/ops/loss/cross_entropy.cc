// Cross entropies of logits and of probabilities.
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/loss/loss.h"

namespace opreg {
namespace {

// The logits are input `first`, and all later inputs are shaped like them.
RowLoss logistic_rows(const PlanContext& c, int first) {
  const Shape& shape = c.input(first).shape;
  for (int i = first + 1; i < c.num_inputs(); ++i) c.expect_same_shape(i, first);
  const int last = std::max(shape.rank() - 1, 0);
  const int64_t width = shape.product_from(last);
  RowLoss loss{Term::Logistic, shape.product(0, last), width, 1 / static_cast<double>(width)};
  if (!c.schema().find_parameter("log_D_trick")) return loss;
  const bool log_d = c.bool_arg("log_D_trick"), unjoined = c.bool_arg("unjoined_lr_loss");
  OPREG_CHECK(!(log_d && unjoined), "log_D_trick and unjoined_lr_loss cannot both be set");
  loss.term = log_d ? Term::LogD : unjoined ? Term::Unjoined : Term::Logistic;
  return loss;
}

RowLoss plan_logistic(PlanContext& c) {
  const TensorInfo& logits = c.input(0);
  c.set_output(0, logits.dtype, logits.shape.slice(0, std::max(logits.rank() - 1, 0)));
  return logistic_rows(c, 0);
}

RowLoss plan_logistic_gradient(PlanContext& c) {
  const RowLoss loss = logistic_rows(c, 1);
  c.expect_size(0, loss.rows);
  c.set_output(0, c.input(1));
  return loss;
}

template <class T>
void run_rows(RunContext& c, const RowLoss& loss) {
  row_loss(loss, c.output<T>(0), c.input<T>(0), c.input<T>(1), c.input<T>(2));
}

template <class T>
void run_logistic_gradient(RunContext& c, const RowLoss& loss) {
  row_loss_gradient(loss, c.output<T>(0), c.input<T>(0), c.input<T>(1), c.input<T>(2),
                    c.input<T>(3));
}

void logistic_inputs(Schema& s) {
  s.input("logits", kFloats, "Scores before the sigmoid.")
      .input("targets", like("logits"), "Values in [0, 1], shaped like `logits`.");
}

void logistic(Schema& s) {
  s.with(logistic_inputs)
      .output("loss", "The mean over the last dimension.")
      .plan(plan_logistic)
      .trait(traits::kAlong, "back")
      .trait(traits::kStatistic, "mean")
      .cpu(OPREG_EACH(run_rows, float, double));
}

void logistic_gradient(Schema& s) {
  s.input("dloss", kFloats, "The gradient of the loss.")
      .input("logits", like("dloss"), "Scores before the sigmoid.")
      .input("targets", like("dloss"), "Values in [0, 1], shaped like `logits`.")
      .output("dlogits", "The gradient of `logits`.")
      .plan(plan_logistic_gradient)
      .cpu(OPREG_EACH(run_logistic_gradient, float, double));
}

void logistic_variants(Schema& s) {
  s.arg("log_D_trick", 0, "Use (1 - 2 target) log(sigmoid(logit)), as a GAN's generator does.")
      .arg("unjoined_lr_loss", 0,
           "For logs in which each positive example also appears as a negative one, whose loss "
           "it then takes back.");
}

OPREG_OPERATOR(SigmoidCrossEntropyWithLogits)
    .doc("The binary cross entropy between sigmoid(logits) and targets, stable at any logit.")
    .with(logistic)
    .with(logistic_variants)
    .gradient("SigmoidCrossEntropyWithLogitsGradient", {"dloss", "logits", "targets"}, {"dlogits"});

OPREG_OPERATOR(SigmoidCrossEntropyWithLogitsGradient)
    .doc("The gradient of SigmoidCrossEntropyWithLogits.")
    .with(logistic_gradient)
    .with(logistic_variants);

OPREG_OPERATOR(WeightedSigmoidCrossEntropyWithLogits)
    .doc("SigmoidCrossEntropyWithLogits with a weight on each element's loss.")
    .with(logistic)
    .input("weights", like("logits"), "Shaped like `logits`. The mean is not divided by them.")
    .gradient("WeightedSigmoidCrossEntropyWithLogitsGradient",
              {"dloss", "logits", "targets", "weights"}, {"dlogits"});

OPREG_OPERATOR(WeightedSigmoidCrossEntropyWithLogitsGradient)
    .doc("The gradient of WeightedSigmoidCrossEntropyWithLogits.")
    .with(logistic_gradient)
    .input("weights", like("dloss"), "Shaped like `logits`.");

// A vector is one example. The gradient operators are those with a third input.
RowLoss plan_probabilities(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 1);
  const int first = x.rank() > 1;
  const RowLoss loss{Term::CrossEntropy, x.shape.product(0, first), x.shape.product_from(first)};
  if (kIndices.contains(c.input(1).dtype)) {
    c.expect_size(1, loss.rows);
  } else {
    c.expect_same_shape(1, 0);
  }
  if (c.has_input(2)) c.expect_size(2, loss.rows);
  c.set_output(0, x.dtype, c.has_input(2) ? x.shape : Shape{loss.rows});
  return loss;
}

template <class T>
void run_cross_entropy_gradient(RunContext& c, const RowLoss& loss) {
  row_loss_gradient(loss, c.output<T>(0), c.input<T>(2), c.input<T>(0), c.input<T>(1));
}

OPREG_OPERATOR(CrossEntropy)
    .doc("Each example's -sum(label * log(X)). Probabilities below 1e-20 count as 1e-20.")
    .input("X", kFloats, "Probabilities, [examples, classes], or [classes] for one example.")
    .input("label", like("X"), "Target probabilities, shaped like X.")
    .output("Y", "The losses, [examples].")
    .plan(plan_probabilities)
    .cpu(OPREG_EACH(run_rows, float, double))
    .gradient("CrossEntropyGradient", {"X", "label", "dY"}, {"dX"});

OPREG_OPERATOR(CrossEntropyGradient)
    .doc("The gradient of CrossEntropy.")
    .input("X", kFloats, "Probabilities.")
    .input("label", like("X"), "Target probabilities.")
    .input("dY", like("X"), "The gradient of the losses.")
    .output("dX", "The gradient of X.")
    .plan(plan_probabilities)
    .cpu(OPREG_EACH(run_cross_entropy_gradient, float, double));

template <class T>
T floored(T probability) {
  return std::max(probability, static_cast<T>(kLeastProbability));
}

template <class T>
void run_label_cross_entropy(RunContext& c, const RowLoss& loss) {
  const Indices labels = c.checked_indices(1, loss.width);
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  for (int64_t i = 0; i < loss.rows; ++i) y[i] = -std::log(floored(x[i * loss.width + labels[i]]));
}

template <class T>
void run_label_cross_entropy_gradient(RunContext& c, const RowLoss& loss) {
  const Indices labels = c.checked_indices(1, loss.width);
  const T *x = c.input<T>(0), *dy = c.input<T>(2);
  T* dx = c.output<T>(0);
  parallel_for(loss.rows, grain_for(loss.width), [&](int64_t begin, int64_t end) {
    std::fill(dx + begin * loss.width, dx + end * loss.width, T{0});
    for (int64_t i = begin; i < end; ++i) {
      const int64_t at = i * loss.width + labels[i];
      dx[at] = -dy[i] / floored(x[at]);
    }
  });
}

OPREG_OPERATOR(LabelCrossEntropy)
    .doc("Each example's -log(X[label]). Probabilities below 1e-20 count as 1e-20.")
    .input("X", kFloats, "Probabilities, [examples, classes], or [classes] for one example.")
    .input("label", kIndices, "Each example's class.")
    .output("Y", "The losses, [examples].")
    .plan(plan_probabilities)
    .cpu(OPREG_EACH(run_label_cross_entropy, float, double))
    .gradient("LabelCrossEntropyGradient", {"X", "label", "dY"}, {"dX"});

OPREG_OPERATOR(LabelCrossEntropyGradient)
    .doc("The gradient of LabelCrossEntropy.")
    .input("X", kFloats, "Probabilities.")
    .input("label", kIndices, "Each example's class.")
    .input("dY", like("X"), "The gradient of the losses.")
    .output("dX", "The gradient of X.")
    .plan(plan_probabilities)
    .cpu(OPREG_EACH(run_label_cross_entropy_gradient, float, double));

void plan_two_class(PlanContext& c) {
  const TensorInfo& x = c.expect_rank(0, 0, kMaxRank - 1);
  c.set_output(0, x.dtype, x.shape + Shape{2});
}

template <class T>
void run_two_class(RunContext& c) {
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  for (int64_t i = 0, count = c.input(0).size(); i < count; ++i) {
    y[2 * i] = 1 - x[i];
    y[2 * i + 1] = x[i];
  }
}

OPREG_OPERATOR(MakeTwoClass)
    .doc("Turns each probability p into the distribution (1 - p, p), for LabelCrossEntropy.")
    .input("X", kFloats, "Probabilities of class 1.")
    .output("Y", "Shaped like X, with one more dimension of size 2.")
    .plan(plan_two_class)
    .cpu(OPREG_EACH(run_two_class, float, double))
    .gradient("MakeTwoClassGradient", {"dY"}, {"dX"});

void plan_two_class_gradient(PlanContext& c) {
  const TensorInfo& dy = c.expect_min_rank(0, 1);
  c.expect_shape(0, dy.shape.with(dy.rank() - 1, 2));
  c.set_output(0, dy.dtype, dy.shape.erased(dy.rank() - 1));
}

template <class T>
void run_two_class_gradient(RunContext& c) {
  const T* dy = c.input<T>(0);
  T* dx = c.output<T>(0);
  for (int64_t i = 0, count = c.output(0).size(); i < count; ++i) dx[i] = dy[2 * i + 1] - dy[2 * i];
}

OPREG_OPERATOR(MakeTwoClassGradient)
    .doc("The gradient of MakeTwoClass.")
    .input("dY", kFloats, "The gradient of the distributions.")
    .output("dX", "The gradient of the probabilities.")
    .plan(plan_two_class_gradient)
    .cpu(OPREG_EACH(run_two_class_gradient, float, double));

}  // namespace
}  // namespace opreg
