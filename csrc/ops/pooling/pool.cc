#include "core/operator.h"
#include "core/traits.h"
#include "kernels/integer/codes.h"
#include "kernels/math/power.h"
#include "kernels/windows/overlapping_maxima.h"
#include "ops/common/long_sums.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

// A window, and the operator's one argument of its own, if it has one.
struct Pool {
  NdWindow window;
  bool count_include_pad = false;
  double p = 0;
};

// The terms of a window's sum, but for global pooling, which adds in runs; and of its adjoint's.
int64_t gathered(const Pool& pool) {
  const NdWindow& window = pool.window;
  return window.inner.is_global() ? window.sections(&WindowAxis::kernel) : window.taps();
}
int64_t scattered(const Pool& pool) { return pool.window.overlap(); }

Pool read_pool(const PlanContext& c) {
  Pool pool{plan_nd_window(c, c.input(0).shape)};
  if (c.schema().find_parameter("count_include_pad")) {
    pool.count_include_pad = c.bool_arg("count_include_pad");
  }
  if (c.schema().find_parameter("p")) {
    pool.p = c.float_arg("p");
    OPREG_CHECK(pool.p > 0 && std::isfinite(pool.p),
                "argument 'p' must be positive and finite, but is ", pool.p);
  }
  return pool;
}

Shape pooled_shape(const Pool& pool) {
  return output_shape(pool.window, pool.window.inner.channels);
}

Pool plan_pool(PlanContext& c) {
  const Pool pool = read_pool(c);
  c.set_output(0, c.input(0).dtype, pooled_shape(pool));
  return pool;
}

Pool plan_pool_gradient(PlanContext& c) {
  const Pool pool = read_pool(c);
  c.expect_shape(1, pooled_shape(pool));
  c.expect_shape(2, pooled_shape(pool));
  c.set_output(0, c.input(0));
  return pool;
}

template <class T>
void run_max(RunContext& c, const Pool& pool) {
  max_pool(pool.window, c.input<T>(0), c.output<T>(0));
}

template <class T>
void run_max_of_bytes(RunContext& c, const Pool& pool) {
  if (pool.window.inner.channels_last && pool.window.outer.empty()) {
    return max_pool_codes(pool.window.inner, static_cast<const uint8_t*>(c.input(0).raw()),
                          static_cast<uint8_t*>(c.output(0).raw()), std::is_signed_v<T>);
  }
  const Scratch<float> x(c.input(0).size()), y(c.output(0).size());
  std::copy_n(c.input<T>(0), c.input(0).size(), x.data());
  max_pool(pool.window, x.data(), y.data());
  T* result = c.output<T>(0);
  for (int64_t i = 0, size = c.output(0).size(); i < size; ++i) {
    result[i] = static_cast<T>(std::max<float>(y[i], std::numeric_limits<T>::lowest()));
  }
}

template <class T>
void run_max_gradient(RunContext& c, const Pool& pool) {
  const T *x = c.input<T>(0), *y = c.input<T>(1), *dy = c.input<T>(2);
  if (can_collect_at_maxima(pool.window.inner))
    return collect_at_maxima(pool.window.inner, x, y, dy, c.output<T>(0));
  spread_to_maxima(pool.window, x, y, dy, c.output<T>(0));
}

// One over the number of taps that count in each window. A window with none averages to 0.
template <class T>
class Reciprocals : public Scratch<T> {
 public:
  explicit Reciprocals(const Pool& pool) : Scratch<T>(pool.window.output_pixels()) {
    const auto count = [&](const WindowAxis& a, int64_t o) {
      const Interval taps =
          pool.count_include_pad
              ? steps_inside(o * a.stride, a.dilation, a.kernel, a.pad_begin + a.input + a.pad_end)
              : a.taps_of(o);
      return static_cast<T>(taps.size());
    };
    const WindowAxis& w = pool.window.inner.width;
    const Scratch<T> columns(w.output);
    for (int64_t ow = 0; ow < w.output; ++ow) columns[ow] = count(w, ow);
    for (int64_t row = 0, end = pool.window.output_pixels() / w.output; row < end; ++row) {
      T rows = 1;
      int64_t rest = row;
      for (int i = pool.window.rank() - 2; i >= 0; --i) {
        const WindowAxis& a = pool.window.axis(i);
        rows *= count(a, rest % a.output);
        rest /= a.output;
      }
      T* to = this->data() + row * w.output;
      for (int64_t ow = 0; ow < w.output; ++ow) to[ow] = 1 / std::max<T>(rows * columns[ow], 1);
    }
  }
};

