// A group of lanes takes one row, and all the visits to it in turn. Each lane keeps to its own
// columns, so a row that comes twice sees its first update with no atomics and no fence.
#include <cstring>

#include "cuda/kernels/packs.h"
#include "cuda/kernels/update.h"
#include "kernels/optimizers/rounding.h"
#include "kernels/optimizers/rules.h"

namespace opreg::cuda {
namespace {

using optimizers::Products, optimizers::Reports, optimizers::Visit;

OPREG_DEVICE Visit visit_at(const Visits& v, int64_t k) {
  Visit visit = {k, k, k, v.scale, v.weight_decay};
  if (!v.sorted.keys) return visit;
  visit.row = v.sorted.keys[k];
  visit.source = visit.position = v.sorted.values[k];
  if (v.bags) visit.source = v.bags[visit.position];
  if (v.offsets) visit.scale /= v.offsets[visit.source + 1] - v.offsets[visit.source];
  if (v.weights.data) visit.scale *= load<1>(v.weights, visit.position).at[0];
  if (v.counts && v.counts[visit.row] > 0) visit.weight_decay *= v.halflife / v.counts[visit.row];
  return visit;
}

OPREG_DEVICE bool repeats(const Visits& v, int64_t k) {
  return v.sorted.keys && k > 0 && k < v.count && v.sorted.keys[k - 1] == v.sorted.keys[k];
}

// The scaled gradient of visit `k`, and of the later visits to its row if those are summed.
template <int N>
OPREG_DEVICE Pack<float, N> gradient(const Visits& v, int64_t k, int64_t stride, int64_t column) {
  Pack<float, N> sum = {};
  do {
    const Visit visit = visit_at(v, k++);
    const auto term = load<N>(v.grad, visit.source * stride + column);
    for_each_element<N>([&](int i) { sum.at[i] += visit.scale * term.at[i]; });
  } while (v.summed && repeats(v, k));
  return sum;
}

// With the CPU's random bits for each element: those of its column, moved on once for each array
// before this one.
template <int N>
OPREG_DEVICE void store_rounded(const Tables& t, const Visit& visit, Array array, int64_t at,
                                Pack<float, N> x, int64_t column, int turn) {
  if (t.stochastic && array.dtype != DType::Float32) {
    const uint64_t key = t.random.bits(visit.position);
    for_each_element<N>([&](int i) {
      uint32_t noise = optimizers::noise_at(key, static_cast<uint32_t>(column + i));
      for (int k = 0; k < turn; ++k) noise = optimizers::next_noise(noise);
      x.at[i] = array.dtype == DType::Float16
                    ? optimizers::round_randomly(x.at[i], noise, Tag<Float16>{})
                    : optimizers::round_randomly(x.at[i], noise, Tag<BFloat16>{});
    });
  }
  store(array, at, x);
}

template <int States, class R>
OPREG_DEVICE auto call_rule(const R& rule, float& param, float& first, float& second, float grad) {
  static_assert(States <= 2, "add a case for more states");
  if constexpr (States == 0) {
    return rule.update(param, grad);
  } else if constexpr (States == 1) {
    return rule.update(param, first, grad);
  } else {
    return rule.update(param, first, second, grad);
  }
}

template <class R, int N>
struct Update {
  R rule;
  Tables t;
  Visits visits;
  int64_t first;

  OPREG_DEVICE void operator()(int64_t item, Group group) const {
    int64_t k = first + item;
    if (repeats(visits, k)) return;
    do {
      const Visit visit = visit_at(visits, k);
      const auto row_rule = rule_for(k, visit, group);
      group.for_each(visits.width / N, [&](int64_t pack) { update(row_rule, k, visit, pack * N); });
    } while (!visits.summed && repeats(visits, ++k));
  }

