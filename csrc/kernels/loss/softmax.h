// Softmax and its logarithm over the middle dimension of [outer, classes, inner].
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

// A lane is the `classes` elements, `inner` apart, that are normalised together.
struct SoftmaxLayout {
  int64_t outer, classes, inner;
  bool log = false;

  OPREG_INLINE int64_t lanes() const { return outer * inner; }
  OPREG_INLINE int64_t start(int64_t lane) const {
    return inner == 1 ? lane * classes : lane / inner * classes * inner + lane % inner;
  }
};

// Outputs may be inputs. `log_totals`, unless null, gets each lane's log(sum(exp(x))).
template <class T>
void softmax(const SoftmaxLayout& layout, T* y, const T* x, double* log_totals = nullptr);
template <class T>
void softmax_gradient(const SoftmaxLayout& layout, T* dx, const T* y, const T* dy);

// The same for the lanes in [begin, end), on one thread.
template <class T>
struct SoftmaxKernels {
  void (*forward)(const SoftmaxLayout&, int64_t begin, int64_t end, T* y, const T* x,
                  double* log_totals);
  void (*backward)(const SoftmaxLayout&, int64_t begin, int64_t end, T* dx, const T* y,
                   const T* dy);
};
OPREG_DECLARE_SIMD(SoftmaxKernels<float>);
OPREG_DECLARE_SIMD(SoftmaxKernels<double>);

}  // namespace opreg
