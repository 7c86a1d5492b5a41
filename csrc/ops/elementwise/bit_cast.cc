#include "core/operator.h"

namespace opreg {
namespace {

void plan_bit_cast(PlanContext& c) {
  const DType from = c.input(0).dtype, to = c.dtype_arg("to");
  OPREG_CHECK(kPlain.contains(to) && element_size(to) == element_size(from),
              "argument 'to' must be a numeric type as wide as ", from, ", got ", to);
  c.set_output(0, to, c.input(0).shape);
}

void run_bit_cast(RunContext& c) {
  const Tensor& x = c.input(0);
  Tensor& y = c.output(0);
  if (y.dtype() == DType::Bool) {  // A bool that is neither 0 nor 1 is undefined behaviour.
    convert_elements(DType::Bool, y.raw(), DType::UInt8, x.raw(), x.size());
  } else if (x.size() > 0) {
    std::memcpy(y.raw(), x.raw(), x.bytes());
  }
}

OPREG_OPERATOR(BitCast)
    .doc("Reads the bits of X as another type of the same width. Any byte but 0 is a true bool.")
    .input("X", kPlain, "A tensor of any shape.")
    .output("Y", "Shaped like X.")
    .required_arg("to", ArgType::Any, "A TensorProto.DataType or its name.")
    .plan(plan_bit_cast)
    .cpu(run_bit_cast)
    .zero_gradient();

}  // namespace
}  // namespace opreg
