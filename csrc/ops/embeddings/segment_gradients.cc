// The gradients of the segment reductions. Each gives every entry its segment's row of dY, scaled;
// Caffe2 has many names for this, which differ in the inputs that they carry along.
#include "core/traits.h"
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

struct Spread : Layout {
  using Layout::Layout;
  int64_t entries = -1;  // -1 if only the sum of the lengths tells.
};

Spread plan_spread(PlanContext& c) {
  Spread s(c);
  const TensorInfo& dy = c.expect_min_rank(s.dy, 1);
  if (s.by_lengths()) c.expect_shape(s.groups, {dy.shape[0]});
  if (s.indices >= 0) {
    // Only the length of INDICES matters unless DATA is read, and dense reductions pass DATA here.
    s.entries =
        (s.data >= 0 ? c.expect_rank(s.indices, 1) : c.expect_min_rank(s.indices, 1)).shape[0];
  } else if (s.data >= 0) {
    s.entries = c.expect_min_rank(s.data, 1).shape[0];
  } else if (!s.by_lengths() || s.weighted) {
    s.entries = c.expect_rank(s.by_lengths() ? s.weights : s.groups, 1).size();
  }
  if (s.weighted) c.expect_shape(s.weights, {s.entries});
  if (s.data >= 0) {
    c.expect_shape(s.data, dy.shape.with(0, c.expect_min_rank(s.data, 1).shape[0]));
  }
  if (s.entries < 0) {
    c.defer_output(0, dy.dtype);
  } else {
    c.set_output(0, dy.dtype, dy.shape.with(0, s.entries));
  }
  if (s.weighted) c.set_output(1, c.input(s.weights));
  return s;
}

// One over the size of each entry's segment.
Tensor mean_weights(Indices ids, int64_t count, DType dtype) {
  Scratch<int64_t> sizes(count);
  std::fill_n(sizes.data(), count, 0);
  for (int64_t k = 0; k < ids.size; ++k) ++sizes[ids[k]];
  Tensor weights(DType::Float64, {ids.size});
  double* weight = weights.data<double>();
  for (int64_t k = 0; k < ids.size; ++k) weight[k] = 1.0 / static_cast<double>(sizes[ids[k]]);
  return as_type(weights, dtype);
}

void write_weight_gradient(RunContext& c, const Spread& s) {
  const Tensor& data = c.input(s.data);
  const Indices lengths = c.indices(s.groups);
  const Indices rows = s.indices < 0 ? Indices{} : c.checked_indices(s.indices, data.shape()[0]);
  Scratch<int64_t> offsets(lengths.size + 1);
  accumulate_lengths(offsets.data(), lengths);
  const DType dtype = accumulator_type(data.dtype());
  const Tensor dy = as_type(c.input(s.dy), dtype);
  compute_as(dtype, c.output(1), [&](void* dots) {
    lookup::dot_bags(dots, dy.raw(), table_of(data), {lengths.size, offsets.data(), rows});
  });
}

void run_spread(RunContext& c, const Spread& s) {
  const Tensor& dy = c.input(s.dy);
  const int64_t count = dy.shape()[0];
  const int64_t entries = s.entries < 0 ? total_length(c, s.groups) : s.entries;
  const Indices groups =
      s.by_lengths() ? c.checked_lengths(s.groups, entries) : c.checked_indices(s.groups, count);
  Tensor& out = s.entries < 0 ? c.allocate_output(0, dy.shape().with(0, entries)) : c.output(0);
  if (c.has_output(1)) write_weight_gradient(c, s);
  if (out.size() == 0) return;

  Scratch<int64_t> expanded(s.by_lengths() ? entries : 0);
  const Indices ids = s.by_lengths() ? Indices{expanded.data(), entries} : groups;
  if (s.by_lengths()) {
    int64_t* id = expanded.data();
    for (int64_t segment = 0; segment < count; ++segment) {
      id = std::fill_n(id, groups[segment], segment);
    }
  }
  const DType dtype = accumulator_type(dy.dtype());
  const Tensor weights = s.weighted ? as_type(c.input(s.weights), dtype)
                         : s.mean   ? mean_weights(ids, count, dtype)
                                    : Tensor();
  compute_as(dtype, out, [&](void* rows) {
    lookup::sum_bags(rows, table_of(dy), {entries, nullptr, ids, weights.raw()});
  });
}

// The further inputs that a gradient takes. With DATA, it also gives the gradient of WEIGHTS.
enum Takes { kNoMore = 0, kData = 1, kPicks = 2 };

Schema& declare_spread(std::string_view name, const Form& form, int takes = kNoMore) {
  Schema& schema = declare(name).doc(concat({"The gradient of a ",
                                             form.weighted ? "weighted sum"
                                             : form.mean   ? "mean"
                                                           : "sum",
                                             " over segments: one row for each entry."}));
  if (form.weighted) schema.input("WEIGHTS", kFloats, "A factor for each entry.");
  schema.input("dY", kFloats, "The gradient of each segment's row.");
  add_groups_input(schema, form);
  if (takes & kData) schema.input("DATA", kFloats, "The input of the reduction.");
  if (takes & kPicks) {
    schema.input("INDICES", form.sparse ? kIndices : kNumbers, "Has one row for each entry.");
  }
  schema.output("dENTRIES", "The gradient of each entry.");
  if (takes & kData) schema.output("dWEIGHTS", "The gradient of WEIGHTS.");
  schema.ignore_args({"grad_on_weights", "num_segments"}).data(std::make_shared<Form>(form));
  return schema.plan(plan_spread).cpu(run_spread);
}

