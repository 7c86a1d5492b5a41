// The single-threaded, per-instruction-set half of gemm.h.
#pragma once

#include "core/isa.h"
#include "kernels/gemm/gemm.h"

namespace opreg {

// The order of each element's sum. It is chosen for a whole product, before threads divide it.
struct GemmMethod {
  bool dots;      // Vectors run along k, which needs no packing when B is transposed.
  int64_t depth;  // Otherwise they run along n, and k is taken in blocks of this size.
};

template <class T>
struct GemmKernels {
  int tile_rows, tile_columns;  // Threads divide C at multiples of these.
  int64_t scratch_size;
  GemmMethod (*choose)(const Gemm<T>& product);
  void (*multiply)(const Gemm<T>& product, GemmMethod method, T* scratch);
  // A packed B is panels of k x `tile_columns`, one after another.
  void (*pack_panel)(T* to, MatrixView<T> from, int64_t k, int64_t columns);
  void (*multiply_panels)(const Gemm<T>& product);
};
OPREG_DECLARE_SIMD(GemmKernels<float>);
OPREG_DECLARE_SIMD(GemmKernels<double>);

}  // namespace opreg
