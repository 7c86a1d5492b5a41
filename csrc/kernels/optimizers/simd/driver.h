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

template <class R, class Storage, class N>
OPREG_INLINE void read_states(Floats* states, const Tables& t, int64_t at, N n) {
  if constexpr (R::kPaired) {
    const Floats low = Storage::read(t.states[0], 2 * at, lanes_of_half(0, n));
    const Floats high =
        Storage::read(t.states[0], 2 * at + start_of_half(1, n), lanes_of_half(1, n));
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
    for (int k = 0; k < R::kStates; ++k) states[k] = Storage::read(t.states[k], at, n);
  }
}

template <class R, class Storage, class N>
OPREG_INLINE void write_states(Storage& storage, const Floats* states, const Tables& t, int64_t at,
                               int64_t column, N n) {
  if constexpr (R::kPaired) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Floats pairs = {};
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) pairs[i] = states[i % 2][(half * kLanes + i) / 2];
      storage.seek(t.stride + 2 * column + half * kLanes);  // Past the parameter's columns.
      storage.round(t.states[0], 2 * at + start_of_half(half, n), pairs, lanes_of_half(half, n));
    }
  } else {
#pragma GCC unroll 4
    for (int k = 0; k < R::kStates; ++k) storage.round(t.states[k], at, states[k], n);
  }
}

template <class R>
struct Operands {
  Floats param, grad, states[R::kStates + 1];
};

// `rule` is an R, or what R's `for_row` returned.
template <class R, class Storage, class ElementRule>
OPREG_INLINE void update_row(const ElementRule& rule, const Tables& t, Visit visit, int64_t width) {
  using Gradient = typename Storage::ForGradient;
  Storage storage(t, visit);
  const int64_t row = visit.row * t.stride, source = visit.source * t.stride;
  const auto read = [&](int64_t i, auto n) __attribute__((always_inline)) {
    Operands<R> x = {Storage::read(t.param, row + i, n), Gradient::read(t.grad, source + i, n), {}};
    read_states<R, Storage>(x.states, t, row + i, n);
    return x;
  };
  const auto finish = [&](int64_t i, auto n, Operands<R> x) __attribute__((always_inline)) {
    const Floats grad = visit.scale * x.grad + visit.weight_decay * x.param;
    if constexpr (__is_same(decltype(apply<R::kStates>(rule, x.param, x.states, grad)), void)) {
      apply<R::kStates>(rule, x.param, x.states, grad);
    } else {
      const Reports<Floats> reports = apply<R::kStates>(rule, x.param, x.states, grad);
      if (t.reports[0].data) Gradient::write(t.reports[0], source + i, reports.first, n);
      if (t.reports[1].data) Gradient::write(t.reports[1], source + i, reports.second, n);
    }
    storage.seek(i);
    storage.round(t.param, row + i, x.param, n);
    write_states<R>(storage, x.states, t, row + i, i, n);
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
OPREG_INLINE float mean_square(const Tables& t, Visit visit, int64_t width) {
  Floats sum = {};
  vec::for_each<float>(width, [&](int64_t i, auto n) __attribute__((always_inline)) {
    Floats grad = visit.scale * Storage::ForGradient::read(t.grad, visit.source * t.stride + i, n);
    if (visit.weight_decay != 0) {
      grad += visit.weight_decay * Storage::read(t.param, visit.row * t.stride + i, n);
    }
    sum += grad * grad;
  });
  return vec::sum_lanes(sum) / static_cast<float>(width);
}

template <class R>
OPREG_INLINE auto rule_for_row(const R& rule, const Tables& t, Visit visit, float square) {
  using State = typename R::RowState;
  if constexpr (__is_same(State, float)) {
    if (OPREG_UNLIKELY(t.row_state.dtype != DType::Float32)) {
      float state = MixedStorage::read(t.row_state, visit.row, 1)[0];
      const auto result = rule.for_row(state, square);
      MixedStorage storage(t, visit);
      storage.seek(t.stride);  // Past the parameter's columns.
      storage.round(t.row_state, visit.row, vec::splat(state), 1);
      return result;
    }
  }
  return rule.for_row(static_cast<State*>(t.row_state.data)[visit.row], square);
}

template <class R>
constexpr int kStateArrays = R::kPaired ? 1 : R::kStates;

// Works on copies of its arguments, since the compiler can tell that no store changes those.
template <class R, class Storage>
__attribute__((noinline)) void update_rows(const R& given_rule, const Tables& tables, Batch batch) {
  constexpr bool kByRow = !__is_same(typename R::RowState, void);
  const R rule = given_rule;
  const Tables t = tables;
  const Prefetcher params(t.param, t.stride), grads(t.grad, t.stride), row_states(t.row_state, 1);
  Prefetcher states[kStateArrays<R> + 1] = {};
  for (int k = 0; k < kStateArrays<R>; ++k)
    states[k] = {t.states[k], R::kPaired ? 2 * t.stride : t.stride};
  const auto prefetch = [&](const Visit& visit, Request kind) __attribute__((always_inline)) {
    params.whole(visit.row, kind);
    if (kByRow) row_states.first_element(visit.row, kind);
    if (kind == Request::Claim) return;  // A lookup does not read these.
#pragma GCC unroll 4
    for (int k = 0; k < kStateArrays<R>; ++k) states[k].whole(visit.row, kind);
    if (!batch.pooled) grads.whole(visit.source, kind);
  };
  const int distance = params.distance(1 + R::kStates + !batch.pooled);

  // The rows of one bag share their gradient, and with it its mean square.
  [[maybe_unused]] int64_t measured_source = -1;
  [[maybe_unused]] float measured_scale = 0, square = 0;
  for_each_visit(batch, distance, prefetch, [&](Visit visit) __attribute__((always_inline)) {
    if constexpr (kByRow) {
      if (visit.source != measured_source || visit.scale != measured_scale ||
          visit.weight_decay != 0) {
        square = mean_square<Storage>(t, visit, batch.width);
        measured_source = visit.weight_decay != 0 ? -1 : visit.source;
        measured_scale = visit.scale;
      }
      update_row<R, Storage>(rule_for_row(rule, t, visit, square), t, visit, batch.width);
    } else {
      update_row<R, Storage>(rule, t, visit, batch.width);
    }
  });
}

template <class R>
void drive(const R& rule, const Tables& t, const Batch& batch) {
  const DType dtype = t.param.dtype;
  bool typed = t.grad.dtype == DType::Float32;
  for (int k = 0; k < kStateArrays<R>; ++k) typed &= t.states[k].dtype == dtype;
  if (typed && dtype == DType::Float32) return update_rows<R, TypedStorage<float>>(rule, t, batch);
  if constexpr (kCheapHalves) {
    if (typed && kHalves.contains(dtype) && !t.stochastic) {
      return dtype == DType::Float16 ? update_rows<R, TypedStorage<Float16>>(rule, t, batch)
                                     : update_rows<R, TypedStorage<BFloat16>>(rule, t, batch);
    }
  }
  update_rows<R, MixedStorage>(rule, t, batch);
}

}  // namespace
}  // namespace opreg::optimizers

#define OPREG_DEFINE_RULE(R) \
  OPREG_DEFINE_SIMD(::opreg::optimizers::RuleKernel<R>, ::opreg::optimizers::drive<R>)
