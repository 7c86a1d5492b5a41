// Which rank holds each row of a sharded table, for nets and for PyTorch alike.
#pragma once

#include <cstdint>

#include "core/platform.h"
#include "core/random.h"

namespace opreg::lookup {

// Id i is row i / ranks on rank (first + i) % ranks. A table without a number of rows takes any
// id, which keeps its value and is placed by its hash, since raw ids often come in strides.
class Placement {
 public:
  static constexpr int64_t kAnyId = -1;
  struct Place {
    int64_t owner, row;
  };

  Placement(int64_t ranks, int64_t first, int64_t rows)
      : ranks_(ranks),
        first_(first % ranks),
        rows_(rows),
        inverse_(is_narrow() ? UINT64_MAX / ranks + 1 : 0) {}

  int64_t ranks() const { return ranks_; }
  // Whether every id fits in an int32.
  bool is_narrow() const { return 0 <= rows_ && rows_ <= INT32_MAX; }

  OPREG_INLINE Place operator()(int64_t id) const {
    // tables::Sightings keeps these bits, so an id's count can follow it to another rank, and it
    // chooses buckets by higher ones, so a rank's ids fill them evenly.
    if (rows_ == kAnyId) return {int64_t(mix_bits(id) >> 16 & 0xffffff) * ranks_ >> 24, id};
    const int64_t row = inverse_ ? high_half(id, inverse_) : id / ranks_;
    const int64_t owner = id - row * ranks_ + first_;
    return {owner - (ranks_ & -int64_t{owner >= ranks_}), row};
  }

 private:
  static OPREG_INLINE int64_t high_half(uint64_t a, uint64_t b) {
    return static_cast<int64_t>(static_cast<__uint128_t>(a) * b >> 64);
  }

  int64_t ranks_, first_, rows_;
  uint64_t inverse_;  // 2^64 / ranks, rounded up, which divides 32-bit numbers exactly; or 0.
};

}  // namespace opreg::lookup
