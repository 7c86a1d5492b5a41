// Comparisons, selection and bit operations, on scalars. Compilers vectorize these well unaided.
#pragma once

#include "kernels/elementwise/functors/functor.h"

namespace opreg::fn {

template <class V>
struct Identity {
  OPREG_INLINE V operator()(V x) const { return x; }
};

template <class V>
struct Equal {
  OPREG_INLINE bool operator()(V a, V b) const { return a == b; }
};

template <class V>
struct NotEqual {
  OPREG_INLINE bool operator()(V a, V b) const { return a != b; }
};

template <class V>
struct Less {
  OPREG_INLINE bool operator()(V a, V b) const { return a < b; }
};

template <class V>
struct LessOrEqual {
  OPREG_INLINE bool operator()(V a, V b) const { return a <= b; }
};

template <class V>
struct Greater {
  OPREG_INLINE bool operator()(V a, V b) const { return a > b; }
};

template <class V>
struct GreaterOrEqual {
  OPREG_INLINE bool operator()(V a, V b) const { return a >= b; }
};

template <class V>
struct IsNaN {
  OPREG_INLINE bool operator()(V x) const { return x != x; }
};

// The fields are the infinities to look for, or NaN, which equals nothing.
template <class V>
struct IsInf {
  V negative, positive;
  OPREG_INLINE bool operator()(V x) const { return (x == negative) | (x == positive); }
};

template <class V>
struct Select {
  OPREG_INLINE V operator()(bool condition, V a, V b) const { return condition ? a : b; }
};

template <class V>
struct Masked {
  V fill;
  OPREG_INLINE V operator()(V x, bool keep) const { return keep ? x : fill; }
};

template <class V>
struct Not {
  OPREG_INLINE V operator()(V x) const { return x == 0; }
};

template <class V>
struct BitwiseNot {
  OPREG_INLINE V operator()(V x) const { return V(~x); }
};

template <class V>
struct BitwiseAnd {
  OPREG_INLINE V operator()(V a, V b) const { return a & b; }
};

template <class V>
struct BitwiseOr {
  OPREG_INLINE V operator()(V a, V b) const { return a | b; }
};

template <class V>
struct BitwiseXor {
  OPREG_INLINE V operator()(V a, V b) const { return a ^ b; }
};

// A count that is negative, or at least the width, shifts every bit out.
template <class V>
struct LeftShift {
  OPREG_INLINE V operator()(V x, V count) const {
    return wrapping(count) < 8 * sizeof(V) ? V(wrapping(x) << count) : 0;
  }
};

template <class V>
struct RightShift {
  OPREG_INLINE V operator()(V x, V count) const {
    return wrapping(count) < 8 * sizeof(V) ? x >> count : x >> (8 * sizeof(V) - 1) >> 1;
  }
};

}  // namespace opreg::fn
