// Max pooling that says where each maximum was.
#include "core/operator.h"
#include "kernels/windows/window_walk.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

struct Indexed {
  enum class Numbering { Plane, Tensor, TensorColumnMajor };
  NdWindow window;
  Numbering numbering;
  int64_t channels = window.inner.channels, pixels = window.input_pixels();
  ImageLayout input{window.inner.channels_last, pixels, channels};
  ImageLayout output{window.inner.channels_last, window.output_pixels(), channels};

  int64_t index_of(int64_t image, int64_t pixel, int64_t channel) const {
    if (numbering == Numbering::Plane || pixel < 0) return pixel;
    if (numbering == Numbering::TensorColumnMajor)
      pixel = reverse_axes(pixel, window.rank() - 1, -1);
    return input.at(image, pixel, channel);
  }

  // The inverse, for an index that is in range.
  int64_t pixel_of(int64_t index) const {
    if (numbering == Numbering::Plane) return index;
    const int64_t pixel = index / input.pixel_step % pixels;
    return numbering == Numbering::Tensor ? pixel : reverse_axes(pixel, 0, 1);
  }

  // Calls `body(image, channel)`, on all threads.
  template <class Body>
  void for_each_plane(int64_t work, const Body& body) const {
    parallel_for(window.inner.batch * channels, grain_for(work), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i / channels, i % channels);
    });
  }

 private:
  // In `pixel`, axis `fastest` varies fastest, then `fastest + step`, and so on.
  int64_t reverse_axes(int64_t pixel, int fastest, int step) const {
    int64_t reversed = 0;
    for (int i = 0; i < window.rank(); ++i) {
      const int64_t size = window.axis(fastest + i * step).input;
      reversed = reversed * size + pixel % size;
      pixel /= size;
    }
    return reversed;
  }
};

Indexed read_indexed(const PlanContext& c) {
  return {plan_nd_window(c, c.input(0).shape),
          static_cast<Indexed::Numbering>(
              c.choice_arg("numbering", {"plane", "tensor", "tensor_column_major"}))};
}

Shape pooled_shape(const Indexed& plan) { return output_shape(plan.window, plan.channels); }

Indexed plan_max_with_index(PlanContext& c) {
  const Indexed plan = read_indexed(c);
  const bool narrow = plan.numbering == Indexed::Numbering::Plane;
  OPREG_CHECK(!narrow || plan.pixels <= INT32_MAX, "int32 cannot number the pixels of ",
              c.input_name(0), "; set 'numbering' to 'tensor'");
  c.set_output(0, c.input(0).dtype, pooled_shape(plan));
  c.set_output(1, narrow ? DType::Int32 : DType::Int64, pooled_shape(plan));
  return plan;
}

// The first largest value of a window, or its first NaN; -1 if it misses the image.
template <class T>
OPREG_INLINE int64_t find_maximum(const Window& window, const T* plane, int64_t step, int64_t od,
                                  int64_t oh, int64_t ow) {
  const WindowAxis &d = window.depth, &h = window.height, &w = window.width;
  const Interval planes = d.taps_of(od), rows = h.taps_of(oh), columns = w.taps_of(ow);
  int64_t best = -1;
  T most = 0;
  for (int64_t td = planes.begin; td < planes.end; ++td) {
    for (int64_t th = rows.begin; th < rows.end; ++th) {
      const int64_t row = (d.position(od, td) * h.input + h.position(oh, th)) * w.input;
      for (int64_t tw = columns.begin; tw < columns.end; ++tw) {
        const int64_t pixel = row + w.position(ow, tw);
        const T value = plane[pixel * step];
        if (OPREG_UNLIKELY(value != value)) return pixel;
        if (best < 0) best = pixel, most = value;
        best += (pixel - best) & -int64_t{value > most};  // A branch would often be mispredicted.
        most = std::max(most, value);
      }
    }
  }
  return best;
}

// The same, over every section that the window reads.
template <class T>
int64_t find_maximum(const NdWindow& window, const T* plane, int64_t step, int64_t slice,
                     int64_t oh, int64_t ow) {
  const int64_t depth = window.inner.depth.output;
  int64_t best = -1;
  window.for_each_section(slice / depth, [&](int64_t input, int64_t) {
    const int64_t first = input * window.inner.input_pixels();
    const int64_t pixel =
        find_maximum(window.inner, plane + first * step, step, slice % depth, oh, ow);
    if (pixel < 0) return;
    const T value = plane[(first + pixel) * step];
    if (best < 0 || !(std::isnan(plane[best * step]) || value <= plane[best * step]))
      best = first + pixel;
  });
  return best;
}

// `window` is the plan's, or its only section. A slice is a position on all but the last two axes.
template <class T, class AnyWindow>
void find_maxima(RunContext& c, const Indexed& plan, const AnyWindow& window) {
  const ImageLayout in = plan.input, out = plan.output;
  const int64_t height = plan.window.inner.height.output, width = plan.window.inner.width.output;
  const int64_t slices = window.output_pixels() / (height * width);
  const bool narrow = plan.numbering == Indexed::Numbering::Plane;
  T* y = c.output<T>(0);
  int32_t* index32 = narrow ? c.output<int32_t>(1) : nullptr;
  int64_t* index64 = narrow ? nullptr : c.output<int64_t>(1);
  plan.for_each_plane(8 * plan.pixels, [&](int64_t n, int64_t channel) {
    const T* plane = c.input<T>(0) + in.at(n, 0, channel);
    int64_t at = out.at(n, 0, channel);
    for (int64_t slice = 0; slice < slices; ++slice) {
      for (int64_t oh = 0; oh < height; ++oh) {
        for (int64_t ow = 0; ow < width; ++ow, at += out.pixel_step) {
          const int64_t pixel = find_maximum(window, plane, in.pixel_step, slice, oh, ow);
          y[at] = pixel < 0 ? -std::numeric_limits<T>::infinity() : plane[pixel * in.pixel_step];
          if (narrow) index32[at] = static_cast<int32_t>(pixel);
          if (!narrow) index64[at] = plan.index_of(n, pixel, channel);
        }
      }
    }
  });
}

