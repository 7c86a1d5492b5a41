// Turns a rule into a CPU kernel. Include this in a file in a `simd/` folder, and there, in the
// rule's namespace, write OPREG_DEFINE_RULE(Name).
#pragma once

#include "kernels/optimizers/simd/storage.h"

namespace opreg::optimizers {

template <>
struct Math<vec::Floats> {
  static OPREG_INLINE vec::Floats sqrt(vec::Floats x) { return vec::sqrt(x); }
};

namespace {

template <int States, class R>
OPREG_INLINE auto apply(const R& rule, Floats& param, Floats* s, Floats grad) {
  if constexpr (States == 0) return rule.update(param, grad);
  if constexpr (States == 1) return rule.update(param, s[0], grad);
  if constexpr (States == 2) return rule.update(param, s[0], s[1], grad);
  if constexpr (States == 3) return rule.update(param, s[0], s[1], s[2], grad);
  if constexpr (States == 4) return rule.update(param, s[0], s[1], s[2], s[3], grad);
}

// `n` pairs fill two vectors: how many lanes of each.
OPREG_INLINE All lanes_of_half(int, All) { return {}; }
OPREG_INLINE int lanes_of_half(int half, int n) {
  const int lanes = 2 * n - half * kLanes;
  return lanes < 0 ? 0 : lanes > kLanes ? kLanes : lanes;
}

// Where a pointer to half `half` may point without leaving the array.
OPREG_INLINE int start_of_half(int half, All) { return half * kLanes; }
OPREG_INLINE int start_of_half(int half, int n) { return 2 * n > kLanes ? half * kLanes : 0; }

template <class R>
constexpr int kStateArrays = R::kPaired ? 1 : R::kStates;

template <class R, class State, class N>
OPREG_INLINE void read_states(Floats* states, const Row* rows, int64_t column, N n) {
  if constexpr (R::kPaired) {
    const Floats low = State::read(rows[0], 2 * column, lanes_of_half(0, n));
    const Floats high = State::read(rows[0], 2 * column + start_of_half(1, n), lanes_of_half(1, n));
#pragma GCC unroll 2
    for (int k = 0; k < 2; ++k) {
      Floats state = {};
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const int lane = (2 * i + k) % kLanes;
        state[i] = 2 * i < kLanes ? low[lane] : high[lane];
      }
      states[k] = state;
    }
  } else {
#pragma GCC unroll 4
    for (int k = 0; k < R::kStates; ++k) states[k] = State::read(rows[k], column, n);
  }
}

// A pair's noise is that of the columns from `past_param` on.
template <class R, class State, class N>
OPREG_INLINE void write_states(const Floats* states, const Row* rows, int64_t column, Noise& noise,
                               int64_t past_param, N n) {
  if constexpr (R::kPaired) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Floats pairs = {};
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) pairs[i] = states[i % 2][(half * kLanes + i) / 2];
      noise.seek(past_param + 2 * column + half * kLanes);
      store_rounded<State>(rows[0], 2 * column + start_of_half(half, n), pairs, noise,
                           lanes_of_half(half, n));
    }
  } else {
#pragma GCC unroll 4
    for (int k = 0; k < R::kStates; ++k) store_rounded<State>(rows[k], column, states[k], noise, n);
  }
}

template <class R>
struct Operands {
  Floats param, grad, states[R::kStates + 1];
};

// `rule` is an R, or what R's `for_row` returned.
template <class R, class Storage, class ElementRule>
OPREG_INLINE void update_row(const ElementRule& rule, const Tables& t, const Batch& batch,
                             Visit visit) {
  using Param = typename Storage::Param;
  using State = typename Storage::State;
  using Gradient = typename Storage::Gradient;
  const int64_t width = batch.width;
  const Row param(t.param, visit.row), source(batch.grad, visit.source);
  Row states[kStateArrays<R> + 1];
#pragma GCC unroll 4
  for (int k = 0; k < kStateArrays<R>; ++k) states[k] = {t.states[k], visit.row};
  Noise noise(Storage::stochastic(t), t, visit);
  const auto read = [&](int64_t i, auto n) __attribute__((always_inline)) {
    Operands<R> x = {Param::read(param, i, n), Gradient::read(source, i, n), {}};
    read_states<R, State>(x.states, states, i, n);
    return x;
  };
  const auto finish = [&](int64_t i, auto n, Operands<R> x) __attribute__((always_inline)) {
    const Floats grad = visit.scale * x.grad + visit.weight_decay * x.param;
    if constexpr (__is_same(decltype(apply<R::kStates>(rule, x.param, x.states, grad)), void)) {
      apply<R::kStates>(rule, x.param, x.states, grad);
    } else {
      const Reports<Floats> made = apply<R::kStates>(rule, x.param, x.states, grad);
      if (t.reports[0].data) Gradient::write({t.reports[0], visit.position}, i, made.first, n);
      if (t.reports[1].data) Gradient::write({t.reports[1], visit.position}, i, made.second, n);
    }
    noise.seek(i);
    store_rounded<Param>(param, i, x.param, noise, n);
    write_states<R, State>(x.states, states, i, noise, t.param.width, n);
  };
  if (OPREG_UNLIKELY(width < kLanes)) {
    const auto n = static_cast<int>(width);
    return finish(0, n, read(0, n));
  }
  // A ragged row ends with a vector that overlaps the one before, and so is read first. A masked
  // one would reach past the row, and some CPUs then wait for that cache line too.
  const bool ragged = width % kLanes != 0;
  const int64_t last = width - kLanes;
  const Operands<R> tail = ragged ? read(last, All{}) : Operands<R>{};
  for (int64_t i = 0; i <= last; i += kLanes) finish(i, All{}, read(i, All{}));
  if (ragged) finish(last, All{}, tail);
}

