// Operators that move a tensor's elements unchanged, or do not touch them.
#include "cuda/runtime/backend.h"

namespace opreg::cuda {
namespace {

void run_device_copy(RunContext& c) { cuda_stream(c).copy(c.output(0), c.input(0)); }
void run_shared(RunContext& c) { c.set_output(0, c.input(0)); }
void run_no_work(RunContext&) {}

void run_reshape(RunContext& c, const Shape& old) {
  run_device_copy(c);
  if (!c.has_output(1)) return;
  Tensor dims(c.output(1).dtype(), c.output(1).shape());
  convert_elements(dims.dtype(), dims.raw(), DType::Int64, old.begin(), dims.size());
  cuda_stream(c).copy(c.output(1), dims);
}

OPREG_DECLARATIONS_(attach_copies) {
  for (const char* name : {"Copy", "CopyCPUToGPU", "CopyFromCPUInput", "CopyOnDeviceLike"}) {
    attach(name, run_device_copy, {Placement::Kind::Kernel, nullptr, {"X", "like"}, true});
  }
  for (const char* name : {"CopyGPUToCPU", "EnsureCPUOutput"}) {
    place(name, {Placement::Kind::Host, nullptr, {}, true});
  }
  for (const char* name :
       {"EnsureDense", "ExpandDims", "Flatten", "FlattenToVec", "Squeeze", "StopGradient"}) {
    attach(name, run_device_copy, only_if(nullptr, {"X"}));
  }
  attach("Reshape", run_reshape);
  attach("Alias", run_shared, only_if(nullptr, {"X"}));
  for (const char* name : {"Free", "ZeroGradient"})
    attach(name, run_no_work, only_if(nullptr, {"X"}));
}

}  // namespace
}  // namespace opreg::cuda
