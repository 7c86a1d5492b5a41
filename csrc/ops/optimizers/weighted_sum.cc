// Sums of tensors times scalars, which is how Caffe2's nets spell gradient descent.
#include <numeric>

#include "core/traits.h"
#include "ops/optimizers/rows.h"
#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

constexpr int64_t kTile = 1024;

// Inputs from `first` on are pairs of a tensor and its weight. Says how many pairs.
int check_pairs(const PlanContext& c, int first) {
  const int count = c.num_inputs() - first;
  OPREG_CHECK(count % 2 == 0, "each tensor needs a weight, but the last of the ", c.num_inputs(),
              " inputs has none");
  for (int i = first; i < c.num_inputs(); i += 2) c.expect_size(i + 1, 1);
  return count / 2;
}

void expect_terms_like(const PlanContext& c, int first, int model) {
  for (int i = first; i < c.num_inputs(); i += 2) {
    c.expect_same_shape(i, model);
    OPREG_CHECK(c.input(i).dtype == c.input(model).dtype, c.input_name(i), " must be ",
                c.input(model).dtype, " like ", c.input_name(model), ", got ", c.input(i).dtype);
  }
}

int plan_weighted_sum(PlanContext& c) {
  const int terms = check_pairs(c, 0);
  expect_terms_like(c, 2, 0);
  c.set_output(0, c.input(0));
  return terms;
}

template <class T>
void run_weighted_sum(RunContext& c, const int& terms) {
  const Scratch<T> weights(terms);
  for (int k = 0; k < terms; ++k) weights[k] = static_cast<T>(c.scalar(2 * k + 1));
  T* y = c.output<T>(0);
  parallel_for(c.input(0).size(), grain_for(terms), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kTile) {
      const int64_t stop = std::min(at + kTile, end);
      const T* sum = c.input<T>(0);
      T gain = weights[0];
      if (terms == 1) {
        for (int64_t i = at; i < stop; ++i) y[i] = gain * sum[i];
      }
      for (int k = 1; k < terms; ++k, sum = y, gain = 1) {
        const T* x = c.input<T>(2 * k);
        const T weight = weights[k];
        for (int64_t i = at; i < stop; ++i) y[i] = gain * sum[i] + weight * x[i];
      }
    }
  });
}

OPREG_OPERATOR(WeightedSum)
    .doc("The sum of tensors of one shape and type, each times its own weight.")
    .variadic_input("terms", kFloats, "X0, w0, X1, w1 and so on. Each weight is one number.", 2)
    .output("Y", "The sum.")
    .arg("grad_on_w", 0, "Whether the weights get gradients.")
    .allow_in_place("terms", "Y")
    .plan(plan_weighted_sum)
    .cpu(OPREG_EACH(run_weighted_sum, float, double));

int plan_weighted_sum_gradient(PlanContext& c) {
  const int terms = check_pairs(c, 1), outputs = c.bool_arg("grad_on_w") ? 2 * terms : terms;
  expect_terms_like(c, 1, 0);
  OPREG_CHECK(c.num_outputs() == outputs, "expected ", outputs, " outputs, got ", c.num_outputs());
  for (int j = 0; j < outputs; ++j) {
    c.set_output(j, c.input(j < terms ? 1 + 2 * j : 2 + 2 * (j - terms)));
  }
  return terms;
}

template <class T>
double dot(const T* a, const T* b, int64_t size) {
  const int64_t tiles = ceil_div(size, kTile);
  const Scratch<double> sums(tiles);
  parallel_for(tiles, grain_for(2 * kTile), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      double sum = 0;
      for (int64_t i = tile * kTile; i < std::min(size, (tile + 1) * kTile); ++i)
        sum += a[i] * b[i];
      sums[tile] = sum;
    }
  });
  return std::accumulate(sums.data(), sums.data() + tiles, 0.0);
}

template <class T>
void run_weighted_sum_gradient(RunContext& c, const int& terms) {
  const T* dy = c.input<T>(0);
  const int64_t size = c.input(0).size();
  for (int k = 0; k < terms; ++k) {
    const auto weight = static_cast<T>(c.scalar(2 + 2 * k));
    T* dx = c.output<T>(k);
    parallel_for(dx ? size : 0, grain_for(1), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) dx[i] = weight * dy[i];
    });
    if (c.has_output(terms + k))
      write_scalar(c.output(terms + k), dot(dy, c.input<T>(1 + 2 * k), size));
  }
}

OPREG_OPERATOR(WeightedSumGradient)
    .doc("The gradient of WeightedSum.")
    .input("dY", kFloats, "The gradient of the sum.")
    .variadic_input("terms", kFloats, "The inputs of WeightedSum.", 2)
    .variadic_output("gradients", "Those of the tensors; then, with `grad_on_w`, of the weights.")
    .arg("grad_on_w", 0, "As in WeightedSum.")
    .trait(traits::kGradientOf, "WeightedSum")
    .plan(plan_weighted_sum_gradient)
    .cpu(OPREG_EACH(run_weighted_sum_gradient, float, double));

int plan_scatter(PlanContext& c) {
  c.expect_size(1, 1);
  const int terms = check_pairs(c, 3);
  for (int k = 0; k < terms; ++k) expect_row_per_index(c, 3 + 2 * k, 0, 2);
  c.set_output(0, c.input(0));
  return terms;
}

template <class T>
void run_scatter(RunContext& c, const int& terms) {
  Tensor& table = c.output(0);
  const int64_t width = table.shape().product_from(1);
  const Walk walk = Walk::over_indices(c.checked_indices(2, table.shape()[0]), width);
  if (const auto gain = static_cast<T>(c.scalar(1)); gain != 1) {
    for_each_batch(walk, [&](const Batch& batch) {
      edit_rows<T>(table, batch, [=](T* row, const Visit&) {
        for (int64_t i = 0; i < width; ++i) row[i] *= gain;
      });
    });
  }
  for (int k = 0; k < terms; ++k) {
    const auto weight = static_cast<T>(c.scalar(4 + 2 * k));
    for_each_batch(walk, [&](const Batch& batch) {
      const RowConverter<T> slices(rows_of(c.input(3 + 2 * k), width));
      edit_rows<T>(table, batch, [&slices, weight, width](T* row, const Visit& visit) {
        const T* x = slices.read(visit.source);
        for (int64_t i = 0; i < width; ++i) row[i] += weight * x[i];
      });
    });
  }
}

OPREG_OPERATOR(ScatterWeightedSum)
    .doc(
        "Scales the indexed rows of a table, then adds weighted slices to them, all in place. A "
        "row that comes twice is scaled twice.")
    .input("X_0", kFloats, "The table.")
    .input("Weight_0", kFloats, "One number that multiplies the indexed rows.")
    .input("INDICES", kIndices, "The rows.")
    .variadic_input("terms", kFloats, "X_1, Weight_1 and so on. Each X has a row for each index.",
                    2)
    .output("Y", "The table.")
    .require_in_place("X_0", "Y")
    .plan(plan_scatter)
    .cpu(OPREG_BY_ROWS(run_scatter))
    .not_differentiable();

}  // namespace
}  // namespace opreg::optimizers
