// TopK where the lines differ in length, or in how many elements are taken from them.
#include "kernels/movement/gather_scatter.h"
#include "ops/embeddings/segments.h"
#include "ops/reduction/selection.h"

namespace opreg {
namespace {

// Line i is the elements from starts[i] to starts[i + 1], and fills the results from slots[i] to
// slots[i + 1].
struct RaggedLines {
  explicit RaggedLines(int64_t count) : starts(count + 1), slots(count + 1) {}
  int64_t count() const { return static_cast<int64_t>(starts.size()) - 1; }

  // Calls `visit(slot, element)` for the positions in input `i`, with -1 for padding.
  template <class Visit>
  void follow(const RunContext& c, int i, const Visit& visit) const {
    const Indices positions = c.indices(i);
    OPREG_CHECK(positions.size == slots.back(), c.input_name(i), " must have ", slots.back(),
                " elements, got ", positions.size);
    for (int64_t line = 0; line < count(); ++line) {
      const int64_t length = starts[line + 1] - starts[line];
      for (int64_t slot = slots[line]; slot < slots[line + 1]; ++slot) {
        OPREG_CHECK(positions[slot] >= -1 && positions[slot] < length, c.input_name(i), " has ",
                    positions[slot], " at position ", slot, ", which is out of the range [-1, ",
                    length, ")");
        visit(slot, positions[slot] < 0 ? -1 : starts[line] + positions[slot]);
      }
    }
  }
  void check(const RunContext& c, int i) const {
    follow(c, i, [](int64_t, int64_t) {});
  }

