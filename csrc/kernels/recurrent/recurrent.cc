#include "kernels/recurrent/recurrent.h"

#include <algorithm>
#include <numeric>

#include "core/memory.h"
#include "core/parallel.h"
#include "kernels/gemm/gemm.h"
#include "kernels/recurrent/recurrent_cells.h"

namespace opreg::cells {
namespace {

template <class T>
void multiply(const Gemm<T>& product) {
  gemm(product);
}

// Three real products, by the product rule.
void multiply(const Gemm<Dual>& p) {
  const auto split = [](const Scratch<double>& to, MatrixView<Dual> from, int64_t m, int64_t n) {
    for (int64_t i = 0; i < m * n; ++i) {
      const Dual element = *from.from(i / n, i % n).data;
      to[i] = element.value;
      to[m * n + i] = element.tangent;
    }
  };
  const Scratch<double> a(2 * p.m * p.k), b(2 * p.k * p.n), c(2 * p.m * p.n);
  split(a, p.a, p.m, p.k);
  split(b, p.b, p.k, p.n);
  for (const auto& [i, j] : {std::pair{0, 0}, {0, 1}, {1, 0}}) {
    gemm(Gemm<double>{p.m, p.n, p.k, row_major(a.data() + i * p.m * p.k, p.k),
                      row_major(b.data() + j * p.k * p.n, p.n), c.data() + (i + j) * p.m * p.n, p.n,
                      1, static_cast<double>(i)});
  }
  for (int64_t i = 0; i < p.m * p.n; ++i) {
    Dual& out = p.c[i / p.n * p.c_stride + i % p.n];
    out = (p.beta.value != 0 ? out : Dual(0)) + Dual(c[i], c[p.m * p.n + i]);
    if (p.column_bias) out += p.column_bias[i % p.n];
  }
}

// The right operand of a product that every step makes. Packing it is repaid after a few.
template <class S>
class Weights {
 public:
  Weights(MatrixView<S> matrix, int64_t k, int64_t n, int64_t steps)
      : k_(k), n_(n), packed_(kReal && steps > 2), room_(size()), matrix_(matrix) {
    if constexpr (kReal) matrix_ = packed_ ? pack_operand(room_.data(), matrix, k, n) : matrix;
  }

  // C = A times these + beta C + bias, for the first m rows.
  void apply(int64_t m, MatrixView<S> a, S* c, int64_t stride, double beta,
             const S* bias = nullptr) const {
    const Gemm<S> product{m, n_, k_, a, matrix_, c, stride, 1, S(beta), nullptr, bias};
    if constexpr (kReal) {
      if (packed_) return gemm_packed(product);
    }
    multiply(product);
  }

 private:
  static constexpr bool kReal = !std::is_same_v<S, Dual>;

  int64_t size() const {
    if constexpr (kReal) return packed_ ? packed_size<S>(k_, n_) : 0;
    return 0;
  }

  const int64_t k_, n_;
  const bool packed_;
  const Scratch<S> room_;
  MatrixView<S> matrix_;
};

template <class S>
void copy_or_clear(S* to, const S* from, int64_t count) {
  from ? void(std::copy_n(from, count, to)) : void(std::fill_n(to, count, S(0)));
}

template <class S>
void add_if_given(S* total, const S* terms, int64_t count) {
  for (int64_t k = 0; terms && k < count; ++k) total[k] += terms[k];
}

template <class S>
S* offset(S* data, int64_t by) {
  return data ? data + by : nullptr;
}

// Sequences sorted longest first, so that those still running at a step are the first few. Each
// step's rows follow the last one's, and padding has none: it is never read or computed on.
struct Packing {
  const int64_t* lengths;
  Ints order;   // The sequence in each slot.
  Ints starts;  // Each step's first row, and then the number of rows.

  Packing(int64_t batch, const int64_t* lengths) : lengths(lengths), order(batch), starts{0} {
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return lengths[a] != lengths[b] ? lengths[a] > lengths[b] : a < b;
    });
    for (int64_t active = batch; active > 0;) {
      if (lengths[order[active - 1]] > steps()) {
        starts.push_back(rows() + active);
      } else {
        --active;
      }
    }
  }
  int64_t steps() const { return static_cast<int64_t>(starts.size()) - 1; }
  int64_t rows() const { return starts.back(); }
  int64_t active(int64_t step) const { return starts[step + 1] - starts[step]; }
};

