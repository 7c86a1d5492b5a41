// No matrix of columns is built. Products run on the GEMM's register tile, with vectors across
// channels, and read their left operand from the image through tables of offsets. Pointwise
// convolutions are plain GEMMs, and depthwise ones go to channelwise.h.
#include "kernels/convolution/convolution.h"

#include "core/parallel.h"
#include "kernels/convolution/columns.h"
#include "kernels/convolution/slab.h"
#include "kernels/reduction/add_rows.h"
#include "kernels/windows/channelwise.h"
#include "kernels/windows/channelwise_kernels.h"

namespace opreg {
namespace {

constexpr int64_t kPiecePixels = 512;

// The columns of a product, cut into panels as wide as the register tile.
template <class T>
struct Panels {
  const ConvolutionKernels<T>& kernels = simd<ConvolutionKernels<T>>();
  int64_t columns, count, padded;

  explicit Panels(int64_t n)
      : columns(n), count(ceil_div(n, kernels.panel)), padded(round_up(n, kernels.lanes)) {}

  int64_t first(int64_t j) const { return j * kernels.panel; }
  int64_t width(int64_t j) const { return std::min<int64_t>(columns - first(j), kernels.panel); }
  int64_t stride(int64_t j) const { return round_up(width(j), kernels.lanes); }

  // The lanes past a panel's width are computed and dropped, but stale subnormals would be slow.
  void clear_padding(T* panel, int64_t j, int64_t rows) const {
    if (width(j) < stride(j)) std::fill_n(panel, rows * stride(j), T{0});
  }