  OPREG_DEVICE float mean_square(int64_t k, const Visit& visit, Group group) const {
    const Array param = visit.weight_decay != 0 ? t.param : Array{};
    const float squares = group.sum(visits.width / N, [&](int64_t pack) {
      const auto p = load<N>(param, visit.row * t.stride + pack * N);
      const auto g = gradient<N>(visits, k, t.stride, pack * N);
      float sum = 0;
      for_each_element<N>([&](int i) {
        const float grad = g.at[i] + visit.weight_decay * p.at[i];
        sum += grad * grad;
      });
      return sum;
    });
    return squares / static_cast<float>(visits.width);
  }

  OPREG_DEVICE auto rule_for(int64_t k, const Visit& visit, Group group) const {
    using State = typename R::RowState;
    if constexpr (std::is_void_v<State>) {
      return rule;
    } else if constexpr (std::is_same_v<State, float>) {
      Pack<float, 1> state = load<1>(t.row_state, visit.row);
      const auto row_rule = rule.for_row(state.at[0], mean_square(k, visit, group));
      group.once([&] { store_rounded(t, visit, t.row_state, visit.row, state, t.stride, 0); });
      return row_rule;
    } else {
      State* stored = static_cast<State*>(t.row_state.data) + visit.row;
      State state = *stored;
      const auto row_rule = rule.for_row(state, mean_square(k, visit, group));
      group.once([&] { *stored = state; });
      return row_rule;
    }
  }

  template <class RowRule>
  OPREG_DEVICE void update(const RowRule& row_rule, int64_t index, const Visit& visit,
                           int64_t column) const {
    constexpr int kStates = R::kStates;
    const int64_t at = visit.row * t.stride + column;
    // Paired states alternate in one array, where they fill two packs.
    const auto array = [&](int k) { return t.states[R::kPaired ? 0 : k]; };
    const auto place = [&](int k) { return R::kPaired ? 2 * at + k * N : at; };

    const Stored<N> stored_param = fetch<N>(t.param, at);
    Stored<N> stored[2];
    for_each_element<kStates>([&](int k) { stored[k] = fetch<N>(array(k), place(k)); });
    const Pack<float, N> grad = gradient<N>(visits, index, t.stride, column);
    Pack<float, N> param = widen(stored_param), states[2] = {}, reports[2];
    for_each_element<kStates>([&](int k) { states[k] = widen(stored[k]); });

    const auto step = [&](int i) {
      const auto state = [&](int k) -> float& {
        return R::kPaired ? states[(2 * i + k) / N].at[(2 * i + k) % N] : states[k].at[i];
      };
      const float decayed = grad.at[i] + visit.weight_decay * param.at[i];
      return call_rule<kStates>(row_rule, param.at[i], state(0), state(1), decayed);
    };
    if constexpr (std::is_void_v<decltype(step(0))>) {
      for_each_element<N>(step);
    } else {
      for_each_element<N>([&](int i) {
        const Reports<float> made = step(i);
        reports[0].at[i] = made.first;
        reports[1].at[i] = made.second;
      });
      // A summed row reports where it first comes, and zeros elsewhere.
      do {
        const int64_t to = visit_at(visits, index++).position * t.stride + column;
        for_each_element<2>([&](int k) {
          store(t.reports[k], to, reports[k]);
          reports[k] = {};
        });
      } while (visits.summed && (t.reports[0].data || t.reports[1].data) && repeats(visits, index));
    }

    store_rounded(t, visit, t.param, at, param, column, 0);
    for_each_element<kStates>([&](int k) {
      store_rounded(t, visit, array(k), place(k), states[k],
                    R::kPaired ? t.stride + 2 * column + k * N : column, R::kPaired ? 0 : k + 1);
    });
  }
};

struct Measure {
  Products* products;
  Array param_grad;
  Tables t;
  Visits visits;

