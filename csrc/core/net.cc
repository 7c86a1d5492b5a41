#include "core/net.h"

#include <chrono>
#include <set>
#include <unordered_set>

#include "core/validate.h"

namespace opreg {
namespace {

using Clock = std::chrono::steady_clock;

void (*interrupt_check)() = nullptr;

// Reading the clock costs as much as a small operator, so it waits for this much work.
constexpr int64_t kWorkBetweenPolls = 1 << 16;

// A link in the list of the nets that a thread is inside. A flag on the net would stay set in a
// forked child, where the thread that was to clear it is gone.
struct Running {
  const Net* net;
  const Running* outer;
  const Running*& head;
  ~Running() { head = outer; }
};

thread_local struct ThreadState {
  const Running* innermost = nullptr;
  int64_t work_since_poll = 0;
} thread_state;

void poll_interrupt(Workspace& workspace) {
  thread_local Clock::time_point next_check;
  const Clock::time_point now = Clock::now();
  if (!interrupt_check || now < next_check) return;
  next_check = now + std::chrono::milliseconds(50);
  workspace.finish_stream();  // A signal handler may read blobs, or end the run.
  interrupt_check();
}

void check_types_exist(const NetSpec& spec) {
  std::set<std::string> missing;
  for (const OperatorSpec& op : spec.ops) {
    if (!find_schema(op.type)) missing.insert(op.type);
  }
  if (missing.size() == 1) schema_for(*missing.begin());
  std::string listed;
  for (const std::string& type : missing) listed += (listed.empty() ? "'" : ", '") + type + "'";
  OPREG_CHECK(missing.empty(), "no operators are named ", listed);
}

}  // namespace

Net::Net(NetSpec spec, Workspace& workspace, bool single_use)
    : spec_(std::move(spec)), workspace_(workspace) {
  const std::vector<const Schema*> schemas = validate();
  for (size_t index = 0; index < schemas.size(); ++index) {
    try {
      operators_.emplace_back(*schemas[index], spec_.ops[index], workspace, single_use);
    } catch (...) {
      discard_unwritten_blobs();
      rethrow_at(index, "");
    }
  }
}

std::vector<const Schema*> Net::validate() {
  check_types_exist(spec_);
  std::vector<const Schema*> schemas;
  std::unordered_set<std::string_view> written;
  std::set<std::string> warnings;
  bool blobs_known = true;  // Until a procedure, which may create any: Load and If do.
  for (OperatorSpec& op : spec_.ops) {
    const Schema& schema = schema_for(op.type);
    try {
      for (std::string& warning : validate_spec(schema, op)) warnings.insert(std::move(warning));
      for (const std::string& name : op.inputs) {
        if (name.empty() || written.count(name) || workspace_.contains(name)) continue;
        OPREG_CHECK(!blobs_known, "input '", name,
                    "' is not in the workspace, and no earlier operator writes it",
                    suggestion(name, workspace_.names()));
        created_blobs_.push_back(name);
      }
    } catch (...) {
      rethrow_at(schemas.size(), "");
    }
    for (const std::string& name : op.outputs) {
      if (written.insert(name).second && !workspace_.contains(name)) created_blobs_.push_back(name);
    }
    blobs_known &= !schema->procedure;
    schemas.push_back(&schema);
  }
  for (const std::string& warning : warnings) warn(warning);
  return schemas;
}

void Net::run_operators(size_t begin, size_t end) {
  ThreadState& thread = thread_state;
  for (const Running* each = thread.innermost; each; each = each->outer) {
    OPREG_CHECK(each->net != this, "net '", spec_.name, "' cannot run inside itself");
  }
  const Running running{this, thread.innermost, thread.innermost};
  thread.innermost = &running;
  int64_t work = thread.work_since_poll + 16;
  auto op = operators_.begin() + begin;
  for (size_t index = begin;; ++index, ++op) {
    if (OPREG_UNLIKELY(work > kWorkBetweenPolls)) {
      work = thread.work_since_poll = 0;
      poll_interrupt(workspace_);
    }
    if (index == end) break;
    try {
      op->run();
    } catch (...) {
      workspace_.finish_stream();
      rethrow_at(index, op->describe_inputs());
    }
    work += op->cost();
  }
  thread.work_since_poll = work;
  if (OPREG_UNLIKELY(workspace_.has_started_stream())) workspace_.finish_stream();
}

void Net::run() { run_operators(0, operators_.size()); }

std::vector<double> Net::run_timed() {
  std::vector<double> seconds(operators_.size());
  for (size_t index = 0; index < operators_.size(); ++index) {
    const Clock::time_point start = Clock::now();
    run_operators(index, index + 1);
    seconds[index] = std::chrono::duration<double>(Clock::now() - start).count();
  }
  return seconds;
}

void Net::discard_unwritten_blobs() {
  for (const std::string& name : created_blobs_) {
    if (!workspace_.blob(name)->tensor.defined()) workspace_.erase(name);
  }
}

void Net::rethrow_at(size_t index, const std::string& inputs) const {
  std::string cause;
  try {
    throw;
  } catch (const Error& error) {
    cause = error.what();
  } catch (const std::bad_alloc&) {
    cause = "out of memory";
  } catch (const std::length_error&) {
    cause = "a size is too large to allocate";
  }
  std::string place;
  if (!spec_.name.empty()) {
    place = concat({" (operator ", index, " of net '", spec_.name, "')"});
  } else if (spec_.ops.size() > 1) {
    place = concat({" (operator ", index, ")"});
  }
  OPREG_FAIL(spec_.ops[index].type, place, ": ", cause,
             inputs.empty() ? "" : "\n  inputs: ", inputs);
}

std::vector<PlanContext::Output> infer_outputs(OperatorSpec spec,
                                               std::vector<PlanContext::Input> inputs) {
  const Schema& schema = schema_for(spec.type);
  try {
    validate_spec(schema, spec);
    OPREG_CHECK(inputs.size() == spec.inputs.size(), "expected ", spec.inputs.size(),
                " input types, got ", inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      OPREG_CHECK(inputs[i].info || spec.inputs[i].empty(), "input ", i, " has no type");
    }
    PlanContext context(schema, spec, std::move(inputs));
    try {
      make_plan(context);
    } catch (const PlanContext::ValueUnknown&) {
      // What the plan had set by then still holds.
    }
    return context.outputs();
  } catch (const Error& error) {
    OPREG_FAIL(spec.type, ": ", error.what());
  }
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

}  // namespace opreg