  // Shares `units` times all the panels among the threads, calling `body(unit, panels)`. `products`
  // is the number of multiplications in one column of one unit.
  template <class Body>
  void share(int64_t units, int64_t products, const Body& body) const {
    const int64_t work = products / 16 * stride(0) + 256;
    parallel_for(units * count, grain_for(work), [&](int64_t begin, int64_t end) {
      for (int64_t unit = begin / count; unit * count < end; ++unit) {
        body(unit, Interval{std::max<int64_t>(begin - unit * count, 0),
                            std::min(end - unit * count, count)});
      }
    });
  }
};

// Copies a tile, which has a row for each pixel, into an image.
template <class T>
void store(const ImageLayout& layout, T* to, MatrixView<T> tile, int64_t pixels, int64_t channels) {
  const auto copy = simd<ConvolutionKernels<T>>().copy;
  if (layout.channel_step == 1) return copy(to, layout.pixel_step, tile, pixels, channels);
  copy(to, layout.channel_step, tile.transposed(), channels, pixels);
}

// Whether there is nothing to multiply.
bool is_empty(const Convolution& conv) {
  const Window& window = conv.window;
  return window.batch == 0 || window.channels == 0 || conv.filters == 0 ||
         window.input_pixels() == 0 || window.output_pixels() == 0;
}

template <class T>
void fill_with_bias(const Window& window, int64_t pixels, int64_t channels, const T* bias, T* to) {
  const int64_t run = window.channels_last ? 1 : pixels;
  for (int64_t i = 0; i < window.batch * channels * pixels; ++i) {
    to[i] = bias ? bias[i / run % channels] : 0;
  }
}

// `weights` is the first group's matrix, from `ins` channels (columns) to `outs` (rows).
template <class T>
void pointwise(const Convolution& conv, MatrixView<T> weights, int64_t outs, int64_t ins,
               const T* from, const T* bias, T* to) {
  const int64_t batch = conv.window.batch, pixels = conv.window.input_pixels();
  const int64_t all_ins = ins * conv.groups, all_outs = outs * conv.groups;
  for (int64_t g = 0; g < conv.groups; ++g, weights.data += outs * ins) {
    const T* group_bias = bias ? bias + g * outs : nullptr;
    if (conv.window.channels_last || pixels == 1) {
      const MatrixView<T> image = row_major(from + g * ins, all_ins);
      Gemm<T> product{batch * pixels,       outs,          ins,     image,
                      weights.transposed(), to + g * outs, all_outs};
      product.column_bias = group_bias;
      gemm(product);
    } else {
      const MatrixView<T> image = row_major(from + g * ins * pixels, pixels);
      Gemm<T> product{outs, pixels, ins, weights, image, to + g * outs * pixels, pixels};
      product.row_bias = group_bias;
      gemm(product, {batch, 0, all_ins * pixels, all_outs * pixels});
    }
  }
}

template <class T>
void gather(const Convolution& conv, const T* x, const T* w, const T* bias, T* y) {
  const Window& window = conv.window;
  const int64_t depth = conv.filter_size(), all_pixels = window.output_pixels();
  const Panels<T> panels(conv.group_filters());
  const auto copy = panels.kernels.copy;
  const Scratch<T> packed(conv.groups * panels.padded * depth);
  const auto panel = [&](int64_t group, int64_t j) {
    return packed.data() + (group * panels.padded + panels.first(j)) * depth;
  };
  panels.share(conv.groups, 16 * depth, [&](int64_t group, Interval share) {
    for (int64_t j = share.begin; j < share.end; ++j) {
      const T* filters = w + (group * panels.columns + panels.first(j)) * depth;
      panels.clear_padding(panel(group, j), j, depth);
      copy(panel(group, j), panels.stride(j), {filters, 1, depth}, depth, panels.width(j));
    }
  });

  const Pieces pieces(window.batch, window.axis(0).output, all_pixels, kPiecePixels);
  const Slab slab(conv, pieces);
  const ImageLayout layout(window.channels_last, all_pixels, conv.filters);
  const int64_t most_windows = pieces.images * pieces.rows * slab.row_pixels();
  panels.share(pieces.count * conv.groups, most_windows * depth, [&](int64_t unit, Interval share) {
    const Pieces::Piece piece = pieces[unit / conv.groups];
    const int64_t group = unit % conv.groups, pixels = piece.rows.size() * slab.row_pixels();
    const Scratch<T> image(slab.size());
    const Scratch<T> tile(window.channels_last ? 0 : most_windows * panels.stride(0));
    slab.fill(image.data(), x, piece, group);
    for (int64_t j = share.begin; j < share.end; ++j) {
      const int64_t filter = group * panels.columns + panels.first(j), stride = panels.stride(j);
      T* to = y + layout.at(piece.images.begin, piece.rows.begin * slab.row_pixels(), filter);
      GatheredProduct<T> product{piece.images.size() * pixels,
                                 panels.width(j),
                                 depth,
                                 image.data(),
                                 slab.windows(),
                                 slab.taps(),
                                 panel(group, j),
                                 window.channels_last ? to : tile.data(),
                                 window.channels_last ? conv.filters : stride};
      product.bias = bias ? bias + filter : nullptr;
      panels.kernels.multiply(product);
      for (int64_t n = 0; n < piece.images.size() && !window.channels_last; ++n) {
        store(layout, to + n * layout.image_step, row_major<T>(&tile[n * pixels * stride], stride),
              pixels, panels.width(j));
      }
    }
  });
}

// Bands of the image that are tall enough for the windows they share to be a small part.
Pieces input_pieces(const Window& window, int64_t wanted_pixels) {
  const WindowAxis& a = window.axis(0);
  return {window.batch, a.input, window.input_pixels(), wanted_pixels, 2 * (a.span() - 1)};
}

// One product for each tap, added to the pixels that the tap falls on. No stride or padding makes
// it multiply a zero.
template <class T>
void scatter(const Convolution& conv, const T* y, const T* w, const T* bias, T* x) {
  const Window& window = conv.window;
  const bool last = window.channels_last;
  const int64_t depth = conv.group_filters(), taps = window.taps();
  const Panels<T> panels(conv.group_channels());
  const auto copy = panels.kernels.copy;
  // A panel is [taps, filters, channels]. An odd number of filters spreads taps over the cache.
  const int64_t tap_rows = depth | 1;
  const Scratch<T> packed(conv.groups * panels.padded * taps * tap_rows);
  const auto panel = [&](int64_t group, int64_t j) {
    return packed.data() + (group * panels.padded + panels.first(j)) * taps * tap_rows;
  };
  const ImageLayout filters(last, taps, panels.columns);
  panels.share(conv.groups, 16 * taps * depth, [&](int64_t group, Interval share) {
    for (int64_t j = share.begin; j < share.end; ++j) {
      const int64_t stride = panels.stride(j), width = panels.width(j);
      panels.clear_padding(panel(group, j), j, taps * tap_rows);
      for (int64_t m = 0; m < depth; ++m) {
        const T* filter = w + filters.at(group * depth + m, 0, panels.first(j));
        copy(panel(group, j) + m * stride, tap_rows * stride, filters.matrix(filter), taps, width);
      }
    }
  });

  const Pieces pieces = input_pieces(window, kPiecePixels);
  const ImageLayout in(last, window.input_pixels(), window.channels);
  const ImageLayout out(last, window.output_pixels(), conv.filters);
  // Unless a pixel's channels are all that lies between it and the next, they are copied.
  const bool in_place = last && conv.groups == 1;
  const Scratch<int64_t> consecutive(depth);
  for (int64_t m = 0; m < depth; ++m) consecutive[m] = m;
  const Scratch<T> zeros(panels.stride(0));
  std::fill_n(zeros.data(), panels.stride(0), T{0});
  const int64_t products = window.batch * window.output_pixels() / pieces.count * taps * depth;
  panels.share(pieces.count * conv.groups, products, [&](int64_t unit, Interval share) {
    const Pieces::Piece piece = pieces[unit / conv.groups];
    const Band band = band_of_inputs(window, piece.rows);
    const int64_t group = unit % conv.groups, images = piece.images.size();
    const int64_t pixels = band.window.input_pixels(), windows = band.window.output_pixels();
    const T* from = y + out.at(piece.images.begin, band.first_output, group * depth);
    const Scratch<T> copied(in_place ? 0 : images * windows * depth);
    const Scratch<T> tile(in_place ? 0 : images * pixels * panels.stride(0));
    const Scratch<int64_t> sources(images * windows), targets(images * windows);
    for (int64_t n = 0; n < images && !in_place; ++n) {
      copy(&copied[n * windows * depth], depth, out.matrix(from + n * out.image_step), windows,
           depth);
    }
    // Even a band of whole images leaves out the rows of windows that see only padding.
    const int64_t image_windows = in_place ? window.output_pixels() : windows;
    const int64_t target_step = window.width.stride;
    for (int64_t j = share.begin; j < share.end; ++j) {
      const int64_t channel = group * panels.columns + panels.first(j), stride = panels.stride(j);
      T* to = x + in.at(piece.images.begin, band.first_input, channel);
      GatheredProduct<T> product{0,
                                 panels.width(j),
                                 depth,
                                 in_place ? from : copied.data(),
                                 sources.data(),
                                 consecutive.data(),
                                 panel(group, j),
                                 in_place ? to : tile.data(),
                                 in_place ? window.channels : stride};
      product.c_rows = targets.data();
      product.accumulate = true;
      copy(product.c, product.c_stride, {bias ? bias + channel : zeros.data(), 0, 1},
           images * pixels, product.n);
      for (int64_t tap = 0; tap < taps; ++tap, product.b += tap_rows * stride) {
        int64_t pairs = 0;
        for (int64_t n = 0; n < images; ++n) {
          for_each_run(band.window, tap, [&](int64_t output, int64_t input, int64_t count) {
            for (int64_t i = 0; i < count; ++i, ++pairs) {
              sources[pairs] = (n * image_windows + output + i) * depth;
              targets[pairs] = n * pixels + input + i * target_step;
            }
          });
        }
        product.m = pairs;
        panels.kernels.multiply(product);
      }
      for (int64_t n = 0; n < images && !in_place; ++n) {
        store(in, to + n * in.image_step, row_major<T>(&tile[n * pixels * stride], stride), pixels,
              product.n);
      }
    }
  });
}

// For images with too few channels to fill a vector: a GEMM makes a band of columns to add up.
template <class T>
void scatter_columns(const Convolution& conv, const T* y, const T* w, const T* bias, T* x) {
  const Window& window = conv.window;
  const int64_t depth = conv.group_filters(), size = conv.filter_size();
  const int64_t channels = conv.group_channels();
  Pieces pieces = input_pieces(window, std::min(window.input_pixels(), (1 << 16) / size));
  const ImageLayout in(window.channels_last, window.input_pixels(), window.channels);
  const ImageLayout out(window.channels_last, window.output_pixels(), conv.filters);
  const int64_t work = window.output_pixels() / pieces.bands * size * (depth / 16 + 1);
  parallel_for(pieces.count * conv.groups, grain_for(work), [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      const Pieces::Piece piece = pieces[unit / conv.groups];
      const Band band = band_of_inputs(window, piece.rows);
      const int64_t group = unit % conv.groups, windows = band.window.output_pixels();
      const MatrixView<T> filters = row_major(w + group * depth * size, size);
      const MatrixView<T> from =
          out.matrix(y + out.at(piece.images.begin, band.first_output, group * depth));
      const Scratch<T> columns(checked_mul(windows, size));
      gemm(window.channels_last ? Gemm<T>{windows, size, depth, from, filters, columns.data(), size}
                                : Gemm<T>{size, windows, depth, filters.transposed(),
                                          from.transposed(), columns.data(), windows});
      fold_columns(band.window, channels, columns.data(), bias ? bias + group * channels : nullptr,
                   in, x + in.at(piece.images.begin, band.first_input, group * channels));
    }
  });
}

// Sums over the batch go to a number of parts that depends on sizes alone: as many as can be
// added up afterwards at little cost.
int64_t count_parts(const Convolution& conv, const Pieces& pieces) {
  const int64_t most =
      std::min<int64_t>({32, pieces.count, (int64_t{1} << 19) / (conv.filters * conv.filter_size()),
                         std::max<int64_t>(pieces.count / 4, 2)});
  int64_t parts = 1;
  while (2 * parts <= most) parts *= 2;
  return parts;
}

template <class T>
void correlate(const Convolution& conv, const T* x, const T* y, T* w) {
  const Window& window = conv.window;
  const int64_t size = conv.filter_size(), all_pixels = window.output_pixels();
  const Panels<T> panels(conv.group_filters());
  const auto copy = panels.kernels.copy;
  const Pieces pieces(window.batch, window.axis(0).output, all_pixels, kPiecePixels);
  const Slab slab(conv, pieces);
  const ImageLayout layout(window.channels_last, all_pixels, conv.filters);
  const int64_t parts = count_parts(conv, pieces), part_size = conv.groups * panels.padded * size;
  const Scratch<T> sums(parts * part_size);
  const auto sums_of = [&](int64_t part, int64_t group, int64_t j) {
    return &sums[part * part_size + (group * panels.padded + panels.first(j)) * size];
  };

  const int64_t most_windows = pieces.images * pieces.rows * slab.row_pixels();
  const int64_t products = window.batch * all_pixels / parts * size;
  panels.share(parts * conv.groups, products, [&](int64_t unit, Interval share) {
    const int64_t part = unit / conv.groups, group = unit % conv.groups;
    const Scratch<T> image(slab.size()), panel(most_windows * panels.stride(0));
    const int64_t first = pieces.count * part / parts, end = pieces.count * (part + 1) / parts;
    for (int64_t i = first; i < end; ++i) {
      const Pieces::Piece piece = pieces[i];
      const int64_t images = piece.images.size(), pixels = piece.rows.size() * slab.row_pixels();
      slab.fill(image.data(), x, piece, group);
      for (int64_t j = share.begin; j < share.end; ++j) {
        const int64_t stride = panels.stride(j);
        const T* from = y + layout.at(piece.images.begin, piece.rows.begin * slab.row_pixels(),
                                      group * panels.columns + panels.first(j));
        panels.clear_padding(panel.data(), j, images * pixels);
        for (int64_t n = 0; n < images; ++n) {
          copy(&panel[n * pixels * stride], stride, layout.matrix(from + n * layout.image_step),
               pixels, panels.width(j));
        }
        GatheredProduct<T> product{
            size,           stride,       images * pixels,         image.data(), slab.taps(),
            slab.windows(), panel.data(), sums_of(part, group, j), stride};
        product.accumulate = i > first;
        panels.kernels.multiply(product);
      }
    }
  });

  panels.share(conv.groups, 16 * size * parts, [&](int64_t group, Interval share) {
    for (int64_t j = share.begin; j < share.end; ++j) {
      const int64_t stride = panels.stride(j);
      T* total = sums_of(0, group, j);
      for (int64_t part = 1; part < parts; ++part) {
        const T* more = sums_of(part, group, j);
        for (int64_t i = 0; i < size * stride; ++i) total[i] += more[i];
      }
      copy(w + (group * panels.columns + panels.first(j)) * size, size, {total, 1, stride},
           panels.width(j), size);
    }
  });
}

}  // namespace

