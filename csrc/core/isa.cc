#include "core/isa.h"

#include "core/error.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace opreg {
namespace {

Isa best_isa() {
  Isa best = Isa::Baseline;
  for (const Isa isa : kIsas) best = isa_supported(isa) ? isa : best;
  return best;
}

}  // namespace

Isa active_isa_ = best_isa();

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"baseline",    "avx2", "avx512",
                                    "avx512_vnni", "neon", "neon_dot"};
  return kNames[static_cast<int>(isa)];
}

bool isa_supported(Isa isa) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C, which older Clangs cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::Avx2) return avx2;
  if (isa == Isa::Avx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
  if (isa == Isa::Avx512Vnni) {
    return isa_supported(Isa::Avx512) && __builtin_cpu_supports("avx512vnni");
  }
#elif defined(__aarch64__)
  if (isa == Isa::Neon) return true;
#if defined(__ARM_FEATURE_DOTPROD)
  if (isa == Isa::NeonDot) return true;
#elif defined(__linux__)
  if (isa == Isa::NeonDot) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
#endif
  return isa == Isa::Baseline;
}

void set_isa(Isa isa) {
  OPREG_CHECK(isa_supported(isa), "this CPU does not have the instruction set ", isa_name(isa));
  active_isa_ = isa;
}

}  // namespace opreg
