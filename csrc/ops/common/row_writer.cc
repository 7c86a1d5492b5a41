#include "ops/common/row_writer.h"

#include "kernels/movement/gather_scatter.h"
#include "kernels/movement/strided_copy.h"

namespace opreg {

RowWriter& RowWriter::repeat(const Tensor& from, int64_t row, int64_t times) {
  if (width_ == 1 && times > 8) {
    fill_elements(dtype_, next_, static_cast<const char*>(from.raw()) + row * bytes_, times);
    return *this = skipping(times);
  }
  for (int64_t k = 0; k < times && width_ > 0; ++k) copy(from, row);
  return *this;
}

RowWriter& RowWriter::clear(int64_t rows) {
  if (rows * width_ > 0) clear_elements(dtype_, next_, rows * width_);
  return *this = skipping(rows);
}

void output_integers(RunContext& c, int j, const Ints& values) {
  if (!c.has_output(j)) return;
  const auto count = static_cast<int64_t>(values.size());
  Tensor& out = c.allocate_output(j, {count});
  for (int64_t k = 0; k < count && out.dtype() == DType::Int32; ++k) {
    OPREG_CHECK(values[k] == static_cast<int32_t>(values[k]), "output ", j, " would hold ",
                values[k], ", which does not fit int32");
  }
  convert_elements(out.dtype(), out.raw(), DType::Int64, values.data(), count);
}

Tensor filled(DType dtype, const Shape& shape, double value) {
  Tensor one(dtype, {}), all(dtype, shape);
  convert_elements(dtype, one.raw(), DType::Float64, &value, 1);
  fill_elements(dtype, all.raw(), one.raw(), all.size());
  return all;
}

}  // namespace opreg
