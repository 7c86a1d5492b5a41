// Distances and similarities between rows, regression losses, and the mean of a loss.
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/loss/loss.h"

namespace opreg {
namespace {

RowLoss mean_of_all(Term term, int64_t count) {
  return {term, 1, count, 1 / static_cast<double>(count)};
}

RowLoss plan_average(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  if (c.has_input(1)) c.expect_size(1, 1);
  c.set_output(0, x.dtype, c.has_input(1) ? x.shape : Shape{});
  return mean_of_all(Term::First, x.size());
}

template <class T>
void run_average(RunContext& c, const RowLoss& loss) {
  row_loss(loss, c.output<T>(0), c.input<T>(0), c.input<T>(0));
}

template <class T>
void run_average_gradient(RunContext& c, const RowLoss& loss) {
  row_loss_gradient(loss, c.output<T>(0), c.input<T>(1), c.input<T>(0), c.input<T>(0));
}

OPREG_OPERATOR(AveragedLoss)
    .doc("The mean of all elements, or 0 if there are none.")
    .input("X", kFloats, "Losses.")
    .output("Y", "A scalar.")
    .trait(traits::kAlong, "all")
    .trait(traits::kStatistic, "mean")
    .plan(plan_average)
    .cpu(OPREG_EACH(run_average, float, double))
    .gradient("AveragedLossGradient", {"X", "dY"}, {"dX"});

OPREG_OPERATOR(AveragedLossGradient)
    .doc("The gradient of AveragedLoss.")
    .input("X", kFloats, "Gives the shape.")
    .input("dY", like("X"), "The gradient of the mean.")
    .output("dX", "The gradient of X.")
    .plan(plan_average)
    .cpu(OPREG_EACH(run_average_gradient, float, double));

// Sets the outputs of an operator on (X, Y), or of its gradient, which has a third input.
RowLoss plan_pair(PlanContext& c, const RowLoss& loss, const Shape& result) {
  c.expect_same_shape(1, 0);
  if (c.has_input(2)) {
    c.expect_size(2, loss.rows);
    c.set_output(0, c.input(0));
    c.set_output(1, c.input(0));
  } else {
    c.set_output(0, c.input(0).dtype, result);
  }
  return loss;
}

template <Term kTerm>
RowLoss plan_distance(PlanContext& c) {
  const Shape& shape = c.input(0).shape;
  const int first = shape.rank() > 0;
  const int64_t rows = shape.product(0, first);
  return plan_pair(c, {kTerm, rows, shape.product_from(first)}, {rows});
}

RowLoss plan_regression(PlanContext& c, Term term) {
  const TensorInfo& x = c.input(0);
  switch (c.choice_arg("reduction", {"mean", "sum", "none"})) {
    case 0: return plan_pair(c, mean_of_all(term, x.size()), {});
    case 1: return plan_pair(c, {term, 1, x.size()}, {});
    default: return plan_pair(c, {term, x.size(), 1}, x.shape);
  }
}

RowLoss plan_squared_error(PlanContext& c) {
  RowLoss loss = plan_regression(c, Term::HalfSquare);
  loss.factor *= 2;
  return loss;
}

RowLoss plan_huber(PlanContext& c) {
  RowLoss loss = plan_regression(c, Term::Huber);
  loss.delta = c.float_arg("delta");
  OPREG_CHECK(loss.delta > 0, "delta must be positive, got ", loss.delta);
  return loss;
}

template <class T>
void run_pair(RunContext& c, const RowLoss& loss) {
  row_loss(loss, c.output<T>(0), c.input<T>(0), c.input<T>(1));
}

template <class T>
void run_pair_gradient(RunContext& c, const RowLoss& loss) {
  for (const int i : {0, 1}) {
    if (!c.has_output(i)) continue;
    row_loss_gradient(loss, c.output<T>(i), c.input<T>(2), c.input<T>(i), c.input<T>(1 - i));
  }
}

// Each row's X.Y and squared norms, the last raised to a floor.
template <class T>
struct RowProducts {
  static constexpr double kLeastSquare = 1e-12;
  Scratch<T> xy, xx, yy;

