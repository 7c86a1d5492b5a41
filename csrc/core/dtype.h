// Element types, and sets of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/half.h"

namespace opreg {

// Numbered as TensorProto.DataType, so that `dtype` and `to` arguments need no table.
enum class DType : uint8_t {
  Undefined = 0,
  Float32 = 1,
  Int32 = 2,
  String = 4,
  Bool = 5,
  UInt8 = 6,
  Int8 = 7,
  UInt16 = 8,
  Int16 = 9,
  Int64 = 10,
  Float16 = 12,
  Float64 = 13,
  BFloat16 = 16,
  UInt32 = 17,
  UInt64 = 18,
  Object = 31,  // Not an array: an index, a mutex, a database reader.
};

// NumPy's name for the type.
const char* dtype_name(DType dtype);
size_t element_size(DType dtype);

template <class T>
inline constexpr DType dtype_of = DType::Undefined;
template <>
inline constexpr DType dtype_of<float> = DType::Float32;
template <>
inline constexpr DType dtype_of<double> = DType::Float64;
template <>
inline constexpr DType dtype_of<Float16> = DType::Float16;
template <>
inline constexpr DType dtype_of<BFloat16> = DType::BFloat16;
template <>
inline constexpr DType dtype_of<bool> = DType::Bool;
template <>
inline constexpr DType dtype_of<int8_t> = DType::Int8;
template <>
inline constexpr DType dtype_of<int16_t> = DType::Int16;
template <>
inline constexpr DType dtype_of<int32_t> = DType::Int32;
template <>
inline constexpr DType dtype_of<int64_t> = DType::Int64;
template <>
inline constexpr DType dtype_of<uint8_t> = DType::UInt8;
template <>
inline constexpr DType dtype_of<uint16_t> = DType::UInt16;
template <>
inline constexpr DType dtype_of<uint32_t> = DType::UInt32;
template <>
inline constexpr DType dtype_of<uint64_t> = DType::UInt64;
template <>
inline constexpr DType dtype_of<std::string> = DType::String;

struct DTypes {
  uint32_t bits = 0;

  constexpr DTypes() = default;
  constexpr DTypes(DType dtype) : bits(1u << static_cast<int>(dtype)) {}
  constexpr bool contains(DType dtype) const { return (bits & DTypes(dtype).bits) != 0; }
};

constexpr DTypes operator|(DTypes a, DTypes b) {
  a.bits |= b.bits;
  return a;
}

constexpr DTypes operator|(DType a, DType b) { return DTypes(a) | DTypes(b); }

inline constexpr DTypes kHalves = DType::Float16 | DType::BFloat16;
inline constexpr DTypes kFloats = kHalves | DType::Float32 | DType::Float64;
inline constexpr DTypes kIndices = DType::Int32 | DType::Int64;
inline constexpr DTypes kSigned = kIndices | DType::Int8 | DType::Int16;
inline constexpr DTypes kUnsigned = DType::UInt8 | DType::UInt16 | DType::UInt32 | DType::UInt64;
inline constexpr DTypes kIntegers = kSigned | kUnsigned;
inline constexpr DTypes kNumbers = kFloats | kIntegers;
inline constexpr DTypes kPlain = kNumbers | DType::Bool;  // Whatever memcpy can move.
inline constexpr DTypes kTensors = kPlain | DType::String;
inline constexpr DTypes kAnything = kTensors | DType::Object;

// "float32, float64 or int32".
std::string to_string(DTypes dtypes);

// Calls `f(Tag<T>{})` if `dtype` is that of one of `Ts`, and says whether it was.
template <class... Ts, class F>
bool visit_dtype(DType dtype, F&& f) {
  return ((dtype == dtype_of<Ts> && (f(Tag<Ts>{}), true)) || ...);
}

// The same over kPlain. Thirteen instantiations: keep `f` small.
template <class F>
bool visit_plain_dtype(DType dtype, F&& f) {
  return visit_dtype<float, double, Float16, BFloat16, bool, int8_t, int16_t, int32_t, int64_t,
                     uint8_t, uint16_t, uint32_t, uint64_t>(dtype, f);
}

}  // namespace opreg
