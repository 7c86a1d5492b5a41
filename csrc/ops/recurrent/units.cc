// LSTMUnit and GRUUnit: what follows the matrix products in one step of a RecurrentNetwork.
#include "core/operator.h"
#include "kernels/recurrent/recurrent_cells.h"

namespace opreg {
namespace {

// The inputs are `states` states, the gates, perhaps the lengths, and the step's number. A gradient
// goes on with the new states and their gradients.
struct Units {
  int states, timestep;
  int64_t batch, n, width;
  double forget_bias;
  bool drop_states;

  bool is_lstm() const { return states == 2; }
  bool has_lengths() const { return timestep == states + 2; }
};

template <int kStates, bool kGradient>
Units plan_units(PlanContext& c) {
  const Shape& h = c.expect_rank(0, 3).shape;
  const int timestep = kStates + 1 + c.bool_arg("sequence_lengths");
  const int inputs = timestep + 1 + (kGradient ? 2 * kStates : 0);
  OPREG_CHECK(c.num_inputs() == inputs, "with sequence_lengths=", c.int_arg("sequence_lengths"),
              " the number of inputs must be ", inputs, ", got ", c.num_inputs());
  const Units u{kStates,
                timestep,
                h[1],
                h[2],
                checked_mul(h[2], kStates + 2),
                kStates == 2 ? c.float_arg("forget_bias") : 0,
                c.bool_arg("drop_states")};
  for (int i = 0; i < inputs; ++i) {
    if (i < kStates || i > timestep) c.expect_shape(i, {1, u.batch, u.n});
  }
  c.expect_shape(kStates, {1, u.batch, u.width});
  if (u.has_lengths()) c.expect_size(kStates + 1, u.batch);
  c.expect_size(timestep, 1);
  for (int j = 0; j < kStates + kGradient; ++j) c.set_output(j, c.input(j));
  return u;
}

// Calls `step(row, unit)` for each sequence that is still running, once `unit` has advanced it. In
// the others, the outputs' states are those of the inputs from `kept` on, or zeros.
template <class T, class Step>
void for_each_sequence(RunContext& c, const Units& u, int kept, const Step& step) {
  const int64_t t = c.indices(u.timestep)[0], n = u.n;
  const Indices lengths = u.has_lengths() ? c.indices(u.states + 1) : Indices{};
  parallel_for(u.batch, grain_for(8 * u.width), [&](int64_t begin, int64_t end) {
    const Scratch<T> scratch(7 * n);
    T *gates = scratch.data(), *h = gates + 4 * n, *cell = h + n;
    for (int64_t row = begin; row < end; ++row) {
      if (u.has_lengths() && t >= lengths[row]) {
        for (int j = 0; j < u.states; ++j) {
          T* out = c.output<T>(j) + row * n;
          u.drop_states ? std::fill_n(out, n, T{0})
                        : std::copy_n(c.input<T>(kept + j) + row * n, n, out);
        }
        if (T* dgates = c.output<T>(u.states)) std::fill_n(dgates + row * u.width, u.width, T{0});
        continue;
      }
      const T *h_before = c.input<T>(0) + row * n, *c_before = c.input<T>(u.states - 1) + row * n;
      const cells::Unit<T> unit{n, gates, h, cell, h_before, c_before, cell + n, nullptr, true};
      std::copy_n(c.input<T>(u.states) + row * u.width, u.width, gates);
      std::copy_n(c_before, n, u.is_lstm() ? cell : h);
      if (u.is_lstm()) {
        for (int64_t k = 0; k < n; ++k) unit.forget_gate()[k] += static_cast<T>(u.forget_bias);
        unit.lstm_forward();
      } else {
        cells::sigmoid(unit.update_gate(), n);
        unit.gru_update();
      }
      step(row, unit);
    }
  });
}

template <class T>
void run_units(RunContext& c, const Units& u) {
  for_each_sequence<T>(c, u, 0, [&](int64_t row, const cells::Unit<T>& unit) {
    std::copy_n(unit.h, u.n, c.output<T>(0) + row * u.n);
    if (u.is_lstm()) std::copy_n(unit.c, u.n, c.output<T>(1) + row * u.n);
  });
}

template <class T>
void run_units_gradient(RunContext& c, const Units& u) {
  const int seeds = c.num_inputs() - u.states;
  const int64_t n = u.n;
  for_each_sequence<T>(c, u, seeds, [&](int64_t row, const cells::Unit<T>& unit) {
    T *dh = c.output<T>(0) + row * n, *dgates = c.output<T>(u.states) + row * u.width;
    std::copy_n(c.input<T>(seeds) + row * n, n, unit.h);
    if (u.is_lstm()) {
      std::copy_n(c.input<T>(seeds + 1) + row * n, n, unit.c);
      unit.lstm_backward();
      std::fill_n(dh, n, T{0});
      std::copy_n(unit.c, n, c.output<T>(1) + row * n);
    } else {
      unit.gru_update_backward(false);
      std::copy_n(unit.h, n, dh);
      std::fill_n(unit.reset_gate(), n, T{0});
    }
    std::copy_n(unit.gates, u.width, dgates);
  });
}

template <int kStates>
void unit_inputs(Schema& s) {
  s.input("h", kFloats, "The hidden state, [1, batch, size].");
  if (kStates == 2) {
    s.input("c", like("h"), "The cell state, shaped like `h`.")
        .arg("forget_bias", 0.0, "Added to the forget gate.");
  } else {
    s.ignore_args({"forget_bias"});
  }
  s.input("gates", like("h"), "The gates before their activations, [1, batch, gates * size].")
      .variadic_input("when", kIndices, "Each sequence's length, and then the step's number.")
      .arg("sequence_lengths", 1, "Whether `when` has the lengths.")
      .arg("drop_states", 0, "Whether a sequence that has ended gets zeros, and not its states.");
}

OPREG_OPERATOR(LSTMUnit)
    .doc("One LSTM step, from the gates i, f, o and g in that order.")
    .with(unit_inputs<2>)
    .output("next_h", "o tanh(next_c).")
    .output("next_c", "f c + i g.")
    .plan(plan_units<2, false>)
    .cpu(OPREG_EACH(run_units, float, double))
    .gradient("LSTMUnitGradient",
              {"h", "c", "gates", "when", "next_h", "next_c", "dnext_h", "dnext_c"},
              {"dh", "dc", "dgates"});

OPREG_OPERATOR(LSTMUnitGradient)
    .doc("The gradient of LSTMUnit.")
    .with(unit_inputs<2>)
    .input("next_h", like("h"), "Not read.")
    .input("next_c", like("h"), "Not read.")
    .input("dnext_h", like("h"), "The gradient of next_h.")
    .input("dnext_c", like("h"), "The gradient of next_c.")
    .output("dh", "The gradient of h.")
    .output("dc", "The gradient of c.")
    .output("dgates", "The gradient of the gates.")
    .plan(plan_units<2, true>)
    .cpu(OPREG_EACH(run_units_gradient, float, double));

OPREG_OPERATOR(GRUUnit)
    .doc("One GRU step, from the gates r, z and g in that order. It does not read r.")
    .with(unit_inputs<1>)
    .output("next_h", "z h + (1 - z) g.")
    .plan(plan_units<1, false>)
    .cpu(OPREG_EACH(run_units, float, double))
    .gradient("GRUUnitGradient", {"h", "gates", "when", "next_h", "dnext_h"}, {"dh", "dgates"});

OPREG_OPERATOR(GRUUnitGradient)
    .doc("The gradient of GRUUnit.")
    .with(unit_inputs<1>)
    .input("next_h", like("h"), "Not read.")
    .input("dnext_h", like("h"), "The gradient of next_h.")
    .output("dh", "The gradient of h.")
    .output("dgates", "The gradient of the gates.")
    .plan(plan_units<1, true>)
    .cpu(OPREG_EACH(run_units_gradient, float, double));

}  // namespace
}  // namespace opreg
