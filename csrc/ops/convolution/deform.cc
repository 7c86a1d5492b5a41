// Deformable convolution (Dai et al. 2017): columns are sampled at moved taps, then multiplied.
#include <numeric>

#include "core/operator.h"
#include "core/traits.h"
#include "kernels/image/sampling.h"
#include "kernels/windows/window_walk.h"
#include "ops/convolution/plan.h"

namespace opreg {
namespace {

constexpr int64_t kChunk = 128;  // Windows whose columns are made at once.

struct Deformable {
  Convolution conv;
  int64_t offset_groups;
  int first_direction, directions;  // Among the inputs.
  BiasAndImage outputs = {-1, -1};

  int64_t offset_channels() const {
    return checked_mul(checked_mul(offset_groups, conv.window.taps()), conv.window.rank);
  }
};

Deformable plan_deformable(const PlanContext& c, int first_direction, int directions) {
  c.expect_rank(0, 3, 2 + kWindowAxes);
  const Deformable plan{plan_convolution(c, 2).inner(), c.int_arg("deformable_group", 1),
                        first_direction, directions};
  const Window& window = plan.conv.window;
  OPREG_CHECK(window.channels % plan.offset_groups == 0, "argument 'deformable_group' is ",
              plan.offset_groups, ", which does not divide the ", window.channels, " channels of ",
              c.input_name(0));
  OPREG_CHECK(directions <= kMaxDirections, "at most ", kMaxDirections,
              " directions are supported, but got ", directions);
  c.expect_shape(1, output_shape(window, plan.offset_channels()));
  for (int i = 0; i < directions; ++i) c.expect_same_shape(first_direction + i, 1);
  return plan;
}

// Some consecutive windows of one image, and room for their columns: a row for each element of a
// filter, group after group.
template <class T>
class Chunk {
 public:
  Chunk(const RunContext& c, const Deformable& plan)
      : c_(c),
        plan_(plan),
        window_(plan.conv.window),
        image_(window_.channels_last, window_.input_pixels(), window_.channels),
        offsets_(window_.channels_last, window_.output_pixels(), plan.offset_channels()),
        result_(window_.channels_last, window_.output_pixels(), plan.conv.filters),
        columns_(checked_mul(window_.channels * window_.taps(), kChunk)) {
    sampler_.rank = window_.rank;
    for (int i = 0; i < window_.rank; ++i) sampler_.sizes[i] = window_.axis(i).input;
  }

  void select(int64_t image, int64_t first) {
    n_ = image;
    first_ = first;
    count_ = std::min(kChunk, window_.output_pixels() - first);
  }

  void sample_columns() {
    each_tap([&](const Samples<T>& samples, int64_t, int64_t column, int64_t) {
      sample(sampler_, samples, &columns_[column]);
    });
  }

  void multiply(const T* w, const T* bias, T* y) const {
    const int64_t filters = plan_.conv.group_filters(), size = plan_.conv.filter_size();
    for (int64_t g = 0; g < plan_.conv.groups; ++g) {
      const MatrixView<T> weights = row_major(w + g * filters * size, size);
      T* to = y + result_.at(n_, first_, g * filters);
      Gemm<T> product{filters, count_, size, weights, columns(g), to, result_.channel_step};
      if (window_.channels_last) {
        product = {count_, filters,           size, columns(g).transposed(), weights.transposed(),
                   to,     result_.pixel_step};
      }
      (window_.channels_last ? product.column_bias : product.row_bias) =
          bias ? bias + g * filters : nullptr;
      gemm(product);
    }
  }

  void add_filter_gradient(const T* dy, T* dw) const {
    const int64_t filters = plan_.conv.group_filters(), size = plan_.conv.filter_size();
    for (int64_t g = 0; g < plan_.conv.groups; ++g) {
      Gemm<T> product{
          filters, size, count_, results(dy, g), columns(g).transposed(), dw + g * filters * size,
          size};
      product.beta = 1;
      gemm(product);
    }
  }

