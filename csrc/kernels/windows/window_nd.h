// Windows with any number of spatial axes, and pooling and convolution over them.
//
// Fixing a position on all but the last three axes leaves a *section* of an image or a filter,
// which the ordinary kernels can take. A result is the sum, or the maximum, of what they give for
// each pair of sections. Up to three axes there is one section, and they are called directly.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/convolution/convolution.h"

namespace opreg {

struct NdWindow {
  Window inner;                   // Over one section.
  std::vector<WindowAxis> outer;  // The axes before its own.

  NdWindow(const Window& window = {}) : inner(window) {}

  int outer_rank() const { return static_cast<int>(outer.size()); }
  int rank() const { return outer_rank() + inner.rank; }
  const WindowAxis& axis(int i) const {
    return i < outer_rank() ? outer[i] : inner.axis(i - outer_rank());
  }
  WindowAxis& axis(int i) { return i < outer_rank() ? outer[i] : inner.axis(i - outer_rank()); }

  // How many sections the `input`, the `output` or the `kernel` has.
  int64_t sections(int64_t WindowAxis::* size) const {
    int64_t count = 1;
    for (const WindowAxis& a : outer) count *= a.*size;
    return count;
  }
  int64_t input_pixels() const { return sections(&WindowAxis::input) * inner.input_pixels(); }
  int64_t output_pixels() const { return sections(&WindowAxis::output) * inner.output_pixels(); }
  int64_t taps() const { return sections(&WindowAxis::kernel) * inner.taps(); }
  // At least as many windows as any one pixel is in.
  int64_t overlap() const {
    int64_t count = 1;
    for (int i = 0; i < rank(); ++i) {
      count *= std::min(axis(i).output, ceil_div(axis(i).span(), axis(i).stride));
    }
    return count;
  }

  // Calls `body(input, tap)`, in order, for each section of the input that section `output` reads,
  // with the section of the kernel that falls on it.
  template <class Body>
  void for_each_section(int64_t output, const Body& body) const {
    descend(0, output, sections(&WindowAxis::output), 0, 0, body);
  }

 private:
  // `output` is one of the `outputs` that the axes from `i` on have.
  template <class Body>
  void descend(int i, int64_t output, int64_t outputs, int64_t input, int64_t tap,
               const Body& body) const {
    if (i == outer_rank()) return body(input, tap);
    const WindowAxis& a = outer[i];
    const int64_t rest = outputs / a.output, o = output / rest;
    const Interval taps = a.taps_of(o);
    for (int64_t t = taps.begin; t < taps.end; ++t) {
      descend(i + 1, output % rest, rest, input * a.input + a.position(o, t), tap * a.kernel + t,
              body);
    }
  }
};

struct NdConvolution {
  NdWindow window;
  int64_t filters, groups;

  Convolution inner() const { return {window.inner, filters, groups}; }
};

// As in channelwise.h.
template <class T>
void max_pool(const NdWindow& window, const T* x, T* y);
template <class T>
void spread_to_maxima(const NdWindow& window, const T* x, const T* y, const T* dy, T* dx);
template <class T>
void sum_at_maxima(const NdWindow& window, const T* x, const T* y, const T* dx, T* dy);
template <class T>
void sum_pool(const NdWindow& window, const T* x, const T* scales, T* y);
template <class T>
void spread(const NdWindow& window, const T* y, const T* scales, T* x);

// As in convolution.h.
template <class T>
void convolve(const NdConvolution& conv, const T* x, const T* w, const T* bias, T* y);
template <class T>
void convolve_transposed(const NdConvolution& conv, const T* y, const T* w, const T* bias, T* x);
template <class T>
void filter_gradient(const NdConvolution& conv, const T* x, const T* y, T* w);

}  // namespace opreg
