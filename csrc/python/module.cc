// The extension module, opreg._native: errors, warnings and process-wide settings.
#include "core/backend.h"
#include "core/cpu_quota.h"
#include "core/net.h"
#include "core/parallel.h"
#include "core/scratch_cache.h"
#include "python/bindings.h"

namespace opreg::python {

PyObject* error_type = nullptr;

namespace {

// Messages quote names and arguments from files, which need not be UTF-8.
py::str to_text(const std::string& bytes) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(bytes.data(), bytes.size(), "replace"));
}

void install_hooks(py::module_& module) {
  error_type =
      PyErr_NewExceptionWithDoc("opreg.Error", "A refusal by opreg. The message names the cause.",
                                PyExc_RuntimeError, nullptr);
  module.attr("Error") = py::handle(error_type);
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetObject(error_type, to_text(error.what()).ptr());
    }
  });
  set_warning_handler([](const std::string& message) {
    with_gil([&] { py::module_::import("opreg.errors").attr("warn")(to_text(message)); });
  });
  set_interrupt_check([] { with_gil(check_interrupt); });
}

Backend& cuda_backend() {
  Backend* backend = find_backend(DeviceType::CUDA);
  OPREG_CHECK(backend, "the library has no CUDA backend");
  return *backend;
}

void bind_settings(py::module_& module) {
  module.def("cuda_version", [] { return cuda_backend().version(); });
  module.def("cuda_device_count", [] { return cuda_backend().device_count(); });
  module.def("cpu_quota", cpu_quota);
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
  module.def("call_with_threads", [](int count, const py::function& function) {
    const BorrowedThreads limit(nullptr, count);
    return function();
  });
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("release_scratch", release_scratch);
  module.def("set_eager_splitting", set_eager_splitting);
  module.def("instruction_sets", [] {
    py::list names;
    for (const Isa isa : kIsas) {
      if (isa_supported(isa)) names.append(isa_name(isa));
    }
    return names;
  });
  module.def("instruction_set", [] { return isa_name(active_isa()); });
  module.def("set_instruction_set", [](const std::string& name) {
    std::string names;
    for (const Isa isa : kIsas) {
      if (name == isa_name(isa)) return set_isa(isa);
      names += concat({names.empty() ? "" : ", ", isa_name(isa)});
    }
    OPREG_FAIL("the instruction set must be one of ", names, ", got '", name, "'");
  });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  install_hooks(module);
  commit_declarations();
  make_forks_wait_for_work();  // After the registry's handler, so that it runs before that one.
  bind_settings(module);
  bind_tensor(module);
  bind_workspace(module);
  bind_registry(module);
  bind_host(module);
}

}  // namespace opreg::python