template <class T>
void convolve(const Convolution& conv, const T* x, const T* w, const T* bias, T* y) {
  const Window& window = conv.window;
  const int64_t ins = conv.group_channels(), outs = conv.group_filters();
  if (is_empty(conv)) return fill_with_bias(window, window.output_pixels(), conv.filters, bias, y);
  if (conv.is_depthwise()) return depthwise(window, x, w, bias, y);
  if (window.is_identity()) return pointwise(conv, row_major(w, ins), outs, ins, x, bias, y);
  gather(conv, x, w, bias, y);
}

template <class T>
void convolve_transposed(const Convolution& conv, const T* y, const T* w, const T* bias, T* x) {
  const Window& window = conv.window;
  const int64_t ins = conv.group_channels(), outs = conv.group_filters();
  if (is_empty(conv))
    return fill_with_bias(window, window.input_pixels(), window.channels, bias, x);
  if (conv.is_depthwise()) return depthwise_transposed(window, y, w, bias, x);
  if (window.is_identity()) {
    return pointwise(conv, row_major(w, ins).transposed(), ins, outs, y, bias, x);
  }
  if (2 * ins <= simd<ConvolutionKernels<T>>().lanes) return scatter_columns(conv, y, w, bias, x);
  scatter(conv, y, w, bias, x);
}

