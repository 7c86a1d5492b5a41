// Every form of every rule. The step itself is the CPU's `take_step`.
#include "cuda/kernels/fill.h"
#include "cuda/kernels/update.h"
#include "cuda/ops/inputs.h"
#include "ops/optimizers/update.h"

namespace opreg::cuda {
namespace {

using optimizers::UpdatePlan, optimizers::Walk;

Visits visits_of(const Walk& walk, Pairs sorted = {}) {
  Visits visits;
  visits.count = walk.count;
  visits.width = walk.width;
  visits.last_width = walk.last_width;
  visits.sorted = sorted;
  visits.summed = walk.summed;
  visits.scale = walk.scale;
  visits.weight_decay = walk.weight_decay;
  visits.counts = walk.counts;
  visits.halflife = walk.halflife;
  return visits;
}

Tables on_device(const optimizers::Tables& t) {
  return {array_of(t.param),
          {array_of(t.states[0]), array_of(t.states[1])},
          array_of(t.row_state),
          {array_of(t.reports[0]), array_of(t.reports[1])},
          t.param.width,
          t.stochastic,
          t.random};
}

class CudaDriver : public optimizers::Driver {
 public:
  CudaDriver(CudaStream& stream, const Visits& visits) : stream_(stream), visits_(visits) {}

 private:
  void copy(Tensor& to, const Tensor& from) const override { stream_.copy(to, from); }

  void write(Tensor& scalar, double value) const override {
    Tensor host(scalar.dtype(), {});
    optimizers::write_scalar(host, value);
    fill(stream_.queue(), scalar.raw(), 1, host.raw(), host.bytes());
  }

  void write_weights_grad(Tensor& result, const Walk&,
                          const optimizers::Tables& tables) const override {
    Visits unweighted = visits_;
    unweighted.scale = 1;
    unweighted.weights = {};
    unweighted.summed = false;
    measure(stream_.queue(), nullptr, array_of(result), on_device(tables), unweighted);
  }

  optimizers::Totals totals(const Walk&, const optimizers::Tables& tables) const override {
    const int64_t parts = std::min<int64_t>(visits_.count, 4096);
    const auto products = stream_.scratch<optimizers::Products>(visits_.count);
    const auto sums = stream_.scratch<double>(3 * parts);
    measure(stream_.queue(), products.get(), {}, on_device(tables), visits_);
    add_products(stream_.queue(), sums.get(), parts, products.get(), visits_.count);
    const Scratch<double> host(3 * parts);
    stream_.transfer(host.data(), sums.get(), 3 * parts * sizeof(double));
    optimizers::Totals totals;
    for (int64_t k = 0; k < parts; ++k) {
      totals.param_param += host[3 * k];
      totals.param_grad += host[3 * k + 1];
      totals.grad_grad += host[3 * k + 2];
    }
    return totals;
  }

  void update(const optimizers::Definition& definition, const optimizers::RuleBytes& rule,
              const Walk&, const optimizers::Tables& tables) const override {
    const UpdateKernel kernel = find_update_kernel(*definition.rule);
    kernel(stream_.queue(), rule.bytes, on_device(tables), visits_);
  }

