// Measures of predictions, class by class or as a whole.
#include "core/run_state.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

void plan_class_accuracy(PlanContext& c) {
  const Shape& scores = c.expect_rank(0, 2).shape;
  c.expect_size(1, scores[0]);
  c.set_output(0, DType::Float32, {scores[1]});
  c.set_output(1, DType::Int32, {scores[1]});
}

template <class T>
void run_class_accuracy(RunContext& c) {
  const int64_t classes = c.output(0).size();
  const Indices labels = c.checked_indices(1, classes);
  Ints right(classes);
  int32_t* amounts = c.output<int32_t>(1);
  std::fill_n(amounts, classes, 0);
  const T* scores = c.input<T>(0);
  for (int64_t e = 0; e < labels.size; ++e, scores += classes) {
    const T* best = std::max_element(scores, scores + classes);
    right[labels[e]] += best == scores + labels[e] && !std::isnan(*best);
    ++amounts[labels[e]];
  }
  for (int64_t k = 0; k < classes; ++k) {
    c.output<float>(0)[k] = static_cast<double>(right[k]) / std::max(amounts[k], 1);
  }
}

OPREG_OPERATOR(MultiClassAccuracy)
    .doc("Accuracy, for the examples of each class. A class without examples gets 0.")
    .input("predictions", kFloats, "Scores, [examples, classes].")
    .input("labels", kIndices, "Each example's class.")
    .output("accuracies", "A float32 for each class.")
    .output("amounts", "How many examples each has, as int32.")
    .plan(plan_class_accuracy)
    .cpu(OPREG_EACH(run_class_accuracy, float, double))
    .not_differentiable();

template <class T>
void run_perplexity(RunContext& c) {
  const T* probabilities = c.input<T>(0);
  const int64_t count = c.input(0).size();
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum -= std::log(probabilities[i]);
  *c.output<T>(0) = std::exp(sum / std::max<int64_t>(count, 1));
}

OPREG_OPERATOR(Perplexity)
    .doc("One over the geometric mean of some probabilities.")
    .input("probabilities", kFloats, "What the model gave to each right answer.")
    .output("perplexity", "A scalar.")
    .plan(+[](PlanContext& c) { c.set_output(0, c.input(0).dtype, {}); })
    .cpu(OPREG_EACH(run_perplexity, float, double))
    .not_differentiable();

// The latest predictions, oldest first.
struct Window {
  struct Prediction {
    double score;
    bool positive;
  };
  int64_t classes;
  std::vector<Prediction> cells;
};

int64_t plan_average_precision(PlanContext& c) {
  c.set_output(0, DType::Float32, {c.expect_rank(0, 2).shape[1]});
  c.expect_same_shape(1, 0);
  return c.int_arg("buffer_size", 1);
}

void run_average_precision(RunContext& c, const int64_t& most) {
  Window& window = run_state<Window>(c);
  auto& cells = window.cells;
  const int64_t classes = c.output(0).size();
  OPREG_CHECK(cells.empty() || classes == window.classes, "earlier runs had ", window.classes,
              " classes, but ", c.input_name(0), " has ", classes);
  if (classes == 0) return;
  const Tensor scores = segments::as_type(c.input(0), DType::Float64);
  const Indices labels = c.checked_indices(1, 2);
  window.classes = classes;
  for (int64_t i = 0; i < labels.size; ++i)
    cells.push_back({scores.data<double>()[i], labels[i] == 1});
  const int64_t rows = std::min<int64_t>(cells.size() / classes, most);
  cells.erase(cells.begin(), cells.end() - rows * classes);

  std::vector<std::pair<double, int64_t>> order(rows);
  for (int64_t k = 0; k < classes; ++k) {
    for (int64_t r = 0, at = k; r < rows; ++r, at += classes) {
      order[r] = {std::isnan(cells[at].score) ? INFINITY : -cells[at].score, at};
    }
    std::sort(order.begin(), order.end());
    double found = 0, precisions = 0;
    for (int64_t rank = 0; rank < rows; ++rank) {
      if (cells[order[rank].second].positive) precisions += ++found / (rank + 1);
    }
    c.output<float>(0)[k] = precisions / std::max(found, 1.0);
  }
}

OPREG_OPERATOR(APMeter)
    .doc("Each class's average precision, over the latest examples of this and earlier runs.")
    .input("predictions", kFloats, "Scores, [examples, classes].")
    .input("labels", kIndices, "0 or 1 for each score.")
    .output("average_precision", "A float32 for each class.")
    .arg("buffer_size", 1000, "How many examples to remember.")
    .effect(Effect::Stateful)
    .plan(plan_average_precision)
    .cpu(run_average_precision)
    .not_differentiable();

}  // namespace
}  // namespace opreg
