// What elementwise functors are written with.
//
// A functor is a template on its value type V, a scalar or a SIMD vector, so one formula serves
// every loop. Its call takes an operator's inputs, and its fields the float arguments, in order.
// Conditions are combined with & and |, and both arms of ?: may be evaluated.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/platform.h"

#ifdef OPREG_ISA
#include "kernels/math/simd/elementary.h"
#else
#include <cmath>
#endif

namespace opreg::fn {

#ifdef OPREG_ISA
namespace math = vec;
#else
namespace math = std;
#endif

using math::abs, math::ceil, math::floor, math::rint, math::sqrt, math::cbrt, math::pow;
using math::exp, math::expm1, math::log, math::log1p, math::erf, math::erfc;
using math::sin, math::cos, math::tan, math::asin, math::acos, math::atan;
using math::sinh, math::cosh, math::tanh, math::asinh, math::acosh, math::atanh;

template <class V>
OPREG_INLINE V constant(double x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return static_cast<V>(x);
  } else {
    return static_cast<decltype(+V{}[0])>(x) - V{};
  }
}

struct Parameters {
  double first = 0, second = 0;
};

template <template <class> class F, class V>
OPREG_INLINE F<V> make(const Parameters& parameters) {
  if constexpr (std::is_empty_v<F<V>>) {
    return {};
  } else if constexpr (sizeof(F<V>) == sizeof(V)) {
    return {constant<V>(parameters.first)};
  } else {
    return {constant<V>(parameters.first), constant<V>(parameters.second)};
  }
}

// Signed integers compute as unsigned ones, so that overflow wraps.
template <class V>
OPREG_INLINE auto wrapping(V x) {
  if constexpr (std::is_integral_v<V>) {
    return static_cast<std::make_unsigned_t<V>>(x);
  } else {
    return x;
  }
}

// These three keep a NaN in x.
template <class V>
OPREG_INLINE V at_least(V x, V low) {
  return x < low ? low : x;
}

template <class V>
OPREG_INLINE V at_most(V x, V high) {
  return x > high ? high : x;
}

template <class V>
OPREG_INLINE V clamp(V x, V low, V high) {
  return at_most(at_least(x, low), high);
}

}  // namespace opreg::fn
