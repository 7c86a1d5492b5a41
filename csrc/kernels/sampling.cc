#include "kernels/sampling.h"

#include <algorithm>
#include <cmath>

#include "core/platform.h"

namespace opreg {
namespace {

constexpr int kMaxTaps = 4, kMaxCorners = kMaxTaps * kMaxTaps * kMaxTaps;
constexpr int kOrders = kMaxDirections + 2;  // Of derivatives, from 0. A gradient takes one more.

// The pixel that stands for position `i`, or -1 for a zero.
int64_t pixel_outside(const Sampler& sampler, int64_t i, int64_t size) {
  if (sampler.outside == Sampler::Outside::Zeros || size == 0) return -1;
  if (sampler.outside == Sampler::Outside::Border || size == 1) return i < 0 ? 0 : size - 1;
  const bool edges = sampler.units == Sampler::Units::ImageEdges;  // Mirrors repeat the last pixel.
  const int64_t period = edges ? 2 * size : 2 * size - 2;
  i = (i % period + period) % period;
  return i < size ? i : period - i - edges;
}

// A pixel next to a point.
template <class T>
struct Corner {
  int64_t offset;
  T weight, slopes[kMaxSampledAxes];  // The weight's derivatives in the point's coordinates.
  T dot;                              // Of the pixel and the gradient of the point's result.
};

// The corners of consecutive points, but for those that are zeros. Each is then used for a few
// channels at a time, since all the planes of an image would compete for the same cache sets.
template <class T>
struct Block {
  static constexpr int kCapacity = 1024;
  int64_t first;
  int points;
  int ends[kCapacity];
  Corner<T> corners[kCapacity];
};

// Finds corners. `Rank` and `Taps` are 0 unless they are known to be those of plain bilinear
// sampling, which is worth unrolling.
template <class T, int Rank, int Taps>
class Stencil {
 public:
  Stencil(const Sampler& sampler, const Samples<T>& samples)
      : sampler_(sampler), samples_(samples) {
    int64_t step = samples.pixel_step;
    for (int j = 0; j < rank(); ++j) {
      Axis& axis = axes_[j];
      axis.size = sampler.sizes[rank() - 1 - j];
      axis.step = step;
      step *= axis.size;
      const auto size = static_cast<T>(axis.size);
      const bool pixels = sampler.units == Sampler::Units::Pixels;
      axis.centre = pixels ? 0 : (size - 1) / 2;
      axis.scale = pixels                                        ? 1
                   : sampler.units == Sampler::Units::ImageEdges ? size / 2
                                                                 : axis.centre;
    }
  }

  int rank() const { return Rank ? Rank : sampler_.rank; }

  void fill(Block<T>& block, int64_t first, bool with_slopes) {
    block.first = first;
    int points = 0, used = 0;
    while (first + points < samples_.count && points < block.kCapacity &&
           used + kMaxCorners <= block.kCapacity) {
      used += place(first + points, block.corners + used, with_slopes);
      block.ends[points++] = used;
    }
    block.points = points;
  }

 private:
  struct PerAxis {
    int of[kMaxSampledAxes];
  };
  struct Axis {
    int64_t size, step;
    T centre, scale;
    int64_t offsets[kMaxTaps];
    T weights[kOrders][kMaxTaps];
  };

  int taps() const {
    constexpr int kTaps[] = {2, 1, 4};
    return Taps ? Taps : kTaps[static_cast<int>(sampler_.interpolation)];
  }

  OPREG_INLINE int place(int64_t point, Corner<T>* corners, bool with_slopes) {
    point_ = point;
    for (int j = 0; j < rank(); ++j) place_axis(axes_[j], samples_.points[point * rank() + j]);
    const int taps_x = taps(), taps_y = rank() > 1 ? taps_x : 1, taps_z = rank() > 2 ? taps_x : 1;
    const int directions = Rank ? 0 : samples_.direction_count;
    int count = 0;
    for (int z = 0; z < taps_z; ++z) {
#pragma GCC unroll 2
      for (int y = 0; y < taps_y; ++y) {
#pragma GCC unroll 2
        for (int x = 0; x < taps_x; ++x) {
          const int64_t at_x = axes_[0].offsets[x], at_y = rank() > 1 ? axes_[1].offsets[y] : 0;
          const int64_t at_z = rank() > 2 ? axes_[2].offsets[z] : 0;
          if ((at_x | at_y | at_z) < 0) continue;
          Corner<T>& corner = corners[count++];
          corner.offset = at_x + at_y + at_z;
          corner.weight = weight({{x, y, z}}, {}, directions);
          corner.dot = 0;
          for (int j = 0; with_slopes && j < rank(); ++j) {
            corner.slopes[j] = weight({{x, y, z}}, {{j == 0, j == 1, j == 2}}, directions);
          }
        }
      }
    }
    return count;
  }

  OPREG_INLINE void place_axis(Axis& axis, T coordinate) const {
    constexpr T kFar = T{1ll << 50};
    const T position = std::clamp(coordinate * axis.scale + axis.centre, -kFar, kFar);
    // NaN reads the first pixels, with weights of NaN.
    auto first = static_cast<int64_t>(position != position ? 0 : position);
    first -= first > position;
    const T t = position - static_cast<T>(first);
    if (taps() == 1) {
      first += t > T{0.5} || (t == T{0.5} && first % 2 != 0);
      axis.weights[0][0] = 1 + 0 * t;
    } else if (taps() == 2) {
      axis.weights[0][0] = 1 - t;
      axis.weights[0][1] = t;
      axis.weights[1][0] = -axis.scale;
      axis.weights[1][1] = axis.scale;
    } else {
      --first;
      weigh_cubic(axis, t);
    }
    const int count = taps();
#pragma GCC unroll 2
    for (int tap = 0; tap < count; ++tap) {
      int64_t i = first + tap;
      if (OPREG_UNLIKELY(i < 0 || i >= axis.size)) i = pixel_outside(sampler_, i, axis.size);
      axis.offsets[tap] = i < 0 ? -1 : i * axis.step;
    }
  }