  CudaStream& stream_;
  const Visits& visits_;
};

bool accepts_update(const PlanContext& c, const void* erased) {
  const auto& plan = *static_cast<const UpdatePlan*>(erased);
  const optimizers::Layout& layout = *plan.layout;
  // The one step that changes a state's type runs on the CPU.
  const auto changes = [&](optimizers::Layout::Updated state) {
    return state.input >= 0 &&
           optimizers::next_state_type(c, layout, state.input) != c.input(state.input).dtype;
  };
  if (changes(layout.row_state) || changes(layout.tensor_state) ||
      std::any_of(layout.states.begin(), layout.states.end(), changes)) {
    return false;
  }
  const auto fits = [&](int i) { return i < 0 || c.input(i).size() <= kMaxCount; };
  return layout.indices < 0 ||
         (plan.rows <= kMaxCount && fits(layout.indices) && fits(layout.lengths));
}

void run_rule(RunContext& c, const UpdatePlan& plan) {
  const optimizers::Layout& layout = *plan.layout;
  CudaStream& stream = cuda_stream(c);
  for (const int i : {layout.lr, layout.iter, layout.seed, layout.tensor_state.input}) {
    if (i >= 0 && c.has_input(i)) fetch_input(c, i);
  }
  const Walk walk = optimizers::unchecked_walk(c, plan);
  std::optional<SortedIndices> sorted;
  if (walk.sparse) sorted.emplace(c, layout.indices, plan.rows);
  Visits visits = visits_of(walk, sorted ? sorted->pairs : Pairs{});
  visits.grad = array_of(c.input(layout.grad));

  std::shared_ptr<int64_t> offsets;
  std::shared_ptr<uint32_t> bags;
  if (layout.lengths >= 0) {
    offsets = checked_offsets(c, layout.lengths, walk.count);
    bags = bag_of_each_entry(stream, offsets.get(), walk.bags.count, walk.count);
    visits.bags = bags.get();
    if (walk.bags.mean) visits.offsets = offsets.get();
    if (layout.weights >= 0) visits.weights = array_of(c.input(layout.weights));
  }
  optimizers::take_step(c, plan, walk, CudaDriver(stream, visits));
}

void blend(RunContext& c, Visits visits, float gain, const Tensor& term, float weight) {
  Tables tables;
  tables.param = array_of(c.output(0));
  visits.grad = array_of(term);
  tables.stride = visits.width;
  const Blend rule = {{weight}, gain};
  find_update_kernel(typeid(Blend))(cuda_stream(c).queue(), &rule, tables, visits);
}

float weight_at(RunContext& c, int i) {
  fetch_input(c, i);
  return static_cast<float>(c.scalar(i));
}

// More terms would round a half after each, where the CPU rounds once.
bool accepts_weighted_sum(const PlanContext& c, const void*) {
  const DType dtype = c.input(0).dtype;
  return dtype == DType::Float32 || (kHalves.contains(dtype) && c.num_inputs() <= 4);
}

void run_weighted_sum(RunContext& c, const int& terms) {
  const Visits visits = visits_of(Walk::over_elements(c.input(0).size()));
  float gain = weight_at(c, 1);
  cuda_stream(c).copy(c.output(0), c.input(0));
  if (terms == 1) blend(c, visits, gain, {}, 0);
  for (int k = 1; k < terms; ++k, gain = 1) {
    blend(c, visits, gain, c.input(2 * k), weight_at(c, 2 * k + 1));
  }
}

bool accepts_scatter(const PlanContext& c, const void*) {
  for (int i = 0; i < c.num_inputs(); i += i == 0 ? 3 : 2) {
    if (!optimizers::kStored.contains(c.input(i).dtype)) return false;
  }
  return c.input(0).shape[0] <= kMaxCount && c.input(2).size() <= kMaxCount;
}

void run_scatter(RunContext& c, const int& terms) {
  const Shape& shape = c.input(0).shape();
  const SortedIndices sorted(c, 2, shape[0]);
  const Visits visits =
      visits_of(Walk::over_indices(c.indices(2), shape.product_from(1)), sorted.pairs);
  if (const float gain = weight_at(c, 1); gain != 1) blend(c, visits, gain, {}, 0);
  for (int k = 0; k < terms; ++k) blend(c, visits, 1, c.input(3 + 2 * k), weight_at(c, 4 + 2 * k));
}

OPREG_DECLARATIONS_(attach_optimizers) {
  for (const Schema* schema : planned_as(typeid(UpdatePlan))) {
    const auto& layout = *static_cast<const optimizers::Layout*>((*schema)->data.get());
    if (!find_update_kernel(*layout.definition.rule)) continue;
    attach(
        (*schema)->name, run_rule,
        only_if(accepts_update, {"lr", layout.definition.lr_argument, "iter", "lengths", "seed"}));
  }
  attach("WeightedSum", run_weighted_sum, only_if(accepts_weighted_sum));
  attach("ScatterWeightedSum", run_scatter, only_if(accepts_scatter, {"Weight_0"}));

  // A step reads these on the host, so it need not wait for the device to learn them.
  for (const char* name : {"Iter", "AtomicIter", "CreateMutex", "LearningRate"}) {
    place(name, {Placement::Kind::Host, nullptr, {}, false});
  }
}

}  // namespace
}  // namespace opreg::cuda
