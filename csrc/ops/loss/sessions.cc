// Losses for learning to rank, over the pairs of items within each session.
#include "kernels/elementwise/function.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

constexpr char kScoresDoc[] = "Each item's score, as a vector or a column.";
constexpr char kLengthsDoc[] = "How many consecutive items each session has.";

// Input 0 has the scores. Returns the number of sessions.
int64_t plan_sessions(const PlanContext& c, int per_item, int lengths) {
  const TensorInfo& scores = c.expect_rank(0, 1, 2);
  c.expect_size(0, scores.shape[0]);
  c.expect_size(per_item, scores.size());
  return c.has_input(lengths) ? c.expect_rank(lengths, 1).size() : 1;
}

// Calls `visit(session, first, count)`, threaded. Without lengths there is one session.
template <class Visit>
void for_each_session(const RunContext& c, int input, const Visit& visit) {
  const int64_t items = c.input(0).size();
  const Indices lengths = c.has_input(input) ? c.checked_lengths(input, items) : Indices{&items, 1};
  const Scratch<int64_t> starts(lengths.size + 1);
  segments::accumulate_lengths(starts.data(), lengths);
  const int64_t typical = std::min<int64_t>(items / std::max<int64_t>(lengths.size, 1), 1 << 16);
  parallel_for(lengths.size, grain_for(16 * typical * typical + 8),
               [&](int64_t begin, int64_t end) {
                 for (int64_t s = begin; s < end; ++s) visit(s, starts[s], lengths[s]);
               });
}

// The weighted sum of log(1 + exp(worse score - better score)) over the pairs whose labels differ,
// and its slope for each score. Pairs are collected in tiles, for the vector loops.
template <class T>
struct PairLosses {
  static constexpr int64_t kTile = 256;
  double total = 0;
  int64_t pairs = 0;
  std::vector<double> slopes;

  template <class Weight>
  PairLosses(const T* scores, const double* labels, int64_t count, bool wants_total,
             bool wants_slopes, const Weight& weight_of)
      : slopes(wants_slopes ? count : 0) {
    const Scratch<int64_t> better(kTile + count), worse(kTile + count);
    const Scratch<T> deficits(kTile + count), values(kTile + count);
    for (int64_t i = 0, held = 0; i < count; ++i) {
      for (int64_t j = 0; j < i; ++j) {
        better[held] = j + (labels[i] > labels[j]) * (i - j);
        worse[held] = i + j - better[held];
        deficits[held] = scores[worse[held]] - scores[better[held]];
        held += labels[i] != labels[j];
      }
      if (held < kTile && i + 1 < count) continue;
      const auto apply = [&](Function function) {
        function(dtype_of<T>).run(values.data(), deficits.data(), nullptr, nullptr, held, {});
      };
      if (wants_total) {
        apply(on_floats<fn::Softplus>);
        for (int64_t k = 0; k < held; ++k) total += weight_of(better[k], worse[k]) * values[k];
      }
      if (wants_slopes) {
        apply(on_floats<fn::Sigmoid>);
        for (int64_t k = 0; k < held; ++k) {
          const double slope = weight_of(better[k], worse[k]) * values[k];
          slopes[better[k]] -= slope;
          slopes[worse[k]] += slope;
        }
      }
      pairs += held;
      held = 0;
    }
  }
};

template <bool Gradient>
void plan_pairwise(PlanContext& c) {
  const int64_t sessions = plan_sessions(c, 1, 2 + Gradient);
  if (Gradient) c.expect_size(2, sessions);
  c.set_output(0, c.input(0).dtype, Gradient ? c.input(0).shape : Shape{sessions});
}

template <class T, bool Gradient>
void run_pairwise(RunContext& c) {
  const Tensor labels = segments::as_type(c.input(1), DType::Float64);
  T* out = c.output<T>(0);
  for_each_session(c, 2 + Gradient, [&](int64_t s, int64_t first, int64_t count) {
    const PairLosses<T> losses(c.input<T>(0) + first, labels.data<double>() + first, count,
                               !Gradient, Gradient, [](int64_t, int64_t) { return 1.0; });
    const double share = 1.0 / std::max<int64_t>(losses.pairs, 1);
    if constexpr (Gradient) {
      const double factor = share * c.input<T>(2)[s];
      for (int64_t i = 0; i < count; ++i) out[first + i] = losses.slopes[i] * factor;
    } else {
      out[s] = losses.total * share;
    }
  });
}

template <class T>
constexpr auto& run_pairwise_loss = run_pairwise<T, false>;
template <class T>
constexpr auto& run_pairwise_gradient = run_pairwise<T, true>;

void scores_and_labels(Schema& schema) {
  schema.input("scores", kFloats, kScoresDoc).input("labels", kNumbers, "Each item's relevance.");
}

OPREG_OPERATOR(PairWiseLoss)
    .doc(
        "RankNet's loss: the mean of `log(1 + exp(worse score - better score))` over each "
        "session's pairs of items whose labels differ.")
    .with(scores_and_labels)
    .optional_input("lengths", kIndices, kLengthsDoc)
    .output("loss", "One for each session. Without `lengths` there is one session.")
    .plan(plan_pairwise<false>)
    .cpu(OPREG_EACH(run_pairwise_loss, float, double))
    .gradient("PairWiseLossGradient", {"scores", "labels", "dloss", "lengths"}, {"dscores"});

