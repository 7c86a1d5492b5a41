#include "kernels/normalization/normalization.h"

#include <algorithm>
#include <cmath>

#include "core/memory.h"
#include "core/parallel.h"
#include "kernels/reduction/add_rows.h"

namespace opreg {
namespace {

template <class T>
void clear(T* values, int64_t count) {
  if (values) std::fill_n(values, count, T{0});
}

// Whole groups of one batch, with working space for each of their channels. All passes over a
// portion run back to back, while it is in cache.
template <class T>
struct Portion {
  Slab slab;
  int64_t offset;
  int64_t channel;  // The first one, within the batch.
  int64_t index;    // The same in [batches, channels].
  double *sums, *dots;
  T *zeros, *slope, *shift, *bias, *dy_slope;

  // Sets `sums` and `dots` from the first `rows` rows.
  void add_up(int64_t rows, const T* u, const T* u_shift, const T* v, const T* v_shift) const {
    const int64_t channels = slab.channels;
    const int64_t height = std::max<int64_t>(128, grain_for(channels * slab.inner));
    const int64_t blocks = ceil_div(rows, height);
    const auto add_block = [&](int64_t block, double* block_sums, double* block_dots) {
      const Slab part{std::min(height, rows - block * height), slab.stride, channels, slab.inner};
      const int64_t at = offset + block * height * slab.stride;
      clear(block_sums, channels);
      clear(block_dots, channels);
      simd<NormalizationKernels<T>>().sums(part, block_sums, block_dots, u + at, u_shift, v + at,
                                           v_shift);
    };
    if (blocks == 1) return add_block(0, sums, dots);
    const Scratch<double> partial(2 * blocks * channels);
    parallel_for(blocks, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        add_block(i, &partial[2 * i * channels], &partial[(2 * i + 1) * channels]);
      }
    });
    clear(sums, channels);
    clear(dots, channels);
    for (int64_t i = 0; i < blocks; ++i) {
      for (int64_t c = 0; c < channels; ++c) sums[c] += partial[2 * i * channels + c];
      for (int64_t c = 0; c < channels; ++c) dots[c] += partial[(2 * i + 1) * channels + c];
    }
  }

  void apply(T* y, const T* x, const ChannelAffine<T>& map, const T* dy) const {
    parallel_for(slab.rows, grain_for(slab.channels * slab.inner), [&](int64_t begin, int64_t end) {
      const int64_t at = offset + begin * slab.stride;
      simd<NormalizationKernels<T>>().affine({end - begin, slab.stride, slab.channels, slab.inner},
                                             y + at, x + at, map, dy ? dy + at : nullptr);
    });
  }
};

// Threads share out the portions. A lone portion leaves them free to share out its rows.
template <class T, class Visit>
void for_each_portion(const ChannelLayout& layout, const Visit& visit) {
  if (layout.size() == 0) return;
  const int64_t channels = layout.channels, inner = layout.inner;
  // Enough channels to fill several cache lines of a row, and to outweigh a portion's overhead.
  const int64_t wanted = std::max(inner == 1 ? 2048 : 256 / inner, 4096 / (layout.outer * inner));
  const int64_t width =
      std::min(channels, round_up(std::max<int64_t>(wanted, 1), layout.group_size));
  const int64_t per_batch = ceil_div(channels, width);
  const int64_t grain = grain_for(2 * layout.outer * width * inner);
  parallel_for(layout.batches * per_batch, grain, [&](int64_t begin, int64_t end) {
    const Scratch<double> totals(2 * width);
    const Scratch<T> space(5 * width);
    clear(space.data(), width);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t batch = i / per_batch, channel = i % per_batch * width;
      const Slab slab{layout.outer, channels * inner, std::min(width, channels - channel), inner};
      visit(Portion<T>{slab, batch * layout.outer * slab.stride + channel * inner, channel,
                       batch * channels + channel, &totals[0], &totals[width], &space[0],
                       &space[width], &space[2 * width], &space[3 * width], &space[4 * width]});
    }
  });
}

double sum(const double* values, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += values[i];
  return total;
}

// Adds up the rows of a [rows, width] array, in order.
}  // namespace

template <class T>
void Normalization<T>::sums(const ChannelLayout& layout, double* sums, double* dots, const T* u,
                            const T* v, const T* v_shift) {
  clear(sums, layout.batches * layout.channels);
  clear(dots, layout.batches * layout.channels);
  for_each_portion<T>(layout, [&](const Portion<T>& p) {
    p.add_up(p.slab.rows, u, p.zeros, v, v_shift ? v_shift + p.index : p.zeros);
    if (sums) std::copy_n(p.sums, p.slab.channels, sums + p.index);
    if (dots) std::copy_n(p.dots, p.slab.channels, dots + p.index);
  });
}

template <class T>
void Normalization<T>::affine(const ChannelLayout& layout, T* y, const T* x,
                              const ChannelAffine<T>& map, const T* dy) {
  if (layout.size() == 0) return;
  // With no statistics to keep in cache, memory order is the fastest.
  const int64_t channels = layout.channels, inner = layout.inner,
                per_batch = layout.outer * channels;
  parallel_for(layout.batches * per_batch, grain_for(inner), [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end;) {
      const int64_t batch = run / per_batch, channel = run % channels, at = run * inner;
      const int64_t left = std::min(end, (batch + 1) * per_batch) - run;
      const int64_t width = std::min(channels - channel, left);
      const Slab slab{width == channels ? left / channels : 1, channels * inner, width, inner};
      simd<NormalizationKernels<T>>().affine(
          slab, y + at, x + at, map.from(batch * channels + channel), dy ? dy + at : nullptr);
      run += slab.rows * width;
    }
  });
}

