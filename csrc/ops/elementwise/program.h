// The plan that elementwise operators and reductions share: a few maps and reductions, each of
// which writes an output or a temporary. One kernel runs them all.
#pragma once

#include "core/operator.h"
#include "kernels/reduction/reduce.h"

namespace opreg {

inline Operand operand(const PlanContext& c, int i) {
  return {i, c.input(i).dtype, c.input(i).shape};
}

// Every input, in order.
Map::Operands operands(const PlanContext& c);

// The operator's float arguments, as they are declared.
fn::Parameters parameters(const PlanContext& c);

// The shape that some inputs, or all, broadcast to. Fails with their names.
Shape broadcast_inputs(const PlanContext& c, const std::vector<int>& inputs);
Shape broadcast_inputs(const PlanContext& c);

// The operand in the type that it is reduced in.
inline Map summands(const Operand& x) { return Map(x, compute_type(x.dtype)); }

// The type to compute in where the result has a fraction: float64 for integers.
inline DType real_type(DType dtype) {
  return kFloats.contains(dtype) ? compute_type(dtype) : DType::Float64;
}

// `shape` with 1s around it, so that it lines up with `whole` from `axis` on.
Shape aligned_at(const Shape& shape, const Shape& whole, int64_t axis);

// The same for input `part` against input `whole`, by Caffe2's `axis` and `axis_str` arguments.
Shape legacy_alignment(const PlanContext& c, int part, int whole);
void legacy_alignment_args(Schema& schema);

class Program {
 public:
  explicit Program(const PlanContext& c) : input_count_(c.num_inputs()) {}
  // With one output, of input 0's type by default.
  Program(PlanContext& c, Reduction work, DType dtype = DType::Undefined);

  // Data that the kernel prepares itself, and passes to `run`.
  Operand supplied(DType dtype, const Shape& shape) const { return {input_count_, dtype, shape}; }
  Operand temporary(Reduction work);
  // Also sets the output's type and shape. Does nothing if it was left out.
  void write(PlanContext& c, int output, DType dtype, const Shape& shape, Reduction work);

  void run(RunContext& c, const void* supplied = nullptr) const {
    if (!call_.run || supplied || eager_splitting_) return run_stages(c, supplied);
    call_.run(c.output(0).raw(), c.input(call_.slots[0]).raw(), c.input(call_.slots[1]).raw(),
              c.input(call_.slots[2]).raw(), call_.count, call_.parameters);
  }

  struct Stage {
    Reduction work;
    DType dtype;
    int output;      // -1 for a temporary.
    int64_t offset;  // Of a temporary, in bytes.
  };
  const std::vector<Stage>& stages() const { return stages_; }

 private:
  void run_stages(RunContext& c, const void* supplied) const;

  Map::Call call_;  // All there is to a small operator.
  int input_count_;
  int64_t temporary_bytes_ = 0;
  std::vector<Stage> stages_;
};

void run_program(RunContext& c, const Program& program);

// The function of all the inputs, which have one shape, and of the float arguments.
Program plan_pointwise_with(PlanContext& c, Function function);

template <Function F>
Program plan_pointwise(PlanContext& c) {
  return plan_pointwise_with(c, F);
}

}  // namespace opreg
