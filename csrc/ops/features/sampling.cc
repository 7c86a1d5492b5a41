// Drawing by weight, and dropping ids at random.
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

// The first position whose running total is over `share` of the whole, so never one without weight.
int32_t draw(const double* totals, int64_t count, double share) {
  return static_cast<int32_t>(
      std::upper_bound(totals, totals + count - 1, share * totals[count - 1]) - totals);
}

void check_totals(const RunContext& c, const double* totals, int64_t count, int64_t first) {
  OPREG_CHECK(count <= INT32_MAX, c.input_name(0), " has too many weights for int32 positions");
  for (int64_t k = 0; k < count; ++k) {
    OPREG_CHECK(totals[k] >= (k ? totals[k - 1] : 0) && std::isfinite(totals[k]), c.input_name(0),
                " gives position ", first + k, " a weight that is negative or not finite");
  }
  OPREG_CHECK(totals[count - 1] > 0, "the weights in ", c.input_name(0), " from position ", first,
              " to ", first + count - 1, " are all zero");
}

void plan_sample(PlanContext& c) {
  const Shape& weights = c.expect_rank(0, 2).shape;
  const Shape drawn{weights[1] > 0 ? weights[0] : 0};
  c.set_output(0, DType::Int32, drawn);
  if (!c.has_output(1)) return;
  c.expect_same_shape(1, 0);
  c.set_output(1, c.input(1).dtype, drawn);
}

void run_sample(RunContext& c) {
  const Tensor& weights = c.input(0);
  const int64_t rows = c.output(0).size(), count = weights.shape()[1];
  const Scratch<double> totals(weights.size());
  convert_elements(DType::Float64, totals.data(), weights.dtype(), weights.raw(), weights.size());
  for (int64_t at = 0; at < weights.size(); at += count) {
    for (int64_t k = at + 1; k < at + count; ++k) totals[k] += totals[k - 1];
    check_totals(c, &totals[at], count, at);
  }
  const RandomStream random = c.random();
  int32_t* drawn = c.output<int32_t>(0);
  for (int64_t r = 0; r < rows; ++r) drawn[r] = draw(&totals[r * count], count, random.uniform(r));
  if (!c.has_output(1)) return;
  RowWriter values(c.output(1));
  for (int64_t r = 0; r < rows; ++r) values.copy(c.input(1), r * count + drawn[r]);
}

OPREG_OPERATOR(WeightedSample)
    .doc("Draws one position in each row, in proportion to its weight.")
    .input("weights", kFloats, "[rows, choices]. With no choices, the results are empty.")
    .optional_input("values", kTensors, "Of the same shape.")
    .output("indices", "An int32 for each row.")
    .optional_output("sampled_values", "The value at each.")
    .effect(Effect::Random)
    .plan(plan_sample)
    .cpu(run_sample)
    .not_differentiable();

void plan_samples(PlanContext& c) {
  OPREG_CHECK(!c.has_input(1) || !c.has_arg("num_samples"),
              "give either `num_samples` or a second input, not both");
  const Shape shape = c.has_input(1) ? c.input(1).shape : Shape{c.int_arg("num_samples", 0)};
  c.set_output(0, DType::Int32, c.expect_rank(0, 1).size() > 0 ? shape : Shape{0});
}

void run_samples(RunContext& c) {
  if (c.output(0).size() == 0) return;
  const Tensor wide = segments::as_type(c.input(0), DType::Float64);
  const double* totals = wide.data<double>();
  check_totals(c, totals, wide.size(), 0);
  const RandomStream random = c.random();
  int32_t* drawn = c.output<int32_t>(0);
  parallel_for(c.output(0).size(), grain_for(64), [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) drawn[i] = draw(totals, wide.size(), random.uniform(i));
  });
}

OPREG_OPERATOR(WeightedMultiSampling)
    .doc("Draws positions with replacement, in proportion to their weights.")
    .input("cumulative", kFloats, "The running sum of the weights. If empty, so is the result.")
    .optional_input("like", kTensors, "Has the shape that is wanted.")
    .output("indices", "int32.")
    .arg("num_samples", 0, "How many to draw, without `like`.")
    .effect(Effect::Random)
    .plan(plan_samples)
    .cpu(run_samples)
    .zero_gradient();

struct Replacement {
  double ratio;
  int64_t id;
};

template <bool Itemwise>
Replacement plan_dropout(PlanContext& c) {
  const double ratio = c.float_arg("ratio");
  OPREG_CHECK(ratio >= 0 && ratio <= 1, "argument 'ratio' must be in [0, 1], got ", ratio);
  const TensorInfo& ids = c.expect_rank(0, 1);
  Itemwise ? c.set_output(0, ids) : c.defer_output(0, ids.dtype);
  c.set_output(1, c.expect_rank(1, 1));
  return {ratio, ids.dtype == DType::Int32 ? c.int_arg("replacement_value", INT32_MIN, INT32_MAX)
                                           : c.int_arg("replacement_value")};
}

template <class T>
void run_list_dropout(RunContext& c, const Replacement& plan) {
  const Indices lengths = c.checked_lengths(1, c.input(0).size());
  const RandomStream random = c.random();
  const auto is_dropped = [&](int64_t e) { return random.uniform(e) < plan.ratio; };
  const Scratch<int64_t> kept(lengths.size);
  int64_t total = 0;
  for (int64_t e = 0; e < lengths.size; ++e) total += kept[e] = is_dropped(e) ? 1 : lengths[e];
  const T* ids = c.input<T>(0);
  T* out = c.allocate_output(0, {total}).data<T>();
  for (int64_t e = 0; e < lengths.size; ids += lengths[e], out += kept[e++]) {
    is_dropped(e) ? std::fill_n(out, 1, static_cast<T>(plan.id)) : std::copy_n(ids, kept[e], out);
  }
  convert_elements(c.output(1).dtype(), c.output(1).raw(), DType::Int64, kept.data(), lengths.size);
}

template <class T>
void run_item_dropout(RunContext& c, const Replacement& plan) {
  const int64_t count = c.input(0).size();
  const Indices lengths = c.checked_lengths(1, count);
  const RandomStream random = c.random();
  const T* ids = c.input<T>(0);
  T* out = c.output<T>(0);
  for (int64_t k = 0; k < count; ++k) {
    const T choices[] = {ids[k], static_cast<T>(plan.id)};
    out[k] = choices[random.uniform(k) < plan.ratio];
  }
  copy_elements(c.output(1).dtype(), c.output(1).raw(), lengths.data, lengths.size);
}

void drops_ids(Schema& schema) {
  schema.input("ids", kIndices, "The lists, one after another.")
      .input("lengths", kIndices, "How many ids each example has.")
      .output("kept_ids", "The new lists.")
      .output("kept_lengths", "Their lengths.")
      .arg("ratio", 0.0, "The probability of a replacement.")
      .arg("replacement_value", 0, "The id that stands for what was dropped.")
      .effect(Effect::Random)
      .zero_gradient();
}

OPREG_OPERATOR(SparseDropoutWithReplacement)
    .doc("Replaces whole lists of ids at random, empty ones too, each with one special id.")
    .with(drops_ids)
    .plan(plan_dropout<false>)
    .cpu(OPREG_EACH(run_list_dropout, int32_t, int64_t));

OPREG_OPERATOR(SparseItemwiseDropoutWithReplacement)
    .doc("Replaces single ids at random with a special one.")
    .with(drops_ids)
    .plan(plan_dropout<true>)
    .cpu(OPREG_EACH(run_item_dropout, int32_t, int64_t));

}  // namespace
}  // namespace opreg