  OPREG_DEVICE void operator()(int64_t k, Group group) const {
    const Visit visit = visit_at(visits, k);
    int64_t width = k + 1 == visits.count ? visits.last_width : visits.width;
    if (visits.summed && repeats(visits, k)) width = 0;  // Its first visit counts for it.
    const auto param = [&](int64_t i) { return load<1>(t.param, visit.row * t.stride + i).at[0]; };
    const auto grad = [&](int64_t i) { return gradient<1>(visits, k, t.stride, i).at[0]; };
    Products sums = {0, group.sum(width, [&](int64_t i) { return param(i) * grad(i); }), 0};
    if (products) {
      sums.param_param = group.sum(width, [&](int64_t i) { return param(i) * param(i); });
      sums.grad_grad = group.sum(width, [&](int64_t i) { return grad(i) * grad(i); });
    }
    group.once([&] {
      if (products) products[visit.position] = sums;
      store<1>(param_grad, visit.position, {{sums.param_grad}});
    });
  }
};

struct AddProducts {
  double* sums;
  int64_t parts;
  const Products* products;
  int64_t count;

  OPREG_DEVICE void operator()(int64_t part) const {
    double totals[3] = {};
    for (int64_t i = part; i < count; i += parts) {
      totals[0] += products[i].param_param;
      totals[1] += products[i].param_grad;
      totals[2] += products[i].grad_grad;
    }
    for_each_element<3>([&](int k) { sums[3 * part + k] = totals[k]; });
  }
};

template <class R>
void drive(Queue queue, const void* bytes, const Tables& t, const Visits& given) {
  R rule;
  std::memcpy(static_cast<void*>(&rule), bytes, sizeof rule);
  const auto run = [&](int64_t first, int64_t count, int64_t width) {
    if (count <= 0 || width == 0) return;
    Visits visits = given;
    visits.width = width;
    with_pack({t.param, given.grad, t.states[0], t.states[1], t.reports[0], t.reports[1]},
              width | t.stride, [&](auto n) {
                launch_groups(queue, count, lanes_for(width / n),
                              Update<R, decltype(n)::value>{rule, t, visits, first});
              });
  };
  // A dense step's short last row may not divide into packs as the others do.
  const int64_t whole = given.count - (given.count > 0 && given.last_width != given.width);
  run(0, whole, given.width);
  run(whole, given.count - whole, given.last_width);
}

}  // namespace

UpdateKernel find_update_kernel(const std::type_info& rule) {
  using namespace optimizers;
  // A rule that changes only `begin_step` runs on its base's kernel, as on the CPU.
  if (rule == typeid(Sgd) || rule == typeid(Wngrad)) return drive<Sgd>;
  if (rule == typeid(Momentum) || rule == typeid(Lars)) return drive<Momentum>;
  if (rule == typeid(Adam) || rule == typeid(DecayAdagrad)) return drive<Adam>;
  if (rule == typeid(Adadelta)) return drive<Adadelta>;
  if (rule == typeid(Adagrad)) return drive<Adagrad>;
  if (rule == typeid(Blend)) return drive<Blend>;
  if (rule == typeid(Ftrl)) return drive<Ftrl>;
  if (rule == typeid(RmsProp)) return drive<RmsProp>;
  if (rule == typeid(RowWiseAdagrad)) return drive<RowWiseAdagrad>;
  if (rule == typeid(RowWiseAdam)) return drive<RowWiseAdam>;
  if (rule == typeid(SmartDecayAdam)) return drive<SmartDecayAdam>;
  if (rule == typeid(Storm)) return drive<Storm>;
  return nullptr;
}

void measure(Queue queue, Products* products, Array param_grad, const Tables& t,
             const Visits& visits) {
  launch_groups(queue, visits.count, lanes_for(visits.width),
                Measure{products, param_grad, t, visits});
}

void add_products(Queue queue, double* sums, int64_t parts, const Products* products,
                  int64_t count) {
  launch(queue, parts, AddProducts{sums, parts, products, count});
}

}  // namespace opreg::cuda
