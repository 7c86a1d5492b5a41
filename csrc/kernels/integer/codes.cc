#include "kernels/integer/codes.h"

#include <algorithm>
#include <cmath>

#include "core/memory.h"
#include "core/parallel.h"

namespace opreg {

Rounding rounding_to(const Coding& y, float low, float high) {
  const auto least = static_cast<float>(y.least() - y.zero), most = least + 255;
  const auto bound = [&](float real) { return std::clamp(real / y.scale, least, most); };
  return {low == -INFINITY ? least : bound(low), high == INFINITY ? most : bound(high), y.zero};
}

CodeSum code_sum(Coding a, Coding b, const Coding& y, const Rounding& rounding) {
  a.scale /= y.scale;
  b.scale /= y.scale;
  return {a, b, rounding};
}

void quantize(uint8_t* y, const float* x, int64_t count, const Coding& coding) {
  const Rounding rounding = rounding_to(coding);
  parallel_for(count, grain_for(2), [&](int64_t begin, int64_t end) {
    simd<CodeKernels>().quantize(y + begin, x + begin, end - begin, coding.scale, rounding);
  });
}

void dequantize(float* y, const uint8_t* x, int64_t count, const Coding& coding) {
  parallel_for(count, grain_for(1), [&](int64_t begin, int64_t end) {
    simd<CodeKernels>().dequantize(y + begin, x + begin, end - begin, coding);
  });
}

Range find_range(const float* x, int64_t count) {
  const int64_t tasks = task_count(count, grain_for(2));
  const Scratch<Range> parts(tasks);
  parallel_tasks(tasks, [&](int64_t i) {
    const int64_t begin = count * i / tasks, end = count * (i + 1) / tasks;
    parts[i] = simd<CodeKernels>().find_range(x + begin, end - begin);
  });
  Range all = {0, 0};
  for (int64_t i = 0; i < tasks; ++i) {
    if (std::isnan(parts[i].low)) return parts[i];
    all = {std::min(all.low, parts[i].low), std::max(all.high, parts[i].high)};
  }
  return all;
}

void add_codes(uint8_t* y, const uint8_t* a, const uint8_t* b, int64_t count, const CodeSum& sum) {
  parallel_for(count, grain_for(2), [&](int64_t begin, int64_t end) {
    simd<CodeKernels>().add(y + begin, a + begin, b + begin, end - begin, sum);
  });
}

void max_pool_codes(const Window& window, const uint8_t* x, uint8_t* y, bool is_signed) {
  if (window.channels == 0) return;
  const int64_t taps = std::min(window.taps(), window.input_pixels());
  parallel_for(window.batch * window.output_pixels(), grain_for(taps * (window.channels / 4 + 8)),
               [&](int64_t begin, int64_t end) {
                 simd<CodeKernels>().max_pool(window, x, y, is_signed ? 0x80 : 0, {begin, end});
               });
}

}  // namespace opreg
