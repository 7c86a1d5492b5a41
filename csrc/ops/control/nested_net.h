// A net that an operator holds as an argument, and runs in the workspace of the net around it.
#pragma once

#include "core/net.h"
#include "core/validate.h"

namespace opreg {

// Bound to its blobs when it first runs, since Load or another branch may be what creates them.
class NestedNet {
 public:
  NestedNet(const OperatorContext& c, const char* name, Workspace& workspace)
      : spec_(c.has_arg(name) ? c.arg(name).net : nullptr), workspace_(workspace) {
    if (spec_) check(*spec_);
  }

  // Does nothing if the argument was left out.
  void run() {
    if (!spec_) return;
    if (!net_) net_ = std::make_unique<Net>(*spec_, workspace_);
    net_->run();
  }

 private:
  // All that can be checked without the workspace, so that a branch not yet taken hides no mistake.
  static void check(const NetSpec& net) {
    for (OperatorSpec op : net.ops) {
      const Schema& schema = schema_for(op.type);
      try {
        validate_spec(schema, op);
      } catch (const Error& error) {
        OPREG_FAIL(op.type, " in net '", net.name, "': ", error.what());
      }
      for (const Argument& arg : op.args) {
        if (arg.net) check(*arg.net);
      }
    }
  }

  std::shared_ptr<const NetSpec> spec_;
  Workspace& workspace_;
  std::unique_ptr<Net> net_;
};

}  // namespace opreg
