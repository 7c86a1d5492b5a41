// The SortedSegmentRange reductions that are not sums or maxima, and the gradients of all five.
#include "core/traits.h"
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

// How a segment's gradient is shared among its entries.
struct Sharing {
  enum { Equally, ToMaxima, BySoftmax } rule;
  bool mean;
};

Sharing sharing_of(const PlanContext& c) {
  return *static_cast<const Sharing*>(c.schema()->data.get());
}

// Where each of `count` segments starts, and where the last ends.
void find_starts(int64_t* starts, Indices ids, int64_t count) {
  for (int64_t s = 0, k = 0; s <= count; ++s) {
    while (k < ids.size && ids[k] < s) ++k;
    starts[s] = k;
  }
}

Sharing plan_log_sum(PlanContext& c) {
  c.expect_shape(1, {c.expect_min_rank(0, 1).shape[0]});
  c.defer_output(0, c.input(0).dtype);
  return sharing_of(c);
}

template <class T>
void run_log_sum(RunContext& c, const Sharing& sharing) {
  check_sorted(c, 1);
  const int64_t count = id_limit(c, 1), width = c.input(0).shape().product_from(1);
  Tensor& out = c.allocate_output(0, c.input(0).shape().with(0, count));
  if (out.size() == 0) return;
  Scratch<int64_t> starts(count + 1);
  find_starts(starts.data(), c.indices(1), count);
  for_each_part(c.input(0), count, [&](int64_t s) {
    const int64_t length = starts[s + 1] - starts[s];
    for (int64_t i = 0; i < width; ++i) {
      const T* x = c.input<T>(0) + starts[s] * width + i;
      T peak = -std::numeric_limits<T>::infinity();
      for (int64_t k = 0; k < length; ++k) peak = std::max(peak, x[k * width]);
      if (std::isinf(peak)) peak = 0;
      double sum = 0;
      for (int64_t k = 0; k < length; ++k) sum += std::exp(x[k * width] - peak);
      out.data<T>()[s * width + i] =
          length == 0 ? 0 : peak + std::log(T(sharing.mean ? sum / length : sum));
    }
  });
}

Sharing plan_gradient(PlanContext& c) {
  const TensorInfo& data = c.expect_min_rank(0, 1);
  c.expect_shape(1, data.shape.with(0, c.expect_min_rank(1, 1).shape[0]));
  c.expect_same_shape(2, 1);
  c.expect_shape(3, {data.shape[0]});
  c.set_output(0, data);
  return sharing_of(c);
}

template <class T>
void run_gradient(RunContext& c, const Sharing& sharing) {
  check_sorted(c, 3);
  const int64_t count = c.input(1).shape()[0], width = c.input(0).shape().product_from(1);
  const Indices ids = c.checked_indices(3, count);
  if (c.output(0).size() == 0) return;
  Scratch<int64_t> starts(count + 1);
  find_starts(starts.data(), ids, count);
  for_each_part(c.output(0), ids.size, [&](int64_t k) {
    const int64_t s = ids[k];
    const T *x = c.input<T>(0) + k * width, *y = c.input<T>(1) + s * width;
    const T* dy = c.input<T>(2) + s * width;
    const T share = sharing.mean ? T{1} / (starts[s + 1] - starts[s]) : 1;
    T* dx = c.output<T>(0) + k * width;
    for (int64_t i = 0; i < width; ++i) {
      dx[i] = sharing.rule == Sharing::Equally    ? dy[i] * share
              : sharing.rule == Sharing::ToMaxima ? (x[i] == y[i] ? dy[i] : 0)
                                                  : dy[i] * share * std::exp(x[i] - y[i]);
    }
  });
}

constexpr char kDataDoc[] = "One row for each entry.";
constexpr Form kRanges{kAll, kSorted, kSum};

void declare_gradient(const char* name, const char* forward, Sharing sharing) {
  Schema& schema = declare(name).doc(concat({"The gradient of ", forward, "."}));
  schema.input("DATA", kFloats, kDataDoc)
      .input("Y", like("DATA"), "The result.")
      .input("dY", like("DATA"), "Its gradient.");
  add_groups_input(schema, kRanges);
  schema.output("dDATA", "Shaped like DATA.")
      .trait(traits::kGradientOf, forward)
      .data(std::make_shared<Sharing>(sharing))
      .plan(plan_gradient)
      .cpu(OPREG_EACH(run_gradient, float, double));
}

void declare_log_sum(const char* name, const char* gradient, bool mean) {
  const Sharing sharing{Sharing::BySoftmax, mean};
  Schema& schema = declare(name).input("DATA", kFloats, kDataDoc);
  add_groups_input(schema, kRanges);
  schema
      .doc(concat({"The logarithm of the ", mean ? "mean" : "sum",
                   " of exp(DATA) over each segment. An empty segment gives zeros."}))
      .output("Y", "One row for each segment.")
      .data(std::make_shared<Sharing>(sharing))
      .plan(plan_log_sum)
      .cpu(OPREG_EACH(run_log_sum, float, double));
  declare_gradient(gradient, name, sharing);
}

OPREG_DECLARATIONS {
  declare_gradient("SortedSegmentRangeSumGradient", "SortedSegmentRangeSum",
                   {Sharing::Equally, false});
  declare_gradient("SortedSegmentRangeMeanGradient", "SortedSegmentRangeMean",
                   {Sharing::Equally, true});
  declare_gradient("SortedSegmentRangeMaxGradient", "SortedSegmentRangeMax",
                   {Sharing::ToMaxima, false});
  declare_log_sum("SortedSegmentRangeLogSumExp", "SortedSegmentRangeLogSumExpGradient", false);
  declare_log_sum("SortedSegmentRangeLogMeanExp", "SortedSegmentRangeLogMeanExpGradient", true);
}

}  // namespace
}  // namespace opreg::segments
