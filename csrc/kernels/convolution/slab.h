// A cache-sized piece of a convolution's input, copied with its padding. Every tap of every window
// then has an element to read, at an offset that is the sum of one entry from each of two tables.
#pragma once

#include <cstring>

#include "core/error.h"
#include "core/memory.h"
#include "kernels/convolution/convolution.h"
#include "kernels/convolution/convolution_kernels.h"
#include "kernels/windows/window_walk.h"

namespace opreg {

class Slab {
 public:
  // For one group's channels, and any of `pieces`, which divide the output.
  Slab(const Convolution& conv, const Pieces& pieces)
      : window_(conv.window),
        channels_(conv.group_channels()),
        row_pixels_(window_.output_pixels() / pieces.all_rows),
        windows_(pieces.images * pieces.rows * row_pixels_),
        taps_(conv.filter_size()) {
    window_.axis(0).output = pieces.rows;
    const bool last = window_.channels_last;
    width_ = Axis(window_.width, last ? channels_ : 1);
    height_ = Axis(window_.height, width_.extent());
    depth_ = Axis(window_.depth, height_.extent());
    // An odd number of cache lines, so that channels do not compete for the same sets.
    channel_step_ = last ? 1 : round_up(depth_.extent(), 16) | 16;
    image_step_ = last ? depth_.extent() : checked_mul(channel_step_, channels_);
    size_ = checked_mul(image_step_, pieces.images);

    int64_t* next = windows_.data();
    for (int64_t n = 0; n < pieces.images; ++n) {
      each_offset(&WindowAxis::output, &Axis::window_step,
                  [&](int64_t offset) { *next++ = n * image_step_ + offset; });
    }
    const ImageLayout filter(last, window_.taps(), channels_);
    int64_t tap = 0;
    each_offset(&WindowAxis::kernel, &Axis::tap_step, [&](int64_t offset) {
      for (int64_t c = 0; c < channels_; ++c)
        taps_[filter.at(0, tap, c)] = c * channel_step_ + offset;
      ++tap;
    });
  }

  int64_t size() const { return size_; }
  int64_t row_pixels() const { return row_pixels_; }
  const int64_t* windows() const { return windows_.data(); }  // By image, then output pixel.
  const int64_t* taps() const { return taps_.data(); }        // In the order of a filter.

  template <class T>
  void fill(T* slab, const T* x, const Pieces::Piece& piece, int64_t group) const {
    Window band = window_;
    band.axis(0).pad_begin -= piece.rows.begin * band.axis(0).stride;
    const ImageLayout layout(band.channels_last, band.input_pixels(), band.channels);
    std::memset(slab, 0, image_step_ * piece.images.size() * sizeof(T));
    for (int64_t n = piece.images.begin; n < piece.images.end; ++n, slab += image_step_) {
      depth_.each_run(band.depth, [&](const Run& planes) {
        for (int64_t i = 0; i < planes.count; ++i) {
          const int64_t plane = planes.source + i * planes.source_step;
          fill_plane(
              slab + planes.offset + i * depth_.step, band, layout,
              x + layout.at(n, plane * band.height.input * band.width.input, group * channels_));
        }
      });
    }
  }

 private:
  // `count` consecutive places of the slab, and the input positions that they copy.
  struct Run {
    int64_t offset, count, source, source_step;
  };

  // The stretch of input that the windows span or, where strides or dilations leave most of that
  // unread, a run of windows for each tap.
  struct Axis {
    int64_t step = 0, runs = 0, length = 0, source_step = 0, window_step = 0, tap_step = 0;

    Axis() = default;
    Axis(const WindowAxis& a, int64_t element_step) : step(element_step) {
      const int64_t spanned = (a.output - 1) * a.stride + a.span();
      const bool gapped = spanned > checked_mul(a.output, a.kernel);
      runs = gapped ? a.kernel : 1;
      length = gapped ? a.output : spanned;
      source_step = gapped ? a.stride : 1;
      window_step = gapped ? 1 : a.stride;
      tap_step = gapped ? a.output : a.dilation;
    }

    int64_t extent() const { return checked_mul(runs * length, step); }

    template <class Body>
    void each_run(const WindowAxis& a, Body body) const {
      for (int64_t r = 0; r < runs; ++r) {
        const Interval inside = steps_inside(a.position(0, r), source_step, length, a.input);
        if (inside.size() == 0) continue;
        body(Run{(r * length + inside.begin) * step, inside.size(),
                 a.position(0, r) + inside.begin * source_step, source_step});
      }
    }
  };

  template <class Body>
  void each_offset(int64_t WindowAxis::* count, int64_t Axis::* step, Body body) const {
    for (int64_t d = 0; d < window_.depth.*count; ++d) {
      for (int64_t h = 0; h < window_.height.*count; ++h) {
        const int64_t row = d * depth_.*step * depth_.step + h * height_.*step * height_.step;
        for (int64_t w = 0; w < window_.width.*count; ++w)
          body(row + w * width_.*step * width_.step);
      }
    }
  }

  template <class T>
  void fill_plane(T* slab, const Window& band, const ImageLayout& layout, const T* plane) const {
    const auto copy = simd<ConvolutionKernels<T>>().copy;
    height_.each_run(band.height, [&](const Run& rows) {
      width_.each_run(band.width, [&](const Run& columns) {
        T* to = slab + rows.offset + columns.offset;
        const T* from = plane + layout.at(0, rows.source * band.width.input + columns.source, 0);
        const int64_t down = rows.source_step * band.width.input * layout.pixel_step;
        const int64_t across = columns.source_step * layout.pixel_step;
        if (!band.channels_last) {
          for (int64_t c = 0; c < channels_; ++c) {
            copy(to + c * channel_step_, height_.step,
                 {from + c * layout.channel_step, down, across}, rows.count, columns.count);
          }
        } else if (across == channels_) {
          copy(to, height_.step, {from, down, 1}, rows.count, columns.count * channels_);
        } else {
          for (int64_t i = 0; i < rows.count; ++i) {
            copy(to + i * height_.step, channels_, {from + i * down, across, 1}, columns.count,
                 channels_);
          }
        }
      });
    });
  }

  Window window_;  // With a full piece's rows of windows.
  int64_t channels_, row_pixels_;
  Scratch<int64_t> windows_, taps_;
  Axis depth_, height_, width_;
  int64_t channel_step_, image_step_, size_;
};

}  // namespace opreg
