// Losses that set pairs of examples against each other, and the sampling of such examples.
#include "core/operator.h"

namespace opreg {
namespace {

// Every input has as many elements as the first, and every output is shaped like it.
double plan_hinge(PlanContext& c) {
  for (int i = 1; i < c.num_inputs(); ++i) c.expect_size(i, c.input(0).size());
  for (int j = 0; j < c.num_outputs(); ++j) c.set_output(j, c.input(0));
  return c.float_arg("margin");
}

// Calls `visit(i, label, excess)`, where the loss is max(excess, 0).
template <class T, class Visit>
void for_each_ranked_pair(RunContext& c, double margin, Visit visit) {
  const T *first = c.input<T>(0), *second = c.input<T>(1);
  const Indices labels = c.indices(2);
  for (int64_t i = 0; i < labels.size; ++i) {
    const auto label = static_cast<T>(labels[i]);
    visit(i, label, static_cast<T>(margin) - label * (first[i] - second[i]));
  }
}

template <class T>
void run_ranking(RunContext& c, const double& margin) {
  T* loss = c.output<T>(0);
  for_each_ranked_pair<T>(c, margin,
                          [&](int64_t i, T, T excess) { loss[i] = std::max(excess, T{0}); });
}

template <class T>
void run_ranking_gradient(RunContext& c, const double& margin) {
  const T* dloss = c.input<T>(3);
  T *dfirst = c.output<T>(0), *dsecond = c.output<T>(1);
  for_each_ranked_pair<T>(c, margin, [&](int64_t i, T label, T excess) {
    const T slope = excess >= 0 ? label * dloss[i] : 0;
    if (dfirst) dfirst[i] = -slope;
    if (dsecond) dsecond[i] = slope;
  });
}

void ranking(Schema& s) {
  s.input("X1", kFloats, "The first item's scores.")
      .input("X2", like("X1"), "The second item's scores.")
      .input("Y", kIndices, "1 where the first item should rank higher, and -1 where the second.")
      .arg("margin", 1.0, "The lead beyond which there is no loss.")
      .plan(plan_hinge);
}

OPREG_OPERATOR(MarginRankingCriterion)
    .doc("max(0, margin - Y (X1 - X2)), element by element.")
    .with(ranking)
    .output("loss", "Shaped like X1.")
    .cpu(OPREG_EACH(run_ranking, float, double))
    .gradient("MarginRankingCriterionGradient", {"X1", "X2", "Y", "dloss"}, {"dX1", "dX2"});

OPREG_OPERATOR(MarginRankingCriterionGradient)
    .doc("The gradient of MarginRankingCriterion.")
    .with(ranking)
    .input("dloss", like("X1"), "The gradient of the loss.")
    .output("dX1", "The gradient of X1.")
    .optional_output("dX2", "The gradient of X2.")
    .cpu(OPREG_EACH(run_ranking_gradient, float, double));

template <class T>
void run_embedding(RunContext& c, const double& margin) {
  const T* similarity = c.input<T>(0);
  const Indices labels = c.indices(1);
  T* loss = c.output<T>(0);
  for (int64_t i = 0; i < labels.size; ++i) {
    const T excess = similarity[i] - static_cast<T>(margin);
    loss[i] = labels[i] == 1 ? 1 - similarity[i] : std::max(excess, T{0});
  }
}

template <class T>
void run_embedding_gradient(RunContext& c, const double& margin) {
  const T *similarity = c.input<T>(0), *dloss = c.input<T>(2);
  const Indices labels = c.indices(1);
  T* gradient = c.output<T>(0);
  for (int64_t i = 0; i < labels.size; ++i) {
    const bool active = similarity[i] >= static_cast<T>(margin);
    gradient[i] = labels[i] == 1 ? -dloss[i] : active ? dloss[i] : 0;
  }
}

void embedding(Schema& s) {
  s.input("S", kFloats, "Cosine similarities.")
      .input("Y", kIndices, "1 for a pair that belongs together, and -1 for one that does not.")
      .arg("margin", 0.0, "The similarity below which an unrelated pair has no loss.")
      .plan(plan_hinge);
}

OPREG_OPERATOR(CosineEmbeddingCriterion)
    .doc("1 - S where Y is 1, and max(0, S - margin) elsewhere.")
    .with(embedding)
    .output("loss", "Shaped like S.")
    .cpu(OPREG_EACH(run_embedding, float, double))
    .gradient("CosineEmbeddingCriterionGradient", {"S", "Y", "dloss"}, {"dS"});

OPREG_OPERATOR(CosineEmbeddingCriterionGradient)
    .doc("The gradient of CosineEmbeddingCriterion.")
    .with(embedding)
    .input("dloss", like("S"), "The gradient of the loss.")
    .output("dS", "The gradient of S.")
    .cpu(OPREG_EACH(run_embedding_gradient, float, double));

int64_t plan_negatives(PlanContext& c) {
  const TensorInfo& labels = c.expect_rank(0, 1);
  OPREG_CHECK(c.expect_rank(1, 1).size() > 0, c.input_name(1), " is empty");
  const int64_t width = checked_add(c.int_arg("count", 0), 1);
  c.set_output(0, DType::Int64, {labels.size(), width});
  c.dispatch_on(c.input(1).dtype);
  return width;
}

template <class T>
void run_negatives(RunContext& c, const int64_t& width) {
  const int64_t classes = c.input(1).size();
  const Indices labels = c.checked_indices(0, classes);
  const T* cumulative = c.input<T>(1);
  const double total = cumulative[classes - 1];
  OPREG_CHECK(total > 0 && std::isfinite(total), c.input_name(1),
              " must end with a positive, finite total, got ", total);
  const RandomStream random = c.random();
  int64_t* samples = c.output<int64_t>(0);
  parallel_for(labels.size * width, grain_for(64), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      // Leaving out the total keeps the result in range, whatever the other values are.
      const T* drawn =
          std::upper_bound(cumulative, cumulative + classes - 1, random.uniform(i) * total);
      samples[i] = i % width == 0 ? labels[i / width] : drawn - cumulative;
    }
  });
}

OPREG_OPERATOR(SampleNegatives)
    .doc("Follows each label with classes drawn with replacement, for `brew.negative_sampling`.")
    .input("labels", kIndices, "The true classes, [examples].")
    .input("cumulative", DType::Float32 | DType::Float64,
           "The running sum of the classes' weights, [classes].")
    .output("samples", "int64, [examples, 1 + count].")
    .arg("count", 5, "How many classes to draw for each example.")
    .effect(Effect::Random)
    .plan(plan_negatives)
    .cpu(OPREG_EACH(run_negatives, float, double))
    .zero_gradient();

}  // namespace
}  // namespace opreg
