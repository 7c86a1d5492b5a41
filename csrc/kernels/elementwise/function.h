// Turns a functor into a Function: its loop for each type that it computes in.
#pragma once

#include "kernels/elementwise/map.h"
#include "kernels/elementwise/map_loops.h"

namespace opreg {
namespace detail {

// How a loop reads and writes a functor's values. Compilers vectorize bytes but not bools, and
// strings are handed over by address.
template <class T>
struct Element {
  static constexpr DType kType = dtype_of<T>;
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
  static T read(const void* from, int64_t i) { return static_cast<const Stored*>(from)[i]; }
};

template <>
struct Element<const std::string&> {
  static constexpr DType kType = DType::String;
  using Stored = std::string;
  static const std::string& read(const void* from, int64_t i) {
    return *static_cast<const std::string* const*>(from)[i];
  }
};

template <template <class> class F, class T, class Call = decltype(&F<T>::operator())>
struct Instance;

template <template <class> class F, class T, class Result, class... Operands>
struct Instance<F, T, Result (F<T>::*)(Operands...) const> {
  template <size_t... K>
  static void apply(void* out, const void* const (&in)[3], int64_t count, const F<T> f,
                    std::index_sequence<K...>) {
    auto* to = static_cast<typename Element<Result>::Stored*>(out);
    for (int64_t i = 0; i < count; ++i) to[i] = f(Element<Operands>::read(in[K], i)...);
  }

  static void scalar_loop(void* out, const void* a, const void* b, const void* c, int64_t count,
                          const fn::Parameters& parameters) {
    apply(out, {a, b, c}, count, fn::make<F, T>(parameters),
          std::index_sequence_for<Operands...>{});
  }

  static Loop loop() {
    Loop loop{nullptr, sizeof...(Operands), {Element<Operands>::kType...}, Element<Result>::kType};
    loop.functor = &typeid(F<T>);
    constexpr int kPosition = fn::Vectorized<T>::template position<F>();
    if constexpr (kPosition < fn::Vectorized<T>::kSize) {
      loop.run = simd<MapLoops<T>>().each[kPosition];
    } else {
      loop.run = scalar_loop;
    }
    constexpr int kBasic = fn::Basic::position<F>();
    if constexpr (std::is_same_v<T, float> && kBasic < fn::Basic::kSize) {
      loop.run_float16 = simd<MapLoops<Float16>>().each[kBasic];
      loop.run_bfloat16 = simd<MapLoops<BFloat16>>().each[kBasic];
    }
    constexpr int kByRows = fn::ByRows::position<F>();
    if constexpr (std::is_floating_point_v<T> && kByRows < fn::ByRows::kSize) {
      loop.by_rows = simd<RowLoops<T>>().each[kByRows];
    }
    return loop;
  }
};

}  // namespace detail

template <template <class> class F, class... Ts>
Loop on_types(DType dtype) {
  Loop loop;
  (void)((dtype == detail::Element<Ts>::kType && (loop = detail::Instance<F, Ts>::loop(), true)) ||
         ...);
  return loop;
}

template <template <class> class F>
constexpr Function on_floats = on_types<F, float, double>;
template <template <class> class F>
constexpr Function on_integers = on_types<F, int32_t, int64_t, uint64_t>;
template <template <class> class F>
constexpr Function on_numbers = on_types<F, float, double, int32_t, int64_t, uint64_t>;
template <template <class> class F>
constexpr Function on_tensors =
    on_types<F, float, double, int32_t, int64_t, uint64_t, const std::string&>;
// For Map::of_bits.
template <template <class> class F>
constexpr Function on_bits = on_types<F, uint8_t, uint16_t, uint32_t, uint64_t>;

}  // namespace opreg
