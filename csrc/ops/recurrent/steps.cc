// What a RecurrentNetwork of one LSTM or GRU cell computes, on the kernel of the recurrent layers.
#include <array>

#include "core/operator.h"
#include "core/traits.h"
#include "kernels/recurrent/recurrent_cells.h"
#include "ops/recurrent/duals.h"

namespace opreg {
namespace {

// The gradient operators go on with the outputs' gradients. Then the first takes what was saved,
// and the second a tangent for each operand.
enum Input { kX, kR, kB, kH, kC, kLengths, kSeeds, kSaved = kSeeds + 4, kTangents = kSaved };
constexpr int kOperands = kLengths;
// States come in pairs, the hidden one first: those of every step, then those of the last.
enum Output { kAll = 0, kLast = 2, kResults = 4 };

struct Steps {
  Recurrence layer;
  double forget_bias;
  bool drop_states;

  int states() const { return layer.cell == Cell::Lstm ? 2 : 1; }
  Shape result(int j) const { return {j < kLast ? layer.steps : 1, layer.batch, layer.hidden}; }
  Shape saved() const { return {layer.steps, layer.batch, layer.saved_width()}; }
};

Steps plan_steps(const PlanContext& c) {
  const Shape& x = c.expect_rank(kX, 3).shape;
  const int64_t hidden = c.expect_rank(kR, 2).shape[1];
  OPREG_CHECK(hidden > 0, "the hidden size must be positive, got 0");
  const bool lstm = c.choice_arg("cell", {"GRU", "LSTM"});
  const Cell gru = c.bool_arg("linear_before_reset") ? Cell::GruResetAfter : Cell::Gru;
  const Steps s{{lstm ? Cell::Lstm : gru, x[0], x[1], 0, hidden, 1, false, true},
                lstm ? c.float_arg("forget_bias") : 0,
                c.bool_arg("drop_states")};
  OPREG_CHECK(c.has_input(kC) == lstm, "an LSTM needs a first cell state, and a GRU has none");
  const int64_t width = checked_mul(s.layer.gates(), hidden);
  c.expect_shape(kR, {width, hidden});
  c.expect_shape(kX, {x[0], x[1], width});
  c.expect_shape(kB, {width});
  s.saved().checked_size();
  for (int k = 0; k < s.states(); ++k) c.expect_shape(kH + k, s.result(kLast));
  if (c.has_input(kLengths)) c.expect_size(kLengths, x[1]);
  return s;
}

void set_results(PlanContext& c, const Steps& s, int first) {
  for (int j = 0; j < kResults; ++j) {
    OPREG_CHECK(j % 2 < s.states() || !c.has_output(first + j), "a GRU has no cell state");
    c.set_output(first + j, c.input(kX).dtype, s.result(j));
  }
}

// Halves compute in float32, and so save it.
Steps plan_forward(PlanContext& c) {
  const Steps s = plan_steps(c);
  set_results(c, s, 0);
  c.set_output(kResults, widened(c.input(kX).dtype), s.saved());
  return s;
}

template <int kOrder>
Steps plan_gradient(PlanContext& c) {
  const Steps s = plan_steps(c);
  for (int j = 0; j < kResults; ++j) {
    if (c.has_input(kSeeds + j)) c.expect_shape(kSeeds + j, s.result(j));
  }
  for (int i = 0; i < kOperands; ++i) {
    const bool tangent = kOrder == 2 && c.has_input(kTangents + i);
    OPREG_CHECK(c.has_input(i) || !(tangent || c.has_output(i)), "a GRU has no cell state");
    if (tangent) c.expect_same_shape(kTangents + i, i);
    if (c.has_output(i)) c.set_output(i, c.input(i));
  }
  if (kOrder == 2) set_results(c, s, kOperands);
  if (kOrder == 1 && c.has_input(kSaved)) {
    const DType dtype = widened(c.input(kX).dtype);
    OPREG_CHECK(c.input(kSaved).dtype == dtype, c.input_name(kSaved), " must be ", dtype,
                ", but is ", c.input(kSaved).dtype);
    c.expect_shape(kSaved, s.saved());
  }
  return s;
}

// The kernel stops at each sequence's end. What follows there is its last state, or zeros.
template <class S>
class Call {
 public:
  // `operand(i)` gives input i.
  template <class Get>
  Call(const RunContext& c, const Steps& s, Get operand)
      : s_(s),
        n_(s.layer.hidden),
        width_(s.layer.gates() * n_),
        step_(s.layer.batch * n_),
        lengths_(s.layer.batch),
        bias_(2 * width_),
        last_(2 * step_),
        inputs_{operand(kX), nullptr,     operand(kR), bias_.data(),
                operand(kH), operand(kC), nullptr} {
    for (int64_t i = 0; i < s.layer.batch; ++i) {
      const int64_t given = c.has_input(kLengths) ? c.indices(kLengths)[i] : s.layer.steps;
      lengths_[i] = std::clamp<int64_t>(given, 0, s.layer.steps);
    }
    std::fill_n(bias_.data(), width_, S(0));
    std::fill_n(&bias_[n_], n_, S(s.forget_bias));
    std::copy_n(operand(kB), width_, &bias_[width_]);
  }

