#include "python/host.h"

namespace opreg::python {
namespace {

using Team = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

thread_local Team current_team = nullptr;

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
  host.def(py::init<py::object, uintptr_t>()).def("use_own_threads", &Host::use_own_threads);
  bind_rules(module, host);
  bind_tables(host);
}

}  // namespace opreg::python
