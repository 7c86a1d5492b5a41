#include "kernels/windows/window_nd.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "core/memory.h"
#include "core/parallel.h"
#include "kernels/windows/channelwise.h"

namespace opreg {
namespace {

// Sections of the input, the output and the kernel that meet.
struct Meeting {
  int64_t input, output, tap;
};

// A tensor as [runs, sections, length], and which section of it a meeting names.
struct Side {
  int64_t Meeting::* section;
  int64_t runs, sections, length;

  int64_t size() const { return runs * sections * length; }
  int64_t section_size() const { return sections == 0 ? 0 : runs * length; }

  // Calls `body(whole, part)` with the offsets of each run in the tensor and in the section.
  template <class Body>
  void for_each_run(const Meeting& at, const Body& body) const {
    parallel_for(runs, grain_for(length), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body((i * sections + at.*section) * length, i * length);
    });
  }
};

struct Sides {
  const NdWindow& window;
  Side input, output;

  Sides(const NdWindow& nd, int64_t output_channels)
      : window(nd),
        input(side(&Meeting::input, &WindowAxis::input, nd.inner.batch, nd.inner.channels)),
        output(side(&Meeting::output, &WindowAxis::output, nd.inner.batch, output_channels)) {}
  explicit Sides(const NdWindow& nd) : Sides(nd, nd.inner.channels) {}

  Side filter(const Convolution& conv) const {
    return side(&Meeting::tap, &WindowAxis::kernel, conv.filters, conv.group_channels());
  }

 private:
  Side side(int64_t Meeting::* section, int64_t WindowAxis::* size, int64_t count,
            int64_t channels) const {
    const Window& w = window.inner;
    const int64_t pixels = w.depth.*size * w.height.*size * w.width.*size;
    return w.channels_last ? Side{section, count, window.sections(size), pixels * channels}
                           : Side{section, count * channels, window.sections(size), pixels};
  }
};

// Gives the sections of a tensor, one at a time, each in consecutive memory.
template <class T>
class Operand {
 public:
  Operand(const Side& side, const T* data) : side_(side), data_(data), copy_(side.section_size()) {}

  const T* operator[](const Meeting& at) {
    if (held_ == at.*side_.section) return copy_.data();
    held_ = at.*side_.section;
    side_.for_each_run(at, [&](int64_t whole, int64_t part) {
      std::copy_n(data_ + whole, side_.length, &copy_[part]);
    });
    return copy_.data();
  }

 private:
  Side side_;
  const T* data_;
  Scratch<T> copy_;
  int64_t held_ = -1;
};

enum class Merge { Sum, Max };

// Merges what `kernel(at, part)` writes to `part`, for every meeting, into a section of `result`.
// Meetings come one after another, so the order of a sum does not depend on the thread count.
template <class T>
void merge(Merge how, const Sides& sides, const Side& side, T* result,
           const std::function<void(const Meeting&, T*)>& kernel) {
  std::fill_n(result, side.size(), how == Merge::Max ? -std::numeric_limits<T>::infinity() : 0);
  if (sides.input.size() == 0 || sides.output.size() == 0) return;
  const Scratch<T> section(side.section_size());
  const auto merge_run = [&](int64_t whole, int64_t part) {
    T* __restrict to = result + whole;
    const T* from = &section[part];
    if (how == Merge::Sum) {
      for (int64_t i = 0; i < side.length; ++i) to[i] += from[i];
    } else {
      for (int64_t i = 0; i < side.length; ++i) {
        to[i] = from[i] != from[i] ? from[i] : std::max(to[i], from[i]);
      }
    }
  };
  for (int64_t output = 0; output < sides.output.sections; ++output) {
    sides.window.for_each_section(output, [&](int64_t input, int64_t tap) {
      const Meeting at{input, output, tap};
      kernel(at, section.data());
      side.for_each_run(at, merge_run);
    });
  }
}

template <class T>
const T* scales_at(const Meeting& at, const NdWindow& window, const T* scales) {
  return scales ? scales + at.output * window.inner.output_pixels() : nullptr;
}

template <class T>
void add_bias(const Side& side, bool channels_last, int64_t channels, const T* bias, T* image) {
  if (!bias) return;
  const int64_t run = channels_last ? 1 : side.sections * side.length;
  for (const T* end = image + side.size(); image < end;) {
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t i = 0; i < run; ++i) *image++ += bias[c];
    }
  }
}

}  // namespace

template <class T>
void max_pool(const NdWindow& window, const T* x, T* y) {
  if (window.outer.empty()) return max_pool(window.inner, x, y);
  const Sides sides(window);
  Operand<T> xs(sides.input, x);
  merge<T>(Merge::Max, sides, sides.output, y,
           [&](const Meeting& at, T* part) { max_pool(window.inner, xs[at], part); });
}

