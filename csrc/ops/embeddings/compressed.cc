// Lookups in two more kinds of quantized table: those with rows pruned away, and those whose scales
// and biases lie in a tensor of their own. Both are restated as lookups in an ordinary fused table.
#include "core/tuning.h"
#include "kernels/movement/gather_scatter.h"
#include "kernels/movement/prefetch.h"
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

// The entries of a lookup that pruning left, with their rows in the pruned table.
struct Survivors {
  Survivors(const RunContext& c, int indices, int lengths, int mapping, int64_t table_rows)
      : rows(c.input(indices).size()),
        entries(c.input(indices).size()),
        offsets(c.input(lengths).size() + 1) {
    const Indices places = c.indices(mapping), ids = c.checked_indices(indices, places.size);
    const Indices sizes = c.checked_lengths(lengths, ids.size);
    for (int64_t k = 0; k < ids.size; ++k) {
      rows[k] = places[ids[k]];
      OPREG_CHECK(rows[k] >= -1 && rows[k] < table_rows, c.input_name(mapping), " has ", rows[k],
                  " at position ", ids[k], ", which is out of the range [-1, ", table_rows, ")");
    }
    int64_t kept = offsets[0] = 0;
    for (int64_t bag = 0, k = 0; bag < sizes.size; ++bag) {
      for (const int64_t end = k + sizes[bag]; k < end; ++k) {
        entries[kept] = k;
        rows[kept] = rows[k];
        kept += rows[k] >= 0;
      }
      offsets[bag + 1] = kept;
    }
    count = kept;
  }

  void pick(Tensor& to, const Tensor& from) const {
    gather_rows(from.dtype(), to.raw(), from.raw(), {entries.data(), count},
                {1, from.size(), 1, count});
  }

  Scratch<int64_t> rows, entries, offsets;
  int64_t count;
};

// Caffe2's mark for a table that was left whole.
bool is_unpruned(const RunContext& c, int mapping) {
  return c.input(mapping).size() == 1 && c.indices(mapping)[0] == 0;
}

Layout plan_bags(PlanContext& c, const Shape& row) {
  const Layout form(c);
  const int64_t entries = c.expect_rank(form.indices, 1).size();
  if (form.weighted) c.expect_shape(form.weights, {entries});
  c.set_output(0, DType::Float32, row.inserted(0, c.expect_rank(form.groups, 1).size()));
  return form;
}

Tensor weights_of(const RunContext& c, const Layout& form) {
  return form.weighted ? as_type(c.input(form.weights), DType::Float32) : Tensor{};
}

// `rows` stands in for INDICES.
void pool(RunContext& c, const Layout& form, const Rows& table, Indices rows) {
  const Indices lengths = c.checked_lengths(form.groups, c.input(form.indices).size());
  if (c.output(0).size() == 0) return;
  Scratch<int64_t> offsets(lengths.size + 1);
  accumulate_lengths(offsets.data(), lengths);
  lookup::sum_bags(c.output(0).raw(), table,
                   {lengths.size, offsets.data(), rows, weights_of(c, form).raw(), form.mean});
}

Layout plan_pruned(PlanContext& c) {
  c.expect_rank(c.num_inputs() - 1, 1);
  return plan_bags(c, {quantized_width(c, 0, c.expect_rank(0, 2).shape, Layout(c).bits)});
}

void run_pruned(RunContext& c, const Layout& form) {
  const int mapping = c.num_inputs() - 1;
  const int64_t table_rows = c.input(0).shape()[0];
  const Rows table = table_of(c.input(0), form.bits);
  if (is_unpruned(c, mapping)) {
    return pool(c, form, table, c.checked_indices(form.indices, table_rows));
  }
  const Survivors kept(c, form.indices, form.groups, mapping, table_rows);
  if (c.output(0).size() == 0) return;
  Tensor weights(DType::Float32, {form.weighted ? kept.count : 0});
  if (form.weighted) kept.pick(weights, weights_of(c, form));
  const Indices lengths = c.indices(form.groups);
  float* sums = c.output<float>(0);
  lookup::sum_bags(sums, table,
                   {lengths.size,
                    kept.offsets.data(),
                    {kept.rows.data(), kept.count},
                    form.weighted ? weights.raw() : nullptr});
  for (int64_t bag = 0; form.mean && bag < lengths.size; ++bag) {
    const float share = 1.0f / std::max<int64_t>(lengths[bag], 1);
    for (int64_t i = 0; i < table.width; ++i) *sums++ *= share;
  }
}

