// Batches of sequences that are laid out step by step, as [steps, examples, ...].
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

constexpr char kLengthsDoc[] = "How many steps each example has.";

void plan_pack(PlanContext& c) {
  c.expect_rank(1, 1);
  if (c.has_input(2)) c.expect_min_rank(2, 1);
  c.defer_output(0, c.expect_min_rank(0, 1).dtype);
}

void run_pack(RunContext& c) {
  const Tensor& values = c.input(0);
  const Indices lengths = c.checked_lengths(1, values.shape()[0]);
  const int64_t steps =
      c.has_input(2) ? c.input(2).shape()[0] : std::max<int64_t>(segments::id_limit(c, 1) - 1, 0);
  c.checked_indices(1, steps + 1);
  const Shape row = values.shape().from(1);
  const RowWriter packed(c.allocate_output(0, Shape{steps, lengths.size} + row), row.size());
  const Scratch<int64_t> starts(lengths.size + 1);
  segments::accumulate_lengths(starts.data(), lengths);
  for_each_part(c.output(0), steps, [&](int64_t t) {
    RowWriter out = packed.skipping(t * lengths.size);
    for (int64_t e = 0; e < lengths.size; ++e) {
      t < lengths[e] ? out.copy(values, starts[e] + t) : out.clear(1);
    }
  });
}

OPREG_OPERATOR(PackRNNSequence)
    .doc("Lays sequences out step by step, padded with zeros to the longest.")
    .input("values", kTensors, "The rows of one sequence after another.")
    .input("lengths", kIndices, kLengthsDoc)
    .optional_input("like", kTensors, "Its first dimension is the number of steps to pad to.")
    .output("packed", "[steps, examples, ...].")
    .plan(plan_pack)
    .cpu(run_pack)
    .gradient("UnpackRNNSequence", {"dpacked", "lengths"}, {"dvalues"});

template <bool KeepsShape>
void plan_packed(PlanContext& c) {
  const TensorInfo& packed = c.expect_min_rank(0, 2);
  c.expect_shape(1, {packed.shape[1]});
  KeepsShape ? c.set_output(0, packed) : c.defer_output(0, packed.dtype);
}

void packed_inputs(Schema& schema) {
  schema.input("packed", kTensors, "[steps, examples, ...].")
      .input("lengths", kIndices, kLengthsDoc);
}

void run_unpack(RunContext& c) {
  const Tensor& packed = c.input(0);
  const Indices lengths = c.checked_indices(1, packed.shape()[0] + 1);
  const Shape row = packed.shape().from(2);
  const Scratch<int64_t> starts(lengths.size + 1);
  segments::accumulate_lengths(starts.data(), lengths);
  const RowWriter values(c.allocate_output(0, row.inserted(0, starts[lengths.size])), row.size());
  for_each_part(c.output(0), lengths.size, [&](int64_t e) {
    RowWriter out = values.skipping(starts[e]);
    for (int64_t t = 0; t < lengths[e]; ++t) out.copy(packed, t * lengths.size + e);
  });
}

OPREG_OPERATOR(UnpackRNNSequence)
    .doc("Undoes PackRNNSequence.")
    .with(packed_inputs)
    .output("values", "The rows of one sequence after another.")
    .plan(plan_packed<false>)
    .cpu(run_unpack)
    .gradient("PackRNNSequence", {"dvalues", "lengths", "packed"}, {"dpacked"});

void run_reverse(RunContext& c) {
  const Tensor& packed = c.input(0);
  const int64_t steps = packed.shape()[0];
  const Indices lengths = c.checked_indices(1, steps + 1);
  const RowWriter reversed(c.output(0), packed.shape().product_from(2));
  for_each_part(c.output(0), steps, [&](int64_t t) {
    RowWriter out = reversed.skipping(t * lengths.size);
    for (int64_t e = 0; e < lengths.size; ++e) {
      out.copy(packed, (t < lengths[e] ? lengths[e] - 1 - t : t) * lengths.size + e);
    }
  });
}

OPREG_OPERATOR(ReversePackedSegs)
    .doc("Reverses each sequence, and leaves its padding where it is.")
    .with(packed_inputs)
    .output("reversed", "Of the same shape.")
    .plan(plan_packed<true>)
    .cpu(run_reverse)
    .gradient("ReversePackedSegs", {"dreversed", "lengths"}, {"dpacked"});

// X is seen as [batches, rows, columns, repeats].
struct Masking {
  enum Mode { Sequence, Window, Upper, Lower, UpperDiagonal, LowerDiagonal } mode;
  int64_t rows, columns, repeats, radius;
  double fill;

  // The columns that a row keeps. `given` is its length or its centre.
  std::pair<int64_t, int64_t> kept(int64_t row, int64_t given) const {
    switch (mode) {
      case Sequence: return {0, given};
      case Window: return {given - radius, given + radius + 1};
      case Upper: return {0, row + 1};
      case UpperDiagonal: return {0, row};
      case Lower: return {row, columns};
      case LowerDiagonal: break;
    }
    return {row + 1, columns};
  }
};

