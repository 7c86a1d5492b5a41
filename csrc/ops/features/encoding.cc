// Turning numbers into categories, and categories into the vectors that a model reads.
#include "kernels/movement/gather_scatter.h"
#include "ops/common/row_writer.h"
#include "ops/common/sorted.h"
#include "ops/features/columns.h"
#include "ops/features/id_positions.h"

namespace opreg {

Ints table_starts(Indices lengths, int64_t total, int64_t least, const std::string& what) {
  Ints starts{0};
  for (int64_t k = 0; k < lengths.size; ++k) {
    OPREG_CHECK(lengths[k] >= least, what, " must be at least ", least, ", but has ", lengths[k],
                " at position ", k);
    starts.push_back(checked_add(starts.back(), lengths[k]));
  }
  OPREG_CHECK(starts.back() == total, what, " must add up to ", total, ", got ", starts.back());
  return starts;
}

namespace {

// With `Buckets`, a column has one more category than it has values.
template <bool Buckets>
void plan_one_hot(PlanContext& c) {
  const TensorInfo& x = c.expect_rank(0, 2);
  c.expect_size(1, x.shape[1]);
  c.set_output(0, x.dtype, {x.shape[0], c.input(2).size() + Buckets * x.shape[1]});
}

template <class T>
void run_one_hot(RunContext& c) {
  const int64_t width = c.input(2).size(), columns = c.input(1).size();
  const Ints starts = table_starts(c.indices(1), width, 0, c.input_name(1));
  const T *x = c.input<T>(0), *values = c.input<T>(2);
  T* hot = c.output<T>(0);
  for_each_cell(c.input(0).shape()[0], columns, [&](int64_t row, int64_t j) {
    const T value = x[row * columns + j];
    T* to = hot + row * width;
    for (int64_t k = starts[j], end = starts[j + 1]; k < end; ++k) to[k] = values[k] == value;
  });
}

OPREG_OPERATOR(BatchOneHot)
    .doc("Encodes each column one-hot over values of its own. Any other value gives zeros.")
    .input("X", kIndices, "[examples, columns].")
    .input("lengths", kIndices, "How many values each column has.")
    .input("values", like("X"), "The values, column after column.")
    .output("Y", "[examples, values], of the same type.")
    .plan(plan_one_hot<false>)
    .cpu(OPREG_EACH(run_one_hot, int32_t, int64_t))
    .zero_gradient();

template <class T>
Ints checked_boundaries(const RunContext& c, int lengths) {
  Ints starts = table_starts(c.indices(lengths), c.input(2).size(), 0, c.input_name(lengths));
  check_tables_sorted(c.input<T>(2), starts, c.input_name(2));
  return starts;
}

template <class T>
void run_bucket_one_hot(RunContext& c) {
  const Ints starts = checked_boundaries<T>(c, 1);
  const int64_t columns = c.input(1).size(), width = c.output(0).shape()[1];
  const T *x = c.input<T>(0), *boundaries = c.input<T>(2);
  T* hot = c.output<T>(0);
  clear_elements(dtype_of<T>, hot, c.output(0).size());
  for_each_cell(c.input(0).shape()[0], columns, [&](int64_t row, int64_t j) {
    const T value = x[row * columns + j], *own = boundaries + starts[j];
    const int64_t count = starts[j + 1] - starts[j], below = rank_among(own, count, value);
    int64_t equal = 0;
    while (below + equal < count && own[below + equal] == value) ++equal;
    hot[row * width + starts[j] + j + below + equal / 2] = 1;
  });
}

constexpr char kBoundariesDoc[] = "The boundaries, column after column, each's in rising order.";

OPREG_OPERATOR(BatchBucketOneHot)
    .doc(
        "Encodes each column one-hot by its bucket. A boundary belongs to the bucket below it, "
        "and one that is given twice is a bucket of its own.")
    .input("X", kFloats, "[examples, columns].")
    .input("lengths", kIndices, "How many boundaries each column has.")
    .input("boundaries", like("X"), kBoundariesDoc)
    .output("Y", "[examples, boundaries + columns].")
    .plan(plan_one_hot<true>)
    .cpu(OPREG_EACH(run_bucket_one_hot, float, double))
    .zero_gradient();

void plan_bucketize(PlanContext& c) {
  c.expect_shape(3, c.expect_rank(1, 1).shape);
  c.set_output(0, DType::Int32, {c.expect_rank(0, 2).shape[0], c.input(1).size()});
}

template <class T>
void run_bucketize(RunContext& c) {
  const int64_t width = c.input(0).shape()[1];
  const Indices columns = c.checked_indices(1, width);
  const Ints starts = checked_boundaries<T>(c, 3);
  const T *x = c.input<T>(0), *boundaries = c.input<T>(2);
  int32_t* buckets = c.output<int32_t>(0);
  for_each_cell(c.input(0).shape()[0], columns.size, [&](int64_t row, int64_t j) {
    buckets[row * columns.size + j] = static_cast<int32_t>(
        rank_among(boundaries + starts[j], starts[j + 1] - starts[j], x[row * width + columns[j]]));
  });
}

OPREG_OPERATOR(BatchBucketize)
    .doc("Bucketize for some columns of a matrix, each with boundaries of its own.")
    .input("X", kFloats, "[examples, columns].")
    .input("indices", kIndices, "The columns to take.")
    .input("boundaries", like("X"), kBoundariesDoc)
    .input("lengths", kIndices, "How many boundaries each of them has.")
    .output("buckets", "int32, [examples, indices].")
    .plan(plan_bucketize)
    .cpu(OPREG_EACH(run_bucketize, float, double))
    .zero_gradient();

struct Digit {
  int64_t column, base;
  IdPositions categories;
};

std::vector<Digit> plan_ngram(PlanContext& c) {
  const Shape& x = c.expect_min_rank(0, 2).shape;
  const Ints &columns = c.ints_arg("col_ids"), &limits = c.ints_arg("categorical_limits");
  const Ints& values = c.ints_arg("vals");
  OPREG_CHECK(columns.size() == limits.size(), "argument 'categorical_limits' must have a count ",
              "for each of the ", columns.size(), " columns in 'col_ids', got ", limits.size());
  const Ints starts = table_starts({limits.data(), static_cast<int64_t>(limits.size())},
                                   values.size(), 1, "argument 'categorical_limits'");
  std::vector<Digit> digits;
  int64_t base = 1;
  for (size_t k = 0; k < columns.size(); base = checked_mul(base, limits[k++])) {
    OPREG_CHECK(columns[k] >= 0 && columns[k] < x.product_from(1), "argument 'col_ids' has ",
                columns[k], ", but ", c.input_name(0), " has shape ", x);
    digits.push_back({columns[k], base, IdPositions({&values[starts[k]], limits[k]})});
  }
  c.set_output(0, DType::Int64, {x[0]});
  return digits;
}

template <class T>
void run_ngram(RunContext& c, const std::vector<Digit>& digits) {
  const int64_t width = c.input(0).shape().product_from(1);
  const T* x = c.input<T>(0);
  int64_t* ids = c.output<int64_t>(0);
  for_each_cell(c.output(0).size(), 1, [&](int64_t row, int64_t) {
    ids[row] = 0;
    for (const Digit& digit : digits) {
      const T value = x[row * width + digit.column];
      if (!(std::abs(value) < T(0x1p63))) continue;
      ids[row] += digit.base * std::max<int64_t>(digit.categories[static_cast<int64_t>(value)], 0);
    }
  });
}

OPREG_OPERATOR(NGramFromCategorical)
    .doc(
        "Numbers each combination of the categories in some columns, the first changing fastest. "
        "An unknown category counts as its column's first.")
    .input("X", kFloats, "[examples, columns], with whole numbers for categories.")
    .output("ids", "An int64 for each example.")
    .required_arg("col_ids", ArgType::Ints, "The columns to combine.")
    .required_arg("categorical_limits", ArgType::Ints, "How many categories each has.")
    .required_arg("vals", ArgType::Ints, "The categories, column after column.")
    .plan(plan_ngram)
    .cpu(OPREG_EACH(run_ngram, float, double))
    .zero_gradient();

struct Waves {
  int64_t count;
  double alpha, amplitude;
};

Waves plan_sinusoid(PlanContext& c) {
  const Waves waves{c.int_arg("embedding_size", 0), c.float_arg("alpha"), c.float_arg("amplitude")};
  c.set_output(0, DType::Float32, c.input(0).shape + Shape{waves.count});
  return waves;
}

void run_sinusoid(RunContext& c, const Waves& waves) {
  if (c.output(0).size() == 0) return;
  const Indices positions = c.indices(0);
  Scratch<double> rates(waves.count);
  for (int64_t i = 0; i < waves.count; ++i) {
    rates[i] = std::pow(waves.alpha, -static_cast<double>(i) / waves.count);
  }
  parallel_for(positions.size, grain_for(8 * waves.count), [&](int64_t first, int64_t last) {
    float* row = c.output<float>(0) + first * waves.count;
    for (int64_t k = first; k < last; ++k, row += waves.count) {
      if (k > first && positions[k] == positions[k - 1]) {  // As they are across a batch.
        std::copy_n(row - waves.count, waves.count, row);
        continue;
      }
      for (int64_t i = 0; i < waves.count; ++i) {
        const double angle = positions[k] * rates[i];
        row[i] = static_cast<float>(waves.amplitude * (i % 2 ? std::cos(angle) : std::sin(angle)));
      }
    }
  });
}

OPREG_OPERATOR(SinusoidPositionEncoding)
    .doc(
        "Encodes positions as waves: element i is the sine of `position / alpha ** (i / "
        "embedding_size)` for even i, and the cosine for odd i.")
    .input("positions", kIndices, "In any shape, usually [steps, examples].")
    .output("encodings", "float32, with a new last dimension.")
    .arg("embedding_size", 100, "The length of that dimension.")
    .arg("alpha", 10000.0, "How much slower the last wave is than the first.")
    .arg("amplitude", 1.0, "A factor for the result.")
    .plan(plan_sinusoid)
    .cpu(run_sinusoid)
    .zero_gradient();

}  // namespace
}  // namespace opreg
