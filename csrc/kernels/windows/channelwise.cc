// The kernels are channels-last. Other images are transposed for them in the cache, a vector of
// channels and a band of rows at a time, which keeps vectors full however narrow the image is.
#include "kernels/windows/channelwise.h"

#include "core/memory.h"
#include "core/parallel.h"
#include "core/tuning.h"
#include "kernels/convolution/convolution_kernels.h"
#include "kernels/reduction/add_rows.h"
#include "kernels/windows/channelwise_kernels.h"
#include "kernels/windows/window_walk.h"

namespace opreg {
namespace {

enum class Direction { Gather, Scatter, Correlate };

template <class T>
class Sweep {
 public:
  // Nothing in `window` may be empty.
  Sweep(const Window& window, Direction direction)
      : window_(window),
        direction_(direction),
        in_(window.channels_last, window.input_pixels(), window.channels),
        out_(window.channels_last, window.output_pixels(), window.channels),
        block_(window.channels_last ? window.channels : simd<ConvolutionKernels<T>>().lanes),
        pieces_(cut()) {}

  int64_t piece_count() const { return pieces_.count; }

  // `whole` points at whole tensors. Correlation gives each piece its own weights in `to`.
  void run(const ChannelwiseJob<T>& whole, void (*kernel)(const ChannelwiseJob<T>&)) const {
    const int64_t blocks = ceil_div(window_.channels, block_);
    const double work = static_cast<double>(window_.output_pixels()) * window_.taps() / 4;
    const double per_unit = (work + window_.input_pixels()) * block_ / pieces_.bands;
    const int64_t grain = grain_for(static_cast<int64_t>(std::min(per_unit, 1e9)));
    parallel_for(pieces_.count * blocks, grain, [&](int64_t begin, int64_t end) {
      for (int64_t unit = begin; unit < end; ++unit) {
        // Bands are innermost, so that each plane is read from start to end.
        const int64_t image = unit / pieces_.bands / blocks, band = unit % pieces_.bands;
        run_unit(whole, kernel, image * pieces_.bands + band,
                 unit / pieces_.bands % blocks * block_);
      }
    });
  }

 private:
  // Bands are tall enough that the rows which neighbours share are a small part.
  Pieces cut() const {
    const WindowAxis& a = window_.axis(0);
    const int64_t shared = std::max<int64_t>(a.span() - a.stride, 0);
    const int64_t inputs = window_.input_pixels(), outputs = window_.output_pixels();
    const int64_t wanted = std::min(tuning::kBandElements / block_, inputs);
    if (direction_ == Direction::Scatter) {
      const int64_t rows = std::max(wanted / (inputs / a.input), 4 * shared);
      return {window_.batch, a.input, inputs, 0, rows};
    }
    const int64_t rows = wanted == inputs ? a.output : wanted / (inputs / a.input) / a.stride;
    return {window_.batch, a.output, outputs, 0, std::max(rows, 4 * shared / a.stride)};
  }

  void run_unit(ChannelwiseJob<T> job, void (*kernel)(const ChannelwiseJob<T>&), int64_t number,
                int64_t channel) const {
    const auto copy = simd<ConvolutionKernels<T>>().copy;
    const Pieces::Piece piece = pieces_[number];
    const bool last = window_.channels_last, scatters = direction_ == Direction::Scatter;
    const Band band =
        scatters ? band_of_inputs(window_, piece.rows) : band_of_outputs(window_, piece.rows);
    const int64_t channels = std::min(block_, window_.channels - channel);
    job.window = band.window;
    job.channels = channels;
    job.pitch = block_;
    if (job.weights) job.weights += channel;
    if (job.bias) job.bias += channel;
    if (job.scales) job.scales += band.first_output;

    struct Side {
      const ImageLayout& layout;
      int64_t first, pixels;
    };
    const int64_t image = piece.images.begin;
    const Side input{in_, in_.at(image, band.first_input, channel), band.window.input_pixels()};
    const Side output{out_, out_.at(image, band.first_output, channel),
                      band.window.output_pixels()};
    const Scratch<T> scratch(last ? 0 : 2 * (input.pixels + output.pixels) * block_);
    T* next = scratch.data();
    const auto stage = [&](const T*& operand, const Side& side) {
      if (!operand) return;
      operand += side.first;
      if (last) return;
      copy(next, block_, side.layout.matrix(operand), side.pixels, channels);
      operand = next;
      next += side.pixels * block_;
    };
    stage(job.from, scatters ? output : input);
    stage(job.x, input);
    stage(job.y, output);
    if (direction_ == Direction::Correlate) {
      job.to += number * window_.taps() * window_.channels + channel;
      return kernel(job);
    }

    const Side& result = scatters ? input : output;
    T* const to = job.to + result.first;
    job.to = last ? to : next;
    if (scatters && job.bias) copy(job.to, block_, {job.bias, 0, 1}, result.pixels, channels);
    if (scatters && !job.bias) std::fill_n(job.to, result.pixels * block_, T{0});
    kernel(job);
    if (!last) copy(to, result.layout.channel_step, {next, 1, block_}, channels, result.pixels);
  }

