// If and While. Their nets run in the workspace of the net around them. The host limits how
// deep they nest, as it reads the NetDef.
#include "core/backend.h"
#include "core/operator.h"
#include "core/traits.h"
#include "ops/control/nested_net.h"

namespace opreg {
namespace {

class Condition {
 public:
  Condition(const OperatorContext& c, Workspace& workspace)
      : name_(c.input_name(0)), blob_(workspace.blob(c.spec().inputs[0])) {}

  bool holds() const {
    const Tensor& value = blob_->tensor;
    OPREG_CHECK(value.defined(), name_, " has no value yet");
    OPREG_CHECK(value.dtype() == DType::Bool && value.size() == 1, name_, " must be one bool, got ",
                value.info());
    return *static_cast<const uint8_t*>(to_device(value, {}).raw()) != 0;
  }

 private:
  std::string name_;
  std::shared_ptr<Blob> blob_;
};

class If : public Procedure {
 public:
  If(const OperatorContext& c, Workspace& workspace)
      : condition_(c, workspace),
        then_(c, "then_net", workspace),
        else_(c, "else_net", workspace) {}

  void run() override { (condition_.holds() ? then_ : else_).run(); }

 private:
  Condition condition_;
  NestedNet then_, else_;
};

class While : public Procedure {
 public:
  While(const OperatorContext& c, Workspace& workspace)
      : condition_(c, workspace),
        test_(c, "cond_net", workspace),
        body_(c, "loop_net", workspace) {}

  void run() override {
    for (test_.run(); condition_.holds(); test_.run()) body_.run();
  }

 private:
  Condition condition_;
  NestedNet test_, body_;
};

template <class Control>
void declare_control(Schema& schema) {
  schema.input("condition", DType::Bool, "One element.")
      .variadic_input("reads", kAnything, "Blobs that the nets read, for graph passes to see.", 0)
      .variadic_output("writes", "Blobs that the nets write, likewise.", 0)
      .effect(Effect::Stateful)
      .procedure([](const OperatorContext& c, Workspace& workspace) -> std::unique_ptr<Procedure> {
        return std::make_unique<Control>(c, workspace);
      });
}

OPREG_OPERATOR(If)
    .doc("Runs one net or another, in the same workspace.")
    .required_arg("then_net", ArgType::Net, "Run if the condition is true.")
    .optional_arg("else_net", ArgType::Net, "Run if it is false.")
    .trait(traits::kBranches, "then_net else_net")
    .with(declare_control<If>);

OPREG_OPERATOR(While)
    .doc("Runs a net for as long as the condition is true, in the same workspace.")
    .required_arg("loop_net", ArgType::Net, "The body.")
    .optional_arg("cond_net", ArgType::Net, "Run before each test, to compute the condition.")
    .trait(traits::kLoop, "cond_net")
    .with(declare_control<While>);

}  // namespace
}  // namespace opreg
