// A strip of A stays in the first-level cache while a packed block of B streams past it from the
// second. A is read where it lies, an element at a time, so only a large transposed A is packed.
#include "core/tuning.h"
#include "kernels/gemm/gemm_kernels.h"
#include "kernels/gemm/simd/gemm_blocks.h"

namespace opreg {
namespace {

using namespace vec;

template <class T>
constexpr int kScratchSize = kBlockSize<T> + kStripSize<T>;

template <class T>
__attribute__((noinline)) void finish_tile(const Gemm<T>& product, int64_t row, int64_t column,
                                           int rows, const T* sums) {
  const Gemm<T> p = product;  // A copy, which stores to C cannot be thought to change.
  const int64_t width = at_most(p.n - column, kPanel<T>);
  for (int i = 0; i < rows; ++i, sums += kPanel<T>) {
    for_each<T>(width,
                [&](int64_t j, auto n) { finish(p, row + i, column + j, load(sums + j), n); });
  }
}

// The tile of C at (row, column), from A's rows there and a panel of B in whole vectors.
template <class T, int Rows, int Vectors>
void multiply_tile(const Gemm<T>& p, int64_t row, int64_t column, const T* b, int64_t b_stride) {
  Tile<T, Rows, Vectors> tile = {};
  const T* a[Rows];
  OPREG_UNROLL for (int i = 0; i < Rows; ++i) a[i] = p.a.from(row + i, 0).data;
  const int64_t step = p.a.column_stride, c_stride = p.c_stride;
  for (int64_t left = p.k, at = 0; left > 0; --left, at += step, b += b_stride) {
    tile.add_product(a, at, b);
  }
  tile.unsign_zeros();
  if (column + Vectors * kLanes<T> > p.n || p.alpha != 1 || (p.beta != 0 && p.beta != 1)) {
    alignas(kBytes) T sums[Rows * kPanel<T>];
    tile.each([&](auto& sum, int i, int j) { store(sums + i * kPanel<T> + j, sum); });
    return finish_tile(p, row, column, Rows, sums);
  }
  T* c = p.c + row * c_stride + column;
  if (p.beta != 0) tile.each([&](auto& sum, int i, int j) { sum += load(c + i * c_stride + j); });
  if (const T* bias = p.row_bias) tile.each([&](auto& sum, int i, int) { sum += bias[row + i]; });
  if (const T* bias = p.column_bias) {
    tile.each([&](auto& sum, int, int j) { sum += load(bias + column + j); });
  }
  tile.each([&](auto& sum, int i, int j) { store(c + i * c_stride + j, sum); });
}

template <class T, int... Is>
OPREG_INLINE auto tile_kernel(int64_t rows, int64_t vectors, LaneList<Is...>) {
  static constexpr decltype(&multiply_tile<T, 1, 1>) kKernels[] = {
      multiply_tile<T, Is / kTileVectors + 1, Is % kTileVectors + 1>...};
  return kKernels[(rows - 1) * kTileVectors + vectors - 1];
}

// A product whose B fits in one block.
template <class T>
void multiply_block(const Gemm<T>& p, T* packed_b, T* packed_a) {
  if constexpr (__is_same(T, float)) {
    if (worth_skipping_zeros(p) && multiply_skipping_zeros(p, packed_b, packed_a)) return;
  }
  // Packing B pays when it is read many times from rows that lie far apart.
  const bool in_place =
      p.b.column_stride == 1 &&
      (p.m <= 2 * kTileRows || p.k * p.b.row_stride * sizeof(T) <= tuning::kFirstLevelBytes / 2);
  const int64_t first_packed = !in_place ? 0 : p.n % kLanes<T> == 0 ? p.n : p.n - p.n % kPanel<T>;
  const auto width_at = [&](int64_t j) { return round_up(at_most(p.n - j, kPanel<T>), kLanes<T>); };
  for (int64_t j = first_packed; j < p.n; j += kPanel<T>) {
    pack(packed_b + (j - first_packed) * p.k, width_at(j), p.b.from(0, j), p.k,
         at_most(p.n - j, kPanel<T>));
  }

  const bool pack_a =
      p.a.column_stride * p.k * sizeof(T) > tuning::kFirstLevelBytes && p.n > kLanes<T>;
  for (int64_t top = 0; top < p.m; top += kPackedRows) {
    const int64_t rows = at_most(p.m - top, kPackedRows);
    const Gemm<T> strip = strip_of(p, top, rows, pack_a ? packed_a : nullptr);
    for (int64_t i = 0; i < rows; i += kTileRows) {
      for (int64_t j = 0; j < p.n; j += kPanel<T>) {
        const auto kernel = tile_kernel<T>(at_most(rows - i, kTileRows), width_at(j) / kLanes<T>,
                                           FirstLanes<kTileRows * kTileVectors>{});
        if (j < first_packed) {
          kernel(strip, i, j, p.b.data + j, p.b.row_stride);
        } else {
          kernel(strip, i, j, packed_b + (j - first_packed) * p.k, width_at(j));
        }
      }
    }
  }
}

constexpr int kDotRows = 3;
template <class T>
constexpr int kDotColumns = kLanes<T> < 4 ? 2 : 4;

// The sum of each vector's lanes, side by side in the first lanes.
template <int Count, class V>
OPREG_INLINE V sum_each(const V (&v)[Count]) {
  const auto merge = [](V a, V b) { return interleave<0>(a, b) + interleave<1>(a, b); };
  if constexpr (Count == 4) return fold_lanes<4>(merge(merge(v[0], v[2]), merge(v[1], v[3])));
  if constexpr (Count == 2) return fold_lanes<2>(merge(v[0], v[1]));
  if constexpr (Count == 1) return fold_lanes<1>(v[0]);
}

template <class T, int Rows, int Columns>
OPREG_INLINE void dot_tile(const Gemm<T>& p, int64_t row, int64_t column) {
  Of<T> sums[Rows][Columns] = {};
  const T *a = p.a.data + row * p.a.row_stride, *b = p.b.data + column * p.b.column_stride;
  const auto add = [&](int64_t at, auto n) __attribute__((always_inline)) {
    Of<T> left[Rows];
    OPREG_UNROLL for (int i = 0; i < Rows; ++i) left[i] = load(a + i * p.a.row_stride + at, n);
    OPREG_UNROLL for (int j = 0; j < Columns; ++j) {
      const Of<T> right = load(b + j * p.b.column_stride + at, n);
      OPREG_UNROLL for (int i = 0; i < Rows; ++i) sums[i][j] += left[i] * right;
    }
  };
  for_each<T>(p.k, add);
  OPREG_UNROLL for (int i = 0; i < Rows; ++i)
      finish(p, row + i, column, sum_each(sums[i]), Columns);
}

// Columns [left, right) of `Rows` rows of C.
template <class T, int Rows>
void dot_rows(const Gemm<T>& product, int64_t row, int64_t left, int64_t right) {
  const Gemm<T> p = product;
  for (; left + kDotColumns<T> <= right; left += kDotColumns<T>) {
    dot_tile<T, Rows, kDotColumns<T>>(p, row, left);
  }
  for (; left < right; ++left) dot_tile<T, Rows, 1>(p, row, left);
}

template <class T>
void multiply_by_dots(const Gemm<T>& p) {
  constexpr int kColumns = 16;  // Of B, which stay in the cache while the rows of A go by.
  for (int64_t left = 0; left < p.n; left += kColumns) {
    const int64_t right = at_most(left + kColumns, p.n);
    int64_t row = 0;
    for (; row + kDotRows <= p.m; row += kDotRows) dot_rows<T, kDotRows>(p, row, left, right);
    if (p.m - row == 2) dot_rows<T, 2>(p, row, left, right);
    if (p.m - row == 1) dot_rows<T, 1>(p, row, left, right);
  }
}

template <class T>
GemmMethod choose(const Gemm<T>& p) {
  // Dots end with a sum across lanes, which a long k repays, or not having to transpose B, or not
  // leaving most of a vector empty.
  if (p.a.column_stride == 1 && p.b.row_stride == 1 && p.k >= kLanes<T>) {
    const bool narrow = p.n < kLanes<T> * 3 / 4 && p.k >= 4 * kLanes<T>;
    if (narrow || p.m <= kDotRows || (p.m <= 12 && p.k >= 16 * p.m)) return {true, 0};
  }
  // A wide B that is read once is best read a few whole rows at a time.
  if (p.m <= kTileRows && p.b.column_stride == 1 && p.n > 4 * kPanel<T>) return {false, 16};
  return {false,
          p.k <= kMaxDepth ? kMaxDepth : round_up(ceil_div(p.k, ceil_div(p.k, kMaxDepth)), 16)};
}

template <class T>
void multiply(const Gemm<T>& p, GemmMethod method, T* scratch) {
  if (method.dots) return multiply_by_dots(p);
  if (p.k <= method.depth && p.n <= kPanel<T>) {
    return multiply_block(p, scratch, scratch + kBlockSize<T>);
  }
  const int64_t most_panels = kBlockSize<T> / kPanel<T> / at_most(p.k + 1, method.depth);
  const int64_t panels = ceil_div(p.n, kPanel<T>);
  const int64_t width = ceil_div(panels, ceil_div(panels, most_panels)) * kPanel<T>;
  for (int64_t left = 0; left < p.n; left += width) {
    Gemm<T> block = p;
    block.n = at_most(p.n - left, width);
    block.c += left;
    if (p.column_bias) block.column_bias += left;
    // Once even if k is 0, to write C.
    for (int64_t done = 0; done == 0 || done < p.k; done += method.depth) {
      block.k = at_most(p.k - done, method.depth);
      block.a = p.a.from(0, done);
      block.b = p.b.from(done, left);
      multiply_block(block, scratch, scratch + kBlockSize<T>);
      block.beta = 1;
      block.row_bias = block.column_bias = nullptr;
    }
  }
}

template <class T>
void pack_panel(T* to, MatrixView<T> from, int64_t k, int64_t columns) {
  pack(to, kPanel<T>, from, k, columns);
}

// A part of one panel stays in the cache while the rows of A go by.
template <class T>
void multiply_panels(const Gemm<T>& p) {
  for (int64_t j = 0; j < p.n; j += kPanel<T>) {
    const int64_t vectors = ceil_div(at_most(p.n - j, kPanel<T>), kLanes<T>);
    Gemm<T> block = p;
    for (int64_t done = 0; done == 0 || done < p.k; done += kMaxDepth) {
      block.k = at_most(p.k - done, kMaxDepth);
      block.a = p.a.from(0, done);
      for (int64_t i = 0; i < p.m; i += kTileRows) {
        tile_kernel<T>(at_most(p.m - i, kTileRows), vectors,
                       FirstLanes<kTileRows * kTileVectors>{})(block, i, j, p.b.from(done, j).data,
                                                               kPanel<T>);
      }
      block.beta = 1;
      block.row_bias = block.column_bias = nullptr;
    }
  }
}

}  // namespace

OPREG_DEFINE_SIMD(GemmKernels<float>, kTileRows, kPanel<float>, kScratchSize<float>, choose,
                  multiply, pack_panel, multiply_panels)
OPREG_DEFINE_SIMD(GemmKernels<double>, kTileRows, kPanel<double>, kScratchSize<double>, choose,
                  multiply, pack_panel, multiply_panels)

}  // namespace opreg
