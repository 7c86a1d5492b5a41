// Second-order gradients of the recurrent operators, by running their first order on duals.
//
// The gradient G(x) = J(x)' seeds is itself a gradient, so its Jacobian is symmetric. Pulling u
// back through it is therefore the same as pushing u forward, which duals do. On the way they
// give J(x) u, the gradient of the seeds.
#pragma once

#include "core/context.h"
#include "kernels/recurrent/recurrent.h"

namespace opreg {

// An operator's tensors of T, as duals.
template <class T>
class Duals {
 public:
  explicit Duals(RunContext& c) : c_(c), outputs_(c.num_outputs()) {
    for (int j = 0; j < c.num_outputs(); ++j) {
      if (c.has_output(j)) outputs_[j] = allocate(c.output(j).size());
    }
  }

  // Both give null for what was left out.
  const Dual* input(int i, const T* tangents = nullptr) {
    if (!c_.has_input(i)) return nullptr;
    const T* values = c_.input<T>(i);
    const int64_t size = c_.input(i).size();
    Dual* duals = allocate(size);
    for (int64_t k = 0; k < size; ++k) duals[k] = {values[k], tangents ? tangents[k] : T{0}};
    return duals;
  }
  Dual* output(int j) const { return j < c_.num_outputs() ? outputs_[j] : nullptr; }

  void store_tangents() const {
    for (int j = 0; j < c_.num_outputs(); ++j) {
      T* tangents = c_.output<T>(j);
      const int64_t size = tangents ? c_.output(j).size() : 0;
      for (int64_t k = 0; k < size; ++k) tangents[k] = static_cast<T>(outputs_[j][k].tangent);
    }
  }

 private:
  Dual* allocate(int64_t size) {
    return static_cast<Dual*>(storage_.emplace_back(DType::Float64, Shape{size + 1, 2}).raw());
  }

  RunContext& c_;
  std::vector<Tensor> storage_;
  std::vector<Dual*> outputs_;
};

}  // namespace opreg
