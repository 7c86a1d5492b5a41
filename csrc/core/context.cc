#include "core/context.h"

#include <strings.h>

#include "core/operator.h"

namespace opreg {

std::string OperatorContext::input_name(int i) const {
  const auto& ports = schema()->inputs;
  const std::string& port = ports[port_at(ports, i, num_inputs())].name;
  if (!has_input(i) || port == spec_->inputs[i]) return port;
  return concat({port, " ('", spec_->inputs[i], "')"});
}

bool OperatorContext::has_arg(std::string_view name) const {
  return std::any_of(spec_->args.begin(), spec_->args.end(),
                     [&](const Argument& given) { return given.name == name; });
}

const Argument& OperatorContext::arg(std::string_view name) const {
  const Schema::Parameter* parameter = schema_->find_parameter(name);
  OPREG_CHECK(parameter, "argument '", name, "' is read but not declared");
  for (const Argument& given : spec_->args) {
    if (given.name == name) return given;
  }
  const ArgType type = parameter->fallback.type;
  const bool is_list = type == ArgType::Ints || type == ArgType::Floats || type == ArgType::Strings;
  OPREG_CHECK(parameter->has_default || is_list, "argument '", name, "' is required");
  return parameter->fallback;
}

const Argument& OperatorContext::typed_arg(std::string_view name, ArgType type) const {
  const Argument& found = arg(name);
  OPREG_CHECK(found.type == type, "argument '", name, "' must be of type ", arg_type_name(type),
              ", got ", arg_type_name(found.type));
  return found;
}

int64_t OperatorContext::int_arg(std::string_view name, int64_t least, int64_t most) const {
  const int64_t value = int_arg(name);
  OPREG_CHECK(value >= least, "argument '", name, "' must be at least ", least, ", got ", value);
  OPREG_CHECK(value <= most, "argument '", name, "' must be at most ", most, ", got ", value);
  return value;
}

const std::string& OperatorContext::string_arg(std::string_view name) const {
  return typed_arg(name, ArgType::String).s;
}

const Ints& OperatorContext::ints_arg(std::string_view name) const {
  return typed_arg(name, ArgType::Ints).ints;
}

const std::vector<float>& OperatorContext::floats_arg(std::string_view name) const {
  return typed_arg(name, ArgType::Floats).floats;
}

const std::vector<std::string>& OperatorContext::strings_arg(std::string_view name) const {
  return typed_arg(name, ArgType::Strings).strings;
}

int OperatorContext::axis_arg(std::string_view name, int rank) const {
  return normalize_axis(int_arg(name), rank, std::string(name).c_str());
}

int OperatorContext::choice_arg(std::string_view name,
                                std::initializer_list<std::string_view> choices) const {
  const std::string& value = string_arg(name);
  const auto found = std::find(choices.begin(), choices.end(), value);
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  std::string listed;
  for (const std::string_view choice : choices) {
    listed += concat({listed.empty() ? "'" : ", '", choice, "'"});
  }
  OPREG_FAIL("argument '", name, "' must be one of ", listed, ", got '", value, "'");
}

DType OperatorContext::dtype_arg(std::string_view name) const {
  const Argument& given = arg(name);
  const bool by_name = given.type == ArgType::String;
  const int64_t number = by_name ? -1 : int_arg(name);
  for (int code = 0; code < 32; ++code) {
    const auto dtype = static_cast<DType>(code);
    if (!kTensors.contains(dtype)) continue;
    const char* alias = dtype == DType::Float32   ? "float"
                        : dtype == DType::Float64 ? "double"
                                                  : dtype_name(dtype);
    const auto named = [&](const char* text) { return strcasecmp(given.s.c_str(), text) == 0; };
    if (by_name ? named(alias) || named(dtype_name(dtype)) : number == code) return dtype;
  }
  OPREG_FAIL("argument '", name, "' is not a tensor type: ", by_name ? given.s : concat({number}));
}

PlanContext::PlanContext(const Schema& schema, const OperatorSpec& spec, std::vector<Input> inputs)
    : OperatorContext(schema, spec), inputs_(std::move(inputs)), outputs_(spec.outputs.size()) {}

PlanContext::~PlanContext() = default;

const TensorInfo& PlanContext::input(int i) const {
  OPREG_CHECK(i >= 0 && has_input(i), "input ", i, " is needed here, but was not given");
  return *inputs_[i].info;
}

const Tensor& PlanContext::input_value(int i) {
  input(i);
  if (!inputs_[i].value) throw ValueUnknown{};
  read_values_ = true;
  return *inputs_[i].value;
}

Ints PlanContext::input_ints(int i) {
  OPREG_CHECK(kIntegers.contains(input(i).dtype), input_name(i), " must hold integers, got ",
              input(i));
  const Tensor& tensor = input_value(i);
  Ints values(tensor.size());
  convert_elements(DType::Int64, values.data(), tensor.dtype(), tensor.raw(), tensor.size());
  return values;
}

const TensorInfo& PlanContext::expect_rank(int i, int least, int most) const {
  const TensorInfo& info = input(i);
  if (info.rank() >= least && info.rank() <= most) return info;
  const std::string range = least == most      ? concat({least})
                            : most == kMaxRank ? concat({least, " or more"})
                                               : concat({least, " to ", most});
  OPREG_FAIL(input_name(i), " must have rank ", range, ", got shape ", info.shape);
}

void PlanContext::expect_shape(int i, const Shape& shape) const {
  OPREG_CHECK(input(i).shape == shape, input_name(i), " must have shape ", shape, ", got ",
              input(i).shape);
}

void PlanContext::expect_same_shape(int i, int other) const {
  OPREG_CHECK(input(i).shape == input(other).shape, input_name(i), " must have the shape of ",
              input_name(other), ", ", input(other).shape, ", got ", input(i).shape);
}

void PlanContext::expect_size(int i, int64_t size) const {
  OPREG_CHECK(input(i).size() == size, input_name(i), " must have ", size,
              size == 1 ? " element" : " elements", ", got shape ", input(i).shape);
}

void PlanContext::set_output(int j, DType dtype, const Shape& shape) {
  if (!has_output(j)) return;
  shape.checked_size();
  outputs_[j] = {{dtype, spec().device, shape}, false};
}

void PlanContext::defer_output(int j, DType dtype) {
  if (has_output(j)) outputs_[j] = {{dtype, spec().device, {}}, true};
}

DType PlanContext::dispatch() const {
  if (dispatch_ != DType::Undefined) return dispatch_;
  if (has_input(0)) return input(0).dtype;
  return outputs_.empty() ? DType::Undefined : outputs_[0].info.dtype;
}

void plan_like_input(PlanContext& c) { c.set_output(0, c.input(0)); }

double RunContext::scalar(int i) const {
  OPREG_CHECK(input(i).size() > 0, input_name(i), " is empty");
  if (input(i).dtype() == DType::Float32) return *input<float>(i);
  double value;
  convert_elements(DType::Float64, &value, input(i).dtype(), input(i).raw(), 1);
  return value;
}

Indices RunContext::indices(int i) const {
  const Tensor& tensor = input(i);
  OPREG_CHECK(kIndices.contains(tensor.dtype()), input_name(i), " must be ", kIndices, ", got ",
              tensor.dtype());
  return {tensor.raw(), tensor.size(), tensor.dtype() == DType::Int64};
}

Indices RunContext::checked_indices(int i, int64_t limit) const {
  const Indices values = indices(i);
  const int64_t bad = find_out_of_range(values, limit);
  OPREG_CHECK(bad == values.size, input_name(i), " has ", values[bad], " at position ", bad,
              ", which is out of the range [0, ", limit, ")");
  return values;
}

Indices RunContext::checked_lengths(int i, int64_t total) const {
  const Indices lengths = indices(i);
  int64_t sum = 0;
  for (int64_t k = 0; k < lengths.size; ++k) {
    OPREG_CHECK(lengths[k] >= 0, input_name(i), " has the negative length ", lengths[k],
                " at position ", k);
    OPREG_CHECK(!__builtin_add_overflow(sum, lengths[k], &sum), "the lengths in ", input_name(i),
                " must add up to ", total, ", but their sum overflows");
  }
  OPREG_CHECK(sum == total, "the lengths in ", input_name(i), " must add up to ", total, ", got ",
              sum);
  return lengths;
}

void RunContext::fail_object(int i) const {
  const Object* object = input(i).object();
  OPREG_FAIL(input_name(i), " holds the wrong kind of thing: ",
             object ? object->type_name() : to_string(input(i).info()));
}

}  // namespace opreg
