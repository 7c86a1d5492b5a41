// Mapping each column of a batch through a curve of its own.
#include "kernels/elementwise/function.h"
#include "ops/common/sorted.h"
#include "ops/embeddings/segments.h"
#include "ops/features/columns.h"

namespace opreg {
namespace {

void plan_box_cox(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 1);
  for (const int i : {1, 2}) c.expect_size(i, x.shape.product_from(1));
  c.set_output(0, x);
}

// As expm1(power * log(base)) / power, which keeps its digits for small powers.
template <class T>
void run_box_cox(RunContext& c) {
  const int64_t width = c.input(1).size();
  if (c.output(0).size() == 0) return;
  const Loop log = on_floats<fn::Log>(dtype_of<T>), expm1 = on_floats<fn::Expm1>(dtype_of<T>);
  const T *powers = c.input<T>(1), *shifts = c.input<T>(2);
  const int64_t block = std::max<int64_t>(1024 / width, 1);
  parallel_for(c.input(0).shape()[0], grain_for(8 * width), [&](int64_t first, int64_t last) {
    const Scratch<T> room(block * width);
    T* __restrict raised = room.data();
    for (int64_t row = first; row < last; row += block) {
      const int64_t size = std::min(block, last - row) * width;
      const T* x = c.input<T>(0) + row * width;
      T* y = c.output<T>(0) + row * width;
      const auto each = [&](const auto& step) {
        for (int64_t at = 0; at < size; at += width) {
          for (int64_t j = 0; j < width; ++j) step(at + j, j);
        }
      };
      each([&](int64_t i, int64_t j) { raised[i] = std::max(x[i] + shifts[j], T(1e-6)); });
      log.run(y, raised, nullptr, nullptr, size, {});
      each([&](int64_t i, int64_t j) { raised[i] = y[i] * powers[j]; });
      expm1.run(raised, raised, nullptr, nullptr, size, {});
      each([&](int64_t i, int64_t j) { raised[i] /= powers[j] + T(powers[j] == 0); });
      each([&](int64_t i, int64_t j) {
        const T logarithm = y[i], transformed = raised[i];
        y[i] = powers[j] == 0 ? logarithm : transformed;
      });
    }
  });
}

OPREG_OPERATOR(BatchBoxCox)
    .doc(
        "The Box-Cox transform of each column: with `base = max(X + lambda2, 1e-6)`, it is "
        "`(base ** lambda1 - 1) / lambda1`, or `log(base)` where lambda1 is 0.")
    .input("X", kFloats, "[examples, ...].")
    .input("lambda1", like("X"), "Each column's power.")
    .input("lambda2", like("X"), "Each column's shift.")
    .output("Y", "Shaped like X.")
    .ignore_args({"naive", "min_block_size"})
    .allow_in_place("X", "Y")
    .plan(plan_box_cox)
    .cpu(OPREG_EACH(run_box_cox, float, double))
    .not_differentiable();

// Each column's cumulative distribution, which may jump at a value: from `lower` to `upper`, by way
// of `exact`.
template <class V>
struct Distributions {
  Ints starts;
  std::vector<V> values, exact, lower, upper;
};

template <class T, class V>
void find_percentiles(RunContext& c, const Distributions<V>& d) {
  const int64_t columns = c.input(0).shape()[1];
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  for_each_cell(c.input(0).shape()[0], columns, [&](int64_t row, int64_t j) {
    const T value = x[row * columns + j];
    const int64_t first = d.starts[j], end = d.starts[j + 1];
    const int64_t k = first + rank_among(&d.values[first], end - first, value);
    T& percentile = y[row * columns + j];
    if (k == end) {
      percentile = std::isnan(value) ? value : 1;
    } else if (d.values[k] == value || k == first) {
      percentile = d.values[k] == value ? d.exact[k] : 0;
    } else {
      const T share = (value - d.values[k - 1]) / (T(d.values[k]) - d.values[k - 1]);
      percentile = d.upper[k - 1] + share * (T(d.lower[k]) - d.upper[k - 1]);
    }
  });
}

void plan_percentile(PlanContext& c) {
  c.expect_size(2, c.expect_rank(0, 2).shape[1]);
  c.expect_shape(1, {c.expect_rank(1, 2).shape[0], 2});
  c.set_output(0, c.input(0));
}

template <class T>
void run_percentile(RunContext& c) {
  const int64_t count = c.input(1).shape()[0];
  Distributions<T> d;
  d.starts = table_starts(c.indices(2), count, 1, c.input_name(2));
  for (int64_t k = 0; k < count; ++k) {
    d.values.push_back(c.input<T>(1)[2 * k]);
    d.exact.push_back(c.input<T>(1)[2 * k + 1]);
  }
  d.lower = d.upper = d.exact;
  check_tables_sorted(d.values.data(), d.starts, "the values in " + c.input_name(1));
  find_percentiles<T>(c, d);
}

OPREG_OPERATOR(Percentile)
    .doc(
        "Interpolates each element's percentile in a table for its column. It is 0 below the "
        "table and 1 above it.")
    .input("X", kFloats, "[examples, columns].")
    .input("value_to_pct", like("X"), "Pairs of a value and its percentile, column after column.")
    .input("lengths", kIndices, "How many pairs each column has, in rising order of value.")
    .output("percentiles", "Shaped like X.")
    .plan(plan_percentile)
    .cpu(OPREG_EACH(run_percentile, float, double))
    .zero_gradient();

Distributions<float> plan_bisect(PlanContext& c) {
  const Ints& lengths = c.ints_arg("lengths");
  const auto columns = static_cast<int64_t>(lengths.size());
  c.expect_shape(0, {c.expect_rank(0, 2).shape[0], columns});
  c.set_output(0, c.input(0));
  const std::vector<float>& values = c.floats_arg("percentile_raw");
  const auto beside_values = [&](const char* name) {
    OPREG_CHECK(c.floats_arg(name).size() == values.size(), "argument '", name, "' must have ",
                values.size(), " elements like 'percentile_raw', got ", c.floats_arg(name).size());
    return c.floats_arg(name);
  };
  const Ints starts =
      table_starts({lengths.data(), columns}, values.size(), 1, "argument 'lengths'");
  check_tables_sorted(values.data(), starts, "argument 'percentile_raw'");
  return {starts, values, beside_values("percentile_mapping"), beside_values("percentile_lower"),
          beside_values("percentile_upper")};
}

template <class T>
constexpr auto& run_bisect = find_percentiles<T, float>;

OPREG_OPERATOR(BisectPercentile)
    .doc("Percentile for distributions with repeated values, whose tables are arguments.")
    .input("X", kFloats, "[examples, columns].")
    .output("percentiles", "Shaped like X.")
    .required_arg("percentile_raw", ArgType::Floats, "Rising values, column after column.")
    .required_arg("percentile_mapping", ArgType::Floats, "The percentile at each.")
    .required_arg("percentile_lower", ArgType::Floats, "The percentile just below each.")
    .required_arg("percentile_upper", ArgType::Floats, "The percentile just above each.")
    .required_arg("lengths", ArgType::Ints, "How many values each column has.")
    .plan(plan_bisect)
    .cpu(OPREG_EACH(run_bisect, float, double))
    .zero_gradient();

struct Pieces {
  Tensor arguments[3];  // Bounds, slopes and intercepts, unless they are inputs.
  Ints starts;          // Of each curve's bounds.
  int64_t count;        // In each curve.
  bool complement;      // The one curve is for column 1, and column 0 gets the rest.
};

Pieces plan_pieces(PlanContext& c) {
  Pieces plan;
  const char* names[] = {"bounds", "slopes", "intercepts"};
  int64_t sizes[3];
  for (int k = 0; k < 3; ++k) {
    OPREG_CHECK(c.has_arg(names[k]) != c.has_input(1 + k), "the ", names[k],
                " must be given once, as an input or as an argument");
    const std::vector<float>& given = c.floats_arg(names[k]);
    sizes[k] = c.has_input(1 + k) ? c.input(1 + k).size() : given.size();
    plan.arguments[k] = Tensor(DType::Float32, {static_cast<int64_t>(given.size())});
    std::copy(given.begin(), given.end(), plan.arguments[k].data<float>());
  }
  const bool binary = c.bool_arg("binary");
  const Shape& x = c.expect_rank(0, 2 - binary, 2).shape;
  const int64_t columns = x.product_from(1), curves = binary ? 1 : columns;
  OPREG_CHECK(!binary || columns == 1 || columns == 2, "with 'binary', ", c.input_name(0),
              " must have one column or two, got shape ", x);
  OPREG_CHECK(curves > 0 && sizes[1] > 0 && sizes[1] % curves == 0 && sizes[2] == sizes[1] &&
                  sizes[0] == sizes[1] + curves,
              "each of the ", curves, " curves needs as many slopes as intercepts, and one more ",
              "bound, got ", sizes[1], ", ", sizes[2], " and ", sizes[0], " in all");
  plan.count = sizes[1] / curves;
  for (int64_t k = 0; k <= curves; ++k) plan.starts.push_back(k * (plan.count + 1));
  plan.complement = binary && columns == 2;
  c.set_output(0, c.input(0));
  return plan;
}

template <class T>
void run_pieces(RunContext& c, const Pieces& plan) {
  Tensor tables[3];
  for (int k = 0; k < 3; ++k) {
    tables[k] =
        segments::as_type(c.has_input(1 + k) ? c.input(1 + k) : plan.arguments[k], dtype_of<T>);
  }
  const T *bounds = tables[0].data<T>(), *slopes = tables[1].data<T>();
  const T *intercepts = tables[2].data<T>(), *x = c.input<T>(0);
  check_tables_sorted(bounds, plan.starts, "the bounds");
  const int64_t columns = c.input(0).shape().product_from(1);
  T* y = c.output<T>(0);
  for_each_cell(c.input(0).shape()[0], columns - plan.complement, [&](int64_t row, int64_t j) {
    const int64_t i = row * columns + j + plan.complement;
    const T *own = bounds + plan.starts[j], value = std::clamp(x[i], own[0], own[plan.count]);
    const int64_t piece = j * plan.count + rank_among(own + 1, plan.count - 1, value);
    y[i] = slopes[piece] * value + intercepts[piece];
    if (plan.complement) y[i - 1] = 1 - y[i];
  });
}

OPREG_OPERATOR(PiecewiseLinearTransform)
    .doc(
        "Maps each column through a piecewise linear curve, which is flat beyond its bounds. "
        "The curves come one after another, and have equally many pieces.")
    .input("X", kFloats, "Predictions, [examples, columns].")
    .optional_input("bounds", kFloats, "In place of the argument.")
    .optional_input("slopes", kFloats, "In place of the argument.")
    .optional_input("intercepts", kFloats, "In place of the argument.")
    .output("Y", "Shaped like X.")
    .optional_arg("bounds", ArgType::Floats, "Where the pieces begin and end, in rising order.")
    .optional_arg("slopes", ArgType::Floats, "Each piece's slope.")
    .optional_arg("intercepts", ArgType::Floats, "Each piece's value at 0.")
    .arg("binary", 0,
         "Whether there is one curve, for a vector or a last column. A column before that gets 1 "
         "minus the result.")
    .ignore_args({"pieces"})
    .plan(plan_pieces)
    .cpu(OPREG_EACH(run_pieces, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
