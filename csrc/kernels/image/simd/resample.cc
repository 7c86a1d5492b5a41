#include "core/vec.h"
#include "kernels/image/resample_kernels.h"

namespace opreg {
namespace {

using namespace vec;

template <class T>
void combine_rows(const RowTerm* terms, const int64_t* starts, int64_t begin, int64_t end,
                  int64_t width, const T* x, T* y) {
  for (int64_t o = begin; o < end; ++o) {
    T* to = y + o * width;
    const RowTerm *term = terms + starts[o], *last = terms + starts[o + 1];
    if (term == last) __builtin_memset(to, 0, width * sizeof(T));
    // Two terms at a time, so that most rows are written once and never read.
    for (bool started = false; term != last; started = true) {
      const bool pair = last - term >= 2;
      const T *a = x + term[0].source * width, *b = x + term[pair].source * width;
      const T u = static_cast<T>(term[0].weight), v = static_cast<T>(term[pair].weight);
      for_each<T>(width, [&](int64_t i, auto n) {
        Of<T> sum = u * load(a + i, n);
        if (pair) sum += v * load(b + i, n);
        if (started) sum += load(to + i, n);
        store(to + i, sum, n);
      });
      term += 1 + pair;
    }
  }
}

}  // namespace

OPREG_DEFINE_SIMD(ResampleKernels<float>, combine_rows)
OPREG_DEFINE_SIMD(ResampleKernels<double>, combine_rows)

}  // namespace opreg
