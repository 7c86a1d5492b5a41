// Lookups in a host's tables, and their gradients.
#include "kernels/embeddings/summed.h"
#include "python/lookup_reader.h"

namespace opreg::python {
namespace {

// Each lookup is (table, request), and fills its columns of `result`.
void look_up(const Host& host, const py::list& given, py::handle result, int threads) {
  LookupReader reader(host);
  int64_t count = 0, table_rows = 0;
  const Rows sums = reader.rows(result, "the result", DType::Float32, count);
  std::vector<lookup::Lookup> lookups;
  for (const py::handle each : given) {
    const auto [tensor, request] = each.cast<std::pair<py::handle, py::tuple>>();
    const Rows table = reader.table(tensor, table_rows);
    lookups.push_back({reader.columns(sums, request, table.width), table,
                       reader.bags(request, count, table_rows)});
  }
  host.run(threads, [&] { lookup::sum_bags(lookups.data(), lookups.size()); });
}

// Each table is (shape, [(request, gradient of the result)]). Returns, for each, DLPack
// capsules of its distinct ids, as one row, and of their summed gradients.
py::list sum_gradients(const Host& host, const py::list& given, int threads) {
  LookupReader reader(host);
  std::vector<lookup::SummedGradient> gradients;
  for (const py::handle table : given) {
    const auto [shape, uses] = table.cast<std::pair<std::pair<int64_t, int64_t>, py::list>>();
    const auto [rows, width] = shape;
    gradients.push_back({reader.uses(uses, rows, width), width});
  }
  std::vector<Tensor> results;
  const auto allocate = [](void* context, lookup::SummedGradient& gradient) {
    const auto add = [&](DType dtype, const Shape& shape) {
      const auto block = recycled_block(shape.checked_size() * element_size(dtype));
      auto& made = *static_cast<std::vector<Tensor>*>(context);
      return made.emplace_back(Tensor::borrow({dtype, {}, shape}, block.get(), block, true)).raw();
    };
    gradient.ids = static_cast<int64_t*>(add(DType::Int64, {1, gradient.count}));
    gradient.sums = static_cast<float*>(add(DType::Float32, {gradient.count, gradient.width}));
  };
  host.run(threads, [&] { lookup::sum_gradients(gradients, allocate, &results); });
  // Any thread may drop these without the GIL, as a process group's threads do.
  py::list capsules;
  for (size_t k = 0; k < results.size(); k += 2) {
    capsules.append(py::make_tuple(lend_dlpack(results[k]), lend_dlpack(results[k + 1])));
  }
  return capsules;
}

}  // namespace

void bind_tables(py::class_<Host>& host) {
  host.def("look_up", look_up).def("sum_gradients", sum_gradients);
}

}  // namespace opreg::python
