// Random fills. Each element's draw depends on its position alone, not on the thread that makes it.
#include <unordered_set>

#include "ops/fill/distribution.h"
#include "ops/fill/filled_shape.h"

namespace opreg {
namespace {

// Calls `draw(to, first, count)` for blocks of T, and converts them if Y is of another type. This
// spares a large half-precision table the full float32 copy that the executor would make.
template <class T, class Draw>
void fill_blocks(Tensor& y, const Draw& draw) {
  constexpr int64_t kBlock = 1024;
  const int64_t size = y.size();
  parallel_for(ceil_div(size, kBlock), grain_for(8 * kBlock), [&](int64_t begin, int64_t end) {
    T block[kBlock];
    for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const int64_t count = std::min(kBlock, size - first);
      draw(block, first, count);
      convert_elements(y.dtype(), static_cast<char*>(y.raw()) + first * element_size(y.dtype()),
                       dtype_of<T>, block, count);
    }
  });
}

// 1 - x^2 / ((n + 1)(n + 2)) (1 - ...): cos(x) from n = 0, and sin(x) / x from n = 1. It is exact
// to rounding for |x| <= pi / 2, and unlike libm has no branch for random angles to mispredict.
template <int N, class T>
OPREG_INLINE T alternating_series(T square) {
  if constexpr (N >= (sizeof(T) == 4 ? 12 : 22)) {
    return 1;
  } else {
    return 1 - square * (T{1} / ((N + 1) * (N + 2))) * alternating_series<N + 2>(square);
  }
}

// Box and Muller's pairs. A block's length is even, so there is room for the last one.
template <class T>
void draw_normal(T* to, int64_t first, int64_t count, Distribution d, RandomStream stream) {
  for (int64_t i = 0; i < count; i += 2) {
    to[i] = std::log(static_cast<T>(1 - stream.uniform(first + i)));
    to[i + 1] = static_cast<T>(M_PI * (stream.uniform(first + i + 1) - 0.5));
  }
  const auto mean = static_cast<T>(d.offset), deviation = static_cast<T>(d.scale);
  for (int64_t i = 0; i < count; i += 2) {
    const T radius = deviation * std::sqrt(-2 * to[i]), half = to[i + 1];
    const T cosine = alternating_series<0>(half * half);
    const T sine = half * alternating_series<1>(half * half);
    to[i] = mean + radius * (cosine * cosine - sine * sine);
    to[i + 1] = mean + radius * (2 * sine * cosine);
  }
}

template <class T>
void fill_real(Tensor& y, Distribution d, RandomStream stream) {
  fill_blocks<T>(y, [=](T* to, int64_t first, int64_t count) {
    if (d.normal) return draw_normal(to, first, count, d, stream);
    for (int64_t i = 0; i < count; ++i) {
      to[i] = static_cast<T>(d.offset + d.scale * stream.uniform(first + i));
    }
  });
}

void run_real(RunContext& c, const Distribution& distribution) {
  Tensor& y = c.output(0);
  (y.dtype() == DType::Float64 ? fill_real<double> : fill_real<float>)(y, distribution, c.random());
}

const Shape& plan_real_output(PlanContext& c) {
  const DType dtype = filled_dtype(c, DType::Float32, kFloats);
  c.defer_output(0, dtype);
  c.set_output(0, dtype, filled_shape(c));
  return c.outputs()[0].info.shape;
}

// Sets the output of a uniform fill, and returns `min` and `max`, from inputs or arguments.
template <class T>
std::pair<T, T> plan_bounds(PlanContext& c, DType dtype, T least, T most) {
  c.defer_output(0, dtype);
  Shape shape = filled_shape(c);
  OPREG_CHECK(c.has_input(1) == c.has_input(2), "min and max must both be inputs, or neither");
  if (c.has_input(1)) {
    for (const int i : {1, 2}) {
      c.expect_size(i, 1);
      convert_elements(dtype_of<T>, i == 1 ? &least : &most, c.input(i).dtype,
                       c.input_value(i).raw(), 1);
    }
    // Caffe2's samplers rely on an empty range, when it is computed, giving no rows.
    if (least > most && shape.rank() > 0) shape[0] = 0, most = least;
  }
  OPREG_CHECK(least <= most, "min must be at most max, got ", least, " and ", most);
  c.set_output(0, dtype, shape);
  return {least, most};
}

template <DType Default>
Distribution plan_uniform(PlanContext& c) {
  const auto [least, most] =
      plan_bounds(c, filled_dtype(c, Default, kFloats), c.float_arg("min"), c.float_arg("max"));
  OPREG_CHECK(std::isfinite(most - least), "min and max must be finite, got ", least, " and ",
              most);
  return {false, least, most - least};
}

Distribution plan_gaussian(PlanContext& c) {
  const double mean = c.float_arg("mean"), deviation = c.float_arg("std");
  OPREG_CHECK(std::isfinite(mean) && std::isfinite(deviation) && deviation >= 0,
              "mean and std must be finite, and std not negative, got ", mean, " and ", deviation);
  plan_real_output(c);
  return {true, mean, deviation};
}

// The number of elements for each position of `axis`.
double fan(const Shape& shape, int axis) {
  OPREG_CHECK(shape.rank() > axis, "the shape must have rank ", axis + 1, " or more, got ", shape);
  return static_cast<double>(std::max<int64_t>(shape.erased(axis).size(), 1));
}

Distribution plan_xavier(PlanContext& c) {
  const double bound = std::sqrt(3 / fan(plan_real_output(c), 0));
  return {false, -bound, 2 * bound};
}

Distribution plan_msra(PlanContext& c) {
  return {true, 0, std::sqrt(2 / fan(plan_real_output(c), 1))};
}

IntegerRange checked_range(DType dtype, int64_t least, int64_t most) {
  for (const int64_t bound : {least, most}) {
    int64_t stored = 0, back = 0;
    convert_elements(dtype, &stored, DType::Int64, &bound, 1);
    convert_elements(DType::Int64, &back, dtype, &stored, 1);
    OPREG_CHECK(back == bound && (bound >= 0 || kSigned.contains(dtype)), "the bound ", bound,
                " does not fit ", dtype);
  }
  return {least, most};
}

IntegerRange plan_uniform_int(PlanContext& c) {
  const DType dtype = filled_dtype(c, DType::Int32, kIntegers);
  const auto [least, most] = plan_bounds(c, dtype, c.int_arg("min"), c.int_arg("max"));
  return checked_range(dtype, least, most);
}

void run_uniform_int(RunContext& c, const IntegerRange& range) {
  const RandomStream stream = c.random();
  fill_blocks<int64_t>(c.output(0), [=](int64_t* to, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] = range.draw(stream, first + i);
  });
}

