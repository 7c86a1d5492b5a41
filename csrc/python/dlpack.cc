// Tensors to and from DLPack capsules, without a copy.
#include "core/backend.h"
#include "python/bindings.h"

namespace opreg::python {
namespace {

// The layout of DLPack's DLManagedTensor.
struct Managed {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void* context;
  void (*deleter)(Managed*);
};

constexpr int32_t kHost = 1, kCuda = 2;
constexpr const char *kFresh = "dltensor", *kTaken = "used_dltensor";

uint8_t type_code(DType dtype) {
  if (dtype == DType::Bool) return 6;
  if (dtype == DType::BFloat16) return 4;
  return kFloats.contains(dtype) ? 2 : kUnsigned.contains(dtype) ? 1 : 0;
}

DType find_dtype(const Managed& managed) {
  for (uint32_t rest = kPlain.bits; rest != 0 && managed.lanes == 1; rest &= rest - 1) {
    const auto dtype = static_cast<DType>(__builtin_ctz(rest));
    if (type_code(dtype) == managed.code && element_size(dtype) * 8 == managed.bits) return dtype;
  }
  OPREG_FAIL("tensors cannot hold DLPack type ", managed.code, " of ", managed.bits, " bits");
}

struct Export {
  Managed managed;
  Tensor tensor;
  Shape shape, strides;
};

void release(Managed* managed) {
  if (managed->deleter) managed->deleter(managed);
}

// Another library's streams are unknown here, so memory changes hands on an idle device.
void synchronize(Device device) {
  if (!device.is_cpu()) backend_for(device).synchronize(device.id);
}

void end_export(Managed* managed) {
  const std::unique_ptr<Export> held(static_cast<Export*>(managed->context));
  try {
    synchronize(held->tensor.info().device);
  } catch (const Error&) {
    // A deleter cannot fail. A device that has failed refuses the next call too.
  }
}

}  // namespace

py::tuple dlpack_device(const Tensor& tensor) {
  const Device device = tensor.info().device;
  return py::make_tuple(device.is_cpu() ? kHost : kCuda, int{device.id});
}

py::capsule to_dlpack(const Tensor& tensor) {
  OPREG_CHECK(kPlain.contains(tensor.dtype()), "DLPack cannot carry ", tensor.dtype());
  OPREG_CHECK(tensor.writable(), "DLPack would make read-only memory writable; use a view");
  auto* held = new Export{{}, tensor, tensor.shape(), tensor.shape().strides()};
  held->managed = {held->tensor.raw(),
                   tensor.info().device.is_cpu() ? kHost : kCuda,
                   tensor.info().device.id,
                   tensor.rank(),
                   type_code(tensor.dtype()),
                   static_cast<uint8_t>(element_size(tensor.dtype()) * 8),
                   1,
                   &held->shape[0],
                   &held->strides[0],
                   0,
                   held,
                   end_export};
  return py::reinterpret_steal<py::capsule>(
      PyCapsule_New(&held->managed, kFresh, [](PyObject* capsule) {
        if (!PyCapsule_IsValid(capsule, kFresh)) return;
        release(static_cast<Managed*>(PyCapsule_GetPointer(capsule, kFresh)));
      }));
}

Tensor from_dlpack(py::capsule capsule) {
  OPREG_CHECK(PyCapsule_IsValid(capsule.ptr(), kFresh), "expected an unused DLPack capsule");
  auto* managed = capsule.get_pointer<Managed>();
  OPREG_CHECK(managed->device_type == kHost || managed->device_type == kCuda,
              "cannot share memory of DLPack device type ", managed->device_type);
  const Device device = numbered_device(managed->device_type == kHost ? -1 : managed->device_id);
  synchronize(device);
  const TensorInfo info{find_dtype(*managed), device, Shape(managed->shape, managed->rank)};
  const Shape strides = info.shape.strides();
  for (int axis = 0; managed->strides && info.size() > 0 && axis < info.rank(); ++axis) {
    OPREG_CHECK(info.shape[axis] == 1 || managed->strides[axis] == strides[axis],
                "cannot share a tensor that is not C-contiguous");
  }
  PyCapsule_SetName(capsule.ptr(), kTaken);
  void* data = static_cast<char*>(managed->data) + managed->byte_offset;
  const py::capsule owner(managed, [](void* taken) { release(static_cast<Managed*>(taken)); });
  return Tensor::borrow(info, data, keep_alive(owner), true);
}

}  // namespace opreg::python
