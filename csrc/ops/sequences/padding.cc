// Adding rows around each segment, and taking them away.
#include "core/traits.h"
#include "kernels/movement/gather_scatter.h"
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

constexpr char kLengthsDoc[] = "How many consecutive rows each segment has.";

struct Margins {
  int64_t start, end;
  int64_t segments, rows, padding;  // The rows of the input, and of all the margins.
  Shape row;

  // Without lengths, all the rows are one segment.
  Indices lengths(const RunContext& c) const {
    return c.has_input(1) ? c.checked_lengths(1, rows) : Indices{&rows, 1};
  }
  Indices padded_lengths(const RunContext& c) const {
    const Indices padded = lengths(c);
    for (int64_t s = 0; s < segments; ++s) {
      OPREG_CHECK(padded[s] >= start + end, "segment ", s, " has ", padded[s],
                  " rows, which is fewer than its padding of ", start, " and ", end);
    }
    return padded;
  }
};

Margins plan_margins(const PlanContext& c) {
  const Shape& data = c.expect_min_rank(0, 1).shape;
  const int64_t start = c.int_arg("padding_width", 0), given = c.int_arg("end_padding_width");
  const int64_t end = given < 0 ? start : given;
  const int64_t count = c.has_input(1) ? c.expect_rank(1, 1).size() : 1;
  return {start, end, count, data[0], checked_mul(checked_add(start, end), count), data.from(1)};
}

void margins(Schema& schema) {
  schema.optional_input("lengths", kIndices, "Each segment's rows. By default there is one.")
      .arg("padding_width", 1, "How many rows of padding come before each segment.")
      .arg("end_padding_width", -1, "How many come after it; -1 for as many.");
}

template <int Sign>
Margins plan_resize(PlanContext& c) {
  const Margins m = plan_margins(c);
  const int64_t rows = checked_add(m.rows, Sign * m.padding);
  OPREG_CHECK(rows >= 0, c.input_name(0), " has ", m.rows, " rows, which is fewer than the ",
              m.padding, " of padding");
  for (const int i : {2, 3}) {
    if (c.has_input(i)) c.expect_size(i, m.row.size());
  }
  OPREG_CHECK(!c.has_output(1) || rows <= INT32_MAX, "the rows are too many for int32 lengths");
  c.set_output(0, c.input(0).dtype, m.row.inserted(0, rows));
  c.set_output(1, DType::Int32, {m.segments});
  return m;
}

void write_lengths(RunContext& c, Indices lengths, int64_t change) {
  int32_t* out = c.output<int32_t>(1);
  for (int64_t s = 0; out && s < lengths.size; ++s) {
    out[s] = static_cast<int32_t>(lengths[s] + change);
  }
}

void run_add(RunContext& c, const Margins& m) {
  const Indices lengths = m.lengths(c);
  RowWriter out(c.output(0), m.row.size());
  const auto pad = [&](int i, int64_t rows) {
    c.has_input(i) ? out.repeat(c.input(i), 0, rows) : out.clear(rows);
  };
  for (int64_t s = 0, first = 0; s < m.segments; first += lengths[s++]) {
    pad(2, m.start);
    out.copy(c.input(0), first, lengths[s]);
    pad(c.has_input(3) ? 3 : 2, m.end);
  }
  write_lengths(c, lengths, m.start + m.end);
}

OPREG_OPERATOR(AddPadding)
    .doc("Puts rows of padding before and after each segment.")
    .input("data", kTensors, "The rows.")
    .with(margins)
    .optional_input("start_padding", like("data"), "The row to pad with. By default, zeros.")
    .optional_input("end_padding", like("data"), "Another for the end.")
    .output("padded", "The padded segments.")
    .optional_output("padded_lengths", "Their int32 lengths.")
    .plan(plan_resize<1>)
    .cpu(run_add);

void run_remove(RunContext& c, const Margins& m) {
  const Indices lengths = m.padded_lengths(c);
  RowWriter out(c.output(0), m.row.size());
  for (int64_t s = 0, first = 0; s < m.segments; first += lengths[s++]) {
    out.copy(c.input(0), first + m.start, lengths[s] - m.start - m.end);
  }
  write_lengths(c, lengths, -m.start - m.end);
}

OPREG_OPERATOR(RemovePadding)
    .doc("Undoes AddPadding.")
    .input("data", kTensors, "The padded rows.")
    .with(margins)
    .output("unpadded", "The segments without their padding.")
    .optional_output("unpadded_lengths", "Their int32 lengths.")
    .plan(plan_resize<-1>)
    .cpu(run_remove);

Margins plan_gather(PlanContext& c) {
  const Margins m = plan_margins(c);
  for (const int j : {0, 1}) c.set_output(j, c.input(0).dtype, m.row);
  return m;
}

