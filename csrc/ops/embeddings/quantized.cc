// Row-wise quantized tables in Caffe2's byte layout, which kernels/embeddings/lookup.h describes.
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

int bits_of(const PlanContext& c) { return *static_cast<const int*>(c.schema()->data.get()); }

constexpr int64_t kHalfTail = 2 * sizeof(Float16);

struct Codes {
  int bits;
  bool in_bytes;  // A byte for each code and a float32 tail; or else packed, with a float16 one.
};

template <bool InBytes>
Codes plan_quantize(PlanContext& c) {
  const int per_byte = InBytes ? 1 : 8 / bits_of(c);
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  OPREG_CHECK(shape.back() > 0 && shape.back() % per_byte == 0, "the last dimension of ",
              c.input_name(0), " must be a positive multiple of ", per_byte, ", got shape ", shape);
  const int64_t stride = shape.back() / per_byte + (InBytes ? quantized_tail(8) : kHalfTail);
  c.set_output(0, DType::UInt8, shape.with(shape.rank() - 1, stride));
  return {bits_of(c), InBytes};
}

// Both return false if the row is finite and its scale or bias is not. A row that is not finite
// gets NaN for a scale.
bool quantize_to_bytes(uint8_t* out, const float* row, int64_t width) {
  const auto& kernels = simd<lookup::Kernels>();
  float least, most;
  kernels.extremes(row, width, &least, &most);
  const float range = most - least, tail[] = {range / 255, least};
  kernels.encode(out, row, width, least, 255 / (range + 1e-8f), 255);
  std::memcpy(out + width, tail, sizeof tail);
  return !std::isinf(range);
}

// Codes are measured from the scale and bias as they are stored, after rounding to float16.
// Without `codes` to work in, the row is written in the 8-bit layout.
template <int Bits>
bool quantize_packed(uint8_t* out, const float* row, int64_t width, uint8_t* codes) {
  constexpr int kPerByte = 8 / Bits;
  constexpr float kTop = (1 << Bits) - 1;
  const auto& kernels = simd<lookup::Kernels>();
  float least, most;
  kernels.extremes(row, width, &least, &most);
  const Float16 bias = from_float<Float16>(least);
  Float16 scale = from_float<Float16>((most - to_float(bias)) / kTop);
  if (to_float(scale) == 0) scale = from_float<Float16>(1);
  const float wide[] = {to_float(scale), to_float(bias)};
  const bool fits = std::isnan(most) || (std::isfinite(wide[0]) && std::isfinite(wide[1]));
  kernels.encode(codes ? codes : out, row, width, wide[1], 1 / wide[0], kTop);
  if (!codes) {
    std::memcpy(out + width, wide, sizeof wide);
    return fits;
  }
  for (int64_t i = 0; i < width / kPerByte; ++i) {
    int byte = 0;
    for (int j = 0; j < kPerByte; ++j) byte |= codes[i * kPerByte + j] << j * Bits;
    out[i] = static_cast<uint8_t>(byte);
  }
  const Float16 tail[] = {scale, bias};
  std::memcpy(out + width / kPerByte, tail, sizeof tail);
  return fits;
}

