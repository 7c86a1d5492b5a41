// The arithmetic of one sequence's step, between the matrix products, on numbers or on duals.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/elementwise/function.h"
#include "kernels/recurrent/recurrent.h"

namespace opreg::cells {

inline Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
inline Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.value * b.tangent + a.tangent * b.value};
}
inline void operator+=(Dual& a, Dual b) { a = a + b; }
inline bool operator>(Dual a, Dual b) { return a.value > b.value; }

template <class T>
void sigmoid(T* x, int64_t count) {
  on_floats<fn::Sigmoid>(dtype_of<T>).run(x, x, x, x, count, {});
}

template <class T>
void tanh(T* y, const T* x, int64_t count) {
  on_floats<fn::Tanh>(dtype_of<T>).run(y, x, x, x, count, {});
}

inline void sigmoid(Dual* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const double y = 1 / (1 + std::exp(-x[i].value));
    x[i] = {y, y * (1 - y) * x[i].tangent};
  }
}

inline void tanh(Dual* y, const Dual* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const double value = std::tanh(x[i].value);
    y[i] = {value, (1 - value * value) * x[i].tangent};
  }
}

template <class S>
void add_product(S* total, const S* a, const S* b, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += a[i] * b[i];
}

// Going forward, `gates` turn from sums into activations, and `h` and `c` advance. Going back,
// `gates` turn into the gradients of those sums, and `h` and `c` are the states' gradients.
template <class S>
struct Unit {
  int64_t n;  // The hidden size.
  S *gates, *h, *c;
  const S *h_before, *c_before;
  S* kept;  // What else the cell needs to remember.
  const S* peepholes;
  bool units_order;

  S* output_gate() const { return gates + (units_order ? 2 : 1) * n; }
  S* forget_gate() const { return gates + (units_order ? 1 : 2) * n; }
  S* update_gate() const { return gates + (units_order ? n : 0); }
  S* reset_gate() const { return gates + (units_order ? 0 : n); }

  void simple_forward(bool relu) const {
    if (!relu) tanh(gates, gates, n);
    for (int64_t k = 0; relu && k < n; ++k) gates[k] = S(0) > gates[k] ? S(0) : gates[k];
    std::copy_n(gates, n, h);
  }

  void simple_backward(bool relu) const {
    for (int64_t k = 0; k < n; ++k) {
      const S y = gates[k];
      gates[k] = !relu ? h[k] * (1 - y * y) : y > S(0) ? h[k] : S(0);
    }
  }

  // `kept` is tanh(c), and after the backward step c itself.
  void lstm_forward() const {
    S *input = gates, *output = output_gate(), *forget = forget_gate(), *candidate = gates + 3 * n;
    if (peepholes) {
      add_product(input, peepholes, c, n);
      add_product(forget, peepholes + 2 * n, c, n);
    }
    sigmoid(input, n);
    sigmoid(forget, n);
    tanh(candidate, candidate, n);
    for (int64_t k = 0; k < n; ++k) c[k] = forget[k] * c[k] + input[k] * candidate[k];
    if (peepholes) add_product(output, peepholes + n, c, n);
    sigmoid(output, n);
    tanh(kept, c, n);
    for (int64_t k = 0; k < n; ++k) h[k] = output[k] * kept[k];
  }

  void lstm_backward() const {
    S *input = gates, *output = output_gate(), *forget = forget_gate(), *candidate = gates + 3 * n;
    for (int64_t k = 0; k < n; ++k) {
      const S o = output[k], squashed = kept[k], dh = h[k];
      c[k] += dh * o * (1 - squashed * squashed);
      output[k] = dh * squashed * o * (1 - o);
    }
    if (peepholes) {
      add_product(c, output, peepholes + n, n);
      for (int64_t k = 0; k < n; ++k) kept[k] = forget[k] * c_before[k] + input[k] * candidate[k];
    }
    for (int64_t k = 0; k < n; ++k) {
      const S i = input[k], g = candidate[k], dc = c[k];
      input[k] = dc * g * i * (1 - i);
      candidate[k] = dc * i * (1 - g * g);
    }
    for (int64_t k = 0; k < n; ++k) {
      const S f = forget[k], dc = c[k];
      forget[k] = dc * c_before[k] * f * (1 - f);
      c[k] = dc * f;
    }
    if (peepholes) {
      add_product(c, input, peepholes, n);
      add_product(c, forget, peepholes + 2 * n, n);
    }
  }

  // A GRU's step has a matrix product in its middle. If the reset gate comes before that product,
  // `kept` is the product's input. If after, `kept` is its result, and then that one's gradient.
  void gru_open_gates(bool reset_after) const {
    const S* reset = reset_gate();
    sigmoid(gates, 2 * n);
    if (reset_after) return add_product(gates + 2 * n, reset, kept, n);
    for (int64_t k = 0; k < n; ++k) kept[k] = reset[k] * h[k];
  }

  void gru_update() const {
    S *update = update_gate(), *candidate = gates + 2 * n;
    tanh(candidate, candidate, n);
    for (int64_t k = 0; k < n; ++k) h[k] = candidate[k] + update[k] * (h[k] - candidate[k]);
  }

  void gru_update_backward(bool reset_after) const {
    S *update = update_gate(), *reset = reset_gate(), *candidate = gates + 2 * n;
    for (int64_t k = 0; k < n; ++k) {
      const S z = update[k], g = candidate[k], dh = h[k];
      candidate[k] = dh * (1 - z) * (1 - g * g);
      update[k] = dh * (h_before[k] - g) * z * (1 - z);
      h[k] = dh * z;
    }
    for (int64_t k = 0; reset_after && k < n; ++k) {
      const S r = reset[k], dg = candidate[k];
      reset[k] = dg * kept[k] * r * (1 - r);
      kept[k] = dg * r;
    }
  }

  // A GRU has no cell state, so `c` is free to hold the gradient of `kept`.
  void gru_reset_backward() const {
    S* reset = reset_gate();
    add_product(h, c, reset, n);
    for (int64_t k = 0; k < n; ++k) reset[k] = c[k] * h_before[k] * reset[k] * (1 - reset[k]);
  }
};

}  // namespace opreg::cells