IntegerRange plan_unique_uniform(PlanContext& c) {
  const DType dtype = filled_dtype(c, DType::Int32, kIndices);
  const int64_t least = c.int_arg("min"), most = c.int_arg("max", least);
  c.set_output(0, dtype, filled_shape(c));
  return checked_range(dtype, least, most);
}

void run_unique_uniform(RunContext& c, const IntegerRange& range) {
  std::unordered_set<int64_t> taken;
  const Indices avoid = c.has_input(1) ? c.indices(1) : Indices{};
  for (int64_t i = 0; i < avoid.size; ++i) {
    if (avoid[i] >= range.least && avoid[i] <= range.most) taken.insert(avoid[i]);
  }
  Tensor& y = c.output(0);
  const int64_t count = y.size(), avoided = taken.size();
  OPREG_CHECK(count + avoided <= __int128{range.most} - range.least + 1, "cannot draw ", count,
              " different values from ", range.least, " to ", range.most, ", with ", avoided,
              " of them to avoid");
  const RandomStream stream = c.random();
  const Scratch<int64_t> values(count);
  for (int64_t found = 0, i = 0; found < count; ++i) {
    values[found] = range.draw(stream, i);
    found += taken.insert(values[found]).second;
  }
  convert_elements(y.dtype(), y.raw(), DType::Int64, values.data(), count);
}

Schema& declare_random(const char* name, const char* doc, const char* dtype_doc) {
  return declare_fill(name, doc)
      .optional_arg("dtype", ArgType::Any, dtype_doc)
      .effect(Effect::Random);
}

Schema& declare_real(const char* name, const char* doc, Planner plan,
                     const char* dtype_doc = "Any float type. By default float32.") {
  return declare_random(name, doc, dtype_doc).plan(plan).cpu(run_real);
}

template <class T>
void declare_bounds(Schema& schema) {
  const DTypes types = std::is_integral_v<T> ? kIndices : kFloats;
  schema.optional_input("min", types, "One element, which overrides the argument.")
      .optional_input("max", types, "Likewise. If it is below min, Y has no rows.")
      .arg("min", T{0}, "The least value.")
      .arg("max", T{1}, "The greatest value.");
}

OPREG_DECLARATIONS {
  declare_real("UniformFill", "Draws uniformly from [min, max].", plan_uniform<DType::Float32>)
      .with(declare_bounds<double>);
  declare_real("Float16UniformFill", "Draws float16 values uniformly from [min, max].",
               plan_uniform<DType::Float16>, "By default float16.")
      .with(declare_bounds<double>);
  declare_real("GaussianFill", "Draws from a normal distribution.", plan_gaussian)
      .arg("mean", 0.0, "The mean.")
      .arg("std", 1.0, "The standard deviation.");
  declare_real("XavierFill",
               "Draws uniformly with variance 1 / fan_in, where fan_in = size / shape[0].",
               plan_xavier);
  declare_real("MSRAFill",
               "Draws normally with variance 2 / fan_out, where fan_out = size / shape[1].",
               plan_msra);
  declare_random("UniformIntFill", "Draws integers uniformly from min to max, inclusive.",
                 "Any integer type. By default int32.")
      .with(declare_bounds<int>)
      .plan(plan_uniform_int)
      .cpu(run_uniform_int);
  declare_random("UniqueUniformFill", "Draws different integers from min to max, inclusive.",
                 "int32, the default, or int64.")
      .optional_input("avoid", kIndices, "Values not to draw.")
      .required_arg("min", ArgType::Int, "The least value.")
      .required_arg("max", ArgType::Int, "The greatest value.")
      .plan(plan_unique_uniform)
      .cpu(run_unique_uniform);
}

}  // namespace
}  // namespace opreg
