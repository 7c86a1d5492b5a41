// Running totals along an axis.
#include "core/traits.h"
#include "kernels/elementwise/functors/arithmetic.h"
#include "ops/reduction/lines.h"

namespace opreg {
namespace {

struct Scan {
  Lines lines;
  bool reverse, exclusive;
};

Scan plan_scan(PlanContext& c, bool exclusive) {
  const TensorInfo& x = c.input(0);
  c.set_output(0, x);
  const int given = static_cast<int>(c.schema()->inputs.size()) - 1;
  if (c.has_input(given)) c.expect_size(given, 1);
  const int64_t axis = c.has_input(given) ? c.input_ints(given)[0] : c.int_arg("axis");
  return {{x.shape, normalize_axis(axis, x.rank())}, c.bool_arg("reverse"), exclusive};
}

Scan plan_cumulative(PlanContext& c) { return plan_scan(c, c.bool_arg("exclusive")); }

// A running total in float32 would stop growing.
template <class T>
using State = std::conditional_t<std::is_same_v<T, float>, double, T>;

// `next(state, i)` is the state once the element at offset i is taken in.
template <class T, class Next>
void scan(const Scan& plan, T* y, State<T> initial, Next next) {
  const Lines& lines = plan.lines;
  if (lines.length == 0) return;
  const int64_t step = plan.reverse ? -lines.inner : lines.inner;
  const bool exclusive = plan.exclusive;
  lines.for_each_strip([&](int64_t o, int64_t first, int64_t count) {
    int64_t at = (o * lines.length + (plan.reverse ? lines.length - 1 : 0)) * lines.inner + first;
    const auto advance = [&](State<T>& state, int64_t i) {
      const State<T> before = state;
      state = next(state, i);
      y[i] = static_cast<T>(exclusive ? before : state);
    };
    if (count == 1) {  // Apart, so that the state stays in a register.
      State<T> state = initial;
      for (int64_t k = lines.length; k > 0; --k, at += step) advance(state, at);
      return;
    }
    State<T> states[Lines::kStrip];
    std::fill_n(states, count, initial);
    for (int64_t k = lines.length; k > 0; --k, at += step) {
      for (int64_t j = 0; j < count; ++j) advance(states[j], at + j);
    }
  });
}

template <class T>
void run_cum_sum(RunContext& c, const Scan& plan) {
  const T* x = c.input<T>(0);
  scan(plan, c.output<T>(0), 0,
       [x](State<T> sum, int64_t i) { return fn::Add<State<T>>{}(sum, x[i]); });
}

template <class T>
void run_cum_prod(RunContext& c, const Scan& plan) {
  const T* x = c.input<T>(0);
  scan(plan, c.output<T>(0), 1,
       [x](State<T> product, int64_t i) { return fn::Mul<State<T>>{}(product, x[i]); });
}

void scan_parts(Schema& schema) {
  schema.optional_input("axis", kIndices, "One element, in place of the argument `axis`.")
      .output("Y", "Shaped like X.")
      .arg("axis", 0, "The dimension to run along.")
      .arg("reverse", 0, "Whether to run from its end.")
      .trait(traits::kAlong, "axis");
}

void cumulative_parts(Schema& schema) {
  schema.input("X", kNumbers, "A tensor with at least one dimension.")
      .with(scan_parts)
      .arg("exclusive", 0, "Whether each result leaves out the element at its own position.")
      .allow_in_place("X", "Y")
      .plan(plan_cumulative);
}

OPREG_OPERATOR(CumSum)
    .doc("The running sum along an axis.")
    .with(cumulative_parts)
    .cpu(OPREG_EACH(run_cum_sum, float, double, int64_t, uint64_t));

OPREG_OPERATOR(CumProd)
    .doc("The running product along an axis.")
    .with(cumulative_parts)
    .cpu(OPREG_EACH(run_cum_prod, float, double, int64_t, uint64_t));

Scan plan_linear_recurrence(PlanContext& c) {
  c.expect_same_shape(1, 0);
  return plan_scan(c, true);
}

template <class T>
void run_linear_recurrence(RunContext& c, const Scan& plan) {
  const T *a = c.input<T>(0), *x = c.input<T>(1);
  scan(plan, c.output<T>(0), 0, [a, x](double state, int64_t i) { return a[i] * state + x[i]; });
}

// CumProd's gradient is one of these, which needs no division and so is right at zeros.
OPREG_OPERATOR(LinearRecurrence)
    .doc("Y[0] = 0 and Y[i + 1] = A[i] Y[i] + X[i], along an axis.")
    .input("A", kFloats, "The factors.")
    .input("X", like("A"), "The terms, shaped like A.")
    .with(scan_parts)
    .plan(plan_linear_recurrence)
    .cpu(OPREG_EACH(run_linear_recurrence, float, double));

}  // namespace
}  // namespace opreg
