// A float32 total loses digits as it outgrows its terms, and stops growing at 2^24 times them.
// Kernels whose sums are usually long add in runs. Those whose sums are long only at odd sizes,
// such as a window of a million taps, keep their loops simple and are run in float64 at those
// sizes.
#pragma once

#include <functional>

#include "core/schema.h"

namespace opreg {

// Up to here, the error of a sum of equal terms is under 5e-5 of it.
inline constexpr int64_t kMostFloat32Terms = 4096;

// Runs `kernel` on float64 copies of the float32 tensors. No output may be deferred.
void run_in_float64(RunContext& c, const std::function<void(RunContext&)>& kernel);

template <auto Narrow, auto Wide, auto Terms, class Plan>
void run_by_terms(RunContext& c, const Plan& plan) {
  if (Terms(plan) <= kMostFloat32Terms) return Narrow(c, plan);
  run_in_float64(c, [&](RunContext& wide) { Wide(wide, plan); });
}

template <auto Narrow, auto Wide, auto Terms, class Plan>
Kernels<2> summing_kernels(void (*)(RunContext&, const Plan&)) {
  return {{{run_by_terms<Narrow, Wide, Terms, Plan>, DType::Float32}, {Wide, DType::Float64}}};
}

// As OPREG_EACH(run, float, double), where `terms(plan)` is the length of the kernel's longest sum.
#define OPREG_SUMMING(run, terms) \
  ::opreg::summing_kernels<&run<float>, &run<double>, terms>(&run<float>)

}  // namespace opreg
