#include "core/half_kernels.h"

#include "core/vec.h"

namespace opreg {
namespace {

template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  vec::for_each<float>(count,
                       [=](int64_t i, auto n) { vec::store(to + i, vec::load(from + i, n), n); });
}

}  // namespace

OPREG_DEFINE_SIMD(HalfKernels, convert, convert, convert, convert)

}  // namespace opreg
