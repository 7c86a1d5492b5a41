// Conversions among the ways to describe segments: lengths, offsets, ids and positions.
#include "kernels/movement/gather_scatter.h"
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

void check_fits_int32(int64_t value, const char* what) {
  OPREG_CHECK(value <= INT32_MAX, what, " is ", value, ", which does not fit the int32 output");
}

void plan_int32_vector(PlanContext& c) {
  c.expect_rank(0, 1);
  if (c.has_input(1)) c.expect_min_rank(1, 1);
  c.defer_output(0, DType::Int32);
}

template <bool Positions>
void run_expand_lengths(RunContext& c) {
  const Indices lengths = c.indices(0);
  const int64_t total = total_length(c, 0);
  check_fits_int32(total, "the sum of the lengths");
  check_fits_int32(lengths.size, "the number of lengths");
  int32_t* out = c.allocate_output(0, {total}).data<int32_t>();
  for (int32_t segment = 0; segment < lengths.size; ++segment) {
    const auto length = static_cast<int32_t>(lengths[segment]);
    for (int32_t k = 0; k < length; ++k) *out++ = Positions ? k : segment;
  }
}

OPREG_OPERATOR(LengthsToSegmentIds)
    .doc("The segment of each entry: lengths [2, 0, 1] give [0, 0, 2].")
    .input("lengths", kIndices, "How many entries each segment has.")
    .output("segment_ids", "An int32 for each entry.")
    .plan(plan_int32_vector)
    .cpu(run_expand_lengths<false>)
    .zero_gradient();

OPREG_OPERATOR(LengthsRangeFill)
    .doc("The position of each entry within its segment: lengths [2, 0, 3] give [0, 1, 0, 1, 2].")
    .input("lengths", kIndices, "How many entries each segment has.")
    .output("range_sequence", "An int32 for each entry.")
    .plan(plan_int32_vector)
    .cpu(run_expand_lengths<true>)
    .zero_gradient();

template <bool Ranges>
void run_count_ids(RunContext& c) {
  constexpr int kEach = 1 + Ranges;
  check_sorted(c, 0);
  const int64_t count = c.has_input(1) ? c.input(1).shape()[0] : id_limit(c, 0);
  const Indices ids = c.checked_indices(0, count);
  check_fits_int32(ids.size, "the number of ids");
  int32_t* out = c.allocate_output(0, Ranges ? Shape{count, 2} : Shape{count}).data<int32_t>();
  clear_elements(DType::Int32, out, count * kEach);
  for (int64_t k = 0; k < ids.size; ++k) ++out[ids[k] * kEach + Ranges];
  // As in Caffe2, the empty segments after the last id start at 0.
  for (int64_t s = 1; Ranges && ids.size > 0 && s <= ids[ids.size - 1]; ++s) {
    out[2 * s] = out[2 * s - 2] + out[2 * s - 1];
  }
}

void counts_ids(Schema& schema) {
  schema.input("segment_ids", kIndices, "Each entry's segment, in ascending order.")
      .optional_input("data", kTensors, "Has a row for each segment, the empty last ones too.")
      .plan(plan_int32_vector)
      .zero_gradient();
}

OPREG_OPERATOR(SegmentIdsToLengths)
    .doc("The length of each segment: ids [0, 0, 2] give [2, 0, 1].")
    .with(counts_ids)
    .output("lengths", "An int32 for each segment.")
    .cpu(run_count_ids<false>);

OPREG_OPERATOR(SegmentIdsToRanges)
    .doc("The start and length of each segment: ids [0, 0, 2] give [[0, 2], [2, 0], [2, 1]].")
    .with(counts_ids)
    .output("ranges", "int32, [segments, 2].")
    .cpu(run_count_ids<true>);

void plan_offsets(PlanContext& c) {
  const TensorInfo& lengths = c.expect_rank(0, 1);
  c.set_output(0, lengths.dtype, {lengths.size() + c.bool_arg("include_last_offset")});
}

void run_offsets(RunContext& c) {
  Tensor& out = c.output(0);
  const int64_t total = total_length(c, 0);
  if (out.dtype() == DType::Int32) check_fits_int32(total, "the sum of the lengths");
  Scratch<int64_t> offsets(c.input(0).size() + 1);
  accumulate_lengths(offsets.data(), c.indices(0));
  convert_elements(out.dtype(), out.raw(), DType::Int64, offsets.data(), out.size());
}

