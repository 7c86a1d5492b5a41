// Putting a tensor together from runs of other tensors' rows, for any element type.
#pragma once

#include "core/operator.h"

namespace opreg {

// A position in a tensor, which each call writes at and moves past. Nothing is checked.
class RowWriter {
 public:
  // At the first row. Sources have the type of `to`, and rows of `width` elements too.
  explicit RowWriter(Tensor& to, int64_t width = 1)
      : next_(static_cast<char*>(to.raw())),
        dtype_(to.dtype()),
        width_(width),
        bytes_(width * element_size(dtype_)) {}

  RowWriter skipping(int64_t rows) const {
    RowWriter later = *this;
    later.next_ += rows * bytes_;
    return later;
  }

  RowWriter& copy(const Tensor& from, int64_t first, int64_t rows = 1) {
    const char* source = static_cast<const char*>(from.raw()) + first * bytes_;
    const int64_t bytes = rows * bytes_;
    if (bytes == 4) {  // Most features are single numbers.
      std::memcpy(next_, source, 4);
    } else if (bytes == 8) {
      std::memcpy(next_, source, 8);
    } else if (bytes > 0) {
      copy_elements(dtype_, next_, source, rows * width_);
    }
    next_ += bytes;
    return *this;
  }
  RowWriter& repeat(const Tensor& from, int64_t row, int64_t times);
  // Zeros, or empty strings.
  RowWriter& clear(int64_t rows);

 private:
  char* next_;
  DType dtype_;
  int64_t width_, bytes_;
};

// Calls `write(part)`, threaded, for each of `count` parts that share `to` about evenly.
template <class Write>
void for_each_part(const Tensor& to, int64_t count, const Write& write) {
  if (to.size() == 0) return;
  parallel_for(count, grain_for(to.size() / count + 8), [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) write(part);
  });
}

// Makes deferred output `j` a vector of `values`, unless it was left out. If one does not fit an
// int32 output, this fails before it writes.
void output_integers(RunContext& c, int j, const Ints& values);

// A tensor of one number.
Tensor filled(DType dtype, const Shape& shape, double value);

}  // namespace opreg
