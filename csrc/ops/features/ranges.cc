// Gathering the runs of rows that (start, length) pairs name.
#include <numeric>

#include "core/run_state.h"
#include "ops/common/row_writer.h"

namespace opreg {
namespace {

void range_inputs(Schema& schema) {
  schema.input("data", kTensors, "The rows.")
      .input("ranges", kIndices, "[examples, features, 2]: a start and a length for each.")
      .zero_gradient();
}

const Shape& expect_ranges(const PlanContext& c) {
  c.expect_min_rank(0, 1);
  const Shape& shape = c.expect_rank(1, 3).shape;
  c.expect_shape(1, shape.with(2, 2));
  return shape;
}

// An empty range may start anywhere.
void check_range(const RunContext& c, Indices ranges, int64_t r) {
  const int64_t start = ranges[2 * r], length = ranges[2 * r + 1], rows = c.input(0).shape()[0];
  OPREG_CHECK(length == 0 || (start >= 0 && length > 0 && length <= rows - start), "range ", r,
              " of ", c.input_name(1), " starts at ", start, " and has length ", length, ", but ",
              c.input_name(0), " has ", rows, " rows");
}

void plan_gather(PlanContext& c) {
  c.set_output(1, DType::Int32, {expect_ranges(c)[0]});
  c.defer_output(0, c.input(0).dtype);
}

void run_gather(RunContext& c) {
  const Tensor& data = c.input(0);
  const Indices ranges = c.indices(1);
  int64_t total = 0;
  for (int64_t r = 0; r < ranges.size / 2; ++r) {
    check_range(c, ranges, r);
    total += ranges[2 * r + 1];
    OPREG_CHECK(total <= INT32_MAX, "the ranges are too long for int32 lengths");
  }
  RowWriter rows(c.allocate_output(0, data.shape().with(0, total)), data.shape().product_from(1));
  int32_t* lengths = c.output<int32_t>(1);
  const int64_t examples = c.output(1).size(), features = c.input(1).shape()[1];
  for (int64_t e = 0; e < examples; ++e) {
    lengths[e] = 0;
    for (int64_t r = e * features; r < (e + 1) * features; ++r) {
      if (ranges[2 * r + 1] > 0) rows.copy(data, ranges[2 * r], ranges[2 * r + 1]);
      lengths[e] += ranges[2 * r + 1];
    }
  }
}

OPREG_OPERATOR(GatherRanges)
    .doc("Joins ranges of rows, example by example.")
    .with(range_inputs)
    .output("output", "The rows of all the ranges.")
    .output("lengths", "How many rows each example got, as int32.")
    .plan(plan_gather)
    .cpu(run_gather);

struct Columns {
  Ints lengths;
  int64_t least_seen;
  float most_mismatched, most_empty;
};

// Over all runs.
struct Tally {
  int64_t examples;
  Ints mismatched, empty;
};

Columns plan_to_dense(PlanContext& c) {
  const Columns plan{c.ints_arg("lengths"), c.int_arg("min_observation", 0),
                     static_cast<float>(c.float_arg("max_mismatched_ratio")),
                     static_cast<float>(c.float_arg("max_empty_ratio"))};
  const Shape& ranges = expect_ranges(c);
  OPREG_CHECK(ranges[1] == c.num_outputs() && plan.lengths.size() == size_t(c.num_outputs()),
              "each of the ", ranges[1], " features needs an output and a length, got ",
              c.num_outputs(), " and ", plan.lengths.size());
  if (c.has_input(2)) c.expect_shape(2, {c.input(0).shape[0]});
  for (int j = 0; j < c.num_outputs(); ++j) {
    OPREG_CHECK(plan.lengths[j] > 0, "argument 'lengths' must be positive, got ", plan.lengths[j]);
    c.set_output(j, c.input(0).dtype, Shape{ranges[0], plan.lengths[j]} + c.input(0).shape.from(1));
  }
  return plan;
}

void check_ranges(RunContext& c, const Columns& plan) {
  const Indices ranges = c.indices(1);
  const int features = c.num_outputs();
  const int64_t examples = c.input(1).shape()[0];
  Tally tally = run_state<Tally>(c);
  tally.mismatched.resize(features);
  tally.empty.resize(features);
  for (int64_t e = 0, r = 0; e < examples; ++e) {
    for (int j = 0; j < features; ++j, ++r) {
      const int64_t length = ranges[2 * r + 1];
      if (length == plan.lengths[j]) {
        check_range(c, ranges, r);
      } else {
        ++(length == 0 ? tally.empty : tally.mismatched)[j];
      }
    }
  }
  const int64_t seen = std::max(tally.examples += examples, plan.least_seen);
  for (int j = 0; j < features; ++j) {
    OPREG_CHECK(tally.mismatched[j] <= seen * plan.most_mismatched, "feature ", j, " has had ",
                "another length than ", plan.lengths[j], " in ", tally.mismatched[j], " of ",
                tally.examples, " examples, which is over max_mismatched_ratio");
    OPREG_CHECK(plan.most_empty >= 1 || tally.empty[j] <= seen * plan.most_empty, "feature ", j,
                " has been empty in ", tally.empty[j], " of ", tally.examples,
                " examples, which is over max_empty_ratio");
  }
  run_state<Tally>(c) = std::move(tally);
}

void run_to_dense(RunContext& c, const Columns& plan) {
  check_ranges(c, plan);
  const Tensor& data = c.input(0);
  const Indices ranges = c.indices(1), keys = c.has_input(2) ? c.indices(2) : Indices{};
  const int features = c.num_outputs();
  const int64_t examples = c.input(1).shape()[0];
  Ints order;
  for (int j = 0; j < features; ++j) {
    RowWriter rows(c.output(j), data.shape().product_from(1));
    const int64_t length = plan.lengths[j];
    for (int64_t r = j; r < examples * features; r += features) {
      if (ranges[2 * r + 1] != length) {
        rows.clear(length);
      } else if (!c.has_input(2)) {
        rows.copy(data, ranges[2 * r], length);
      } else {
        order.resize(length);
        std::iota(order.begin(), order.end(), ranges[2 * r]);
        std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
          return keys[a] != keys[b] ? keys[a] < keys[b] : a < b;
        });
        for (const int64_t row : order) rows.copy(data, row);
      }
    }
  }
}

OPREG_OPERATOR(GatherRangesToDense)
    .doc(
        "Stacks each feature's ranges, which have a fixed length, into a tensor of its own. A "
        "range that is empty or has another length gives zeros.")
    .with(range_inputs)
    .optional_input("key", kIndices, "A key for each row, by which each range is sorted.")
    .variadic_output("outputs", "[examples, length, ...] for each feature.")
    .required_arg("lengths", ArgType::Ints, "Each feature's length.")
    .arg("min_observation", 10000, "The ratios are of at least this many examples.")
    .arg("max_mismatched_ratio", 0.01,
         "The share of a feature's ranges, over all runs, that may have another length.")
    .arg("max_empty_ratio", 1.0, "The share that may be empty.")
    .plan(plan_to_dense)
    .cpu(run_to_dense);

}  // namespace
}  // namespace opreg
