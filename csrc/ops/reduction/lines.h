// A tensor as the lines that run along one axis, for operators that take each line in order.
#pragma once

#include "core/operator.h"

namespace opreg {

// [outer, length, inner].
struct Lines {
  Lines(const Shape& shape, int axis)
      : outer(shape.product(0, axis)), length(shape[axis]), inner(shape.product_from(axis + 1)) {}

  // Calls `body(o, first, count)` for runs of neighbouring lines, which can advance together.
  template <class Body>
  void for_each_strip(const Body& body) const {
    const int64_t strips = ceil_div(inner, kStrip);
    parallel_for(outer * strips, grain_for(4 * length * std::min(inner, kStrip)),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t item = begin; item < end; ++item) {
                     const int64_t first = item % strips * kStrip;
                     body(item / strips, first, std::min(kStrip, inner - first));
                   }
                 });
  }

  static constexpr int64_t kStrip = 512;
  int64_t outer, length, inner;
};

}  // namespace opreg
