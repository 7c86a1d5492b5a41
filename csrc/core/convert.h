// Copying and converting runs of elements whose type is known only at run time.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace opreg {

// Any of kTensors. Threaded when large; does nothing if `to == from`.
void copy_elements(DType dtype, void* to, const void* from, int64_t count);

// Between any two of kPlain, threaded when large. Floats round once, to nearest even. A float
// becomes an integer by truncating, saturating at 64 bits (NaN gives 0), then wrapping.
void convert_elements(DType to_type, void* to, DType from_type, const void* from, int64_t count);

// The type in which arithmetic on `dtype` is done where it has no kernel of its own: float32 for
// the halves, and int64 for bool and the narrower integers.
DType widened(DType dtype);

}  // namespace opreg
