// Compiler attributes shared by host, per-instruction-set and device code.
#pragma once

#ifdef __CUDACC__
#define OPREG_HOST_DEVICE __host__ __device__
#else
#define OPREG_HOST_DEVICE
#endif

// For small functions that per-instruction-set files use: they leave no symbol behind that the
// linker could hand to a caller on an older CPU.
#define OPREG_INLINE OPREG_HOST_DEVICE inline __attribute__((always_inline))

#define OPREG_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

#define OPREG_PASTE_(a, b) a##b
#define OPREG_PASTE(a, b) OPREG_PASTE_(a, b)

namespace opreg {

// Carries a type as a value, for generic lambdas and overloads.
template <class T>
struct Tag {
  using type = T;
};

template <class To, class From>
OPREG_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// For a >= 0 and b > 0.
template <class A, class B>
OPREG_INLINE constexpr auto ceil_div(A a, B b) {
  return a / b + (a % b != 0);
}

template <class A, class B>
OPREG_INLINE constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace opreg