template <class T>
void Normalization<T>::forward(const ChannelLayout& layout, const NormForward<T>& t,
                               double* variance) {
  const int64_t size = layout.group_size;
  if (layout.size() == 0) {
    const int64_t groups = layout.batches * (layout.channels / size);
    for (T* statistic : {t.mean, t.rstd}) clear(statistic, groups);
    return clear(variance, groups);
  }
  const auto count = static_cast<double>(layout.group_elements());
  // Squares are summed around the mean of the first sixteenth of the rows. That lies within four
  // standard deviations of the true mean, so no data can make the variance cancel badly.
  const int64_t pilot_rows = ceil_div(layout.outer, 16);
  const auto pilot_count = static_cast<double>(pilot_rows * size * layout.inner);
  for_each_portion<T>(layout, [&](const Portion<T>& p) {
    p.add_up(pilot_rows, t.x, p.zeros, t.x, p.zeros);
    for (int64_t first = 0; first < p.slab.channels; first += size) {
      std::fill_n(p.shift + first, size, static_cast<T>(sum(p.sums + first, size) / pilot_count));
    }
    p.add_up(p.slab.rows, t.x, p.shift, t.x, p.shift);
    for (int64_t first = 0, group = p.index / size; first < p.slab.channels;
         first += size, ++group) {
      const double excess = sum(p.sums + first, size) / count;
      const double spread = std::max(sum(p.dots + first, size) / count - excess * excess, 0.0);
      const double rstd = 1 / std::sqrt(spread + t.epsilon);
      if (t.mean) t.mean[group] = static_cast<T>(p.shift[first] + excess);
      if (t.rstd) t.rstd[group] = static_cast<T>(rstd);
      if (variance) variance[group] = spread;
      for (int64_t c = first; c < first + size; ++c) {
        const double slope = t.scale ? t.scale[p.channel + c] * rstd : rstd;
        p.slope[c] = static_cast<T>(slope);
        p.bias[c] = static_cast<T>((t.bias ? t.bias[p.channel + c] : 0) - slope * excess);
      }
    }
    if (t.y) p.apply(t.y, t.x, {p.slope, p.shift, p.bias}, nullptr);
  });
}

template <class T>
void Normalization<T>::backward(const ChannelLayout& layout, const NormBackward<T>& t) {
  const int64_t size = layout.group_size, batches = layout.size() > 0 ? layout.batches : 0;
  const auto count = static_cast<double>(layout.group_elements());
  const Scratch<double> dscale(batches * layout.channels), dbias(batches * layout.channels);
  for_each_portion<T>(layout, [&](const Portion<T>& p) {
    const int64_t channels = p.slab.channels, first_group = p.index / size;
    for (int64_t first = 0, group = first_group; first < channels; first += size, ++group) {
      std::fill_n(p.shift + first, size, t.mean[group]);
    }
    p.add_up(p.slab.rows, t.dy, p.zeros, t.x, p.shift);
    for (int64_t first = 0, group = first_group; first < channels; first += size, ++group) {
      const double rstd = t.rstd[group];
      double common = 0, along = 0;
      for (int64_t c = first; c < first + size; ++c) {
        const double slope = t.scale ? t.scale[p.channel + c] * rstd : rstd;
        p.dy_slope[c] = static_cast<T>(slope);
        common += slope * (dbias[p.index + c] = p.sums[c]);
        along += slope * (dscale[p.index + c] = p.dots[c] * rstd);
      }
      std::fill_n(p.slope + first, size, static_cast<T>(-along * rstd / count));
      std::fill_n(p.bias + first, size, static_cast<T>(-common / count));
    }
    p.apply(t.dx, t.x, {p.slope, p.shift, p.bias, p.dy_slope}, t.dy);
  });
  if (t.dscale) add_rows(t.dscale, dscale.data(), batches, layout.channels);
  if (t.dbias) add_rows(t.dbias, dbias.data(), batches, layout.channels);
}

template <class T>
void Normalization<T>::forward_rows(int64_t rows, int64_t width, const NormForward<T>& t) {
  parallel_for(rows, grain_for(3 * width + 64), [&](int64_t begin, int64_t end) {
    simd<NormalizationKernels<T>>().forward_rows(begin, end, width, t);
  });
}

template <class T>
void Normalization<T>::backward_rows(int64_t rows, int64_t width, const NormBackward<T>& t) {
  if (width == 0) return;
  const int64_t height = std::clamp<int64_t>(ceil_div(rows, 64), 16, 1024);
  const int64_t blocks = ceil_div(rows, height);
  const int64_t partial_size = t.dscale || t.dbias ? blocks * width : 0;
  const Scratch<T> dscale(partial_size), dbias(partial_size);
  parallel_for(blocks, grain_for(4 * height * width), [&](int64_t begin, int64_t end) {
    NormBackward<T> own = t;
    for (int64_t block = begin; block < end; ++block) {
      if (partial_size > 0) {
        clear(own.dscale = &dscale[block * width], width);
        clear(own.dbias = &dbias[block * width], width);
      }
      simd<NormalizationKernels<T>>().backward_rows(
          block * height, std::min(rows, (block + 1) * height), width, own);
    }
  });
  if (t.dscale) add_rows(t.dscale, dscale.data(), blocks, width);
  if (t.dbias) add_rows(t.dbias, dbias.data(), blocks, width);
}

template struct Normalization<float>;
template struct Normalization<double>;

}  // namespace opreg
