// Elements in a device's memory, with nothing between them.
#pragma once

#include "kernels/rows.h"

namespace opreg::cuda {

// One that is absent reads as zeros and ignores writes.
struct Array {
  void* data = nullptr;
  DType dtype = DType::Undefined;
};

// On the host. The rows are packed.
inline Array array_of(const Rows& rows) { return {rows.data, rows.storage().dtype}; }

}  // namespace opreg::cuda
