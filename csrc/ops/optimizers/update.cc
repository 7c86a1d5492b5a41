#include "ops/optimizers/update.h"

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

void read_arguments(const PlanContext& c, const Layout& layout, UpdatePlan& plan) {
  for (const auto& [name, doc, offset, flag, fallback, range] : layout.definition.arguments) {
    if (flag) {
      set_member(plan.rule, offset, c.bool_arg(name));
    } else {
      set_member(plan.rule, offset, static_cast<float>(float_arg_in(c, name, range)));
    }
  }
  const double loss_scale = float_arg_in(c, "loss_scale", kFinite);
  OPREG_CHECK(std::abs(loss_scale) >= kPositive.least, "argument 'loss_scale' must not be 0");
  plan.grad_scale = static_cast<float>(1 / loss_scale);
  if (!layout.own_weight_decay && has_input(c, layout.param.input)) {
    plan.weight_decay = static_cast<float>(float_arg_in(c, "weight_decay", kFinite));
  }
  if (has_input(c, layout.counter)) plan.halflife = c.int_arg("counter_halflife");
  plan.stochastic = c.bool_arg("stochastic_rounding") ||
                    (has_input(c, layout.lengths) && c.bool_arg("round_option"));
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
Array updated(const RunContext& c, Layout::Updated port, const Driver& driver) {
  if (port.input == Layout::kAbsent) return {};
  const Tensor& input = c.input(port.input);
  Tensor& output = c.output(port.output);
  if (output.raw() != input.raw()) driver.copy(output, input);
  return array_of(output);
}

Tables gather_tables(RunContext& c, const UpdatePlan& plan, const Walk& walk,
                     const Driver& driver) {
  const Layout& layout = *plan.layout;
  Tables tables;
  tables.param = updated(c, layout.param, driver);
  tables.row_state = updated(c, layout.row_state, driver);
  for (size_t k = 0; k < layout.states.size(); ++k)
    tables.states[k] = updated(c, layout.states[k], driver);
  tables.grad = array_of(c.input(layout.grad));
  for (size_t k = 0; k < layout.reports.size(); ++k) {
    if (has_output(c, layout.reports[k])) tables.reports[k] = array_of(c.output(layout.reports[k]));
  }
  tables.stride = walk.width;
  tables.stochastic = plan.stochastic;
  if (plan.stochastic) tables.random = c.random();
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
    copy_elements(from.dtype(), to.raw(), from.raw(), from.size());
  }
  void write(Tensor& scalar, double value) const override { write_scalar(scalar, value); }

  void write_weights_grad(Tensor& result, const Walk& given, const Tables& tables) const override {
    Walk walk = given;
    walk.scale = 1;
    walk.weights = nullptr;
    const Scratch<Products> products(walk.count);
    for_each_batch(walk, [&](const Batch& batch) {
      simd<ProductKernel>().measure(products.data(), tables, batch);
    });
    const Scratch<float> values(walk.count);
    for (int64_t i = 0; i < walk.count; ++i) values[i] = walk.width ? products[i].param_grad : 0;
    convert_elements(result.dtype(), result.raw(), DType::Float32, values.data(), walk.count);
  }

  Totals totals(const Walk& walk, const Tables& tables) const override {
    return total_products(walk, tables);
  }
  void update(const Definition& definition, const RuleBytes& rule, const Walk& walk,
              const Tables& tables) const override {
    for_each_batch(walk, [&](const Batch& batch) { definition.update(rule, tables, batch); });
  }
};

}  // namespace

