// Checking indices and lengths before a kernel writes. Errors are the CPU's own, word for word.
#pragma once

#include "cuda/kernels/array.h"
#include "cuda/runtime/backend.h"
#include "cuda/runtime/runtime.h"

namespace opreg::cuda {

// Rows, positions and bags are numbered in 32 bits. Larger problems run on the CPU.
inline constexpr int64_t kMaxCount = INT32_MAX;

inline Array array_of(const Tensor& tensor) {
  return {const_cast<void*>(tensor.raw()), tensor.dtype()};
}

// Input `i` is in [0, limit) or, with `wrap`, in [-limit, limit). This waits for the stream.
void check_indices(RunContext& c, int i, int64_t limit, bool wrap = false, Pairs pairs = {});

// The same check, and then the indices in ascending order with their positions.
struct SortedIndices {
  SortedIndices(RunContext& c, int i, int64_t limit);

  std::shared_ptr<uint32_t> memory;
  Pairs pairs = {};
};

// From unmoved input `i`, which must add up to `entries`: 0 and then the running totals.
std::shared_ptr<int64_t> checked_offsets(RunContext& c, int i, int64_t entries);

std::shared_ptr<uint32_t> bag_of_each_entry(CudaStream& stream, const int64_t* offsets,
                                            int64_t count, int64_t entries);

}  // namespace opreg::cuda
