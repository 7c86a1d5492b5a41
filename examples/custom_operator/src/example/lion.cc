#include "lion.h"

#include <opreg/ops/optimizers/optimizer.h>

namespace opreg::optimizers {

// Lion, SparseLion and the forms fused with a lookup's gradient, each in float32 and both halves.
OPREG_DECLARATIONS {
  Optimizer<Lion>("Steps by the sign of a blend of the gradient and its average.")
      .state("moment", "The moving average of the gradient.")
      .arg("beta1", &Lion::beta1, 0.9, kFraction, "The average's share of the blend.")
      .arg("beta2", &Lion::beta2, 0.99, kFraction, "The average's decay.")
      .all_forms("Lion");
}

}  // namespace opreg::optimizers