OPREG_OPERATOR(PairWiseLossGradient)
    .doc("The gradient of PairWiseLoss.")
    .with(scores_and_labels)
    .input("dloss", like("scores"), "The gradient of the loss.")
    .optional_input("lengths", kIndices, kLengthsDoc)
    .output("dscores", "Shaped like the scores.")
    .plan(plan_pairwise<true>)
    .cpu(OPREG_EACH(run_pairwise_gradient, float, double))
    .not_differentiable();

struct Ndcg {
  bool as_loss, normalized, exponential;
};

Ndcg plan_lambda_rank(PlanContext& c) {
  c.set_output(0, c.input(0).dtype, {plan_sessions(c, 1, 2)});
  c.set_output(1, c.input(0));
  const bool as_loss = c.bool_arg("use_ndcg_as_loss");
  return {as_loss, c.bool_arg("use_idcg_normalization"), !as_loss || c.bool_arg("use_exp_gain")};
}

// 1 / log2(2 + rank) for each item, ranked from the highest key. The earlier wins a tie.
std::vector<double> discounts(const double* keys, int64_t count) {
  std::vector<std::pair<double, int64_t>> order(count);
  for (int64_t i = 0; i < count; ++i) order[i] = {std::isnan(keys[i]) ? -INFINITY : -keys[i], i};
  std::sort(order.begin(), order.end());
  std::vector<double> found(count);
  for (int64_t rank = 0; rank < count; ++rank) found[order[rank].second] = 1 / std::log2(2 + rank);
  return found;
}

template <class T>
void run_lambda_rank(RunContext& c, const Ndcg& plan) {
  const Tensor all_scores = segments::as_type(c.input(0), DType::Float64);
  const Tensor all_labels = segments::as_type(c.input(1), DType::Float64);
  for_each_session(c, 2, [&](int64_t s, int64_t first, int64_t count) {
    const double* labels = all_labels.data<double>() + first;
    const std::vector<double> best = discounts(labels, count);
    const std::vector<double> actual = discounts(all_scores.data<double>() + first, count);
    std::vector<double> gains(labels, labels + count);
    for (double& gain : gains) gain = plan.exponential ? std::exp2(gain) : gain;
    double ideal = 0, shortfall = 0, relevance = 0;
    for (int64_t i = 0; i < count; ++i) {
      ideal += gains[i] * best[i];
      shortfall += gains[i] * (best[i] - actual[i]);
      relevance += std::abs(labels[i]);
    }
    const PairLosses<T> losses(c.input<T>(0) + first, labels, count, !plan.as_loss, true,
                               [&](int64_t i, int64_t j) {
                                 return std::abs((gains[i] - gains[j]) * (actual[i] - actual[j]));
                               });
    const double factor = relevance < 1e-6 ? 0 : plan.normalized ? 1 / std::max(ideal, 1e-5) : 1;
    // Caffe2 counts each pair twice in the loss, and once in the lambdas.
    c.output<T>(0)[s] = factor * (plan.as_loss ? shortfall : 2 * losses.total);
    for (int64_t i = 0; i < count; ++i) c.output<T>(1)[first + i] = factor * losses.slopes[i];
  });
}

OPREG_OPERATOR(LambdaRankNdcg)
    .doc(
        "LambdaRank: pairs count by how much swapping them would change the session's NDCG. The "
        "lambdas stand in for the gradient of the loss.")
    .with(scores_and_labels)
    .input("lengths", kIndices, kLengthsDoc)
    .output("loss", "One for each session.")
    .output("lambdas", "Shaped like the scores.")
    .arg("use_ndcg_as_loss", 0, "Whether to report 1 - NDCG, and not the sum over the pairs.")
    .arg("use_idcg_normalization", 1, "Whether to divide by the session's best possible DCG.")
    .arg("use_exp_gain", 1, "With `use_ndcg_as_loss`, 0 makes the gain the label, not 2 ** label.")
    .plan(plan_lambda_rank)
    .cpu(OPREG_EACH(run_lambda_rank, float, double))
    .gradient("LambdaRankNdcgGradient", {"scores", "lengths", "lambdas", "dloss"}, {"dscores"});

void plan_lambdas(PlanContext& c) {
  c.expect_size(3, plan_sessions(c, 2, 1));
  c.set_output(0, c.input(0));
}

template <class T>
void run_lambdas(RunContext& c) {
  const T *lambdas = c.input<T>(2), *dloss = c.input<T>(3);
  T* out = c.output<T>(0);
  for_each_session(c, 1, [&](int64_t s, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; ++i) out[i] = lambdas[i] * dloss[s];
  });
}

OPREG_OPERATOR(LambdaRankNdcgGradient)
    .doc("The gradient of LambdaRankNdcg.")
    .input("scores", kFloats, kScoresDoc)
    .input("lengths", kIndices, kLengthsDoc)
    .input("lambdas", like("scores"), "What LambdaRankNdcg gave.")
    .input("dloss", like("scores"), "The gradient of the loss.")
    .output("dscores", "Shaped like the scores.")
    .plan(plan_lambdas)
    .cpu(OPREG_EACH(run_lambdas, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
