#include "kernels/map_loops.h"

namespace opreg {
namespace {

using namespace vec;

template <template <class> class F>
void loop(void* out, const void* a, const void* b, const void* c, int64_t count,
          const fn::Parameters& parameters) {
  const auto f = fn::make<F, Floats>(parameters);
  for_each<float>(count, [&](int64_t i, auto n) __attribute__((always_inline)) {
    const auto at = [&](const void* operand) {
      return load(static_cast<const float*>(operand) + i, n);
    };
    float* to = static_cast<float*>(out) + i;
    if constexpr (std::is_invocable_v<F<Floats>, Floats>) {
      store(to, f(at(a)), n);
    } else if constexpr (std::is_invocable_v<F<Floats>, Floats, Floats>) {
      store(to, f(at(a), at(b)), n);
    } else {
      store(to, f(at(a), at(b), at(c)), n);
    }
  });
}

template <template <class> class... Fs>
constexpr MapLoops loops_for(fn::List<Fs...>) {
  return {{loop<Fs>...}};
}

}  // namespace

OPREG_DEFINE_SIMD(MapLoops, loops_for(fn::Vectorized{}))

}  // namespace opreg
