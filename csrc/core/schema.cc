#include "core/schema.h"

#include <algorithm>

namespace opreg {

std::shared_ptr<void> Planner::own(void* plan, void (*destroy)(void*)) { return {plan, destroy}; }

Kernel::Kernel(void (*run)(RunContext&), DType type)
    : ErasedFunction{reinterpret_cast<void (*)()>(run), nullptr},
      call([](void (*function)(), RunContext& c, const void*) {
        reinterpret_cast<void (*)(RunContext&)>(function)(c);
      }),
      dtype(type) {}

Schema::Schema(std::string_view name, std::string_view family) {
  fields_.name = name;
  fields_.family = family;
}

Schema& Schema::doc(std::string_view text) {
  fields_.doc = text;
  return *this;
}

int Schema::find_port(const std::vector<Port>& ports, std::string_view name) {
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i].name == name) return static_cast<int>(i);
  }
  fields_.mistake = concat({"'", name, "' is used before it is declared"});
  return -1;
}

Schema& Schema::add_input(std::string_view name, Accepts types, std::string_view doc, Count count,
                          int least) {
  const int like = types.like ? find_port(fields_.inputs, types.like) : -1;
  const DTypes dtypes = like >= 0 ? fields_.inputs[like].dtypes : types.dtypes;
  fields_.inputs.push_back({std::string(name), std::string(doc), count, least, dtypes, like});
  return *this;
}

Schema& Schema::input(std::string_view name, Accepts types, std::string_view doc) {
  return add_input(name, types, doc, Count::One, 1);
}

Schema& Schema::optional_input(std::string_view name, Accepts types, std::string_view doc) {
  return add_input(name, types, doc, Count::Optional, 0);
}

Schema& Schema::variadic_input(std::string_view name, Accepts types, std::string_view doc,
                               int least) {
  return add_input(name, types, doc, Count::Many, least);
}

Schema& Schema::same_type_inputs(std::string_view name, DTypes types, std::string_view doc,
                                 int least) {
  variadic_input(name, types, doc, least);
  fields_.inputs.back().like = static_cast<int>(fields_.inputs.size()) - 1;
  return *this;
}

Schema& Schema::output(std::string_view name, std::string_view doc) {
  fields_.outputs.push_back({std::string(name), std::string(doc), Count::One, 1, {}, -1});
  return *this;
}

Schema& Schema::optional_output(std::string_view name, std::string_view doc) {
  fields_.outputs.push_back({std::string(name), std::string(doc), Count::Optional, 0, {}, -1});
  return *this;
}

Schema& Schema::variadic_output(std::string_view name, std::string_view doc, int least) {
  fields_.outputs.push_back({std::string(name), std::string(doc), Count::Many, least, {}, -1});
  return *this;
}

Schema::Parameter& Schema::add_parameter(std::string_view name, ArgType type,
                                         std::string_view doc) {
  if (find_parameter(name)) fields_.mistake = concat({"argument '", name, "' is declared twice"});
  Parameter& parameter = fields_.parameters.emplace_back();
  parameter.fallback.name = name;
  parameter.fallback.type = type;
  parameter.doc = doc;
  parameter.has_default = true;
  return parameter;
}

Schema& Schema::arg(std::string_view name, int fallback, std::string_view doc) {
  return arg(name, int64_t{fallback}, doc);
}

Schema& Schema::arg(std::string_view name, int64_t fallback, std::string_view doc) {
  add_parameter(name, ArgType::Int, doc).fallback.i = fallback;
  return *this;
}

Schema& Schema::arg(std::string_view name, double fallback, std::string_view doc) {
  add_parameter(name, ArgType::Float, doc).fallback.f = fallback;
  return *this;
}

Schema& Schema::arg(std::string_view name, const char* fallback, std::string_view doc) {
  add_parameter(name, ArgType::String, doc).fallback.s = fallback;
  return *this;
}

Schema& Schema::optional_arg(std::string_view name, ArgType type, std::string_view doc) {
  add_parameter(name, type, doc).has_default = false;
  return *this;
}

Schema& Schema::required_arg(std::string_view name, ArgType type, std::string_view doc) {
  optional_arg(name, type, doc);
  fields_.parameters.back().required = true;
  return *this;
}

Schema& Schema::ignore_args(Names names) {
  for (const std::string_view name : names) fields_.ignored_args.emplace_back(name);
  return *this;
}

Schema& Schema::add_in_place(std::string_view input, std::string_view output, bool required) {
  fields_.in_place.push_back(
      {find_port(fields_.inputs, input), find_port(fields_.outputs, output), required});
  return *this;
}

Schema& Schema::allow_in_place(std::string_view input, std::string_view output) {
  return add_in_place(input, output, false);
}

Schema& Schema::require_in_place(std::string_view input, std::string_view output) {
  return add_in_place(input, output, true);
}

Schema& Schema::accumulates_noise() {
  fields_.accumulates_noise = true;
  return effect(Effect::Random);
}

Schema& Schema::trait(Trait trait, std::string_view value) {
  fields_.traits.emplace_back(trait.name, value);
  return *this;
}

Schema& Schema::effect(Effect effect) {
  fields_.effects |= static_cast<uint8_t>(effect);
  return *this;
}

Schema& Schema::plan(Planner planner) {
  fields_.planner = planner;
  return *this;
}

Schema& Schema::kernel(DeviceType device, std::string_view engine, const Kernel& kernel) {
  fields_.kernels.push_back({device, std::string(engine), kernel});
  return *this;
}

Schema& Schema::procedure(ProcedureFactory factory) {
  fields_.procedure = factory;
  return *this;
}

Schema& Schema::data(std::shared_ptr<void> data) {
  fields_.data = std::move(data);
  return *this;
}

Schema& Schema::gradient(std::string_view type, Names inputs, Names outputs) {
  fields_.gradient = {GradientKind::Recipe,
                      std::string(type),
                      {inputs.begin(), inputs.end()},
                      {outputs.begin(), outputs.end()}};
  return *this;
}

Schema& Schema::zero_gradient() {
  fields_.gradient = {GradientKind::Zero, {}, {}, {}};
  return *this;
}

Schema& Schema::not_differentiable() {
  fields_.gradient = {GradientKind::None, {}, {}, {}};
  return *this;
}

const Schema::Parameter* Schema::find_parameter(std::string_view name) const {
  for (const Parameter& parameter : fields_.parameters) {
    if (parameter.fallback.name == name) return &parameter;
  }
  return nullptr;
}

int port_at(const std::vector<Schema::Port>& ports, int position, int count) {
  const auto many = std::find_if(ports.begin(), ports.end(), [](const Schema::Port& port) {
    return port.count == Schema::Count::Many;
  });
  const int first = static_cast<int>(many - ports.begin());
  if (many == ports.end() || position < first) return position;
  return std::max(first, static_cast<int>(ports.size()) - (count - position));
}

}  // namespace opreg
