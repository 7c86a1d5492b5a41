// Moments and affine maps by channel, of which every normalization is made.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opreg {

// A tensor seen as [batches, outer, channels, inner]. A group is `group_size` adjacent channels
// of one batch, and has one mean and one variance.
struct ChannelLayout {
  int64_t batches, outer, channels, inner, group_size = 1;

  OPREG_INLINE int64_t size() const { return batches * outer * channels * inner; }
  OPREG_INLINE int64_t group_elements() const { return outer * group_size * inner; }
};

// y = slope (x - shift) + offset + dy_slope dy, with one value of each for each channel.
template <class T>
struct ChannelAffine {
  const T *slope, *shift, *offset, *dy_slope = nullptr;

  OPREG_INLINE ChannelAffine from(int64_t channel) const {
    return {slope + channel, shift + channel, offset + channel,
            dy_slope ? dy_slope + channel : nullptr};
  }
};

// The tensors of a normalization, y = scale (x - mean) rstd + bias, and of its gradient. The scale,
// the bias and their gradients may be null. `y` may be `x`, and `dx` may be `dy`.
template <class T>
struct NormForward {
  T *y, *mean, *rstd;
  const T *x, *scale, *bias;
  double epsilon;
};

template <class T>
struct NormBackward {
  T *dx, *dscale, *dbias;
  const T *dy, *x, *scale, *mean, *rstd;
};

template <class T>
struct Normalization {
  // Arrays by channel are [batches, channels] in these two. They find the sums of u and of
  // u (v - v_shift), and apply a map. `v_shift` may be null, and so may `dy` with `dy_slope`.
  static void sums(const ChannelLayout&, double* sums, double* dots, const T* u, const T* v,
                   const T* v_shift = nullptr);
  static void affine(const ChannelLayout&, T* y, const T* x, const ChannelAffine<T>&,
                     const T* dy = nullptr);

  // Statistics by group, with a scale and a bias for each channel. `y` may be null. The statistics
  // of an empty group are zero.
  static void forward(const ChannelLayout&, const NormForward<T>&, double* variance = nullptr);
  static void backward(const ChannelLayout&, const NormBackward<T>&);

  // Statistics by row, with a scale and a bias for each column. Without `mean`, it is taken as 0.
  static void forward_rows(int64_t rows, int64_t width, const NormForward<T>&);
  static void backward_rows(int64_t rows, int64_t width, const NormBackward<T>&);
};

// Part of a layout: `rows` runs of [channels, inner] elements, `stride` apart.
struct Slab {
  int64_t rows, stride, channels, inner;
};

template <class T>
struct NormalizationKernels {
  // Adds the sums of p and of p q, where p = u - u_shift and q = v - v_shift.
  void (*sums)(const Slab&, double* sums, double* dots, const T* u, const T* u_shift, const T* v,
               const T* v_shift);
  void (*affine)(const Slab&, T* y, const T* x, const ChannelAffine<T>&, const T* dy);
  void (*forward_rows)(int64_t begin, int64_t end, int64_t width, const NormForward<T>&);
  // Adds to `dscale` and `dbias`, which are both there or both null.
  void (*backward_rows)(int64_t begin, int64_t end, int64_t width, const NormBackward<T>&);
};
OPREG_DECLARE_SIMD(NormalizationKernels<float>);
OPREG_DECLARE_SIMD(NormalizationKernels<double>);

}  // namespace opreg
