// Indices, and reading a table's rows by them. All pointers are the device's.
#pragma once

#include "core/indices.h"
#include "cuda/kernels/array.h"
#include "cuda/runtime/runtime.h"
#include "kernels/movement/gather_scatter.h"

namespace opreg::cuda {

// Sets `*found` to 1 if any index is outside [least, limit). Also writes each index with its
// position to `pairs`, if those are there.
void scan_indices(Queue, uint32_t* found, Pairs pairs, Indices, int64_t least, int64_t limit);

// The bag that each entry is in, where bag b begins at offsets[b].
void find_bags(Queue, uint32_t* bags, int64_t entries, const int64_t* offsets, int64_t count);

// Negative indices count from the end. `selection.width` is in bytes.
void gather(Queue, void* slices, const void* tables, Indices, const RowSelection& selection);

// See kernels/embeddings/lookup.h.
struct Bags {
  int64_t count, entries, width;
  const int64_t* offsets;
  Indices rows;  // No data: entry k is row k.
  Array weights;
  bool mean;
};

// Row b of `sums` is the sum of bag b, added in order.
void sum_bags(Queue, Array sums, Array table, const Bags&);
// Its gradient: each entry gets its bag's row of `dsums`, scaled.
void spread_bags(Queue, Array dentries, Array dsums, const Bags&, const uint32_t* bag_of_entry);

}  // namespace opreg::cuda
