// Tensors to and from DLPack capsules, of version 1 or from before there were versions.
#include "core/backend.h"
#include "python/host.h"

namespace opreg::python {
namespace {

// The layouts of DLTensor, DLManagedTensor and DLManagedTensorVersioned.
struct Layout {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char *kFresh = "dltensor", *kTaken = "used_dltensor";
  Layout layout;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kFresh = "dltensor_versioned", *kTaken = "used_dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Layout layout;
};

constexpr int32_t kHost = 1, kCuda = 2, kPinnedHost = 3;
constexpr uint64_t kReadOnly = 1, kCopied = 2;

using Pair = std::pair<int, int>;

uint8_t type_code(DType dtype) {
  if (dtype == DType::Bool) return 6;
  if (dtype == DType::BFloat16) return 4;
  return kFloats.contains(dtype) ? 2 : kUnsigned.contains(dtype) ? 1 : 0;
}

DType find_dtype(const Layout& layout) {
  for (uint32_t rest = kPlain.bits; rest != 0 && layout.lanes == 1; rest &= rest - 1) {
    const auto dtype = static_cast<DType>(__builtin_ctz(rest));
    if (type_code(dtype) == layout.code && element_size(dtype) * 8 == layout.bits) return dtype;
  }
  OPREG_FAIL("tensors cannot hold DLPack type ", layout.code, " of ", layout.bits, " bits");
}

Device find_device(int type, int id) {
  if (type == kHost || type == kPinnedHost) return {};
  OPREG_CHECK(type == kCuda && id >= 0, "cannot use DLPack device (", type, ", ", id, ")");
  return numbered_device(id);
}

Pair dlpack_device(const Tensor& tensor) {
  const Device device = tensor.info().device;
  return {device.is_cpu() ? kHost : kCuda, device.id};
}

std::shared_ptr<void> begin_sharing(Device device) {
  return device.is_cpu() ? nullptr : backend_for(device).begin_sharing(device.id);
}

template <class Managed>
void release(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  if (managed->deleter) managed->deleter(managed);
}

// `managed` comes with only the fields that its version adds.
template <class Managed>
py::capsule to_capsule(const Tensor& tensor, Managed managed) {
  struct Export {
    Managed managed;
    Tensor tensor;
    Shape shape, strides;
    std::shared_ptr<void> sharing;  // Ends before the tensor is let go.
  };
  auto* held = new Export{managed, tensor, tensor.shape(), tensor.shape().strides(),
                          begin_sharing(tensor.info().device)};
  const auto [device_type, device_id] = dlpack_device(tensor);
  const auto bits = static_cast<uint8_t>(element_size(tensor.dtype()) * 8);
  held->managed.layout = {held->tensor.raw(),
                          device_type,
                          device_id,
                          tensor.rank(),
                          type_code(tensor.dtype()),
                          bits,
                          1,
                          &held->shape[0],
                          &held->strides[0],
                          0};
  held->managed.context = held;
  held->managed.deleter = [](Managed* done) { delete static_cast<Export*>(done->context); };
  return py::reinterpret_steal<py::capsule>(
      PyCapsule_New(&held->managed, Managed::kFresh, [](PyObject* capsule) {
        if (!PyCapsule_IsValid(capsule, Managed::kFresh)) return;
        release<Managed>(PyCapsule_GetPointer(capsule, Managed::kFresh));
      }));
}

// Device memory is idle between runs, so the consumer's stream has nothing to wait for.
py::capsule to_dlpack(Tensor tensor, std::optional<int64_t> stream, std::optional<Pair> max_version,
                      std::optional<Pair> dl_device, std::optional<bool> copy) {
  OPREG_CHECK(kPlain.contains(tensor.dtype()), "DLPack cannot carry ", tensor.dtype());
  const Device home = tensor.info().device;
  const Device device = dl_device ? find_device(dl_device->first, dl_device->second) : home;
  OPREG_CHECK(!dl_device || dl_device->first != kPinnedHost, "opreg has no pinned memory");
  OPREG_CHECK(!stream || *stream == -1 || (!device.is_cpu() && *stream > 0), *stream,
              " is not a stream of ", device);
  const bool copied = copy.value_or(device != home);
  OPREG_CHECK(copied || device == home, "a tensor on ", home, " needs a copy to be on ", device);
  if (copied) tensor = device == home ? tensor.clone() : to_device(tensor, device);
  if (max_version && max_version->first >= 1) {
    const uint64_t flags = (tensor.writable() ? 0 : kReadOnly) | (copied ? kCopied : 0);
    return to_capsule(tensor, Versioned{1, 0, nullptr, nullptr, flags, {}});
  }
  OPREG_CHECK(tensor.writable(), "DLPack before 1.0 would make read-only memory writable");
  return to_capsule(tensor, Unversioned{});
}

template <class Managed>
Tensor take(py::capsule capsule, bool writable) {
  auto* managed = capsule.get_pointer<Managed>();
  const Layout& layout = managed->layout;
  const Device device = find_device(layout.device_type, layout.device_id);
  const TensorInfo info{find_dtype(layout), device, Shape(layout.shape, layout.rank)};
  const Shape strides = info.shape.strides();
  for (int axis = 0; layout.strides && info.size() > 0 && axis < info.rank(); ++axis) {
    OPREG_CHECK(info.shape[axis] == 1 || layout.strides[axis] == strides[axis],
                "cannot share a tensor that is not C-contiguous");
  }
  struct Import {
    std::shared_ptr<void> owner, sharing;  // The sharing ends first.
  };
  const auto held = std::make_shared<Import>();
  held->sharing = begin_sharing(device);
  PyCapsule_SetName(capsule.ptr(), Managed::kTaken);
  held->owner = keep_alive(py::capsule(managed, release<Managed>));
  return Tensor::borrow(info, static_cast<char*>(layout.data) + layout.byte_offset, held, writable);
}

Tensor from_dlpack(py::capsule capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Unversioned::kFresh))
    return take<Unversioned>(capsule, true);
  OPREG_CHECK(PyCapsule_IsValid(capsule.ptr(), Versioned::kFresh),
              "expected an unused DLPack capsule");
  const auto* managed = capsule.get_pointer<Versioned>();
  OPREG_CHECK(managed->major == 1, "cannot read DLPack of version ", managed->major);
  OPREG_CHECK(!(managed->flags & kCopied),
              "cannot share a tensor that DLPack handed over as a copy");
  return take<Versioned>(capsule, !(managed->flags & kReadOnly));
}

}  // namespace

