// Moving whole rows by index, for any element type. Indices are taken to be in range.
#pragma once

#include "core/dtype.h"
#include "core/indices.h"

namespace opreg {

// A stack of `blocks` tables, each of `rows` rows of `width` elements. Each table has `picks`
// indices: the same ones for all, or its own if `separate`.
struct RowSelection {
  int64_t blocks = 1, rows = 0, width = 1, picks = 0;
  bool separate = false;
};

// slices[b, k] = tables[b, indices[k]].
void gather_rows(DType dtype, void* slices, const void* tables, Indices indices,
                 const RowSelection& selection);

enum class ScatterMode { Assign, Add, Multiply, Max, Min };

// The types for which there are modes other than Assign.
inline constexpr DTypes kScatterArithmetic = kFloats | kIndices;

// Combines slices[b, k] into tables[b, indices[k]]. Repeated indices apply in order. Sums are
// accurate however many terms a row gets, and those of halves are rounded once.
void scatter_rows(DType dtype, ScatterMode mode, void* tables, const void* slices, Indices indices,
                  const RowSelection& selection);

// Zeros, or empty strings.
void clear_elements(DType dtype, void* data, int64_t count);

}  // namespace opreg
