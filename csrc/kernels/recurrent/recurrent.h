// One recurrent layer over padded sequences, and its gradient by backpropagation through time.
#pragma once

#include <cstdint>

namespace opreg {

enum class Cell { Tanh, Relu, Gru, GruResetAfter, Lstm };

struct Recurrence {
  Cell cell;
  // With an `input_size` of 0 there is no `w`, and `x` is the inputs' share of the gates.
  int64_t steps, batch, input_size, hidden, directions;
  bool reverse;              // Whether the last direction runs from the end.
  bool units_order = false;  // The gates are in the order of LSTMUnit and GRUUnit, not ONNX's.

  int64_t x_width() const { return input_size ? input_size : gates() * hidden; }
  int64_t gates() const { return cell == Cell::Lstm ? 4 : cell >= Cell::Gru ? 3 : 1; }
  // How many values the gradient needs from each step of a sequence.
  int64_t saved_width() const {
    return (cell == Cell::Lstm ? 7 : cell >= Cell::Gru ? 5 : 2) * hidden;
  }
};

// A number and its derivative along one direction. The same code run on these gives the
// derivative of the gradient, so there is no second-order formula to write for each cell.
struct Dual {
  double value, tangent;

  Dual() = default;
  Dual(double value, double tangent = 0) : value(value), tangent(tangent) {}
};

// Laid out as the RNN, GRU and LSTM operators document. Any but `x`, `w` and `r` may be null, and
// among gradients those too.
template <class S>
struct RecurrentInputs {
  S *x, *w, *r, *bias, *h, *c, *peepholes;
};

template <class S>
struct RecurrentOutputs {
  S *y, *h, *c;
  S* saved = nullptr;  // [directions, steps * batch, saved_width], or null.
  S* cells = nullptr;  // An LSTM's cell state after each step, laid out as `y`, or null.
};

// `lengths` are in [0, steps]. Given `gradients`, it fills them from the outputs' `seeds`. If those
// come with what an earlier call saved, the layer is not run again, and `outputs` must be null.
// S is float, double or Dual.
template <class S>
void recur(const Recurrence& layer, const int64_t* lengths, const RecurrentInputs<const S>& inputs,
           const RecurrentOutputs<S>& outputs, const RecurrentOutputs<const S>& seeds = {},
           const RecurrentInputs<S>* gradients = nullptr);

}  // namespace opreg
