// Reading an image between its pixels, in float and double, on one thread.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg {

inline constexpr int kMaxSampledAxes = 3, kMaxDirections = 3;

enum class Interpolation { Linear, Nearest, Cubic };

struct Sampler {
  enum class Outside { Zeros, Border, Reflection };
  // What -1 and 1 mean, or that coordinates are in pixels.
  enum class Units { ImageEdges, CornerPixels, Pixels };

  int rank = 0;
  int64_t sizes[kMaxSampledAxes] = {};
  Interpolation interpolation = Interpolation::Linear;
  Outside outside = Outside::Zeros;
  Units units = Units::Pixels;

  // How many pixels a point reads along each axis.
  OPREG_INLINE int taps() const {
    return interpolation == Interpolation::Nearest  ? 1
           : interpolation == Interpolation::Linear ? 2
                                                    : 4;
  }
};

// Some channels of one image, at some points.
template <class T>
struct Samples {
  int64_t channels, count;
  const T* image;
  int64_t pixel_step, channel_step;
  int64_t point_step, result_channel_step;  // Of the results.
  const T* points;                          // [count, rank], the last axis first: x, y, z.
  // With directions, shaped like `points`, the result is differentiated along each of them. That
  // makes the gradient of every function here another function here.
  int direction_count = 0;
  const T* directions[kMaxDirections] = {};
};

template <class T>
void sample(const Sampler& sampler, const Samples<T>& samples, T* results);

// Adds to `dimage` and overwrites `dpoints`. Either may be null.
template <class T>
void sample_gradient(const Sampler& sampler, const Samples<T>& samples, const T* dresults,
                     T* dimage, T* dpoints);

// Keys' cubic kernel, as a polynomial in the distance, which is up to 1 if `near`, else 1 to 2.
struct Cubic {
  double coefficients[4];  // From the constant term up.

  OPREG_INLINE Cubic(bool near, double a)
      : coefficients{near ? 1 : -4 * a, near ? 0 : 8 * a, near ? -(a + 3) : -5 * a,
                     near ? a + 2 : a} {}

  template <class V>
  OPREG_INLINE V operator()(V x) const {
    return ((coefficients[3] * x + coefficients[2]) * x + coefficients[1]) * x + coefficients[0];
  }
  // Takes the derivative in a variable that moves the distance at this rate.
  OPREG_INLINE void differentiate(double rate) {
    for (int i = 0; i < 4; ++i) coefficients[i] = i < 3 ? (i + 1) * rate * coefficients[i + 1] : 0;
  }
};

}  // namespace opreg
