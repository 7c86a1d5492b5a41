// Rows in memory, as lookups and optimizers see a table, its state and its gradient.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/platform.h"

namespace opreg {

// A quantized row is its codes, lowest bits first, then a scale and a bias: float32 beside 8-bit
// codes and float16 beside narrower ones. An element stands for `code * scale + bias`.
enum class RowFormat : uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  Bits8,
  Bits4,
  Bits2,
  Int64,
  Absent,  // Reads as zeros and ignores writes.
};

struct RowStorage {
  DType dtype;  // Of the tensor that holds such rows.
  int bits;     // Of an element.
  int tail;     // The bytes of scale and bias.
};

// In the order of RowFormat.
inline constexpr RowStorage kRowStorage[] = {
    {DType::Float32, 32, 0}, {DType::Float16, 16, 0}, {DType::BFloat16, 16, 0},
    {DType::Float64, 64, 0}, {DType::UInt8, 8, 8},    {DType::UInt8, 4, 4},
    {DType::UInt8, 2, 4},    {DType::Int64, 64, 0},   {DType::Undefined, 0, 0},
};

// `bits` chooses among the quantized formats. Absent if there is no such format.
constexpr RowFormat row_format(DType dtype, int bits = 0) {
  int format = 0;
  for (; format < static_cast<int>(RowFormat::Absent); ++format) {
    const RowStorage& each = kRowStorage[format];
    if (each.dtype == dtype && (each.tail == 0 || each.bits == bits)) break;
  }
  return static_cast<RowFormat>(format);
}

struct Rows {
  void* data = nullptr;
  RowFormat format = RowFormat::Absent;
  int64_t width = 0;   // Elements in a row.
  int64_t stride = 0;  // Bytes from one row to the next.

  // Rows with nothing between them.
  static OPREG_INLINE Rows packed(const void* data, RowFormat format, int64_t width) {
    Rows rows = {const_cast<void*>(data), format, width};
    rows.stride = rows.row_bytes();
    return rows;
  }

  OPREG_INLINE const RowStorage& storage() const { return kRowStorage[static_cast<int>(format)]; }
  OPREG_INLINE int64_t row_bytes() const { return width * storage().bits / 8 + storage().tail; }
  OPREG_INLINE char* operator[](int64_t row) const {
    return static_cast<char*>(data) + row * stride;
  }
};

}  // namespace opreg
