#include "kernels/math/power.h"

#include "kernels/math/simd/exp_log.h"

namespace opreg {
namespace {

using namespace vec;

template <class T>
void scale_by_power(T* y, const T* factor, const T* base, T exponent, int64_t count) {
  for_each<T>(count, [&](int64_t i, auto n) {
    Of<T> power = abs(load(base + i, n));
    if (exponent == T{-0.75}) {  // Nearly every LRN's.
      const Of<T> root = sqrt(power);
      power = 1 / (root * sqrt(root));
    } else if (exponent == 2) {
      power *= power;
    } else if (exponent == T{0.5}) {
      power = sqrt(power);
    } else if (exponent == 0) {
      power = splat(T{1});
    } else if (exponent != 1) {
      power = exp(exponent * log(power));
    }
    store(y + i, factor ? power * load(factor + i, n) : power, n);
  });
}

}  // namespace

OPREG_DEFINE_SIMD(PowerKernels<float>, scale_by_power)
OPREG_DEFINE_SIMD(PowerKernels<double>, scale_by_power)

}  // namespace opreg