OPREG_OPERATOR(LengthsToOffsets)
    .doc("Where each segment starts: lengths [2, 0, 1] give [0, 2, 2].")
    .input("lengths", kIndices, "How many entries each segment has.")
    .output("offsets", "Of the same type.")
    .arg("include_last_offset", 0, "Whether to append where the last segment ends.")
    .plan(plan_offsets)
    .cpu(run_offsets)
    .zero_gradient();

void reads_lengths(Schema& schema) {
  schema.input("lengths", kIndices, "How many entries each segment has.").zero_gradient();
}

void plan_ranges(PlanContext& c) { c.set_output(0, DType::Int32, {c.expect_rank(0, 1).size(), 2}); }

void run_ranges(RunContext& c) {
  check_fits_int32(total_length(c, 0), "the sum of the lengths");
  const Indices lengths = c.indices(0);
  int32_t *out = c.output<int32_t>(0), start = 0;
  for (int64_t s = 0; s < lengths.size; ++s) {
    *out++ = start;
    start += * out++ = static_cast<int32_t>(lengths[s]);
  }
}

OPREG_OPERATOR(LengthsToRanges)
    .doc("The start and length of each segment: lengths [2, 0, 1] give [[0, 2], [2, 0], [2, 1]].")
    .with(reads_lengths)
    .output("ranges", "int32, [segments, 2].")
    .plan(plan_ranges)
    .cpu(run_ranges);

void run_shape(RunContext& c) {
  total_length(c, 0);
  const Indices lengths = c.indices(0);
  OPREG_CHECK(lengths.size > 0, c.input_name(0), " is empty");
  for (int64_t s = 1; s < lengths.size; ++s) {
    OPREG_CHECK(lengths[s] == lengths[0], "the lengths in ", c.input_name(0),
                " must be equal, but ", lengths[s], " at position ", s, " follows ", lengths[0]);
  }
  output_integers(c, 0, {lengths.size, lengths[0]});
}

OPREG_OPERATOR(LengthsToShape)
    .doc("The shape of a matrix with a segment in each row: lengths [3, 3] give [2, 3].")
    .with(reads_lengths)
    .output("shape", "Two int32s.")
    .plan(plan_int32_vector)
    .cpu(run_shape);

double plan_weights(PlanContext& c) {
  c.expect_rank(0, 1);
  c.defer_output(0, DType::Float32);
  return c.float_arg("power");
}

void run_weights(RunContext& c, const double& power) {
  const Indices lengths = c.indices(0);
  float* out = c.allocate_output(0, {total_length(c, 0)}).data<float>();
  for (int64_t s = 0; s < lengths.size; ++s) {
    out = std::fill_n(out, lengths[s], std::pow(float(lengths[s]), float(-power)));
  }
}

OPREG_OPERATOR(LengthsToWeights)
    .doc("Gives each entry the weight `1 / length ** power`, by the length of its segment.")
    .with(reads_lengths)
    .output("weights", "A float32 for each entry.")
    .arg("power", 0.5, "With 1, a weighted sum is the mean.")
    .plan(plan_weights)
    .cpu(run_weights);

int64_t plan_split_lengths(PlanContext& c) {
  c.defer_output(0, DType::Int32);
  if (c.has_input(1)) c.expect_size(1, 1);
  const int64_t parts = c.has_input(1) ? c.input_ints(1)[0] : c.int_arg("n_split");
  OPREG_CHECK(parts > 0, "n_split must be positive, got ", parts);
  c.set_output(0, DType::Int32, {checked_mul(c.expect_rank(0, 1).size(), parts)});
  return parts;
}

void run_split_lengths(RunContext& c, const int64_t& parts) {
  check_fits_int32(id_limit(c, 0) - 1, "the greatest length");
  const Indices lengths = c.indices(0);
  int32_t* out = c.output<int32_t>(0);
  for (int64_t s = 0; s < lengths.size; ++s) {
    const int64_t least = lengths[s] / parts, longer = lengths[s] % parts;
    for (int64_t k = 0; k < parts; ++k) *out++ = static_cast<int32_t>(least + (k < longer));
  }
}

OPREG_OPERATOR(LengthsSplit)
    .doc("Divides each segment into nearly equal ones: lengths [5, 2] in two give [3, 2, 1, 1].")
    .with(reads_lengths)
    .optional_input("n_split", kIndices, "One element, in place of the argument.")
    .output("split_lengths", "`n_split` int32s for each segment.")
    .optional_arg("n_split", ArgType::Int, "How many parts to make of each.")
    .plan(plan_split_lengths)
    .cpu(run_split_lengths);

}  // namespace
}  // namespace opreg::segments