  void forward(const std::array<S*, kResults>& out, S* saved) const {
    recur<S>(s_.layer, lengths_.data(), inputs_,
             {out[kAll], last(0), last(1), saved, out[kAll + 1]});
    drop_ended();
    for (int k = 0; k < s_.states(); ++k) {
      if (S* all = out[kAll + k]) {
        for_each_padding(
            [&](int64_t at, int64_t row) { std::copy_n(last(k) + at, n_, all + row); });
      }
      if (out[kLast + k]) std::copy_n(last(k), step_, out[kLast + k]);
    }
  }

  void backward(const std::array<const S*, kResults>& seeds, const S* saved,
                const std::array<S*, kOperands>& d) const {
    using cells::operator+=;
    std::fill_n(last(0), 2 * step_, S(0));
    for (int k = 0; k < s_.states(); ++k) {
      if (seeds[kLast + k]) std::copy_n(seeds[kLast + k], step_, last(k));
      if (const S* all = seeds[kAll + k]) {
        for_each_padding([&](int64_t at, int64_t row) {
          for (int64_t i = 0; i < n_; ++i) last(k)[at + i] += all[row + i];
        });
      }
    }
    drop_ended();
    const Scratch<S> bias(2 * width_);
    const RecurrentInputs<S> gradients{d[kX], nullptr, d[kR],  d[kB] ? bias.data() : nullptr,
                                       d[kH], d[kC],   nullptr};
    recur<S>(s_.layer, lengths_.data(), inputs_, {},
             {seeds[kAll], last(0), last(1), saved, seeds[kAll + 1]}, &gradients);
    if (d[kB]) std::copy_n(&bias[width_], width_, d[kB]);
  }

 private:
  S* last(int state) const { return &last_[state * step_]; }

  // Calls `visit(at, row)` with the offsets of a sequence in one step, and of a row after its end.
  template <class Visit>
  void for_each_padding(const Visit& visit) const {
    for (int64_t i = 0; i < s_.layer.batch; ++i) {
      for (int64_t t = lengths_[i]; t < s_.layer.steps; ++t) visit(i * n_, t * step_ + i * n_);
    }
  }

  void drop_ended() const {
    for (int64_t i = 0; s_.drop_states && i < s_.layer.batch; ++i) {
      if (lengths_[i] == s_.layer.steps) continue;
      for (const int k : {0, 1}) std::fill_n(last(k) + i * n_, n_, S(0));
    }
  }

