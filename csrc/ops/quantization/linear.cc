// From real numbers to codes and back, as ONNX defines it.
#include <array>

#include "core/operator.h"
#include "core/traits.h"
#include "ops/quantization/layers.h"

namespace opreg {
namespace {

// X as [outer, channels, inner], where each channel has a scale and a zero point.
struct Channels {
  int64_t outer, channels, inner;
};

Channels measure(const PlanContext& c) {
  const Shape& x = c.input(0).shape;
  const int64_t count = c.expect_rank(1, 0, 1).size();
  c.expect_size(2, count);
  if (count == 1) return {1, 1, x.size()};
  const int axis = c.axis_arg("axis", x.rank());
  OPREG_CHECK(count == x[axis], c.input_name(1), " must have one value, or ", x[axis], " for axis ",
              axis, " of ", c.input_name(0), ", but has ", count);
  return {x.product(0, axis), count, x.product_from(axis + 1)};
}

// Calls `body(start, channel)` for each run of `inner` elements.
template <class Body>
void each_run(const Channels& p, const Body& body) {
  if (p.inner == 0) return;
  parallel_for(p.outer * p.channels, grain_for(p.inner + 4), [&](int64_t begin, int64_t end) {
    for (int64_t run = begin, channel = begin % p.channels; run < end; ++run) {
      body(run * p.inner, channel);
      if (++channel == p.channels) channel = 0;
    }
  });
}

Coding coding_of(const RunContext& c, int64_t channel) {
  const bool is_signed = c.input(2).dtype() == DType::Int8;
  const uint8_t zero = bytes_of(c.input(2))[channel];
  return {c.input<float>(1)[channel], is_signed ? static_cast<int8_t>(zero) : zero, is_signed};
}

void parameters(Schema& s, DTypes scales, Accepts zeros) {
  s.input("scale", scales, "One value, or one for each position on `axis`.")
      .input("zero_point", zeros, "The code of 0, for each scale.")
      .arg("axis", 1, "The axis along which the scale varies, if it does.");
}

Channels plan_quantize(PlanContext& c) {
  c.set_output(0, c.input(2).dtype, c.input(0).shape);
  return measure(c);
}

void run_quantize(RunContext& c, const Channels& p) {
  uint8_t* y = bytes_of(c.output(0));
  const float* x = c.input<float>(0);
  each_run(p, [&](int64_t at, int64_t channel) {
    quantize(y + at, x + at, p.inner, coding_of(c, channel));
  });
}

OPREG_OPERATOR(QuantizeLinear)
    .doc(
        "round(X / scale) + zero_point, saturated. Halves round to even, and NaN gives the least "
        "code.")
    .input("X", DType::Float32, "Any tensor.")
    .with([](Schema& s) { parameters(s, DType::Float32, kBytes); })
    .output("Y", "Codes, of the zero point's type.")
    .plan(plan_quantize)
    .cpu(run_quantize)
    .zero_gradient();

Channels plan_dequantize(PlanContext& c) {
  c.set_output(0, c.input(1).dtype, c.input(0).shape);
  c.dispatch_on(c.input(1).dtype);
  return measure(c);
}

// Calls `body(x, zero_points)` with the codes' own type.
template <class Body>
void visit_codes(const RunContext& c, const Body& body) {
  visit_dtype<uint8_t, int8_t, int32_t>(c.input(0).dtype(), [&](auto tag) {
    using Code = typename decltype(tag)::type;
    body(c.input<Code>(0), c.input<Code>(2));
  });
}

template <class T>
void run_dequantize(RunContext& c, const Channels& p) {
  T* y = c.output<T>(0);
  if constexpr (std::is_same_v<T, float>) {
    if (p.channels == 1 && kBytes.contains(c.input(0).dtype())) {
      return dequantize(y, bytes_of(c.input(0)), p.inner, coding_of(c, 0));
    }
  }
  const T* scales = c.input<T>(1);
  visit_codes(c, [&](const auto* x, const auto* zeros) {
    each_run(p, [&](int64_t at, int64_t channel) {
      const T scale = scales[channel], zero = static_cast<T>(zeros[channel]);
      for (int64_t i = at; i < at + p.inner; ++i) y[i] = (static_cast<T>(x[i]) - zero) * scale;
    });
  });
}

void dequantized(Schema& s) {
  s.input("X", kBytes | DType::Int32, "Codes.");
  parameters(s, kFloats, like("X"));
}

OPREG_OPERATOR(DequantizeLinear)
    .doc("(X - zero_point) * scale.")
    .with(dequantized)
    .output("Y", "Real numbers, of the scale's type.")
    .plan(plan_dequantize)
    .cpu(OPREG_EACH(run_dequantize, float, double))
    .gradient("DequantizeLinearGradient", {"X", "scale", "zero_point", "dY"}, {"dscale"});

Channels plan_gradient(PlanContext& c) {
  c.expect_same_shape(3, 0);
  c.set_output(0, c.input(1));
  c.dispatch_on(c.input(1).dtype);
  return measure(c);
}

template <class T>
void run_gradient(RunContext& c, const Channels& p) {
  const T* dy = c.input<T>(3);
  const int64_t size = c.input(0).size();
  visit_codes(c, [&](const auto* x, const auto* zeros) {
    for (int64_t channel = 0; channel < p.channels; ++channel) {
      double sum = 0;
      for (int64_t at = channel * p.inner; at < size; at += p.channels * p.inner) {
        for (int64_t i = at; i < at + p.inner; ++i) sum += (1.0 * x[i] - zeros[channel]) * dy[i];
      }
      c.output<T>(0)[channel] = static_cast<T>(sum);
    }
  });
}

OPREG_OPERATOR(DequantizeLinearGradient)
    .doc("The gradient of DequantizeLinear's scale.")
    .with(dequantized)
    .input("dY", like("scale"), "The gradient of Y.")
    .output("dscale", "Shaped like the scale.")
    .plan(plan_gradient)
    .cpu(OPREG_EACH(run_gradient, float, double))
    .gradient("DequantizeLinear", {"X", "ddscale", "zero_point"}, {"ddY"});

void plan_dynamic(PlanContext& c) {
  c.set_output(0, DType::UInt8, c.input(0).shape);
  c.set_output(1, DType::Float32, {});
  c.set_output(2, DType::UInt8, {});
}

void run_dynamic(RunContext& c) {
  const Range range = find_range(c.input<float>(0), c.input(0).size());
  const float step = (range.high - range.low) / 255, scale = step == 0 ? 1 : step;
  const float zero = std::nearbyint(-range.low / scale);
  const Coding coding = {scale, zero > 0 ? static_cast<int32_t>(std::min(zero, 255.f)) : 0, false};
  quantize(c.output<uint8_t>(0), c.input<float>(0), c.input(0).size(), coding);
  *c.output<float>(1) = scale;
  *c.output<uint8_t>(2) = static_cast<uint8_t>(coding.zero);
}

OPREG_OPERATOR(DynamicQuantizeLinear)
    .doc("QuantizeLinear, with the uint8 codes spread over the range of X and 0.")
    .input("X", DType::Float32, "Any tensor.")
    .output("Y", "Codes.")
    .output("scale", "A scalar: 1 if X is all zeros, and NaN if X has one.")
    .output("zero_point", "A scalar.")
    .plan(plan_dynamic)
    .cpu(run_dynamic)
    .zero_gradient();

using Table = std::array<uint8_t, 256>;  // By a code's byte.

Table plan_recode(PlanContext& c) {
  const Ints& codes = c.ints_arg("table");
  OPREG_CHECK(codes.size() == 256, "argument 'table' must have 256 codes, but has ", codes.size());
  const int least = c.input(0).dtype == DType::Int8 ? -128 : 0;
  Table table;
  for (int i = 0; i < 256; ++i) {
    OPREG_CHECK(codes[i] >= least && codes[i] <= least + 255, "argument 'table' has ", codes[i],
                ", which is no ", c.input(0).dtype);
    table[static_cast<uint8_t>(least + i)] = static_cast<uint8_t>(codes[i]);
  }
  c.set_output(0, c.input(0));
  return table;
}

void run_recode(RunContext& c, const Table& table) {
  parallel_for(c.input(0).size(), grain_for(2), [&](int64_t begin, int64_t end) {
    const uint8_t *x = bytes_of(c.input(0)), *codes = table.data();
    uint8_t* y = bytes_of(c.output(0));
#pragma GCC unroll 8
    for (int64_t i = begin; i < end; ++i) y[i] = codes[x[i]];
  });
}

OPREG_OPERATOR(Recode)
    .doc("Replaces each code by a table's. `opreg.optimize` makes these of quantized activations.")
    .input("X", kBytes, "Codes.")
    .output("Y", "Codes of the same type.")
    .required_arg("table", ArgType::Ints, "The result for each code, from the least one up.")
    .allow_in_place("X", "Y")
    .trait(traits::kPointwise)
    .plan(plan_recode)
    .cpu(run_recode)
    .zero_gradient();

}  // namespace
}  // namespace opreg