  // Overwrites the columns. Either gradient may be null.
  void add_input_gradients(const T* w, const T* dy, T* dx, T* doffset) {
    const int64_t filters = plan_.conv.group_filters(), size = plan_.conv.filter_size();
    for (int64_t g = 0; g < plan_.conv.groups; ++g) {
      gemm(Gemm<T>{size,
                   count_,
                   filters,
                   {w + g * filters * size, 1, size},
                   results(dy, g),
                   &columns_[g * size * kChunk],
                   kChunk});
    }
    each_tap([&](const Samples<T>& samples, int64_t image, int64_t column, int64_t offset) {
      T slopes[kChunk * kWindowAxes];
      sample_gradient(sampler_, samples, &columns_[column], dx ? dx + image : nullptr,
                      doffset ? slopes : nullptr);
      if (doffset) each_offset(offset, [&](int64_t i, int64_t at) { doffset[at] += slopes[i]; });
    });
  }

 private:
  MatrixView<T> columns(int64_t group) const {
    return row_major<T>(&columns_[group * plan_.conv.filter_size() * kChunk], kChunk);
  }

  MatrixView<T> results(const T* y, int64_t group) const {
    return result_.matrix(y + result_.at(n_, first_, group * plan_.conv.group_filters()))
        .transposed();
  }

  // Pairs the sampler's coordinates, which start with the last axis, with offsets, which do not.
  template <class Body>
  void each_offset(int64_t channel, Body body) const {
    const int rank = window_.rank;
    for (int64_t i = 0; i < count_; ++i) {
      for (int axis = 0; axis < rank; ++axis) {
        body(i * rank + rank - 1 - axis, offsets_.at(n_, first_ + i, channel + axis));
      }
    }
  }

  void place_taps(int64_t tap, T* points) const {
    for (int64_t i = 0; i < count_; ++i) {
      int64_t o = first_ + i, t = tap;
      for (int axis = window_.rank - 1; axis >= 0; --axis) {
        const WindowAxis& a = window_.axis(axis);
        *points++ = static_cast<T>(a.position(o % a.output, t % a.kernel));
        o /= a.output;
        t /= a.kernel;
      }
    }
  }

  // Calls `body(samples, image, column, offset)`, with where these start, for each tap of each run
  // of channels that share both their filters and their offsets.
  template <class Body>
  void each_tap(Body body) const {
    const int64_t taps = window_.taps(), per_group = plan_.conv.group_channels();
    const int64_t per_offset = window_.channels / plan_.offset_groups;
    const int64_t run = std::gcd(per_group, per_offset);
    const ImageLayout filter(window_.channels_last, taps, per_group);
    T points[1 + kMaxDirections][kChunk * kWindowAxes];
    for (int64_t channel = 0; channel < window_.channels; channel += run) {
      const int64_t image = image_.at(n_, 0, channel);
      Samples<T> samples{run,
                         count_,
                         c_.input<T>(0) + image,
                         image_.pixel_step,
                         image_.channel_step,
                         1,
                         filter.channel_step * kChunk,
                         points[0],
                         plan_.directions};
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t offset = (channel / per_offset * taps + tap) * window_.rank;
        place_taps(tap, points[0]);
        const T* moves = c_.input<T>(1);
        each_offset(offset, [&](int64_t i, int64_t at) { points[0][i] += moves[at]; });
        for (int d = 0; d < plan_.directions; ++d) {
          const T* direction = c_.input<T>(plan_.first_direction + d);
          each_offset(offset, [&](int64_t i, int64_t at) { points[1 + d][i] = direction[at]; });
          samples.directions[d] = points[1 + d];
        }
        body(samples, image, filter.at(channel / per_group, tap, channel % per_group) * kChunk,
             offset);
      }
    }
  }

