// For operators that treat each column of a batch by a short table of its own.
#pragma once

#include "core/operator.h"

namespace opreg {

// Where each column's table starts among `total` values, and where the last ends. `what` names
// the lengths, each of which must be `least` or more.
Ints table_starts(Indices lengths, int64_t total, int64_t least, const std::string& what);

template <class T>
void check_tables_sorted(const T* values, const Ints& starts, const std::string& what) {
  for (size_t table = 0; table + 1 < starts.size(); ++table) {
    for (int64_t k = starts[table] + 1; k < starts[table + 1]; ++k) {
      OPREG_CHECK(values[k - 1] <= values[k], what, " must be sorted within each column, but ",
                  values[k], " at position ", k, " follows ", values[k - 1]);
    }
  }
}

// Calls `visit(row, column)` for each element of a matrix, threaded by rows.
template <class Visit>
void for_each_cell(int64_t rows, int64_t columns, const Visit& visit) {
  if (columns == 0) return;
  parallel_for(rows, grain_for(16 * columns), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      for (int64_t column = 0; column < columns; ++column) visit(row, column);
    }
  });
}

}  // namespace opreg
