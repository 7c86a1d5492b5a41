#include "kernels/elementwise/map_loops.h"

namespace opreg {
namespace {

using namespace vec;
using vec::load, vec::store;

#ifdef __AVX512F__
// A masked load stalls until the store that it reads has retired, which dominates a chain of small
// operators. So the rest goes by half vectors, which need no mask when they are full.
struct HalfVector {
  int lanes;
};

template <class T>
OPREG_INLINE Of<T> load(const T* from, HalfVector n) {
  if (n.lanes < kLanes<T> / 2) return load(from, n.lanes);
  return (Of<T>)_mm512_zextps256_ps512(_mm256_loadu_ps(reinterpret_cast<const float*>(from)));
}

template <class T>
OPREG_INLINE void store(T* to, Of<T> v, HalfVector n) {
  if (n.lanes < kLanes<T> / 2) return store(to, v, n.lanes);
  _mm256_storeu_ps(reinterpret_cast<float*>(to), _mm512_castps512_ps256((Floats)v));
}

template <class T, class Body>
OPREG_INLINE void for_each_part(int64_t count, Body body) {
  if constexpr (kIsHalf<T>) {
    for_each<float>(count, body);
  } else {
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, All{});
#pragma GCC unroll 1
    for (; i < count; i += kLanes<T> / 2) body(i, HalfVector{static_cast<int>(count - i)});
  }
}
#else
template <class T, class Body>
OPREG_INLINE void for_each_part(int64_t count, Body body) {
  for_each<std::conditional_t<kIsHalf<T>, float, T>>(count, body);
}
#endif

// Runs `whole` on the `count` elements from `first` on, padded to one vector.
template <class T>
__attribute__((noinline)) void run_padded(MapLoop whole, void* out, const void* a, const void* b,
                                          const void* c, int64_t first, int count,
                                          const fn::Parameters& parameters) {
  const auto padded = [&](const void* operand) {
    return operand ? load(static_cast<const T*>(operand) + first, count) : Of<T>{};
  };
  Of<T> result, operands[] = {padded(a), padded(b), padded(c)};
  whole(&result, operands, operands + 1, operands + 2, kLanes<T>, parameters);
  store(static_cast<T*>(out) + first, result, count);
}

template <template <class> class F, class T>
void loop(void* out, const void* a, const void* b, const void* c, int64_t count,
          const fn::Parameters& parameters) {
  using V = decltype(load(static_cast<const T*>(a)));
  constexpr int kArity = std::is_invocable_v<F<V>, V> ? 1 : std::is_invocable_v<F<V>, V, V> ? 2 : 3;
  const auto f = fn::make<F, V>(parameters);
  const auto body = [&](int64_t i, auto n) __attribute__((always_inline)) {
    const auto at = [&](const void* operand) __attribute__((always_inline)) {
      return load(static_cast<const T*>(operand) + i, n);
    };
    T* to = static_cast<T*>(out) + i;
    if constexpr (kArity == 1) store(to, f(at(a)), n);
    if constexpr (kArity == 2) store(to, f(at(a), at(b)), n);
    if constexpr (kArity == 3) store(to, f(at(a), at(b), at(c)), n);
  };
  if constexpr (fn::Basic::position<F>() < fn::Basic::kSize) {
    for_each_part<T>(count, body);
  } else {
    // Building the formula once, and not again for the rest, halves the time to compile.
    const int64_t whole = count & -kLanes<T>;
    for (int64_t i = 0; i < whole; i += kLanes<T>) body(i, All{});
    if (whole == count) return;
    run_padded<T>(loop<F, T>, out, a, kArity > 1 ? b : nullptr, kArity > 2 ? c : nullptr, whole,
                  static_cast<int>(count - whole), parameters);
  }
}

template <class T, template <class> class... Fs>
constexpr MapLoops<T> loops_for(fn::List<Fs...>) {
  return {{loop<Fs, T>...}};
}

template <template <class> class F, class T, int Broadcast>
void row_loop(void* out, const void* rows, const void* values, int64_t stride, int64_t count,
              int64_t width) {
  T* y = static_cast<T*>(out);
  const T* x = static_cast<const T*>(rows);
  const int64_t last = width - kLanes<T>;
  for (int64_t row = 0; row < count; ++row, x += width, y += width) {
    const Of<T> value = splat(static_cast<const T*>(values)[row * stride]);
    const auto f = [&](Of<T> v) { return Broadcast ? F<Of<T>>{}(v, value) : F<Of<T>>{}(value, v); };
    if (last < 0) {
      store(y, f(load(x, static_cast<int>(width))), static_cast<int>(width));
      continue;
    }
    int64_t i = 0;
    for (; i + kLanes<T> <= last; i += kLanes<T>) store(y + i, f(load(x + i)));
    // The last vector may overlap the one before, so it is read before that one is written.
    const Of<T> end = f(load(x + last));
    if (i < last) store(y + i, f(load(x + i)));
    store(y + last, end);
  }
}

template <class T, template <class> class... Fs>
constexpr RowLoops<T> row_loops_for(fn::List<Fs...>) {
  return {{{row_loop<Fs, T, 0>, row_loop<Fs, T, 1>}...}};
}

}  // namespace

OPREG_DEFINE_SIMD(MapLoops<float>, loops_for<float>(fn::Vectorized<float>{}))
OPREG_DEFINE_SIMD(MapLoops<double>, loops_for<double>(fn::Vectorized<double>{}))
OPREG_DEFINE_SIMD(MapLoops<Float16>, loops_for<Float16>(fn::Vectorized<Float16>{}))
OPREG_DEFINE_SIMD(MapLoops<BFloat16>, loops_for<BFloat16>(fn::Vectorized<BFloat16>{}))
OPREG_DEFINE_SIMD(RowLoops<float>, row_loops_for<float>(fn::ByRows{}))
OPREG_DEFINE_SIMD(RowLoops<double>, row_loops_for<double>(fn::ByRows{}))

}  // namespace opreg
