// An optimizer is one rule. opreg's drivers own indexing, storage types and threads.
#pragma once

#include <opreg/kernels/optimizers/batch.h>

namespace opreg::optimizers {

// Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms".
struct Lion : Rule<1> {
  float beta1, beta2;

  template <class V>
  OPREG_INLINE void update(V& param, V& moment, V grad) const {
    param += lr * sign(moving_average(moment, grad, beta1));
    moment = moving_average(moment, grad, beta2);
  }
};
OPREG_DECLARE_RULE(Lion);

}  // namespace opreg::optimizers
