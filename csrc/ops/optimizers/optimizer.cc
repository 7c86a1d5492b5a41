#include "core/traits.h"
#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

using Strings = std::vector<std::string>;

bool is_fused(Form form) { return form != Form::Dense && form != Form::Sparse; }

const char* lookup_name(Form form) {
  return form == Form::FusedSum    ? "SparseLengthsSum"
         : form == Form::FusedMean ? "SparseLengthsMean"
                                   : "SparseLengthsWeightedSum";
}

const char* pooling_name(Form form) {
  return form == Form::FusedSum ? "sum" : form == Form::FusedMean ? "mean" : "weighted_sum";
}

std::string describe_states(const Definition& definition) {
  std::string text;
  for (const auto& [name, doc, per] : definition.states) {
    const char* kind = per == Per::Tensor    ? "tensor"
                       : per == Per::Element ? (definition.paired ? "pair" : "element")
                       : definition.row_state.contains(DType::Int64) ? "row_count"
                                                                     : "row";
    text += concat({text.empty() ? "" : " ", name, ":", kind});
  }
  return text;
}

std::string form_doc(Form form) {
  if (form == Form::Dense) return "";
  if (form == Form::Sparse) return " Updates the indexed rows in place.";
  return concat({" Takes the gradient of the output of ", lookup_name(form),
                 " and updates the rows that it read, in place, without storing a "
                 "gradient for each index."});
}

Strings usual_outputs(const Definition& definition) {
  Strings names = {"param"};
  for (const auto& state : definition.states) names.push_back(state.name);
  return names;
}

Strings usual_inputs(const Definition& definition, Form form) {
  Strings names = usual_outputs(definition);
  if (form == Form::FusedWeightedSum) names.emplace_back("weights");
  if (form != Form::Dense) names.emplace_back("indices");
  names.emplace_back("grad");
  if (definition.lr_argument.empty()) names.emplace_back("lr");
  if (definition.iter) names.emplace_back("iter");
  if (is_fused(form)) names.emplace_back("lengths");
  return names;
}

const Definition::Port* find(const std::vector<Definition::Port>& ports, const std::string& name) {
  for (const auto& port : ports) {
    if (port.name == name) return &port;
  }
  return nullptr;
}

int position(const Strings& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  return found == names.end() ? Layout::kAbsent : static_cast<int>(found - names.begin());
}

void declare_input(Schema& schema, const Layout& layout, const std::string& name) {
  const Definition& definition = layout.definition;
  if (const auto* state = find(definition.states, name)) {
    const DTypes stored = state->per == Per::Row ? definition.row_state : kStored;
    schema.input(name, stored.contains(DType::Float32) ? stored | kIndices : stored, state->doc);
  } else if (name == "param") {
    schema.input(name, kStored, "The parameter.");
  } else if (name == "grad") {
    schema.input(name, kStored,
                 layout.form == Form::Dense    ? "The gradient."
                 : layout.form == Form::Sparse ? "The gradient: a row for each index."
                                               : "The gradient: a row for each bag.");
  } else if (name == "indices") {
    schema.input(name, kIndices, "The rows to update.");
  } else if (name == "lr") {
    schema.input(name, kFloats, "The learning rate: one number.");
  } else if (name == "iter") {
    schema.input(name, kIndices, "The number of earlier steps.");
  } else if (name == "lengths") {
    schema.input(name, kIndices, "How many indices each bag has.");
  } else if (name == "weights") {
    schema.input(name, kStored, "The weight of each index.");
  }
}

// Appends the optional ones to `names`.
void declare_inputs(Schema& schema, const Layout& layout, Strings& names) {
  const Definition& definition = layout.definition;
  for (const std::string& name : names) declare_input(schema, layout, name);
  if (!definition.lr_argument.empty()) {
    schema.optional_input(definition.lr_argument, kFloats, "Overrides the argument.");
    names.emplace_back("lr");
  }
  if (definition.counter && layout.form != Form::Dense) {
    schema.optional_input("counter", DType::Float64, "For each row, from RowWiseCounter.")
        .arg("counter_halflife", -1,
             "If positive, weight decay is multiplied by this over the row's counter.");
    names.emplace_back("counter");
  }
  schema.optional_input("seed", kIndices,
                        "One number, new at each step, that decides the stochastic rounding in "
                        "place of the workspace's random state.");
  names.emplace_back("seed");
}

void declare_outputs(Schema& schema, const Layout& layout, Strings& names) {
  const Definition& definition = layout.definition;
  for (const std::string& name : names) {
    const std::string port = "output_" + name;
    const auto* report = find(definition.reports, name);
    schema.output(port, report ? report->doc : concat({"The new ", name, "."}));
    if (report || layout.form == Form::Dense) {
      schema.allow_in_place(report ? "grad" : name, port);
    } else {
      schema.require_in_place(name, port);
    }
  }
  if (layout.form == Form::FusedWeightedSum) {
    schema.optional_output("weights_grad", "The gradient of the weights, still loss-scaled.");
    names.emplace_back("weights_grad");
  }
  for (const auto& report : definition.reports) {
    if (is_fused(layout.form) || position(names, report.name) != Layout::kAbsent) continue;
    const std::string port = "output_" + report.name;
    schema.optional_output(port, report.doc);
    if (report.per == Per::Element) schema.allow_in_place("grad", port);
    names.push_back(report.name);
  }
}

