// The geometry of a window that slides over an image, for convolution, pooling and their kin.
// Plain data and inlined arithmetic, so that files in `simd/` may use it.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg {

// The integers in [begin, end); `end` is never less than `begin`.
struct Interval {
  int64_t begin, end;

  OPREG_INLINE int64_t size() const { return end - begin; }
};

// The i in [0, count) for which `first + i * step` is in [0, limit).
OPREG_INLINE Interval steps_inside(int64_t first, int64_t step, int64_t count, int64_t limit) {
  const auto steps_to = [&](int64_t bound) -> int64_t {
    if (first >= bound) return 0;
    if (first + (count - 1) * step < bound) return count;
    return step == 1 ? bound - first : (bound - first + step - 1) / step;
  };
  return {steps_to(0), steps_to(limit)};
}

// Tap `t` of window `o` reads input `o * stride + t * dilation - pad_begin`, if there is one.
//
// `output` alone says how many windows there are. The last may overhang `pad_end` (`ceil_mode`),
// a window may miss the input altogether, and either pad may be negative (`legacy_pad`).
struct WindowAxis {
  int64_t input = 1, output = 1;
  int64_t kernel = 1, stride = 1, dilation = 1;
  int64_t pad_begin = 0, pad_end = 0;

  OPREG_INLINE int64_t span() const { return (kernel - 1) * dilation + 1; }
  OPREG_INLINE int64_t position(int64_t o, int64_t t = 0) const {
    return o * stride + t * dilation - pad_begin;
  }
  // The taps of window `o` that fall on the input.
  OPREG_INLINE Interval taps_of(int64_t o) const {
    return steps_inside(position(o), dilation, kernel, input);
  }
  // The windows whose tap `t` falls on the input.
  OPREG_INLINE Interval windows_of(int64_t t) const {
    return steps_inside(position(0, t), stride, output, input);
  }
  OPREG_INLINE bool is_identity() const {
    return kernel == 1 && stride == 1 && pad_begin == 0 && output == input;
  }
  OPREG_INLINE bool is_global() const {
    return output == 1 && kernel == input && span() == input && pad_begin == 0;
  }
};

inline constexpr int kWindowAxes = 3;

// Always three axes: those that a 1-D or 2-D image lacks come first and are identities, so one
// loop nest serves every rank. A transposed operator uses the window of the operator that it
// transposes, in which its own result is the `input`.
struct Window {
  int rank = 0;
  bool channels_last = false;
  int64_t batch = 0, channels = 0;  // Of the input.
  WindowAxis depth, height, width;

  // The image's own spatial axes, from 0 to `rank - 1`.
  OPREG_INLINE const WindowAxis& axis(int i) const {
    return rank - i == 1 ? width : rank - i == 2 ? height : depth;
  }
  OPREG_INLINE WindowAxis& axis(int i) {
    return rank - i == 1 ? width : rank - i == 2 ? height : depth;
  }

  OPREG_INLINE int64_t input_pixels() const { return depth.input * height.input * width.input; }
  OPREG_INLINE int64_t output_pixels() const { return depth.output * height.output * width.output; }
  OPREG_INLINE int64_t taps() const { return depth.kernel * height.kernel * width.kernel; }
  OPREG_INLINE bool is_identity() const {
    return depth.is_identity() && height.is_identity() && width.is_identity();
  }
  OPREG_INLINE bool is_global() const {
    return depth.is_global() && height.is_global() && width.is_global();
  }
};

}  // namespace opreg
