// Pooled lookups and segment reductions.
#include "core/traits.h"
#include "kernels/movement/gather_scatter.h"
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

struct Reduction : Layout {
  using Layout::Layout;
  int64_t entries = 0;
  int64_t count = -1;  // Of segments; -1 if the largest id decides.
  Shape row;
};

Reduction plan_reduction(PlanContext& c) {
  Reduction r(c);
  const TensorInfo& data = r.bits ? c.expect_rank(r.data, 2) : c.expect_min_rank(r.data, 1);
  r.row = r.bits ? Shape{quantized_width(c, r.data, data.shape, r.bits)} : data.shape.from(1);
  r.entries = r.sparse ? c.expect_rank(r.indices, 1).size() : data.shape[0];
  if (r.positional) {
    c.expect_rank(r.weights, 1);
  } else if (r.weighted) {
    c.expect_shape(r.weights, {r.entries});
  }
  if (r.by_lengths()) {
    r.count = c.expect_rank(r.groups, 1).size();
  } else {
    c.expect_shape(r.groups, {r.entries});
    if (r.grouping == Grouping::UnsortedIds) r.count = c.int_arg("num_segments", -1);
  }
  const DType dtype = r.sparse ? accumulator_type(data.dtype) : data.dtype;
  if (r.count < 0) {
    c.defer_output(0, dtype);
  } else {
    c.set_output(0, dtype, r.row.inserted(0, r.count));
  }
  return r;
}

// A stable counting sort: `order` lists the entries of segment 0, then of segment 1, and so on.
void sort_by_segment(int64_t* offsets, int64_t* order, Indices ids, int64_t count) {
  std::fill_n(offsets, count + 1, 0);
  for (int64_t k = 0; k < ids.size; ++k) ++offsets[ids[k]];
  for (int64_t s = 0; s < count; ++s) offsets[s + 1] += offsets[s];
  for (int64_t k = ids.size - 1; k >= 0; --k) order[--offsets[ids[k]]] = k;
}

Tensor picked(const Tensor& values, const Scratch<int64_t>& positions, int64_t count) {
  Tensor result(values.dtype(), {count});
  gather_rows(values.dtype(), result.raw(), values.raw(), {positions.data(), count},
              {1, values.size(), 1, count});
  return result;
}

template <class T>
void max_bags(T* out, const T* data, int64_t width, const lookup::Bags& bags) {
  const int64_t work = width * (1 + bags.start(bags.count) / bags.count);
  parallel_for(bags.count, grain_for(work), [&](int64_t first, int64_t last) {
    for (int64_t bag = first; bag < last; ++bag) {
      T* __restrict peak = out + bag * width;
      const int64_t begin = bags.start(bag), end = bags.start(bag + 1);
      std::fill_n(peak, width, begin == end ? 0 : -std::numeric_limits<T>::infinity());
      for (int64_t k = begin; k < end; ++k) {
        const T* __restrict row = data + k * width;
        for (int64_t i = 0; i < width; ++i) {
          peak[i] = (row[i] > peak[i]) | (row[i] != row[i]) ? row[i] : peak[i];
        }
      }
    }
  });
}

// Checks all that the plan could not, and returns the number of segments.
int64_t check_entries(const RunContext& c, const Reduction& r) {
  if (r.sparse) c.checked_indices(r.indices, c.input(r.data).shape()[0]);
  if (r.grouping == Grouping::SortedIds) check_sorted(c, r.groups);
  if (r.count < 0) return id_limit(c, r.groups);
  const Indices groups = r.by_lengths() ? c.checked_lengths(r.groups, r.entries)
                                        : c.checked_indices(r.groups, r.count);
  if (r.positional) {
    const int64_t positions = c.input(r.weights).size();
    const int64_t bad = find_out_of_range(groups, positions + 1);
    OPREG_CHECK(bad == groups.size, "segment ", bad, " has length ", groups[bad], ", but ",
                c.input_name(r.weights), " covers only ", positions, " positions");
  }
  return r.count;
}

void run_reduction(RunContext& c, const Reduction& r) {
  const int64_t count = check_entries(c, r);
  Tensor& out = r.count < 0 ? c.allocate_output(0, r.row.inserted(0, count)) : c.output(0);
  if (out.size() == 0) return;

  const Tensor& data = c.input(r.data);
  const DType dtype = accumulator_type(data.dtype());
  const bool reorders = !r.by_lengths() || r.positional;
  Scratch<int64_t> offsets(count + 1), order(reorders ? r.entries : 0);
  lookup::Bags bags{count, offsets.data(), r.sparse ? c.indices(r.indices) : Indices{}, nullptr,
                    r.mean};
  if (r.by_lengths()) {
    accumulate_lengths(offsets.data(), c.indices(r.groups));
  } else {
    sort_by_segment(offsets.data(), order.data(), c.indices(r.groups), count);
  }
  if (r.positional) {
    for (int64_t s = 0; s < count; ++s) {
      for (int64_t k = offsets[s]; k < offsets[s + 1]; ++k) order[k] = k - offsets[s];
    }
  }
  Tensor weights;
  if (r.weighted) {
    weights = as_type(c.input(r.weights), dtype);
    if (reorders) weights = picked(weights, order, r.entries);
    bags.weights = weights.raw();
  }
  if (!r.by_lengths()) {
    for (int64_t k = 0; r.sparse && k < r.entries; ++k) order[k] = bags.rows[order[k]];
    bags.rows = {order.data(), r.entries};
  }

  compute_as(dtype, out, [&](void* result) {
    if (!r.max) return lookup::sum_bags(result, table_of(data, r.bits), bags);
    const Tensor rows = as_type(data, dtype);
    visit_dtype<float, double>(dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      max_bags(static_cast<T*>(result), rows.data<T>(), r.row.size(), bags);
    });
  });
}

