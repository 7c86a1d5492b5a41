// What ONNX's integer layers, the fused ones and Caffe2's share.
#pragma once

#include "core/schema.h"
#include "kernels/integer/layer.h"

namespace opreg {

inline constexpr DTypes kBytes = DType::UInt8 | DType::Int8;

inline const uint8_t* bytes_of(const Tensor& t) { return static_cast<const uint8_t*>(t.raw()); }
inline uint8_t* bytes_of(Tensor& t) { return static_cast<uint8_t*>(t.raw()); }

// From the arguments PREFIX_scale and PREFIX_zero_point.
Coding read_coding(const OperatorContext& c, const std::string& prefix, DType dtype);

// A layer's geometry, without its pointers and codings, and the shape of its result.
struct Measured {
  IntegerLayer layer;
  Shape result;
};

// `filter` is [outputs, ..., inputs], whatever the image's order.
Measured measure_integer_conv(const OperatorContext& c, const Shape& x, const Shape& filter);
// The columns of X start at `axis`, and `filter` has a row for each output.
Measured measure_integer_matrix(const Shape& x, int axis, const Shape& filter);

// Fails if a sum could overflow.
void pack_checked(const IntegerFilter& filter, const Tensor& weights, ZeroPoints zeros,
                  int32_t* packed);

}  // namespace opreg
