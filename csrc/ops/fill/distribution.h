// The plans of the random fills, which every device draws from.
#pragma once

#include "core/random.h"

namespace opreg {

// offset + scale * (a draw from [0, 1), or from the standard normal distribution).
struct Distribution {
  bool normal;
  double offset, scale;
};

struct IntegerRange {
  int64_t least, most;

  // Each value's chance is within 2^-64 of the others'.
  OPREG_INLINE int64_t draw(RandomStream stream, int64_t i) const {
    const unsigned __int128 choices = __int128{most} - least + 1;
    return static_cast<int64_t>(least + static_cast<uint64_t>(stream.bits(i) * choices >> 64));
  }
};

}  // namespace opreg
