// The optimizers' driver: it turns the CPU's rules into kernels.
#pragma once

#include <typeinfo>

#include "cuda/kernels/array.h"
#include "cuda/runtime/runtime.h"
#include "kernels/optimizers/batch.h"

namespace opreg::cuda {

// Which rows a step visits. See kernels/optimizers/walk.h; all pointers are the device's.
struct Visits {
  int64_t count = 0, width = 0, last_width = 0;
  // The indices in ascending order, and where each was, with equal ones in their given order.
  // Null for a dense step.
  Pairs sorted = {};
  const uint32_t* bags = nullptr;    // For each position, if bags share a row of the gradient.
  const int64_t* offsets = nullptr;  // Of the bags, if the gradient is of their means.
  Array grad, weights;
  bool summed = false;
  float scale = 1, weight_decay = 0;
  const double* counts = nullptr;
  double halflife = 0;
};

// What a step writes, as optimizers::Tables has it.
struct Tables {
  Array param, states[2], row_state, reports[2];
  int64_t stride = 0;  // Elements from one row to the next.
  bool stochastic = false;
  RandomStream random = {};
};

// `rule` points to the bytes of one.
using UpdateKernel = void (*)(Queue, const void* rule, const Tables&, const Visits&);
// Null for a rule that this library was not built with.
UpdateKernel find_update_kernel(const std::type_info& rule);

// WeightedSum and ScatterWeightedSum, as which Caffe2 writes plain gradient descent.
struct Blend : optimizers::Rule<0> {
  float gain;

  OPREG_INLINE void update(float& param, float term) const { param = gain * param + lr * term; }
};

// Writes whichever is there: the Products, or only `param_grad`, for each position.
void measure(Queue, optimizers::Products* products, Array param_grad, const Tables&, const Visits&);

// `sums[3 * k]` and the next two add up every `parts`-th of the Products, from the k-th on.
void add_products(Queue, double* sums, int64_t parts, const optimizers::Products*, int64_t count);

}  // namespace opreg::cuda
