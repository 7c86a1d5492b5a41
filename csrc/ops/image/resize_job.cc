#include "ops/image/resize_job.h"

#include "core/operator.h"
#include "kernels/image/resample.h"
#include "kernels/image/sampling.h"

namespace opreg {
namespace {

using Transform = Resizing::Transform;

double source_of(const Resizing& r, const Resizing::Axis& a, int64_t output) {
  const auto o = static_cast<double>(output);
  const auto inputs = static_cast<double>(r.input[a.axis]);
  const auto outputs = static_cast<double>(r.output[a.axis]);
  const double half_pixel = (o + 0.5) / a.scale - 0.5;
  switch (r.transform) {
    case Transform::HalfPixel: return half_pixel;
    case Transform::HalfPixelSymmetric:
      return inputs / 2 * (1 - outputs / (a.scale * inputs)) + half_pixel;
    case Transform::PytorchHalfPixel: return outputs == 1 ? 0 : half_pixel;
    case Transform::AlignCorners: return outputs == 1 ? 0 : o * (inputs - 1) / (outputs - 1);
    case Transform::Asymmetric: return o / a.scale;
    case Transform::AsymmetricInFloat: return static_cast<float>(o) / static_cast<float>(a.scale);
    case Transform::CropAndResize: break;
  }
  const double span = a.end - a.start;
  return a.start * (inputs - 1) +
         (outputs == 1 ? span * (inputs - 1) / 2 : o * span * (inputs - 1) / (outputs - 1));
}

double nearest(Resizing::Rounding rounding, double x) {
  switch (rounding) {
    case Resizing::Rounding::HalfDown: return std::ceil(x - 0.5);
    case Resizing::Rounding::HalfUp: return std::floor(x + 0.5);
    case Resizing::Rounding::Floor: return std::floor(x);
    case Resizing::Rounding::Ceil: break;
  }
  return std::ceil(x);
}

int64_t clamp_to(const AxisMap& map, double position) {
  return static_cast<int64_t>(std::clamp(position, 0.0, static_cast<double>(map.inputs - 1)));
}

// Antialiasing stretches the kernel over all the inputs that one output stands for.
void add_interpolation(const Resizing& r, double x, double scale, AxisMap& map) {
  const bool cubic = r.mode == Resizing::Mode::Cubic;
  const double squeeze = r.antialias ? std::min(scale, 1.0) : 1, reach = (cubic ? 2 : 1) / squeeze;
  const size_t first = map.terms.size();
  double total = 0;
  for (double i = std::floor(x - reach) + 1; i < x + reach; ++i) {
    if (r.exclude_outside && (i < 0 || i >= static_cast<double>(map.inputs))) continue;
    const double distance = std::abs(i - x) * squeeze;
    const double weight = cubic ? Cubic(distance <= 1, r.cubic_a)(distance) : 1 - distance;
    map.terms.push_back({clamp_to(map, i), weight});
    total += weight;
  }
  for (size_t k = first; k < map.terms.size(); ++k) map.terms[k].weight /= total;
}

// An output with no terms is outside the crop.
std::vector<AxisMap> maps_of(const Resizing& r) {
  std::vector<AxisMap> maps;
  for (const Resizing::Axis& a : r.axes) {
    AxisMap& map = maps.emplace_back(AxisMap{a.axis, r.input[a.axis]});
    for (int64_t o = 0; o < r.output[a.axis]; map.end_output(), ++o) {
      const double x = source_of(r, a, o), last = static_cast<double>(map.inputs - 1);
      if (r.transform == Transform::CropAndResize && !(x >= 0 && x <= last)) continue;
      if (r.mode == Resizing::Mode::Nearest) {
        map.terms.push_back({clamp_to(map, nearest(r.rounding, x)), 1});
      } else {
        add_interpolation(r, x, a.scale, map);
      }
    }
  }
  return maps;
}

}  // namespace

void Resizing::add(const Axis& axis, double size) {
  OPREG_CHECK(size >= 0 && size <= INT32_MAX, "axis ", axis.axis, " of the result would have size ",
              size, " (a scale of ", axis.scale, "), but it must be from 0 to ", INT32_MAX);
  const auto outputs = static_cast<int64_t>(size);
  OPREG_CHECK(outputs == 0 || input[axis.axis] > 0, "axis ", axis.axis, " of ", input,
              " is empty, and cannot be resized to ", outputs);
  output[axis.axis] = outputs;
  const bool whole = axis.scale == 1 && axis.start == 0 && axis.end == 1;
  if (!whole || outputs != input[axis.axis]) axes.push_back(axis);
}

std::vector<double> input_reals(PlanContext& c, int i) {
  if (!c.has_input(i) || c.input(i).size() == 0) return {};
  const Tensor& tensor = c.input_value(i);
  std::vector<double> values(tensor.size());
  convert_elements(DType::Float64, values.data(), tensor.dtype(), tensor.raw(), tensor.size());
  return values;
}

template <class T>
void run_resizing(RunContext& c, const Resizing& r) {
  if (r.output.size() == 0) return;
  const std::vector<AxisMap> maps = maps_of(r);
  T* y = c.output<T>(0);
  resample(r.input, maps, c.input<T>(0), y);
  if (r.transform != Transform::CropAndResize) return;
  for (const AxisMap& map : maps) {
    const int64_t inner = r.output.product_from(map.axis + 1);
    for (int64_t run = 0, runs = r.output.size() / inner; run < runs; ++run) {
      const int64_t o = run % map.outputs();
      if (map.starts[o] == map.starts[o + 1]) {
        std::fill_n(y + run * inner, inner, static_cast<T>(r.extrapolation));
      }
    }
  }
}

template <class T>
void run_resizing_gradient(RunContext& c, const Resizing& r) {
  if (r.output.size() == 0) return void(std::fill_n(c.output<T>(0), r.input.size(), T{0}));
  std::vector<AxisMap> maps = maps_of(r);
  for (AxisMap& map : maps) map = map.adjoint();
  resample(r.output, maps, c.input<T>(r.gradient_input), c.output<T>(0));
}

template void run_resizing<float>(RunContext&, const Resizing&);
template void run_resizing<double>(RunContext&, const Resizing&);
template void run_resizing_gradient<float>(RunContext&, const Resizing&);
template void run_resizing_gradient<double>(RunContext&, const Resizing&);

}  // namespace opreg