std::string describe(const Form& form) {
  return concat({form.max        ? "The maximum"
                 : form.mean     ? "The mean"
                 : form.weighted ? "The weighted sum"
                                 : "The sum",
                 " of each segment of ",
                 form.sparse ? "the rows of DATA that INDICES picks" : "the rows of DATA",
                 ". An empty segment gives zeros."});
}

Schema& declare_reduction(std::string_view name, const Form& form) {
  Schema& schema = declare(name).doc(describe(form)).data(std::make_shared<Form>(form));
  if (form.bits) {
    schema.input("DATA", DType::UInt8, concat({"A table quantized to ", form.bits, " bits."}));
  } else {
    schema.input("DATA", kFloats, form.sparse ? "The table." : "One row for each entry.");
  }
  if (form.weighted) {
    schema.input("WEIGHTS", kFloats,
                 form.positional ? "A factor for each position within a segment."
                                 : "A factor for each entry.");
  }
  if (form.weighted && !form.bits) {
    schema.arg("grad_on_weights", 0, "Whether WEIGHTS gets a gradient.");
  }
  if (form.sparse) schema.input("INDICES", kIndices, "Each entry's row of DATA.");
  add_groups_input(schema, form);
  if (form.grouping == Grouping::UnsortedIds) {
    schema.arg("num_segments", -1, "The number of segments; -1 for one more than the largest id.");
  }
  if (form.bits) schema.zero_gradient();
  return schema
      .output("Y", form.sparse ? "One row for each segment: float32, unless DATA is float64."
                               : "One row for each segment.")
      .plan(plan_reduction)
      .cpu(run_reduction);
}

// Reductions of picked rows have sparse gradients, and weights have one only on request, so most
// of the family's gradients are rules.
OPREG_DECLARATIONS {
  declare_reduction("LengthsSum", {kAll, kLengths, kSum});
  declare_reduction("LengthsMean", {kAll, kLengths, kMean});
  declare_reduction("LengthsWeightedSum", {kAll, kLengths, kWeighted});
  declare_reduction("SparseLengthsSum", {kPicked, kLengths, kSum}).trait(traits::kPooling, "sum");
  declare_reduction("SparseLengthsMean", {kPicked, kLengths, kMean})
      .trait(traits::kPooling, "mean");
  declare_reduction("SparseLengthsWeightedSum", {kPicked, kLengths, kWeighted})
      .trait(traits::kPooling, "weighted_sum");
  declare_reduction("SortedSegmentSum", {kAll, kSorted, kSum});
  declare_reduction("SortedSegmentMean", {kAll, kSorted, kMean});
  declare_reduction("SortedSegmentWeightedSum", {kAll, kSorted, kWeighted});
  declare_reduction("SparseSortedSegmentSum", {kPicked, kSorted, kSum});
  declare_reduction("SparseSortedSegmentMean", {kPicked, kSorted, kMean});
  declare_reduction("SparseSortedSegmentWeightedSum", {kPicked, kSorted, kWeighted});
  declare_reduction("UnsortedSegmentSum", {kAll, kUnsorted, kSum});
  declare_reduction("UnsortedSegmentMean", {kAll, kUnsorted, kMean});
  declare_reduction("UnsortedSegmentWeightedSum", {kAll, kUnsorted, kWeighted});
  declare_reduction("SparseUnsortedSegmentSum", {kPicked, kUnsorted, kSum});
  declare_reduction("SparseUnsortedSegmentMean", {kPicked, kUnsorted, kMean});
  declare_reduction("SparseUnsortedSegmentWeightedSum", {kPicked, kUnsorted, kWeighted});
  declare_reduction("SparseLengthsPositionalWeightedSum",
                    {kPicked, kLengths, Reducer::PositionalWeightedSum});
  declare_reduction("LengthsMax", {kAll, kLengths, Reducer::Max})
      .gradient("LengthsMaxWithMainInputAndForwardOutputGradient", {"Y", "dY", "LENGTHS", "DATA"},
                {"dDATA"});
  declare_reduction("SortedSegmentRangeSum", {kAll, kSorted, kSum});
  declare_reduction("SortedSegmentRangeMean", {kAll, kSorted, kMean});
  declare_reduction("SortedSegmentRangeMax", {kAll, kSorted, Reducer::Max});

  declare_reduction("SparseLengthsSumFused8BitRowwise", {kPicked, kLengths, kSum, 8});
  declare_reduction("SparseLengthsMeanFused8BitRowwise", {kPicked, kLengths, kMean, 8});
  declare_reduction("SparseLengthsWeightedSumFused8BitRowwise", {kPicked, kLengths, kWeighted, 8});
  declare_reduction("SparseLengthsSumFused4BitRowwise", {kPicked, kLengths, kSum, 4});
  declare_reduction("SparseLengthsMeanFused4BitRowwise", {kPicked, kLengths, kMean, 4});
  declare_reduction("SparseLengthsWeightedSumFused4BitRowwise", {kPicked, kLengths, kWeighted, 4});
  declare_reduction("SparseLengthsSumFused2BitRowwise", {kPicked, kLengths, kSum, 2});
  declare_reduction("SparseLengthsMeanFused2BitRowwise", {kPicked, kLengths, kMean, 2});
  declare_reduction("SparseLengthsWeightedSumFused2BitRowwise", {kPicked, kLengths, kWeighted, 2});
}

}  // namespace
}  // namespace opreg::segments
