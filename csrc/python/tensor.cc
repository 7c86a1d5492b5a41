// Tensors to and from NumPy arrays and Python objects.
#include <pybind11/numpy.h>

#include "core/backend.h"
#include "core/convert.h"
#include "core/savable.h"
#include "python/bindings.h"

namespace opreg::python {
namespace {

struct PythonObject : Object {
  explicit PythonObject(py::object object) : owner(keep_alive(std::move(object))) {}
  const char* type_name() const override { return "a Python object"; }
  std::shared_ptr<void> owner;
};

py::dtype numpy_dtype(DType dtype) {
  if (dtype == DType::BFloat16) {
    return py::dtype::from_args(py::module_::import("ml_dtypes").attr("bfloat16"));
  }
  return py::dtype(dtype == DType::String ? "O" : dtype_name(dtype));
}

DType tensor_dtype(const py::dtype& dtype) {
  if (dtype.kind() == 'O') return DType::String;
  const DTypes candidates = dtype.kind() == 'f'   ? DType::Float16 | DType::Float32 | DType::Float64
                            : dtype.kind() == 'i' ? kSigned
                            : dtype.kind() == 'u' ? kUnsigned
                            : dtype.kind() == 'b' ? DTypes(DType::Bool)
                                                  : DTypes();
  for (uint32_t rest = candidates.bits; rest != 0; rest &= rest - 1) {
    const auto candidate = static_cast<DType>(__builtin_ctz(rest));
    if (element_size(candidate) == static_cast<size_t>(dtype.itemsize())) return candidate;
  }
  const std::string name = py::str(dtype);
  OPREG_CHECK(name == "bfloat16", "tensors cannot hold ", name, "; they hold ", kTensors);
  return DType::BFloat16;
}

Tensor from_strings(const py::array& array, const Shape& shape) {
  Tensor tensor(DType::String, shape);
  const auto* items = static_cast<PyObject* const*>(array.data());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const py::handle item = items[i] ? items[i] : Py_None;
    OPREG_CHECK(py::isinstance<py::bytes>(item) || py::isinstance<py::str>(item),
                "an array of objects must hold bytes or str, but element ", i, " is ",
                Py_TYPE(item.ptr())->tp_name);
    tensor.data<std::string>()[i] = item.cast<std::string>();
  }
  return tensor;
}

std::string type_name(const Tensor& tensor) {
  return tensor.object() ? tensor.object()->type_name() : to_string(tensor.info());
}

py::object save_object(const Tensor& tensor) {
  auto* object = dynamic_cast<SavableObject*>(tensor.object());
  if (!object) return py::none();
  const SavedObject saved = object->save();
  const auto values = saved.tensor.defined() ? std::optional(saved.tensor) : std::nullopt;
  return py::make_tuple(saved.type, values, py::bytes(saved.content));
}

Tensor load_object(const std::string& type, const std::optional<Tensor>& tensor,
                   const std::string& content) {
  return Tensor(object_loaders().at(type)({type, tensor.value_or(Tensor()), content}));
}

std::vector<std::string> object_types() {
  std::vector<std::string> types;
  for (const auto& [type, loader] : object_loaders()) types.push_back(type);
  return types;
}

void copy_from(Tensor& to, const Tensor& from) {
  OPREG_CHECK(to.writable() && kPlain.contains(to.dtype()) && to.dtype() == from.dtype() &&
                  to.shape() == from.shape(),
              "cannot copy ", type_name(from), " into ", type_name(to));
  copy_tensor(to, from);
}

}  // namespace

std::shared_ptr<void> keep_alive(py::object object) {
  return {object.release().ptr(), [](PyObject* kept) {
            if (Py_IsInitialized()) with_gil([&] { Py_DECREF(kept); });
          }};
}

Tensor from_array(py::handle handle) {
  const auto array = handle.cast<py::array>();
  OPREG_CHECK(array.flags() & py::array::c_style, "cannot share an array that is not C-contiguous");
  OPREG_CHECK(array.dtype().attr("isnative").cast<bool>(),
              "cannot share an array of the other byte order");
  const Shape shape = Ints(array.shape(), array.shape() + array.ndim());
  const DType dtype = tensor_dtype(array.dtype());
  if (dtype == DType::String) return from_strings(array, shape);
  return Tensor::borrow({dtype, {}, shape}, const_cast<void*>(array.data()), keep_alive(array),
                        array.writeable());
}

py::object to_array(const Tensor& tensor, bool share) {
  if (const auto* held = dynamic_cast<PythonObject*>(tensor.object())) {
    return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(held->owner.get()));
  }
  if (tensor.object()) return py::cast(tensor);
  if (!tensor.info().device.is_cpu()) {
    py::object copy = to_array(to_device(tensor, {}), true);
    if (share) copy.attr("setflags")(false);
    return copy;
  }
  const Ints dims = tensor.shape().to_vector();
  if (share && tensor.dtype() != DType::String) {
    py::array view(numpy_dtype(tensor.dtype()), dims, tensor.raw(), py::cast(tensor));
    if (!tensor.writable()) view.attr("setflags")(false);
    return std::move(view);
  }
  py::array array(numpy_dtype(tensor.dtype()), dims);
  if (tensor.dtype() != DType::String) {
    copy_elements(tensor.dtype(), array.mutable_data(), tensor.raw(), tensor.size());
    return std::move(array);
  }
  auto** items = static_cast<PyObject**>(array.mutable_data());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    Py_XSETREF(items[i], py::bytes(tensor.data<std::string>()[i]).release().ptr());
  }
  return std::move(array);
}

void bind_tensor(py::module_& module) {
  py::class_<Tensor> type(module, "Tensor");
  bind_dlpack(module, type);
  type.def_static("from_array", from_array)
      .def_static("from_object",
                  [](py::object object) {
                    return Tensor(std::make_shared<PythonObject>(std::move(object)));
                  })
      .def_property_readonly("data_type",
                             [](const Tensor& t) { return static_cast<int>(t.dtype()); })
      .def_property_readonly(
          "shape", [](const Tensor& t) { return py::tuple(py::cast(t.shape().to_vector())); })
      .def_property_readonly(
          "device",
          [](const Tensor& t) { return t.info().device.is_cpu() ? -1 : t.info().device.id; })
      .def("to", [](const Tensor& t, int device) { return to_device(t, numbered_device(device)); })
      .def("clone", &Tensor::clone)
      .def("view", [](const Tensor& tensor) { return to_array(tensor, true); })
      .def("copy_from", copy_from)
      .def("save_object", save_object)
      .def_property_readonly("type_name", type_name)
      .def("__repr__", [](const Tensor& t) { return concat({"<opreg ", type_name(t), ">"}); });
  module.def("load_object", load_object).def("object_types", object_types);
}

}  // namespace opreg::python