OPREG_DECLARATIONS {
  constexpr Trait kOf = traits::kGradientOf;
  declare_spread("LengthsSumGradient", {kAll, kLengths, kSum}).trait(kOf, "LengthsSum");
  declare_spread("LengthsMeanGradient", {kAll, kLengths, kMean}).trait(kOf, "LengthsMean");
  declare_spread("LengthsWeightedSumGradient", {kAll, kLengths, kWeighted})
      .trait(kOf, "LengthsWeightedSum");
  declare_spread("SparseLengthsSumGradient", {kPicked, kLengths, kSum})
      .trait(kOf, "SparseLengthsSum");
  declare_spread("SparseLengthsMeanGradient", {kPicked, kLengths, kMean})
      .trait(kOf, "SparseLengthsMean");
  declare_spread("SparseLengthsWeightedSumGradient", {kPicked, kLengths, kWeighted})
      .trait(kOf, "SparseLengthsWeightedSum");
  declare_spread("SortedSegmentSumGradient", {kAll, kSorted, kSum}).trait(kOf, "SortedSegmentSum");
  declare_spread("SortedSegmentMeanGradient", {kAll, kSorted, kMean})
      .trait(kOf, "SortedSegmentMean");
  declare_spread("SortedSegmentWeightedSumGradient", {kAll, kSorted, kWeighted})
      .trait(kOf, "SortedSegmentWeightedSum");
  declare_spread("SparseSortedSegmentSumGradient", {kPicked, kSorted, kSum})
      .trait(kOf, "SparseSortedSegmentSum");
  declare_spread("SparseSortedSegmentMeanGradient", {kPicked, kSorted, kMean})
      .trait(kOf, "SparseSortedSegmentMean");
  declare_spread("SparseSortedSegmentWeightedSumGradient", {kPicked, kSorted, kWeighted})
      .trait(kOf, "SparseSortedSegmentWeightedSum");
  declare_spread("UnsortedSegmentSumGradient", {kAll, kUnsorted, kSum})
      .trait(kOf, "UnsortedSegmentSum");
  declare_spread("UnsortedSegmentMeanGradient", {kAll, kUnsorted, kMean})
      .trait(kOf, "UnsortedSegmentMean");
  declare_spread("UnsortedSegmentWeightedSumGradient", {kAll, kUnsorted, kWeighted})
      .trait(kOf, "UnsortedSegmentWeightedSum");
  declare_spread("SparseUnsortedSegmentSumGradient", {kPicked, kUnsorted, kSum})
      .trait(kOf, "SparseUnsortedSegmentSum");
  declare_spread("SparseUnsortedSegmentMeanGradient", {kPicked, kUnsorted, kMean})
      .trait(kOf, "SparseUnsortedSegmentMean");
  declare_spread("SparseUnsortedSegmentWeightedSumGradient", {kPicked, kUnsorted, kWeighted})
      .trait(kOf, "SparseUnsortedSegmentWeightedSum");

  declare_spread("LengthsIndicesInGradientSumGradient", {kAll, kLengths, kSum}, kPicks);
  declare_spread("LengthsIndicesInGradientMeanGradient", {kAll, kLengths, kMean}, kPicks);
  declare_spread("LengthsWeightedSumWithMainInputGradient", {kAll, kLengths, kWeighted}, kData);
  declare_spread("SparseLengthsIndicesInGradientSumGradient", {kPicked, kLengths, kSum}, kPicks);
  declare_spread("SparseLengthsIndicesInGradientMeanGradient", {kPicked, kLengths, kMean}, kPicks);
  declare_spread("SparseLengthsIndicesInGradientWeightedSumGradient",
                 {kPicked, kLengths, kWeighted}, kPicks);
  declare_spread("SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient",
                 {kPicked, kLengths, kWeighted}, kData | kPicks);
}

void plan_max_gradient(PlanContext& c) {
  const TensorInfo& data = c.expect_min_rank(3, 1);
  c.expect_shape(0, data.shape.with(0, c.expect_rank(2, 1).size()));
  c.expect_same_shape(1, 0);
  c.set_output(0, data);
}

template <class T>
void run_max_gradient(RunContext& c) {
  const int64_t entries = c.input(3).shape()[0], width = c.input(3).shape().product_from(1);
  const Indices lengths = c.checked_lengths(2, entries);
  if (entries * width == 0) return;
  Scratch<int64_t> offsets(lengths.size + 1);
  accumulate_lengths(offsets.data(), lengths);
  const int64_t grain = grain_for(width * (1 + entries / lengths.size));
  parallel_for(lengths.size, grain, [&](int64_t first, int64_t last) {
    for (int64_t segment = first; segment < last; ++segment) {
      const T *y = c.input<T>(0) + segment * width, *dy = c.input<T>(1) + segment * width;
      for (int64_t k = offsets[segment]; k < offsets[segment + 1]; ++k) {
        const T* x = c.input<T>(3) + k * width;
        T* __restrict dx = c.output<T>(0) + k * width;
        for (int64_t i = 0; i < width; ++i) {
          const T passed = dy[i];
          dx[i] = x[i] == y[i] ? passed : 0;
        }
      }
    }
  });
}

OPREG_OPERATOR(LengthsMaxWithMainInputAndForwardOutputGradient)
    .doc("The gradient of LengthsMax. Entries that tie for the maximum each get all of it.")
    .input("Y", kFloats, "The output of LengthsMax.")
    .input("dY", like("Y"), "The gradient of Y.")
    .input("LENGTHS", kIndices, "How many consecutive entries each segment has.")
    .input("DATA", like("Y"), "The input of LengthsMax.")
    .output("dDATA", "The gradient of DATA.")
    .plan(plan_max_gradient)
    .cpu(OPREG_EACH(run_max_gradient, float, double));

}  // namespace
}  // namespace opreg::segments
