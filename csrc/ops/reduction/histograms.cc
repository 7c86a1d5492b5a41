// How the elements of some tensors are distributed.
#include "core/operator.h"
#include "core/run_state.h"
#include "core/traits.h"

namespace opreg {
namespace {

void pooled_inputs(Schema& schema) {
  schema.same_type_inputs("X", kFloats, "Tensors of any shapes, whose elements are pooled.")
      .trait(traits::kAlong, "all")
      .not_differentiable();
}

// Calls `visit(value)` for every element of every input.
template <class Visit>
void for_each_value(const RunContext& c, bool absolute, const Visit& visit) {
  constexpr int64_t kTile = 1024;
  double tile[kTile];
  for (int i = 0; i < c.num_inputs(); ++i) {
    const Tensor& x = c.input(i);
    for (int64_t at = 0; at < x.size(); at += kTile) {
      const int64_t count = std::min(kTile, x.size() - at);
      convert_elements(DType::Float64, tile, x.dtype(),
                       static_cast<const char*>(x.raw()) + at * element_size(x.dtype()), count);
      for (int64_t k = 0; k < count; ++k) visit(absolute ? std::abs(tile[k]) : tile[k]);
    }
  }
}

// The last of the rising `edges` that is at most `value`, or else the first. It has no branch.
int64_t bin_of(const std::vector<double>& edges, int64_t bins, double value) {
  int64_t first = 0;
  for (uint64_t count = bins; count > 1; count -= count / 2) {
    first += count / 2 * (edges[first + count / 2] <= value);
  }
  return first;
}

std::vector<double> plan_histogram(PlanContext& c) {
  const std::vector<float>& edges = c.floats_arg("bin_edges");
  OPREG_CHECK(edges.size() >= 2, "argument 'bin_edges' needs two edges or more, got ",
              edges.size());
  for (size_t k = 1; k < edges.size(); ++k) {
    OPREG_CHECK(edges[k - 1] < edges[k], "argument 'bin_edges' must rise, but ", edges[k],
                " follows ", edges[k - 1]);
  }
  c.set_output(0, DType::Int64, {static_cast<int64_t>(edges.size()) - 1});
  return {edges.begin(), edges.end()};
}

void run_histogram(RunContext& c, const std::vector<double>& edges) {
  const int64_t bins = c.output(0).size();
  int64_t* counts = c.output<int64_t>(0);
  std::fill_n(counts, bins, 0);
  for_each_value(c, false, [&](double value) {
    counts[bin_of(edges, bins, value)] += value >= edges.front() && value < edges.back();
  });
}

OPREG_OPERATOR(Histogram)
    .doc("Counts the elements from each edge up to, but not at, the next.")
    .with(pooled_inputs)
    .output("counts", "An int64 for each bin.")
    .required_arg("bin_edges", ArgType::Floats, "In rising order.")
    .plan(plan_histogram)
    .cpu(run_histogram);

struct Binning {
  int64_t bins;
  bool logarithmic, absolute;
  double floor;
};

Binning plan_self_binning(PlanContext& c) {
  const Binning plan{c.int_arg("num_bins", 1, INT32_MAX),
                     c.choice_arg("bin_spacing", {"linear", "logarithmic"}) == 1, c.bool_arg("abs"),
                     static_cast<float>(c.float_arg("logspacing_start"))};
  OPREG_CHECK(!plan.logarithmic || (plan.floor > 0 && std::isfinite(plan.floor)),
              "argument 'logspacing_start' must be positive and finite, got ", plan.floor);
  c.set_output(0, c.input(0).dtype, {plan.bins + 1});
  c.set_output(1, DType::Int64, {plan.bins + 1});
  return plan;
}

void run_self_binning(RunContext& c, const Binning& plan) {
  double least = INFINITY, most = -INFINITY;
  for_each_value(c, plan.absolute, [&](double value) {
    OPREG_CHECK(std::isfinite(value), "no bin can hold the value ", value);
    least = std::min(least, value);
    most = std::max(most, value);
  });
  std::vector<double> edges(plan.bins + 1);
  if (least <= most) {
    if (plan.logarithmic) {
      least = std::max(least, plan.floor);
      most = std::max(most, plan.floor);
    }
    const double range = (most - least) * 1.0001;  // The greatest is within the last bin.
    const double growth = plan.logarithmic ? std::log(least + range) - std::log(least) : 0;
    for (int64_t k = 0; k <= plan.bins; ++k) {
      const double share = static_cast<double>(k) / plan.bins;
      edges[k] = plan.logarithmic ? least * std::exp(share * growth) : least + share * range;
    }
  }
  // Counting goes by the edges as they are stored.
  Tensor& stored = c.output(0);
  convert_elements(stored.dtype(), stored.raw(), DType::Float64, edges.data(), stored.size());
  convert_elements(DType::Float64, edges.data(), stored.dtype(), stored.raw(), stored.size());
  int64_t* counts = c.output<int64_t>(1);
  std::fill_n(counts, plan.bins + 1, 0);
  const int64_t bins = least == most ? 1 : plan.bins;
  for_each_value(c, plan.absolute, [&](double value) { ++counts[bin_of(edges, bins, value)]; });
}

OPREG_OPERATOR(SelfBinningHistogram)
    .doc("A histogram whose bins reach from the least element to just past the greatest.")
    .with(pooled_inputs)
    .output("edges", "`num_bins + 1` values.")
    .output("counts", "The int64 count from each edge to the next, and then 0.")
    .required_arg("num_bins", ArgType::Int, "How many bins.")
    .arg("bin_spacing", "linear", "linear or logarithmic.")
    .arg("logspacing_start", 1e-24, "The lowest logarithmic edge. Less than it counts as it.")
    .arg("abs", 0, "Whether to take magnitudes.")
    .plan(plan_self_binning)
    .cpu(run_self_binning);

struct Buckets {
  int64_t count;
  double low, high;
};

Buckets plan_accumulate(PlanContext& c) {
  const Buckets plan{c.int_arg("num_buckets", 1, INT32_MAX), c.float_arg("lower_bound"),
                     c.float_arg("upper_bound")};
  OPREG_CHECK(plan.low < plan.high && std::isfinite(plan.high - plan.low),
              "the bounds must be finite and rise, got ", plan.low, " and ", plan.high);
  for (const int j : {0, 1}) c.set_output(j, DType::Int64, {plan.count + 2});
  return plan;
}

void run_accumulate(RunContext& c, const Buckets& plan) {
  Ints& totals = run_state<Ints>(c);
  totals.resize(plan.count + 2);
  int64_t* counts = c.output<int64_t>(0);
  std::fill_n(counts, totals.size(), 0);
  const double width = (plan.high - plan.low) / plan.count;
  for_each_value(c, false, [&](double value) {
    ++counts[value < plan.low    ? 0
             : value < plan.high ? std::min<int64_t>((value - plan.low) / width + 1, plan.count)
                                 : plan.count + 1];
  });
  for (size_t k = 0; k < totals.size(); ++k) c.output<int64_t>(1)[k] = totals[k] += counts[k];
}

OPREG_OPERATOR(AccumulateHistogram)
    .doc("A histogram of equal buckets, with one more on each side. NaN goes in the last.")
    .input("X", kFloats, "A tensor of any shape.")
    .output("counts", "`num_buckets + 2` int64s.")
    .output("totals", "The same over this and all earlier runs.")
    .arg("lower_bound", 0.0, "Where the equal buckets begin.")
    .arg("upper_bound", 1.0, "Where they end.")
    .arg("num_buckets", 1, "How many there are.")
    .effect(Effect::Stateful)
    .plan(plan_accumulate)
    .cpu(run_accumulate)
    .not_differentiable();

struct Rank {
  int64_t count, position;
  bool absolute;
};

Rank plan_quantile(PlanContext& c) {
  const double share = c.float_arg("quantile");
  OPREG_CHECK(share >= 0 && share <= 1, "argument 'quantile' must be in [0, 1], got ", share);
  int64_t count = 0;
  for (int i = 0; i < c.num_inputs(); ++i) count += c.input(i).size();
  OPREG_CHECK(count > 0, "there are no elements");
  c.set_output(0, c.input(0).dtype, {1});
  // An argument is a float32, and 0.2 of 5 must be 1 although that 0.2 is a little too large.
  const double wanted = std::ceil(share * count * (1 - 0x1p-24));
  return {count, std::max<int64_t>(wanted, 1) - 1, c.bool_arg("abs")};
}

void run_quantile(RunContext& c, const Rank& rank) {
  const Scratch<double> values(rank.count);
  double* end = values.data();
  for_each_value(c, rank.absolute, [&](double value) {
    *end = value;
    end += !std::isnan(value);
  });
  double* found = &values[rank.position];
  if (found < end) std::nth_element(values.data(), found, end);
  const double value = found < end ? *found : NAN;
  convert_elements(c.output(0).dtype(), c.output(0).raw(), DType::Float64, &value, 1);
}

OPREG_OPERATOR(Quantile)
    .doc("The least element that a share of the elements do not exceed. NaN is the greatest.")
    .with(pooled_inputs)
    .output("value", "One element.")
    .required_arg("quantile", ArgType::Float, "The share.")
    .arg("abs", 1, "Whether to take magnitudes.")
    .ignore_args({"tol"})
    .plan(plan_quantile)
    .cpu(run_quantile);

}  // namespace
}  // namespace opreg
