// The executor: a sequence of operators bound to a workspace.
#pragma once

#include <deque>

#include "core/bound_operator.h"

namespace opreg {

class Net {
 public:
  // Checks every operator before it creates any blob. The workspace outlives the net.
  Net(NetSpec spec, Workspace& workspace, bool single_use = false);
  Net(const Net&) = delete;

  void run();
  // The same, and returns the seconds that each operator took.
  std::vector<double> run_timed();

  // Removes the blobs that this net created and has not written.
  void discard_unwritten_blobs();

 private:
  std::vector<const Schema*> validate();
  void run_operators(size_t begin, size_t end);
  // Rethrows the current exception, naming the operator if it is an error of opreg's.
  [[noreturn]] void rethrow_at(size_t index, const std::string& inputs) const;

  NetSpec spec_;
  Workspace& workspace_;
  std::deque<BoundOperator> operators_;
  std::vector<std::string> created_blobs_;
};

// Output types and shapes from those of the inputs. Those that cannot be known come back deferred.
std::vector<PlanContext::Output> infer_outputs(OperatorSpec spec,
                                               std::vector<PlanContext::Input> inputs);

// Called between operators, some 20 times a second while a net runs. It throws to stop the net.
void set_interrupt_check(void (*check)());

}  // namespace opreg
