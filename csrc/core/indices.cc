#include "core/indices.h"

namespace opreg {
namespace {

// Without branches or comparisons, so that it vectorizes even on SSE2.
template <class T>
bool all_in_range(const T* values, int64_t count, int64_t limit) {
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto value = static_cast<uint64_t>(int64_t{values[i]});
    signs |= value | (static_cast<uint64_t>(limit) - 1 - value);
  }
  return signs >> 63 == 0;
}

}  // namespace

int64_t find_out_of_range(Indices indices, int64_t limit) {
  const bool fine =
      indices.wide ? all_in_range(static_cast<const int64_t*>(indices.data), indices.size, limit)
                   : all_in_range(static_cast<const int32_t*>(indices.data), indices.size, limit);
  int64_t i = fine ? indices.size : 0;
  while (i < indices.size && indices[i] >= 0 && indices[i] < limit) ++i;
  return i;
}

}  // namespace opreg
