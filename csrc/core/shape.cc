#include "core/shape.h"

#include <algorithm>

#include "core/error.h"

namespace opreg {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;

void check_rank(size_t rank) {
  OPREG_CHECK(rank <= kMaxRank, "a shape of rank ", rank, " is over the limit of ", kMaxRank);
}

}  // namespace

Shape::Shape(const int64_t* dims, size_t rank) : rank_(static_cast<int>(rank)) {
  check_rank(rank);
  std::copy_n(dims, rank, dims_);
}

Shape Shape::filled(int rank, int64_t value) {
  Shape shape;
  while (shape.rank() < rank) shape.push_back(value);
  return shape;
}

int64_t Shape::checked_size() const {
  int64_t bound = 1;
  for (const int64_t dim : *this) {
    OPREG_CHECK(dim >= 0, "shape ", *this, " has a negative dimension");
    const bool overflow = __builtin_mul_overflow(bound, std::max<int64_t>(dim, 1), &bound);
    OPREG_CHECK(!overflow && bound <= kMaxElements, "shape ", *this,
                " is too large: the limit is 2^48 elements");
  }
  return size();
}

void Shape::push_back(int64_t dim) {
  check_rank(rank_ + 1);
  dims_[rank_++] = dim;
}

Shape Shape::with(int axis, int64_t dim) const {
  Shape shape = *this;
  shape[axis] = dim;
  return shape;
}

Shape Shape::inserted(int axis, int64_t dim) const {
  return slice(0, axis) + Shape{dim} + from(axis);
}

Shape Shape::erased(int axis) const { return slice(0, axis) + from(axis + 1); }

Shape Shape::strides() const {
  Shape strides = *this;
  int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= dims_[axis];
  }
  return strides;
}

Shape operator+(Shape head, const Shape& tail) {
  for (const int64_t dim : tail) head.push_back(dim);
  return head;
}

std::string to_string(const Shape& shape) { return to_string(shape.to_vector()); }

int normalize_axis(int64_t axis, int rank, const char* name) {
  OPREG_CHECK(axis >= -rank && axis < rank, name, " ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.rank() >= b.rank() ? a : b;
  const Shape& shorter = a.rank() >= b.rank() ? b : a;
  for (int axis = 0; axis < shorter.rank(); ++axis) {
    int64_t& dim = result[axis + result.rank() - shorter.rank()];
    if (dim == 1) dim = shorter[axis];
    OPREG_CHECK(shorter[axis] == 1 || shorter[axis] == dim, "shapes ", a, " and ", b,
                " do not broadcast");
  }
  return result;
}

}  // namespace opreg
