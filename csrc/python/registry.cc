// The registry: reading schemas, shape inference, and declaring operators from Python.
#include "core/net.h"
#include "python/bindings.h"

namespace opreg::python {
namespace {

py::list describe_ports(const std::vector<Schema::Port>& ports) {
  constexpr const char* kCounts[] = {"one", "optional", "many"};
  py::list described;
  for (const Schema::Port& port : ports) {
    described.append(py::make_tuple(port.name, port.doc, kCounts[static_cast<int>(port.count)],
                                    port.least, port.dtypes.bits, port.like));
  }
  return described;
}

// In the order of the fields of opreg.graph.schema.Schema.
py::tuple describe(const std::string& name) {
  constexpr const char* kKinds[] = {"rule", "recipe", "zero", "none"};
  const Schema& schema = schema_for(name);
  py::list parameters, in_place, kernels;
  for (const Schema::Parameter& each : schema->parameters) {
    parameters.append(py::make_tuple(
        each.fallback.name, each.doc, arg_type_name(each.fallback.type),
        each.has_default ? from_argument(each.fallback) : py::none(), each.required));
  }
  for (const Schema::InPlace& rule : schema->in_place) {
    in_place.append(py::make_tuple(rule.input, rule.output, rule.required));
  }
  for (const Schema::Binding& binding : schema->kernels) {
    kernels.append(py::make_tuple(static_cast<int>(binding.device), binding.engine));
  }
  const Schema::Gradient& gradient = schema->gradient;
  return py::make_tuple(schema->family, schema->doc, describe_ports(schema->inputs),
                        describe_ports(schema->outputs), parameters, in_place, schema->effects,
                        kernels,
                        py::make_tuple(kKinds[static_cast<int>(gradient.kind)], gradient.type,
                                       gradient.inputs, gradient.outputs),
                        schema->traits);
}

// Each input is None, a Tensor, or (data type, shape). Each output is (data type, shape or None).
py::list infer(py::handle op, const py::list& known) {
  std::vector<TensorInfo> infos(known.size());
  std::vector<PlanContext::Input> inputs(known.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (py::isinstance<Tensor>(known[i])) {
      const auto& tensor = known[i].cast<const Tensor&>();
      inputs[i] = {&tensor.info(), tensor.info().device.is_cpu() ? &tensor : nullptr};
    } else if (!known[i].is_none()) {
      const auto [code, dims] = known[i].cast<std::pair<int, Ints>>();
      OPREG_CHECK(code >= 0 && code < 32, "no tensor type has the number ", code);
      infos[i] = {static_cast<DType>(code), {}, dims};
      infos[i].shape.checked_size();
      inputs[i].info = &infos[i];
    }
  }
  py::list outputs;
  for (const auto& [info, deferred] : infer_outputs(to_operator_spec(op), std::move(inputs))) {
    outputs.append(py::make_tuple(static_cast<int>(info.dtype),
                                  deferred ? py::none() : py::cast(info.shape.to_vector())));
  }
  return outputs;
}

// Turns opreg.Error back into an Error, to which the executor adds the operator's place.
template <class F>
void call_python(const F& call) {
  with_gil([&] {
    try {
      call();
    } catch (const py::error_already_set& error) {
      if (error.type().ptr() != error_type) throw;
      OPREG_FAIL(std::string(py::str(error.value())));
    }
  });
}

class PythonProcedure : public Procedure {
 public:
  PythonProcedure(const OperatorContext& c, Workspace& workspace) {
    if (c.schema()->effects & static_cast<uint8_t>(Effect::Random)) {
      // A procedure is made by the bound operator that runs it.
      random_ = &static_cast<RunContext&>(const_cast<OperatorContext&>(c));
    }
    call_python([&] {
      py::dict args;
      for (const Argument& given : c.spec().args) args[py::str(given.name)] = from_argument(given);
      const py::handle factory = static_cast<PyObject*>(c.schema()->data.get());
      run_ = keep_alive(
          factory(workspace.shared_from_this(), c.spec().inputs, c.spec().outputs, args));
    });
  }

