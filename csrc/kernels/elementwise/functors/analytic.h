// Roots, exponentials, and circular and hyperbolic functions, each followed by its gradient.
#pragma once

#include "kernels/elementwise/functors/functor.h"

namespace opreg::fn {

template <class V>
struct Sqrt {
  OPREG_INLINE V operator()(V x) const { return sqrt(x); }
};

template <class V>
struct Rsqrt {
  OPREG_INLINE V operator()(V x) const { return 1 / sqrt(x); }
};

template <class V>
struct RsqrtGradient {
  OPREG_INLINE V operator()(V dy, V y) const { return -0.5f * y * y * y * dy; }
};

template <class V>
struct Cbrt {
  OPREG_INLINE V operator()(V x) const { return cbrt(x); }
};

template <class V>
struct CbrtGradient {
  OPREG_INLINE V operator()(V dy, V y) const { return dy / (3 * y * y); }
};

template <class V>
struct Exp {
  OPREG_INLINE V operator()(V x) const { return exp(x); }
};

template <class V>
struct Expm1 {
  OPREG_INLINE V operator()(V x) const { return expm1(x); }
};

template <class V>
struct Log {
  OPREG_INLINE V operator()(V x) const { return log(x); }
};

template <class V>
struct Log1p {
  OPREG_INLINE V operator()(V x) const { return log1p(x); }
};

template <class V>
struct Log1pGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return dy / (1 + x); }
};

// The two halves of log(sum(exp(omega x)) / count) / omega, made safe by the peak of x.
template <class V>
struct ExpBelowPeak {
  V omega;
  OPREG_INLINE V operator()(V x, V peak) const { return exp(omega * (x == peak ? V{} : x - peak)); }
};

template <class V>
struct LogAbovePeak {
  V omega, count;
  OPREG_INLINE V operator()(V sum, V peak) const { return peak + log(sum / count) / omega; }
};

template <class V>
struct Erf {
  OPREG_INLINE V operator()(V x) const { return erf(x); }
};

template <class V>
struct ErfGradient {
  OPREG_INLINE V operator()(V x, V dy) const {
    return constant<V>(1.1283791670955126) * exp(-x * x) * dy;
  }
};

template <class V>
struct Sin {
  OPREG_INLINE V operator()(V x) const { return sin(x); }
};

template <class V>
struct SinGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return cos(x) * dy; }
};

template <class V>
struct Cos {
  OPREG_INLINE V operator()(V x) const { return cos(x); }
};

template <class V>
struct CosGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return -sin(x) * dy; }
};

template <class V>
struct Tan {
  OPREG_INLINE V operator()(V x) const { return tan(x); }
};

template <class V>
struct TanGradient {
  OPREG_INLINE V operator()(V x, V dy) const {
    const V cosine = cos(x);
    return dy / (cosine * cosine);
  }
};

template <class V>
struct Asin {
  OPREG_INLINE V operator()(V x) const { return asin(x); }
};

template <class V>
struct AsinGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return dy / sqrt((1 - x) * (1 + x)); }
};

template <class V>
struct Acos {
  OPREG_INLINE V operator()(V x) const { return acos(x); }
};

template <class V>
struct AcosGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return -AsinGradient<V>{}(x, dy); }
};

template <class V>
struct Atan {
  OPREG_INLINE V operator()(V x) const { return atan(x); }
};

template <class V>
struct AtanGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return dy / (1 + x * x); }
};

template <class V>
struct Sinh {
  OPREG_INLINE V operator()(V x) const { return sinh(x); }
};

template <class V>
struct SinhGradient {
  OPREG_INLINE V operator()(V dy, V x) const { return cosh(x) * dy; }
};

template <class V>
struct Cosh {
  OPREG_INLINE V operator()(V x) const { return cosh(x); }
};

template <class V>
struct CoshGradient {
  OPREG_INLINE V operator()(V dy, V x) const { return sinh(x) * dy; }
};

template <class V>
struct Tanh {
  OPREG_INLINE V operator()(V x) const { return tanh(x); }
};

template <class V>
struct TanhGradient {
  OPREG_INLINE V operator()(V y, V dy) const { return (1 - y * y) * dy; }
};

template <class V>
struct Asinh {
  OPREG_INLINE V operator()(V x) const { return asinh(x); }
};

template <class V>
struct Acosh {
  OPREG_INLINE V operator()(V x) const { return acosh(x); }
};

template <class V>
struct Atanh {
  OPREG_INLINE V operator()(V x) const { return atanh(x); }
};

}  // namespace opreg::fn
