// Declarations of functions of two tensors that broadcast together.
#pragma once

#include "kernels/elementwise/function.h"
#include "ops/elementwise/program.h"

namespace opreg {

// C = f(A, B), by NumPy's rule or, with `broadcast`, by Caffe2's older one.
Schema& declare_binary(std::string_view name, DTypes types, Planner plan, std::string_view doc,
                       const Kernel& kernel = run_program);

// Inputs `a` and `b`, viewed so that NumPy's rule gives what the arguments ask for.
Map::Operands binary_operands(const PlanContext& c, int a = 0, int b = 1);

template <Function F>
Program plan_binary(PlanContext& c) {
  return {c, Map(F, binary_operands(c))};
}

}  // namespace opreg