void run_quantize(RunContext& c, const Codes& plan) {
  const int bits = plan.bits;
  const bool float_tail = bits == 8 && plan.in_bytes;
  const Tensor& x = c.input(0);
  const int64_t width = x.shape().back(), stride = c.output(0).shape().back();
  const int64_t row_bytes = width * element_size(x.dtype());
  const int64_t rows = x.size() / width;
  const auto quantize_row = [&](uint8_t* out, const float* row, uint8_t* codes) {
    if (float_tail) return quantize_to_bytes(out, row, width);
    if (plan.in_bytes) codes = nullptr;
    return bits == 8   ? quantize_packed<8>(out, row, width, codes)
           : bits == 4 ? quantize_packed<4>(out, row, width, codes)
                       : quantize_packed<2>(out, row, width, codes);
  };
  // The output is written last, so that a refusal leaves it as it was.
  Scratch<uint8_t> result(rows * stride);
  Scratch<bool> fits(rows);
  parallel_for(rows, grain_for(2 * width + 32), [&](int64_t first, int64_t last) {
    Scratch<float> converted(width);
    Scratch<uint8_t> codes(width);
    for (int64_t r = first; r < last; ++r) {
      const void* from = static_cast<const char*>(x.raw()) + r * row_bytes;
      if (x.dtype() != DType::Float32) {
        convert_elements(DType::Float32, converted.data(), x.dtype(), from, width);
        from = converted.data();
      }
      fits[r] = quantize_row(&result[r * stride], static_cast<const float*>(from), codes.data());
    }
  });
  const int64_t bad = std::find(fits.data(), fits.data() + rows, false) - fits.data();
  OPREG_CHECK(
      bad == rows, "row ", bad, " of ", c.input_name(0), " is too large for ", bits,
      "-bit codes, whose scale and bias are ",
      float_tail ? "float32" : "float16 (at most 65504); plain 8-bit rows have float32 ones");
  convert_elements(DType::UInt8, c.output(0).raw(), DType::UInt8, result.data(), rows * stride);
}

template <DType To>
int plan_dequantize(PlanContext& c) {
  const int bits = bits_of(c);
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  c.set_output(0, To, shape.with(shape.rank() - 1, quantized_width(c, 0, shape, bits)));
  return bits;
}

void run_dequantize(RunContext& c, const int& bits) {
  const Rows table = table_of(c.input(0), bits);
  lookup::Bags each_row;
  each_row.count = c.input(0).size() / table.stride;
  compute_as(DType::Float32, c.output(0),
             [&](void* rows) { lookup::sum_bags(rows, table, each_row); });
}

void declare_conversions(int bits, DType real, const char* quantize, const char* restore) {
  const auto data = std::make_shared<int>(bits);
  const bool half = real == DType::Float16;
  declare(quantize)
      .doc(concat({"Quantizes each row to ", bits, "-bit codes that span its range, followed by a ",
                   bits == 8 ? "float32" : "float16",
                   " scale and bias. A row too large for those is refused."}))
      .input("X", kFloats, "Rows, along the last dimension.")
      .output("Y", "The quantized rows, as bytes.")
      .data(data)
      .plan(bits == 8 ? plan_quantize<true> : plan_quantize<false>)
      .cpu(run_quantize)
      .zero_gradient();
  declare(restore)
      .doc(concat({"Restores rows that were quantized to ", bits, " bits."}))
      .input("X", DType::UInt8, "Quantized rows, along the last dimension.")
      .output("Y", half ? "The rows in float16." : "The rows in float32.")
      .data(data)
      .plan(half ? plan_dequantize<DType::Float16> : plan_dequantize<DType::Float32>)
      .cpu(run_dequantize)
      .zero_gradient();
}

void declare_fake(int bits, const char* name) {
  declare(name)
      .doc(concat({"Quantizes each row to ", bits, " bits, but stores it in the 8-bit layout."}))
      .input("X", kFloats, "Rows, along the last dimension.")
      .output("Y", "Rows for the Fused8BitRowwise operators.")
      .data(std::make_shared<int>(bits))
      .plan(plan_quantize<true>)
      .cpu(run_quantize)
      .zero_gradient();
}

OPREG_DECLARATIONS {
  declare_fake(4, "FloatToFused4BitFakeRowwiseQuantized");
  declare_fake(2, "FloatToFused2BitFakeRowwiseQuantized");
  declare_fake(4, "HalfToFused4BitFakeRowwiseQuantized");
  declare_fake(2, "HalfToFused2BitFakeRowwiseQuantized");
  declare_conversions(8, DType::Float32, "FloatToFused8BitRowwiseQuantized",
                      "Fused8BitRowwiseQuantizedToFloat");
  declare_conversions(8, DType::Float16, "HalfFloatToFused8BitRowwiseQuantized",
                      "Fused8BitRowwiseQuantizedToHalfFloat");
  declare_conversions(4, DType::Float32, "FloatToFused4BitRowwiseQuantized",
                      "Fused4BitRowwiseQuantizedToFloat");
  declare_conversions(4, DType::Float16, "HalfToFused4BitRowwiseQuantized",
                      "Fused4BitRowwiseQuantizedToHalf");
  declare_conversions(2, DType::Float32, "FloatToFused2BitRowwiseQuantized",
                      "Fused2BitRowwiseQuantizedToFloat");
  declare_conversions(2, DType::Float16, "HalfToFused2BitRowwiseQuantized",
                      "Fused2BitRowwiseQuantizedToHalf");
}

