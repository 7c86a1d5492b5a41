// Declarations of functions of one tensor, together with their gradient operators.
#pragma once

#include "core/traits.h"
#include "kernels/elementwise/function.h"
#include "ops/elementwise/program.h"

namespace opreg {

// Y = f(X), which may be done in place.
Schema& declare_unary(std::string_view name, DTypes types, Planner plan, std::string_view doc);

// Declares the operator that is `forward`'s gradient, with the arguments that `forward` has by
// now. `inputs` are some of X, Y and dY, in the order that Caffe2 gave them.
void declare_gradient(Schema& forward, Schema::Names inputs, Planner plan);

template <template <class> class F>
Schema& unary(std::string_view name, std::string_view doc) {
  return declare_unary(name, kFloats, plan_pointwise<on_floats<F>>, doc).trait(traits::kPointwise);
}

// Integers too.
template <template <class> class F>
Schema& numeric_unary(std::string_view name, std::string_view doc) {
  return declare_unary(name, kNumbers, plan_pointwise<on_numbers<F>>, doc)
      .trait(traits::kPointwise);
}

template <template <class> class F>
void gradient(Schema::Names inputs, Schema& forward) {
  declare_gradient(forward, inputs, plan_pointwise<on_floats<F>>);
}

}  // namespace opreg
