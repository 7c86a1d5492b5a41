#include "kernels/movement/copy_rows.h"

#include "core/vec.h"

namespace opreg {
namespace {

using namespace vec;

void rows(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t count,
          int64_t bytes) {
  const int64_t last = bytes - kBytes;  // The last vector may overlap the one before it.
  for (int64_t row = 0; row < count; ++row) {
    char* out = to + row * to_stride;
    const char* in = from + row * from_stride;
    for (int64_t at = 0; at < last; at += kBytes) store(out + at, load(in + at));
    store(out + last, load(in + last));
  }
}

}  // namespace

OPREG_DEFINE_SIMD(CopyKernels, rows)

}  // namespace opreg