void run_gather(RunContext& c, const Margins& m) {
  const Indices lengths = m.padded_lengths(c);
  if (m.row.size() == 0) return;
  const DType dtype = c.input(0).dtype();
  const bool apart = c.has_output(1);
  Tensor padding(dtype, {m.padding, m.row.size()}), sums = filled(dtype, {2, m.row.size()}, 0);
  const Scratch<int64_t> sides(m.padding);
  RowWriter rows(padding, m.row.size());
  int64_t* side = sides.data();
  for (int64_t s = 0, first = 0; s < m.segments; first += lengths[s++]) {
    rows.copy(c.input(0), first, m.start).copy(c.input(0), first + lengths[s] - m.end, m.end);
    side = std::fill_n(std::fill_n(side, m.start, 0), m.end, apart);
  }
  scatter_rows(dtype, ScatterMode::Add, sums.raw(), padding.raw(), {sides.data(), m.padding},
               {1, 2, m.row.size(), m.padding});
  for (int j = 0; j <= apart; ++j) RowWriter(c.output(j), m.row.size()).copy(sums, j);
}

OPREG_OPERATOR(GatherPadding)
    .doc("Sums the rows of padding of all the segments.")
    .input("data", kScatterArithmetic, "The padded rows.")
    .with(margins)
    .output("start_sum", "The sum of those at the start, or of all if it is the only output.")
    .optional_output("end_sum", "The sum of those at the end.")
    .trait(traits::kAlong, "front")
    .plan(plan_gather)
    .cpu(run_gather);

struct Target {
  int64_t length;
  double value;
};

Target plan_lengths_pad(PlanContext& c) {
  const TensorInfo& data = c.expect_min_rank(0, 1);
  const Target target{c.int_arg("target_length", 1), c.float_arg("padding_value")};
  const int64_t rows = checked_mul(c.expect_rank(1, 1).size(), target.length);
  c.set_output(0, data.dtype, data.shape.with(0, rows));
  return target;
}

void run_lengths_pad(RunContext& c, const Target& target) {
  const Tensor& data = c.input(0);
  const Indices lengths = c.checked_lengths(1, data.shape()[0]);
  for (int64_t s = 0; s < lengths.size; ++s) {
    OPREG_CHECK(lengths[s] <= target.length, "segment ", s, " has ", lengths[s],
                " rows, but target_length is ", target.length);
  }
  if (c.output(0).size() == 0) return;
  const Tensor padding = filled(data.dtype(), data.shape().from(1), target.value);
  RowWriter out(c.output(0), padding.size());
  for (int64_t s = 0, first = 0; s < lengths.size; first += lengths[s++]) {
    out.copy(data, first, lengths[s]).repeat(padding, 0, target.length - lengths[s]);
  }
}

OPREG_OPERATOR(LengthsPad)
    .doc("Pads the end of each segment, so that all have one length.")
    .input("data", kPlain, "The rows.")
    .input("lengths", kIndices, kLengthsDoc)
    .output("padded", "`target_length` rows for each segment.")
    .required_arg("target_length", ArgType::Int, "No segment may be longer.")
    .arg("padding_value", 0.0, "What to pad with.")
    .plan(plan_lengths_pad)
    .cpu(run_lengths_pad)
    .zero_gradient();

void plan_pad_empty(PlanContext& c) {
  OPREG_CHECK(c.num_outputs() == c.num_inputs(), "each of the ", c.num_inputs(),
              " inputs needs an output, got ", c.num_outputs());
  c.expect_rank(0, 1);
  for (int i = 0; i < c.num_inputs(); ++i) c.defer_output(i, c.expect_min_rank(i, 1).dtype);
}

void run_pad_empty(RunContext& c) {
  int64_t rows = segments::total_length(c, 0);
  for (int i = 1; i < c.num_inputs(); ++i) c.checked_lengths(0, c.input(i).shape()[0]);
  const Indices lengths = c.indices(0);
  Ints padded(lengths.size);
  for (int64_t s = 0; s < lengths.size; ++s) {
    padded[s] = std::max<int64_t>(lengths[s], 1);
    rows = checked_add(rows, lengths[s] == 0);
  }
  for (int i = 1; i < c.num_inputs(); ++i) c.allocate_output(i, c.input(i).shape().with(0, rows));
  output_integers(c, 0, padded);
  for (int i = 1; i < c.num_inputs(); ++i) {
    RowWriter out(c.output(i), c.input(i).shape().product_from(1));
    for (int64_t s = 0, first = 0; s < lengths.size; first += lengths[s++]) {
      out.copy(c.input(i), first, lengths[s]).clear(lengths[s] == 0);
    }
  }
}

OPREG_OPERATOR(PadEmptySamples)
    .doc("Gives each empty segment one row of zeros.")
    .input("lengths", kIndices, kLengthsDoc)
    .variadic_input("features", kTensors, "Tensors whose rows are in those segments.", 0)
    .output("padded_lengths", "The new lengths.")
    .variadic_output("padded", "The new rows of each tensor.", 0)
    .plan(plan_pad_empty)
    .cpu(run_pad_empty)
    .not_differentiable();

}  // namespace
}  // namespace opreg
