// Arithmetic. Integers wrap on overflow, and divide toward zero by a divisor that is not 0.
#pragma once

#include "kernels/elementwise/functors/functor.h"

namespace opreg::fn {

template <class V>
struct Add {
  OPREG_INLINE V operator()(V a, V b) const { return V(wrapping(a) + wrapping(b)); }
};

template <class V>
struct Sub {
  OPREG_INLINE V operator()(V a, V b) const { return V(wrapping(a) - wrapping(b)); }
};

template <class V>
struct Mul {
  OPREG_INLINE V operator()(V a, V b) const { return V(wrapping(a) * wrapping(b)); }
};

template <class V>
struct Negative {
  OPREG_INLINE V operator()(V x) const { return V(-wrapping(x)); }
};

template <class V>
struct Div {
  OPREG_INLINE V operator()(V a, V b) const {
    if constexpr (std::is_integral_v<V> && std::is_signed_v<V>) {
      if (b == -1) return Negative<V>{}(a);  // The lowest integer would trap.
    }
    return a / b;
  }
};

// With the dividend's sign.
template <class V>
struct Remainder {
  OPREG_INLINE V operator()(V a, V b) const {
    if constexpr (std::is_floating_point_v<V>) {
      return __builtin_fmod(a, b);
    } else {
      return std::is_signed_v<V> && b == V(-1) ? 0 : a % b;
    }
  }
};

// With the divisor's sign.
template <class V>
struct Modulo {
  OPREG_INLINE V operator()(V a, V b) const {
    const V rest = Remainder<V>{}(a, b);
    if constexpr (std::is_floating_point_v<V>) {
      if (rest == 0) return b > 0 ? V{} : -V{};
    }
    return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
  }
};

template <class V>
struct Pow {
  OPREG_INLINE V operator()(V base, V exponent) const {
    if constexpr (std::is_integral_v<V>) {
      if (at_least(exponent, V{}) != exponent && base != 1 && base != V(-1)) return 0;
      V result = 1;
      for (auto bits = wrapping(exponent); bits; bits >>= 1, base = Mul<V>{}(base, base)) {
        if (bits & 1) result = Mul<V>{}(result, base);
      }
      return result;
    } else {
      return pow(base, exponent);
    }
  }
};

template <class V>
struct PowBy {
  V exponent;
  OPREG_INLINE V operator()(V x) const { return pow(x, exponent); }
};

// By squaring, for a whole exponent from -15 to 15.
template <class V>
struct PowByWhole {
  V exponent;
  OPREG_INLINE V operator()(V x) const {
    V left = abs(exponent), power = constant<V>(1);
#ifndef __CUDACC__  // nvcc does not know this pragma, and unrolls by itself.
#pragma GCC unroll 4
#endif
    for (int bit = 8; bit > 0; bit /= 2) {
      const V rest = left - constant<V>(bit), square = power * power;
      power = rest >= 0 ? square * x : square;
      left = rest >= 0 ? rest : left;
    }
    return exponent < 0 ? 1 / power : power;
  }
};

// NaN wins in both.
template <class V>
struct Max {
  OPREG_INLINE V operator()(V a, V b) const { return (a > b) | (a != a) ? a : b; }
};

template <class V>
struct Min {
  OPREG_INLINE V operator()(V a, V b) const { return (a < b) | (a != a) ? a : b; }
};

template <class V>
struct Abs {
  OPREG_INLINE V operator()(V x) const {
    if constexpr (std::is_integral_v<V>) {
      return x > 0 || std::is_unsigned_v<V> ? x : Negative<V>{}(x);
    } else {
      return abs(x);
    }
  }
};

template <class V>
struct AbsGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return x > 0 ? dy : x < 0 ? -dy : V{}; }
};

template <class V>
struct Sign {
  OPREG_INLINE V operator()(V x) const {
    return x > 0 ? V{} + 1 : at_least(x, V{}) > x ? V{} - 1 : x;
  }
};

template <class V>
struct Sqr {
  OPREG_INLINE V operator()(V x) const { return Mul<V>{}(x, x); }
};

template <class V>
struct Cube {
  OPREG_INLINE V operator()(V x) const { return Mul<V>{}(Sqr<V>{}(x), x); }
};

template <class V>
struct CubeGradient {
  OPREG_INLINE V operator()(V dy, V x) const { return 3 * x * x * dy; }
};

template <class V>
struct Reciprocal {
  OPREG_INLINE V operator()(V x) const { return 1 / x; }
};

template <class V>
struct ReciprocalGradient {
  OPREG_INLINE V operator()(V y, V dy) const { return -dy * y * y; }
};

template <class V>
struct Floor {
  OPREG_INLINE V operator()(V x) const { return floor(x); }
};

template <class V>
struct Ceil {
  OPREG_INLINE V operator()(V x) const { return ceil(x); }
};

template <class V>
struct Round {
  OPREG_INLINE V operator()(V x) const { return rint(x); }
};

template <class V>
struct Scale {
  V scale;
  OPREG_INLINE V operator()(V x) const { return x * scale; }
};

template <class V>
struct DivideBy {
  V divisor;
  OPREG_INLINE V operator()(V x) const { return x / divisor; }
};

// The gradient of c = a / b with respect to b.
template <class V>
struct DivisorGradient {
  OPREG_INLINE V operator()(V dc, V b, V c) const { return -dc * c / b; }
};

template <class V>
struct SquaredDifference {
  OPREG_INLINE V operator()(V a, V b) const { return (a - b) * (a - b); }
};

template <class V>
struct MomentsGradient {
  V inverse_count;
  OPREG_INLINE V operator()(V centred, V dmean, V dvariance) const {
    return (dmean + 2 * centred * dvariance) * inverse_count;
  }
};

// The gradient of a maximum or minimum y of x. Every element that ties gets all of it.
template <class V>
struct ExtremumGradient {
  OPREG_INLINE V operator()(V x, V y, V dy) const { return x == y ? dy : V{}; }
};

// The gradient of the Euclidean norm y of x, taken to be 0 at the origin.
template <class V>
struct NormGradient {
  OPREG_INLINE V operator()(V x, V y, V dy) const { return y == 0 ? V{} : x / y * dy; }
};

template <class V>
struct SquareRootDivide {
  OPREG_INLINE V operator()(V x, V scale) const { return scale == 0 ? x : x / sqrt(scale); }
};

template <class V>
struct LinearInterpolate {
  OPREG_INLINE V operator()(V p, V x, V y) const { return p * x + (1 - p) * y; }
};

}  // namespace opreg::fn
