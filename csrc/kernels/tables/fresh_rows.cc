#include "kernels/tables/fresh_rows.h"

#include <algorithm>

#include "core/convert.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace opreg::tables {

void start_rows(Tensor& table, const GrowingIndex::Fresh* fresh, int64_t count,
                const Tensor* sample, int64_t seed) {
  const int64_t width = table.shape().product_from(1), bytes = width * element_size(table.dtype());
  const float* values = sample ? sample->data<float>() : nullptr;
  const uint64_t choices = sample ? sample->shape()[0] : 0;
  const RandomStream seeded{mix_bits(seed)};
  parallel_for(count, grain_for(4 * width + 64), [&](int64_t begin, int64_t end) {
    Scratch<float> row(width);
    for (int64_t k = begin; k < end; ++k) {
      char* to = static_cast<char*>(table.raw()) + fresh[k].slot * bytes;
      if (!sample) {
        std::fill_n(to, bytes, 0);
        continue;
      }
      const RandomStream random = seeded.fork(fresh[k].id);
      for (int64_t j = 0; choices > 1 && j < width; ++j) {
        row[j] = values[((random.bits(j) >> 32) * choices >> 32) * width + j];
      }
      convert_elements(table.dtype(), to, DType::Float32, choices > 1 ? row.data() : values, width);
    }
  });
}

void clear_blank_row(Tensor& table) {
  auto* row = static_cast<char*>(table.raw());
  const int64_t bytes = table.shape().product_from(1) * element_size(table.dtype());
  if (std::count(row, row + bytes, 0) != bytes) std::fill_n(row, bytes, 0);
}

}  // namespace opreg::tables