UpdatePlan plan_update(PlanContext& c) {
  const Layout& layout = *static_cast<const Layout*>(c.schema()->data.get());
  check_definition(layout);
  UpdatePlan plan = {};
  plan.layout = &layout;
  read_arguments(c, layout, plan);

  const int model = has_input(c, layout.param.input) ? layout.param.input : layout.grad;
  const Shape& shape = c.expect_min_rank(model, layout.form == Form::Dense ? 0 : 1).shape;
  plan.rows = shape.rank() > 0 ? shape[0] : 1;
  plan.width = shape.product_from(1);
  for (const Layout::Updated& state : layout.states) {
    if (layout.definition.paired) {
      c.expect_shape(state.input, shape + Shape{2});
    } else {
      expect_like(c, state.input, model);
    }
    c.set_output(state.output, c.input(state.input));
  }
  for (const int i : {layout.row_state.input, layout.counter}) {
    if (has_input(c, i)) c.expect_size(i, plan.rows);
  }
  for (const int i : {layout.tensor_state.input, layout.lr, layout.iter}) {
    if (has_input(c, i)) c.expect_size(i, 1);
  }
  check_gradient(c, layout, model);

  const auto like = [&](int j, int i) {
    if (has_output(c, j)) c.set_output(j, c.input(i));
  };
  for (const auto& port : {layout.param, layout.row_state, layout.tensor_state}) {
    like(port.output, port.input);
  }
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
  walk.pooled = has_input(c, layout.lengths);
  if (walk.pooled) walk.lengths = c.indices(layout.lengths);
  walk.mean = layout.form == Form::FusedMean;
  walk.scale = plan.grad_scale;
  walk.weight_decay = plan.weight_decay;
  walk.row_state = by_row;
  walk.halflife = plan.halflife;
  if (plan.halflife > 0) walk.counts = c.input<double>(layout.counter);
  return walk;
}

void take_step(RunContext& c, const UpdatePlan& plan, const Walk& walk, const Driver& driver) {
  const Layout& layout = *plan.layout;
  const Definition& definition = layout.definition;
  RuleBytes rule = plan.rule;
  Step step;
  step.sparse = walk.sparse;
  step.weight_decay = plan.weight_decay;
  if (has_input(c, layout.iter)) step.number = read_iter(c, layout.iter) + 1;
  if (has_input(c, layout.lr)) {
    const auto lr = static_cast<float>(c.scalar(layout.lr));
    OPREG_CHECK(definition.lr_argument.empty() || lr > 0, c.input_name(layout.lr),
                " must be above 0, got ", lr);
    set_member(rule, definition.lr_offset, lr);
  }
  const bool has_state = has_input(c, layout.tensor_state.input);
  const float state = step.state = has_state ? c.scalar(layout.tensor_state.input) : 0;

  const Tables tables = gather_tables(c, plan, walk, driver);
  if (has_output(c, layout.weights_grad)) {
    // Uses the rows as the lookup saw them, so it must precede every update.
    driver.write_weights_grad(c.output(layout.weights_grad), walk, tables);
  }
  if (definition.norms) {
    const Totals totals = driver.totals(walk, tables);
    step.param_squares = totals.param_param;
    step.grad_squares = totals.grad_grad;
    const double decay = walk.weight_decay;
    const double added =
        decay == 0 ? 0 : decay * (2 * totals.param_grad + decay * totals.param_param);
    step.decayed_grad_squares = std::max(totals.grad_grad + added, 0.0);
  }
  definition.begin_step(rule, step);
  driver.update(definition, rule, walk, tables);
  if (has_state) write_tensor_state(c, layout, tables, walk.count > 0 ? step.state : state, driver);
  if (has_output(c, layout.tensor_report))
    driver.write(c.output(layout.tensor_report), step.report);
}

void run_update(RunContext& c, const UpdatePlan& plan) {
  Walk walk = unchecked_walk(c, plan);
  if (walk.sparse) c.checked_indices(plan.layout->indices, plan.rows);
  if (walk.pooled) c.checked_lengths(plan.layout->lengths, walk.count);
  if (!has_input(c, plan.layout->weights)) return take_step(c, plan, walk, CpuDriver());
  const Tensor& given = c.input(plan.layout->weights);
  const Scratch<float> weights(walk.count);
  convert_elements(DType::Float32, weights.data(), given.dtype(), given.raw(), walk.count);
  walk.weights = weights.data();
  take_step(c, plan, walk, CpuDriver());
}

double float_arg_in(const OperatorContext& c, std::string_view name, const Range& range) {
  const double value = c.float_arg(name);
  OPREG_CHECK(value >= range.least && value <= range.most, "argument '", name, "' must be ",
              range.description, ", got ", value);
  return value;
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
