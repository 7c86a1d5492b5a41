// Fills. Random ones draw what the CPU draws, up to the rounding of logarithms and sines.
#pragma once

#include "cuda/kernels/array.h"
#include "cuda/runtime/runtime.h"
#include "ops/fill/distribution.h"

namespace opreg::cuda {

// `value` is on the host, and has 1, 2, 4 or 8 bytes.
void fill(Queue, void* to, int64_t count, const void* value, size_t size);
void draw_reals(Queue, Array to, int64_t count, Distribution, RandomStream);
void draw_integers(Queue, void* to, int64_t count, size_t size, IntegerRange, RandomStream);

}  // namespace opreg::cuda
