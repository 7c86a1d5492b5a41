// Between an image and its columns: every tap of every window, with zeros outside the image.
// Columns are [channels, taps, windows], or [windows, taps, channels] when channels are last.
// These work on some channels of one image, on one thread.
#pragma once

#include "kernels/windows/window_walk.h"

namespace opreg {

// Calls `body(column, pixel, count, step)` for runs of `count` consecutive elements of the columns
// that pair with elements of the image `step` apart.
template <class Body>
void for_each_column_run(const Window& window, int64_t channels, const ImageLayout& layout,
                         Body body) {
  const int64_t taps = window.taps(), windows = window.output_pixels(), step = window.width.stride;
  for (int64_t c = 0; c < channels && !window.channels_last; ++c) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for_each_run(window, tap, [&](int64_t output, int64_t input, int64_t count) {
        body((c * taps + tap) * windows + output, c * layout.channel_step + input, count, step);
      });
    }
  }
  for (int64_t tap = 0; tap < taps && window.channels_last; ++tap) {
    for_each_run(window, tap, [&](int64_t output, int64_t input, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        body(((output + i) * taps + tap) * channels, (input + i * step) * layout.pixel_step,
             channels, 1);
      }
    });
  }
}

template <class T>
void unfold_columns(const Window& window, int64_t channels, const T* image,
                    const ImageLayout& layout, T* columns) {
  std::fill_n(columns, channels * window.taps() * window.output_pixels(), T{0});
  for_each_column_run(window, channels, layout,
                      [&](int64_t column, int64_t pixel, int64_t count, int64_t step) {
                        T* __restrict to = columns + column;
                        if (step == 1) {
                          for (int64_t i = 0; i < count; ++i) to[i] = image[pixel + i];
                        } else {
                          for (int64_t i = 0; i < count; ++i) to[i] = image[pixel + i * step];
                        }
                      });
}

// The adjoint, plus a bias for each channel, which may be null.
template <class T>
void fold_columns(const Window& window, int64_t channels, const T* columns, const T* bias,
                  const ImageLayout& layout, T* image) {
  const int64_t pixels = window.input_pixels();
  if (window.channels_last) {
    for (int64_t i = 0; i < pixels; ++i) {
      for (int64_t c = 0; c < channels; ++c) image[i * layout.pixel_step + c] = bias ? bias[c] : 0;
    }
  } else {
    for (int64_t c = 0; c < channels; ++c) {
      std::fill_n(image + c * layout.channel_step, pixels, bias ? bias[c] : 0);
    }
  }
  if (window.output_pixels() == 0) return;
  for_each_column_run(window, channels, layout,
                      [&](int64_t column, int64_t pixel, int64_t count, int64_t step) {
                        T* __restrict to = image + pixel;
                        if (step == 1) {
                          for (int64_t i = 0; i < count; ++i) to[i] += columns[column + i];
                        } else {
                          for (int64_t i = 0; i < count; ++i) to[i * step] += columns[column + i];
                        }
                      });
}

}  // namespace opreg