Schema& declare_lookup(const char* name, const Form& form, const char* table) {
  Schema& schema = declare(name).data(std::make_shared<Form>(form));
  schema.input("DATA", DType::UInt8, table);
  if (form.weighted) schema.input("WEIGHTS", kFloats, "A factor for each entry.");
  schema.input("INDICES", kIndices, "Each entry's id.");
  add_groups_input(schema, form);
  return schema.output("Y", "A float32 row for each segment.").zero_gradient();
}

const char* reducer_name(const Form& form) {
  return form.weighted ? (form.mean ? "weighted mean" : "weighted sum")
                       : (form.mean ? "mean" : "sum");
}

constexpr char kMappingDoc[] =
    "Each id's row of the pruned table, or -1. The single value 0 means that none was pruned.";

void declare_pruned(const char* name, Reducer reducer, int bits) {
  const Form form{kPicked, kLengths, reducer, bits};
  declare_lookup(name, form, "The rows that were kept, in the fused layout.")
      .doc(concat({"The ", reducer_name(form), " of each bag of rows from a pruned ", bits,
                   "-bit table. A pruned row counts as zeros."}))
      .input("MAPPING", kIndices, kMappingDoc)
      .plan(plan_pruned)
      .cpu(run_pruned);
}

void plan_remap(PlanContext& c) {
  for (int i = 0; i < c.num_inputs(); ++i) {
    if (c.has_input(i)) c.expect_rank(i, 1);
  }
  OPREG_CHECK(c.has_input(3) || !c.has_output(2), "there are no WEIGHTS to make output 2 of");
  c.defer_output(0, c.input(0).dtype);
  c.defer_output(1, c.input(1).dtype);
  if (!c.has_input(3)) return;
  c.expect_same_shape(3, 0);
  c.defer_output(2, c.input(3).dtype);
}

void run_remap(RunContext& c) {
  if (is_unpruned(c, 2)) {
    c.checked_lengths(1, c.input(0).size());
    for (const int j : {0, 1, 2}) {
      if (c.has_output(j)) c.set_output(j, c.input(j + j / 2).clone());
    }
    return;
  }
  const Survivors kept(c, 0, 1, 2, INT32_MAX);
  Ints lengths(c.input(1).size());
  for (size_t s = 0; s < lengths.size(); ++s) lengths[s] = kept.offsets[s + 1] - kept.offsets[s];
  Tensor& rows = c.allocate_output(0, {kept.count});
  convert_elements(rows.dtype(), rows.raw(), DType::Int64, kept.rows.data(), kept.count);
  output_integers(c, 1, lengths);
  if (c.has_output(2)) kept.pick(c.allocate_output(2, {kept.count}), c.input(3));
}

OPREG_OPERATOR(SparseLengthsSumSparseLookup)
    .doc("Turns a lookup into one for a pruned table of any type, by dropping the pruned ids.")
    .input("INDICES", kIndices, "Each entry's id.")
    .input("LENGTHS", kIndices, "How many consecutive entries each segment has.")
    .input("MAPPING", kIndices, kMappingDoc)
    .optional_input("WEIGHTS", kFloats, "A factor for each entry.")
    .output("rows", "Each remaining entry's row.")
    .output("lengths", "How many entries remain in each segment.")
    .optional_output("weights", "Their factors.")
    .plan(plan_remap)
    .cpu(run_remap)
    .zero_gradient();

// The shape of a row of the table in input 0, whose scales and biases are the last input.
Shape expect_scales(const PlanContext& c) {
  const Shape& table = c.expect_min_rank(0, 1).shape;
  c.expect_shape(c.num_inputs() - 1, {table[0], 2});
  return table.from(1);
}

Layout plan_unfused(PlanContext& c) { return plan_bags(c, expect_scales(c)); }

void run_unfused(RunContext& c, const Layout& form) {
  const Tensor& table = c.input(0);
  const Indices ids = c.checked_indices(form.indices, table.shape()[0]);
  const int64_t width = table.shape().product_from(1), tail = quantized_tail(8);
  const uint8_t* codes = table.data<uint8_t>();
  const float* scales = c.input<float>(c.num_inputs() - 1);
  Scratch<uint8_t> picked(checked_mul(ids.size, width + tail));
  const Rows fused = Rows::packed(picked.data(), RowFormat::Bits8, width);
  parallel_for(ids.size, grain_for(width / 4 + 16), [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) {
      const int64_t ahead = ids[std::min(k + 2 * tuning::kGatherRowsAhead, last - 1)];
      if (width > 0) prefetch_bytes(reinterpret_cast<const char*>(codes + ahead * width), width);
      __builtin_prefetch(scales + 2 * ahead);
      std::copy_n(codes + ids[k] * width, width, fused[k]);
      std::memcpy(fused[k] + width, scales + 2 * ids[k], 2 * sizeof(float));
    }
  });
  pool(c, form, fused, {});
}

constexpr char kScalesDoc[] = "Each row's scale and bias, [rows, 2].";

