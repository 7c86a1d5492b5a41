// Moving whole segments: padding them to one length, picking some, and splitting between them.
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

struct Padding {
  int64_t max_length;  // -1 if not given.
  bool cut;            // Whether the unpadded side has lost the entries past `max_length`.
  bool lowest = false;
};

// Where each segment starts on the unpadded side. Returns the total.
int64_t ragged_offsets(int64_t* offsets, Indices lengths, const Padding& p) {
  const int64_t most = p.cut && p.max_length >= 0 ? p.max_length : INT64_MAX;
  offsets[0] = 0;
  for (int64_t s = 0; s < lengths.size; ++s)
    offsets[s + 1] = offsets[s] + std::min(lengths[s], most);
  return offsets[lengths.size];
}

Padding plan_pack(PlanContext& c) {
  const int64_t count = c.expect_rank(0, 1).size();
  const TensorInfo& data = c.expect_min_rank(1, 1);
  const Padding p{c.int_arg("max_length", -1), c.bool_arg("cut"), c.bool_arg("pad_minf")};
  OPREG_CHECK(!p.lowest || kFloats.contains(data.dtype), "pad_minf needs floats, but ",
              c.input_name(1), " is ", data.dtype);
  if (p.max_length < 0) {
    c.defer_output(0, data.dtype);
    c.defer_output(1, DType::Bool);
  } else {
    c.set_output(0, data.dtype, Shape{count, p.max_length} + data.shape.from(1));
    c.set_output(1, DType::Bool, {count, p.max_length});
  }
  return p;
}

void run_pack(RunContext& c, const Padding& p) {
  const Tensor& data = c.input(1);
  const Indices lengths = c.indices(0);
  total_length(c, 0);
  Scratch<int64_t> offsets(lengths.size + 1);
  const int64_t total = ragged_offsets(offsets.data(), lengths, p);
  OPREG_CHECK(total == data.shape()[0], "the lengths in ", c.input_name(0), " must add up to ",
              data.shape()[0], ", got ", total);
  int64_t steps = p.max_length;
  if (steps < 0) {
    steps = std::max<int64_t>(id_limit(c, 0) - 1, 0);
    c.allocate_output(0, Shape{lengths.size, steps} + data.shape().from(1));
    if (c.has_output(1)) c.allocate_output(1, {lengths.size, steps});
  }
  const Shape row = data.shape().from(1);
  const RowWriter packed(c.output(0), row.size());
  const bool lowest = p.lowest && c.output(0).size() > 0;
  const Tensor lowest_row = lowest ? filled(data.dtype(), row, -INFINITY) : Tensor{};
  for_each_part(c.output(0), lengths.size, [&](int64_t s) {
    const int64_t kept = std::min(lengths[s], steps);
    RowWriter rest = packed.skipping(s * steps).copy(data, offsets[s], kept);
    lowest ? rest.repeat(lowest_row, 0, steps - kept) : rest.clear(steps - kept);
  });
  if (bool* present = c.output<bool>(1)) {
    for (int64_t s = 0; s < lengths.size; ++s) {
      const int64_t kept = std::min(lengths[s], steps);
      present = std::fill_n(std::fill_n(present, kept, true), steps - kept, false);
    }
  }
}

OPREG_OPERATOR(PackSegments)
    .doc("Pads segments of rows to one length, and stacks them.")
    .input("lengths", kIndices, "How many consecutive rows each segment has.")
    .input("tensor", kTensors, "The rows.")
    .output("packed_tensor", "Of shape [segments, longest length, ...].")
    .optional_output("presence_mask", "Of shape [segments, longest length]: false for padding.")
    .arg("max_length", -1, "The length to pad or cut to, or -1 for that of the longest segment.")
    .arg("pad_minf", 0, "Whether to pad with minus infinity instead of zeros.")
    .arg("cut", 0, "Whether `tensor` already lacks the rows past `max_length`.")
    .ignore_args({"return_presence_mask"})
    .plan(plan_pack)
    .cpu(run_pack);

Padding plan_unpack(PlanContext& c) {
  const TensorInfo& packed = c.expect_min_rank(1, 2);
  c.expect_shape(0, {packed.shape[0]});
  const Padding p{c.int_arg("max_length", -1), c.bool_arg("cut")};
  if (p.max_length >= 0) c.expect_shape(1, packed.shape.with(1, p.max_length));
  c.defer_output(0, packed.dtype);
  return p;
}

void run_unpack(RunContext& c, const Padding& p) {
  const Tensor& packed = c.input(1);
  const int64_t steps = packed.shape()[1];
  const Indices lengths = p.max_length < 0 ? c.checked_indices(0, steps + 1) : c.indices(0);
  total_length(c, 0);
  Scratch<int64_t> offsets(lengths.size + 1);
  const int64_t total = ragged_offsets(offsets.data(), lengths, p);
  const Shape row = packed.shape().from(2);
  const RowWriter rows(c.allocate_output(0, row.inserted(0, total)), row.size());
  for_each_part(c.output(0), lengths.size, [&](int64_t s) {
    const int64_t kept = std::min(lengths[s], steps), lost = offsets[s + 1] - offsets[s] - kept;
    rows.skipping(offsets[s]).copy(packed, s * steps, kept).clear(lost);
  });
}

