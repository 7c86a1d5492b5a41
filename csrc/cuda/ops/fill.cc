// The fills.
#include "cuda/kernels/fill.h"

#include "core/registry.h"
#include "cuda/runtime/backend.h"

namespace opreg::cuda {
namespace {

// `planned` is undefined for zero.
void run_constant(RunContext& c, const Tensor& planned) {
  Tensor& y = c.output(0);
  uint64_t value = 0;
  if (c.has_input(1)) fetch_input(c, 1);
  if (const Tensor& given = c.has_input(1) ? c.input(1) : planned; given.defined()) {
    convert_elements(y.dtype(), &value, given.dtype(), given.raw(), 1);
  }
  fill(cuda_stream(c).queue(), y.raw(), y.size(), &value, element_size(y.dtype()));
}

void run_reals(RunContext& c, const Distribution& distribution) {
  Tensor& y = c.output(0);
  draw_reals(cuda_stream(c).queue(), {y.raw(), y.dtype()}, y.size(), distribution, c.random());
}

void run_integers(RunContext& c, const IntegerRange& range) {
  Tensor& y = c.output(0);
  draw_integers(cuda_stream(c).queue(), y.raw(), y.size(), element_size(y.dtype()), range,
                c.random());
}

OPREG_DECLARATIONS_(attach_fills) {
  const Placement shape_only = only_if(nullptr, {"X", "V", "min", "max"});
  attach("ConstantFill", run_constant, shape_only);
  attach("Float16ConstantFill", run_constant, shape_only);
  attach("UniformIntFill", run_integers, shape_only);
  for (const Schema* schema : planned_as(typeid(Distribution))) {
    attach((*schema)->name, run_reals, shape_only);
  }

  const Placement upload = {Placement::Kind::Upload, nullptr, {}, false};
  for (const char* name : {"DiagonalFill", "Range", "RangeFill", "UniqueUniformFill"}) {
    place(name, upload);
  }
  for (const std::string& name : operator_names()) {
    if (name.rfind("GivenTensor", 0) == 0) place(name, upload);
  }
}

}  // namespace
}  // namespace opreg::cuda
