// All that a file of operator declarations needs. Plug-ins include this too.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/convert.h"
#include "core/isa.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/schema.h"

// Only plug-ins find it. It keeps one that was built with other headers from loading.
#if __has_include(<opreg/abi.h>)
#include <opreg/abi.h>
#endif

namespace opreg {

// Both take effect once the library has loaded, all together or not at all.
// The operator's family is the name of the folder that `file` is in.
Schema& declare(std::string_view name, const char* file = __builtin_FILE());
// Adds kernels, for another device or engine, to an operator that is declared elsewhere.
Schema& extend(std::string_view name);

// Output 0 is like input 0.
void plan_like_input(PlanContext& c);

}  // namespace opreg

#define OPREG_OPERATOR(name) \
  [[maybe_unused]] static ::opreg::Schema& opreg_operator_##name = ::opreg::declare(#name)

#define OPREG_EXTEND(name)                                                           \
  [[maybe_unused]] static ::opreg::Schema& OPREG_PASTE(opreg_extension_, __LINE__) = \
      ::opreg::extend(#name)

// Followed by a function body that calls `declare`, for operators made in a loop or by a helper.
#define OPREG_DECLARATIONS OPREG_DECLARATIONS_(OPREG_PASTE(opreg_declarations_, __LINE__))
#define OPREG_DECLARATIONS_(function)                                                  \
  __attribute__((cold)) static void function();                                        \
  [[maybe_unused]] static const bool OPREG_PASTE(function, _ran) = (function(), true); \
  static void function()