template <class T>
void filter_gradient(const Convolution& conv, const T* x, const T* y, T* w) {
  if (is_empty(conv)) return std::fill(w, w + conv.filters * conv.filter_size(), T{0});
  if (conv.is_depthwise()) return depthwise_filter_gradient(conv.window, x, y, w);
  correlate(conv, x, y, w);
}

template <class T>
void bias_gradient(int64_t batch, int64_t channels, int64_t pixels, const T* y, T* bias) {
  if (batch * channels * pixels == 0) return void(std::fill_n(bias, channels, T{0}));
  constexpr int64_t kRun = 256;  // Images that are added in T.
  const int64_t parts = std::min({ceil_div(batch * pixels, kRun), batch, int64_t{64}});
  const Scratch<double> totals(parts * channels);
  const auto sum_of = simd<ChannelwiseKernels<T>>().sum_of;
  const auto add_run = [&](T* __restrict sums, int64_t first, int64_t last) {
    std::fill_n(sums, channels, T{0});
    for (int64_t n = first; n < last; ++n) {
      const T* image = y + n * channels * pixels;
      if (pixels == 1) {
        for (int64_t c = 0; c < channels; ++c) sums[c] += image[c];
      } else {
        for (int64_t c = 0; c < channels; ++c) sums[c] += sum_of(image + c * pixels, pixels);
      }
    }
  };
  const int64_t grain = grain_for(batch / parts * channels * pixels);
  parallel_for(parts, grain, [&](int64_t begin, int64_t end) {
    const Scratch<T> sums(channels);
    for (int64_t part = begin; part < end; ++part) {
      double* total = &totals[part * channels];
      std::fill_n(total, channels, 0);
      const int64_t last = batch * (part + 1) / parts;
      for (int64_t n = batch * part / parts; n < last; n += kRun) {
        add_run(sums.data(), n, std::min(n + kRun, last));
        for (int64_t c = 0; c < channels; ++c) total[c] += sums[c];
      }
    }
  });
  add_rows(bias, totals.data(), parts, channels);
}

#define OPREG_INSTANTIATE(T)                                                               \
  template void convolve(const Convolution&, const T*, const T*, const T*, T*);            \
  template void convolve_transposed(const Convolution&, const T*, const T*, const T*, T*); \
  template void filter_gradient(const Convolution&, const T*, const T*, T*);               \
  template void bias_gradient(int64_t, int64_t, int64_t, const T*, T*);
OPREG_INSTANTIATE(float)
OPREG_INSTANTIATE(double)

}  // namespace opreg
