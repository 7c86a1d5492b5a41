#include "python/host.h"

#include <sys/mman.h>

namespace opreg::python {
namespace {

using Team = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

thread_local Team current_team = nullptr;

// Without huge pages, reaching scattered rows spends most of its time on TLB misses. This moves
// no data to another address, and does nothing where the system declines.
void prefer_huge_pages([[maybe_unused]] const Host& host, [[maybe_unused]] py::handle tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE of Linux 6.1, for pages that are in use already.
  const Foreign given = host.read(tensor);
  const auto start = reinterpret_cast<uintptr_t>(given.data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (start + given.shape.size() * element_size(given.dtype)) & -kHugePage;
  if (first >= last || !given.is_contiguous()) return;
  without_gil([&] {
    for (const int advice : {MADV_HUGEPAGE, kCollapse}) {
      madvise(reinterpret_cast<void*>(first), last - first, advice);
    }
  });
#endif
}

}  // namespace

bool Foreign::is_contiguous() const {
  int64_t expected = 1;
  for (int axis = shape.rank() - 1; axis >= 0; expected *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != expected) return shape.size() == 0;
  }
  return true;
}

Indices Foreign::as_indices(const char* name) const {
  OPREG_CHECK(kIndices.contains(dtype), name, " must be int32 or int64, got ", dtype);
  OPREG_CHECK(is_contiguous(), name, " must be contiguous");
  return {data, shape.size(), dtype == DType::Int64};
}

void check_ids(Indices ids, int64_t rows) {
  const int64_t bad = find_out_of_range(ids, rows);
  if (bad == ids.size) return;
  throw py::index_error(
      concat({"id ", ids[bad], ", at position ", bad, ", is not in a table of ", rows, " rows"}));
}

BorrowedThreads::Run Host::runner(int threads) const {
  // A smaller team than the host's own would have OpenMP end and restart threads at each call.
  if (team_ == 0 || threads > num_threads()) return nullptr;
  current_team = reinterpret_cast<Team>(team_);
  return [](void (*work)(void*), void* data, int count) { current_team(work, data, count, 0); };
}

void bind_host(py::module_& module) {
  py::class_<Host> host(module, "Host");
  host.def(py::init<py::object, uintptr_t>())
      .def("use_own_threads", &Host::use_own_threads)
      .def("prefer_huge_pages", prefer_huge_pages);
  bind_rules(module, host);
  bind_shards(module, host);
  bind_tables(host);
  bind_growing(module, host);
}

}  // namespace opreg::python
