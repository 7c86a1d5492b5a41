// What the files of the extension module share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/context.h"
#include "python/gil.h"

namespace opreg::python {

namespace py = pybind11;

void bind_tensor(py::module_& module);
void bind_host(py::module_& module);
void bind_dlpack(py::module_& module, py::class_<Tensor>& tensor);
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

extern PyObject* error_type;

}  // namespace opreg::python
