#include "kernels/loss/loss.h"

#include "kernels/math/simd/exp_log.h"

namespace opreg {
namespace {

using namespace vec;

// log(1 + e) for e in [0, 1]. The second term gives back what rounding took from the sum, which
// is the whole loss of a confident prediction.
template <class V>
OPREG_INLINE V log_one_plus(V e) {
  const V sum = e + 1;
  return log(sum) + (e - (sum - 1));
}

template <class V>
OPREG_INLINE V sigmoid(V x) {
  return 1 / (exp(-x) + 1);
}

// `f` maps a vector of `a` and one of `b` to one of `out`.
template <class T, class F>
OPREG_INLINE void map(T* out, const T* a, const T* b, int64_t count, F f) {
  for_each<T>(count,
              [&](int64_t i, auto n) { store(out + i, f(load(a + i, n), load(b + i, n)), n); });
}

template <class T>
void terms(const RowLoss& loss, T* out, const T* as, const T* bs, int64_t count) {
  using V = Of<T>;
  const auto each = [&](auto f) { map(out, as, bs, count, f); };
  const V delta = splat(static_cast<T>(loss.delta));
  const V least = splat(static_cast<T>(kLeastProbability));
  switch (const Term term = loss.term) {
    case Term::First: return each([](V a, V) { return a; });
    case Term::Product: return each([](V a, V b) { return a * b; });
    case Term::HalfSquare: return each([](V a, V b) { return (a - b) * (a - b) / 2; });
    case Term::Absolute: return each([](V a, V b) { return abs(a - b); });
    case Term::Huber:
      return each([=](V a, V b) {
        const V distance = abs(a - b), slope = min(delta, distance);
        return slope * (distance - slope / 2);
      });
    case Term::CrossEntropy: return each([=](V a, V b) { return -b * log(max(least, a)); });
    default:
      return each([=](V a, V b) {
        // softplus(a) is max(a, 0) + tail, and softplus(-a) is max(-a, 0) + tail.
        const V tail = log_one_plus(exp(-abs(a))), positive = max(V{}, a);
        if (term == Term::Logistic) return positive - a * b + tail;
        if (term == Term::LogD) return (2 * b - 1) * (positive - a + tail);
        return (1 - b) * (positive + tail) - a * b;
      });
  }
}

template <class T>
void slopes(const RowLoss& loss, T* out, const T* as, const T* bs, int64_t count, T scale) {
  using V = Of<T>;
  const auto each = [&](auto f) {
    map(out, as, bs, count, [=](V a, V b) { return f(a, b) * scale; });
  };
  const V one = splat(T{1}), delta = splat(static_cast<T>(loss.delta));
  const V least = splat(static_cast<T>(kLeastProbability));
  switch (const Term term = loss.term) {
    case Term::First: return each([=](V, V) { return one; });
    case Term::Product: return each([](V, V b) { return b; });
    case Term::HalfSquare: return each([](V a, V b) { return a - b; });
    case Term::Absolute: return each([=](V a, V b) { return a > b ? one : a < b ? -one : a - b; });
    case Term::Huber: return each([=](V a, V b) { return min(delta, max(-delta, a - b)); });
    case Term::CrossEntropy: return each([=](V a, V b) { return -b / max(least, a); });
    default:
      return each([=](V a, V b) {
        const V p = sigmoid(term == Term::LogD ? -a : a);
        if (term == Term::Logistic) return p - b;
        return term == Term::LogD ? (1 - 2 * b) * p : (1 - b) * p - b;
      });
  }
}

template <class T>
void sum_rows(double* sums, const T* x, int64_t rows, int64_t width) {
  if (width == 1) {
    for (int64_t row = 0; row < rows; ++row) sums[row] = x[row];
    return;
  }
  for (int64_t row = 0; row < rows; ++row, x += width) {
    Of<T> total = {};
    for_each<T>(width, [&](int64_t i, auto n) { total += load(x + i, n); });
    sums[row] = sum_lanes(total);
  }
}

}  // namespace

OPREG_DEFINE_SIMD(LossKernels<float>, terms, slopes, sum_rows)
OPREG_DEFINE_SIMD(LossKernels<double>, terms, slopes, sum_rows)

}  // namespace opreg