template <class T>
void run_max_with_index(RunContext& c, const Indexed& plan) {
  if (c.output(0).size() == 0) return;
  if (plan.window.outer.empty()) return find_maxima<T>(c, plan, plan.window.inner);
  find_maxima<T>(c, plan, plan.window);
}

void indexed_args(Schema& schema) {
  schema.with(pooling_window_args)
      .arg("numbering", "plane",
           "`plane`: int32 positions in one channel of one image. `tensor`: int64 positions in all "
           "of X. `tensor_column_major`: the same, as if the spatial axes were in reverse order.");
}

OPREG_OPERATOR(MaxPoolWithIndex)
    .doc("MaxPool, and where each maximum is. Of values that tie, the first gets the gradient.")
    .input("X", kFloats,
           "Images with any number of spatial axes: [N, C, ...] or [N, ..., C], by `order`.")
    .output("Y", "The largest value in each window.")
    .output("Index", "Its position, or -1 for a window that misses the image.")
    .with(indexed_args)
    .plan(plan_max_with_index)
    .cpu(OPREG_EACH(run_max_with_index, float, double))
    .gradient("MaxPoolWithIndexGradient", {"X", "dY", "Index"}, {"dX"});

void check_indices(const RunContext& c, const Indexed& plan, int position) {
  const Indices indices = c.indices(position);
  const bool narrow = plan.numbering == Indexed::Numbering::Plane;
  const int64_t limit = narrow ? plan.pixels : c.input(0).size();
  for (int64_t i = 0, count = c.input(position).size(); i < count; ++i) {
    OPREG_CHECK(indices[i] >= -1 && indices[i] < limit, c.input_name(position), " has ", indices[i],
                " at position ", i, ", but an index must be -1 or in [0, ", limit, ")");
  }
}

// Calls `body(output, input)` with the offsets of each maximum in Y and in X.
template <class Body>
void for_each_maximum(const RunContext& c, const Indexed& plan, int position, const Body& body) {
  if (c.input(position).size() == 0) return;
  const Indices indices = c.indices(position);
  const int64_t windows = plan.window.output_pixels();
  const ImageLayout in = plan.input, out = plan.output;
  plan.for_each_plane(4 * windows, [&](int64_t n, int64_t channel) {
    for (int64_t o = 0; o < windows; ++o) {
      const int64_t at = out.at(n, o, channel);
      if (indices[at] >= 0) body(at, in.at(n, plan.pixel_of(indices[at]), channel));
    }
  });
}

Indexed plan_scatter(PlanContext& c) {
  const Indexed plan = read_indexed(c);
  c.expect_shape(1, pooled_shape(plan));
  c.expect_shape(2, pooled_shape(plan));
  c.set_output(0, c.input(0));
  return plan;
}

template <class T>
void run_scatter(RunContext& c, const Indexed& plan) {
  check_indices(c, plan, 2);
  const T* dy = c.input<T>(1);
  T* dx = c.output<T>(0);
  std::fill_n(dx, c.output(0).size(), T{0});
  for_each_maximum(c, plan, 2, [&](int64_t output, int64_t input) { dx[input] += dy[output]; });
}

OPREG_OPERATOR(MaxPoolWithIndexGradient)
    .doc("The gradient of MaxPoolWithIndex: puts each value where its maximum was.")
    .input("X", kFloats, "The input of MaxPoolWithIndex. Only its shape is used.")
    .input("dY", like("X"), "The gradient of Y.")
    .input("Index", kIndices, "The positions of the maxima.")
    .output("dX", "The gradient of X.")
    .with(indexed_args)
    .plan(plan_scatter)
    .cpu(OPREG_EACH(run_scatter, float, double))
    .gradient("MaxPoolWithIndexGradientGradient", {"ddX", "Index"}, {"ddY"});

Indexed plan_gather(PlanContext& c) {
  const Indexed plan = read_indexed(c);
  c.expect_shape(1, pooled_shape(plan));
  c.set_output(0, c.input(0).dtype, pooled_shape(plan));
  return plan;
}

template <class T>
void run_gather(RunContext& c, const Indexed& plan) {
  check_indices(c, plan, 1);
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  std::fill_n(y, c.output(0).size(), T{0});
  for_each_maximum(c, plan, 1, [&](int64_t output, int64_t input) { y[output] = x[input]; });
}

OPREG_OPERATOR(MaxPoolWithIndexGradientGradient)
    .doc("The gradient of MaxPoolWithIndexGradient: picks the values where the maxima were.")
    .input("X", kFloats, "Shaped like the input of MaxPoolWithIndex.")
    .input("Index", kIndices, "The positions of the maxima.")
    .output("Y", "Shaped like Index.")
    .with(indexed_args)
    .plan(plan_gather)
    .cpu(OPREG_EACH(run_gather, float, double))
    .gradient("MaxPoolWithIndexGradient", {"X", "dY", "Index"}, {"dX"});

}  // namespace
}  // namespace opreg