template <class T>
void spread_to_maxima(const NdWindow& window, const T* x, const T* y, const T* dy, T* dx) {
  if (window.outer.empty()) return spread_to_maxima(window.inner, x, y, dy, dx);
  const Sides sides(window);
  Operand<T> xs(sides.input, x), ys(sides.output, y), dys(sides.output, dy);
  merge<T>(Merge::Sum, sides, sides.input, dx, [&](const Meeting& at, T* part) {
    spread_to_maxima(window.inner, xs[at], ys[at], dys[at], part);
  });
}

template <class T>
void sum_at_maxima(const NdWindow& window, const T* x, const T* y, const T* dx, T* dy) {
  if (window.outer.empty()) return sum_at_maxima(window.inner, x, y, dx, dy);
  const Sides sides(window);
  Operand<T> xs(sides.input, x), ys(sides.output, y), dxs(sides.input, dx);
  merge<T>(Merge::Sum, sides, sides.output, dy, [&](const Meeting& at, T* part) {
    sum_at_maxima(window.inner, xs[at], ys[at], dxs[at], part);
  });
}

template <class T>
void sum_pool(const NdWindow& window, const T* x, const T* scales, T* y) {
  if (window.outer.empty()) return sum_pool(window.inner, x, scales, y);
  const Sides sides(window);
  Operand<T> xs(sides.input, x);
  merge<T>(Merge::Sum, sides, sides.output, y, [&](const Meeting& at, T* part) {
    sum_pool(window.inner, xs[at], scales_at(at, window, scales), part);
  });
}

template <class T>
void spread(const NdWindow& window, const T* y, const T* scales, T* x) {
  if (window.outer.empty()) return spread(window.inner, y, scales, x);
  const Sides sides(window);
  Operand<T> ys(sides.output, y);
  merge<T>(Merge::Sum, sides, sides.input, x, [&](const Meeting& at, T* part) {
    spread(window.inner, ys[at], scales_at(at, window, scales), part);
  });
}

template <class T>
void convolve(const NdConvolution& conv, const T* x, const T* w, const T* bias, T* y) {
  const Convolution inner = conv.inner();
  if (conv.window.outer.empty()) return convolve(inner, x, w, bias, y);
  const Sides sides(conv.window, conv.filters);
  Operand<T> xs(sides.input, x), ws(sides.filter(inner), w);
  merge<T>(Merge::Sum, sides, sides.output, y,
           [&](const Meeting& at, T* part) { convolve<T>(inner, xs[at], ws[at], nullptr, part); });
  add_bias(sides.output, inner.window.channels_last, conv.filters, bias, y);
}

template <class T>
void convolve_transposed(const NdConvolution& conv, const T* y, const T* w, const T* bias, T* x) {
  const Convolution inner = conv.inner();
  if (conv.window.outer.empty()) return convolve_transposed(inner, y, w, bias, x);
  const Sides sides(conv.window, conv.filters);
  Operand<T> ys(sides.output, y), ws(sides.filter(inner), w);
  merge<T>(Merge::Sum, sides, sides.input, x, [&](const Meeting& at, T* part) {
    convolve_transposed<T>(inner, ys[at], ws[at], nullptr, part);
  });
  add_bias(sides.input, inner.window.channels_last, inner.window.channels, bias, x);
}

template <class T>
void filter_gradient(const NdConvolution& conv, const T* x, const T* y, T* w) {
  const Convolution inner = conv.inner();
  if (conv.window.outer.empty()) return filter_gradient(inner, x, y, w);
  const Sides sides(conv.window, conv.filters);
  Operand<T> xs(sides.input, x), ys(sides.output, y);
  merge<T>(Merge::Sum, sides, sides.filter(inner), w,
           [&](const Meeting& at, T* part) { filter_gradient(inner, xs[at], ys[at], part); });
}

#define OPREG_INSTANTIATE(T)                                                                 \
  template void max_pool(const NdWindow&, const T*, T*);                                     \
  template void spread_to_maxima(const NdWindow&, const T*, const T*, const T*, T*);         \
  template void sum_at_maxima(const NdWindow&, const T*, const T*, const T*, T*);            \
  template void sum_pool(const NdWindow&, const T*, const T*, T*);                           \
  template void spread(const NdWindow&, const T*, const T*, T*);                             \
  template void convolve(const NdConvolution&, const T*, const T*, const T*, T*);            \
  template void convolve_transposed(const NdConvolution&, const T*, const T*, const T*, T*); \
  template void filter_gradient(const NdConvolution&, const T*, const T*, T*);
OPREG_INSTANTIATE(float)
OPREG_INSTANTIATE(double)

}  // namespace opreg
