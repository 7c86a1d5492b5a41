// What a declaration can tell autodiff, the passes and distributed training about its operator, as
// in `.trait(traits::kUpdateRule, "Adam")`. Python reads them from `schema_of(name).traits`.
#pragma once

#include "core/schema.h"

namespace opreg::traits {

// It is a form of the update rule that the value names. `Optimizer` declares this.
inline constexpr Trait kUpdateRule = {"update_rule"};

}  // namespace opreg::traits