Masking plan_mask(PlanContext& c) {
  const Shape& x = c.input(0).shape;
  const auto mode = static_cast<Masking::Mode>(
      c.choice_arg("mode", {"sequence", "window", "upper", "lower", "upperdiag", "lowerdiag"}));
  const int axis = c.axis_arg("axis", x.rank());
  const int first = c.has_arg("batch") ? c.axis_arg("batch", x.rank()) + 1 : 0;
  const int last =
      c.has_arg("repeat_from_axis") ? c.axis_arg("repeat_from_axis", x.rank()) : x.rank();
  OPREG_CHECK(first <= axis && axis <= last,
              "`batch` must come before `axis`, and `repeat_from_axis` must not");
  const Masking mask{mode,
                     x.product(first, axis),
                     x.product(axis, last),
                     x.product_from(last),
                     c.int_arg("radius", 0, INT32_MAX),
                     c.bool_arg("grad") ? 0 : c.float_arg("fill_val")};
  if (mode <= Masking::Window) c.expect_size(1, mask.rows);
  c.set_output(0, c.input(0));
  return mask;
}

void run_mask(RunContext& c, const Masking& mask) {
  Tensor& y = c.output(0);
  if (y.size() == 0) return;
  const Indices given = mask.mode <= Masking::Window ? c.indices(1) : Indices{};
  const Tensor fill = filled(y.dtype(), {}, mask.fill);
  const RowWriter masked(y);
  const int64_t width = mask.columns * mask.repeats;
  for_each_part(y, y.size() / width, [&](int64_t line) {
    const int64_t row = line % mask.rows, far = INT64_MAX / 2;
    const auto [low, high] = mask.kept(row, given.data ? std::clamp(given[row], -far, far) : 0);
    const int64_t begin = std::clamp<int64_t>(low, 0, mask.columns) * mask.repeats;
    const int64_t end = std::clamp<int64_t>(high, 0, mask.columns) * mask.repeats;
    RowWriter out = masked.skipping(line * width);
    out.repeat(fill, 0, begin).copy(c.input(0), line * width + begin, end - begin);
    out.repeat(fill, 0, width - end);
  });
}

OPREG_OPERATOR(SequenceMask)
    .doc("Overwrites part of each row of a matrix, as before a softmax in attention.")
    .input("X", kFloats, "A matrix, whose columns are the dimensions from `axis` on.")
    .optional_input("positions", kIndices, "Each row's length, or the centre of its window.")
    .output("Y", "Shaped like X.")
    .required_arg("mode", ArgType::String,
                  "What to overwrite: past a length (sequence), outside a window, or the triangle "
                  "upper or lower, which upperdiag and lowerdiag extend to the diagonal.")
    .arg("axis", 1, "Where the columns begin.")
    .optional_arg("batch", ArgType::Int, "The dimensions up to this one number separate matrices.")
    .optional_arg("repeat_from_axis", ArgType::Int, "The dimensions from here are masked alike.")
    .arg("radius", 10, "How far a window reaches on each side.")
    .arg("fill_val", -std::numeric_limits<double>::infinity(), "What to write.")
    .arg("grad", 0, "Whether to write zeros, as the gradient does.")
    .plan(plan_mask)
    .cpu(run_mask);

bool plan_decode(PlanContext& c) {
  const Shape& scores = c.expect_rank(0, 3).shape;
  OPREG_CHECK(scores[2] > 0, c.input_name(0), " has no classes: ", scores);
  if (c.has_input(1)) c.expect_shape(1, {scores[1]});
  c.set_output(0, DType::Int32, {scores[1]});
  c.defer_output(1, DType::Int32);
  return c.bool_arg("merge_repeated");
}

template <class T>
void run_decode(RunContext& c, const bool& merge) {
  const Shape& shape = c.input(0).shape();
  const int64_t steps = shape[0], examples = shape[1], classes = shape[2];
  const Indices lengths = c.has_input(1) ? c.checked_indices(1, steps + 1) : Indices{};
  Ints labels;
  for (int64_t e = 0; e < examples; ++e) {
    const size_t before = labels.size();
    for (int64_t t = 0, previous = 0; t < (c.has_input(1) ? lengths[e] : steps); ++t) {
      const T* scores = c.input<T>(0) + (t * examples + e) * classes;
      const int64_t best = std::max_element(scores, scores + classes) - scores;
      if (best != 0 && !(merge && best == previous)) labels.push_back(best);
      previous = best;
    }
    c.output<int32_t>(0)[e] = static_cast<int32_t>(labels.size() - before);
  }
  output_integers(c, 1, labels);
}

OPREG_OPERATOR(CTCGreedyDecoder)
    .doc("Takes the best class at each step, and drops class 0, which is the blank.")
    .input("scores", kFloats, "[steps, examples, classes].")
    .optional_input("lengths", kIndices, kLengthsDoc)
    .output("label_counts", "How many labels each example got, as int32.")
    .output("labels", "The int32 labels, example after example.")
    .arg("merge_repeated", 1, "Whether a run of one class gives one label.")
    .plan(plan_decode)
    .cpu(OPREG_EACH(run_decode, float, double))
    .zero_gradient();

}  // namespace
}  // namespace opreg
