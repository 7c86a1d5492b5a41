#include "ops/elementwise/program.h"

#include <numeric>

namespace opreg {
namespace {

Shape without_leading_ones(const Shape& shape) {
  int first = 0;
  while (first < shape.rank() && shape[first] == 1) ++first;
  return shape.from(first);
}

}  // namespace

Map::Operands operands(const PlanContext& c) {
  Map::Operands all;
  for (int i = 0; i < c.num_inputs(); ++i) all.push_back(operand(c, i));
  return all;
}

fn::Parameters parameters(const PlanContext& c) {
  double values[2] = {};
  int count = 0;
  for (const Schema::Parameter& parameter : c.schema()->parameters) {
    if (parameter.fallback.type != ArgType::Float || count == 2) continue;
    values[count++] = c.float_arg(parameter.fallback.name);
  }
  return {values[0], values[1]};
}

Shape broadcast_inputs(const PlanContext& c, const std::vector<int>& inputs) {
  Shape shape;
  for (const int i : inputs) {
    try {
      shape = broadcast_shapes(shape, c.input(i).shape);
    } catch (const Error&) {
      OPREG_FAIL(c.input_name(i), " of shape ", c.input(i).shape, " does not broadcast with ",
                 i == inputs[1] ? c.input_name(inputs[0]) : "the inputs before it", " of shape ",
                 shape);
    }
  }
  return shape;
}

Shape broadcast_inputs(const PlanContext& c) {
  std::vector<int> inputs(c.num_inputs());
  std::iota(inputs.begin(), inputs.end(), 0);
  return broadcast_inputs(c, inputs);
}

Shape aligned_at(const Shape& shape, const Shape& whole, int64_t axis) {
  Shape aligned = Shape::filled(whole.rank(), 1);
  const int64_t first = axis < 0 ? axis + whole.rank() : axis;
  bool fits = first >= 0 && first <= whole.rank();
  for (int k = 0; k < shape.rank() && fits; ++k) {
    if (shape[k] == 1) continue;
    fits = first + k < whole.rank() && whole[first + k] == shape[k];
    if (fits) aligned[first + k] = shape[k];
  }
  OPREG_CHECK(fits || shape.size() == 1, "shape ", shape, " does not broadcast to ", whole,
              " from axis ", axis, " on");
  return aligned;
}

Shape legacy_alignment(const PlanContext& c, int part, int whole) {
  const Shape &shape = c.input(part).shape, &target = c.input(whole).shape;
  int64_t axis = c.int_arg("axis", -1);
  if (const std::string& letter = c.string_arg("axis_str"); !letter.empty()) {
    const std::string& order = c.string_arg("order");
    OPREG_CHECK(axis == -1, "give either 'axis' or 'axis_str', not both");
    OPREG_CHECK(letter.size() == 1 && order.find(letter) != std::string::npos,
                "argument 'axis_str' must be one letter of the order '", order, "', got '", letter,
                "'");
    axis = static_cast<int64_t>(order.find(letter));
  }
  OPREG_CHECK(shape.rank() <= target.rank() || shape.size() == 1, c.input_name(part), " of shape ",
              shape, " has more dimensions than ", c.input_name(whole), " of shape ", target);
  return aligned_at(shape, target, axis == -1 ? target.rank() - shape.rank() : axis);
}

void legacy_alignment_args(Schema& schema) {
  schema.arg("axis", -1, "The dimension of A at which B's begin; -1 lines up their ends.")
      .arg("axis_str", "", "That dimension as a letter of `order`, in place of `axis`.")
      .arg("order", "NCHW", "The letters that name A's dimensions.");
}

Program::Program(PlanContext& c, Reduction work, DType dtype) : Program(c) {
  const Shape shape = work.shape();
  write(c, 0, dtype == DType::Undefined ? c.input(0).dtype : dtype, shape, std::move(work));
}

// Slots hold the inputs, then what the kernel supplies, then each stage's result.
Operand Program::temporary(Reduction work) {
  const Operand result(input_count_ + 1 + static_cast<int>(stages_.size()),
                       work.source().result_type(), work.shape());
  stages_.push_back({std::move(work), result.dtype, -1, temporary_bytes_});
  temporary_bytes_ += round_up(result.shape.size() * element_size(result.dtype), 64);
  call_ = {};
  return result;
}

void Program::write(PlanContext& c, int output, DType dtype, const Shape& shape, Reduction work) {
  if (!c.has_output(output)) return;
  c.set_output(output, dtype, shape);
  const bool alone = stages_.empty() && output == 0 && !work.reduces();
  call_ = alone ? work.source().as_call(dtype) : Map::Call{};
  stages_.push_back({std::move(work), dtype, output, 0});
}

void Program::run_stages(RunContext& c, const void* supplied) const {
  const Scratch<char> memory(temporary_bytes_ +
                             (input_count_ + 1 + stages_.size()) * sizeof(void*));
  const auto slots = reinterpret_cast<const void**>(memory.data() + temporary_bytes_);
  int filled = 0;
  for (; filled < input_count_; ++filled) {
    slots[filled] = c.has_input(filled) ? c.input(filled).raw() : nullptr;
  }
  slots[filled++] = supplied;
  for (const Stage& stage : stages_) {
    void* out = stage.output < 0 ? memory.data() + stage.offset : c.output(stage.output).raw();
    stage.work.run(stage.dtype, out, slots);
    slots[filled++] = out;
  }
}

void run_program(RunContext& c, const Program& program) { program.run(c); }

Program plan_pointwise_with(PlanContext& c, Function function) {
  Map::Operands all = operands(c);
  for (int i = 1; i < c.num_inputs(); ++i) {
    // Leading 1s may differ, as Caffe2 allowed.
    if (without_leading_ones(all[i].shape) != without_leading_ones(all[0].shape)) {
      c.expect_same_shape(i, 0);
    }
    all[i] = all[i].reshaped(all[0].shape);
  }
  return {c, Map(function, all, parameters(c))};
}

}  // namespace opreg