template <class T>
void run_average(RunContext& c, const Pool& pool) {
  if (c.output(0).size() == 0) return;
  sum_pool(pool.window, c.input<T>(0), Reciprocals<T>(pool).data(), c.output<T>(0));
}

template <class T>
void run_average_gradient(RunContext& c, const Pool& pool) {
  if (c.output(0).size() == 0) return;
  spread(pool.window, c.input<T>(2), Reciprocals<T>(pool).data(), c.output<T>(0));
}

template <class T>
void run_sum(RunContext& c, const Pool& pool) {
  sum_pool<T>(pool.window, c.input<T>(0), nullptr, c.output<T>(0));
}

template <class T>
void run_sum_gradient(RunContext& c, const Pool& pool) {
  spread<T>(pool.window, c.input<T>(2), nullptr, c.output<T>(0));
}

// y = factor * |base|^exponent, or with `odd`, that times the sign of `base`.
template <class T>
void scale_by_power(T* y, const T* factor, const T* base, double exponent, int64_t count,
                    bool odd = false) {
  parallel_for(count, grain_for(4), [&](int64_t begin, int64_t end) {
    simd<PowerKernels<T>>().scale_by_power(y + begin, factor ? factor + begin : nullptr,
                                           base + begin, static_cast<T>(exponent), end - begin);
    if (!odd) return;
    for (int64_t i = begin; i < end; ++i) {
      const T value = y[i] * std::copysign(T{1}, base[i]);
      y[i] = base[i] == 0 ? 0 : value;
    }
  });
}

template <class T>
void run_lp(RunContext& c, const Pool& pool) {
  const Scratch<T> powers(c.input(0).size());
  T* y = c.output<T>(0);
  scale_by_power<T>(powers.data(), nullptr, c.input<T>(0), pool.p, c.input(0).size());
  sum_pool<T>(pool.window, powers.data(), nullptr, y);
  scale_by_power<T>(y, nullptr, y, 1 / pool.p, c.output(0).size());
}

// dx = sign(x) |x|^(p - 1) times the sum of dy y^(1 - p), and 0 where x or y is.
template <class T>
void run_lp_gradient(RunContext& c, const Pool& pool) {
  const Scratch<T> shares(c.input(1).size());
  T* dx = c.output<T>(0);
  scale_by_power(shares.data(), c.input<T>(2), c.input<T>(1), 1 - pool.p, c.input(1).size(), true);
  spread<T>(pool.window, shares.data(), nullptr, dx);
  scale_by_power(dx, dx, c.input<T>(0), pool.p - 1, c.input(0).size(), true);
}

struct Declared {
  Schema &forward, &gradient;
};

Declared declare_pool(const std::string& name, std::string_view doc, DTypes types,
                      void (*args)(Schema&)) {
  return {
      declare(name)
          .doc(doc)
          .input("X", types,
                 "Images with any number of spatial axes: [N, C, ...] or [N, ..., C], by `order`.")
          .output("Y", "One pixel for each window.")
          .with(args)
          .trait(traits::kOrdered)
          .plan(plan_pool)
          .gradient(name + "Gradient", {"X", "Y", "dY"}, {"dX"}),
      declare(name + "Gradient")
          .doc("The gradient of " + name + ".")
          .input("X", kFloats, "The input of " + name + ".")
          .input("Y", like("X"), "Its output.")
          .input("dY", like("X"), "The gradient of Y.")
          .output("dX", "The gradient of X.")
          .with(args)
          .plan(plan_pool_gradient)};
}

void average_args(Schema& schema) {
  schema.with(pooling_window_args)
      .arg(
          "count_include_pad", 0,
          "Count the padding as zeros. What a partial window has beyond the padding never counts.");
}

void lp_args(Schema& schema) {
  schema.with(pooling_window_args).arg("p", 2.0, "The order of the norm.");
}

