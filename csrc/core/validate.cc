#include "core/validate.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

namespace opreg {
namespace {

using Ports = std::vector<Schema::Port>;

// Caffe2's helpers pass these to operators that have no use for them.
constexpr std::string_view kOldHints[] = {"use_cudnn",
                                          "cudnn_exhaustive_search",
                                          "exhaustive_search",
                                          "ws_nbytes_limit",
                                          "order",
                                          "is_test",
                                          "shared_buffer",
                                          "float16_compute",
                                          "enable_tensor_core",
                                          "deterministic",
                                          "cudnn_state",
                                          "force_algo",
                                          "force_algo_fwd",
                                          "force_algo_dgrad",
                                          "force_algo_wgrad",
                                          "algo",
                                          "convolution_transform_strategy",
                                          "net_pos",
                                          "allow_broadcast_fastpath"};

void check_count(const Ports& ports, const std::vector<std::string>& blobs, const char* kind) {
  const int count = static_cast<int>(blobs.size());
  int least = 0;
  bool unbounded = false;
  for (const Schema::Port& port : ports) {
    least += port.least;
    unbounded |= port.count == Schema::Count::Many;
  }
  const int most = static_cast<int>(ports.size());
  if (count < least || (count > most && !unbounded)) {
    std::string names;
    for (const Schema::Port& port : ports) names += (names.empty() ? " (" : ", ") + port.name;
    const std::string range = unbounded      ? concat({"at least ", least})
                              : least < most ? concat({least, " to ", most})
                                             : concat({least});
    OPREG_FAIL("the number of ", kind, "s must be ", range, names, names.empty() ? "" : ")",
               ", got ", count);
  }
  for (int i = 0; i < count; ++i) {
    const Schema::Port& port = ports[port_at(ports, i, count)];
    OPREG_CHECK(!blobs[i].empty() || port.count == Schema::Count::Optional, kind, " ", port.name,
                " has an empty name");
  }
}

bool is_whole(double x) { return x == std::floor(x) && std::abs(x) < 0x1p63; }

// Makes the conversions that lose nothing a caller could have meant, and says if there was one.
bool convert_argument(Argument& arg, ArgType wanted) {
  const auto is = [&](ArgType from, ArgType to) { return arg.type == from && wanted == to; };
  if (arg.type == wanted || wanted == ArgType::Any) return true;
  if (is(ArgType::Int, ArgType::Float)) {
    arg.f = static_cast<double>(arg.i);
  } else if (is(ArgType::Float, ArgType::Int) && is_whole(arg.f)) {
    arg.i = static_cast<int64_t>(arg.f);
  } else if (is(ArgType::Int, ArgType::Ints)) {
    arg.ints = {arg.i};
  } else if (is(ArgType::Int, ArgType::Floats)) {
    arg.floats = {static_cast<float>(arg.i)};
  } else if (is(ArgType::Float, ArgType::Floats)) {
    arg.floats = {static_cast<float>(arg.f)};
  } else if (is(ArgType::String, ArgType::Strings)) {
    arg.strings = {arg.s};
  } else if (is(ArgType::Ints, ArgType::Floats)) {
    arg.floats.assign(arg.ints.begin(), arg.ints.end());
  } else if (is(ArgType::Floats, ArgType::Ints) &&
             std::all_of(arg.floats.begin(), arg.floats.end(), is_whole)) {
    arg.ints.assign(arg.floats.begin(), arg.floats.end());
  } else if (!(is(ArgType::Ints, ArgType::Strings) && arg.ints.empty())) {
    return false;
  }
  arg.type = wanted;
  return true;
}

template <class Names>
bool contains(const Names& names, std::string_view name) {
  return std::find(std::begin(names), std::end(names), name) != std::end(names);
}

std::vector<std::string> check_arguments(const Schema& schema, OperatorSpec& spec) {
  std::vector<std::string> warnings;
  for (Argument& arg : spec.args) {
    if (const Schema::Parameter* parameter = schema.find_parameter(arg.name)) {
      const ArgType wanted = parameter->fallback.type;
      OPREG_CHECK(convert_argument(arg, wanted), "argument '", arg.name, "' must be of type ",
                  arg_type_name(wanted), ", got ", arg_type_name(arg.type));
    } else if (!contains(kOldHints, arg.name) && !contains(schema->ignored_args, arg.name) &&
               !contains(schema->ignored_args, "*")) {
      std::vector<std::string> known;
      for (const auto& each : schema->parameters) known.push_back(each.fallback.name);
      warnings.push_back(concat({spec.type, " ignores the unknown argument '", arg.name, "'",
                                 suggestion(arg.name, known)}));
    }
  }
  for (const Schema::Parameter& parameter : schema->parameters) {
    const auto is_it = [&](const Argument& arg) { return arg.name == parameter.fallback.name; };
    OPREG_CHECK(!parameter.required || std::any_of(spec.args.begin(), spec.args.end(), is_it),
                "argument '", parameter.fallback.name, "' is required");
  }
  return warnings;
}

// The first blob of a port.
int first_position(const Ports& ports, int port, int count) {
  const int later = count - (static_cast<int>(ports.size()) - port);
  const bool after_many = std::any_of(ports.begin(), ports.begin() + port, [](const auto& each) {
    return each.count == Schema::Count::Many;
  });
  return after_many ? later : port;
}

// The input that `rule` pairs with output `j`, or -1.
int partner(const Schema& schema, const OperatorSpec& spec, const Schema::InPlace& rule, int j) {
  const int inputs = static_cast<int>(spec.inputs.size());
  const int outputs = static_cast<int>(spec.outputs.size());
  if (port_at(schema->outputs, j, outputs) != rule.output) return -1;
  const int i = first_position(schema->inputs, rule.input, inputs) + j -
                first_position(schema->outputs, rule.output, outputs);
  return i < inputs && port_at(schema->inputs, i, inputs) == rule.input ? i : -1;
}

void check_outputs(const Schema& schema, const OperatorSpec& spec) {
  std::unordered_set<std::string_view> seen;
  for (int j = 0; j < static_cast<int>(spec.outputs.size()); ++j) {
    const std::string& blob = spec.outputs[j];
    if (blob.empty()) continue;
    OPREG_CHECK(spec.outputs.size() == 1 || seen.insert(blob).second, "blob '", blob,
                "' is given for two outputs");
    for (const Schema::InPlace& rule : schema->in_place) {
      const int i = rule.required ? partner(schema, spec, rule, j) : -1;
      OPREG_CHECK(i < 0 || spec.inputs[i] == blob, schema->inputs[rule.input].name,
                  " is updated in place, so output ", j, " must be '", spec.inputs[i], "', got '",
                  blob, "'");
    }
  }
}

}  // namespace

const char* arg_type_name(ArgType type) {
  constexpr const char* kNames[] = {"int",     "float",  "string", "ints", "floats",
                                    "strings", "tensor", "net",    "any"};
  return kNames[static_cast<int>(type)];
}

std::vector<std::string> validate_spec(const Schema& schema, OperatorSpec& spec) {
  check_count(schema->inputs, spec.inputs, "input");
  check_count(schema->outputs, spec.outputs, "output");
  check_outputs(schema, spec);
  return check_arguments(schema, spec);
}

std::shared_ptr<void> make_plan(PlanContext& c) {
  const Ports& ports = c.schema()->inputs;
  for (int i = 0; i < c.num_inputs(); ++i) {
    if (!c.has_input(i)) continue;
    const Schema::Port& port = ports[port_at(ports, i, c.num_inputs())];
    const DType dtype = c.input(i).dtype;
    OPREG_CHECK(dtype != DType::Undefined, c.input_name(i), " has no value yet");
    OPREG_CHECK(port.dtypes.contains(dtype), c.input_name(i), " must be ", port.dtypes, ", got ",
                dtype);
    const int model = port.like < 0 ? i : first_position(ports, port.like, c.num_inputs());
    OPREG_CHECK(!c.has_input(model) || dtype == c.input(model).dtype, c.input_name(i), " must be ",
                c.input(model).dtype, " like ", c.input_name(model), ", got ", dtype);
  }
  const Planner& planner = c.schema()->planner;
  return planner.call ? planner.call(planner.function, c) : nullptr;
}

const Schema::InPlace* find_in_place(const OperatorContext& c, int i, int j) {
  for (const Schema::InPlace& rule : c.schema()->in_place) {
    if (partner(c.schema(), c.spec(), rule, j) == i) return &rule;
  }
  return nullptr;
}

}  // namespace opreg
