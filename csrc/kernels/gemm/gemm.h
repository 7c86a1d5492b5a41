// Matrix products in float and double.
//
// They use the thread pool when they are large enough, and run on their caller alone from inside
// a parallel task. Either way the result is the same, bit for bit.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg {

// Element (i, j) is data[i * row_stride + j * column_stride]. One of the strides is 1.
template <class T>
struct MatrixView {
  const T* data;
  int64_t row_stride, column_stride;

  OPREG_INLINE MatrixView transposed(bool flip = true) const {
    return flip ? MatrixView{data, column_stride, row_stride} : *this;
  }
  OPREG_INLINE MatrixView from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

template <class T>
OPREG_INLINE MatrixView<T> row_major(const T* data, int64_t row_stride) {
  return {data, row_stride, 1};
}

// C = alpha * A B + beta * C + biases, where A is m x k, B is k x n, and C is row-major and
// overlaps nothing else. Any size may be 0.
//
//   Gemm<T> y{m, n, k, row_major(x, k), row_major(w, k).transposed(), out, n};
//   y.column_bias = b;
//   gemm(y);
template <class T>
struct Gemm {
  int64_t m, n, k;
  MatrixView<T> a, b;
  T* c;
  int64_t c_stride;
  T alpha = 1;
  T beta = 0;                      // With 0, C is not read.
  const T* row_bias = nullptr;     // m values: one for each row.
  const T* column_bias = nullptr;  // n values: one for each column.
};

template <class T>
void gemm(const Gemm<T>& product);

// `count` products like `first`, each one's A, B and C so many elements after the last one's.
// A step of 0 shares A or B. Tiny products cost far less this way than one by one.
struct GemmBatch {
  int64_t count, a_step, b_step, c_step;
};

template <class T>
void gemm(const Gemm<T>& first, const GemmBatch& batch);

// For a B, of k x n, that many products share, as a recurrent layer's steps do. `gemm` would pack
// it anew for each. The result of `pack_operand` lies in `room`, which has `packed_size` elements,
// and is a B for `gemm_packed` alone.
template <class T>
int64_t packed_size(int64_t k, int64_t n);
template <class T>
MatrixView<T> pack_operand(T* room, MatrixView<T> b, int64_t k, int64_t n);
template <class T>
void gemm_packed(const Gemm<T>& product);

}  // namespace opreg
