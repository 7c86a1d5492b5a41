#include "core/bound_operator.h"

#include "core/convert.h"
#include "core/run_state.h"
#include "core/validate.h"

namespace opreg {
namespace {

Tensor converted(const Tensor& from, Tensor to) {
  convert_elements(to.dtype(), to.raw(), from.dtype(), from.raw(), from.size());
  return to;
}

uint64_t hash_name(const std::string& name) {
  uint64_t hash = 0;
  for (const unsigned char letter : name) hash = mix_bits(hash + letter);
  return hash;
}

}  // namespace

BoundOperator::BoundOperator(const Schema& schema, const OperatorSpec& spec, Workspace& workspace,
                             bool single_use)
    : RunContext(schema, spec),
      single_use_(single_use),
      states_(spec.outputs.size()),
      workspace_(workspace) {
  input_count_ = num_inputs();
  output_count_ = num_outputs();
  ports_.reserve(input_count_ + output_count_);
  for (const auto* names : {&spec.inputs, &spec.outputs}) {
    for (const std::string& name : *names) {
      ports_.push_back({name.empty() ? nullptr : workspace.blob(name), false, {}});
    }
  }
  tensors_.resize(ports_.size());
  inputs_ = const_cast<const Tensor**>(tensors_.data());
  outputs_ = tensors_.data() + input_count_;
  unstage();
  pair_in_place();
  if (schema->procedure) procedure_ = schema->procedure(*this, workspace);
}

void BoundOperator::pair_in_place() {
  for (int j = 0; j < output_count_; ++j) {
    OutputState& state = states_[j];
    for (int i = 0; i < input_count_; ++i) {
      if (!ports_[i].blob || ports_[i].blob != output_port(j).blob) continue;
      state.is_input = true;
      const Schema::InPlace* rule = find_in_place(*this, i, j);
      state.other_readers |= !rule;
      if (rule) state.partner = i;
      state.must_share |= rule && rule->required;
    }
  }
}

bool BoundOperator::plan_holds() const {
  if (!reusable_plan_ || planned_isa_ != active_isa()) return false;
  for (int i = 0; i < input_count_; ++i) {
    if (ports_[i].blob && ports_[i].blob->tensor.info() != ports_[i].planned) return false;
  }
  return true;
}

void BoundOperator::replan() {
  reusable_plan_ = direct_ = false;
  std::vector<PlanContext::Input> inputs(input_count_);
  off_cpu_ = !spec().device.is_cpu();
  for (int i = 0; i < input_count_; ++i) {
    if (!inputs_[i]) continue;
    inputs[i] = {&input(i).info(), input(i).info().device.is_cpu() ? inputs_[i] : nullptr};
    off_cpu_ |= !ports_[i].blob->tensor.info().device.is_cpu();
  }
  PlanContext context(schema(), spec(), std::move(inputs));
  plan_ = make_plan(context);
  if (procedure_) return;

  const DType dtype = context.dispatch();
  device_ = {};
  const KernelChoice choice = spec().device.is_cpu()
                                  ? choose_kernel(schema(), DeviceType::CPU, spec().engine, dtype)
                                  : choose_device(context);
  kernel_ = choice.kernel;
  widened_ = !choice.widen ? DTypes{} : kHalves.contains(dtype) ? kHalves : DTypes{dtype};
  planned_isa_ = active_isa();
  reusable_plan_ = !context.read_values();
  bool direct = reusable_plan_ && !choice.widen && !off_cpu_;
  for (int i = 0; i < input_count_; ++i) {
    if (inputs_[i]) ports_[i].planned = inputs_[i]->info();
  }
  for (int j = 0; j < output_count_; ++j) {
    Port& port = output_port(j);
    OutputState& state = states_[j];
    if (!port.blob) continue;
    port.planned = context.outputs()[j].info;
    state.deferred = context.outputs()[j].deferred;
    OPREG_CHECK(port.planned.dtype != DType::Undefined, "the plan did not set output ", j);
    const Tensor& present = port.blob->tensor;
    port.in_place = state.partner >= 0 && (state.must_share || !state.other_readers) &&
                    !state.deferred && present.dtype() == port.planned.dtype &&
                    present.size() == port.planned.size() &&
                    (state.must_share || may_stay(present));
    direct &= !state.deferred && !state.other_readers && state.is_input == port.in_place;
  }
  cost_ = 16;
  for (const Port& port : ports_) cost_ += port.planned.size() / 16;
  direct_ = direct;
}

DType BoundOperator::kernel_dtype(DType dtype) const {
  return widened_.contains(dtype) ? widened(dtype) : dtype;
}

void BoundOperator::stage_input(int i, Tensor tensor) {
  staged_inputs_.resize(input_count_);
  tensors_[i] = &(staged_inputs_[i] = std::move(tensor));
}

void BoundOperator::widen_inputs() {
  for (int i = 0; i < input_count_; ++i) {
    if (!inputs_[i] || !widened_.contains(input(i).dtype())) continue;
    stage_input(i, converted(input(i), {widened(input(i).dtype()), input(i).shape()}));
  }
}

// Gives a copy to each input that would see output `j` change under it. Indices that were checked
// and then overwritten would send the kernel out of bounds.
void BoundOperator::isolate_readers(int j) {
  const Blob* blob = output_port(j).blob.get();
  for (int i = 0; i < input_count_; ++i) {
    if (!inputs_[i] || !input(i).overlaps(blob->tensor)) continue;
    if (ports_[i].blob.get() == blob && find_in_place(*this, i, j)) continue;
    workspace_.wait_for_stream();
    stage_input(i, input(i).clone());
  }
}

Tensor BoundOperator::new_output(int j, const Shape& shape) {
  const Port& port = output_port(j);
  const DType dtype = kernel_dtype(port.planned.dtype);
  if (!device_.is_cpu()) return allocate_on_device(dtype, shape);
  const bool reuse = !states_[j].is_input && dtype == port.planned.dtype;
  return reuse ? port.blob->tensor.recycled(dtype, shape) : Tensor(dtype, shape);
}

void BoundOperator::prepare_output(int j) {
  const Port& port = output_port(j);
  OutputState& state = states_[j];
  if (port.blob->frozen) fail_frozen(spec().outputs[j]);
  const Tensor& present = port.blob->tensor;
  const Shape& shape = port.planned.shape;
  if (port.in_place && (present.writable() || state.must_share)) {
    OPREG_CHECK(present.writable(), input_name(state.partner),
                " is read-only memory, and cannot be updated in place");
    if (state.other_readers || present.shared()) isolate_readers(j);
    state.staged = input(state.partner).reshaped(shape);
  } else if (!state.deferred) {
    state.staged = new_output(j, shape);
  }
  outputs_[j] = &state.staged;
}

void BoundOperator::commit_output(int j) {
  if (off_cpu_) return commit_across_devices(j);
  const Port& port = output_port(j);
  Tensor &staged = states_[j].staged, &present = port.blob->tensor;
  if (widened_.contains(port.planned.dtype) && staged.dtype() != port.planned.dtype) {
    const bool in_place = port.in_place && present.writable();
    present = converted(staged, in_place ? present.reshaped(staged.shape())
                                         : present.recycled(port.planned.dtype, staged.shape()));
  } else {
    std::swap(present, staged);
  }
}

// The tensors that outputs replaced go last. Dropping the host's memory may let the host fork.
void BoundOperator::unstage() {
  for (size_t p = 0; p < ports_.size(); ++p) {
    tensors_[p] = ports_[p].blob ? &ports_[p].blob->tensor : nullptr;
  }
  staged_inputs_.clear();
  for (OutputState& state : states_) state.staged = {};
}

void BoundOperator::run_procedure() {
  workspace_.finish_stream();
  bool off_cpu = !spec().device.is_cpu();
  for (const Port& port : ports_) off_cpu |= port.blob && !port.blob->tensor.info().device.is_cpu();
  off_cpu ? run_procedure_across_devices() : procedure_->run();
}

void BoundOperator::prepare_and_run() {
  struct Unstage {
    BoundOperator* op;
    ~Unstage() { op->unstage(); }
  } unstage{this};
  try {
    if (procedure_ ? schema()->planner.call != nullptr : !plan_holds()) replan();
  } catch (const PlanContext::ValueUnknown&) {
    replan_with_values();
  }
  if (procedure_) return run_procedure();
  if (off_cpu_) move_inputs();
  widen_inputs();
  for (int j = 0; j < output_count_; ++j) {
    if (outputs_[j]) prepare_output(j);
  }
  kernel_.call(kernel_.function, *this, plan_.get());
  for (int j = 0; j < output_count_; ++j) {
    OPREG_CHECK(!outputs_[j] || output(j).defined(), "the kernel did not set output ", j);
  }
  for (int j = 0; j < output_count_; ++j) {
    if (outputs_[j]) commit_output(j);
  }
}

std::string BoundOperator::describe_inputs() const {
  constexpr int kShown = 12;
  std::string text;
  for (int i = 0; i < std::min(input_count_, kShown); ++i) {
    if (!ports_[i].blob) continue;
    text += concat(
        {text.empty() ? "" : ", ", "'", spec().inputs[i], "' ", ports_[i].blob->tensor.info()});
  }
  return input_count_ > kShown ? text + ", ..." : text;
}

RandomStream BoundOperator::next_stream() {
  const std::string& name = spec().outputs.empty() ? spec().type : spec().outputs[0];
  const std::optional<uint64_t>& seed = spec().seed;
  const bool accumulates = schema()->accumulates_noise;
  bool updates = false;
  for (const OutputState& state : states_)
    updates |= accumulates ? state.is_input : state.must_share;
  const uint64_t draw = seed && single_use_ && !updates ? 0 : workspace_.random.draws[name]++;
  const uint64_t key = seed ? *seed : workspace_.random.seed ^ hash_name(name);
  return RandomStream{mix_bits(key)}.fork(draw);
}

// Every RunContext is a BoundOperator.

RandomStream RunContext::random() {
  OPREG_CHECK(schema()->effects & static_cast<uint8_t>(Effect::Random),
              "the operator draws random numbers but does not declare Effect::Random");
  return static_cast<BoundOperator*>(this)->next_stream();
}

std::shared_ptr<void>& run_state_slot(RunContext& c) {
  return static_cast<BoundOperator&>(c).run_state_;
}

Tensor& RunContext::allocate_output(int j, const Shape& shape) {
  auto& op = *static_cast<BoundOperator*>(this);
  OPREG_CHECK(has_output(j) && op.states_[j].deferred, "output ", j,
              " was not deferred by the plan");
  output(j) = {};
  return output(j) = op.new_output(j, shape);
}

void RunContext::set_output(int j, Tensor tensor) {
  if (has_output(j)) output(j) = std::move(tensor);
}

}  // namespace opreg