OPREG_DECLARATIONS {
  for (const std::string suffix : {"", "1D", "2D", "3D"}) {
    const Declared max = declare_pool(
        "MaxPool" + suffix,
        suffix.empty() ? "The largest value in each window, or NaN if it has one. Padding never "
                         "wins. Where values tie, each gets the whole gradient."
                       : "Another name for MaxPool.",
        kFloats | DType::Int8 | DType::UInt8, pooling_window_args);
    max.forward.cpu(OPREG_EACH(run_max, float, double))
        .cpu(OPREG_EACH(run_max_of_bytes, int8_t, uint8_t));
    max.gradient.cpu(OPREG_SUMMING(run_max_gradient, scattered));

    const Declared average =
        declare_pool("AveragePool" + suffix,
                     suffix.empty() ? "The mean of each window." : "Another name for AveragePool.",
                     kFloats, average_args);
    average.forward.cpu(OPREG_SUMMING(run_average, gathered));
    average.gradient.cpu(OPREG_SUMMING(run_average_gradient, scattered));
  }

  const Declared sum =
      declare_pool("SumPool", "The sum of each window.", kFloats, pooling_window_args);
  sum.forward.cpu(OPREG_SUMMING(run_sum, gathered));
  sum.gradient.cpu(OPREG_SUMMING(run_sum_gradient, scattered));

  const Declared lp = declare_pool("LpPool", "The p-norm of each window.", kFloats, lp_args);
  lp.forward.cpu(OPREG_SUMMING(run_lp, gathered));
  lp.gradient.cpu(OPREG_SUMMING(run_lp_gradient, scattered));
}

Pool plan_sum_at_maxima(PlanContext& c) {
  const Pool pool = plan_pool(c);
  c.expect_shape(1, pooled_shape(pool));
  c.expect_same_shape(2, 0);
  return pool;
}

template <class T>
void run_sum_at_maxima(RunContext& c, const Pool& pool) {
  sum_at_maxima(pool.window, c.input<T>(0), c.input<T>(1), c.input<T>(2), c.output<T>(0));
}

OPREG_OPERATOR(MaxPoolGradientGradient)
    .doc("The gradient of MaxPoolGradient: sums `values` where each window has its maximum.")
    .input("X", kFloats, "The input of MaxPool.")
    .input("Y", like("X"), "Its output.")
    .input("values", like("X"), "Shaped like X.")
    .output("sums", "Shaped like Y.")
    .with(pooling_window_args)
    .plan(plan_sum_at_maxima)
    .cpu(OPREG_EACH(run_sum_at_maxima, float, double))
    .gradient("MaxPoolGradient", {"X", "Y", "dsums"}, {"dvalues"});

void unpool_args(Schema& schema) {
  schema.with(transposed_window_args)
      .arg("cover_all", 0,
           "Undo pooling that had `cover_all`: without `output_shape`, each axis of the result is "
           "stride - 1 shorter.");
}

Pool plan_unpool_window(const PlanContext& c) {
  Pool pool{plan_transposed_window(c, c.input(0).shape)};
  if (!c.bool_arg("cover_all") || !c.ints_arg("output_shape").empty()) return pool;
  for (int i = 0; i < pool.window.rank(); ++i) {
    WindowAxis& a = pool.window.axis(i);
    a.input -= a.stride - 1;
    OPREG_CHECK(a.input > 0, "with 'cover_all', the result would have size ", a.input,
                " on spatial axis ", i);
  }
  return pool;
}

Pool plan_unpool(PlanContext& c) {
  const Pool pool = plan_unpool_window(c);
  c.set_output(0, c.input(0).dtype, input_shape(pool.window, pool.window.inner.channels));
  return pool;
}

template <class T>
void run_unpool(RunContext& c, const Pool& pool) {
  spread<T>(pool.window, c.input<T>(0), nullptr, c.output<T>(0));
}

OPREG_OPERATOR(Unpool)
    .doc("Copies each pixel over its window, and adds where windows overlap.")
    .input("X", kFloats,
           "Images with any number of spatial axes: [N, C, ...] or [N, ..., C], by `order`.")
    .output("Y", "Images of the size that ConvTranspose would give.")
    .with(unpool_args)
    .plan(plan_unpool)
    .cpu(OPREG_SUMMING(run_unpool, scattered))
    .gradient("UnpoolGradient", {"X", "dY"}, {"dX"});

Pool plan_unpool_gradient(PlanContext& c) {
  const Pool pool = plan_unpool_window(c);
  c.expect_shape(1, input_shape(pool.window, pool.window.inner.channels));
  c.set_output(0, c.input(0));
  return pool;
}

template <class T>
void run_unpool_gradient(RunContext& c, const Pool& pool) {
  sum_pool<T>(pool.window, c.input<T>(1), nullptr, c.output<T>(0));
}

OPREG_OPERATOR(UnpoolGradient)
    .doc("The gradient of Unpool.")
    .input("X", kFloats, "The input of Unpool. Only its shape is used.")
    .input("dY", like("X"), "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(unpool_args)
    .plan(plan_unpool_gradient)
    .cpu(OPREG_SUMMING(run_unpool_gradient, gathered))
    .gradient("Unpool", {"ddX"}, {"ddY"});

}  // namespace
}  // namespace opreg
