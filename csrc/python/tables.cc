// Lookups in a host's tables, and their gradients.
#include <pthread.h>

#include <map>
#include <mutex>

#include "kernels/embeddings/summed.h"
#include "python/host.h"

namespace opreg::python {
namespace {

constexpr DTypes kTables = kHalves | DType::Float32;

// Keeps the memory of dropped gradients for the next step's. The system would take it back, and
// faulting it in again would take longer than the step. It never holds more blocks than were once
// in use together.
class Recycler {
 public:
  static std::shared_ptr<void> take(size_t bytes) {
    const auto [capacity, data] = instance_->remove(bytes);
    return {data, [size = capacity](void* block) {
              const std::lock_guard lock(instance_->mutex_);
              instance_->blocks_.emplace(size, block);
            }};
  }

 private:
  std::pair<size_t, void*> remove(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto found = blocks_.lower_bound(bytes);
    if (found != blocks_.end() && found->first <= 2 * bytes + kSmall) {
      const auto node = blocks_.extract(found);
      return {node.key(), node.mapped()};
    }
    if (!blocks_.empty()) {
      const auto node = blocks_.extract(found == blocks_.begin() ? found : --found);
      free_host(node.mapped(), node.key());
    }
    const size_t capacity = bytes + bytes / 8 + 64;  // The next batch has a few more ids.
    return {capacity, allocate_host(capacity)};
  }

  static constexpr size_t kSmall = 4096;
  static Recycler* instance_;  // Never destroyed, and new in a forked child.
  std::mutex mutex_;
  std::multimap<size_t, void*> blocks_;
};

Recycler* Recycler::instance_ = [] {
  pthread_atfork(nullptr, nullptr, [] { instance_ = new Recycler; });
  return new Recycler;
}();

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

  // (ids, offsets, weights or None, mean, padding id or -1, column). The offsets are None for one
  // id in each bag, a length that all bags have, or a tensor that may end with the total.
  lookup::Bags bags(const py::tuple& fields, int64_t count, int64_t table_rows) {
    lookup::Bags read;
    read.count = count;
    read.rows = keep(fields[0]).as_indices("ids");
    check_ids(read.rows, table_rows);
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
    return padding < 0 ? read : without(read, padding);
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
    return static_cast<T*>(blocks_.emplace_back(Recycler::take(count * sizeof(T))).get());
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

// Each lookup is (table, request), and fills its columns of `result`.
void look_up(const Host& host, const py::list& given, py::handle result, int threads) {
  LookupReader reader(host);
  int64_t count = 0, table_rows = 0;
  const Rows sums = reader.rows(result, "the result", DType::Float32, count);
  std::vector<lookup::Lookup> lookups;
  for (const py::handle each : given) {
    const auto [tensor, request] = each.cast<std::pair<py::handle, py::tuple>>();
    const Rows table = reader.rows(tensor, "a table", kTables, table_rows);
    lookups.push_back({reader.columns(sums, request, table.width), table,
                       reader.bags(request, count, table_rows)});
  }
  host.run(threads, [&] { lookup::sum_bags(lookups.data(), lookups.size()); });
}

// Each table is (rows, width, [(request, gradient of the result)]). Returns, for each, arrays of
// its distinct ids, as one row, and of their summed gradients.
py::list sum_gradients(const Host& host, const py::list& given, int threads) {
  LookupReader reader(host);
  std::vector<lookup::SummedGradient> gradients;
  for (const py::handle table : given) {
    const auto [rows, width, uses] = table.cast<std::tuple<int64_t, int64_t, py::list>>();
    OPREG_CHECK(width >= 0 && !uses.empty(), "a gradient needs a width and a lookup");
    gradients.push_back({{}, width});
    for (const py::handle use : uses) {
      const auto [request, tensor] = use.cast<std::pair<py::tuple, py::handle>>();
      int64_t count = 0;
      const Rows grad = reader.rows(tensor, "a gradient", DType::Float32, count);
      gradients.back().uses.push_back(
          {reader.bags(request, count, rows), reader.columns(grad, request, width)});
    }
  }
  std::vector<Tensor> results;
  const auto allocate = [](void* context, lookup::SummedGradient& gradient) {
    const auto add = [&](DType dtype, const Shape& shape) {
      const auto block = Recycler::take(shape.checked_size() * element_size(dtype));
      auto& made = *static_cast<std::vector<Tensor>*>(context);
      return made.emplace_back(Tensor::borrow({dtype, {}, shape}, block.get(), block, true)).raw();
    };
    gradient.ids = static_cast<int64_t*>(add(DType::Int64, {1, gradient.count}));
    gradient.sums = static_cast<float*>(add(DType::Float32, {gradient.count, gradient.width}));
  };
  host.run(threads, [&] { lookup::sum_gradients(gradients, allocate, &results); });
  py::list arrays;
  for (size_t k = 0; k < results.size(); k += 2) {
    arrays.append(py::make_tuple(to_array(results[k], true), to_array(results[k + 1], true)));
  }
  return arrays;
}

}  // namespace

void bind_tables(py::class_<Host>& host) {
  host.def("look_up", look_up).def("sum_gradients", sum_gradients);
}

}  // namespace opreg::python
