#include "kernels/gemm/gemm.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "kernels/gemm/gemm_kernels.h"

namespace opreg {
namespace {

// A matrix times a column is computed as a row times a matrix, so that vectors have a long side to
// run along.
template <class T>
Gemm<T> canonical(Gemm<T> p) {
  if (p.n == 1 && p.c_stride == 1) {
    p = {1,   p.m,     p.k,    p.b.transposed(), p.a.transposed(), p.c,
         p.m, p.alpha, p.beta, p.column_bias,    p.row_bias};
  }
  return p;
}

// In passes over one float, of which a vector unit does about one in the time of 16 products.
template <class T>
int64_t work_of(const Gemm<T>& p) {
  const double products = static_cast<double>(p.m + 4) * (p.n + 4) * (p.k + 4);
  return static_cast<int64_t>(std::min(products / 16, 1e15)) + 64;
}

// Each task reads a strip of A and packs a strip of B, so square pieces of C waste the least.
// Rows win a near tie: the operators before and after are likely to have split by rows too.
int64_t row_parts(int64_t tasks, int64_t m, int64_t n, int64_t row_tiles, int64_t column_tiles) {
  int64_t best = std::min(tasks, row_tiles);
  const auto cost = [&](int64_t parts) {
    const double rows = static_cast<double>(m) / row_tiles * ceil_div(row_tiles, parts);
    const double columns =
        static_cast<double>(n) / column_tiles * ceil_div(column_tiles, tasks / parts);
    return (rows + 8) * (columns + 8);
  };
  for (int64_t parts = best - 1; parts >= 1; --parts) {
    if (cost(parts) < 0.97 * cost(best)) best = parts;
  }
  return best;
}

template <class T>
Gemm<T> piece(Gemm<T> p, int64_t top, int64_t bottom, int64_t left, int64_t right) {
  p.m = std::min(p.m, bottom) - top;
  p.n = std::min(p.n, right) - left;
  p.a = p.a.from(top, 0);
  p.b = p.b.from(0, left);
  p.c += top * p.c_stride + left;
  if (p.row_bias) p.row_bias += top;
  if (p.column_bias) p.column_bias += left;
  return p;
}

template <class T>
Gemm<T> member(Gemm<T> p, const GemmBatch& batch, int64_t i) {
  p.a.data += i * batch.a_step;
  p.b.data += i * batch.b_step;
  p.c += i * batch.c_step;
  return canonical(p);
}

// A float32 total would stop growing, so a deeper product is added up in double, by parts.
constexpr int64_t kMaxDepth = 1 << 15;

template <class T>
bool is_too_deep(const Gemm<T>& p) {
  return std::is_same_v<T, float> && p.k > kMaxDepth;
}

template <class T>
void multiply_by_parts(const Gemm<T>& p) {
  constexpr int64_t kDepth = kMaxDepth / 2;
  const int64_t size = p.m * p.n;
  const Scratch<T> part(size);
  const Scratch<double> totals(size);
  for (int64_t done = 0; done < p.k; done += kDepth) {
    gemm(Gemm<T>{p.m, p.n, std::min(kDepth, p.k - done), p.a.from(0, done), p.b.from(done, 0),
                 part.data(), p.n});
    for (int64_t i = 0; i < size; ++i) totals[i] = (done == 0 ? 0 : totals[i]) + part[i];
  }
  for (int64_t i = 0; i < p.m; ++i) {
    for (int64_t j = 0; j < p.n; ++j) {
      T& c = p.c[i * p.c_stride + j];
      c = static_cast<T>(p.alpha * totals[i * p.n + j] + (p.beta != 0 ? p.beta * c : 0) +
                         (p.row_bias ? p.row_bias[i] : 0) + (p.column_bias ? p.column_bias[j] : 0));
    }
  }
}

// Calls `multiply` on a piece of C for each thread.
template <class T, class Multiply>
void in_pieces(const Gemm<T>& p, const GemmKernels<T>& kernels, const Multiply& multiply) {
  const int64_t row_tiles = ceil_div(p.m, kernels.tile_rows);
  const int64_t column_tiles = ceil_div(p.n, kernels.tile_columns);
  const int64_t tiles = row_tiles * column_tiles;
  const int64_t tasks = task_count(tiles, grain_for(work_of(p) / tiles));
  const int64_t down = tasks == 1 ? 1 : row_parts(tasks, p.m, p.n, row_tiles, column_tiles);
  const int64_t across = std::min(tasks / down, column_tiles);
  const auto row = [&](int64_t i) { return row_tiles * i / down * kernels.tile_rows; };
  const auto column = [&](int64_t j) { return column_tiles * j / across * kernels.tile_columns; };
  parallel_tasks(down * across, [&](int64_t task) {
    const int64_t i = task / across, j = task % across;
    multiply(piece(p, row(i), row(i + 1), column(j), column(j + 1)));
  });
}

}  // namespace

template <class T>
void gemm(const Gemm<T>& product) {
  if (product.m == 0 || product.n == 0) return;
  if (is_too_deep(product)) return multiply_by_parts(product);
  const GemmKernels<T>& kernels = simd<GemmKernels<T>>();
  const Gemm<T> p = canonical(product);
  const GemmMethod method = kernels.choose(p);
  in_pieces(p, kernels, [&](const Gemm<T>& part) {
    const Scratch<T> scratch(kernels.scratch_size);
    kernels.multiply(part, method, scratch.data());
  });
}

template <class T>
int64_t packed_size(int64_t k, int64_t n) {
  return k * round_up(n, simd<GemmKernels<T>>().tile_columns);
}

// The view's strides make `from` right for any column at which a panel starts.
template <class T>
MatrixView<T> pack_operand(T* room, MatrixView<T> b, int64_t k, int64_t n) {
  const GemmKernels<T>& kernels = simd<GemmKernels<T>>();
  const int64_t width = kernels.tile_columns;
  parallel_for(ceil_div(n, width), grain_for(k * width), [&](int64_t begin, int64_t end) {
    for (int64_t j = begin * width; j < end * width; j += width) {
      kernels.pack_panel(room + j * k, b.from(0, j), k, std::min(width, n - j));
    }
  });
  return {room, width, k};
}

template <class T>
void gemm_packed(const Gemm<T>& product) {
  if (product.m == 0 || product.n == 0) return;
  const GemmKernels<T>& kernels = simd<GemmKernels<T>>();
  in_pieces(product, kernels, kernels.multiply_panels);
}

template <class T>
void gemm(const Gemm<T>& first, const GemmBatch& batch) {
  if (first.m == 0 || first.n == 0) return;
  const int64_t grain = grain_for(work_of(first));
  const bool uneven = batch.count < 4 * num_threads() && batch.count % num_threads() != 0;
  if (grain == 1 && uneven) {
    for (int64_t i = 0; i < batch.count; ++i) gemm(member(first, batch, i));
    return;
  }
  const GemmKernels<T>& kernels = simd<GemmKernels<T>>();
  const GemmMethod method = kernels.choose(canonical(first));
  parallel_for(batch.count, grain, [&](int64_t begin, int64_t end) {
    const Scratch<T> scratch(kernels.scratch_size);
    for (int64_t i = begin; i < end; ++i) {
      const Gemm<T> p = member(first, batch, i);
      is_too_deep(p) ? multiply_by_parts(p) : kernels.multiply(p, method, scratch.data());
    }
  });
}

#define OPREG_INSTANTIATE(T)                                                \
  template void gemm(const Gemm<T>&);                                       \
  template void gemm(const Gemm<T>&, const GemmBatch&);                     \
  template int64_t packed_size<T>(int64_t, int64_t);                        \
  template MatrixView<T> pack_operand(T*, MatrixView<T>, int64_t, int64_t); \
  template void gemm_packed(const Gemm<T>&)
OPREG_INSTANTIATE(float);
OPREG_INSTANTIATE(double);

}  // namespace opreg
