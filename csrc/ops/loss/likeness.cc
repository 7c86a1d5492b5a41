// How alike two probabilities are, or two vectors of different lengths.
#include "ops/common/row_writer.h"

namespace opreg {
namespace {

constexpr double kLeast = 1e-20;

double entropy(double p) {
  return p < kLeast || 1 - p < kLeast ? 0 : -p * std::log(p) - (1 - p) * std::log1p(-p);
}

double logit(double p) { return std::log(std::max(p, kLeast) / std::max(1 - p, kLeast)); }

void plan_divergence(PlanContext& c) {
  const int p = c.num_inputs() - 2;
  for (int i = 0; i < c.num_inputs(); ++i) c.expect_size(i, c.input(p).size());
  c.set_output(0, c.input(p));
}

template <class T>
void run_divergence(RunContext& c) {
  const T *p = c.input<T>(0), *q = c.input<T>(1);
  std::transform(p, p + c.output(0).size(), q, c.output<T>(0), [](double a, double b) {
    return entropy((a + b) / 2) - (entropy(a) + entropy(b)) / 2;
  });
}

template <class T>
void run_divergence_gradient(RunContext& c) {
  const T *dloss = c.input<T>(0), *p = c.input<T>(1), *q = c.input<T>(2);
  T* dp = c.output<T>(0);
  for (int64_t i = 0; i < c.output(0).size(); ++i) {
    dp[i] = dloss[i] * (logit(p[i]) - logit((double{p[i]} + q[i]) / 2)) / 2;
  }
}

OPREG_OPERATOR(BernoulliJSD)
    .doc("The Jensen-Shannon divergence of two Bernoulli distributions, element by element.")
    .input("p", kFloats, "Predicted probabilities.")
    .input("q", like("p"), "Target probabilities, which get no gradient.")
    .output("loss", "Shaped like p.")
    .plan(plan_divergence)
    .cpu(OPREG_EACH(run_divergence, float, double))
    .gradient("BernoulliJSDGradient", {"dloss", "p", "q"}, {"dp"});

OPREG_OPERATOR(BernoulliJSDGradient)
    .doc("The gradient of BernoulliJSD.")
    .input("dloss", kFloats, "The gradient of the loss.")
    .input("p", like("dloss"), "Predicted probabilities.")
    .input("q", like("dloss"), "Target probabilities.")
    .output("dp", "Shaped like p.")
    .plan(plan_divergence)
    .cpu(OPREG_EACH(run_divergence_gradient, float, double));

struct Uneven {
  int longer;  // Which input.
  int64_t rows, long_width, short_width;
  int64_t covered;  // How much of the longer row meets the shorter, or copies of it.
  double pad;
};

template <bool Gradient>
Uneven plan_uneven(PlanContext& c) {
  const Shape &x = c.expect_rank(0, 1, 2).shape, &y = c.expect_rank(1, x.rank()).shape;
  c.expect_shape(1, y.with(0, x[0]));
  const int longer = y.product_from(1) > x.product_from(1);
  const int64_t most = c.input(longer).shape.product_from(1);
  const int64_t least = c.input(!longer).shape.product_from(1);
  const bool replicate = c.bool_arg("replicate");
  OPREG_CHECK(!replicate || most == least || (least > 0 && most % least == 0),
              "with 'replicate', one width must divide the other, got ", least, " and ", most);
  if (Gradient) {
    c.expect_size(2, x[0]);
    for (const int j : {0, 1}) c.set_output(j, c.input(j));
  } else {
    c.set_output(0, c.input(0).dtype, {x[0]});
  }
  return {longer, x[0], most, least, replicate ? most : least, c.float_arg("pad_value")};
}

template <class T>
void run_uneven(RunContext& c, const Uneven& p) {
  for_each_part(c.input(p.longer).size() ? c.input(p.longer) : c.output(0), p.rows, [&](int64_t r) {
    const T* a = c.input<T>(p.longer) + r * p.long_width;
    const T* b = c.input<T>(!p.longer) + r * p.short_width;
    double sum = 0;
    for (int64_t at = 0; at < p.covered; at += p.short_width) {
      for (int64_t i = 0; i < p.short_width; ++i) sum += a[at + i] * b[i];
    }
    for (int64_t i = p.covered; i < p.long_width; ++i) sum += a[i] * p.pad;
    c.output<T>(0)[r] = sum;
  });
}

template <class T>
void run_uneven_gradient(RunContext& c, const Uneven& p) {
  for_each_part(c.output(p.longer), p.rows, [&](int64_t r) {
    const T *a = c.input<T>(p.longer) + r * p.long_width, dz = c.input<T>(2)[r];
    const T* b = c.input<T>(!p.longer) + r * p.short_width;
    T* da = c.output<T>(p.longer) + r * p.long_width;
    T* db = c.output<T>(!p.longer) + r * p.short_width;
    for (int64_t i = 0; i < p.short_width; ++i) {
      double sum = 0;
      for (int64_t at = i; at < p.covered; at += p.short_width) {
        sum += a[at];
        da[at] = dz * b[i];
      }
      db[i] = dz * sum;
    }
    std::fill(da + p.covered, da + p.long_width, T(dz * p.pad));
  });
}

void uneven(Schema& schema) {
  schema.input("X", kFloats, "A matrix, or a vector that counts as one column.")
      .input("Y", like("X"), "As many rows, of any width.")
      .arg("pad_value", 0.0, "What the narrower rows are extended with.")
      .arg("replicate", 0, "Whether they are repeated instead.");
}

OPREG_OPERATOR(DotProductWithPadding)
    .doc("DotProduct for rows of different widths.")
    .with(uneven)
    .output("Z", "One value for each row.")
    .plan(plan_uneven<false>)
    .cpu(OPREG_EACH(run_uneven, float, double))
    .gradient("DotProductWithPaddingGradient", {"X", "Y", "dZ"}, {"dX", "dY"});

OPREG_OPERATOR(DotProductWithPaddingGradient)
    .doc("The gradient of DotProductWithPadding.")
    .with(uneven)
    .input("dZ", like("X"), "The gradient of Z.")
    .output("dX", "Shaped like X.")
    .output("dY", "Shaped like Y.")
    .plan(plan_uneven<true>)
    .cpu(OPREG_EACH(run_uneven_gradient, float, double));

}  // namespace
}  // namespace opreg