  Window window_;
  Direction direction_;
  ImageLayout in_, out_;
  int64_t block_;  // Of channels.
  Pieces pieces_;
};

// Global pooling of planes needs no transposing.
template <class T>
void sweep_planes(bool scatters, Tap tap, const ChannelwiseJob<T>& job) {
  const int64_t pixels = job.window.input_pixels();
  const ChannelwiseKernels<T>& kernels = simd<ChannelwiseKernels<T>>();
  const auto reduce = tap == Tap::Max ? kernels.max_of : kernels.sum_of;
  const T scale = job.scales ? *job.scales : 1;
  const int64_t planes = job.window.batch * job.window.channels;
  parallel_for(planes, grain_for(pixels), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (scatters) {
        std::fill_n(job.to + i * pixels, pixels, job.from[i] * scale);
      } else {
        job.to[i] = reduce(job.from + i * pixels, pixels) * scale;
      }
    }
  });
}

// A global sum with channels last is a row of scales times a matrix, which is read in order.
template <class T>
void sum_pixels(const ChannelwiseJob<T>& job) {
  const int64_t pixels = job.window.input_pixels(), channels = job.window.channels;
  const Scratch<T> scales(pixels);
  std::fill_n(scales.data(), pixels, job.scales ? *job.scales : 1);
  gemm(Gemm<T>{1, channels, pixels, row_major<T>(scales.data(), pixels),
               row_major(job.from, channels), job.to, channels},
       {job.window.batch, 0, pixels * channels, channels});
}

template <class T>
void sweep(Direction direction, Tap tap, const ChannelwiseJob<T>& job) {
  Window window = job.window;
  const bool scatters = direction == Direction::Scatter;
  const int64_t planes = window.batch * window.channels;
  if (planes == 0 || window.input_pixels() == 0 || window.output_pixels() == 0) {
    const int64_t pixels = scatters ? window.input_pixels() : window.output_pixels();
    std::fill_n(job.to, planes * pixels, tap == Tap::Max ? static_cast<T>(-__builtin_inf()) : 0);
    return;
  }
  if (window.channels_last && window.is_global() && tap == Tap::Sum && !scatters)
    return sum_pixels(job);
  if (!window.channels_last && !job.weights) {
    if (window.is_global() && tap != Tap::AtMaximum) return sweep_planes(scatters, tap, job);
    window.batch = 1;  // A vector may hold planes of several images.
    window.channels = planes;
  }
  const ChannelwiseKernels<T>& kernels = simd<ChannelwiseKernels<T>>();
  Sweep<T>(window, direction)
      .run(job, (scatters ? kernels.scatter : kernels.gather)[static_cast<int>(tap)]);
}

template <class T>
void sweep_weighted(Direction direction, const Window& window, const T* from, MatrixView<T> weights,
                    const T* bias, T* to) {
  const Scratch<T> packed(window.taps() * window.channels);
  simd<ConvolutionKernels<T>>().copy(packed.data(), window.channels, weights, window.taps(),
                                     window.channels);
  ChannelwiseJob<T> job{window, 0, 0, from, to};
  job.weights = packed.data();
  job.bias = bias;
  sweep(direction, Tap::Weighted, job);
}

bool halves(const WindowAxis& a) {
  return a.kernel == 2 && a.stride == 2 && a.dilation == 1 && a.pad_begin == 0 && a.output > 0 &&
         a.input == 2 * a.output;
}

}  // namespace

