// One operator of a net, bound to its blobs, with its cached plan.
#pragma once

#include "core/isa.h"
#include "core/procedure.h"
#include "core/registry.h"
#include "core/workspace.h"

namespace opreg {

struct Placement;

// The kernel usually works straight on the blobs' tensors. An output that needs another shape or
// buffer is staged instead, and replaces the blob's tensor only once the kernel has succeeded, so
// a refused run leaves every blob as it was.
class BoundOperator : public RunContext {
 public:
  // `spec` has been validated, and outlives this. With `single_use`, a seeded operator draws
  // the same numbers as any other single use with that seed.
  BoundOperator(const Schema& schema, const OperatorSpec& spec, Workspace& workspace,
                bool single_use);
  BoundOperator(const BoundOperator&) = delete;

  void run() {
    if (OPREG_UNLIKELY(!is_ready())) return prepare_and_run();
    kernel_.call(kernel_.function, *this, plan_.get());
  }

  // Roughly, in nanoseconds at least.
  int64_t cost() const { return cost_; }
  // "X 'x' float32[2, 3], ..."
  std::string describe_inputs() const;

 private:
  friend class RunContext;
  friend Stream& stream_of(RunContext&);
  friend void fetch_input(RunContext&, int);
  friend std::shared_ptr<void>& run_state_slot(RunContext&);

  struct Port {
    std::shared_ptr<Blob> blob;  // Null if left out.
    bool in_place = false;       // An output that is written in its input's buffer.
    TensorInfo planned;
  };
  struct OutputState {
    bool deferred = false;
    bool is_input = false;  // Some input is the same blob.
    int partner = -1;       // The input that it may share a buffer with, if any.
    bool must_share = false;
    bool other_readers = false;  // The blob is also an input that may not share with it.
    Tensor staged;
  };

  // Whether the plan still holds and every blob can be used as it is.
  bool is_ready() const {
    if (!direct_ || planned_isa_ != active_isa()) return false;
    for (const Port& port : ports_) {
      if (port.blob && port.blob->tensor.info() != port.planned) return false;
    }
    for (size_t p = input_count_; p < ports_.size(); ++p) {
      const Blob* blob = ports_[p].blob.get();
      if (blob && (blob->frozen || blob->tensor.shared())) return false;
    }
    return true;
  }

  Port& output_port(int j) { return ports_[input_count_ + j]; }
  void pair_in_place();
  void prepare_and_run();
  bool plan_holds() const;
  void replan();
  DType kernel_dtype(DType dtype) const;
  void stage_input(int i, Tensor tensor);
  void widen_inputs();
  void prepare_output(int j);
  void isolate_readers(int j);
  void commit_output(int j);
  void unstage();
  RandomStream next_stream();
  Tensor new_output(int j, const Shape& shape);
  void run_procedure();

  // In bound_operator_devices.cc.
  void replan_with_values();
  KernelChoice choose_device(const PlanContext& c);
  bool may_stay(const Tensor& present) const;
  void move_input(int i, Device device);
  void move_inputs();
  Tensor allocate_on_device(DType dtype, const Shape& shape);
  void commit_across_devices(int j);
  void run_procedure_across_devices();

  bool direct_ = false;
  Isa planned_isa_ = Isa::Baseline;
  Kernel kernel_;
  std::shared_ptr<void> plan_;
  int64_t cost_ = 1 << 20;
  std::vector<Port> ports_;       // Inputs, then outputs.
  std::vector<Tensor*> tensors_;  // What the kernel sees, in the same order.

  bool reusable_plan_ = false, single_use_;
  DTypes widened_;
  std::vector<OutputState> states_;
  std::vector<Tensor> staged_inputs_;
  std::unique_ptr<Procedure> procedure_;
  std::shared_ptr<void> run_state_;
  Workspace& workspace_;

  bool off_cpu_ = false;  // The operator or an input is on a device.
  Device device_, home_;  // Where the kernel runs, and where new outputs go.
  const Placement* placement_ = nullptr;
};

}  // namespace opreg
