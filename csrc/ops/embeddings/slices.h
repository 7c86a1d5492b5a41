// The plan of Gather, which every device shares.
#pragma once

#include "core/context.h"
#include "kernels/movement/gather_scatter.h"

namespace opreg {

struct Slices : RowSelection {
  Shape shape;
  bool wrap = false;
};

// Input `i` checked against `limit`. If `wrap`, negative values count from the end.
Tensor resolved_indices(const RunContext& c, int i, int64_t limit, bool wrap);

}  // namespace opreg