  void weigh_cubic(Axis& axis, T t) const {
    for (int tap = 0; tap < 4; ++tap) {
      Cubic cubic(tap == 1 || tap == 2, -0.75);
      for (int order = 0; order < samples_.direction_count + 2; ++order) {
        axis.weights[order][tap] = static_cast<T>(cubic(std::abs(t + 1 - tap)));
        cubic.differentiate(tap < 2 ? axis.scale : -axis.scale);
      }
    }
  }

  OPREG_INLINE T weight(PerAxis corner, PerAxis orders, int directions) const {
    if (directions > 0) return weight_along(corner, orders, directions - 1);
    T product = 1;
    for (int j = 0; j < rank(); ++j) product *= axes_[j].weights[orders.of[j]][corner.of[j]];
    return product;
  }

  T weight_along(PerAxis corner, PerAxis orders, int direction) const {
    T sum = 0;
    for (int j = 0; j < rank(); ++j) {
      ++orders.of[j];
      sum +=
          samples_.directions[direction][point_ * rank() + j] * weight(corner, orders, direction);
      --orders.of[j];
    }
    return sum;
  }

  const Sampler& sampler_;
  const Samples<T>& samples_;
  Axis axes_[kMaxSampledAxes] = {};  // Derivatives that are always zero stay so.
  int64_t point_ = 0;
};

template <class T, class Body>
void for_each_block(const Sampler& sampler, const Samples<T>& s, bool with_slopes, Body body) {
  const bool bilinear =
      sampler.rank == 2 && sampler.interpolation == Interpolation::Linear && s.direction_count == 0;
  Block<T> block;
  for (int64_t first = 0; first < s.count; first += block.points) {
    if (bilinear) {
      Stencil<T, 2, 2>(sampler, s).fill(block, first, with_slopes);
    } else {
      Stencil<T, 0, 0>(sampler, s).fill(block, first, with_slopes);
    }
    body(block);
  }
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

  void sample(const Block<T>& block, T* results) const {
    const int64_t step = Adjacent ? 1 : s.channel_step,
                  apart = Adjacent ? 1 : s.result_channel_step;
    const T* x = s.image + first * step;
    T* y = results + block.first * s.point_step + first * apart;
    for (int point = 0, k = 0; point < block.points; ++point, y += s.point_step) {
      T sums[Count] = {};
      for (; k < block.ends[point]; ++k) {
        const Corner<T>& corner = block.corners[k];
        each([&](int i) { sums[i] += corner.weight * x[corner.offset + i * step]; });
      }
      each([&](int i) { y[i * apart] = sums[i]; });
    }
  }

  void backward(Block<T>& block, const T* dresults, T* dimage, bool with_dots) const {
    const int64_t step = Adjacent ? 1 : s.channel_step,
                  apart = Adjacent ? 1 : s.result_channel_step;
    const T* from = dresults + block.first * s.point_step + first * apart;
    for (int point = 0, k = 0; point < block.points; ++point, from += s.point_step) {
      T dy[Count];
      each([&](int i) { dy[i] = from[i * apart]; });
      for (; k < block.ends[point]; ++k) {
        Corner<T>& corner = block.corners[k];
        const int64_t at = corner.offset + first * step;
        const T weight = corner.weight;
        if (dimage) each([&](int i) { dimage[at + i * step] += weight * dy[i]; });
        if (!with_dots) continue;
        T dot = 0;
        each([&](int i) { dot += s.image[at + i * step] * dy[i]; });
        corner.dot += dot;
      }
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
void sample(const Sampler& sampler, const Samples<T>& samples, T* results) {
  for_each_block(sampler, samples, false, [&](const Block<T>& block) {
    for_each_channels(samples, [&](auto channels) { channels.sample(block, results); });
  });
}

template <class T>
void sample_gradient(const Sampler& sampler, const Samples<T>& samples, const T* dresults,
                     T* dimage, T* dpoints) {
  for_each_block(sampler, samples, dpoints != nullptr, [&](Block<T>& block) {
    for_each_channels(samples, [&](auto channels) {
      channels.backward(block, dresults, dimage, dpoints != nullptr);
    });
    for (int point = 0; dpoints && point < block.points; ++point) {
      for (int j = 0; j < sampler.rank; ++j) {
        T sum = 0;
        for (int k = point == 0 ? 0 : block.ends[point - 1]; k < block.ends[point]; ++k) {
          sum += block.corners[k].dot * block.corners[k].slopes[j];
        }
        dpoints[(block.first + point) * sampler.rank + j] = sum;
      }
    }
  });
}

template void sample(const Sampler&, const Samples<float>&, float*);
template void sample(const Sampler&, const Samples<double>&, double*);
template void sample_gradient(const Sampler&, const Samples<float>&, const float*, float*, float*);
template void sample_gradient(const Sampler&, const Samples<double>&, const double*, double*,
                              double*);

}  // namespace opreg
