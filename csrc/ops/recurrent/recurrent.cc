// RNN, GRU and LSTM layers, with their weights laid out as ONNX has them.
#include "kernels/recurrent/recurrent.h"

#include "core/operator.h"
#include "core/traits.h"
#include "ops/recurrent/duals.h"

namespace opreg {
namespace {

// The gradient operators go on with the outputs' gradients. Then the first takes what the layer
// saved, and the second a tangent for each operand.
enum Input {
  kX,
  kW,
  kR,
  kB,
  kLengths,
  kH,
  kC,
  kP,
  kSeeds,
  kSaved = kSeeds + 3,
  kTangents = kSaved
};
constexpr int kOperands[] = {kX, kW, kR, kB, kH, kC, kP};
constexpr int kOperandCount = 7;

enum Kind { kRnn, kGru, kLstm };

Cell cell_arg(const PlanContext& c, int kind) {
  if (kind == kRnn) return c.choice_arg("activation", {"tanh", "relu"}) ? Cell::Relu : Cell::Tanh;
  if (kind == kGru) return c.bool_arg("linear_before_reset") ? Cell::GruResetAfter : Cell::Gru;
  return Cell::Lstm;
}

Shape output_shape(const Recurrence& layer, int j) {
  if (j == 0) return {layer.steps, layer.batch, layer.directions * layer.hidden};
  return {layer.directions, layer.batch, layer.hidden};
}

int saved_output(const Recurrence& layer) { return layer.cell == Cell::Lstm ? 3 : 2; }

// Halves compute in float32, and so save it.
TensorInfo saved_type(const PlanContext& c, const Recurrence& layer) {
  return {c.input(kX).dtype == DType::Float64 ? DType::Float64 : DType::Float32,
          c.input(kX).device,
          {layer.directions, layer.steps * layer.batch, layer.saved_width()}};
}

Recurrence plan_layer(const PlanContext& c, int kind) {
  const Shape& x = c.expect_rank(kX, 3).shape;
  const int64_t hidden = c.expect_rank(kR, 3).shape[2];
  OPREG_CHECK(x[2] > 0 && hidden > 0, "the input and hidden sizes must be positive, got ", x[2],
              " and ", hidden);
  const int direction = c.choice_arg("direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = direction == 2 ? 2 : 1;
  const Recurrence layer{cell_arg(c, kind), x[0], x[1], x[2], hidden, directions, direction != 0};
  OPREG_CHECK(kind == kLstm || !(c.has_input(kC) || c.has_input(kP)),
              "only an LSTM has a cell state and peepholes");
  const int64_t width = layer.gates() * hidden;
  Shape{directions, x[0], x[1], layer.saved_width()}.checked_size();
  const Shape shapes[] = {
      x,      {directions, width, x[2]}, {directions, width, hidden}, {directions, 2 * width},
      {x[1]}, output_shape(layer, 1),    output_shape(layer, 2),      {directions, 3 * hidden}};
  for (int i = kW; i < kTangents; ++i) {
    if (!c.has_input(i)) continue;
    c.expect_shape(i, i < kSeeds ? shapes[i] : output_shape(layer, i - kSeeds));
  }
  return layer;
}

template <Kind kKind>
Recurrence plan_forward(PlanContext& c) {
  const Recurrence layer = plan_layer(c, kKind);
  for (int j = 0; j < saved_output(layer); ++j) {
    c.set_output(j, c.input(kX).dtype, output_shape(layer, j));
  }
  c.set_output(saved_output(layer), saved_type(c, layer));
  return layer;
}

template <int kOrder>
Recurrence plan_gradient(PlanContext& c) {
  const Recurrence layer = plan_layer(c, c.choice_arg("cell", {"RNN", "GRU", "LSTM"}));
  if (kOrder == 1 && c.has_input(kSaved)) {
    const TensorInfo saved = saved_type(c, layer);
    OPREG_CHECK(c.input(kSaved).dtype == saved.dtype, c.input_name(kSaved), " must be ",
                saved.dtype, ", but is ", c.input(kSaved).dtype);
    c.expect_shape(kSaved, saved.shape);
  }
  for (int j = 0; j < kOperandCount; ++j) {
    const bool tangent = kOrder == 2 && c.has_input(kTangents + j);
    if (!c.has_output(j) && !tangent) continue;
    OPREG_CHECK(c.has_input(kOperands[j]), c.schema()->inputs[kOperands[j]].name,
                " was left out, so it has no gradient");
    if (tangent) c.expect_same_shape(kTangents + j, kOperands[j]);
    c.set_output(j, c.input(kOperands[j]));
  }
  for (int j = kOperandCount; j < c.num_outputs(); ++j) {
    c.set_output(j, c.input(kX).dtype, output_shape(layer, j - kOperandCount));
  }
  return layer;
}

class Lengths : public Scratch<int64_t> {
 public:
  Lengths(const RunContext& c, const Recurrence& layer) : Scratch(layer.batch) {
    std::fill_n(data(), layer.batch, layer.steps);
    if (!c.has_input(kLengths)) return;
    const Indices given = c.checked_indices(kLengths, layer.steps + 1);
    for (int64_t i = 0; i < given.size; ++i) data()[i] = given[i];
  }
};

// `get(j)` gives the j-th.
template <class S, class Get>
RecurrentInputs<S> operands(Get get) {
  return {get(0), get(1), get(2), get(3), get(4), get(5), get(6)};
}

template <class S, class Get>
RecurrentOutputs<S> results(Get get) {
  return {get(0), get(1), get(2)};
}

template <class T>
RecurrentInputs<const T> given_operands(const RunContext& c) {
  return operands<const T>([&](int j) { return c.input<T>(kOperands[j]); });
}

template <class T>
void run_forward(RunContext& c, const Recurrence& layer) {
  auto outputs =
      results<T>([&](int j) { return j < saved_output(layer) ? c.output<T>(j) : nullptr; });
  outputs.saved = c.output<T>(saved_output(layer));
  recur(layer, Lengths(c, layer).data(), given_operands<T>(c), outputs);
}

template <class T>
void run_gradient(RunContext& c, const Recurrence& layer) {
  const auto gradients = operands<T>([&](int j) { return c.output<T>(j); });
  auto seeds = results<const T>([&](int j) { return c.input<T>(kSeeds + j); });
  seeds.saved = c.input<T>(kSaved);
  recur(layer, Lengths(c, layer).data(), given_operands<T>(c), {}, seeds, &gradients);
}

template <class T>
void run_second_gradient(RunContext& c, const Recurrence& layer) {
  Duals<T> duals(c);
  const auto operand = [&](int j) { return duals.input(kOperands[j], c.input<T>(kTangents + j)); };
  const auto gradients = operands<Dual>([&](int j) { return duals.output(j); });
  recur(layer, Lengths(c, layer).data(), operands<const Dual>(operand),
        results<Dual>([&](int j) { return duals.output(kOperandCount + j); }),
        results<const Dual>([&](int j) { return duals.input(kSeeds + j); }), &gradients);
  duals.store_tangents();
}

void shared_inputs(Schema& s) {
  s.input("X", kFloats, "Padded sequences, [steps, batch, input size].")
      .input("W", like("X"), "Input weights, [directions, gates * hidden size, input size].")
      .input("R", like("X"), "Recurrent weights, [directions, gates * hidden size, hidden size].")
      .optional_input("B", like("X"),
                      "The biases of W and then of R, [directions, 2 * gates * hidden size].")
      .optional_input("lengths", kIndices, "Each sequence's number of steps; by default, all.")
      .optional_input("h0", like("X"), "The first state, [directions, batch, hidden size], or 0.")
      .arg("direction", "forward",
           "\"forward\", \"reverse\" or \"bidirectional\". Reverse starts at each sequence's own "
           "end.");
}

void lstm_inputs(Schema& s) {
  s.optional_input("c0", like("X"), "The first cell state, shaped like `h0`, or 0.")
      .optional_input("P", like("X"), "Peepholes for i, o and f, [directions, 3 * hidden size].");
}

void layer(Schema& s) {
  s.with(shared_inputs)
      .output("Y", "Each step's state, [steps, batch, directions * hidden size], 0 in the padding.")
      .optional_output("h", "The state after each sequence's last step, shaped like `h0`.")
      .trait(traits::kMovesAxes, "steps_first")
      .cpu(OPREG_EACH(run_forward, float, double));
}

void saving(Schema& s) {
  s.optional_output("saved", "Activations that spare the gradient from running the layer again.");
}

void rnn_arguments(Schema& s) { s.arg("activation", "tanh", "An RNN's: \"tanh\" or \"relu\"."); }

void gru_arguments(Schema& s) {
  s.arg("linear_before_reset", 0, "Make a GRU's r scale R h + bias, as PyTorch does, and not h.");
}

OPREG_OPERATOR(RNN)
    .doc("An Elman layer, with one gate: h = activation(W x + R h + biases).")
    .with(layer)
    .with(rnn_arguments)
    .with(saving)
    .plan(plan_forward<kRnn>);

OPREG_OPERATOR(GRU)
    .doc(
        "A layer of gated recurrent units (Cho et al. 2014), with the gates z, r and g in that "
        "order: g = tanh(W x + R (r h) + biases), and h = (1 - z) g + z h.")
    .with(layer)
    .with(gru_arguments)
    .with(saving)
    .plan(plan_forward<kGru>);

OPREG_OPERATOR(LSTM)
    .doc(
        "A long short-term memory layer (Hochreiter and Schmidhuber 1997), with the gates i, o, f "
        "and g in that order: c = f c + i g, and h = o tanh(c).")
    .with(layer)
    .with(lstm_inputs)
    .optional_output("c", "The cell state after each sequence's last step.")
    .with(saving)
    .plan(plan_forward<kLstm>);

const char* const kOperandNames[] = {"X", "W", "R", "B", "h0", "c0", "P"};
const char* const kResultNames[] = {"Y", "h", "c"};

void gradient(Schema& s) {
  s.with(shared_inputs)
      .with(lstm_inputs)
      .with(rnn_arguments)
      .with(gru_arguments)
      .arg("cell", "LSTM", "\"RNN\", \"GRU\" or \"LSTM\".");
  for (const std::string name : kResultNames) {
    s.optional_input("d" + name, like("X"), "The gradient of " + name + ", or 0.");
  }
}

OPREG_DECLARATIONS {
  Schema& first =
      declare("RecurrentGradient")
          .doc("The gradient of RNN, GRU and LSTM.")
          .with(gradient)
          .optional_input("saved", kFloats, "The layer's. Without it, the layer is run again.")
          .plan(plan_gradient<1>)
          .cpu(OPREG_EACH(run_gradient, float, double));
  Schema& second = declare("RecurrentGradientGradient")
                       .doc("The gradient of RecurrentGradient.")
                       .with(gradient)
                       .trait(traits::kGradientOf, "RecurrentGradient")
                       .plan(plan_gradient<2>)
                       .cpu(OPREG_EACH(run_second_gradient, float, double))
                       .not_differentiable();
  for (const std::string name : kOperandNames) {
    first.optional_output("d" + name, "The gradient of " + name + ".");
    second.optional_input("dd" + name, like("X"), "The gradient of d" + name + ", or 0.")
        .optional_output("d" + name, "The gradient of " + name + ".");
  }
  for (const std::string name : kResultNames) {
    second.optional_output("dd" + name, "The gradient of d" + name + ".");
  }
}

}  // namespace
}  // namespace opreg
