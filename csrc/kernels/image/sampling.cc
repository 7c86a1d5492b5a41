#include "kernels/image/sampling.h"

#include <algorithm>

#include "kernels/image/sampling_kernels.h"
#include "kernels/movement/prefetch.h"

namespace opreg {
namespace {

template <class T>
constexpr int spacing_for(int corners) {
  return std::min(CornerBlock<T>::kMaxPoints, CornerBlock<T>::kMaxCorners / corners);
}

template <class T>
void set_positions(CornerBlock<T>& block, const Sampler& sampler, const Samples<T>& s) {
  const int rank = sampler.rank, points = block.points;
  for (int j = 0; j < rank; ++j) {
    const auto size = static_cast<T>(sampler.sizes[rank - 1 - j]);
    const bool pixels = sampler.units == Sampler::Units::Pixels;
    const T centre = pixels ? 0 : (size - 1) / 2;
    const T scale = pixels ? 1 : sampler.units == Sampler::Units::ImageEdges ? size / 2 : centre;
    const T* coordinates = s.points + block.first * rank + j;
    double* positions = block.positions[j];
    const auto convert = [&](int64_t stride) __attribute__((always_inline)) {
      for (int i = 0; i < points; ++i) positions[i] = coordinates[i * stride] * scale + centre;
    };
    rank == 2 ? convert(2) : convert(rank);  // A known stride makes it vector code.
    std::fill(positions + points, positions + round_up(points, block.kPadding), 0.);
    block.scales[j] = scale;
  }
}

template <class T, class Body>
void for_each_block(const Sampler& sampler, const Samples<T>& s, bool with_slopes, Body body) {
  CornerBlock<T> block;
  block.corners = 1;
  for (int j = 0; j < sampler.rank; ++j) block.corners *= sampler.taps();
  block.spacing = spacing_for<T>(block.corners);
  for (block.first = 0; block.first < s.count; block.first += block.points) {
    block.points = static_cast<int>(std::min<int64_t>(block.spacing, s.count - block.first));
    set_positions(block, sampler, s);
    if (const int64_t next = block.first + block.points; next < s.count) {
      prefetch_bytes(reinterpret_cast<const char*>(s.points + next * sampler.rank),
                     std::min<int64_t>(block.spacing, s.count - next) * sampler.rank * sizeof(T));
    }
    simd<SamplingKernels<T>>().find_corners(block, sampler, s, with_slopes);
    body(block);
  }
}

// Calls `body(k)` for each of a point's corners.
template <class T, class Body>
OPREG_INLINE void each_corner(const CornerBlock<T>& block, int64_t point, Body body) {
  if (block.corners == 4) {  // As in bilinear sampling, which is worth unrolling.
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) body(point + corner * spacing_for<T>(4));
  } else {
    for (int corner = 0; corner < block.corners; ++corner) body(point + corner * block.spacing);
  }
}

template <class T>
__attribute__((noinline)) T sum_inside(const CornerBlock<T>& block, int point, const T* plane) {
  T sum = 0;
  each_corner(block, point, [&](int64_t k) {
    if (block.inside[k]) sum += block.weights[k] * plane[block.offsets[k]];
  });
  return sum;
}

// `Count` channels from `first` on. Those that are `Adjacent` in memory become vectors.
template <class T, int Count, bool Adjacent>
struct Channels {
  const Samples<T>& s;
  int64_t first;

  template <class Body>
  OPREG_INLINE static void each(Body body) {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) body(i);
  }

  void sample(const CornerBlock<T>& block, T* results) const {
    const int64_t step = Adjacent ? 1 : s.channel_step,
                  apart = Adjacent ? 1 : s.result_channel_step, point_step = s.point_step;
    const T* planes[Count];
    each([&](int i) { planes[i] = s.image + (first + i) * step; });
    T* y = results + block.first * point_step + first * apart;
    for (int point = 0; point < block.points; ++point, y += point_step) {
      // Which corners are zeros may be unpredictable, so they read the first pixel, with no weight.
      T sums[Count] = {}, total = 0;
      each_corner(block, point, [&](int64_t k) __attribute__((always_inline)) {
        each([&](int i) { sums[i] += block.weights[k] * planes[i][block.offsets[k]]; });
      });
      each([&](int i) { total += y[i * apart] = sums[i]; });
      // That is wrong only if the pixel is not finite.
      if (OPREG_UNLIKELY(total != total)) {
        for (int i = 0; i < Count; ++i)
          y[i * apart] = sum_inside(block, point, s.image + (first + i) * step);
      }
    }
  }