// One direction of a layer. It keeps every step's activations for `backward`, in `saved` if that
// is given. A row of them holds the gates, then what else the cell has of a Unit's fields.
template <class S>
class Pass {
 public:
  Pass(const Recurrence& layer, const Packing& packing, const RecurrentInputs<const S>& all,
       int64_t direction, S* saved)
      : layer_(layer),
        packing_(packing),
        direction_(direction),
        n_(layer.hidden),
        width_(layer.gates() * n_),
        rows_(packing.rows()),
        stride_(layer.saved_width()),
        in_(select(all)),
        x_(rows_ * layer.input_size),
        own_rows_(saved ? 0 : rows_ * stride_),
        h_(layer.batch * n_),
        c_(layer.batch * n_),
        activations_(saved ? saved : own_rows_.data()) {
    if (!in_.w) return;
    for_each_row([&](int64_t row, int64_t position) {
      std::copy_n(in_.x + position * layer.input_size, layer.input_size,
                  &x_[row * layer.input_size]);
    });
  }

  void forward(const RecurrentOutputs<S>& out) {
    project_inputs();
    load_states(in_.h, in_.c);
    const MatrixView<S> r = row_major(in_.r, n_).transposed();
    const Weights<S> direct(r, n_, direct_width(), packing_.steps()),
        candidate(r.from(0, direct_width()), n_, width_ - direct_width(), packing_.steps());
    for (int64_t t = 0; t < packing_.steps(); ++t) advance(t, direct, candidate, out);
    store_states(offset(out.h, state_offset()), offset(out.c, state_offset()));
  }

  // Follows `forward`, or else is given what that saved.
  void backward(const RecurrentOutputs<const S>& seeds, const S* saved,
                const RecurrentInputs<S>& all) {
    const RecurrentInputs<S> d = select(all);
    load_states(offset(seeds.h, state_offset()), offset(seeds.c, state_offset()));
    const MatrixView<S> r = row_major(in_.r, n_);
    const Weights<S> direct(r, direct_width(), n_, packing_.steps()),
        candidate(r.from(direct_width(), 0), width_ - direct_width(), n_, packing_.steps());
    for (int64_t t = packing_.steps() - 1; t >= 0; --t) retreat(t, direct, candidate, seeds, saved);
    store_states(d.h, d.c);
    parameter_gradients(d);
    if (!d.x) return;
    if (!in_.w) {
      return for_each_row([&](int64_t row, int64_t position) {
        std::copy_n(gates(row), width_, d.x + position * width_);
      });
    }
    const int64_t size = layer_.input_size;
    multiply(
        Gemm<S>{rows_, size, width_, by_row(gates()), row_major(in_.w, size), x_.data(), size});
    for_each_row([&](int64_t row, int64_t position) {
      for (int64_t k = 0; k < size; ++k) d.x[position * size + k] += x_[row * size + k];
    });
  }

 private:
  bool lstm() const { return layer_.cell == Cell::Lstm; }
  bool gru() const { return layer_.gates() == 3; }
  bool reset_after() const { return layer_.cell == Cell::GruResetAfter; }
  // How many of the gates take the hidden state as it is.
  int64_t direct_width() const { return gru() ? 2 * n_ : width_; }
  int64_t state_offset() const { return direction_ * layer_.batch * n_; }

  S* gates(int64_t row = 0) const { return activations_ + row * stride_; }
  S* h_before(int64_t row = 0) const { return gates(row) + width_; }
  S* kept(int64_t row = 0) const { return width_ > n_ ? h_before(row) + n_ : nullptr; }
  S* c_before(int64_t row = 0) const { return lstm() ? kept(row) + n_ : nullptr; }
  MatrixView<S> by_row(const S* first) const { return row_major(first, stride_); }

  template <class U>
  RecurrentInputs<U> select(const RecurrentInputs<U>& all) const {
    const int64_t gates = direction_ * width_;
    return {all.x,
            offset(all.w, gates * layer_.input_size),
            offset(all.r, gates * n_),
            offset(all.bias, 2 * gates),
            offset(all.h, state_offset()),
            offset(all.c, state_offset()),
            offset(all.peepholes, direction_ * 3 * n_)};
  }

  // Where a slot's step lies in [steps, batch].
  int64_t position(int64_t t, int64_t slot) const {
    const int64_t sequence = packing_.order[slot];
    const bool reverse = layer_.reverse && direction_ == layer_.directions - 1;
    return (reverse ? packing_.lengths[sequence] - 1 - t : t) * layer_.batch + sequence;
  }
  int64_t y_offset(int64_t t, int64_t slot) const {
    return (position(t, slot) * layer_.directions + direction_) * n_;
  }

