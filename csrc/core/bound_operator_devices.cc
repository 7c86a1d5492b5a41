// The part of a bound operator that is reached only when it or a tensor is off the CPU.
#include <algorithm>

#include "core/backend.h"
#include "core/bound_operator.h"
#include "core/convert.h"
#include "core/traits.h"

namespace opreg {
namespace {

// Shapes, axes and bounds, which are what plans usually read.
constexpr int64_t kSmallInput = 2 * kMaxRank;

bool is_all_plain(const PlanContext& c) {
  for (int i = 0; i < c.num_inputs(); ++i) {
    if (c.has_input(i) && !kPlain.contains(c.input(i).dtype)) return false;
  }
  for (int j = 0; j < c.num_outputs(); ++j) {
    if (c.has_output(j) && !kPlain.contains(c.outputs()[j].info.dtype)) return false;
  }
  return true;
}

std::optional<KernelChoice> device_kernel(const PlanContext& c) {
  try {
    const auto choice =
        choose_kernel(c.schema(), c.spec().device.type, c.spec().engine, c.dispatch());
    if (!choice.widen) return choice;
  } catch (const Error&) {
    // There is none for this type.
  }
  return {};
}

}  // namespace

void BoundOperator::replan_with_values() {
  for (const int64_t most : {kSmallInput, INT64_MAX}) {
    for (int i = 0; i < input_count_; ++i) {
      if (inputs_[i] && input(i).size() <= most) move_input(i, {});
    }
    try {
      return replan();
    } catch (const PlanContext::ValueUnknown&) {
      // It reads a larger one.
    }
  }
}

KernelChoice BoundOperator::choose_device(const PlanContext& c) {
  const Device asked = spec().device;
  placement_ = &backend_for(asked).placement(schema());
  home_ = placement_->kind == Placement::Kind::Host ? Device{} : asked;
  if (placement_->kind == Placement::Kind::Kernel && is_all_plain(c)) {
    const std::optional<KernelChoice> choice = device_kernel(c);
    if (choice && (!placement_->accepts || placement_->accepts(c, plan_.get()))) {
      device_ = asked;
      return *choice;
    }
    if (workspace_.fallbacks.insert(spec().type).second) {
      warn(concat({spec().type, " has no CUDA kernel", choice ? " for these inputs" : "",
                   "; running on the CPU, with copies to and from ", asked}));
    }
  }
  return choose_kernel(schema(), DeviceType::CPU, spec().engine, c.dispatch());
}

bool BoundOperator::may_stay(const Tensor& present) const {
  return !placement_ || !placement_->moves || present.info().device == home_;
}

void BoundOperator::move_input(int i, Device device) {
  if (input(i).info().device == device) return;
  workspace_.wait_for_stream();
  stage_input(i, to_device(input(i), device));
}

void BoundOperator::move_inputs() {
  const auto& ports = schema()->inputs;
  for (int i = 0; i < input_count_; ++i) {
    if (!inputs_[i]) continue;
    if (!device_.is_cpu()) {
      const auto& unmoved = placement_->unmoved;
      const std::string& port = ports[port_at(ports, i, input_count_)].name;
      bool stays = std::find(unmoved.begin(), unmoved.end(), port) != unmoved.end();
      for (int j = 0; j < output_count_; ++j) {
        stays &= !(output_port(j).in_place && states_[j].partner == i);
      }
      if (stays) continue;
    }
    move_input(i, device_);
  }
}

Tensor BoundOperator::allocate_on_device(DType dtype, const Shape& shape) {
  return allocate_tensor({dtype, device_, shape}, &workspace_.stream(device_));
}

// An update in place goes back into the memory that it came from, wherever that is.
void BoundOperator::commit_across_devices(int j) {
  const Port& port = output_port(j);
  Tensor result = std::move(states_[j].staged), &present = port.blob->tensor;
  if (widened_.contains(port.planned.dtype) && result.dtype() != port.planned.dtype) {
    Tensor narrow(port.planned.dtype, result.shape());
    convert_elements(narrow.dtype(), narrow.raw(), result.dtype(), result.raw(), result.size());
    result = std::move(narrow);
  }
  const bool returns = port.in_place && present.writable() && result.raw() != present.raw() &&
                       result.dtype() == present.dtype() && result.size() == present.size();
  if (returns) {
    workspace_.wait_for_stream();
    copy_tensor(present, result);
    present = present.reshaped(result.shape());
  } else {
    present = port.in_place ? std::move(result) : to_device(result, home_);
  }
}

// A procedure finds its blobs on the host, as copies. The operators of nested nets see to
// themselves.
void BoundOperator::run_procedure_across_devices() {
  for (const Argument& arg : spec().args) {
    if (arg.net) return procedure_->run();
  }
  std::map<Blob*, Tensor> originals;
  try {
    for (const Port& port : ports_) {
      if (!port.blob || port.blob->tensor.info().device.is_cpu()) continue;
      const Tensor& original = originals[port.blob.get()] = port.blob->tensor;
      port.blob->tensor = to_device(original, {});
    }
    procedure_->run();
  } catch (...) {
    for (auto& [blob, original] : originals) blob->tensor = std::move(original);
    throw;
  }
  std::vector<Tensor> results(output_count_);
  for (int j = 0; j < output_count_; ++j) {
    if (outputs_[j]) results[j] = output(j);
  }
  for (auto& [blob, original] : originals) blob->tensor = std::move(original);

  const Device asked = spec().device;
  const bool on_host =
      !asked.is_cpu() && backend_for(asked).placement(schema()).kind == Placement::Kind::Host;
  const bool fills = std::any_of(schema()->traits.begin(), schema()->traits.end(), [](auto& each) {
    return each.first == traits::kFillsOutputs.name;
  });
  for (int j = 0; j < output_count_; ++j) {
    if (!outputs_[j]) continue;
    Tensor &present = output(j), &result = results[j];
    // Loading, on the CPU, into a parameter that is on a device leaves it there.
    const bool stays = states_[j].is_input || asked.is_cpu();
    const Device home = on_host ? Device{} : stays ? present.info().device : asked;
    const TensorInfo placed = {result.dtype(), home, result.shape()};
    const bool in_place = states_[j].is_input || (fills && present.writable());
    if (in_place && !home.is_cpu() && present.info() == placed) {
      copy_tensor(present, result);
    } else {
      present = to_device(result, home);
    }
  }
}

Stream& stream_of(RunContext& c) {
  auto& op = static_cast<BoundOperator&>(c);
  return op.workspace_.stream(op.device_);
}

void fetch_input(RunContext& c, int i) { static_cast<BoundOperator&>(c).move_input(i, {}); }

}  // namespace opreg
