// The gradients of tables as their distinct ids, with a float32 row for each.
#pragma once

#include <vector>

#include "kernels/embeddings/groups.h"

namespace opreg::lookup {

struct SummedGradient {
  std::vector<Use> uses;
  int64_t width;
  // Ids are in the order in which they first come, whatever the number of threads.
  int64_t count = 0;
  int64_t* ids = nullptr;
  float* sums = nullptr;
};

// Between finding each `count` and summing, calls `allocate` to set `ids` and `sums`.
void sum_gradients(std::vector<SummedGradient>& gradients, void (*allocate)(void*, SummedGradient&),
                   void* context);

}  // namespace opreg::lookup
