// The share of predictions that are right.
#include <atomic>

#include "core/operator.h"

namespace opreg {
namespace {

// NaN if nothing was counted.
float share(int64_t part, int64_t whole) {
  return static_cast<float>(static_cast<double>(part) / static_cast<double>(whole));
}

int64_t plan_accuracy(PlanContext& c) {
  c.expect_size(1, c.expect_rank(0, 2).shape[0]);
  c.set_output(0, DType::Float32, {});
  return c.int_arg("top_k", 1);
}

template <class T>
void run_accuracy(RunContext& c, const int64_t& top_k) {
  const int64_t classes = c.input(0).shape()[1];
  const Indices labels = c.checked_indices(1, classes);
  const T* predictions = c.input<T>(0);
  std::atomic<int64_t> correct{0};
  parallel_for(labels.size, grain_for(2 * classes), [&](int64_t begin, int64_t end) {
    int64_t found = 0;
    for (int64_t row = begin; row < end; ++row) {
      const T* scores = predictions + row * classes;
      const int64_t label = labels[row];
      const T score = scores[label];
      int64_t ahead = 0;
      for (int64_t i = 0; i < label; ++i) ahead += scores[i] >= score;
      for (int64_t i = label + 1; i < classes; ++i) ahead += scores[i] > score;
      found += ahead < top_k && !std::isnan(score);
    }
    correct += found;
  });
  *c.output<float>(0) = share(correct, labels.size);
}

OPREG_OPERATOR(Accuracy)
    .doc(
        "The share of examples whose label is among the `top_k` highest scores. The earlier class "
        "wins a tie, and a score of NaN is never right.")
    .input("predictions", kFloats, "Scores, [examples, classes].")
    .input("labels", kIndices, "Each example's class.")
    .output("accuracy", "A float32 scalar.")
    .arg("top_k", 1, "How many of the highest scores count.")
    .plan(plan_accuracy)
    .cpu(OPREG_EACH(run_accuracy, float, double))
    .zero_gradient();

double plan_binary_accuracy(PlanContext& c) {
  c.expect_size(1, c.input(0).size());
  c.set_output(0, DType::Float32, {});
  return c.float_arg("threshold");
}

template <class T>
void run_binary_accuracy(RunContext& c, const double& threshold) {
  const T* scores = c.input<T>(0);
  const Tensor& given = c.input(1);
  const Scratch<double> labels(given.size());
  convert_elements(DType::Float64, labels.data(), given.dtype(), given.raw(), given.size());
  int64_t correct = 0, counted = 0;
  for (int64_t i = 0; i < given.size(); ++i) {
    if (labels[i] == -1) continue;
    OPREG_CHECK(labels[i] == 0 || labels[i] == 1, c.input_name(1), " has ", labels[i],
                " at position ", i, ", but a label must be 0, 1 or -1");
    correct += labels[i] == 1 ? scores[i] >= threshold : scores[i] < threshold;
    ++counted;
  }
  *c.output<float>(0) = share(correct, counted);
}

OPREG_OPERATOR(BinaryAccuracy)
    .doc("The share of scores that lie on their label's side of a threshold.")
    .input("predictions", kFloats, "Scores, of any shape.")
    .input("labels", kPlain, "0 or 1 for each score, or -1 to leave it out.")
    .output("accuracy", "A float32 scalar.")
    .arg("threshold", 0.0, "The least score that predicts 1: 0 for logits, 0.5 for probabilities.")
    .plan(plan_binary_accuracy)
    .cpu(OPREG_EACH(run_binary_accuracy, float, double))
    .zero_gradient();

}  // namespace
}  // namespace opreg
