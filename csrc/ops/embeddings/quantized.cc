// Row-wise quantized tables in Caffe2's byte layout, which kernels/embeddings/lookup.h describes.
#include "ops/embeddings/segments.h"

namespace opreg::segments {
namespace {

int plan_quantize(PlanContext& c) {
  const int bits = Form(c.schema()->name).bits, per_byte = 8 / bits;
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  OPREG_CHECK(shape.back() > 0 && shape.back() % per_byte == 0, "the last dimension of ",
              c.input_name(0), " must be a positive multiple of ", per_byte, ", got shape ", shape);
  const int64_t stride = shape.back() / per_byte + quantized_tail(bits);
  c.set_output(0, DType::UInt8, shape.with(shape.rank() - 1, stride));
  return bits;
}

void quantize_to_bytes(uint8_t* out, const float* row, int64_t width) {
  const auto& kernels = simd<lookup::Kernels>();
  float least, most;
  kernels.extremes(row, width, &least, &most);
  const float range = most - least, tail[] = {range / 255, least};
  kernels.encode(out, row, width, least, 255 / (range + 1e-8f), 255);
  std::memcpy(out + width, tail, sizeof tail);
}

// Codes are measured from the scale and bias as they are stored, after rounding to float16.
template <int Bits>
void quantize_packed(uint8_t* out, const float* row, int64_t width, uint8_t* codes) {
  constexpr int kPerByte = 8 / Bits;
  constexpr float kTop = (1 << Bits) - 1;
  const auto& kernels = simd<lookup::Kernels>();
  float least, most;
  kernels.extremes(row, width, &least, &most);
  const Float16 bias = from_float<Float16>(least);
  Float16 scale = from_float<Float16>((most - to_float(bias)) / kTop);
  if (to_float(scale) == 0) scale = from_float<Float16>(1);
  kernels.encode(codes, row, width, to_float(bias), 1 / to_float(scale), kTop);
  for (int64_t i = 0; i < width / kPerByte; ++i) {
    int byte = 0;
    for (int j = 0; j < kPerByte; ++j) byte |= codes[i * kPerByte + j] << j * Bits;
    out[i] = static_cast<uint8_t>(byte);
  }
  const Float16 tail[] = {scale, bias};
  std::memcpy(out + width / kPerByte, tail, sizeof tail);
}

void run_quantize(RunContext& c, const int& bits) {
  const Tensor& x = c.input(0);
  const int64_t width = x.shape().back(), stride = c.output(0).shape().back();
  const int64_t row_bytes = width * element_size(x.dtype());
  parallel_for(x.size() / width, grain_for(2 * width + 32), [&](int64_t first, int64_t last) {
    Scratch<float> converted(width);
    Scratch<uint8_t> codes(width);
    for (int64_t r = first; r < last; ++r) {
      const void* from = static_cast<const char*>(x.raw()) + r * row_bytes;
      if (x.dtype() != DType::Float32) {
        convert_elements(DType::Float32, converted.data(), x.dtype(), from, width);
        from = converted.data();
      }
      const auto* row = static_cast<const float*>(from);
      uint8_t* out = c.output<uint8_t>(0) + r * stride;
      if (bits == 8) quantize_to_bytes(out, row, width);
      if (bits == 4) quantize_packed<4>(out, row, width, codes.data());
      if (bits == 2) quantize_packed<2>(out, row, width, codes.data());
    }
  });
}

template <DType To>
int plan_dequantize(PlanContext& c) {
  const int bits = Form(c.schema()->name).bits;
  const Shape& shape = c.expect_min_rank(0, 1).shape;
  c.set_output(0, To, shape.with(shape.rank() - 1, quantized_width(c, 0, shape, bits)));
  return bits;
}

void run_dequantize(RunContext& c, const int& bits) {
  const lookup::Table table = table_of(c.input(0), bits);
  lookup::Bags each_row;
  each_row.count = c.input(0).size() / table.stride;
  compute_as(DType::Float32, c.output(0),
             [&](void* rows) { lookup::sum_bags(rows, table, each_row); });
}

OPREG_DECLARATIONS {
  for (const int bits : {8, 4, 2}) {
    const std::string fused = concat({"Fused", bits, "BitRowwise"});
    const char* half = bits == 8 ? "HalfFloat" : "Half";
    const char* tail = bits == 8 ? "float32" : "float16";
    for (const char* real : {"Float", half}) {
      declare(concat({real, "To", fused, "Quantized"}))
          .doc(concat({"Quantizes each row to ", bits,
                       "-bit codes that span its range, followed by a ", tail, " scale and bias."}))
          .input("X", kFloats, "Rows, along the last dimension.")
          .output("Y", "The quantized rows, as bytes.")
          .plan(plan_quantize)
          .cpu(run_quantize)
          .zero_gradient();
      declare(concat({fused, "QuantizedTo", real}))
          .doc(concat({"Restores rows that were quantized to ", bits, " bits."}))
          .input("X", DType::UInt8, "Quantized rows, along the last dimension.")
          .output("Y", real == half ? "The rows in float16." : "The rows in float32.")
          .plan(real == half ? plan_dequantize<DType::Float16> : plan_dequantize<DType::Float32>)
          .cpu(run_dequantize)
          .zero_gradient();
    }
    for (const char* reducer : {"Sum", "Mean", "WeightedSum"}) {
      declare_reduction(concat({"SparseLengths", reducer, fused})).zero_gradient();
    }
  }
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
