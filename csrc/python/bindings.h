// What the files of the extension module share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <exception>

#include "core/context.h"

namespace opreg::python {

namespace py = pybind11;

void bind_tensor(py::module_& module);
void bind_registry(py::module_& module);
void bind_workspace(py::module_& module);

// Specs travel as the tuples that opreg/graph/specs.py makes.
OperatorSpec to_operator_spec(py::handle op);
NetSpec to_net_spec(py::handle net);
py::object from_argument(const Argument& argument);

// `array` is C-contiguous and native-endian. Numbers are borrowed, and strings copied.
Tensor from_array(py::handle array);
// A copy, or with `share` a view that keeps the memory alive. A device's is a read-only copy.
py::object to_array(const Tensor& tensor, bool share);
// Keeps a Python object alive from C++. Any thread may drop the last reference.
std::shared_ptr<void> keep_alive(py::object object);

// The CUDA device of that number, or the CPU for -1.
Device numbered_device(int number);

py::tuple dlpack_device(const Tensor& tensor);
py::capsule to_dlpack(const Tensor& tensor);
Tensor from_dlpack(py::capsule capsule);

// Once the interpreter is exiting, CPython ends a thread that asks for the GIL by unwinding it,
// which would run destructors that need the GIL. Such a thread sleeps here instead.
template <class F>
void sleep_if_unwound(const F& take_gil) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      while (unwinding) pause();
    }
  } sleeper;
  take_gil();
  sleeper.unwinding = false;
}

template <class F>
void without_gil(const F& work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  sleep_if_unwound([&] { PyEval_RestoreThread(state); });
  if (error) std::rethrow_exception(error);
}

template <class F>
void with_gil(const F& work) {
  std::exception_ptr error;
  sleep_if_unwound([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    try {
      work();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    PyGILState_Release(state);
  });
  if (error) std::rethrow_exception(error);
}

extern PyObject* error_type;

}  // namespace opreg::python