OPREG_OPERATOR(UnpackSegments)
    .doc("Undoes PackSegments: drops the padding and joins the segments.")
    .input("lengths", kIndices, "How many rows each segment has.")
    .input("tensor", kTensors, "Of shape [segments, padded length, ...].")
    .output("unpacked_tensor", "The rows.")
    .arg("max_length", -1, "The padded length, if segments were cut to it, or -1.")
    .arg("cut", 1, "Whether rows past `max_length` are left out, rather than filled with zeros.")
    .ignore_args({"return_presence_mask", "pad_minf"})
    .plan(plan_unpack)
    .cpu(run_unpack);

void plan_lengths_gather(PlanContext& c) {
  c.expect_rank(1, 1);
  c.expect_rank(2, 1);
  c.defer_output(0, c.expect_min_rank(0, 1).dtype);
}

void run_lengths_gather(RunContext& c) {
  const Tensor& items = c.input(0);
  const Indices lengths = c.checked_lengths(1, items.shape()[0]);
  const Indices picks = c.checked_indices(2, lengths.size);
  Scratch<int64_t> sources(lengths.size + 1), targets(picks.size + 1);
  accumulate_lengths(sources.data(), lengths);
  targets[0] = 0;
  for (int64_t k = 0; k < picks.size; ++k)
    targets[k + 1] = checked_add(targets[k], lengths[picks[k]]);
  Tensor& out = c.allocate_output(0, items.shape().with(0, targets[picks.size]));
  const RowWriter rows(out, items.shape().product_from(1));
  for_each_part(out, picks.size, [&](int64_t k) {
    rows.skipping(targets[k]).copy(items, sources[picks[k]], lengths[picks[k]]);
  });
}

OPREG_OPERATOR(LengthsGather)
    .doc("Picks whole segments of rows, and joins them.")
    .input("ITEMS", kTensors, "The rows.")
    .input("LENGTHS", kIndices, "How many consecutive rows each segment has.")
    .input("INDICES", kIndices, "Segment numbers.")
    .output("Y", "The rows of the picked segments.")
    .plan(plan_lengths_gather)
    .cpu(run_lengths_gather)
    .not_differentiable();

struct Split {
  int axis;
  bool scaled;
};

Split plan_split(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 1);
  OPREG_CHECK(c.input(1).size() % c.num_outputs() == 0, "the ", c.input(1).size(), " lengths in ",
              c.input_name(1), " cannot be shared evenly among ", c.num_outputs(), " outputs");
  for (int j = 0; j < c.num_outputs(); ++j) c.defer_output(j, x.dtype);
  const int channels = c.choice_arg("order", {"NCHW", "NHWC"}) == 0 ? 1 : -1;
  return {normalize_axis(c.has_arg("axis") ? c.int_arg("axis") : channels, x.rank()),
          c.bool_arg("use_scaling_lengths")};
}

void run_split(RunContext& c, const Split& split) {
  const Tensor& x = c.input(0);
  const int64_t extent = x.shape()[split.axis], total = total_length(c, 1);
  const int64_t factor = split.scaled && total > 0 ? extent / total : 1;
  OPREG_CHECK(total * factor == extent, "the lengths in ", c.input_name(1), " must add up to ",
              split.scaled ? "a divisor of " : "", extent, ", got ", total);
  const Indices lengths = c.indices(1);
  const int64_t each = lengths.size / c.num_outputs();
  int64_t start = 0;
  for (int j = 0; j < c.num_outputs(); ++j) {
    int64_t size = 0;
    for (int64_t k = j * each; k < (j + 1) * each; ++k) size += lengths[k] * factor;
    Tensor& out = c.allocate_output(j, x.shape().with(split.axis, size));
    const RowWriter rows(out, x.shape().product_from(split.axis + 1));
    for_each_part(out, x.shape().product(0, split.axis), [&](int64_t block) {
      rows.skipping(block * size).copy(x, block * extent + start, size);
    });
    start += size;
  }
}

OPREG_OPERATOR(SplitByLengths)
    .doc("Splits along an axis so that each output gets an equal number of segments.")
    .input("input", kTensors, "What to split.")
    .input("lengths", kIndices, "The extent of each segment along the axis.")
    .variadic_output("outputs", "The pieces.")
    .optional_arg("axis", ArgType::Int, "The dimension to split. By default, the channels.")
    .arg("order", "NCHW", "NCHW or NHWC: where the channels are.")
    .arg("use_scaling_lengths", 0, "Whether the lengths are multiplied up to cover the axis.")
    .plan(plan_split)
    .cpu(run_split);

}  // namespace
}  // namespace opreg::segments
