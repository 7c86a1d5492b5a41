#include <numeric>

#include "core/operator.h"

namespace opreg {
namespace {

struct Slices {
  int64_t outer, count, inner;
  bool sorted;
};

Slices plan_unique_slices(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  const int axis = c.axis_arg("axis", shape.rank());
  c.defer_output(0, DType::Int64);
  c.set_output(1, DType::Int64, {shape[axis]});
  c.defer_output(2, DType::Int64);
  return {shape.product(0, axis), shape[axis], shape.product_from(axis + 1), c.bool_arg("sorted")};
}

// Negative, zero or positive, as slice `a` comes before, equals or follows slice `b`.
using Compare = int (*)(const void* data, const Slices& slices, int64_t a, int64_t b);

template <class T>
int compare(const void* data, const Slices& s, int64_t a, int64_t b) {
  for (int64_t i = 0; s.inner > 0 && i < s.outer; ++i) {
    const T* x = static_cast<const T*>(data) + i * s.count * s.inner;
    for (int64_t j = 0; j < s.inner; ++j) {
      const T &p = x[a * s.inner + j], &q = x[b * s.inner + j];
      if (p < q) return -1;
      if (q < p) return 1;
      if (const int nans = (p != p) - (q != q)) return nans;
    }
  }
  return 0;
}

void group_slices(RunContext& c, const Slices& s, Compare compare) {
  const void* x = c.input(0).raw();
  const Scratch<int64_t> order(s.count), leader(s.count);
  std::iota(order.data(), order.data() + s.count, 0);
  std::sort(order.data(), order.data() + s.count, [&](int64_t a, int64_t b) {
    const int sign = compare(x, s, a, b);
    return sign ? sign < 0 : a < b;
  });
  int64_t groups = 0;
  for (int64_t k = 0; k < s.count; ++k) {
    const bool repeats = k > 0 && compare(x, s, order[k - 1], order[k]) == 0;
    leader[order[k]] = repeats ? leader[order[k - 1]] : order[k];
    groups += !repeats;
  }

  // In either order, the first slice of a group is met before the others.
  int64_t* first = c.allocate_output(0, {groups}).data<int64_t>();
  int64_t* counts = c.allocate_output(2, {groups}).data<int64_t>();
  int64_t* inverse = c.output<int64_t>(1);
  for (int64_t k = 0, next = 0; k < s.count; ++k) {
    const int64_t i = s.sorted ? order[k] : k;
    if (leader[i] == i) {
      first[next] = i;
      counts[next] = 0;
      inverse[i] = next++;
    }
    inverse[i] = inverse[leader[i]];
    ++counts[inverse[i]];
  }
}

template <class T>
void run_unique_slices(RunContext& c, const Slices& slices) {
  group_slices(c, slices, compare<T>);
}

OPREG_OPERATOR(UniqueSlices)
    .doc("Finds the distinct slices along an axis. NaNs are equal, and greater than all else.")
    .input("X", kNumbers | DType::Bool | DType::String, "A tensor with at least one dimension.")
    .output("first", "Where each distinct slice first occurs, as int64. Gather gives the slices.")
    .output("inverse", "For each slice, the position of its like in `first`.")
    .output("counts", "How often each distinct slice occurs.")
    .arg("axis", 0, "The dimension along which slices are taken.")
    .arg("sorted", 1, "Whether the slices are in ascending order, and not that of occurrence.")
    .plan(plan_unique_slices)
    .cpu(OPREG_EACH(run_unique_slices, float, double, int64_t, uint64_t, bool, std::string))
    .zero_gradient();

}  // namespace
}  // namespace opreg