  template <class Visit>
  void for_each_row(const Visit& visit) const {
    const int64_t grain = grain_for(layer_.batch * layer_.x_width());
    parallel_for(packing_.steps(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) {
        for (int64_t slot = 0; slot < packing_.active(t); ++slot) {
          visit(packing_.starts[t] + slot, position(t, slot));
        }
      }
    });
  }

  template <class Visit>
  void for_each_slot(int64_t t, const Visit& visit) const {
    parallel_for(packing_.active(t), grain_for(8 * width_), [&](int64_t begin, int64_t end) {
      for (int64_t slot = begin; slot < end; ++slot) {
        const int64_t row = packing_.starts[t] + slot;
        visit(slot, Unit<S>{n_, gates(row), &h_[slot * n_], &c_[slot * n_], h_before(row),
                            c_before(row), kept(row), in_.peepholes, layer_.units_order});
      }
    });
  }

  void load_states(const S* h, const S* c) const {
    for (int64_t slot = 0; slot < layer_.batch; ++slot) {
      copy_or_clear(&h_[slot * n_], offset(h, packing_.order[slot] * n_), n_);
      copy_or_clear(&c_[slot * n_], offset(c, packing_.order[slot] * n_), n_);
    }
  }

  void store_states(S* h, S* c) const {
    for (int64_t slot = 0; slot < layer_.batch; ++slot) {
      if (h) std::copy_n(&h_[slot * n_], n_, h + packing_.order[slot] * n_);
      if (c) std::copy_n(&c_[slot * n_], n_, c + packing_.order[slot] * n_);
    }
  }

  // The inputs' share of the gates, for all steps in one product.
  void project_inputs() const {
    const int64_t size = layer_.input_size;
    const Scratch<S> bias(width_);
    copy_or_clear(bias.data(), in_.bias, width_);
    add_if_given(bias.data(), offset(in_.bias, width_), reset_after() ? 2 * n_ : width_);
    if (!in_.w) {
      return for_each_row([&](int64_t row, int64_t position) {
        S* sums = gates(row);
        const S *x = in_.x + position * width_, *terms = bias.data();
        for (int64_t k = 0, width = width_; k < width; ++k) sums[k] = x[k] + terms[k];
      });
    }
    multiply(Gemm<S>{rows_, width_, size, row_major(x_.data(), size),
                     row_major(in_.w, size).transposed(), gates(), stride_, 1, 0, nullptr,
                     bias.data()});
  }

  // `candidate` is the part of R for a GRU's last gate, and `direct` the rest.
  void advance(int64_t t, const Weights<S>& direct, const Weights<S>& candidate,
               const RecurrentOutputs<S>& out) const {
    const int64_t first = packing_.starts[t], m = packing_.active(t);
    const MatrixView<S> h = row_major(h_.data(), n_);
    direct.apply(m, h, gates(first), stride_, 1);
    if (reset_after()) {
      candidate.apply(m, h, kept(first), stride_, 0, offset(in_.bias, width_ + 2 * n_));
    } else if (gru()) {
      for_each_slot(t, [](int64_t, const Unit<S>& unit) { unit.gru_open_gates(false); });
      candidate.apply(m, by_row(kept(first)), gates(first) + 2 * n_, stride_, 1);
    }
    for_each_slot(t, [&](int64_t slot, const Unit<S>& unit) {
      std::copy_n(unit.h, n_, h_before(first + slot));
      if (lstm()) {
        std::copy_n(unit.c, n_, c_before(first + slot));
        unit.lstm_forward();
      } else if (gru()) {
        if (reset_after()) unit.gru_open_gates(true);
        unit.gru_update();
      } else {
        unit.simple_forward(layer_.cell == Cell::Relu);
      }
      if (out.y) std::copy_n(unit.h, n_, out.y + y_offset(t, slot));
      if (out.cells) std::copy_n(unit.c, n_, out.cells + y_offset(t, slot));
    });
  }

  void retreat(int64_t t, const Weights<S>& direct, const Weights<S>& candidate,
               const RecurrentOutputs<const S>& seeds, const S* saved) const {
    const int64_t first = packing_.starts[t], m = packing_.active(t);
    for_each_slot(t, [&](int64_t slot, const Unit<S>& unit) {
      if (saved) std::copy_n(saved + (first + slot) * stride_, stride_, unit.gates);
      add_if_given(unit.h, offset(seeds.y, y_offset(t, slot)), n_);
      if (gru()) return unit.gru_update_backward(reset_after());
      if (!lstm()) return unit.simple_backward(layer_.cell == Cell::Relu);
      add_if_given(unit.c, offset(seeds.cells, y_offset(t, slot)), n_);
      unit.lstm_backward();
    });
    const MatrixView<S> dgates = by_row(gates(first));
    if (reset_after()) {
      candidate.apply(m, by_row(kept(first)), h_.data(), n_, 1);
    } else if (gru()) {
      candidate.apply(m, dgates.from(0, 2 * n_), c_.data(), n_, 0);
      for_each_slot(t, [](int64_t, const Unit<S>& unit) { unit.gru_reset_backward(); });
    }
    direct.apply(m, dgates, h_.data(), n_, gru() ? 1 : 0);
  }

  // Sums `count` columns over all rows, each element times that of `factors`, if given.
  void sum_columns(S* sums, int64_t count, MatrixView<S> values, const S* factors = nullptr) const {
    parallel_for(count, std::max<int64_t>(64, grain_for(rows_)), [&](int64_t begin, int64_t end) {
      constexpr int64_t kRun = 1024;  // Rows that are added apart, or the sums would stop growing.
      const int64_t width = end - begin;
      const Scratch<S> run(width);
      std::fill_n(sums + begin, width, S(0));
      for (int64_t top = 0; top < rows_; top += kRun) {
        std::fill_n(run.data(), width, S(0));
        for (int64_t row = top; row < std::min(top + kRun, rows_); ++row) {
          const S* from = values.from(row, begin).data;
          if (factors) add_product(run.data(), from, factors + row * stride_ + begin, width);
          for (int64_t k = 0; !factors && k < width; ++k) run[k] += from[k];
        }
        for (int64_t k = 0; k < width; ++k) sums[begin + k] += run[k];
      }
    });
  }

  void parameter_gradients(const RecurrentInputs<S>& d) const {
    const MatrixView<S> dgates = by_row(gates()), h = by_row(h_before()), other = by_row(kept());
    const int64_t size = layer_.input_size;
    if (d.w) {
      multiply(
          Gemm<S>{width_, size, rows_, dgates.transposed(), row_major(x_.data(), size), d.w, size});
    }
    if (d.r) multiply(Gemm<S>{direct_width(), n_, rows_, dgates.transposed(), h, d.r, n_});
    if (d.r && gru()) {
      multiply(Gemm<S>{n_, n_, rows_, (reset_after() ? other : dgates.from(0, 2 * n_)).transposed(),
                       reset_after() ? h : other, d.r + 2 * n_ * n_, n_});
    }
    if (d.bias) {
      sum_columns(d.bias, width_, dgates);
      std::copy_n(d.bias, width_, d.bias + width_);
      if (reset_after()) sum_columns(d.bias + width_ + 2 * n_, n_, other);
    }
    for (int64_t gate = 0; d.peepholes && gate < 3; ++gate) {
      sum_columns(d.peepholes + gate * n_, n_, dgates.from(0, gate * n_),
                  gate == 1 ? kept() : c_before());
    }
  }

  const Recurrence& layer_;
  const Packing& packing_;
  const int64_t direction_, n_, width_, rows_, stride_;
  const RecurrentInputs<const S> in_;
  const Scratch<S> x_, own_rows_;  // By row.
  const Scratch<S> h_, c_;         // By slot.
  S* const activations_;
};

}  // namespace
}  // namespace opreg::cells