  // Adds to each corner's `dots` the product of its pixel and the gradient of its point's result.
  void backward(const CornerBlock<T>& block, const T* dresults, T* dimage, T* dots) const {
    const int64_t step = Adjacent ? 1 : s.channel_step,
                  apart = Adjacent ? 1 : s.result_channel_step;
    const T* from = dresults + block.first * s.point_step + first * apart;
    for (int point = 0; point < block.points; ++point) {
      T dy[Count];
      each([&](int i) { dy[i] = from[point * s.point_step + i * apart]; });
      each_corner(block, point, [&](int64_t k) __attribute__((always_inline)) {
        if (!block.inside[k]) return;
        const int64_t at = block.offsets[k] + first * step;
        const T weight = block.weights[k];
        if (dimage) each([&](int i) { dimage[at + i * step] += weight * dy[i]; });
        if (!dots) return;
        T dot = 0;
        each([&](int i) { dot += s.image[at + i * step] * dy[i]; });
        dots[k] += dot;
      });
    }
  }
};

template <class T, class Body>
void for_each_channels(const Samples<T>& s, Body body) {
  const bool adjacent = s.channel_step == 1 && s.result_channel_step == 1;
  int64_t c = 0;
  for (; adjacent && c + 8 <= s.channels; c += 8) body(Channels<T, 8, true>{s, c});
  for (; c + 3 <= s.channels; c += 3) body(Channels<T, 3, false>{s, c});
  for (; c < s.channels; ++c) body(Channels<T, 1, false>{s, c});
}

}  // namespace

template <class T>
void sample(const Sampler& sampler, const Samples<T>& given, T* results) {
  // An empty image has no first pixel, so a zero stands in for it.
  const T zero = 0;
  Samples<T> samples = given;
  if (std::count(sampler.sizes, sampler.sizes + sampler.rank, 0)) {
    samples.image = &zero;
    samples.channel_step = 0;
  }
  for_each_block(sampler, samples, false, [&](const CornerBlock<T>& block) {
    for_each_channels(samples, [&](auto channels) { channels.sample(block, results); });
  });
}

template <class T>
void sample_gradient(const Sampler& sampler, const Samples<T>& samples, const T* dresults,
                     T* dimage, T* dpoints) {
  for_each_block(sampler, samples, dpoints != nullptr, [&](const CornerBlock<T>& block) {
    const int size = block.corners * block.spacing;
    T dots[CornerBlock<T>::kMaxCorners];
    for (int k = 0; dpoints && k < size; k += block.spacing)
      std::fill_n(dots + k, block.points, T{0});
    for_each_channels(samples, [&](auto channels) {
      channels.backward(block, dresults, dimage, dpoints ? dots : nullptr);
    });
    for (int j = 0; dpoints && j < sampler.rank; ++j) {
      T sums[CornerBlock<T>::kMaxPoints] = {};
      for (int k = 0; k < size; k += block.spacing) {
        for (int i = 0; i < block.points; ++i) sums[i] += dots[k + i] * block.slopes[j][k + i];
      }
      for (int i = 0; i < block.points; ++i)
        dpoints[(block.first + i) * sampler.rank + j] = sums[i];
    }
  });
}

template void sample(const Sampler&, const Samples<float>&, float*);
template void sample(const Sampler&, const Samples<double>&, double*);
template void sample_gradient(const Sampler&, const Samples<float>&, const float*, float*, float*);
template void sample_gradient(const Sampler&, const Samples<double>&, const double*, double*,
                              double*);

}  // namespace opreg
