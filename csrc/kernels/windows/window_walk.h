// Ways to divide a window's work into pieces that fit a cache, and to walk over one.
#pragma once

#include <algorithm>

#include "kernels/gemm/gemm.h"
#include "kernels/windows/window.h"

namespace opreg {

// Some rows of an image and of its windows, as a window of their own. Rows are counted along the
// first spatial axis, so a band's pixels are consecutive.
struct Band {
  Window window;
  int64_t first_input, first_output;  // In pixels.
};

inline Band crop(const Window& whole, Interval inputs, Interval outputs) {
  Band band{whole, 0, 0};
  WindowAxis& a = band.window.axis(0);
  a.input = a.output = 1;
  band.first_input = inputs.begin * band.window.input_pixels();
  band.first_output = outputs.begin * band.window.output_pixels();
  a.pad_begin += inputs.begin - outputs.begin * a.stride;
  a.input = inputs.size();
  a.output = outputs.size();
  return band;
}

// These rows of windows, with all that they read.
inline Band band_of_outputs(const Window& whole, Interval rows) {
  const WindowAxis& a = whole.axis(0);
  const auto clip = [&](int64_t row) { return std::clamp<int64_t>(row, 0, a.input); };
  return crop(whole, {clip(a.position(rows.begin)), clip(a.position(rows.end - 1) + a.span())},
              rows);
}

// These rows of the image, with every window that reaches them.
inline Band band_of_inputs(const Window& whole, Interval rows) {
  const WindowAxis& a = whole.axis(0);
  const int64_t reach = a.span() - 1;
  return crop(
      whole, rows,
      steps_inside(a.position(0) + reach - rows.begin, a.stride, a.output, rows.size() + reach));
}

// A batch cut into bands of large images, or runs of small ones. The cuts depend on sizes alone,
// so sums over pieces are the same at any thread count.
struct Pieces {
  struct Piece {
    Interval images, rows;
  };
  int64_t batch, all_rows;
  int64_t images = 1, rows;  // In a full piece.
  int64_t bands, count;

  // Each image has `pixels` in `height` rows. None of the sizes may be 0.
  Pieces(int64_t batch_size, int64_t height, int64_t pixels, int64_t wanted_pixels,
         int64_t least_rows = 1)
      : batch(batch_size), all_rows(height) {
    const int64_t most = std::max({wanted_pixels / (pixels / height), least_rows, int64_t{1}});
    rows = ceil_div(height, ceil_div(height, most));
    bands = ceil_div(height, rows);
    if (wanted_pixels > pixels) images = ceil_div(batch, ceil_div(batch, wanted_pixels / pixels));
    count = ceil_div(batch, images) * bands;
  }

  Piece operator[](int64_t i) const {
    const int64_t image = i / bands * images, row = i % bands * rows;
    return {{image, std::min(image + images, batch)}, {row, std::min(row + rows, all_rows)}};
  }
};

// Calls `body(output, input, count)` for each run of windows in which tap number `tap` falls on the
// image. Pixel `output + i` pairs with pixel `input + i * window.width.stride`.
template <class Body>
void for_each_run(const Window& window, int64_t tap, Body body) {
  const WindowAxis &d = window.depth, &h = window.height, &w = window.width;
  const int64_t td = tap / w.kernel / h.kernel, th = tap / w.kernel % h.kernel, tw = tap % w.kernel;
  const Interval planes = d.windows_of(td), rows = h.windows_of(th), columns = w.windows_of(tw);
  if (columns.size() == 0) return;
  for (int64_t od = planes.begin; od < planes.end; ++od) {
    for (int64_t oh = rows.begin; oh < rows.end; ++oh) {
      const int64_t row = d.position(od, td) * h.input + h.position(oh, th);
      body((od * h.output + oh) * w.output + columns.begin,
           row * w.input + w.position(columns.begin, tw), columns.size());
    }
  }
}

// Where the elements of a batch of images lie, in either order.
struct ImageLayout {
  int64_t image_step, pixel_step, channel_step;

  ImageLayout(bool channels_last, int64_t pixels, int64_t channels)
      : image_step(pixels * channels),
        pixel_step(channels_last ? channels : 1),
        channel_step(channels_last ? 1 : pixels) {}

  int64_t at(int64_t image, int64_t pixel, int64_t channel) const {
    return image * image_step + pixel * pixel_step + channel * channel_step;
  }
  // With a row for each pixel and a column for each channel.
  template <class T>
  MatrixView<T> matrix(const T* first) const {
    return {first, pixel_step, channel_step};
  }
};

}  // namespace opreg