void declare_unfused(const char* name, Reducer reducer, bool mean = false) {
  Form form{kPicked, kLengths, reducer, 8};
  form.mean |= mean;
  declare_lookup(name, form, "The codes that FloatToRowwiseQuantized8Bits gives.")
      .doc(concat({"The ", reducer_name(form),
                   " of each bag of rows from an 8-bit table with separate scales."}))
      .input("scale_bias", DType::Float32, kScalesDoc)
      .plan(plan_unfused)
      .cpu(run_unfused);
}

OPREG_DECLARATIONS {
  declare_pruned("SparseLengthsSum8BitRowwiseSparse", kSum, 8);
  declare_pruned("SparseLengthsMean8BitRowwiseSparse", kMean, 8);
  declare_pruned("SparseLengthsWeightedSum8BitRowwiseSparse", kWeighted, 8);
  declare_pruned("SparseLengthsSum4BitRowwiseSparse", kSum, 4);
  declare_pruned("SparseLengthsMean4BitRowwiseSparse", kMean, 4);
  declare_pruned("SparseLengthsWeightedSum4BitRowwiseSparse", kWeighted, 4);
  declare_pruned("SparseLengthsSum2BitRowwiseSparse", kSum, 2);
  declare_pruned("SparseLengthsMean2BitRowwiseSparse", kMean, 2);
  declare_pruned("SparseLengthsWeightedSum2BitRowwiseSparse", kWeighted, 2);
  declare_unfused("SparseLengthsSum8BitsRowwise", kSum);
  declare_unfused("SparseLengthsMean8BitsRowwise", kMean);
  declare_unfused("SparseLengthsWeightedSum8BitsRowwise", kWeighted);
  declare_unfused("SparseLengthsWeightedMean8BitsRowwise", kWeighted, true);
}

void plan_quantize(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  OPREG_CHECK(shape.product_from(1) > 0, "the rows of ", c.input_name(0), " are empty: ", shape);
  c.set_output(0, DType::UInt8, shape);
  c.set_output(1, DType::Float32, {shape[0], 2});
}

void run_quantize(RunContext& c) {
  const Tensor x = as_type(c.input(0), DType::Float32);
  const int64_t rows = x.shape()[0], width = x.shape().product_from(1);
  const auto& kernels = simd<lookup::Kernels>();
  Scratch<float> least(rows), most(rows);
  for_each_part(x, rows, [&](int64_t r) {
    kernels.extremes(x.data<float>() + r * width, width, &least[r], &most[r]);
  });
  for (int64_t r = 0; r < rows; ++r) {
    OPREG_CHECK(!std::isinf(most[r] - least[r]), "row ", r, " of ", c.input_name(0),
                " is too large for a float32 scale");
  }
  for_each_part(x, rows, [&](int64_t r) {
    const float range = most[r] - least[r], scale = range < 1e-10f ? 1 : range / 255;
    kernels.encode(c.output<uint8_t>(0) + r * width, x.data<float>() + r * width, width, least[r],
                   1 / scale, 255);
    c.output<float>(1)[2 * r] = scale;
    c.output<float>(1)[2 * r + 1] = least[r];
  });
}

OPREG_OPERATOR(FloatToRowwiseQuantized8Bits)
    .doc("Quantizes each row to 8-bit codes that span its range, with the scales kept apart.")
    .input("X", kFloats, "Rows, along the first dimension.")
    .output("codes", "uint8, shaped like X.")
    .output("scale_bias", kScalesDoc)
    .plan(plan_quantize)
    .cpu(run_quantize)
    .zero_gradient();

void plan_restore(PlanContext& c) {
  expect_scales(c);
  c.set_output(0, DType::Float32, c.input(0).shape);
}

void run_restore(RunContext& c) {
  const int64_t width = c.input(0).shape().product_from(1);
  for_each_part(c.output(0), c.input(0).shape()[0], [&](int64_t r) {
    const float scale = c.input<float>(1)[2 * r], bias = c.input<float>(1)[2 * r + 1];
    const uint8_t* codes = c.input<uint8_t>(0) + r * width;
    std::transform(codes, codes + width, c.output<float>(0) + r * width,
                   [=](uint8_t code) { return code * scale + bias; });
  });
}

OPREG_OPERATOR(Rowwise8BitQuantizedToFloat)
    .doc("Restores the rows that FloatToRowwiseQuantized8Bits quantized.")
    .input("codes", DType::UInt8, "Rows, along the first dimension.")
    .input("scale_bias", DType::Float32, kScalesDoc)
    .output("Y", "float32, shaped like the codes.")
    .plan(plan_restore)
    .cpu(run_restore)
    .zero_gradient();

}  // namespace
}  // namespace opreg::segments
