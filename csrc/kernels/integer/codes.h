// Loops over 8-bit codes, which stand for `(code - zero) * scale`.
//
// Signed and unsigned codes share every loop, as bytes. Results are the same on every instruction
// set: halves round to even, and no multiplication is fused with an addition.
#pragma once

#include "core/isa.h"
#include "kernels/windows/window.h"

namespace opreg {

struct Coding {
  float scale;
  int32_t zero;
  bool is_signed;

  OPREG_INLINE int32_t least() const { return is_signed ? -128 : 0; }
  // With this bit flipped, a byte is its code less `least()`.
  OPREG_INLINE uint8_t sign_bit() const { return is_signed ? 0x80 : 0; }
};

// Makes a code of a number that is already in units of the scale. NaN gives the least code.
struct Rounding {
  float low, high;  // Before `zero` is added.
  int32_t zero;
};

// Saturates, and keeps the real value between `low` and `high`.
Rounding rounding_to(const Coding& y, float low = -__builtin_inff(), float high = __builtin_inff());

// The code of the sum of two coded numbers, whose scales are in units of the result's.
struct CodeSum {
  Coding a, b;
  Rounding y;
};

CodeSum code_sum(Coding a, Coding b, const Coding& y, const Rounding& rounding);

// It includes 0. Both ends are NaN if any element is.
struct Range {
  float low, high;
};

// These are threaded.
void quantize(uint8_t* y, const float* x, int64_t count, const Coding& coding);
void dequantize(float* y, const uint8_t* x, int64_t count, const Coding& coding);
Range find_range(const float* x, int64_t count);
void add_codes(uint8_t* y, const uint8_t* a, const uint8_t* b, int64_t count, const CodeSum& sum);
// Channels last. A window that misses the image gives the least code.
void max_pool_codes(const Window& window, const uint8_t* x, uint8_t* y, bool is_signed);

struct CodeKernels {
  void (*quantize)(uint8_t* y, const float* x, int64_t count, float scale, Rounding rounding);
  void (*dequantize)(float* y, const uint8_t* x, int64_t count, Coding coding);
  Range (*find_range)(const float* x, int64_t count);
  void (*add)(uint8_t* y, const uint8_t* a, const uint8_t* b, int64_t count, CodeSum sum);
  void (*max_pool)(const Window& window, const uint8_t* x, uint8_t* y, uint8_t sign_bit,
                   Interval pixels);
};
OPREG_DECLARE_SIMD(CodeKernels);

}  // namespace opreg
