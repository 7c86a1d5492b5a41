#include "core/tensor.h"

#include "core/backend.h"
#include "core/memory.h"

namespace opreg {

std::string to_string(const TensorInfo& info) {
  if (!kTensors.contains(info.dtype)) return dtype_name(info.dtype);
  if (info.device.is_cpu()) return concat({info.dtype, info.shape});
  return concat({info.dtype, info.shape, " on ", info.device});
}

Object::~Object() = default;

Tensor::Tensor(DType dtype, const Shape& shape) : info_{dtype, {}, shape} {
  OPREG_CHECK(kTensors.contains(dtype), "cannot allocate a tensor of type ", dtype);
  const size_t count = shape.checked_size();
  const size_t bytes = count * element_size(dtype);
  data_ = allocate_host(bytes);
  const size_t strings = dtype == DType::String ? count : 0;
  std::uninitialized_default_construct_n(static_cast<std::string*>(data_), strings);
  owner_.reset(data_, [bytes, strings](void* data) {
    std::destroy_n(static_cast<std::string*>(data), strings);
    free_host(data, bytes);
  });
  if (dtype != DType::String) capacity_ = bytes;
}

Tensor::Tensor(std::shared_ptr<Object> object)
    : data_(object.get()), owner_(std::move(object)), info_{DType::Object, {}, {}} {}

Tensor Tensor::borrow(const TensorInfo& info, void* data, std::shared_ptr<void> owner,
                      bool writable) {
  OPREG_CHECK(kPlain.contains(info.dtype), "cannot share memory of type ", info.dtype);
  info.shape.checked_size();
  OPREG_CHECK(reinterpret_cast<uintptr_t>(data) % element_size(info.dtype) == 0,
              "cannot share memory that is not aligned to its element size");
  Tensor tensor;
  tensor.data_ = data;
  tensor.owner_ = std::move(owner);
  tensor.borrowed_ = true;
  tensor.writable_ = writable;
  tensor.info_ = info;
  return tensor;
}

bool Tensor::overlaps(const Tensor& other) const {
  const auto a = reinterpret_cast<uintptr_t>(data_), b = reinterpret_cast<uintptr_t>(other.data_);
  return a < b + other.bytes() && b < a + bytes();
}

Tensor Tensor::clone() const {
  if (!kTensors.contains(dtype())) return *this;
  Tensor copy = allocate_tensor(info_);
  copy_tensor(copy, *this);
  return copy;
}

Tensor Tensor::reshaped(const Shape& shape) const {
  OPREG_CHECK(shape.checked_size() == size(), "cannot view ", info_, " as ", shape);
  Tensor view = *this;
  view.info_.shape = shape;
  return view;
}

Tensor Tensor::recycled(DType dtype, const Shape& shape) const {
  const size_t bytes = shape.checked_size() * element_size(dtype);
  if (capacity_ == 0 || !kPlain.contains(dtype)) return {dtype, shape};
  // What has grown a little, as a decoder's cache does at each step, gets room to grow again.
  const size_t room = capacity_ + capacity_ / 8;
  const bool creeps = bytes > capacity_ && bytes < room;
  if (!creeps && (bytes > capacity_ || shared())) return {dtype, shape};
  Tensor tensor = creeps ? Tensor(DType::UInt8, {static_cast<int64_t>(room)}) : *this;
  tensor.info_ = {dtype, info_.device, shape};
  return tensor;
}

void Tensor::fail_access(DType wanted) const {
  OPREG_FAIL("expected a tensor of ", wanted, ", got ", info_);
}

}  // namespace opreg
