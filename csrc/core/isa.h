// Run-time choice of instruction set.
//
// A header declares a table of function pointers, a file in a `simd/` folder defines it and is
// built once per instruction set, and callers go through `simd<Table>()`:
//
//   struct RowKernels { void (*scale)(float*, int64_t, float); };
//   OPREG_DECLARE_SIMD(RowKernels);            // rows.h
//   OPREG_DEFINE_SIMD(RowKernels, scale)       // simd/rows.cc
//   simd<RowKernels>().scale(x, n, 2.f);       // anywhere
//
// In a `simd/` file everything else goes in an anonymous namespace, nothing is initialised at
// load time, and the standard library's templates stay out: the linker keeps one copy of each.
#pragma once

#include "core/platform.h"

namespace opreg {

enum class Isa { Baseline, Avx2, Avx512, Avx512Vnni, Neon, NeonDot };

// Oldest first, within each architecture.
inline constexpr Isa kIsas[] = {Isa::Baseline,   Isa::Avx2, Isa::Avx512,
                                Isa::Avx512Vnni, Isa::Neon, Isa::NeonDot};

const char* isa_name(Isa isa);
bool isa_supported(Isa isa);
// Cached plans are dropped when this changes, so a plan may hold a pointer from a table.
void set_isa(Isa isa);

extern Isa active_isa_;
inline Isa active_isa() { return active_isa_; }

template <Isa>
struct IsaTag {};
// These only add a dot product of bytes. A table that lacks them falls back on their base's.
template <>
struct IsaTag<Isa::Avx512Vnni> : IsaTag<Isa::Avx512> {};
template <>
struct IsaTag<Isa::NeonDot> : IsaTag<Isa::Neon> {};

#define OPREG_DECLARE_SIMD(Table)                                                        \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::Baseline>); \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::Avx2>);     \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::Avx512>);   \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::Neon>)

// For a table that is defined in `simd/dot_*.cc`, which is also built for the dot products.
#define OPREG_DECLARE_DOT_SIMD(Table)                                                      \
  OPREG_DECLARE_SIMD(Table);                                                               \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::Avx512Vnni>); \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::NeonDot>)

// OPREG_ISA is set by the build.
#define OPREG_DEFINE_SIMD(Table, ...)                                                      \
  const Table& simd_table(::opreg::Tag<Table>, ::opreg::IsaTag<::opreg::Isa::OPREG_ISA>) { \
    static constexpr Table table{__VA_ARGS__};                                             \
    return table;                                                                          \
  }

template <class Table>
const Table& simd() {
#if defined(__x86_64__)
  if (active_isa() == Isa::Avx512Vnni) return simd_table(Tag<Table>{}, IsaTag<Isa::Avx512Vnni>{});
  if (active_isa() == Isa::Avx512) return simd_table(Tag<Table>{}, IsaTag<Isa::Avx512>{});
  if (active_isa() == Isa::Avx2) return simd_table(Tag<Table>{}, IsaTag<Isa::Avx2>{});
#elif defined(__aarch64__)
  if (active_isa() == Isa::NeonDot) return simd_table(Tag<Table>{}, IsaTag<Isa::NeonDot>{});
  if (active_isa() == Isa::Neon) return simd_table(Tag<Table>{}, IsaTag<Isa::Neon>{});
#endif
  return simd_table(Tag<Table>{}, IsaTag<Isa::Baseline>{});
}

}  // namespace opreg
