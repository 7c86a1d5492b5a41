#include "core/isa.h"

#include "core/error.h"

namespace opreg {
namespace {

Isa best_isa() {
  for (const Isa isa : {Isa::Avx512, Isa::Avx2, Isa::Neon}) {
    if (isa_supported(isa)) return isa;
  }
  return Isa::Baseline;
}

}  // namespace

Isa active_isa_ = best_isa();

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon"};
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
#elif defined(__aarch64__)
  if (isa == Isa::Neon) return true;
#endif
  return isa == Isa::Baseline;
}

void set_isa(Isa isa) {
  OPREG_CHECK(isa_supported(isa), "this CPU does not have the instruction set ", isa_name(isa));
  active_isa_ = isa;
}

}  // namespace opreg
