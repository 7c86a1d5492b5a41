// A lane is a point. Everything is in doubles, which hold any offset exactly.
#include "kernels/image/sampling_kernels.h"
#include "kernels/math/simd/elementary.h"

namespace opreg {
namespace {

using namespace vec;

constexpr int kMaxTaps = 4;
constexpr int kOrders = kMaxDirections + 2;  // Of derivatives, from 0. A gradient takes one more.

// The pixel that stands for position `i`, or minus infinity for a zero.
OPREG_INLINE Doubles pixel_for(const Sampler& sampler, Doubles i, double size) {
  if (sampler.outside == Sampler::Outside::Zeros || size == 0) {
    return (i >= 0) & (i < size) ? i : all<Doubles>(-kInfinity);
  }
  if (sampler.outside == Sampler::Outside::Border || size == 1) {
    return min(max(i, Doubles{}), splat(size - 1));
  }
  const double edges = sampler.units == Sampler::Units::ImageEdges;  // Mirrors repeat a pixel.
  const double period = 2 * (size - 1 + edges);
  i -= floor(i / period) * period;
  return i < size ? i : period - edges - i;
}

template <class T>
OPREG_INLINE void store_as(T* to, Doubles x) {
  store_bits(to, __builtin_convertvector(x, typename VectorOf<T, kLanes<double>>::type), All{});
}

OPREG_INLINE void store_offsets(int64_t* to, Doubles x) {
  const Doubles rounder = splat(Format<Doubles>::kRounder);
  store_bits(to, bits(x + rounder) - bits(rounder), All{});
}

// `Bilinear` says that this is plain sampling of a plane, which is worth unrolling.
template <class T, bool Bilinear>
class Stencil {
 public:
  Stencil(CornerBlock<T>& block, const Sampler& sampler, const Samples<T>& samples)
      : block_(block), sampler_(sampler), samples_(samples) {
    double step = samples.pixel_step;
    for (int j = 0; j < rank(); step *= axes_[j++].size) {
      axes_[j].size = sampler.sizes[rank() - 1 - j];
      axes_[j].step = step;
      axes_[j].scale = block.scales[j];
    }
  }

  OPREG_INLINE void place(int point, bool with_slopes) {
    point_ = point;
    const int count = rank();
#pragma GCC unroll 2
    for (int j = 0; j < count; ++j) place_axis(axes_[j], load(block_.positions[j] + point));
    const int taps_x = taps(), taps_y = rank() > 1 ? taps_x : 1, taps_z = rank() > 2 ? taps_x : 1;
    const int directions = Bilinear ? 0 : samples_.direction_count, spacing = block_.spacing;
    int at = point;
    for (int z = 0; z < taps_z; ++z) {
#pragma GCC unroll 2
      for (int y = 0; y < taps_y; ++y) {
#pragma GCC unroll 2
        for (int x = 0; x < taps_x; ++x, at += spacing) {
          Doubles offset = axes_[0].offsets[x];
          if (rank() > 1) offset += axes_[1].offsets[y];
          if (rank() > 2) offset += axes_[rank() - 1].offsets[z];
          const auto inside = offset >= 0;
          store_as(block_.inside + at, inside ? splat(1.) : Doubles{});
          store_offsets(block_.offsets + at, inside ? offset : Doubles{});
          const Doubles share = weight({{x, y, z}}, {}, directions);
          store_as(block_.weights + at, inside ? share : Doubles{});
          for (int j = 0; with_slopes && j < rank(); ++j) {
            const Doubles slope = weight({{x, y, z}}, {{j == 0, j == 1, j == 2}}, directions);
            store_as(block_.slopes[j] + at, inside ? slope : Doubles{});
          }
        }
      }
    }
  }

 private:
  struct PerAxis {
    int of[kMaxSampledAxes];
  };
  struct Axis {
    double size, step, scale;
    Doubles offsets[kMaxTaps], weights[Bilinear ? 2 : kOrders][kMaxTaps];
  };

  int rank() const { return Bilinear ? 2 : sampler_.rank; }
  int taps() const { return Bilinear ? 2 : sampler_.taps(); }

  OPREG_INLINE void place_axis(Axis& axis, Doubles position) const {
    position = min(splat(0x1p50), max(splat(-0x1p50), position));
    // NaN reads the first pixels, with weights of NaN.
    const Doubles known = position == position ? position : Doubles{};
    Doubles first = taps() == 1 ? rint(known) : floor(known);
    const Doubles t = position - first;
    if (taps() == 1) {
      axis.weights[0][0] = 1 + 0 * t;
    } else if (taps() == 2) {
      axis.weights[0][0] = 1 - t;
      axis.weights[0][1] = t;
      axis.weights[1][0] = splat(-axis.scale);
      axis.weights[1][1] = splat(axis.scale);
    } else {
      first -= 1;
      weigh_cubic(axis, t);
    }
    const int count = taps();
#pragma GCC unroll 2
    for (int tap = 0; tap < count; ++tap, first += 1) {
      axis.offsets[tap] = pixel_for(sampler_, first, axis.size) * axis.step;
    }
  }

  void weigh_cubic(Axis& axis, Doubles t) const {
    for (int tap = 0; tap < 4; ++tap) {
      Cubic cubic(tap == 1 || tap == 2, -0.75);
      for (int order = 0; order < samples_.direction_count + 2; ++order) {
        axis.weights[order][tap] = cubic(abs(t + (1. - tap)));
        cubic.differentiate(tap < 2 ? axis.scale : -axis.scale);
      }
    }
  }

  OPREG_INLINE Doubles weight(PerAxis corner, PerAxis orders, int directions) const {
    if (directions > 0) return weight_along(corner, orders, directions - 1);
    Doubles product = axes_[0].weights[orders.of[0]][corner.of[0]];
    for (int j = 1; j < rank(); ++j) product *= axes_[j].weights[orders.of[j]][corner.of[j]];
    return product;
  }

  __attribute__((noinline)) Doubles weight_along(PerAxis corner, PerAxis orders,
                                                 int direction) const {
    const T* components = samples_.directions[direction] + (block_.first + point_) * rank();
    Doubles sum = {};
    for (int j = 0; j < rank(); ++j) {
      Doubles component = {};
      for (int lane = 0; lane < kLanes<double> && point_ + lane < block_.points; ++lane) {
        component[lane] = components[lane * rank() + j];
      }
      ++orders.of[j];
      sum += component * weight(corner, orders, direction);
      --orders.of[j];
    }
    return sum;
  }

  CornerBlock<T>& block_;
  const Sampler sampler_;
  const Samples<T>& samples_;
  Axis axes_[Bilinear ? 2 : kMaxSampledAxes] = {};  // Derivatives that are always zero stay so.
  int point_ = 0;
};

template <class T>
void find_corners(CornerBlock<T>& block, const Sampler& sampler, const Samples<T>& samples,
                  bool with_slopes) {
  static_assert(CornerBlock<T>::kPadding % kLanes<double> == 0);
  const auto place_all = [&](auto stencil) {
    for (int point = 0; point < block.points; point += kLanes<double>) {
      stencil.place(point, with_slopes);
    }
  };
  if (sampler.rank == 2 && sampler.taps() == 2 && samples.direction_count == 0) {
    place_all(Stencil<T, true>(block, sampler, samples));
  } else {
    place_all(Stencil<T, false>(block, sampler, samples));
  }
}

}  // namespace

OPREG_DEFINE_SIMD(SamplingKernels<float>, find_corners)
OPREG_DEFINE_SIMD(SamplingKernels<double>, find_corners)

}  // namespace opreg
