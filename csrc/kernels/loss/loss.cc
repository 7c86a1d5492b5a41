#include "kernels/loss/loss.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"

namespace opreg {
namespace {

constexpr int64_t kTile = 2048;

// Contiguous elements: several whole rows, or one part of a long row. Terms are computed a tile
// at a time, so that short rows fill vectors and a single long row is shared among threads.
struct Tile {
  int64_t row, rows, part, width, offset;

  int64_t size() const { return rows * width; }
};

template <class Visit>
void for_each_tile(const RowLoss& loss, const Visit& visit) {
  if (loss.width == 0) return;
  const int64_t parts = ceil_div(loss.width, kTile);
  const int64_t height = std::max<int64_t>(1, kTile / loss.width);
  const int64_t grain = grain_for((loss.term >= Term::CrossEntropy ? 8 : 2) * kTile);
  parallel_for(ceil_div(loss.rows, height) * parts, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / parts * height, part = i % parts;
      visit(Tile{row, std::min(height, loss.rows - row), part,
                 std::min(kTile, loss.width - part * kTile), row * loss.width + part * kTile});
    }
  });
}

template <class T>
void multiply(T* values, const T* factors, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factors[i];
}

}  // namespace

template <class T>
void row_loss(const RowLoss& loss, T* y, const T* a, const T* b, const T* weights) {
  const auto& kernels = simd<LossKernels<T>>();
  const int64_t parts = ceil_div(loss.width, kTile);
  if (parts == 0) return void(std::fill_n(y, loss.rows, T{0}));
  const Scratch<double> partial(parts > 1 ? loss.rows * parts : 0);
  for_each_tile(loss, [&](const Tile& tile) {
    alignas(64) T terms[kTile];
    kernels.terms(loss, terms, a + tile.offset, b + tile.offset, tile.size());
    if (weights) multiply(terms, weights + tile.offset, tile.size());
    if (parts > 1) {
      return kernels.sum_rows(&partial[tile.row * parts + tile.part], terms, 1, tile.width);
    }
    double sums[kTile];
    kernels.sum_rows(sums, terms, tile.rows, tile.width);
    for (int64_t i = 0; i < tile.rows; ++i) y[tile.row + i] = static_cast<T>(sums[i] * loss.factor);
  });
  for (int64_t row = 0; parts > 1 && row < loss.rows; ++row) {
    double sum = 0;
    for (int64_t part = 0; part < parts; ++part) sum += partial[row * parts + part];
    y[row] = static_cast<T>(sum * loss.factor);
  }
}

template <class T>
void row_loss_gradient(const RowLoss& loss, T* da, const T* dy, const T* a, const T* b,
                       const T* weights) {
  const auto& kernels = simd<LossKernels<T>>();
  const auto factor = static_cast<T>(loss.factor);
  for_each_tile(loss, [&](const Tile& tile) {
    T* out = da + tile.offset;
    const T scale = tile.rows == 1 ? factor * dy[tile.row] : factor;
    kernels.slopes(loss, out, a + tile.offset, b + tile.offset, tile.size(), scale);
    if (weights) multiply(out, weights + tile.offset, tile.size());
    if (tile.rows == 1) return;
    if (tile.width == 1) return multiply(out, dy + tile.row, tile.rows);
    for (int64_t row = 0; row < tile.rows; ++row, out += tile.width) {
      const T seed = dy[tile.row + row];
      for (int64_t i = 0; i < tile.width; ++i) out[i] *= seed;
    }
  });
}

template void row_loss(const RowLoss&, float*, const float*, const float*, const float*);
template void row_loss(const RowLoss&, double*, const double*, const double*, const double*);
template void row_loss_gradient(const RowLoss&, float*, const float*, const float*, const float*,
                                const float*);
template void row_loss_gradient(const RowLoss&, double*, const double*, const double*,
                                const double*, const double*);

}  // namespace opreg
