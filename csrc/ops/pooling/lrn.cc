// Local response normalization (Krizhevsky et al. 2012).
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/math/power.h"
#include "ops/common/long_sums.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

struct Lrn {
  int64_t outer, channels, inner;
  int64_t before, after;     // How many channels a window has on each side of its own.
  double alpha, beta, bias;  // `alpha` is divided by the size of the window.
};

int64_t window_size(const Lrn& lrn) { return lrn.before + 1 + lrn.after; }

Lrn plan_lrn(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 2);
  const int axis = is_channels_last(c) ? x.rank() - 1 : 1;
  const int64_t size = c.int_arg("size", 1), channels = x.shape[axis];
  for (int j = 0; j < c.num_outputs(); ++j) c.set_output(j, x);
  return {x.shape.product(0, axis),
          channels,
          x.shape.product_from(axis + 1),
          std::min((size - 1) / 2, channels),
          std::min(size / 2, channels),
          c.float_arg("alpha") / size,
          c.float_arg("beta"),
          c.float_arg("bias")};
}

// Every channel of a few pixels, as [channels, width], with room for zero channels on both sides.
template <class T>
class Block {
 public:
  Block(const Lrn& lrn, int64_t most_width)
      : lrn_(lrn),
        margin_(lrn.after * most_width),
        terms_(lrn.channels * most_width + 2 * margin_),
        scale_(lrn.channels * most_width),
        sums_(lrn.channels * most_width) {}

  void select(int64_t first, int64_t width) {
    first_ = first;
    width_ = width;
    std::fill_n(terms_.data(), margin_, T{0});
    std::fill_n(terms() + size(), margin_, T{0});
  }

  // Calls `body(at, i, count)` for runs that start at `at` in a tensor and at `i` in the block.
  template <class Body>
  void each_run(Body body) const {
    if (width_ == lrn_.inner) return body(first_, 0, size());
    for (int64_t c = 0; c < lrn_.channels; ++c) body(first_ + c * lrn_.inner, c * width_, width_);
  }

  T* terms() const { return terms_.data() + margin_; }

  T* compute_scale(const T* x) const {
    T *squares = terms(), alpha = static_cast<T>(lrn_.alpha);
    each_run([&](int64_t at, int64_t i, int64_t count) {
      for (int64_t k = 0; k < count; ++k) squares[i + k] = alpha * x[at + k] * x[at + k];
    });
    return sum_terms(scale_.data(), static_cast<T>(lrn_.bias), lrn_.before, lrn_.after);
  }

  // For each channel, the sum of the terms of the windows that it is in.
  const T* spread_terms() const { return sum_terms(sums_.data(), 0, lrn_.after, lrn_.before); }

  int64_t size() const { return lrn_.channels * width_; }

 private:
  T* sum_terms(T* __restrict sums, T start, int64_t before, int64_t after) const {
    const int64_t count = size();
    std::fill_n(sums, count, start);
    for (int64_t shift = -before; shift <= after; ++shift) {
      const T* from = terms() + shift * width_;
      for (int64_t i = 0; i < count; ++i) sums[i] += from[i];
    }
    return sums;
  }

  const Lrn& lrn_;
  int64_t margin_;
  Scratch<T> terms_, scale_, sums_;
  int64_t first_ = 0, width_ = 0;
};

template <class T, class Body>
void for_each_block(const Lrn& lrn, const Body& body) {
  if (lrn.outer * lrn.channels * lrn.inner == 0) return;
  const int64_t width =
      std::min(lrn.inner, round_up(std::max<int64_t>(16384 / lrn.channels, 64), 16));
  const int64_t across = ceil_div(lrn.inner, width);
  const int64_t grain = grain_for(8 * lrn.channels * width);
  parallel_for(lrn.outer * across, grain, [&](int64_t begin, int64_t end) {
    Block<T> block(lrn, width);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t left = i % across * width;
      block.select(i / across * lrn.channels * lrn.inner + left, std::min(width, lrn.inner - left));
      body(block);
    }
  });
}

template <class T>
void run_lrn(RunContext& c, const Lrn& lrn) {
  const T* x = c.input<T>(0);
  T *y = c.output<T>(0), *saved = c.output<T>(1);
  const auto scale_by_power = simd<PowerKernels<T>>().scale_by_power;
  for_each_block<T>(lrn, [&](const Block<T>& block) {
    const T* scale = block.compute_scale(x);
    block.each_run([&](int64_t at, int64_t i, int64_t count) {
      scale_by_power(y + at, x + at, scale + i, static_cast<T>(-lrn.beta), count);
      if (saved) std::copy_n(scale + i, count, saved + at);
    });
  });
}

void lrn_args(Schema& schema) {
  schema.required_arg("size", ArgType::Int, "Channels in a window. An even one has more after.")
      .arg("alpha", 0.0, "Weight of the mean square.")
      .arg("beta", 0.0, "Exponent of the scale.")
      .arg("bias", 1.0, "Added to the scale.")
      .with(order_arg);
}

OPREG_OPERATOR(LRN)
    .doc(
        "Local response normalization: Y = X / scale^beta, where scale is bias + alpha / size "
        "times "
        "the sum of X^2 over `size` neighbouring channels.")
    .input("X", kFloats, "[N, C, ...] or [N, ..., C], by `order`.")
    .output("Y", "Shaped like X.")
    .optional_output("scale", "Shaped like X. No gradient flows through it.")
    .with(lrn_args)
    .trait(traits::kOrdered)
    .plan(plan_lrn)
    .cpu(OPREG_SUMMING(run_lrn, window_size))
    .gradient("LRNGradient", {"X", "Y", "dY"}, {"dX"});

Lrn plan_lrn_gradient(PlanContext& c) {
  c.expect_same_shape(1, 0);
  c.expect_same_shape(2, 0);
  return plan_lrn(c);
}

template <class T>
void run_lrn_gradient(RunContext& c, const Lrn& lrn) {
  const T *x = c.input<T>(0), *y = c.input<T>(1), *dy = c.input<T>(2);
  T* dx = c.output<T>(0);
  const auto scale_by_power = simd<PowerKernels<T>>().scale_by_power;
  const auto weight = static_cast<T>(2 * lrn.alpha * lrn.beta);
  for_each_block<T>(lrn, [&](const Block<T>& block) {
    const T* scale = block.compute_scale(x);
    T* terms = block.terms();
    block.each_run([&](int64_t at, int64_t i, int64_t count) {
      for (int64_t k = 0; k < count; ++k) terms[i + k] = dy[at + k] * y[at + k] / scale[i + k];
    });
    const T* sums = block.spread_terms();
    block.each_run([&](int64_t at, int64_t i, int64_t count) {
      scale_by_power(dx + at, dy + at, scale + i, static_cast<T>(-lrn.beta), count);
      for (int64_t k = 0; k < count; ++k) dx[at + k] -= weight * x[at + k] * sums[i + k];
    });
  });
}

OPREG_OPERATOR(LRNGradient)
    .doc("The gradient of LRN.")
    .input("X", kFloats, "The input of LRN.")
    .input("Y", like("X"), "Its output.")
    .input("dY", like("X"), "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(lrn_args)
    .plan(plan_lrn_gradient)
    .cpu(OPREG_SUMMING(run_lrn_gradient, window_size));

}  // namespace
}  // namespace opreg