template <class T>
void max_pool(const Window& window, const T* x, T* y) {
  sweep<T>(Direction::Gather, Tap::Max, {window, 0, 0, x, y});
}

template <class T>
void spread_to_maxima(const Window& window, const T* x, const T* y, const T* dy, T* dx) {
  if (window.channels_last || !window.depth.is_identity() || !halves(window.height) ||
      !halves(window.width)) {
    return sweep<T>(Direction::Scatter, Tap::AtMaximum, {window, 0, 0, dy, dx, x, y});
  }
  // The commonest pooling has too little arithmetic to repay transposing four tensors.
  const int64_t width = window.width.output;
  const int64_t rows = window.batch * window.channels * window.depth.output * window.height.output;
  parallel_for(rows, grain_for(8 * width), [&](int64_t begin, int64_t end) {
    const int64_t at = begin * width;
    simd<ChannelwiseKernels<T>>().double_at_maxima(x + 4 * at, y + at, dy + at, dx + 4 * at,
                                                   end - begin, width);
  });
}

template <class T>
void sum_at_maxima(const Window& window, const T* x, const T* y, const T* dx, T* dy) {
  sweep<T>(Direction::Gather, Tap::AtMaximum, {window, 0, 0, dx, dy, x, y});
}

template <class T>
void sum_pool(const Window& window, const T* x, const T* scales, T* y) {
  ChannelwiseJob<T> job{window, 0, 0, x, y};
  job.scales = scales;
  sweep(Direction::Gather, Tap::Sum, job);
}

template <class T>
void spread(const Window& window, const T* y, const T* scales, T* x) {
  ChannelwiseJob<T> job{window, 0, 0, y, x};
  job.scales = scales;
  sweep(Direction::Scatter, Tap::Sum, job);
}

template <class T>
void depthwise(const Window& window, const T* x, const T* w, const T* bias, T* y) {
  sweep_weighted<T>(Direction::Gather, window, x, {w, 1, window.taps()}, bias, y);
}

template <class T>
void depthwise_transposed(const Window& window, const T* y, const T* w, const T* bias, T* x) {
  const int64_t taps = window.taps();
  if (window.depth.stride > 1 || window.height.stride > 1 || window.width.stride > 1) {
    return sweep_weighted<T>(Direction::Scatter, window, y, {w, 1, taps}, bias, x);
  }
  // Without strides it is a convolution by the reversed filter, whose sums stay in registers.
  Window mirror = window;
  for (WindowAxis* a : {&mirror.depth, &mirror.height, &mirror.width}) {
    std::swap(a->input, a->output);
    a->pad_begin = a->span() - 1 - a->pad_begin;
  }
  sweep_weighted<T>(Direction::Gather, mirror, y, {w + taps - 1, -1, taps}, bias, x);
}

template <class T>
void depthwise_filter_gradient(const Window& window, const T* x, const T* y, T* w) {
  const Sweep<T> pieces(window, Direction::Correlate);
  const int64_t taps = window.taps(), size = taps * window.channels;
  const Scratch<T> sums(pieces.piece_count() * size);
  std::fill_n(sums.data(), pieces.piece_count() * size, T{0});
  pieces.run({window, 0, 0, nullptr, sums.data(), x, y}, simd<ChannelwiseKernels<T>>().correlate);
  add_rows(sums.data(), sums.data(), pieces.piece_count(), size);
  simd<ConvolutionKernels<T>>().copy(w, taps, {sums.data(), 1, window.channels}, window.channels,
                                     taps);
}

#define OPREG_INSTANTIATE(T)                                                           \
  template void max_pool(const Window&, const T*, T*);                                 \
  template void spread_to_maxima(const Window&, const T*, const T*, const T*, T*);     \
  template void sum_at_maxima(const Window&, const T*, const T*, const T*, T*);        \
  template void sum_pool(const Window&, const T*, const T*, T*);                       \
  template void spread(const Window&, const T*, const T*, T*);                         \
  template void depthwise(const Window&, const T*, const T*, const T*, T*);            \
  template void depthwise_transposed(const Window&, const T*, const T*, const T*, T*); \
  template void depthwise_filter_gradient(const Window&, const T*, const T*, T*);
OPREG_INSTANTIATE(float)
OPREG_INSTANTIATE(double)

}  // namespace opreg
