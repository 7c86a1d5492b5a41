// Losses and distances that add up one term for each pair of elements in a row.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

// Probabilities are raised to this before their logarithm is taken.
inline constexpr double kLeastProbability = 1e-20;

// What a pair (a, b) contributes. softplus(a) is log(1 + exp(a)).
enum class Term {
  First,         // a
  Product,       // a b
  HalfSquare,    // (a - b)^2 / 2
  Absolute,      // |a - b|
  Huber,         // HalfSquare while |a - b| <= delta, and its tangent beyond
  CrossEntropy,  // -b log(a)
  Logistic,      // softplus(a) - a b
  LogD,          // (2b - 1) softplus(-a)
  Unjoined,      // (1 - b) softplus(a) - a b
};

// Row i's result is `factor` times the sum of its `width` terms.
struct RowLoss {
  Term term;
  int64_t rows, width;
  double factor = 1, delta = 0;
};

// `weights`, one for each term, may be null.
template <class T>
void row_loss(const RowLoss& loss, T* y, const T* a, const T* b, const T* weights = nullptr);

// The gradient of `a`. Swapping `a` and `b` gives that of `b`, if the term is symmetric.
template <class T>
void row_loss_gradient(const RowLoss& loss, T* da, const T* dy, const T* a, const T* b,
                       const T* weights = nullptr);

template <class T>
struct LossKernels {
  void (*terms)(const RowLoss&, T* out, const T* a, const T* b, int64_t count);
  void (*slopes)(const RowLoss&, T* out, const T* a, const T* b, int64_t count, T scale);
  void (*sum_rows)(double* sums, const T* x, int64_t rows, int64_t width);
};
OPREG_DECLARE_SIMD(LossKernels<float>);
OPREG_DECLARE_SIMD(LossKernels<double>);

}  // namespace opreg