  RowProducts(const RowLoss& rows, const T* x, const T* y)
      : xy(rows.rows), xx(rows.rows), yy(rows.rows) {
    row_loss(rows, xy.data(), x, y);
    row_loss(rows, xx.data(), x, x);
    row_loss(rows, yy.data(), y, y);
  }
  double square(int input, int64_t row) const {
    return std::max<double>((input == 0 ? xx : yy)[row], kLeastSquare);
  }
  double norms(int64_t row) const { return std::sqrt(square(0, row)) * std::sqrt(square(1, row)); }
};

template <class T>
void run_cosine(RunContext& c, const RowLoss& rows) {
  const RowProducts<T> products(rows, c.input<T>(0), c.input<T>(1));
  T* z = c.output<T>(0);
  for (int64_t i = 0; i < rows.rows; ++i) z[i] = static_cast<T>(products.xy[i] / products.norms(i));
}

template <class T>
void run_cosine_gradient(RunContext& c, const RowLoss& rows) {
  const RowProducts<T> products(rows, c.input<T>(0), c.input<T>(1));
  const T* dz = c.input<T>(2);
  for (const int input : {0, 1}) {
    if (!c.has_output(input)) continue;
    const T *own = c.input<T>(input), *other = c.input<T>(1 - input);
    T* gradient = c.output<T>(input);
    parallel_for(rows.rows, grain_for(2 * rows.width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto scale = static_cast<T>(dz[row] / products.norms(row));
        const auto along = static_cast<T>(products.xy[row] / products.square(input, row));
        for (int64_t i = row * rows.width; i < (row + 1) * rows.width; ++i) {
          gradient[i] = scale * (other[i] - along * own[i]);
        }
      }
    });
  }
}

struct Pair {
  Schema &forward, &gradient;

  Pair(const std::string& name, const char* doc, const char* result, RowLoss (*plan)(PlanContext&))
      : forward(declare(name)), gradient(declare(name + "Gradient")) {
    for (Schema* s : {&forward, &gradient}) {
      s->input("X", kFloats, "The first operand.")
          .input("Y", like("X"), "The second, shaped like X.")
          .plan(plan);
    }
    forward.doc(doc)
        .output("Z", result)
        .gradient(name + "Gradient", {"X", "Y", "dZ"}, {"dX", "dY"});
    gradient.doc("The gradient of " + name + ".")
        .input("dZ", like("X"), "The gradient of the result.")
        .output("dX", "The gradient of X.")
        .optional_output("dY", "The gradient of Y.");
  }

  const Pair& sums_terms() const {
    forward.cpu(OPREG_EACH(run_pair, float, double));
    gradient.cpu(OPREG_EACH(run_pair_gradient, float, double));
    return *this;
  }

  const Pair& reduces() const {
    forward.trait(traits::kAlong, "all").trait(traits::kStatistic, "mean");
    return arg("reduction", "mean", "\"mean\" or \"sum\" over all elements, or \"none\".");
  }

  template <class Value>
  const Pair& arg(const char* name, Value fallback, const char* doc) const {
    for (Schema* s : {&forward, &gradient}) s->arg(name, fallback, doc);
    return *this;
  }
};

OPREG_DECLARATIONS {
  const char* by_row = "One value for each row, that is, each index along the first dimension.";
  Pair("SquaredL2Distance", "Half the squared Euclidean distance between the rows of X and Y.",
       by_row, plan_distance<Term::HalfSquare>)
      .sums_terms();
  Pair("L1Distance", "The sum of absolute differences between the rows of X and Y.", by_row,
       plan_distance<Term::Absolute>)
      .sums_terms();
  Pair("DotProduct", "The dot product of each row of X with the same row of Y.", by_row,
       plan_distance<Term::Product>)
      .sums_terms();

  const Pair cosine("CosineSimilarity",
                    "The cosine of the angle between the rows of X and Y. Norms below 1e-6 count "
                    "as 1e-6.",
                    by_row, plan_distance<Term::Product>);
  cosine.forward.cpu(OPREG_EACH(run_cosine, float, double));
  cosine.gradient.cpu(OPREG_EACH(run_cosine_gradient, float, double));

  const char* reduced = "A scalar, or shaped like X if `reduction` is \"none\".";
  Pair("MSELoss", "The squared error, (X - Y)^2.", reduced, plan_squared_error)
      .sums_terms()
      .reduces();
  Pair("HuberLoss", "(X - Y)^2 / 2 where |X - Y| <= delta, else delta (|X - Y| - delta / 2).",
       reduced, plan_huber)
      .sums_terms()
      .arg("delta", 1.0, "The error at which the loss turns linear.")
      .reduces();
}

}  // namespace
}  // namespace opreg
