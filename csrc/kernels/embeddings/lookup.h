// Weighted sums of a table's rows. Pooled lookups, segment reductions, their gradients and
// dequantization are all this one loop over different bags.
#pragma once

#include <cstdint>

#include "core/indices.h"
#include "core/isa.h"
#include "kernels/rows.h"

namespace opreg::lookup {

// Bag b is the entries from offsets[b] up to offsets[b + 1], and entry k is row rows[k] times
// weights[k]. All are taken to be in range. Weights and results are double for a Float64 table, and
// float for any other.
struct Bags {
  int64_t count = 0;
  const int64_t* offsets = nullptr;  // Null: bag b is entry b alone.
  Indices rows;                      // No data: entry k is row k.
  const void* weights = nullptr;     // Null: all ones.
  bool mean = false;                 // Divide each sum by its bag's length.

  OPREG_INLINE int64_t start(int64_t bag) const { return offsets ? offsets[bag] : bag; }
  OPREG_INLINE int64_t entries() const { return start(count) - start(0); }
  OPREG_INLINE int64_t row(int64_t entry) const { return rows.data ? rows[entry] : entry; }
};

// Row b of `sums` is the sum of bag b, added in order. A long bag is added in runs.
void sum_bags(void* sums, const Rows& table, const Bags& bags);

// The same for several lookups at once, each into rows of its own.
struct Lookup {
  Rows sums, table;
  Bags bags;
};
void sum_bags(const Lookup* lookups, int64_t count);

// dots[k] is the inner product of entry k's row with its bag's row of `vectors`. Float tables only.
void dot_bags(void* dots, const void* vectors, const Rows& table, const Bags& bags);

// The same on one thread, for the bags from `first` up to `last`, and the steps of quantization.
struct Kernels {
  void (*sum)(const Rows& sums, const Rows&, const Bags&, int64_t first, int64_t last);
  void (*dot)(void* dots, const void* vectors, const Rows&, const Bags&, int64_t first,
              int64_t last);
  // `most` is NaN unless the whole row is finite.
  void (*extremes)(const float* row, int64_t width, float* least, float* most);
  // One byte each: (x - bias) * gain, rounded to nearest even and kept within [0, top].
  void (*encode)(uint8_t* codes, const float* row, int64_t width, float bias, float gain,
                 float top);
};
OPREG_DECLARE_SIMD(Kernels);

}  // namespace opreg::lookup
