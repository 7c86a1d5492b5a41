// softmax(scale Q K + mask) V, a few queries at a time, so that the scores never leave the cache.
#pragma once

#include "core/isa.h"
#include "kernels/gemm/gemm.h"

namespace opreg {

// Some queries of one head. The mask's strides are 0 along what it is broadcast over.
template <class T>
struct Attention {
  int64_t queries, keys, depth, width;  // Q is queries x depth, K depth x keys, V keys x width.
  MatrixView<T> q, k, v, mask;
  bool one_key;  // K has one column, which stands for all.
  T* y;
  int64_t y_stride;
  T scale;
  bool zero_nans;  // A row of weights that would be NaN is zero instead.
};

// How many queries to take at once. Results may depend on it, so it goes by the shapes alone.
int64_t queries_at_once(int64_t queries, int64_t keys);

template <class T>
void attend(const Attention<T>& attention);

template <class T>
struct AttentionKernels {
  // Turns each query's products into weights, and sets the factor that makes those add up to 1.
  void (*weigh)(const Attention<T>& attention, T* scores, int64_t stride, T* factors);
  void (*scale_results)(const Attention<T>& attention, const T* factors);
};
OPREG_DECLARE_SIMD(AttentionKernels<float>);
OPREG_DECLARE_SIMD(AttentionKernels<double>);

}  // namespace opreg