void bind_dlpack(py::module_& module, py::class_<Tensor>& tensor) {
  // The protocol asks for a BufferError.
  const py::handle refusal = PyErr_NewException(
      "opreg._native.ExportError",
      py::make_tuple(py::handle(error_type), py::handle(PyExc_BufferError)).ptr(), nullptr);
  module.attr("ExportError") = refusal;
  const auto export_or_refuse = [refusal](const Tensor& self, std::optional<int64_t> stream,
                                          std::optional<Pair> max_version,
                                          std::optional<Pair> dl_device, std::optional<bool> copy) {
    try {
      return to_dlpack(self, stream, max_version, dl_device, copy);
    } catch (const Error& error) {
      py::set_error(refusal, error.what());
      throw py::error_already_set();
    }
  };
  tensor.def_static("from_dlpack", from_dlpack)
      .def("__dlpack__", export_or_refuse, py::kw_only(), py::arg("stream") = py::none(),
           py::arg("max_version") = py::none(), py::arg("dl_device") = py::none(),
           py::arg("copy") = py::none())
      .def("__dlpack_device__", dlpack_device);
}

py::capsule lend_dlpack(const Tensor& tensor) { return to_capsule(tensor, Unversioned{}); }

Foreign peek_dlpack(py::object capsule) {
  const auto* managed =
      static_cast<Unversioned*>(PyCapsule_GetPointer(capsule.ptr(), Unversioned::kFresh));
  if (!managed) throw py::error_already_set();
  const Layout& layout = managed->layout;
  OPREG_CHECK(layout.device_type == kHost, "expected a tensor on the CPU");
  const Shape shape(layout.shape, layout.rank);
  return {std::move(capsule), static_cast<char*>(layout.data) + layout.byte_offset,
          find_dtype(layout), shape,
          layout.strides ? Shape(layout.strides, layout.rank) : shape.strides()};
}

}  // namespace opreg::python
