// For operators that change the indexed rows of a table in place, with no rule behind them.
#pragma once

#include "core/operator.h"
#include "kernels/movement/prefetch.h"
#include "kernels/optimizers/walk.h"

namespace opreg::optimizers {

// A tensor as rows of `width` elements.
inline Rows rows_of(const Tensor& tensor, int64_t width) {
  return Rows::packed(tensor.raw(), row_format(tensor.dtype()), width);
}

// Reads and writes rows as T. Halves are converted one row at a time, since converting the table
// would make a sparse step cost as much as a dense one.
template <class T>
class RowConverter {
 public:
  explicit RowConverter(const Rows& rows)
      : rows_(rows), dtype_(rows.storage().dtype), buffer_(converts() ? rows.width : 0) {}

  T* read(int64_t row) const {
    if (!converts()) return reinterpret_cast<T*>(rows_[row]);
    convert_elements(dtype_of<T>, buffer_.data(), dtype_, rows_[row], rows_.width);
    return buffer_.data();
  }
  // Keeps the changes to the row that was last read.
  void write(int64_t row) const {
    if (converts()) convert_elements(dtype_, rows_[row], dtype_of<T>, buffer_.data(), rows_.width);
  }

 private:
  bool converts() const { return dtype_ != dtype_of<T>; }

  Rows rows_;
  DType dtype_;
  Scratch<T> buffer_;
};

// Calls `edit(row, visit)` for each visit of the batch, and stores the row.
template <class T, class Edit>
void edit_rows(Tensor& table, const Batch& batch, const Edit& edit) {
  constexpr int kAhead = 8;
  const Rows stored = rows_of(table, batch.width);
  const RowConverter<T> rows(stored);
  const int64_t span = std::min<int64_t>(stored.stride, 1024);
  for (int v = 0; v < batch.count; ++v) {
    if (v + kAhead < batch.count) prefetch_bytes(stored[batch.visits[v + kAhead].row], span);
    edit(rows.read(batch.visits[v].row), batch.visits[v]);
    rows.write(batch.visits[v].row);
  }
}

// `run<T>` in float for the types narrower than double, with no conversion by the executor.
#define OPREG_BY_ROWS(run)                                                               \
  ::opreg::Kernels<2> {                                                                  \
    {                                                                                    \
      ::opreg::Kernel(run<float>), ::opreg::Kernel(run<double>, ::opreg::DType::Float64) \
    }                                                                                    \
  }

}  // namespace opreg::optimizers
