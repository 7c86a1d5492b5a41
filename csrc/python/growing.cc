// Growing tables and mapped rows, on a host's tensors.
#include "kernels/tables/digests.h"
#include "kernels/tables/fresh_rows.h"
#include "python/host.h"

namespace opreg::python {
namespace {

using namespace tables;
using Fresh = GrowingIndex::Fresh;

// Valid while the caller holds `given`.
Tensor borrow(const Host& host, py::handle given, const char* name, DTypes dtypes) {
  const Foreign read = host.read(given);
  OPREG_CHECK(dtypes.contains(read.dtype), name, " cannot be ", read.dtype);
  OPREG_CHECK(read.is_contiguous(), name, " must be contiguous");
  return Tensor::borrow({read.dtype, {}, read.shape}, read.data, nullptr, true);
}

std::pair<const Fresh*, int64_t> pairs_in(const Tensor& fresh) {
  return {reinterpret_cast<const Fresh*>(fresh.data<int64_t>()), fresh.size() / 2};
}

// The lock is never held together with the GIL.
template <class F>
auto locked(GrowingIndex& index, const F& work) {
  decltype(work()) result{};
  without_gil([&] {
    const std::lock_guard lock(index.mutex);
    result = work();
  });
  return result;
}

// Fills `result`. With `needed` it trains, and returns the fresh rows, if there are any.
py::object find_slots(const Host& host, GrowingIndex& index, py::handle given, py::handle result,
                      std::optional<uint64_t> needed, int threads) {
  const Indices ids = host.read(given).as_indices("ids");
  Tensor slots = borrow(host, result, "the slots", DType::Int32);
  OPREG_CHECK(slots.size() == ids.size, "expected room for ", ids.size, " slots");
  std::vector<Fresh> fresh;
  host.run(threads, [&] {
    const std::lock_guard lock(index.mutex);
    if (!needed) return index.find(ids, slots.data<int32_t>());
    fresh = index.admit(ids, slots.data<int32_t>(), *needed);
  });
  if (fresh.empty()) return py::none();
  Tensor pairs(DType::Int64, {static_cast<int64_t>(fresh.size()), 2});
  std::copy(fresh.begin(), fresh.end(), static_cast<Fresh*>(pairs.raw()));
  return lend_dlpack(pairs);
}

void start(const Host& host, py::handle rows, py::handle pairs, py::handle values, int64_t seed,
           int threads) {
  Tensor table = borrow(host, rows, "a table", kFloats);
  const Tensor sample = borrow(host, values, "the sample", DType::Float32);
  const Tensor given = borrow(host, pairs, "the fresh rows", DType::Int64);
  OPREG_CHECK(table.rank() == 2 && sample.rank() == 2 && sample.shape()[0] > 0 &&
                  sample.shape()[1] == table.shape()[1],
              "a sample of shape ", sample.shape(), " does not fit a table of ", table.shape());
  const auto fresh = pairs_in(given);
  for (const Fresh* row = fresh.first; row < fresh.first + fresh.second; ++row) {
    check_ids({&row->slot, 1}, table.shape()[0]);
  }
  host.run(threads, [&] { start_rows(table, fresh.first, fresh.second, &sample, seed); });
}

void digest(const Host& host, py::handle given, py::handle result, int threads) {
  const Tensor rows = borrow(host, given, "the rows", DType::UInt8);
  Tensor digests = borrow(host, result, "the digests", DType::Int64);
  OPREG_CHECK(rows.rank() == 2 && rows.shape()[0] == digests.size(), "expected a digest a row");
  host.run(threads, [&] {
    digest_rows(static_cast<uint64_t*>(digests.raw()), static_cast<const char*>(rows.raw()),
                digests.size(), rows.shape()[1]);
  });
}

void bind_index(py::module_& module) {
  py::class_<GrowingIndex>(module, "GrowingIndex")
      .def(py::init<int64_t, int64_t>())
      .def_readonly_static("most_rows", &IdMap::kMaxSize)
      .def_property_readonly("size", [](const GrowingIndex& index) { return index.map().size(); })
      .def_property_readonly("end", [](const GrowingIndex& index) { return index.map().end(); })
      .def_property_readonly("clock", &GrowingIndex::clock)
      .def_property_readonly("in_step", &GrowingIndex::in_step)
      .def_property_readonly("newest_evicted", &GrowingIndex::newest_evicted)
      .def("end_step", &GrowingIndex::end_step)
      .def("evict",
           [](GrowingIndex& index, int64_t idle_steps, uint64_t needed) {
             return locked(index, [&] { return index.evict(idle_steps, needed); });
           })
      .def("forget",
           [](GrowingIndex& index, const Tensor& fresh) {
             const auto pairs = pairs_in(fresh);
             locked(index, [&] { return index.forget(pairs.first, pairs.second), 0; });
           })
      .def("ids",
           [](GrowingIndex& index) {
             return locked(index, [&] {
               Tensor ids(DType::Int64, {index.map().size()});
               index.map().list(ids.data<int64_t>());
               return ids;
             });
           })
      .def("save",
           [](GrowingIndex& index) {
             const auto saved = locked(index, [&] { return index.save(); });
             return std::tuple(saved.ids, saved.stamps, saved.counts, saved.clock);
           })
      .def("load",
           [](GrowingIndex& index, Tensor ids, Tensor stamps, Tensor counts, uint64_t clock) {
             locked(index, [&] { return index.load({ids, stamps, counts, clock}), 0; });
           });
}

void bind_regions(py::module_& module) {
  module.def("reserved_bytes", [](int64_t count, const std::string& folder) {
    Tensor bytes;
    without_gil([&] { bytes = reserved_zeros(DType::UInt8, {count}, folder); });
    return bytes;
  });
  module.def("region_folder", [](uintptr_t address) -> py::object {
    const auto region = Region::at(reinterpret_cast<void*>(address));
    return region ? py::bytes(region->folder()) : py::object(py::none());
  });
  module.def("advise_region", [](uintptr_t address, size_t bytes, int advice) {
    const auto* start = reinterpret_cast<const void*>(address);
    const auto region = Region::at(start);
    if (region) without_gil([&] { region->advise(start, bytes, Region::Advice(advice)); });
  });
}

}  // namespace

void bind_growing(py::module_& module, py::class_<Host>& host) {
  bind_index(module);
  bind_regions(module);
  host.def("find_slots", find_slots)
      .def("start_rows", start)
      .def("digest_rows", digest)
      .def("clear_blank_row",
           [](const Host& self, py::handle given) {
             Tensor table = borrow(self, given, "a table", kFloats);
             if (table.rank() > 0 && table.size() > 0) clear_blank_row(table);
           })
      .def("grown", [](const Host& self, py::handle given, int64_t rows) {
        Tensor table = borrow(self, given, "a table", kPlain);
        OPREG_CHECK(table.rank() > 0 && rows >= table.shape()[0], "rows can only be added");
        without_gil([&] { table = grown(table, rows); });
        return lend_dlpack(table);
      });
}

}  // namespace opreg::python
