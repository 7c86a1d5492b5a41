#include "core/backend.h"

#include <atomic>

#include "core/convert.h"

namespace opreg {
namespace {

std::atomic<Backend*> backends[2];

}  // namespace

void register_backend(DeviceType type, Backend& backend) {
  Backend* none = nullptr;  // The first one stays, since tensors may live in its memory.
  backends[static_cast<int>(type)].compare_exchange_strong(none, &backend);
}

Backend* find_backend(DeviceType type) { return backends[static_cast<int>(type)]; }

Backend& backend_for(Device device) {
  Backend* backend = find_backend(device.type);
  OPREG_CHECK(backend, "cannot use ", device, ": opreg's CUDA library is not loaded");
  OPREG_CHECK(device.id < backend->device_count(), "cannot use ", device, ": there are ",
              backend->device_count(), " CUDA devices");
  return *backend;
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : concat({"cuda:", device.id});
}

Tensor allocate_tensor(const TensorInfo& info, Stream* stream) {
  if (info.device.is_cpu()) return {info.dtype, info.shape};
  const size_t bytes = info.shape.checked_size() * element_size(info.dtype);
  const auto memory = backend_for(info.device).allocate(info.device.id, bytes, stream);
  return Tensor::borrow(info, memory.get(), memory, true);
}

void copy_tensor(Tensor& to, const Tensor& from) {
  const Device device = to.info().device.is_cpu() ? from.info().device : to.info().device;
  if (device.is_cpu()) return copy_elements(from.dtype(), to.raw(), from.raw(), from.size());
  if (from.size() > 0) backend_for(device).copy(device.id, to.raw(), from.raw(), from.bytes());
}

Tensor to_device(const Tensor& tensor, Device device) {
  if (tensor.info().device == device || !kPlain.contains(tensor.dtype())) return tensor;
  Tensor copy = allocate_tensor({tensor.dtype(), device, tensor.shape()});
  copy_tensor(copy, tensor);
  return copy;
}

}  // namespace opreg
