#include "ops/optimizers/update.h"

#include <optional>

#include "kernels/optimizers/rounding.h"

namespace opreg::optimizers {
namespace {

bool has_input(const OperatorContext& c, int i) { return i != Layout::kAbsent && c.has_input(i); }
bool has_output(const OperatorContext& c, int j) { return j != Layout::kAbsent && c.has_output(j); }

template <class T>
void set_member(RuleBytes& rule, size_t offset, T value) {
  std::memcpy(rule.bytes + offset, &value, sizeof value);
}

void check_definition(const Layout& layout) {
  const Definition& definition = layout.definition;
  OPREG_CHECK(static_cast<int>(layout.states.size()) == definition.element_states, "the rule has ",
              definition.element_states, " states per element, but its declaration names ",
              layout.states.size());
  OPREG_CHECK((layout.row_state.input != Layout::kAbsent) == (definition.row_state.bits != 0),
              "a declaration names a state per row exactly if its rule has a RowState");
  OPREG_CHECK(layout.reports.size() <= 2, "a rule can report at most two tensors");
}

double in_range(std::string_view name, double value, const Range& range) {
  OPREG_CHECK(value >= range.least && value <= range.most, "argument '", name, "' must be ",
              range.description, ", got ", value);
  return value;
}

// Caffe2 makes no difference between a scalar and a vector of one.
void expect_like(const PlanContext& c, int i, int model) {
  if (c.input(i).size() != 1 || c.input(model).size() != 1) c.expect_same_shape(i, model);
}

void check_gradient(const PlanContext& c, const Layout& layout, int model) {
  if (layout.form == Form::Dense) return expect_like(c, layout.grad, model);
  if (layout.form == Form::Sparse)
    return expect_row_per_index(c, layout.grad, model, layout.indices);
  c.expect_rank(layout.indices, 1);
  c.expect_rank(layout.lengths, 1);
  expect_row_per_index(c, layout.grad, model, layout.lengths);
  if (has_input(c, layout.weights)) c.expect_same_shape(layout.weights, layout.indices);
}

// The tensor to update: the output, holding the input's values.
Rows updated(const RunContext& c, Layout::Updated port, int64_t width, const Driver& driver) {
  if (port.input == Layout::kAbsent) return {nullptr, RowFormat::Absent, width};
  const Tensor& input = c.input(port.input);
  Tensor& output = c.output(port.output);
  if (output.raw() != input.raw()) driver.copy(output, input);
  return rows_of(output, width);
}

// Parameters that share a seed differ by their names.
RandomStream noise_of(RunContext& c, const Layout& layout) {
  if (!has_input(c, layout.seed)) return c.random();
  RandomStream stream = {mix_bits(c.indices(layout.seed)[0])};
  for (const unsigned char letter : c.spec().outputs[std::max(layout.param.output, 0)]) {
    stream = stream.fork(letter);
  }
  return stream;
}

Tables gather_tables(RunContext& c, const UpdatePlan& plan, int64_t width, const Driver& driver) {
  const Layout& layout = *plan.layout;
  Tables tables;
  tables.param = updated(c, layout.param, width, driver);
  tables.row_state = updated(c, layout.row_state, 1, driver);
  for (size_t k = 0; k < layout.states.size(); ++k) {
    tables.states[k] = updated(c, layout.states[k], width << layout.definition.paired, driver);
  }
  for (size_t k = 0; k < layout.reports.size(); ++k) {
    const int j = layout.reports[k];
    if (has_output(c, j)) tables.reports[k] = rows_of(c.output(j), width);
  }
  tables.stochastic = plan.stochastic;
  if (plan.stochastic) tables.random = noise_of(c, layout);
  return tables;
}

void write_tensor_state(const RunContext& c, const Layout& layout, const Tables& tables,
                        float value, const Driver& driver) {
  Tensor& state = c.output(layout.tensor_state.output);
  if (tables.stochastic) {
    const auto noise = static_cast<uint32_t>(tables.random.fork(0).bits(0));
    visit_dtype<Float16, BFloat16>(state.dtype(),
                                   [&](auto tag) { value = round_randomly(value, noise, tag); });
  }
  driver.write(state, value);
}

class CpuDriver : public Driver {
  void copy(Tensor& to, const Tensor& from) const override {
    convert_elements(to.dtype(), to.raw(), from.dtype(), from.raw(), from.size());
  }
  void write(Tensor& scalar, double value) const override { write_scalar(scalar, value); }

  void write_weights_grad(Tensor& result, const Walk& given, const Tables& tables) const override {
    Walk walk = given;
    walk.scale = 1;
    walk.bags.weights = nullptr;
    walk.summed = false;
    const Scratch<Products> products(walk.count);
    for_each_batch(walk, [&](const Batch& batch) {
      simd<ProductKernel>().measure(products.data(), tables.param, batch);
    });
    const Scratch<float> values(walk.count);
    for (int64_t i = 0; i < walk.count; ++i) values[i] = walk.width ? products[i].param_grad : 0;
    convert_elements(result.dtype(), result.raw(), DType::Float32, values.data(), walk.count);
  }

