// The work that one thread hands to a rule's CPU kernel. Every form of every optimizer comes down
// to this: rows of some tables, each with a row of the gradient.
#pragma once

#include <cstdint>

#include "core/isa.h"
#include "core/random.h"
#include "kernels/optimizers/rule.h"
#include "kernels/rows.h"

namespace opreg::optimizers {

inline constexpr int kMaxStates = 4;

// What a step writes.
struct Tables {
  Rows param, states[kMaxStates], row_state, reports[2];
  bool stochastic = false;
  RandomStream random = {};
};

struct Visit {
  int64_t row;       // Of the parameter and its state.
  int64_t source;    // The row of the gradient.
  int64_t position;  // Among the indices, and the row of the reports.
  // The rule sees `scale * grad + weight_decay * param`.
  float scale, weight_decay;
};

struct Batch {
  const Visit* visits;
  int count;
  int64_t width;
  Rows grad;
  bool scattered = false;  // Whether the tables' rows need prefetching.
  bool cold_grad = false;  // Whether the gradient's do too.
  bool looked_up = false;  // Whether other cores are likely to hold the parameter's rows.
};

// Sums of products over one row. The gradient is scaled but has no weight decay.
struct Products {
  float param_param, param_grad, grad_grad;
};

struct ProductKernel {
  // Writes `products[visit.position]`.
  void (*measure)(Products* products, const Rows& param, const Batch&);
};
OPREG_DECLARE_SIMD(ProductKernel);

template <class R>
struct RuleKernel {
  void (*update)(const R& rule, const Tables&, const Batch&);
};

}  // namespace opreg::optimizers

// A rule that derives from a declared one and changes only `begin_step` needs no declaration of
// its own: it runs on its base's kernel.
#define OPREG_DECLARE_RULE(R)                                                        \
  OPREG_DECLARE_SIMD(::opreg::optimizers::RuleKernel<R>);                            \
  inline void update_batch(const R& rule, const ::opreg::optimizers::Tables& tables, \
                           const ::opreg::optimizers::Batch& batch) {                \
    ::opreg::simd<::opreg::optimizers::RuleKernel<R>>().update(rule, tables, batch); \
  }                                                                                  \
  static_assert(R::kStates <= ::opreg::optimizers::kMaxStates)
