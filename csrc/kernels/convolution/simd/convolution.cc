#include "kernels/convolution/convolution_kernels.h"
#include "kernels/gemm/simd/tile.h"

namespace opreg {
namespace {

using namespace vec;

template <class T>
constexpr int kPanel = kTileVectors * kLanes<T>;
constexpr int kMaxDepth = 384;  // So that a panel of B stays in the cache while A goes by.

template <class T>
OPREG_INLINE T* row_of_c(const GatheredProduct<T>& p, int64_t i) {
  return p.c + (p.c_rows ? p.c_rows[i] : i) * p.c_stride;
}

template <class T>
__attribute__((noinline)) void finish_partial_tile(const GatheredProduct<T> p, int64_t top,
                                                   int64_t rows, const T* sums) {
  for (int64_t i = 0; i < rows; ++i, sums += kPanel<T>) {
    T* c = row_of_c(p, top + i);
    for_each<T>(p.n, [&](int64_t j, auto n) {
      Of<T> sum = load(sums + j);
      if (p.bias) sum += load(p.bias + j, n);
      if (p.accumulate) sum += load(c + j, n);
      store(c + j, sum, n);
    });
  }
}

template <class T, int Vectors>
void multiply_panel(const GatheredProduct<T>& p) {
  // One vector per row needs more rows to hide the latency of a multiply-add.
  constexpr int kRows = Vectors == 1 ? 8 : kTileRows, kWidth = Vectors * kLanes<T>;
  for (int64_t top = 0; top < p.m; top += kRows) {
    const T* a[kRows];
    OPREG_UNROLL for (int i = 0; i < kRows; ++i) a[i] = p.a + p.a_rows[at_most(top + i, p.m - 1)];
    Tile<T, kRows, Vectors> tile = {};
    const T* b = p.b;
    for (const int64_t *at = p.a_columns, *end = at + p.k; at != end; ++at, b += kWidth) {
      tile.add_product(a, *at, b);
    }
    if (top + kRows > p.m || p.n < kWidth) {
      alignas(kBytes) T sums[kRows * kPanel<T>];
      tile.each([&](auto& sum, int i, int j) { store(sums + i * kPanel<T> + j, sum); });
      finish_partial_tile(p, top, at_most(p.m - top, kRows), sums);
      continue;
    }
    T* c[kRows];
    OPREG_UNROLL for (int i = 0; i < kRows; ++i) c[i] = row_of_c(p, top + i);
    if (const T* bias = p.bias) tile.each([&](auto& sum, int, int j) { sum += load(bias + j); });
    if (p.accumulate) tile.each([&](auto& sum, int i, int j) { sum += load(c[i] + j); });
    tile.each([&](auto& sum, int i, int j) { store(c[i] + j, sum); });
  }
}

template <class T, int... Is>
OPREG_INLINE auto panel_kernel(int64_t vectors, LaneList<Is...>) {
  static constexpr decltype(&multiply_panel<T, 1>) kKernels[] = {multiply_panel<T, Is + 1>...};
  return kKernels[vectors - 1];
}

template <class T>
void multiply(const GatheredProduct<T>& product) {
  const int64_t vectors = ceil_div(product.n, kLanes<T>);
  const auto kernel = panel_kernel<T>(vectors, FirstLanes<kTileVectors>{});
  const int64_t depth = ceil_div(product.k, ceil_div(product.k, kMaxDepth));
  GatheredProduct<T> block = product;
  for (int64_t done = 0; done < product.k; done += depth) {
    block.k = at_most(product.k - done, depth);
    block.a_columns = product.a_columns + done;
    block.b = product.b + done * vectors * kLanes<T>;
    kernel(block);
    block.bias = nullptr;
    block.accumulate = true;
  }
}

template <class T>
void copy_transposed(T* to, int64_t stride, const T* from, int64_t from_stride, int64_t rows,
                     int64_t columns) {
  constexpr int kSide = kLanes<T>;
  for (int64_t j = 0; j < columns; j += kSide) {
    for (int64_t i = 0; i < rows; i += kSide) {
      const T* source = from + j * from_stride + i;
      T* target = to + i * stride + j;
      const int height = at_most(rows - i, kSide), width = at_most(columns - j, kSide);
      Of<T> square[kSide];
      if (height == kSide && width == kSide) {
        OPREG_UNROLL for (int r = 0; r < kSide; ++r) square[r] = load(source + r * from_stride);
        transpose(square);
        OPREG_UNROLL for (int r = 0; r < kSide; ++r) store(target + r * stride, square[r]);
        continue;
      }
      OPREG_UNROLL for (int r = 0; r < kSide; ++r) {
        square[r] = r < width ? load(source + r * from_stride, height) : Of<T>{};
      }
      transpose(square);
      OPREG_UNROLL for (int r = 0; r < kSide; ++r) {
        if (r < height) store(target + r * stride, square[r], width);
      }
    }
  }
}

template <class T>
void copy(T* to, int64_t stride, MatrixView<T> from, int64_t rows, int64_t columns) {
  if (from.column_stride != 1 && from.row_stride == 1) {
    return copy_transposed(to, stride, from.data, from.column_stride, rows, columns);
  }
  for (int64_t i = 0; i < rows; ++i, to += stride) {
    const T* source = from.data + i * from.row_stride;
    if (from.column_stride == 1) {
      for_each<T>(columns, [&](int64_t j, auto n) { store(to + j, load(source + j, n), n); });
    } else {
      for (int64_t j = 0; j < columns; ++j) to[j] = source[j * from.column_stride];
    }
  }
}

}  // namespace

OPREG_DEFINE_SIMD(ConvolutionKernels<float>, kLanes<float>, kPanel<float>, multiply, copy)
OPREG_DEFINE_SIMD(ConvolutionKernels<double>, kLanes<double>, kPanel<double>, multiply, copy)

}  // namespace opreg
