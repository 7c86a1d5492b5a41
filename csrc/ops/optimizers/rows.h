// For operators that change the indexed rows of a table in place, with no rule behind them.
#pragma once

#include "core/operator.h"
#include "kernels/optimizers/walk.h"

namespace opreg::optimizers {

// The rows of a table as T. Halves are converted one row at a time, since converting the table
// would make a sparse step cost as much as a dense one.
template <class T>
class RowView {
 public:
  RowView(const Tensor& table, int64_t width)
      : data_(static_cast<char*>(const_cast<void*>(table.raw()))),
        dtype_(table.dtype()),
        width_(width),
        bytes_(width * element_size(dtype_)),
        buffer_(converts() ? width : 0) {}

  T* read(int64_t row) const {
    if (!converts()) return reinterpret_cast<T*>(data_ + row * bytes_);
    convert_elements(dtype_of<T>, buffer_.data(), dtype_, data_ + row * bytes_, width_);
    return buffer_.data();
  }
  // Keeps the changes to the row that was last read.
  void write(int64_t row) const {
    if (converts())
      convert_elements(dtype_, data_ + row * bytes_, dtype_of<T>, buffer_.data(), width_);
  }
  void prefetch(int64_t row) const {
    for (int64_t at = 0; at < std::min<int64_t>(bytes_, 1024); at += 64) {
      __builtin_prefetch(data_ + row * bytes_ + at, 0, 2);
    }
  }

 private:
  bool converts() const { return dtype_ != dtype_of<T>; }

  char* data_;
  DType dtype_;
  int64_t width_, bytes_;
  Scratch<T> buffer_;
};

// Calls `edit(row, visit)` for each visit of the batch, and stores the row.
template <class T, class Edit>
void edit_rows(Tensor& table, const Batch& batch, const Edit& edit) {
  constexpr int kAhead = 8;
  const RowView<T> rows(table, batch.width);
  for (int v = 0; v < batch.count; ++v) {
    if (v + kAhead < batch.count) rows.prefetch(batch.visits[v + kAhead].row);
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
