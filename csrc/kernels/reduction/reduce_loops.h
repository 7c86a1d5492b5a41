// The inner loops of reductions, on one thread.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

enum class Reducer { Sum, Product, Max, Min };

// Neither is given an empty reduction.
struct ReduceLoop {
  // out[r] combines row r of a contiguous matrix.
  void (*rows)(void* out, const void* in, int64_t rows, int64_t width);
  // out[j] combines column j from the top down, and starts from its own value if `resume`.
  void (*columns)(void* out, const void* in, int64_t rows, int64_t width, int64_t stride,
                  bool resume);
};

template <class T>
struct ReduceLoops {
  ReduceLoop by_reducer[4];
};
OPREG_DECLARE_SIMD(ReduceLoops<float>);
OPREG_DECLARE_SIMD(ReduceLoops<double>);

}  // namespace opreg
