// Lookups as opreg/torch/_lookups.py describes them.
#pragma once

#include "kernels/embeddings/groups.h"
#include "python/host.h"
#include "python/recycler.h"

namespace opreg::python {

// Checks the tensors of lookups, and keeps alive all that their Bags and Rows point to.
class LookupReader {
 public:
  explicit LookupReader(const Host& host) : host_(host) {}

  // The last axis as rows. Only a matrix may have gaps between them.
  Rows rows(py::handle tensor, const char* name, DTypes dtypes, int64_t& count) {
    const Foreign given = keep(tensor);
    OPREG_CHECK(dtypes.contains(given.dtype), name, " cannot be ", given.dtype);
    const int rank = given.shape.rank();
    const bool strided = !given.is_contiguous();
    OPREG_CHECK(
        rank > 0 && (!strided || (rank == 2 && (given.strides[1] == 1 || given.shape[1] == 1))),
        name, " must have contiguous rows");
    count = 1;
    for (int axis = 0; axis + 1 < rank; ++axis) count *= given.shape[axis];
    Rows read = Rows::packed(given.data, row_format(given.dtype), given.shape.back());
    if (strided) read.stride = given.strides[0] * element_size(given.dtype);
    return read;
  }

  // A tensor of floats, or (bytes, bits) for quantized rows.
  Rows table(py::handle given, int64_t& count) {
    if (!py::isinstance<py::tuple>(given)) {
      return rows(given, "a table", kHalves | DType::Float32, count);
    }
    const auto [tensor, bits] = given.cast<std::pair<py::handle, int>>();
    const Foreign bytes = keep(tensor);
    Rows read = {bytes.data, row_format(DType::UInt8, bits)};
    OPREG_CHECK(read.format != RowFormat::Absent && bytes.dtype == DType::UInt8 &&
                    bytes.shape.rank() == 2 && bytes.is_contiguous() &&
                    bytes.shape[1] >= read.storage().tail,
                "expected rows of ", bits, "-bit codes, got ", bytes.dtype, bytes.shape);
    count = bytes.shape[0], read.stride = bytes.shape[1];
    read.width = (read.stride - read.storage().tail) * 8 / bits;
    return read;
  }

  // (ids, offsets, weights or None, mean, padding id or -1, column, whether the padding is a row of
  // zeros that counts in a mean). The offsets are None for one id in each bag, a length that all
  // bags have, or a tensor that may end with the total.
  lookup::Bags bags(const py::tuple& fields, int64_t count, int64_t table_rows,
                    bool backward = false) {
    lookup::Bags read;
    read.count = count;
    read.rows = keep(fields[0]).as_indices("ids");
    if (table_rows >= 0) check_ids(read.rows, table_rows);  // Otherwise any id will do.
    if (!fields[1].is_none()) read.offsets = offsets(fields[1], count, read.rows.size);
    OPREG_CHECK(read.offsets || read.rows.size == count, "expected ", count, " ids, got ",
                read.rows.size);
    if (!fields[2].is_none()) {
      const Foreign weights = keep(fields[2]);
      OPREG_CHECK(weights.dtype == DType::Float32 && weights.is_contiguous() &&
                      weights.shape.size() == read.rows.size,
                  "expected a float32 weight for each of the ", read.rows.size, " ids, got ",
                  weights.dtype, weights.shape);
      read.weights = weights.data;
    }
    read.mean = fields[3].cast<bool>();
    const auto padding = fields[4].cast<int64_t>();
    const bool blank = fields[6].cast<bool>();
    // Outside a bag, the padding is read like any row.
    if (padding < 0 || !(backward || (read.offsets && !blank))) return read;
    if (!has(read.rows, padding)) return read;
    return without(blank && read.mean && read.offsets ? as_weighted(read) : read, padding);
  }

