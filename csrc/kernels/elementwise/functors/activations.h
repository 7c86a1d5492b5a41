// Activation functions, each followed by its gradient.
#pragma once

#include "kernels/elementwise/functors/functor.h"

namespace opreg::fn {

template <class V>
struct Relu {
  OPREG_INLINE V operator()(V x) const { return at_least(x, V{}); }
};

template <class V>
struct ReluGradient {
  OPREG_INLINE V operator()(V y, V dy) const { return y > 0 ? dy : V{}; }
};

template <class V>
struct Clip {
  V low, high;
  OPREG_INLINE V operator()(V x) const { return clamp(x, low, high); }
};

template <class V>
struct ClipGradient {
  V low, high;
  OPREG_INLINE V operator()(V y, V dy) const { return (y > low) & (y < high) ? dy : V{}; }
};

template <class V>
struct ReluN {
  V n;
  OPREG_INLINE V operator()(V x) const { return clamp(x, V{}, n); }
};

template <class V>
struct ReluNGradient {
  V n;
  OPREG_INLINE V operator()(V y, V dy) const { return ClipGradient<V>{V{}, n}(y, dy); }
};

template <class V>
struct ThresholdedRelu {
  V alpha;
  OPREG_INLINE V operator()(V x) const { return x <= alpha ? V{} : x; }
};

template <class V>
struct ThresholdedReluGradient {
  OPREG_INLINE V operator()(V y, V dy) const { return y != 0 ? dy : V{}; }
};

template <class V>
struct PRelu {
  OPREG_INLINE V operator()(V x, V slope) const { return x > 0 ? x : x * slope; }
};

template <class V>
struct PReluGradient {
  OPREG_INLINE V operator()(V x, V slope, V dy) const { return x > 0 ? dy : dy * slope; }
};

template <class V>
struct PReluSlopeGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return x > 0 ? V{} : dy * x; }
};

template <class V>
struct LeakyRelu {
  V alpha;
  OPREG_INLINE V operator()(V x) const { return PRelu<V>{}(x, alpha); }
};

template <class V>
struct LeakyReluGradient {
  V alpha;
  OPREG_INLINE V operator()(V y, V dy) const { return PReluGradient<V>{}(y, alpha, dy); }
};

template <class V>
struct Elu {
  V alpha;
  OPREG_INLINE V operator()(V x) const { return x > 0 ? x : alpha * expm1(x); }
};

template <class V>
struct EluGradient {
  V alpha;
  OPREG_INLINE V operator()(V y, V dy) const { return y > 0 ? dy : (y + alpha) * dy; }
};

template <class V>
struct Selu {
  V alpha, scale;
  OPREG_INLINE V operator()(V x) const { return scale * Elu<V>{alpha}(x); }
};

template <class V>
struct SeluGradient {
  V alpha, scale;
  OPREG_INLINE V operator()(V y, V dy) const { return (y > 0 ? scale : y + scale * alpha) * dy; }
};

template <class V>
struct Sigmoid {
  OPREG_INLINE V operator()(V x) const { return 1 / (1 + exp(-x)); }
};

template <class V>
struct SigmoidGradient {
  OPREG_INLINE V operator()(V y, V dy) const { return y * (1 - y) * dy; }
};

template <class V>
struct HardSigmoid {
  V alpha, beta;
  OPREG_INLINE V operator()(V x) const { return clamp(alpha * x + beta, V{}, V{} + 1); }
};

template <class V>
struct HardSigmoidGradient {
  V alpha;
  OPREG_INLINE V operator()(V y, V dy) const { return (y > 0) & (y < 1) ? alpha * dy : V{}; }
};

template <class V>
struct Logit {
  V eps;
  OPREG_INLINE V operator()(V x) const {
    const V p = clamp(x, eps, 1 - eps);
    return log(p / (1 - p));
  }
};

template <class V>
struct LogitGradient {
  V eps;
  OPREG_INLINE V operator()(V x, V dy) const {
    return (x < eps) | (x > 1 - eps) ? V{} : dy / (x * (1 - x));
  }
};

template <class V>
struct Softplus {
  OPREG_INLINE V operator()(V x) const { return at_least(x, V{}) + log1p(exp(-abs(x))); }
};

template <class V>
struct SoftplusGradient {
  OPREG_INLINE V operator()(V y, V dy) const { return -expm1(-y) * dy; }
};

template <class V>
struct Softsign {
  OPREG_INLINE V operator()(V x) const { return x / (1 + abs(x)); }
};

template <class V>
struct SoftsignGradient {
  OPREG_INLINE V operator()(V x, V dy) const { return dy / ((1 + abs(x)) * (1 + abs(x))); }
};

template <class V>
struct Glu {
  OPREG_INLINE V operator()(V x, V gate) const { return x / (1 + exp(-gate)); }
};

template <class V>
struct Swish {
  OPREG_INLINE V operator()(V x) const { return Glu<V>{}(x, x); }
};

template <class V>
struct SwishGradient {
  OPREG_INLINE V operator()(V x, V y, V dy) const { return (y + Glu<V>{}(1 - y, x)) * dy; }
};

// tanh(softplus(x)) is n / (n + 2), with n = e (e + 2) and e = exp(x). By x = 20 that is 1.
template <class V>
struct Mish {
  OPREG_INLINE V operator()(V x) const {
    const V e = exp(at_most(x, constant<V>(20))), n = e * (e + 2);
    return x * (n / (n + 2));
  }
};

template <class V>
struct MishGradient {
  OPREG_INLINE V operator()(V x, V, V dy) const {
    x = at_most(x, constant<V>(20));
    const V e = exp(x), n = e * (e + 2);
    return (n + 4 * x * e * (e + 1) / (n + 2)) / (n + 2) * dy;
  }
};

template <class V>
OPREG_INLINE V normal_cdf(V x) {
  return 0.5f * erfc(x * constant<V>(-0.7071067811865476));
}

template <class V>
struct Gelu {
  OPREG_INLINE V operator()(V x) const { return x * normal_cdf(x); }
};

template <class V>
struct GeluGradient {
  OPREG_INLINE V operator()(V dy, V x) const {
    return (normal_cdf(x) + x * constant<V>(0.3989422804014327) * exp(-0.5f * x * x)) * dy;
  }
};

// Hendrycks and Gimpel's approximation, with (1 + tanh(u)) / 2 written as sigmoid(2u).
inline constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = kGeluLinear * 0.044715;

template <class V>
struct FastGelu {
  OPREG_INLINE V operator()(V x) const {
    return Glu<V>{}(x, x * (constant<V>(kGeluLinear) + constant<V>(kGeluCubic) * x * x));
  }
};

template <class V>
struct FastGeluGradient {
  OPREG_INLINE V operator()(V dy, V x) const {
    const V linear = constant<V>(kGeluLinear), cubic = constant<V>(kGeluCubic) * x * x;
    const V gate = Sigmoid<V>{}(x * (linear + cubic));
    return (gate + x * gate * (1 - gate) * (linear + 3 * cubic)) * dy;
  }
};

template <class V>
struct ReplaceNaN {
  V value;
  OPREG_INLINE V operator()(V x) const { return x != x ? value : x; }
};

}  // namespace opreg::fn