template <class Storage>
OPREG_INLINE float mean_square(const Tables& t, const Batch& batch, Visit visit) {
  const Row param(t.param, visit.row), source(batch.grad, visit.source);
  Floats sum = {};
  vec::for_each<float>(batch.width, [&](int64_t i, auto n) __attribute__((always_inline)) {
    Floats grad = visit.scale * Storage::Gradient::read(source, i, n);
    if (visit.weight_decay != 0) grad += visit.weight_decay * Storage::Param::read(param, i, n);
    sum += grad * grad;
  });
  return vec::sum_lanes(sum) / static_cast<float>(batch.width);
}

template <class R>
OPREG_INLINE auto rule_for_row(const R& rule, const Tables& t, Visit visit, float square) {
  using State = typename R::RowState;
  const Row stored(t.row_state, visit.row);
  if constexpr (__is_same(State, float)) {
    if (OPREG_UNLIKELY(stored.format != RowFormat::Float32)) {
      float state = Untyped::read(stored, 0, 1)[0];
      const auto result = rule.for_row(state, square);
      Noise noise(t.stochastic, t, visit);
      noise.seek(t.param.width);  // Past the parameter's columns.
      store_rounded<Untyped>(stored, 0, vec::splat(state), noise, 1);
      return result;
    }
  }
  return rule.for_row(*stored.at<State>(0), square);
}

// Works on copies of its arguments, since the compiler can tell that no store changes those.
template <class R, class Storage>
__attribute__((noinline)) void update_rows(const R& given_rule, const Tables& tables,
                                           const Batch& given_batch) {
  constexpr bool kByRow = !__is_same(typename R::RowState, void);
  const R rule = given_rule;
  const Tables t = tables;
  const Batch batch = given_batch;
  const Prefetcher params(t.param), grads(batch.grad), row_states(t.row_state);
  Prefetcher states[kStateArrays<R> + 1] = {};
  for (int k = 0; k < kStateArrays<R>; ++k) states[k] = Prefetcher(t.states[k]);
  const auto prefetch = [&](const Visit& visit, Request kind) __attribute__((always_inline)) {
    params.whole(visit.row, kind);
    if (kByRow) row_states.first_element(visit.row, kind);
    if (kind == Request::Claim) return;  // A lookup does not read these.
#pragma GCC unroll 4
    for (int k = 0; k < kStateArrays<R>; ++k) states[k].whole(visit.row, kind);
    if (batch.cold_grad) grads.whole(visit.source, kind);
  };
  const int distance = params.distance(1 + R::kStates + batch.cold_grad);

  // Such a rule has few lines to ask for, and waits on page walks instead. Those overlap only if
  // they start together, which saves a seventh of a step. With states for each element it loses.
  if constexpr (kByRow && R::kStates == 0) {
    for (int v = 0; batch.scattered && v < batch.count; ++v) {
      params.first_element(batch.visits[v].row, Request::Fetch);
      row_states.first_element(batch.visits[v].row, Request::Fetch);
    }
  }

  // The rows of one bag share their gradient, and with it its mean square.
  [[maybe_unused]] int64_t measured_source = -1;
  [[maybe_unused]] float measured_scale = 0, square = 0;
  for_each_visit(batch, distance, prefetch, [&](Visit visit) __attribute__((always_inline)) {
    if constexpr (kByRow) {
      if (visit.source != measured_source || visit.scale != measured_scale ||
          visit.weight_decay != 0) {
        square = mean_square<Storage>(t, batch, visit);
        measured_source = visit.weight_decay != 0 ? -1 : visit.source;
        measured_scale = visit.scale;
      }
      update_row<R, Storage>(rule_for_row(rule, t, visit, square), t, batch, visit);
    } else {
      update_row<R, Storage>(rule, t, batch, visit);
    }
  });
}

// Takes the step, and says so, if these are its types.
template <class R, class P, class S, bool Stochastic>
OPREG_INLINE bool update_as(const R& rule, const Tables& t, const Batch& batch) {
  constexpr RowFormat kParam = row_format(dtype_of<P>), kState = row_format(dtype_of<S>);
  bool fits = t.param.format == kParam && batch.grad.format == RowFormat::Float32;
  fits &= !vec::kIsHalf<P> || t.stochastic == Stochastic;
  for (int k = 0; k < kStateArrays<R>; ++k) fits &= t.states[k].format == kState;
  for (const Rows& report : t.reports) fits &= !report.data || report.format == RowFormat::Float32;
  if (fits) update_rows<R, TypedStorage<P, S, Stochastic>>(rule, t, batch);
  return fits;
}

// Halves have kernels of their own for the builders' defaults, and for Caffe2's all-half operators.
template <class R>
void drive(const R& rule, const Tables& t, const Batch& batch) {
  if (update_as<R, float, float, false>(rule, t, batch)) return;
  if constexpr (kCheapHalves) {
    if (update_as<R, Float16, float, true>(rule, t, batch) ||
        update_as<R, BFloat16, float, true>(rule, t, batch) ||
        update_as<R, Float16, Float16, false>(rule, t, batch) ||
        update_as<R, BFloat16, BFloat16, false>(rule, t, batch)) {
      return;
    }
  }
  update_rows<R, MixedStorage>(rule, t, batch);
}

}  // namespace
}  // namespace opreg::optimizers

#define OPREG_DEFINE_RULE(R) \
  OPREG_DEFINE_SIMD(::opreg::optimizers::RuleKernel<R>, ::opreg::optimizers::drive<R>)