  Totals totals(const Walk& walk, const Tables& tables) const override {
    return total_products(walk, tables.param);
  }
  void update(const Definition& definition, const RuleBytes& rule, const Walk& given,
              const Tables& tables) const override {
    Walk walk = given;
    // A repeated row reports where it first comes, and zeros elsewhere.
    std::optional<Scratch<char>> gradient;
    for (const Rows& report : tables.reports) {
      const int64_t bytes = walk.summed ? walk.count * report.stride : 0;
      if (bytes == 0) continue;
      if (report.data == walk.grad.data) {
        walk.grad.data = std::memcpy(gradient.emplace(bytes).data(), report.data, bytes);
      }
      std::memset(report.data, 0, bytes);
    }
    for_each_batch(walk, [&](const Batch& batch) { definition.update(rule, tables, batch); });
  }
};

}  // namespace

Settings read_settings(const Layout& layout, const std::function<double(const char*)>& argument) {
  check_definition(layout);
  Settings settings = {};
  settings.layout = &layout;
  const auto number = [&](const char* name, const Range& range) {
    return in_range(name, argument(name), range);
  };
  for (const auto& [name, doc, offset, flag, fallback, range] : layout.definition.arguments) {
    if (flag) {
      set_member(settings.rule, offset, argument(name.c_str()) != 0);
    } else {
      set_member(settings.rule, offset, static_cast<float>(number(name.c_str(), range)));
    }
  }
  const double loss_scale = number("loss_scale", kFinite);
  OPREG_CHECK(std::abs(loss_scale) >= kPositive.least, "argument 'loss_scale' must not be 0");
  settings.grad_scale = static_cast<float>(1 / loss_scale);
  if (!layout.own_weight_decay && layout.param.input != Layout::kAbsent) {
    settings.weight_decay = static_cast<float>(number("weight_decay", kFinite));
  }
  settings.stochastic = argument("stochastic_rounding") != 0 ||
                        (layout.lengths != Layout::kAbsent && argument("round_option") != 0);
  settings.summed = layout.form != Form::Dense && argument("sum_duplicates") != 0;
  return settings;
}

void set_rate(const Definition& definition, RuleBytes& rule, double lr) {
  const auto rate = static_cast<float>(lr);
  OPREG_CHECK(definition.lr_argument.empty() || rate > 0, "the learning rate, ",
              definition.lr_argument, ", must be above 0, got ", rate);
  set_member(rule, definition.lr_offset, rate);
}

void set_norms(Step& step, const Totals& totals) {
  step.param_squares = totals.param_param;
  step.grad_squares = totals.grad_grad;
  const double decay = step.weight_decay;
  const double added =
      decay == 0 ? 0 : decay * (2 * totals.param_grad + decay * totals.param_param);
  step.decayed_grad_squares = std::max(totals.grad_grad + added, 0.0);
}

DType next_state_type(const PlanContext& c, const Layout& layout, int i) {
  const DType given = c.input(i).dtype;
  const bool by_row = i == layout.row_state.input;
  if (by_row && layout.definition.row_state.contains(given)) return given;
  const bool by_element = !by_row && i != layout.tensor_state.input;
  const bool widen = by_element && given == DType::Float16 && c.bool_arg("widen_state");
  return widen || kIndices.contains(given) ? DType::Float32 : given;
}

UpdatePlan plan_update(PlanContext& c) {
  const Layout& layout = *static_cast<const Layout*>(c.schema()->data.get());
  const auto argument = [&](const char* name) {
    const Argument& given = c.arg(name);
    return given.type == ArgType::Int ? static_cast<double>(given.i) : given.f;
  };
  UpdatePlan plan = {read_settings(layout, argument), 0, 0, 0};
  if (has_input(c, layout.counter)) plan.halflife = c.int_arg("counter_halflife");

  const int model = has_input(c, layout.param.input) ? layout.param.input : layout.grad;
  const Shape& shape = c.expect_min_rank(model, layout.form == Form::Dense ? 0 : 1).shape;
  plan.rows = shape.rank() > 0 ? shape[0] : 1;
  plan.width = shape.product_from(1);
  const auto set_state = [&](Layout::Updated state) {
    if (!has_output(c, state.output)) return;
    c.set_output(state.output, next_state_type(c, layout, state.input), c.input(state.input).shape);
  };
  for (const Layout::Updated& state : layout.states) {
    if (layout.definition.paired) {
      c.expect_shape(state.input, shape + Shape{2});
    } else {
      expect_like(c, state.input, model);
    }
    set_state(state);
  }
  for (const int i : {layout.row_state.input, layout.counter}) {
    if (has_input(c, i)) c.expect_size(i, plan.rows);
  }
  for (const int i : {layout.tensor_state.input, layout.lr, layout.iter, layout.seed}) {
    if (has_input(c, i)) c.expect_size(i, 1);
  }
  check_gradient(c, layout, model);

  const auto like = [&](int j, int i) {
    if (has_output(c, j)) c.set_output(j, c.input(i));
  };
  like(layout.param.output, layout.param.input);
  set_state(layout.row_state);
  set_state(layout.tensor_state);
  for (const int j : layout.reports) like(j, layout.grad);
  like(layout.tensor_report, layout.lr);
  like(layout.weights_grad, layout.weights);
  return plan;
}

Walk unchecked_walk(const RunContext& c, const UpdatePlan& plan) {
  const Layout& layout = *plan.layout;
  const bool by_row = has_input(c, layout.row_state.input);
  Walk walk = layout.form != Form::Dense ? Walk::over_indices(c.indices(layout.indices), plan.width)
              : by_row                   ? Walk::over_rows(plan.rows, plan.width)
                                         : Walk::over_elements(plan.rows * plan.width);
  if (has_input(c, layout.lengths)) walk.bags.count = c.input(layout.lengths).size();
  walk.bags.mean = layout.form == Form::FusedMean;
  walk.summed = plan.summed;
  walk.scale = plan.grad_scale;
  walk.weight_decay = plan.weight_decay;
  walk.row_state = by_row;
  walk.halflife = plan.halflife;
  if (plan.halflife > 0) walk.counts = c.input<double>(layout.counter);
  return walk;
}

void take_step(RunContext& c, const UpdatePlan& plan, Walk walk, const Driver& driver) {
  const Layout& layout = *plan.layout;
  const Definition& definition = layout.definition;
  RuleBytes rule = plan.rule;
  Step step;
  step.sparse = walk.sparse;
  step.weight_decay = plan.weight_decay;
  if (has_input(c, layout.iter)) step.number = read_iter(c, layout.iter) + 1;
  if (has_input(c, layout.lr)) set_rate(definition, rule, c.scalar(layout.lr));
  const bool has_state = has_input(c, layout.tensor_state.input);
  const float state = step.state = has_state ? c.scalar(layout.tensor_state.input) : 0;

  walk.grad = rows_of(c.input(layout.grad), walk.width);
  const Tables tables = gather_tables(c, plan, walk.width, driver);
  if (has_output(c, layout.weights_grad)) {
    // Uses the rows as the lookup saw them, so it must precede every update.
    driver.write_weights_grad(c.output(layout.weights_grad), walk, tables);
  }
  if (definition.norms) set_norms(step, driver.totals(walk, tables));
  definition.begin_step(rule, step);
  driver.update(definition, rule, walk, tables);
  if (has_state) write_tensor_state(c, layout, tables, walk.count > 0 ? step.state : state, driver);
  if (has_output(c, layout.tensor_report))
    driver.write(c.output(layout.tensor_report), step.report);
}

void run_update(RunContext& c, const UpdatePlan& plan) {
  Walk walk = unchecked_walk(c, plan);
  if (walk.sparse) c.checked_indices(plan.layout->indices, plan.rows);
  const Layout& layout = *plan.layout;
  std::optional<Scratch<int64_t>> offsets;
  if (has_input(c, layout.lengths)) {
    const Indices lengths = c.checked_lengths(layout.lengths, walk.count);
    int64_t* starts = offsets.emplace(lengths.size + 1).data();
    starts[0] = 0;
    for (int64_t bag = 0; bag < lengths.size; ++bag) starts[bag + 1] = starts[bag] + lengths[bag];
    walk.bags.offsets = starts;
  }
  std::optional<Scratch<float>> weights;
  if (has_input(c, layout.weights)) {
    const Tensor& given = c.input(layout.weights);
    walk.bags.weights = weights.emplace(walk.count).data();
    convert_elements(DType::Float32, weights->data(), given.dtype(), given.raw(), walk.count);
  }
  take_step(c, plan, walk, CpuDriver());
}

double float_arg_in(const OperatorContext& c, std::string_view name, const Range& range) {
  return in_range(name, c.float_arg(name), range);
}

void expect_row_per_index(const PlanContext& c, int i, int table, int indices) {
  const Shape &given = c.input(i).shape, row = c.expect_min_rank(table, 1).shape.from(1);
  const Shape wanted = c.input(indices).shape + row;
  OPREG_CHECK(given == wanted || given == Shape{c.input(indices).size()} + row, c.input_name(i),
              " must have a row of ", c.input_name(table), " for each element of ",
              c.input_name(indices), ", so shape ", wanted, ", got ", given);
}

int64_t read_iter(const RunContext& c, int i) {
  const int64_t iter = c.indices(i)[0];
  OPREG_CHECK(iter >= 0 && iter < INT64_MAX, c.input_name(i), " must be from 0 to ", INT64_MAX - 1,
              ", got ", iter);
  return iter;
}

void write_scalar(Tensor& tensor, double value) {
  convert_elements(tensor.dtype(), tensor.raw(), DType::Float64, &value, 1);
}

}  // namespace opreg::optimizers
