// RecurrentNetwork and its gradient. The host lowers each to an ordinary net as it reads the
// NetDef (opreg/graph/recurrence/), so all that is left here is to run that.
#include "core/operator.h"
#include "core/traits.h"
#include "ops/control/nested_net.h"

namespace opreg {
namespace {

class Lowered : public Procedure {
 public:
  Lowered(const OperatorContext& c, Workspace& workspace) : net_(c, "lowered_net", workspace) {
    OPREG_CHECK(c.has_arg("lowered_net"), "it can run only in a workspace, which lowers it");
  }

  void run() override { net_.run(); }

 private:
  NestedNet net_;
};

void shared(Schema& s) {
  s.optional_arg("step_net", ArgType::Any, "One step, as a net or its text. Its blobs are its own.")
      .optional_arg("recurrent_states", ArgType::Strings, "Names for the states' sequences.")
      .optional_arg("initial_recurrent_state_ids", ArgType::Ints,
                    "The input that starts each state: [size], [batch, size] or [steps, batch, "
                    "size].")
      .optional_arg("link_internal", ArgType::Strings, "Blobs of the step that are part of...")
      .optional_arg("link_external", ArgType::Strings, "...these inputs or states' sequences...")
      .optional_arg("link_offset", ArgType::Ints, "...from the step's number plus this on...")
      .optional_arg("link_window", ArgType::Ints, "...for so many steps, by default 1.")
      .optional_arg("alias_src", ArgType::Strings, "States' sequences that give...")
      .optional_arg("alias_dst", ArgType::Strings, "...these outputs...")
      .optional_arg("alias_offset", ArgType::Ints, "...from this step on, or with -1 the last.")
      .arg("timestep", "timestep", "The step's blob for its number, an int32 vector of one.")
      .optional_arg("outputs_with_grads", ArgType::Ints, "For the gradient: the outputs in `dY`.")
      .optional_arg("param", ArgType::Ints, "For the gradient: the inputs that are parameters.")
      .optional_arg("lowered_net", ArgType::Net, "What runs. The workspace supplies it.")
      .ignore_args({"backward_step_net", "backward_link_internal", "backward_link_external",
                    "backward_link_offset", "param_grads", "recompute_blobs_on_backward",
                    "enable_rnn_executor", "rnn_executor.num_threads",
                    "rnn_executor.max_cuda_streams", "rnn_executor_debug"})
      .effect(Effect::Stateful)
      .trait(traits::kScoped,
             "recurrent_states link_internal link_external alias_src alias_dst timestep blobs")
      .procedure([](const OperatorContext& c, Workspace& workspace) -> std::unique_ptr<Procedure> {
        return std::make_unique<Lowered>(c, workspace);
      });
}

OPREG_OPERATOR(RecurrentNetwork)
    .doc("Runs a net for each step of a sequence. `rnn_cell` and `recurrent_net` build it.")
    .variadic_input("X", kAnything,
                    "The sequence, [steps, batch, ...], then first states and what the step reads.")
    .variadic_output("Y", "The aliases, and last a blob after which the step's own are named.")
    .trait(traits::kMovesAxes, "steps_first")
    .with(shared);

OPREG_OPERATOR(RecurrentNetworkGradient)
    .doc("The gradient of RecurrentNetwork.")
    .variadic_input("dY_X_Y", kAnything, "The outputs' gradients, then its inputs and outputs.")
    .variadic_output("dX", "The gradients of the sequence, the parameters and the first states.")
    .with(shared)
    .optional_arg("blobs", ArgType::Strings, "Its names for its inputs and outputs, if others.")
    .trait(traits::kGradientOf, "RecurrentNetwork")
    .not_differentiable();

}  // namespace
}  // namespace opreg
