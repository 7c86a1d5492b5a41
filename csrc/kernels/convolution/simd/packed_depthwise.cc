// Depthwise convolution, with vectors along the channels.
#include "kernels/convolution/simd/packed_conv.h"

namespace opreg {
namespace {

using namespace vec;

// Neighbouring output pixels whose windows have the same taps inside the image. They share each
// load of the filter.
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

void convolve_any(const PackedConv& c, Interval rows) {
  static constexpr void (*kKernels[kTileRows])(const Strip&) = {
      convolve_strip<1>, convolve_strip<2>, convolve_strip<3>,
      convolve_strip<4>, convolve_strip<5>, convolve_strip<6>};
  const WindowAxis &h = c.window.height, &w = c.window.width;
  const Interval clear = clear_windows(w);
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
        s.filter = c.float_filter() + (down.begin * w.kernel + across.begin) * kFilterBlock;
      }
      s.residual = c.residual ? c.residual + at : nullptr;
      s.y = c.y + at;
      kKernels[count - 1](s);
    }
  }
}

// One output row of a 3 x 3 filter. A row of the padding is a vector of zeros, with a step of 0.
struct Row {
  const float* x[3];
  int64_t step[3];
  int64_t first, inputs, outputs;  // The first window's position, and the two widths.
  int64_t channels;
  float low, high;
};

// With the filter in registers, each input is loaded once and added to every window that has it.
template <int Stride, class N>
OPREG_INLINE void slide(const Row& r, int64_t channel, N n, const float* filter, Floats bias,
                        float* y) {
  struct Column {
    Floats at[3];
  } taps[3];
  const float* x[3];
  OPREG_UNROLL for (int i = 0; i < 3; ++i) {
    x[i] = r.step[i] ? r.x[i] + channel : r.x[i];
    OPREG_UNROLL for (int j = 0; j < 3; ++j) taps[j].at[i] =
        load(filter + (3 * i + j) * kFilterBlock);
  }
  const auto read = [&](int64_t at) __attribute__((always_inline)) {
    Column column = {};
    if (__builtin_expect(static_cast<uint64_t>(at) < static_cast<uint64_t>(r.inputs), 1)) {
      OPREG_UNROLL for (int i = 0; i < 3; ++i) column.at[i] = load(x[i] + at * r.step[i], n);
    }
    return column;
  };
  const auto add = [&](Floats sum, const Column& column, int tap) __attribute__((always_inline)) {
    OPREG_UNROLL for (int i = 0; i < 3; ++i) sum += column.at[i] * taps[tap].at[i];
    return sum;
  };

  int64_t at = r.first;
  Floats older = add(bias, read(at++), 0), newer = {};
  if constexpr (Stride == 1) {
    const Column column = read(at++);
    older = add(older, column, 1);
    newer = add(bias, column, 0);
  }
  for (int64_t left = r.outputs; left > 0; --left, y += r.channels) {
    if constexpr (Stride == 2) older = add(older, read(at++), 1);
    const Column column = read(at++);
    store(y, clamp(add(older, column, 2), r.low, r.high), n);
    const Floats started = add(bias, column, 0);
    older = Stride == 1 ? add(newer, column, 1) : started;
    newer = started;
  }
}

template <int Stride>
void convolve_3x3(const PackedConv& conv, Interval rows) {
  static const float kZeros[kFloatLanes] = {};
  const PackedConv c = conv;
  const WindowAxis &h = c.window.height, &w = c.window.width;
  Row r{{}, {}, w.position(0), w.input, w.output, c.groups, c.low, c.high};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    OPREG_UNROLL for (int i = 0; i < 3; ++i) {
      const int64_t at = h.position(row % h.output, i);
      const bool inside = at >= 0 && at < h.input;
      r.x[i] = inside ? c.x + (row / h.output * h.input + at) * w.input * r.channels : kZeros;
      r.step[i] = inside ? r.channels : 0;
    }
    float* y = c.y + row * w.output * r.channels;
    for_each<float>(r.channels, [&](int64_t j, auto n) __attribute__((always_inline)) {
      slide<Stride>(r, j, n, c.float_filter() + packed_offset(j, 9 * kFilterBlock),
                    load(c.bias + j, n), y + j);
    });
  }
}

void convolve(const PackedConv& c, Interval rows) {
  const WindowAxis &h = c.window.height, &w = c.window.width;
  if (h.kernel != 3 || w.kernel != 3 || w.dilation != 1 || w.stride > 2 || c.residual) {
    return convolve_any(c, rows);
  }
  w.stride == 1 ? convolve_3x3<1>(c, rows) : convolve_3x3<2>(c, rows);
}

}  // namespace

OPREG_DEFINE_SIMD(DepthwiseConvKernels, convolve)

}  // namespace opreg
