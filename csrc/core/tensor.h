// Dense, row-major tensors.
#pragma once

#include <memory>

#include "core/device.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/shape.h"

namespace opreg {

// All that shape inference knows of a tensor, and what a cached plan is keyed on.
struct TensorInfo {
  DType dtype = DType::Undefined;
  Device device;
  Shape shape;

  int rank() const { return shape.rank(); }
  int64_t size() const { return shape.size(); }
  friend bool operator==(const TensorInfo& a, const TensorInfo& b) {
    return a.dtype == b.dtype && a.device == b.device && a.shape == b.shape;
  }
  friend bool operator!=(const TensorInfo& a, const TensorInfo& b) { return !(a == b); }
};

// "float32[2, 3]".
std::string to_string(const TensorInfo& info);

// The base of what a blob can hold other than an array.
class Object {
 public:
  virtual ~Object();
  virtual const char* type_name() const = 0;
};

// A handle: copies share their elements, and `clone` makes new ones.
class Tensor {
 public:
  Tensor() = default;
  // Numbers are left uninitialised.
  Tensor(DType dtype, const Shape& shape);
  explicit Tensor(std::shared_ptr<Object> object);
  // Over memory that `owner` keeps alive. `data` is aligned to the element size.
  static Tensor borrow(const TensorInfo& info, void* data, std::shared_ptr<void> owner,
                       bool writable);

  const TensorInfo& info() const { return info_; }
  DType dtype() const { return info_.dtype; }
  const Shape& shape() const { return info_.shape; }
  int rank() const { return info_.rank(); }
  int64_t size() const { return info_.size(); }
  size_t bytes() const { return size() * element_size(dtype()); }
  bool defined() const { return dtype() != DType::Undefined; }
  bool writable() const { return writable_; }

  // Whether anything but this handle can see the elements.
  bool shared() const { return borrowed_ || owner_.use_count() > 1; }
  bool overlaps(const Tensor& other) const;

  const void* raw() const { return data_; }
  void* raw() { return data_; }
  template <class T>
  const T* data() const {
    if (OPREG_UNLIKELY(dtype() != dtype_of<T>)) fail_access(dtype_of<T>);
    return static_cast<const T*>(data_);
  }
  template <class T>
  T* data() {
    return const_cast<T*>(static_cast<const Tensor*>(this)->data<T>());
  }
  // Null unless this holds an object.
  Object* object() const {
    return dtype() == DType::Object ? static_cast<Object*>(data_) : nullptr;
  }

  Tensor clone() const;
  // The same elements under a shape of the same size.
  Tensor reshaped(const Shape& shape) const;
  // An uninitialised tensor, in this one's memory if that is large enough and no one else sees it.
  Tensor recycled(DType dtype, const Shape& shape) const;

 private:
  [[noreturn]] void fail_access(DType wanted) const;

  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
  size_t capacity_ = 0;  // In bytes; 0 for memory that cannot be recycled.
  bool borrowed_ = false;
  bool writable_ = true;
  TensorInfo info_;
};

}  // namespace opreg