  // A table's lookups, each as (request, gradient of the result).
  std::vector<lookup::Use> uses(const py::list& given, int64_t table_rows, int64_t width) {
    OPREG_CHECK(width >= 0 && !given.empty(), "a gradient needs a width and a lookup");
    std::vector<lookup::Use> read;
    for (const py::handle use : given) {
      const auto [request, tensor] = use.cast<std::pair<py::tuple, py::handle>>();
      int64_t count = 0;
      const Rows grad = rows(tensor, "a gradient", DType::Float32, count);
      read.push_back({bags(request, count, table_rows, true), columns(grad, request, width)});
    }
    return read;
  }

  // The `width` columns that a request's fields name.
  static Rows columns(Rows all, const py::tuple& fields, int64_t width) {
    const auto first = fields[5].cast<int64_t>();
    OPREG_CHECK(first >= 0 && first + width <= all.width, "columns ", first, " to ", first + width,
                " are not among ", all.width);
    all.data = all[0] + first * all.storage().bits / 8;
    all.width = width;
    return all;
  }

 private:
  Foreign keep(py::handle tensor) {
    Foreign read = host_.read(tensor);
    capsules_.push_back(std::move(read.capsule));
    return read;
  }

  template <class T>
  T* memory(int64_t count) {
    return static_cast<T*>(blocks_.emplace_back(recycled_block(count * sizeof(T))).get());
  }

  const int64_t* offsets(py::handle given, int64_t count, int64_t ids) {
    int64_t* starts = memory<int64_t>(count + 1);
    if (py::isinstance<py::int_>(given)) {
      const auto length = given.cast<int64_t>();
      OPREG_CHECK(checked_mul(length, count) == ids, "expected ", count, " bags of ", length,
                  " ids, got ", ids, " ids");
      for (int64_t bag = 0; bag <= count; ++bag) starts[bag] = bag * length;
      return starts;
    }
    const Indices read = keep(given).as_indices("offsets");
    OPREG_CHECK(read.size == count || read.size == count + 1, "expected offsets for ", count,
                " bags, got ", read.size);
    for (int64_t bag = 0; bag < read.size; ++bag) starts[bag] = read[bag];
    if (read.size == count) starts[count] = count > 0 ? ids : 0;
    OPREG_CHECK(starts[0] == 0, "the first offset must be 0, got ", starts[0]);
    for (int64_t bag = 1; bag < read.size; ++bag) {
      OPREG_CHECK(starts[bag - 1] <= starts[bag] && starts[bag] <= ids, "offset ", bag,
                  " must be from ", starts[bag - 1], ", the one before it, to ", ids,
                  ", the number of ids, got ", starts[bag]);
    }
    return starts;
  }

  static bool has(Indices ids, int64_t id) {
    const auto* wide = static_cast<const int64_t*>(ids.data);
    const auto* narrow = static_cast<const int32_t*>(ids.data);
    return ids.wide ? std::count(wide, wide + ids.size, id)
                    : std::count(narrow, narrow + ids.size, static_cast<int32_t>(id));
  }

  lookup::Bags as_weighted(const lookup::Bags& means) {
    float* weights = memory<float>(means.rows.size);
    for (int64_t bag = 0; bag < means.count; ++bag) {
      const int64_t length = means.start(bag + 1) - means.start(bag);
      std::fill_n(weights + means.start(bag), length, 1 / static_cast<float>(length));
    }
    return {means.count, means.offsets, means.rows, weights};
  }

  lookup::Bags without(const lookup::Bags& all, int64_t padding) {
    int64_t *starts = memory<int64_t>(all.count + 1), *ids = memory<int64_t>(all.rows.size);
    float* weights = all.weights ? memory<float>(all.rows.size) : nullptr;
    int64_t kept = starts[0] = 0;
    for (int64_t bag = 0; bag < all.count; starts[++bag] = kept) {
      for (int64_t i = all.start(bag); i < all.start(bag + 1); ++i) {
        if (weights) weights[kept] = static_cast<const float*>(all.weights)[i];
        ids[kept] = all.rows[i];
        kept += ids[kept] != padding;
      }
    }
    return {all.count, starts, {ids, kept, true}, weights, all.mean};
  }

  const Host& host_;
  std::vector<py::object> capsules_;
  std::vector<std::shared_ptr<void>> blocks_;
};

}  // namespace opreg::python
