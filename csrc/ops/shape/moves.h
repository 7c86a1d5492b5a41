// What the operators that only rearrange elements have in common.
#pragma once

#include "core/operator.h"
#include "kernels/movement/strided_copy.h"

namespace opreg {

// Output 0 gets input 0's elements in their order, whatever its shape.
inline void run_copy(RunContext& c) {
  const Tensor& x = c.input(0);
  copy_elements(x.dtype(), c.output(0).raw(), x.raw(), x.size());
}

inline void run_strided_copy(RunContext& c, const StridedCopy& copy) {
  copy(c.output(0).raw(), c.input(0).raw());
}

// Integers that may come as input `i` or as the argument `name`.
inline Ints input_or_arg(PlanContext& c, int i, std::string_view name) {
  if (!c.has_input(i)) return c.ints_arg(name);
  OPREG_CHECK(!c.has_arg(name), "argument '", name, "' and the input ", c.input_name(i),
              " cannot both be given");
  return c.input_ints(i);
}

// Maps axes to [0, rank), and refuses one that is listed twice.
inline Ints distinct_axes(const Ints& given, int rank) {
  Ints axes;
  for (const int64_t each : given) {
    const int64_t axis = normalize_axis(each, rank);
    OPREG_CHECK(!std::count(axes.begin(), axes.end(), axis), "axis ", axis, " appears twice in ",
                given);
    axes.push_back(axis);
  }
  return axes;
}

inline bool channels_last(const OperatorContext& c) {
  return c.choice_arg("order", {"NCHW", "NHWC"}) == 1;
}

}  // namespace opreg