  const Steps& s_;
  const int64_t n_, width_, step_;
  const Scratch<int64_t> lengths_;
  const Scratch<S> bias_, last_;
  const RecurrentInputs<const S> inputs_;
};

// `get(i)` for `kCount` positions from `first` on.
template <int kCount, class Get>
auto each(int first, Get get) {
  std::array<decltype(get(0)), kCount> all;
  for (int i = 0; i < kCount; ++i) all[i] = get(first + i);
  return all;
}

template <class T>
void run_forward(RunContext& c, const Steps& s) {
  Call<T>(c, s, [&](int i) {
    return c.input<T>(i);
  }).forward(each<kResults>(0, [&](int j) { return c.output<T>(j); }), c.output<T>(kResults));
}

template <class T>
void run_gradient(RunContext& c, const Steps& s) {
  const auto input = [&](int i) { return c.input<T>(i); };
  Call<T>(c, s, input)
      .backward(each<kResults>(kSeeds, input), input(kSaved),
                each<kOperands>(0, [&](int j) { return c.output<T>(j); }));
}

template <class T>
void run_second_gradient(RunContext& c, const Steps& s) {
  Duals<T> duals(c);
  const auto output = [&](int j) { return duals.output(j); };
  const Call<Dual> call(c, s, [&](int i) { return duals.input(i, c.input<T>(kTangents + i)); });
  call.forward(each<kResults>(kOperands, output), nullptr);
  call.backward(each<kResults>(kSeeds, [&](int i) { return duals.input(i); }), nullptr,
                each<kOperands>(0, output));
  duals.store_tangents();
}

void operands(Schema& s) {
  s.input("X", kFloats, "The inputs' share of the gates, [steps, batch, gates * size].")
      .input("R", like("X"), "Recurrent weights, [gates * size, size].")
      .input("B", like("X"), "Their biases, [gates * size].")
      .input("h0", like("X"), "The first hidden state, [1, batch, size].")
      .optional_input("c0", like("X"), "An LSTM's first cell state, likewise.")
      .optional_input("lengths", kIndices, "Each sequence's number of steps; by default, all.")
      .arg("cell", "LSTM", "\"LSTM\", with the gates i, f, o and g, or \"GRU\", with r, z and g.")
      .arg("forget_bias", 0.0, "Added to an LSTM's forget gate.")
      .arg("linear_before_reset", 0, "Make a GRU's r scale R h + B, and not h.")
      .arg("drop_states", 0, "Whether a sequence that has ended gets zeros, and not its states.");
}

OPREG_OPERATOR(RecurrentSteps)
    .doc("Every step of an LSTM or a GRU from `rnn_cell`. RecurrentNetwork runs those by it.")
    .with(operands)
    .output("H", "The hidden state after each step, [steps, batch, size].")
    .optional_output("C", "An LSTM's cell state, likewise.")
    .optional_output("h", "The hidden state after the last step, shaped like `h0`.")
    .optional_output("c", "An LSTM's cell state, likewise.")
    .optional_output("saved", "Activations that spare the gradient from running the steps again.")
    .plan(plan_forward)
    .cpu(OPREG_EACH(run_forward, float, double));

const char* const kResultNames[] = {"H", "C", "h", "c"};

Schema& declare_gradient(const std::string& name, const std::string& of) {
  Schema& schema = declare(name).doc("The gradient of " + of + ".").with(operands);
  for (const std::string result : kResultNames) {
    schema.optional_input("d" + result, like("X"), "The gradient of " + result + ", or 0.");
  }
  return schema.trait(traits::kGradientOf, of);
}

OPREG_DECLARATIONS {
  Schema& first = declare_gradient("RecurrentStepsGradient", "RecurrentSteps")
                      .optional_input("saved", kFloats, "Without it, the steps are run again.")
                      .plan(plan_gradient<1>)
                      .cpu(OPREG_EACH(run_gradient, float, double));
  Schema& second = declare_gradient("RecurrentStepsGradientGradient", "RecurrentStepsGradient")
                       .plan(plan_gradient<2>)
                       .cpu(OPREG_EACH(run_second_gradient, float, double))
                       .not_differentiable();
  for (const std::string name : {"X", "R", "B", "h0", "c0"}) {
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