namespace opreg {

template <class S>
void recur(const Recurrence& layer, const int64_t* lengths, const RecurrentInputs<const S>& inputs,
           const RecurrentOutputs<S>& outputs, const RecurrentOutputs<const S>& seeds,
           const RecurrentInputs<S>* gradients) {
  const cells::Packing packing(layer.batch, lengths);
  const int64_t positions = layer.steps * layer.batch;
  const bool padded = packing.rows() < positions;
  for (S* each : {outputs.y, outputs.cells}) {
    if (each && padded) std::fill_n(each, positions * layer.directions * layer.hidden, S(0));
  }
  if (gradients && gradients->x && (padded || inputs.w)) {
    std::fill_n(gradients->x, positions * layer.x_width(), S(0));
  }
  for (int64_t direction = 0; direction < layer.directions; ++direction) {
    const int64_t size = positions * layer.saved_width(),
                  used = packing.rows() * layer.saved_width();
    S* const to_save = cells::offset(outputs.saved, direction * size);
    const S* const saved = cells::offset(seeds.saved, direction * size);
    if (to_save) std::fill(to_save + used, to_save + size, S(0));
    cells::Pass<S> pass(layer, packing, inputs, direction, to_save);
    if (!saved) pass.forward(outputs);
    if (gradients) pass.backward(seeds, saved, *gradients);
  }
}

#define OPREG_INSTANTIATE(S)                                                              \
  template void recur(const Recurrence&, const int64_t*, const RecurrentInputs<const S>&, \
                      const RecurrentOutputs<S>&, const RecurrentOutputs<const S>&,       \
                      const RecurrentInputs<S>*)
OPREG_INSTANTIATE(float);
OPREG_INSTANTIATE(double);
OPREG_INSTANTIATE(Dual);

}  // namespace opreg
