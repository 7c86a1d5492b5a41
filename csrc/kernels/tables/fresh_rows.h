// The first values of a growing table's rows.
#pragma once

#include "kernels/tables/growing_index.h"

namespace opreg::tables {

// Element j of a fresh row is element j of one of the rows of `sample`, which is float32, chosen by
// the seed, the id and j alone. Any fill can therefore give the distribution. With a null `sample`
// the rows become zeros. All slots are rows of `table`.
void start_rows(Tensor& table, const GrowingIndex::Fresh* fresh, int64_t count,
                const Tensor* sample, int64_t seed);

// Makes row 0, which unknown ids read, zeros. It writes only if it must, so threads may share it.
void clear_blank_row(Tensor& table);

}  // namespace opreg::tables