// 8-bit codes with a float16 scale and bias are a format to store and send, which no lookup reads.
template <DType To>
void plan_from_compact(PlanContext& c) {
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  OPREG_CHECK(shape.back() > kHalfTail, "a row of ", c.input_name(0), " must have codes and then ",
              kHalfTail, " bytes of scale and bias, got shape ", shape);
  c.set_output(0, To, shape.with(shape.rank() - 1, shape.back() - kHalfTail));
}

void run_from_compact(RunContext& c) {
  const int64_t width = c.output(0).shape().back();
  compute_as(DType::Float32, c.output(0), [&](void* rows) {
    for (int64_t r = 0; r < c.output(0).size() / width; ++r) {
      const uint8_t* codes = c.input<uint8_t>(0) + r * (width + kHalfTail);
      Float16 tail[2];
      std::memcpy(tail, codes + width, sizeof tail);
      const float scale = to_float(tail[0]), bias = to_float(tail[1]);
      float* row = static_cast<float*>(rows) + r * width;
      for (int64_t i = 0; i < width; ++i) row[i] = codes[i] * scale + bias;
    }
  });
}

template <DType Real>
void declare_compact_conversions(const char* quantize, const char* restore) {
  declare(quantize)
      .doc("Quantizes each row to 8-bit codes, followed by a float16 scale and bias.")
      .input("X", kFloats, "Rows, along the last dimension.")
      .output("Y", "The quantized rows, as bytes.")
      .data(std::make_shared<int>(8))
      .plan(plan_quantize<false>)
      .cpu(run_quantize)
      .zero_gradient();
  declare(restore)
      .doc("Restores rows of 8-bit codes that have a float16 scale and bias.")
      .input("X", DType::UInt8, "Quantized rows, along the last dimension.")
      .output("Y", concat({"The rows in ", Real, "."}))
      .plan(plan_from_compact<Real>)
      .cpu(run_from_compact)
      .zero_gradient();
}

OPREG_DECLARATIONS {
  declare_compact_conversions<DType::Float32>("FloatToFused8BitRowwiseQuantizedHalfScaleBias",
                                              "Fused8BitRowwiseQuantizedHalfScaleBiasToFloat");
  declare_compact_conversions<DType::Float16>("HalfFloatToFused8BitRowwiseQuantizedHalfScaleBias",
                                              "Fused8BitRowwiseQuantizedHalfScaleBiasToHalfFloat");
}

void plan_gather(PlanContext& c) {
  const int64_t width = quantized_width(c, 0, c.expect_rank(0, 2).shape, 8);
  c.set_output(0, DType::Float32, c.input(1).shape + Shape{width});
}

void run_gather(RunContext& c) {
  const Indices rows = c.checked_indices(1, c.input(0).shape()[0]);
  lookup::sum_bags(c.output(0).raw(), table_of(c.input(0), 8), {rows.size, nullptr, rows});
}

OPREG_OPERATOR(GatherFused8BitRowwise)
    .doc("Picks rows of a table that was quantized to 8 bits, and restores them.")
    .input("DATA", DType::UInt8, "The quantized table.")
    .input("INDICES", kIndices, "Row numbers.")
    .output("Y", "A float32 row for each index.")
    .plan(plan_gather)
    .cpu(run_gather)
    .zero_gradient();

}  // namespace
}  // namespace opreg::segments
