// The elementwise operators. Their plans are the CPU's Programs, read for their functors.
#include "cuda/kernels/map.h"
#include "cuda/runtime/backend.h"
#include "ops/elementwise/program.h"

namespace opreg::cuda {
namespace {

// Whether a kernel that computes in `computed` reads and writes this type.
bool is_stored_for(DType computed, DType dtype) {
  return dtype == computed || (computed == DType::Float32 && kHalves.contains(dtype));
}

DType computed_type(const Map& map) {
  const DType dtype = map.loop().operands[0];
  return kHalves.contains(dtype) ? DType::Float32 : dtype;
}

bool can_run(const Map& map, DType result, int input_count) {
  const DType computed = computed_type(map);
  if (map.views().size() > MapWork::kMaxOperands) return false;
  for (const Map::View& view : map.views()) {
    const bool fits = view.slot < input_count && view.dims.rank() <= MapWork::kMaxAxes;
    if (!fits || !is_stored_for(computed, view.dtype)) return false;
  }
  return (result == DType::Bool || is_stored_for(computed, result)) &&
         find_functor(map.loop().functor, computed) >= 0;
}

void run_on_device(RunContext& c, const Map& map, Tensor& result) {
  MapWork work = {};
  work.dtype = computed_type(map);
  work.functor = find_functor(map.loop().functor, work.dtype);
  work.arity = map.loop().arity;
  work.parameters = map.parameters();
  work.result = {result.raw(), result.dtype()};
  work.count = result.size();
  for (const Map::View& view : map.views()) {
    MapWork::View& operand = work.operands[work.operand_count++];
    auto* data = static_cast<char*>(const_cast<void*>(c.input(view.slot).raw()));
    operand.array = {data + view.offset * element_size(view.dtype), view.dtype};
    operand.rank = view.dims.rank();
    std::copy(view.dims.begin(), view.dims.end(), operand.dims);
    std::copy(view.strides.begin(), view.strides.end(), operand.strides);
  }
  run_map(cuda_stream(c).queue(), work);
}

bool accepts_program(const PlanContext& c, const void* plan) {
  const auto& stages = static_cast<const Program*>(plan)->stages();
  return std::all_of(stages.begin(), stages.end(), [&](const Program::Stage& stage) {
    return stage.output >= 0 && !stage.work.reduces() &&
           can_run(stage.work.source(), stage.dtype, c.num_inputs());
  });
}

void run_maps(RunContext& c, const Program& program) {
  for (const Program::Stage& stage : program.stages()) {
    run_on_device(c, stage.work.source(), c.output(stage.output));
  }
}

bool accepts_cast(const PlanContext& c, const void*) {
  const bool clips = c.schema().find_parameter("clip") && c.bool_arg("clip");
  return !clips && can_run(Map(operand(c, 0)), c.outputs()[0].info.dtype, 1);
}

void run_cast(RunContext& c) {
  run_on_device(c, Map({0, c.input(0).dtype(), c.input(0).shape()}), c.output(0));
}

OPREG_DECLARATIONS_(attach_elementwise) {
  for (const Schema* each : planned_as(typeid(Program))) {
    const Schema& schema = *each;
    // A kernel of its own checks or prepares data first. Div's does so only for integers.
    const bool plain = schema->kernels[0].kernel.function == Kernel(run_program).function;
    if (schema->family == "elementwise" && (plain || schema->name == "Div") &&
        schema->inputs[0].dtypes.contains(DType::Float32)) {
      attach(schema->name, run_maps, only_if(accepts_program));
    }
  }
  for (const char* name : {"Cast", "CastLike", "FloatToHalf", "HalfToFloat"}) {
    attach(name, run_cast, only_if(accepts_cast, {"like"}));
  }
}

}  // namespace
}  // namespace opreg::cuda
