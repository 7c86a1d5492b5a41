#include "kernels/loss/softmax.h"

#include "core/parallel.h"

namespace opreg {

template <class T>
void softmax(const SoftmaxLayout& layout, T* y, const T* x, double* log_totals) {
  if (layout.classes == 0) return;
  parallel_for(layout.lanes(), grain_for(8 * layout.classes), [&](int64_t begin, int64_t end) {
    simd<SoftmaxKernels<T>>().forward(layout, begin, end, y, x, log_totals);
  });
}

template <class T>
void softmax_gradient(const SoftmaxLayout& layout, T* dx, const T* y, const T* dy) {
  if (layout.classes == 0) return;
  parallel_for(layout.lanes(), grain_for(4 * layout.classes), [&](int64_t begin, int64_t end) {
    simd<SoftmaxKernels<T>>().backward(layout, begin, end, dx, y, dy);
  });
}

template void softmax(const SoftmaxLayout&, float*, const float*, double*);
template void softmax(const SoftmaxLayout&, double*, const double*, double*);
template void softmax_gradient(const SoftmaxLayout&, float*, const float*, const float*);
template void softmax_gradient(const SoftmaxLayout&, double*, const double*, const double*);

}  // namespace opreg
