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

// The pixels around one point, and their weights. `Rank` and `Taps` are 0 unless they are known to
// be those of plain bilinear sampling, which is worth unrolling.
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

  // Lists the corners that are not zeros, and returns how many there are.
  OPREG_INLINE int place(int64_t point) {
    point_ = point;
    for (int j = 0; j < rank(); ++j) place_axis(axes_[j], samples_.points[point * rank() + j]);
    const int taps_x = taps(), taps_y = rank() > 1 ? taps_x : 1, taps_z = rank() > 2 ? taps_x : 1;
    int count = 0;
    for (int z = 0; z < taps_z; ++z) {
#pragma GCC unroll 2
      for (int y = 0; y < taps_y; ++y) {
#pragma GCC unroll 2
        for (int x = 0; x < taps_x; ++x) {
          const int64_t at_x = axes_[0].offsets[x], at_y = rank() > 1 ? axes_[1].offsets[y] : 0;
          const int64_t at_z = rank() > 2 ? axes_[2].offsets[z] : 0;
          if ((at_x | at_y | at_z) < 0) continue;
          corners_[count] = {{x, y, z}};
          offsets[count] = at_x + at_y + at_z;
          weights[count] = weight({{x, y, z}}, {}, Rank ? 0 : samples_.direction_count);
          ++count;
        }
      }
    }
    return count;
  }

  // The derivative of a corner's weight in coordinate `j`.
  OPREG_INLINE T slope(int corner, int j) const {
    PerAxis orders = {};
    orders.of[j] = 1;
    return weight(corners_[corner], orders, Rank ? 0 : samples_.direction_count);
  }

  int64_t offsets[kMaxCorners];
  T weights[kMaxCorners];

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
  PerAxis corners_[kMaxCorners];
  int64_t point_ = 0;
};

template <class T, int Rank, int Taps>
void sample_with(const Sampler& sampler, const Samples<T> s, T* results) {
  Stencil<T, Rank, Taps> stencil(sampler, s);
  for (int64_t point = 0; point < s.count; ++point) {
    const int corners = stencil.place(point);
    const int64_t* at = stencil.offsets;
    const T *w = stencil.weights, *x = s.image;
    T* __restrict y = results + point * s.point_step;
    if (Rank && corners == 4) {
      for (int64_t c = 0; c < s.channels; ++c, x += s.channel_step) {
        y[c * s.result_channel_step] =
            (w[0] * x[at[0]] + w[1] * x[at[1]]) + (w[2] * x[at[2]] + w[3] * x[at[3]]);
      }
      continue;
    }
    for (int64_t c = 0; c < s.channels; ++c, x += s.channel_step) {
      T sum = 0;
      for (int k = 0; k < corners; ++k) sum += w[k] * x[at[k]];
      y[c * s.result_channel_step] = sum;
    }
  }
}

template <class T, int Rank, int Taps>
void gradient_with(const Sampler& sampler, const Samples<T> s, const T* dresults, T* dimage,
                   T* dpoints) {
  Stencil<T, Rank, Taps> stencil(sampler, s);
  for (int64_t point = 0; point < s.count; ++point) {
    const int corners = stencil.place(point);
    const T* dy = dresults + point * s.point_step;
    T slopes[kMaxSampledAxes] = {};
    for (int k = 0; k < corners; ++k) {
      const int64_t at = stencil.offsets[k];
      const T weight = stencil.weights[k];
      for (int64_t c = 0; dimage && c < s.channels; ++c) {
        dimage[at + c * s.channel_step] += weight * dy[c * s.result_channel_step];
      }
      if (!dpoints) continue;
      T dot = 0;
      for (int64_t c = 0; c < s.channels; ++c) {
        dot += s.image[at + c * s.channel_step] * dy[c * s.result_channel_step];
      }
      for (int j = 0; j < stencil.rank(); ++j) slopes[j] += dot * stencil.slope(k, j);
    }
    if (dpoints) std::copy_n(slopes, stencil.rank(), dpoints + point * stencil.rank());
  }
}

bool is_bilinear(const Sampler& sampler, int directions) {
  return sampler.rank == 2 && sampler.interpolation == Interpolation::Linear && directions == 0;
}

}  // namespace

template <class T>
void sample(const Sampler& sampler, const Samples<T>& samples, T* results) {
  const bool bilinear = is_bilinear(sampler, samples.direction_count);
  (bilinear ? sample_with<T, 2, 2> : sample_with<T, 0, 0>)(sampler, samples, results);
}

template <class T>
void sample_gradient(const Sampler& sampler, const Samples<T>& samples, const T* dresults,
                     T* dimage, T* dpoints) {
  const bool bilinear = is_bilinear(sampler, samples.direction_count);
  (bilinear ? gradient_with<T, 2, 2> : gradient_with<T, 0, 0>)(sampler, samples, dresults, dimage,
                                                               dpoints);
}

template void sample(const Sampler&, const Samples<float>&, float*);
template void sample(const Sampler&, const Samples<double>&, double*);
template void sample_gradient(const Sampler&, const Samples<float>&, const float*, float*, float*);
template void sample_gradient(const Sampler&, const Samples<double>&, const double*, double*,
                              double*);

}  // namespace opreg
