// Tensor shapes, held inline so that planning never allocates for them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

namespace opreg {

using Ints = std::vector<int64_t>;

inline constexpr int kMaxRank = 16;

// Also serves for strides and coordinates, so it holds any values; `checked_size` says whether
// they can be the dimensions of a tensor.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(dims.begin(), dims.size()) {}
  Shape(const Ints& dims) : Shape(dims.data(), dims.size()) {}
  Shape(const int64_t* dims, size_t rank);
  static Shape filled(int rank, int64_t value);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  int64_t& operator[](int axis) { return dims_[axis]; }
  int64_t back() const { return dims_[rank_ - 1]; }
  const int64_t* begin() const { return dims_; }
  const int64_t* end() const { return dims_ + rank_; }

  // The product of the dimensions in [first, last).
  int64_t product(int first, int last) const {
    int64_t result = 1;
    for (int axis = first; axis < last; ++axis) result *= dims_[axis];
    return result;
  }
  int64_t product_from(int first) const { return product(first, rank_); }
  int64_t size() const { return product(0, rank_); }

  // Fails on a negative dimension, or if the nonzero ones multiply to more than 2^48. No product
  // of a real tensor's dimensions can overflow, therefore, even in bytes.
  int64_t checked_size() const;

  void push_back(int64_t dim);
  Shape slice(int first, int last) const { return {dims_ + first, size_t(last - first)}; }
  Shape from(int first) const { return slice(first, rank_); }
  Shape with(int axis, int64_t dim) const;
  Shape inserted(int axis, int64_t dim) const;
  Shape erased(int axis) const;
  Shape strides() const;  // Row-major, in elements.
  Ints to_vector() const { return {begin(), end()}; }

  friend Shape operator+(Shape head, const Shape& tail);  // Concatenation.
  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.rank_ != b.rank_) return false;
    for (int axis = 0; axis < a.rank_; ++axis) {
      if (a.dims_[axis] != b.dims_[axis]) return false;
    }
    return true;
  }
  friend bool operator!=(const Shape& a, const Shape& b) { return !(a == b); }

 private:
  int rank_ = 0;
  int64_t dims_[kMaxRank] = {};
};

std::string to_string(const Shape& shape);

// Maps an axis in [-rank, rank) to [0, rank). `name` is what the error calls it.
int normalize_axis(int64_t axis, int rank, const char* name = "axis");

// NumPy's broadcasting rule.
Shape broadcast_shapes(const Shape& a, const Shape& b);

}  // namespace opreg
