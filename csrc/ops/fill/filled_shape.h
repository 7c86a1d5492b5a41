// How every fill learns the shape and the type of its output.
#pragma once

#include "core/operator.h"

namespace opreg {

// Declares the optional input X, the output Y and the arguments that `filled_shape` reads.
Schema& declare_fill(const char* name, const char* doc);

Shape filled_shape(PlanContext& c);

// The argument `dtype`, which must be one of `allowed`, or `fallback` if it was left out.
DType filled_dtype(const PlanContext& c, DType fallback, DTypes allowed);

}  // namespace opreg
