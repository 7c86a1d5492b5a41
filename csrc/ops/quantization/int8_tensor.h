// The blob that Caffe2's Int8 operators pass along: codes, with their scale and zero point.
#pragma once

#include <mutex>

#include "core/savable.h"
#include "ops/quantization/layers.h"

namespace opreg {

// It never changes, so threads may share it.
class Int8Tensor : public SavableObject {
 public:
  Int8Tensor(Tensor codes, const Coding& coding) : codes(std::move(codes)), coding(coding) {}

  const char* type_name() const override { return "an Int8 tensor"; }
  SavedObject save() override;

  Tensor dequantized() const;
  // The codes as a packed filter, which is made once.
  Tensor packed(const IntegerFilter& filter) const;

  const Tensor codes;  // uint8, or int32 for a bias.
  const Coding coding;

 private:
  mutable std::mutex mutex_;
  mutable Tensor packed_;
  mutable int64_t packed_groups_ = 0;
};

// Input `i`, which must have codes of that type.
const Int8Tensor& int8_input(const RunContext& c, int i, DType dtype = DType::UInt8);
void set_int8_output(RunContext& c, Tensor codes, const Coding& coding);
Tensor quantized(const Tensor& real, const Coding& coding);

// Declares the output Y, and the arguments Y_scale and Y_zero_point, which the plan reads.
void int8_result(Schema& schema);
Coding plan_int8_result(PlanContext& c);

}  // namespace opreg
