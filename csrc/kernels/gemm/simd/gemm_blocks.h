// What the dense and the zero-skipping matrix products share.
#pragma once

#include "core/tuning.h"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/simd/tile.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

template <class T>
inline constexpr int kPanel = kTileVectors * kLanes<T>;
inline constexpr int kMaxDepth = 512;
inline constexpr int kPackedRows = 8 * kTileRows;  // Of A. Also a whole number of vectors.
template <class T>
inline constexpr int kBlockSize = tuning::gemm_block_bytes(kBytes) / sizeof(T);
template <class T>
inline constexpr int kStripSize = kPackedRows * (kMaxDepth + kLanes<T>);

// Stores `count` finished sums at C(row, column).
template <class T, class N>
OPREG_INLINE void finish(const Gemm<T>& p, int64_t row, int64_t column, Of<T> sum, N count) {
  T* c = p.c + row * p.c_stride + column;
  if (p.alpha != 1) sum *= p.alpha;
  if (p.beta != 0) sum += p.beta * load(c, count);
  if (p.row_bias) sum += p.row_bias[row];
  if (p.column_bias) sum += load(p.column_bias + column, count);
  store(c, sum, count);
}

// Copies a matrix into row-major order, and pads each row with zeros to a whole vector.
template <class T>
__attribute__((noinline)) void pack(T* to, int64_t stride, MatrixView<T> from, int64_t rows,
                                    int64_t columns) {
  constexpr int kSide = kLanes<T>;
  if (from.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      const T* source = from.from(i, 0).data;
      for_each<T>(columns,
                  [&](int64_t j, auto n) { store(to + i * stride + j, load(source + j, n)); });
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += kSide) {
    for (int64_t i = 0; i < rows; i += kSide) {
      const T* source = from.data + j * from.column_stride + i;
      Of<T> square[kSide];
      if (i + kSide <= rows && j + kSide <= columns) {
        OPREG_UNROLL for (int r = 0; r < kSide; ++r) {
          square[r] = load(source + r * from.column_stride);
        }
      } else {
        const int count = at_most(rows - i, kSide);
        OPREG_UNROLL for (int r = 0; r < kSide; ++r) {
          square[r] = j + r < columns ? load(source + r * from.column_stride, count) : Of<T>{};
        }
      }
      transpose(square);
      OPREG_UNROLL for (int r = 0; r < kSide; ++r) {
        if (i + r < rows) store(to + (i + r) * stride + j, square[r]);
      }
    }
  }
}

// Rows [top, top + rows) of a product. If `packed_a` is given, their part of A is copied there.
template <class T>
OPREG_INLINE Gemm<T> strip_of(Gemm<T> p, int64_t top, int64_t rows, T* packed_a) {
  p.m = rows;
  p.a = p.a.from(top, 0);
  p.c += top * p.c_stride;
  if (p.row_bias) p.row_bias += top;
  if (packed_a) {
    const int64_t stride = round_up(p.k, kLanes<T>) | kLanes<T>;  // Odd, to spread over the cache.
    pack(packed_a, stride, p.a, rows, p.k);
    p.a = row_major<T>(packed_a, stride);
  }
  return p;
}

// Whether a sample of A has enough zeros, and the product enough work, to repay skipping them.
bool worth_skipping_zeros(const Gemm<float>& product);

// For a product whose B fits in one block. Does nothing, and returns false, unless B is finite.
bool multiply_skipping_zeros(const Gemm<float>& product, float* packed_b, float* packed_a);

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
