// Built once for each instruction set.
#include "../lion.h"

#include <opreg/kernels/optimizers/simd/driver.h>

namespace opreg::optimizers {

OPREG_DEFINE_RULE(Lion)

}  // namespace opreg::optimizers