  Ints starts, slots;
};

RaggedLines segment_lines(Indices lengths, int64_t k) {
  RaggedLines lines(lengths.size);
  segments::accumulate_lengths(lines.starts.data(), lengths);
  for (int64_t line = 0; line <= lengths.size; ++line) lines.slots[line] = line * k;
  return lines;
}

// Of X and k, which are inputs 0 and 1.
RaggedLines row_lines(const RunContext& c) {
  const int64_t length = c.input(0).shape().back();
  const Indices counts = c.checked_indices(1, length + 1);
  RaggedLines lines(counts.size);
  segments::accumulate_lengths(lines.slots.data(), counts);
  for (int64_t line = 0; line <= counts.size; ++line) lines.starts[line] = line * length;
  return lines;
}

template <class T>
void select(RunContext& c, const RaggedLines& lines) {
  const T* x = c.input<T>(0);
  T* values = c.output<T>(0);
  const Scratch<int64_t> positions(lines.slots.back());
  const int64_t work = 8 * c.input(0).size() / std::max<int64_t>(lines.count(), 1);
  if (c.has_input(2)) {
    lines.follow(c, 2, [&](int64_t slot, int64_t at) {
      values[slot] = at < 0 ? 0 : x[at];
      positions[slot] = c.indices(2)[slot];
    });
  } else {
    parallel_for(lines.count(), grain_for(work), [&](int64_t begin, int64_t end) {
      std::vector<Candidate> pool;
      for (int64_t line = begin; line < end; ++line) {
        const int64_t first = lines.starts[line], length = lines.starts[line + 1] - first;
        const int64_t slot = lines.slots[line], k = lines.slots[line + 1] - slot;
        const int64_t found = std::min(k, length);
        pool.resize(2 * found);
        if (found > 0) select_best(pool.data(), found, x + first, length, 1, true);
        for (int64_t rank = 0; rank < k; ++rank) {
          positions[slot + rank] = rank < found ? pool[rank].position : -1;
          values[slot + rank] = rank < found ? x[first + pool[rank].position] : 0;
        }
      }
    });
  }
  Tensor& out = c.output(1);
  convert_elements(out.dtype(), out.raw(), DType::Int64, positions.data(), out.size());
}

template <class T>
void put_back(RunContext& c, const RaggedLines& lines, int values, int positions) {
  lines.check(c, positions);
  const T* dvalues = c.input<T>(values);
  T* dx = c.output<T>(0);
  clear_elements(dtype_of<T>, dx, c.output(0).size());
  lines.follow(c, positions, [&](int64_t slot, int64_t at) {
    if (at >= 0) dx[at] += dvalues[slot];
  });
}

void selects(Schema& schema) {
  schema.optional_input("at", kIndices, "Positions to take without a search, for second gradients.")
      .output("values", "The greatest elements in order, the earlier first among ties.");
}

int64_t plan_segments(PlanContext& c) {
  const Shape shape{c.expect_rank(1, 1).size(), c.int_arg("k", 1)};
  c.set_output(0, c.expect_rank(0, 1).dtype, shape);
  c.set_output(1, DType::Int32, shape);
  return shape[1];
}

template <class T>
void run_segments(RunContext& c, const int64_t& k) {
  const RaggedLines lines = segment_lines(c.checked_lengths(1, c.input(0).size()), k);
  if (c.has_input(2)) lines.check(c, 2);
  select<T>(c, lines);
}

constexpr char kLengthsDoc[] = "How many consecutive elements each segment has.";

OPREG_OPERATOR(LengthsTopK)
    .doc("TopK of each segment of a vector. Where there are fewer than k, the rest are 0, at -1.")
    .input("X", kFloats, "A vector.")
    .input("lengths", kIndices, kLengthsDoc)
    .with(selects)
    .output("positions", "Where each is in its segment: int32, [segments, k].")
    .required_arg("k", ArgType::Int, "How many to take.")
    .plan(plan_segments)
    .cpu(OPREG_EACH(run_segments, float, double))
    .gradient("LengthsTopKGradient", {"lengths", "positions", "dvalues"}, {"dX"});

int64_t plan_segments_gradient(PlanContext& c) {
  const int64_t k = c.int_arg("k", 1);
  for (const int i : {1, 2}) c.expect_shape(i, {c.expect_rank(0, 1).size(), k});
  c.defer_output(0, c.input(2).dtype);
  c.dispatch_on(c.input(2).dtype);
  return k;
}

template <class T>
void run_segments_gradient(RunContext& c, const int64_t& k) {
  c.allocate_output(0, {segments::total_length(c, 0)});
  put_back<T>(c, segment_lines(c.indices(0), k), 2, 1);
}

OPREG_OPERATOR(LengthsTopKGradient)
    .doc("The gradient of LengthsTopK.")
    .input("lengths", kIndices, kLengthsDoc)
    .input("positions", kIndices, "Where the values came from.")
    .input("dvalues", kFloats, "Their gradient.")
    .output("dX", "The gradient of X.")
    .required_arg("k", ArgType::Int, "As in LengthsTopK.")
    .plan(plan_segments_gradient)
    .cpu(OPREG_EACH(run_segments_gradient, float, double));

void expect_counts(const PlanContext& c) {
  const Shape& x = c.expect_min_rank(0, 1).shape;
  c.expect_size(1, x.product(0, x.rank() - 1));
}

void plan_rows(PlanContext& c) {
  expect_counts(c);
  c.defer_output(0, c.input(0).dtype);
  c.defer_output(1, DType::Int64);
}

template <class T>
void run_rows(RunContext& c) {
  const RaggedLines lines = row_lines(c);
  if (c.has_input(2)) lines.check(c, 2);
  for (const int j : {0, 1}) c.allocate_output(j, {lines.slots.back()});
  select<T>(c, lines);
}

void rows_and_counts(Schema& schema) {
  schema.input("X", kFloats, "Rows, along the last dimension.")
      .input("k", kIndices, "How many to take from each.");
}

OPREG_OPERATOR(FlexibleTopK)
    .doc("TopK with a k for each row. The results are vectors, with one row's after another's.")
    .with(rows_and_counts)
    .with(selects)
    .output("positions", "Where each is in its row, as int64.")
    .plan(plan_rows)
    .cpu(OPREG_EACH(run_rows, float, double))
    .gradient("FlexibleTopKGradient", {"X", "k", "dvalues", "positions"}, {"dX"});

void plan_rows_gradient(PlanContext& c) {
  expect_counts(c);
  c.expect_same_shape(3, 2);
  c.set_output(0, c.input(0));
}

template <class T>
void run_rows_gradient(RunContext& c) {
  put_back<T>(c, row_lines(c), 2, 3);
}

OPREG_OPERATOR(FlexibleTopKGradient)
    .doc("The gradient of FlexibleTopK.")
    .with(rows_and_counts)
    .input("dvalues", like("X"), "The gradient of the values.")
    .input("positions", kIndices, "Where they came from.")
    .output("dX", "Shaped like X.")
    .plan(plan_rows_gradient)
    .cpu(OPREG_EACH(run_rows_gradient, float, double));

}  // namespace
}  // namespace opreg