void declare_arguments(Schema& schema, Layout& layout) {
  for (const auto& argument : layout.definition.arguments) {
    layout.own_weight_decay |= argument.name == "weight_decay";
    if (argument.flag) {
      schema.arg(argument.name, static_cast<int>(argument.fallback), argument.doc);
    } else {
      schema.arg(argument.name, argument.fallback, argument.doc);
    }
  }
  if (!layout.own_weight_decay && layout.param.input != Layout::kAbsent) {
    schema.arg("weight_decay", 0.0, "This times the parameter is added to the gradient.");
  }
  schema.arg("loss_scale", 1.0, "The gradient is divided by this first.")
      .arg("stochastic_rounding", 0, "Rounds halves up or down at random, so small steps add up.")
      .arg("widen_state", 0, "Float16 states are replaced by float32 ones.");
  if (layout.form != Form::Dense) {
    schema.arg("sum_duplicates", 0,
               "A repeated row is updated once, with the float32 sum of its gradients. Otherwise "
               "its updates apply in order.");
  }
  if (is_fused(layout.form)) schema.arg("round_option", 0, "Caffe2's `stochastic_rounding`.");
  for (const std::string& name : layout.definition.ignored) schema.ignore_args({name});
}

void locate_ports(Layout& layout, const Strings& inputs, const Strings& outputs) {
  const auto updated = [&](std::string_view name) {
    return Layout::Updated{position(inputs, name), position(outputs, name)};
  };
  layout.param = updated("param");
  for (const auto& [name, doc, per] : layout.definition.states) {
    if (per == Per::Element) layout.states.push_back(updated(name));
    if (per == Per::Row) layout.row_state = updated(name);
    if (per == Per::Tensor) layout.tensor_state = updated(name);
  }
  for (const auto& [name, doc, per] : layout.definition.reports) {
    if (per == Per::Element) layout.reports.push_back(position(outputs, name));
    if (per == Per::Tensor) layout.tensor_report = position(outputs, name);
  }
  layout.indices = position(inputs, "indices");
  layout.grad = position(inputs, "grad");
  layout.lr = position(inputs, "lr");
  layout.iter = position(inputs, "iter");
  layout.lengths = position(inputs, "lengths");
  layout.weights = position(inputs, "weights");
  layout.counter = position(inputs, "counter");
  layout.seed = position(inputs, "seed");
  layout.weights_grad = position(outputs, "weights_grad");
}

}  // namespace

void OptimizerBase::add_form(Form form, std::string_view name, Schema::Names given_inputs,
                             Schema::Names given_outputs) {
  const Definition& definition = definition_;
  Strings inputs(given_inputs.begin(), given_inputs.end());
  Strings outputs(given_outputs.begin(), given_outputs.end());
  if (inputs.empty()) inputs = usual_inputs(definition, form);
  if (outputs.empty()) outputs = usual_outputs(definition);

  const auto layout = std::make_shared<Layout>();
  layout->definition = definition;
  layout->form = form;
  Schema& schema = declare(name, definition.file);
  declare_inputs(schema, *layout, inputs);
  declare_outputs(schema, *layout, outputs);
  locate_ports(*layout, inputs, outputs);
  declare_arguments(schema, *layout);
  const bool has_param = layout->param.input != Layout::kAbsent;
  std::string doc = definition.doc;
  doc.insert(std::min(doc.find("\n\n"), doc.size()),
             has_param ? form_doc(form) : " Gives the step without taking it.");
  schema.doc(doc)
      .accumulates_noise()
      .data(layout)
      .plan(plan_update)
      .cpu(run_update)
      .not_differentiable();
  if (has_param) forms_.emplace_back(form, &schema);
}

void OptimizerBase::add_fused(std::string_view name, std::string_view suffix) {
  for (const Form form : {Form::FusedSum, Form::FusedMean, Form::FusedWeightedSum}) {
    add_form(form, concat({name, "FusedWith", lookup_name(form), "Gradient", suffix}));
  }
}

OptimizerBase::OptimizerBase(const char* doc, const char* file) : definition_() {
  definition_.doc = doc;
  definition_.file = file;
}

OptimizerBase::~OptimizerBase() {
  // Where a form has two names, the first stands for it.
  const auto name_of = [&](Form wanted) -> std::string {
    for (const auto& [form, schema] : forms_) {
      if (form == wanted) return (*schema)->name;
    }
    return "";
  };
  const std::string forms =
      concat({name_of(Form::Dense), ",", name_of(Form::Sparse), ",", name_of(Form::FusedSum), ",",
              name_of(Form::FusedMean), ",", name_of(Form::FusedWeightedSum)});
  const std::string states = describe_states(definition_);
  for (const auto& [form, schema] : forms_) {
    schema->trait(traits::kUpdateRule, name_of(forms_.front().first))
        .trait(traits::kRuleForms, forms)
        .trait(traits::kRuleStates, states);
    if (definition_.subtracts) schema->trait(traits::kSubtracts);
    if (definition_.needs_float32_state) schema->trait(traits::kNeedsFloat32State);
    if (definition_.norms) schema->trait(traits::kTakesNorms);
    if (!is_fused(form)) continue;
    schema->trait(traits::kPooling, pooling_name(form))
        .trait(traits::kWeightedForm, name_of(Form::FusedWeightedSum));
  }
}

void OptimizerBase::add_port(std::vector<Definition::Port>& ports, const char* name,
                             const char* doc, Per per) {
  ports.push_back({name, doc, per});
}

void OptimizerBase::add_argument(const char* name, const char* doc, size_t offset, bool flag,
                                 double fallback, const Range& range) {
  definition_.arguments.push_back({name, doc, offset, flag, fallback, range});
}

}  // namespace opreg::optimizers
