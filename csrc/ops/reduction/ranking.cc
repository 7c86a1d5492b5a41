// The positions of the greatest and least elements along an axis.
#include "core/traits.h"
#include "ops/reduction/lines.h"
#include "ops/reduction/selection.h"

namespace opreg {
namespace {

struct Search {
  Lines lines;
  bool from_end;
};

Search plan_arg_extremum(PlanContext& c) {
  const Shape& shape = c.input(0).shape;
  const int axis = c.axis_arg("axis", shape.rank());
  OPREG_CHECK(shape[axis] > 0, c.input_name(0), " of shape ", shape, " is empty along axis ", axis);
  c.set_output(0, DType::Int64, c.bool_arg("keepdims") ? shape.with(axis, 1) : shape.erased(axis));
  return {{shape, axis}, c.bool_arg("select_last_index")};
}

template <class T, bool kMax>
void run_arg_extremum(RunContext& c, const Search& search) {
  const Lines& lines = search.lines;
  const int64_t start = search.from_end ? lines.length - 1 : 0, step = search.from_end ? -1 : 1;
  const auto beats = [](T x, T best) { return !(kMax ? x <= best : x >= best) && best == best; };
  lines.for_each_strip([&](int64_t o, int64_t first, int64_t count) {
    const T* x = c.input<T>(0) + o * lines.length * lines.inner + first;
    int64_t* positions = c.output<int64_t>(0) + o * lines.inner + first;
    if (lines.inner == 1) {  // Apart, so that the best stays in a register.
      const int64_t length = lines.length;
      T best = x[*positions = start];
      for (int64_t k = 1, at = start + step; k < length; ++k, at += step) {
        if (OPREG_UNLIKELY(beats(x[at], best))) best = x[*positions = at];
      }
      return;
    }
    T best[Lines::kStrip];
    std::copy_n(x + start * lines.inner, count, best);
    std::fill_n(positions, count, start);
    for (int64_t k = 1, at = start + step; k < lines.length; ++k, at += step) {
      for (int64_t j = 0; j < count; ++j) {
        if (OPREG_UNLIKELY(beats(x[at * lines.inner + j], best[j]))) {
          best[j] = x[at * lines.inner + j];
          positions[j] = at;
        }
      }
    }
  });
}

template <class T>
constexpr auto& run_arg_max = run_arg_extremum<T, true>;
template <class T>
constexpr auto& run_arg_min = run_arg_extremum<T, false>;

void arg_extremum_parts(Schema& schema) {
  schema.input("X", kNumbers, "A tensor that is not empty along `axis`.")
      .output("positions", "int64.")
      .arg("axis", -1, "The dimension to search along.")
      .arg("keepdims", 1, "Whether that dimension remains, with length 1.")
      .arg("select_last_index", 0, "Whether the last of several that tie wins, and not the first.")
      .trait(traits::kAlong, "axis")
      .plan(plan_arg_extremum)
      .zero_gradient();
}

OPREG_OPERATOR(ArgMax)
    .doc("The position of the greatest element along an axis, or of a NaN.")
    .with(arg_extremum_parts)
    .cpu(OPREG_EACH(run_arg_max, float, double, int64_t, uint64_t));

OPREG_OPERATOR(ArgMin)
    .doc("The position of the least element along an axis, or of a NaN.")
    .with(arg_extremum_parts)
    .cpu(OPREG_EACH(run_arg_min, float, double, int64_t, uint64_t));

struct Selection {
  Lines lines;
  int64_t k;
  bool largest;
};

Selection plan_top_k(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  const int axis = c.axis_arg("axis", x.rank());
  c.defer_output(0, x.dtype);
  for (const int j : {1, 2}) c.defer_output(j, DType::Int64);
  if (c.has_input(1)) c.expect_size(1, 1);
  const int64_t k = c.has_input(1) ? c.input_ints(1)[0] : c.int_arg("k");
  OPREG_CHECK(k >= 0, "k must not be negative, got ", k);
  const Shape shape = x.shape.with(axis, k);
  c.set_output(0, x.dtype, shape);
  c.set_output(1, DType::Int64, shape);
  c.set_output(2, DType::Int64, {shape.size()});
  return {{x.shape, axis}, k, c.bool_arg("largest")};
}

template <class T>
void run_top_k(RunContext& c, const Selection& selection) {
  const Lines& lines = selection.lines;
  const int64_t k = selection.k, found = std::min(k, lines.length);
  const T* x = c.input<T>(0);
  T* values = c.output<T>(0);
  int64_t *positions = c.output<int64_t>(1), *flat = c.output<int64_t>(2);
  if (k == 0) return;
  parallel_for(
      lines.outer * lines.inner, grain_for(8 * lines.length), [&](int64_t begin, int64_t end) {
        const Scratch<Candidate> pool(2 * found);
        for (int64_t line = begin; line < end; ++line) {
          const int64_t o = line / lines.inner, j = line % lines.inner;
          const int64_t from = o * lines.length * lines.inner + j;
          if (found > 0)
            select_best(pool.data(), found, x + from, lines.length, lines.inner, selection.largest);
          for (int64_t rank = 0; rank < k; ++rank) {
            const int64_t to = (o * k + rank) * lines.inner + j;
            const int64_t source = rank < found ? from + pool[rank].position * lines.inner : -1;
            values[to] = rank < found ? x[source] : 0;
            positions[to] = rank < found ? pool[rank].position : -1;
            if (flat) flat[to] = source;
          }
        }
      });
}

OPREG_OPERATOR(TopK)
    .doc(
        "The k greatest elements along an axis, in order, the earlier first among ties. NaN is the "
        "greatest of all. If there are fewer than k, the rest are 0, at position -1.")
    .input("X", kNumbers, "A tensor of any shape.")
    .optional_input("k", kIndices, "One element, in place of the argument `k`.")
    .output("values", "Like X, with length k along the axis.")
    .output("positions", "Where each is along the axis, as int64.")
    .optional_output("flat_positions", "Where each is in the flattened X, as a vector.")
    .optional_arg("k", ArgType::Int, "How many to take.")
    .arg("axis", -1, "The dimension to search along.")
    .arg("largest", 1, "Whether to take the greatest, and not the least.")
    .trait(traits::kAlong, "axis")
    .plan(plan_top_k)
    .cpu(OPREG_EACH(run_top_k, float, double, int64_t, uint64_t))
    .gradient("TopKGradient", {"dvalues", "positions", "X"}, {"dX"});

Selection plan_top_k_gradient(PlanContext& c) {
  const Shape& shape = c.input(2).shape;
  const int axis = c.axis_arg("axis", shape.rank());
  const int64_t k = c.expect_rank(0, shape.rank()).shape[axis];
  c.expect_shape(0, shape.with(axis, k));
  c.expect_same_shape(1, 0);
  c.set_output(0, c.input(0).dtype, shape);
  return {{shape, axis}, k, true};
}

template <class T>
void run_top_k_gradient(RunContext& c, const Selection& selection) {
  const Lines& lines = selection.lines;
  const Indices positions = c.indices(1);
  for (int64_t i = 0; i < positions.size; ++i) {
    OPREG_CHECK(positions[i] >= -1 && positions[i] < lines.length, c.input_name(1), " has ",
                positions[i], " at position ", i, ", which is out of the range [-1, ", lines.length,
                ")");
  }
  if (c.output(0).size() == 0) return;
  const T* dvalues = c.input<T>(0);
  lines.for_each_strip([&](int64_t o, int64_t first, int64_t count) {
    T* dx = c.output<T>(0) + o * lines.length * lines.inner + first;
    if (count == lines.inner) {
      std::fill_n(dx, lines.length * count, T{0});
    } else {
      for (int64_t at = 0; at < lines.length; ++at) std::fill_n(dx + at * lines.inner, count, T{0});
    }
    for (int64_t rank = 0; rank < selection.k; ++rank) {
      const int64_t from = (o * selection.k + rank) * lines.inner + first;
      for (int64_t j = 0; j < count; ++j) {
        if (positions[from + j] >= 0)
          dx[positions[from + j] * lines.inner + j] += dvalues[from + j];
      }
    }
  });
}

OPREG_OPERATOR(TopKGradient)
    .doc("The gradient of TopK.")
    .input("dvalues", kFloats, "The gradient of the values.")
    .input("positions", kIndices, "Where they came from.")
    .input("X", kTensors, "What was searched. Gives only its shape.")
    .output("dX", "The gradient of X.")
    .arg("axis", -1, "As in TopK.")
    .ignore_args({"k"})
    .plan(plan_top_k_gradient)
    .cpu(OPREG_EACH(run_top_k_gradient, float, double));

}  // namespace
}  // namespace opreg