  void run() override {
    const py::handle function = static_cast<PyObject*>(run_.get());
    call_python([&] { random_ ? function(random_->random().key) : function(); });
  }

 private:
  std::shared_ptr<void> run_;
  RunContext* random_ = nullptr;  // If it draws random numbers.
};

ArgType to_arg_type(const std::string& name) {
  auto type = ArgType::Int;
  while (type != ArgType::Any && name != arg_type_name(type)) type = ArgType(int(type) + 1);
  return type;
}

using PortFields = std::tuple<std::string, std::string, std::string, int, uint32_t>;
using ParameterFields = std::tuple<std::string, std::string, std::string, py::object, bool>;

void declare_ports(Schema& schema, const std::vector<PortFields>& inputs,
                   const std::vector<PortFields>& outputs) {
  for (const auto& [name, doc, count, least, bits] : inputs) {
    DTypes dtypes;
    dtypes.bits = bits;
    if (count == "one") schema.input(name, dtypes, doc);
    if (count == "optional") schema.optional_input(name, dtypes, doc);
    if (count == "many") schema.variadic_input(name, dtypes, doc, least);
  }
  for (const auto& [name, doc, count, least, bits] : outputs) {
    if (count == "one") schema.output(name, doc);
    if (count == "optional") schema.optional_output(name, doc);
    if (count == "many") schema.variadic_output(name, doc, least);
  }
}

void declare_parameter(Schema& schema, const ParameterFields& fields) {
  const auto& [name, doc, type, fallback, required] = fields;
  if (required) {
    schema.required_arg(name, to_arg_type(type), doc);
  } else if (!fallback.is_none() && type == "int") {
    schema.arg(name, fallback.cast<int64_t>(), doc);
  } else if (!fallback.is_none() && type == "float") {
    schema.arg(name, fallback.cast<double>(), doc);
  } else if (!fallback.is_none() && type == "string") {
    schema.arg(name, fallback.cast<std::string>().c_str(), doc);
  } else {
    schema.optional_arg(name, to_arg_type(type), doc);
  }
}

template <bool kReplace>
void register_procedure(const std::string& name, const std::string& family, const std::string& doc,
                        const std::vector<PortFields>& inputs,
                        const std::vector<PortFields>& outputs,
                        const std::vector<ParameterFields>& parameters,
                        const std::vector<std::string>& ignored, uint8_t effects,
                        const std::string& gradient,
                        const std::vector<std::pair<std::string, std::string>>& traits,
                        py::object factory) {
  Schema schema(name, family);
  schema.doc(doc).effect(static_cast<Effect>(effects));
  declare_ports(schema, inputs, outputs);
  for (const ParameterFields& fields : parameters) declare_parameter(schema, fields);
  for (const std::string& each : ignored) schema.ignore_args({each});
  for (const auto& [trait, value] : traits) schema.trait({trait.c_str()}, value);
  if (gradient == "zero") schema.zero_gradient();
  if (gradient == "none") schema.not_differentiable();
  schema.plan(+[](PlanContext&) {});  // Having a plan has the inputs' types checked.
  schema.procedure(
      [](const OperatorContext& c, Workspace& workspace) -> std::unique_ptr<Procedure> {
        return std::make_unique<PythonProcedure>(c, workspace);
      });
  schema.data(keep_alive(std::move(factory)));
  register_operator(std::move(schema), kReplace);
}

}  // namespace

void bind_registry(py::module_& module) {
  module.def("operator_names", operator_names);
  module.def("has_operator", [](const std::string& name) { return find_schema(name) != nullptr; });
  module.def("describe", describe);
  module.def("infer", infer);
  module.def("register_procedure", register_procedure<false>);
  module.def("replace_procedure", register_procedure<true>);
  module.def("load_library", load_library);
}

}  // namespace opreg::python
