// Depthwise convolution with vectors along the channels. Neighbouring pixels whose windows have the
// same taps inside the image share each load of the filter.
#include "kernels/simd/packed_conv.h"

namespace opreg {
namespace {

using namespace vec;

// Neighbouring output pixels, and the part of their windows that is inside the image.
struct Strip {
  const float *x, *filter;  // At the first tap inside.
  const float *bias, *residual;
  float* y;
  int64_t channels, tap_rows, tap_columns;
  int64_t pixel_step, row_step, column_step;  // In X.
  int64_t filter_row_step, block_stride;
  float low, high;
};

template <int Pixels, int Vectors, class N>
OPREG_INLINE void convolve_tile(const Strip& s, int64_t channel, N n) {
  Tile<float, Pixels, Vectors> tile;
  tile.each([&](auto& sum, int, int j) { sum = load(s.bias + channel + j, n); });
  for (int64_t row = 0; row < s.tap_rows; ++row) {
    const float* x = s.x + row * s.row_step + channel;
    const float* filter =
        s.filter + row * s.filter_row_step + packed_offset(channel, s.block_stride);
    for (int64_t left = s.tap_columns; left > 0;
         --left, x += s.column_step, filter += kFilterBlock) {
      tile.each([&](auto& sum, int i, int j) {
        sum += load(x + i * s.pixel_step + j, n) * load(filter + packed_offset(j, s.block_stride));
      });
    }
  }
  if (s.residual) {
    tile.each([&](auto& sum, int i, int j) {
      sum += load(s.residual + i * s.channels + channel + j, n);
    });
  }
  tile.each([&](auto& sum, int i, int j) {
    store(s.y + i * s.channels + channel + j, clamp(sum, s.low, s.high), n);
  });
}

template <int Pixels>
void convolve_strip(const Strip& strip) {
  constexpr int kVectors = Pixels <= 2 ? 4 : 2;
  const Strip s = strip;
  int64_t channel = 0;
  for (; channel + kVectors * kFloatLanes <= s.channels; channel += kVectors * kFloatLanes) {
    convolve_tile<Pixels, kVectors>(s, channel, All{});
  }
  for (; channel < s.channels; channel += kFloatLanes) {
    convolve_tile<Pixels, 1>(s, channel,
                             static_cast<int>(at_most(s.channels - channel, kFloatLanes)));
  }
}

void convolve(const PackedConv& c, Interval rows) {
  static constexpr void (*kKernels[kTileRows])(const Strip&) = {
      convolve_strip<1>, convolve_strip<2>, convolve_strip<3>,
      convolve_strip<4>, convolve_strip<5>, convolve_strip<6>};
  const WindowAxis &h = c.window.height, &w = c.window.width;
  const Interval clear{w.windows_of(0).begin, w.windows_of(w.kernel - 1).end};
  Strip s;
  s.bias = c.bias;
  s.channels = c.groups;
  // A step that is longer than the image is never taken.
  s.pixel_step = at_most(w.stride, w.input) * s.channels;
  s.column_step = at_most(w.dilation, w.input) * s.channels;
  s.row_step = at_most(h.dilation, h.input) * w.input * s.channels;
  s.filter_row_step = w.kernel * kFilterBlock;
  s.block_stride = h.kernel * s.filter_row_step;
  s.low = c.low;
  s.high = c.high;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Interval down = h.taps_of(row % h.output);
    const int64_t top = row / h.output * h.input + h.position(row % h.output, down.begin);
    for (int64_t column = 0, count; column < w.output; column += count) {
      const bool inner = column >= clear.begin && column < clear.end;
      const Interval across = inner ? Interval{0, w.kernel} : w.taps_of(column);
      const int64_t at = (row * w.output + column) * s.channels;
      count = inner ? next_piece<kTileRows>(clear.end - column) : 1;
      s.tap_columns = across.size();
      s.tap_rows = across.size() > 0 ? down.size() : 0;
      if (s.tap_rows > 0) {
        s.x = c.x + (top * w.input + w.position(column, across.begin)) * s.channels;
        s.filter = c.filter + (down.begin * w.kernel + across.begin) * kFilterBlock;
      }
      s.residual = c.residual ? c.residual + at : nullptr;
      s.y = c.y + at;
      kKernels[count - 1](s);
    }
  }
}

}  // namespace

OPREG_DEFINE_SIMD(DepthwiseConvKernels, convolve)

}  // namespace opreg
