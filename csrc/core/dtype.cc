#include "core/dtype.h"

namespace opreg {

const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::Float16: return "float16";
    case DType::BFloat16: return "bfloat16";
    case DType::Float32: return "float32";
    case DType::Float64: return "float64";
    case DType::Bool: return "bool";
    case DType::Int8: return "int8";
    case DType::Int16: return "int16";
    case DType::Int32: return "int32";
    case DType::Int64: return "int64";
    case DType::UInt8: return "uint8";
    case DType::UInt16: return "uint16";
    case DType::UInt32: return "uint32";
    case DType::UInt64: return "uint64";
    case DType::String: return "string";
    case DType::Object: return "object";
    case DType::Undefined: break;
  }
  return "undefined";
}

size_t element_size(DType dtype) {
  size_t size = dtype == DType::String ? sizeof(std::string) : 0;
  visit_plain_dtype(dtype, [&](auto tag) { size = sizeof(typename decltype(tag)::type); });
  return size;
}

std::string to_string(DTypes dtypes) {
  std::string text;
  for (uint32_t rest = dtypes.bits; rest != 0;) {
    const auto dtype = static_cast<DType>(__builtin_ctz(rest));
    rest &= rest - 1;
    if (!text.empty()) text += rest != 0 ? ", " : " or ";
    text += dtype_name(dtype);
  }
  return text;
}

}  // namespace opreg
