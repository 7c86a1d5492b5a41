// The operator that `opreg.optimize` puts in place of attention and the transposes around it.
#include "kernels/attention/attention.h"

#include <numeric>

#include "core/operator.h"

namespace opreg {
namespace {

// A tensor seen as a stack of matrices, with its axes in any order.
struct Stack {
  Shape shape, strides;

  int rank() const { return shape.rank(); }
  Shape batch() const { return shape.slice(0, rank() - 2); }
  int64_t rows() const { return shape[rank() - 2]; }
  int64_t columns() const { return shape.back(); }

  Stack permuted(const Ints& axes) const {
    Stack result;
    for (const int64_t axis : axes) {
      result.shape.push_back(shape[static_cast<int>(axis)]);
      result.strides.push_back(strides[static_cast<int>(axis)]);
    }
    return result;
  }

  // Matrix `index` of the broadcast batch `all`. A single row is broadcast too.
  template <class T>
  MatrixView<T> matrix(const T* data, const Shape& all, int64_t index) const {
    for (int back = 1; back <= rank() - 2; ++back) {
      const int64_t extent = all[all.rank() - back];
      if (shape[rank() - 2 - back] != 1) data += index % extent * strides[rank() - 2 - back];
      index /= extent;
    }
    return {data, strides[rank() - 2], strides.back()};
  }
};

Stack stored(const Shape& shape) { return {shape, shape.strides()}; }

// Rows must be runs of memory, or for K either rows or columns, as the matrix product needs.
Ints order_of(const PlanContext& c, const char* name, int rank, bool may_swap = false) {
  Ints usual(rank);
  std::iota(usual.begin(), usual.end(), 0);
  if (!c.has_arg(name)) return usual;
  const Ints& axes = c.ints_arg(name);
  OPREG_CHECK(std::is_permutation(axes.begin(), axes.end(), usual.begin(), usual.end()),
              "argument '", name, "' must list each of ", rank, " axes once, got ", axes);
  OPREG_CHECK(axes.back() == rank - 1 || (may_swap && axes[rank - 2] == rank - 1), "argument '",
              name, "' must keep the last axis last", may_swap ? " or last but one" : "", ", got ",
              axes);
  return axes;
}

Stack operand(const PlanContext& c, int i, const char* name) {
  const Shape& shape = c.expect_min_rank(i, 2).shape;
  return stored(shape).permuted(order_of(c, name, shape.rank(), i == 1));
}

struct Heads {
  Stack q, k, v, mask, y;
  Shape batch;
  double scale;
  bool zero_nans;
};

Heads plan_attention(PlanContext& c) {
  Heads h{operand(c, 0, "axes_q"), operand(c, 1, "axes_k"), operand(c, 2, "axes_v"), {}, {}, {},
          c.float_arg("scale"),    c.bool_arg("zero_nans")};
  if (const int rank = h.k.rank(); c.bool_arg("trans_k")) {
    std::swap(h.k.shape[rank - 2], h.k.shape[rank - 1]);
    std::swap(h.k.strides[rank - 2], h.k.strides[rank - 1]);
  }
  OPREG_CHECK(h.q.columns() == h.k.rows(), "the queries in ", c.input_name(0), " have ",
              h.q.columns(), " features, but the keys in ", c.input_name(1), " have ", h.k.rows());
  const Shape mask = c.has_input(3) ? c.input(3).shape : Shape{};
  h.mask = stored(Shape::filled(std::max(2 - mask.rank(), 0), 1) + mask);
  const Shape scores = broadcast_shapes(
      broadcast_shapes(h.q.batch(), h.k.batch()) + Shape{h.q.rows(), h.k.columns()}, mask);
  scores.checked_size();
  OPREG_CHECK(c.axis_arg("axis", scores.rank()) == scores.rank() - 1,
              "argument 'axis' must be the last of the scores, whose shape is ", scores);
  OPREG_CHECK(scores.back() == h.v.rows(), "there are ", scores.back(), " keys, but ",
              c.input_name(2), " has ", h.v.rows(), " values");
  h.batch = broadcast_shapes(scores.slice(0, scores.rank() - 2), h.v.batch());

  const Shape result = h.batch + Shape{scores[scores.rank() - 2], h.v.columns()};
  result.checked_size();
  const Ints order = order_of(c, "axes_y", result.rank());
  const Stack y = stored(stored(result).permuted(order).shape);
  h.y = {result, result};
  for (int axis = 0; axis < y.rank(); ++axis) {
    h.y.strides[static_cast<int>(order[axis])] = y.strides[axis];
  }
  c.set_output(0, c.input(0).dtype, y.shape);

  for (Stack* each : {&h.q, &h.mask}) {
    if (each->rows() == 1) each->strides[each->rank() - 2] = 0;
  }
  if (h.mask.columns() == 1) h.mask.strides[h.mask.rank() - 1] = 0;
  return h;
}

template <class T>
void run_attention(RunContext& c, const Heads& h) {
  if (c.output(0).size() == 0) return;
  static constexpr T kNoMask = 0;
  const T* mask = c.has_input(3) ? c.input<T>(3) : &kNoMask;
  const int64_t queries = h.y.rows(), keys = h.v.rows(), step = queries_at_once(queries, keys);
  const int64_t parts = ceil_div(queries, step), count = h.batch.size() * parts;
  const auto run = [&](int64_t task) {
    const int64_t head = task / parts, first = task % parts * step;
    const MatrixView<T> y = h.y.matrix<T>(c.output<T>(0), h.batch, head).from(first, 0);
    attend(Attention<T>{
        std::min(step, queries - first), keys, h.q.columns(), h.v.columns(),
        h.q.matrix(c.input<T>(0), h.batch, head).from(first, 0),
        h.k.matrix(c.input<T>(1), h.batch, head), h.v.matrix(c.input<T>(2), h.batch, head),
        h.mask.matrix(mask, h.batch, head).from(first, 0), h.k.columns() < keys,
        const_cast<T*>(y.data), y.row_stride, static_cast<T>(h.scale), h.zero_nans});
  };
  if (count == 1) return run(0);  // Its products use the threads.
  const int64_t work = (step + 8) * keys * (1 + (h.q.columns() + h.v.columns()) / 16);
  parallel_for(count, grain_for(work), [&](int64_t begin, int64_t end) {
    const BorrowedThreads alone(nullptr, 1);
    for (int64_t task = begin; task < end; ++task) run(task);
  });
}

OPREG_OPERATOR(FusedAttention)
    .doc(
        "softmax(scale Q K + mask) V, over stacks of matrices that broadcast. `opreg.optimize` "
        "makes these.")
    .input("Q", kFloats, "Queries: [..., queries, features].")
    .input("K", like("Q"), "Keys: [..., features, keys].")
    .input("V", like("Q"), "Values: [..., keys, width].")
    .optional_input("mask", like("Q"), "Added to the scores, with NumPy's broadcasting.")
    .output("Y", "[..., queries, width].")
    .optional_arg("axes_q", ArgType::Ints, "Transposes Q first. The last axis stays last.")
    .optional_arg("axes_k", ArgType::Ints,
                  "Transposes K first. The last axis stays in the last two.")
    .optional_arg("axes_v", ArgType::Ints, "Transposes V first. The last axis stays last.")
    .optional_arg("axes_y", ArgType::Ints, "Transposes the result. The last axis stays last.")
    .arg("trans_k", 0, "Whether the last two axes of K are then swapped.")
    .arg("axis", -1, "The axis of the softmax, which must be the last.")
    .arg("scale", 1.0, "The factor of the products.")
    .arg("zero_nans", 0, "Whether weights that are NaN, as when all keys are masked, count as 0.")
    .plan(plan_attention)
    .cpu(OPREG_EACH(run_attention, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
