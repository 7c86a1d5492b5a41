// Conversions among the ways to describe segments: lengths, offsets, ids and positions.
#include "kernels/movement/gather_scatter.h"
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

void run_count_ids(RunContext& c) {
  check_sorted(c, 0);
  const int64_t count = c.has_input(1) ? c.input(1).shape()[0] : id_limit(c, 0);
  const Indices ids = c.checked_indices(0, count);
  check_fits_int32(ids.size, "the number of ids");
  int32_t* lengths = c.allocate_output(0, {count}).data<int32_t>();
  clear_elements(DType::Int32, lengths, count);
  for (int64_t k = 0; k < ids.size; ++k) ++lengths[ids[k]];
}

OPREG_OPERATOR(SegmentIdsToLengths)
    .doc("The length of each segment: ids [0, 0, 2] give [2, 0, 1].")
    .input("segment_ids", kIndices, "Each entry's segment, in ascending order.")
    .optional_input("data", kTensors, "Has a row for each segment, the empty last ones too.")
    .output("lengths", "An int32 for each segment.")
    .plan(plan_int32_vector)
    .cpu(run_count_ids)
    .zero_gradient();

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

}  // namespace
}  // namespace opreg::segments
