#include "kernels/integer/simd/codes.h"

namespace opreg {
namespace {

using namespace vec;

void quantize_run(uint8_t* y, const float* x, int64_t count, float scale, Rounding rounding) {
  write_codes(y, count, rounding, [=](int64_t i, auto n) { return load(x + i, n) / scale; });
}

void dequantize_run(float* y, const uint8_t* x, int64_t count, Coding coding) {
  for_each<float>(count, [=](int64_t i, auto n) {
    store(y + i, load_centred(x + i, coding, n) * coding.scale, n);
  });
}

// As integers, the bits of positive floats are in their order, and NaN is above them. Without a
// sign, those of negative floats are above all of these, in the order of their magnitudes.
Range range_of_run(const float* x, int64_t count) {
  Int32s high = {};
  UInt32s low = splat(0x80000000u);
  for_each<float>(count, [&](int64_t i, auto n) {
    const Floats each = load(x + i, n);
    high = max(high, (Int32s)each);
    low = max(low, (UInt32s)each);
  });
  const Range range = {bit_cast<float>(max_lane(low)), bit_cast<float>(max_lane(high))};
  const float nan = __builtin_nanf("");
  return range.low <= range.high ? range : Range{nan, nan};
}

void add_run(uint8_t* y, const uint8_t* a, const uint8_t* b, int64_t count, CodeSum sum) {
  write_codes(y, count, sum.y, [=](int64_t i, auto n) {
    return add_centred(load_centred(a + i, sum.a, n), b + i, sum, n);
  });
}

void max_pool_pixels(const Window& window, const uint8_t* x, uint8_t* y, uint8_t sign_bit,
                     Interval pixels) {
  const int64_t channels = window.channels, dilation = window.width.dilation;
  PixelWalk walk(window, pixels.begin);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, walk.next()) {
    const Interval columns = walk.columns();
    for_each<uint8_t>(channels, [&](int64_t c, auto n) {
      Bytes most = {};
      walk.each_row([&](int64_t, int64_t first) {
        for (int64_t k = columns.begin; k < columns.end; ++k) {
          most = max(most, load(x + (first + k * dilation) * channels + c, n) ^ sign_bit);
        }
      });
      store(y + pixel * channels + c, most ^ sign_bit, n);
    });
  }
}

}  // namespace

OPREG_DEFINE_SIMD(CodeKernels, quantize_run, dequantize_run, range_of_run, add_run, max_pool_pixels)

}  // namespace opreg
