// What an update rule is made of. A rule is arithmetic only: drivers own indexing, storage types,
// threads and devices.
//
//   struct SignSgd : Rule<1> {
//     float beta;
//     template <class V>
//     OPREG_INLINE void update(V& param, V& moment, V grad) const {
//       moment = moving_average(moment, grad, beta);
//       param += lr * sign(moment);
//     }
//   };
//   OPREG_DECLARE_RULE(SignSgd);   // From batch.h. A file in simd/ has OPREG_DEFINE_RULE(SignSgd).
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg::optimizers {

// What `begin_step` knows. Norms and `state` are there only if the declaration asks for them.
struct Step {
  int64_t number = 1;  // The `iter` input plus one.
  bool sparse = false;
  float weight_decay = 0;
  // Sums of squares over the rows that the step touches.
  double param_squares = 0, grad_squares = 0, decayed_grad_squares = 0;
  float state = 0;   // One number for the whole tensor, stored again afterwards.
  float report = 0;  // For an optional output of one number.
};

// What `update` may return, for optional outputs that are shaped like the gradient.
template <class V>
struct Reports {
  V first, second = {};
};

// A driver specialises this for its vector type.
template <class V>
struct Math {
  static OPREG_INLINE V sqrt(V x) { return __builtin_sqrtf(x); }
};

// The base of a rule with `States` numbers for each element of the parameter. Its hooks:
//
//   void begin_step(Step&)                        Optional; on the host, once per run.
//   auto for_row(RowState&, float mean_square)    If it names a RowState, float or int64_t. Given
//                                                 the mean of the row's squared gradient, returns
//                                                 the rule for that row's elements.
//   void update(V& param, V& state..., V grad)    V is float, or a vector of floats.
//
// Gradients arrive divided by the loss scale, with weight decay added.
template <int States>
struct Rule {
  static constexpr int kStates = States;
  static constexpr bool kPaired = false;  // Whether two states alternate in one tensor.
  using RowState = void;

  float lr;

  OPREG_INLINE void begin_step(Step&) {}

  template <class V>
  static OPREG_INLINE V sqrt(V x) {
    return Math<V>::sqrt(x);
  }
  template <class V>
  static OPREG_INLINE V abs(V x) {
    return x < 0.f ? -x : x;
  }
  template <class V>
  static OPREG_INLINE V sign(V x) {
    return x > 0.f ? V{} + 1.f : x < 0.f ? V{} - 1.f : x;
  }
  template <class V>
  static OPREG_INLINE V moving_average(V average, V value, float decay) {
    return decay * average + (1 - decay) * value;
  }
  static OPREG_INLINE double power(double base, uint64_t exponent) {
    double result = 1;
    for (; exponent != 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return result;
  }
};

}  // namespace opreg::optimizers