  const RunContext& c_;
  const Deformable& plan_;
  const Window& window_;
  ImageLayout image_, offsets_, result_;
  Sampler sampler_;
  Scratch<T> columns_;
  int64_t n_ = 0, first_ = 0, count_ = 0;
};

template <bool Derivative>
Deformable plan_forward(PlanContext& c) {
  const Deformable plan = plan_deformable(c, 3, Derivative ? c.num_inputs() - 3 : 0);
  if (!Derivative && c.has_input(3)) c.expect_shape(3, {plan.conv.filters});
  c.set_output(0, c.input(0).dtype, output_shape(plan.conv.window, plan.conv.filters));
  return plan;
}

template <class T>
void run_forward(RunContext& c, const Deformable& plan) {
  if (c.output(0).size() == 0) return;
  const Window& window = plan.conv.window;
  const int64_t chunks = ceil_div(window.output_pixels(), kChunk);
  const T* bias = plan.directions == 0 ? c.input<T>(3) : nullptr;
  parallel_for(window.batch * chunks, 1, [&](int64_t begin, int64_t end) {
    Chunk<T> chunk(c, plan);
    for (int64_t i = begin; i < end; ++i) {
      chunk.select(i / chunks, i % chunks * kChunk);
      chunk.sample_columns();
      chunk.multiply(c.input<T>(2), bias, c.output<T>(0));
    }
  });
}

Deformable plan_gradient(PlanContext& c) {
  Deformable plan = plan_deformable(c, 4, c.num_inputs() - 4);
  c.expect_shape(3, output_shape(plan.conv.window, plan.conv.filters));
  c.set_output(0, c.input(1));
  c.set_output(1, c.input(2));
  plan.outputs = plan_bias_and_image(c, 2, plan.conv.filters);
  return plan;
}

template <class T>
void run_gradient(RunContext& c, const Deformable& plan) {
  const Window& window = plan.conv.window;
  const T *w = c.input<T>(2), *dy = c.input<T>(3);
  T *doffset = c.output<T>(0), *dw = c.output<T>(1), *dx = output_at<T>(c, plan.outputs.image);
  for (int j = 0; j < c.num_outputs(); ++j) {
    if (c.has_output(j)) std::fill_n(c.output<T>(j), c.output(j).size(), T{0});
  }
  if (c.input(3).size() == 0) return;
  if (plan.outputs.bias >= 0) {
    sum_channels(c.input(3), window.channels_last, c.output<T>(plan.outputs.bias));
  }
  // A fixed number of parts, so that the filters' sums do not depend on the thread count.
  const int64_t parts = std::min<int64_t>(window.batch, 8), size = dw ? c.input(2).size() : 0;
  const Scratch<T> sums(parts * size);
  std::fill_n(sums.data(), parts * size, T{0});
  parallel_tasks(parts, [&](int64_t part) {
    Chunk<T> chunk(c, plan);
    for (int64_t n = part; n < window.batch; n += parts) {
      for (int64_t first = 0; first < window.output_pixels(); first += kChunk) {
        chunk.select(n, first);
        if (dw) {
          chunk.sample_columns();
          chunk.add_filter_gradient(dy, sums.data() + part * size);
        }
        if (dx || doffset) chunk.add_input_gradients(w, dy, dx, doffset);
      }
    }
  });
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t i = 0; i < size; ++i) dw[i] += sums[part * size + i];
  }
}

void shared_inputs(Schema& schema) {
  schema.input("X", kFloats, "Images, as for Conv.")
      .input("offset", like("X"),
             "How far each tap moves, in pixels. Shaped like Y, with a channel for each "
             "deformable group, tap and spatial axis, in that order.")
      .input("filter", like("X"), "Filters, as for Conv.")
      .with(convolution_args)
      .arg("deformable_group", 1, "Number of groups of channels, each with offsets of its own.");
}

OPREG_OPERATOR(DeformConv)
    .doc(
        "Conv with taps that are moved by `offset`. They read the image by linear interpolation, "
        "with zeros around it.")
    .with(shared_inputs)
    .optional_input("bias", like("X"), "One value for each filter.")
    .output("Y", "As for Conv.")
    .plan(plan_forward<false>)
    .cpu(OPREG_EACH(run_forward, float, double));

OPREG_OPERATOR(DeformConvDerivative)
    .doc("DeformConv, differentiated in `offset` along each direction. Higher gradients use it.")
    .with(shared_inputs)
    .variadic_input("directions", like("X"), "Each shaped like `offset`.")
    .output("Y", "As for Conv.")
    .plan(plan_forward<true>)
    .cpu(OPREG_EACH(run_forward, float, double));

OPREG_OPERATOR(DeformConvGradient)
    .doc(
        "The gradients of DeformConv or, given directions, of DeformConvDerivative. One whose name "
        "is empty or left out is not computed.")
    .with(shared_inputs)
    .input("dY", like("X"), "The gradient of Y.")
    .variadic_input("directions", like("X"), "Each shaped like `offset`.", 0)
    .optional_output("doffset", "The gradient of the offsets.")
    .optional_output("dfilter", "The gradient of the filters.")
    .with(bias_and_image_outputs)
    .trait(traits::kGradientOf, "DeformConv")
    .plan(plan_gradient)
    .cpu(OPREG_EACH(run_gradient, float, double));

}  // namespace
}  // namespace opreg
