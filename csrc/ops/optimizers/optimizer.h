// Declares the operators of an update rule (see kernels/optimizers/rule.h).
//
//   OPREG_DECLARATIONS {
//     Optimizer<SignSgd>("Steps by the sign of the averaged gradient.")
//         .state("moment", "The average of the gradient.")
//         .arg("beta", &SignSgd::beta, 0.9, kFraction, "Its decay.")
//         .all_forms("SignSgd");
//   }
#pragma once

#include "core/operator.h"
#include "kernels/optimizers/batch.h"

namespace opreg::optimizers {

// The values that a float argument may take.
struct Range {
  double least, most;
  const char* description;
};
inline constexpr double kLargest = std::numeric_limits<float>::max();
inline constexpr Range kFinite = {-kLargest, kLargest, "finite"};
inline constexpr Range kNonNegative = {0, kLargest, "finite and at least 0"};
inline constexpr Range kPositive = {0x1p-126, kLargest, "finite and above 0"};
inline constexpr Range kFraction = {0, 1, "from 0 to 1"};
inline constexpr Range kBelowOne = {0, 1 - 0x1p-24, "at least 0 and below 1"};

// What a state or an optional output has one number for.
enum class Per : uint8_t { Element, Row, Tensor };

// A rule whose type has been erased. Members start at zero.
struct RuleBytes {
  alignas(8) unsigned char bytes[128] = {};
};

// All that is known of an optimizer, apart from which form an operator takes.
struct Definition {
  struct Port {
    std::string name, doc;
    Per per;
  };
  struct Argument {
    std::string name, doc;
    size_t offset;  // Of its member in the rule.
    bool flag;
    double fallback;
    Range range;
  };

  std::string doc;
  const char* file;
  std::vector<Port> states, reports;
  std::vector<Argument> arguments;
  std::vector<std::string> ignored;
  std::string lr_argument;  // If set, the rate is this argument, or an optional input of its name.
  bool iter = false, norms = false, counter = false;
  bool subtracts = false, needs_float32_state = false;

  const std::type_info* rule;  // By which another device finds its kernel.
  int element_states;
  bool paired;
  DTypes row_state;
  size_t lr_offset;
  void (*begin_step)(RuleBytes&, Step&);
  void (*update)(const RuleBytes&, const Tables&, const Batch&);
};

enum class Form : uint8_t { Dense, Sparse, FusedSum, FusedMean, FusedWeightedSum };

class OptimizerBase {
 protected:
  OptimizerBase(const char* doc, const char* file);
  ~OptimizerBase();
  void add_port(std::vector<Definition::Port>& ports, const char* name, const char* doc, Per per);
  void add_argument(const char* name, const char* doc, size_t offset, bool flag, double fallback,
                    const Range& range);

  // Ports are given by name, and only where Caffe2 departs from the usual order:
  //   param, states, [weights], [indices], grad, lr, [iter], [lengths] -> param, states, [reports].
  void add_form(Form form, std::string_view name, Schema::Names inputs = {},
                Schema::Names outputs = {});
  // The three forms `name` + "FusedWithSparseLengths...Gradient" + `suffix`.
  void add_fused(std::string_view name, std::string_view suffix);

  Definition definition_;

 private:
  std::vector<std::pair<Form, Schema*>> forms_;  // The destructor gives them their traits.
};

// Every form takes `loss_scale`, `stochastic_rounding` and `weight_decay`. A rule that declares
// `weight_decay` itself gets gradients without it. The builders and the PyTorch classes are made
// from this declaration.
template <class R>
class Optimizer : OptimizerBase {
  static_assert(sizeof(R) <= sizeof(RuleBytes) && alignof(R) <= alignof(RuleBytes) &&
                std::is_trivially_copyable_v<R>);

 public:
  explicit Optimizer(const char* doc, const char* file = __builtin_FILE())
      : OptimizerBase(doc, file) {
    using RowState = typename R::RowState;
    definition_.element_states = R::kPaired ? 1 : R::kStates;
    definition_.rule = &typeid(R);
    definition_.paired = R::kPaired;
    if (std::is_same_v<RowState, float>) definition_.row_state = kHalves | DType::Float32;
    if (std::is_same_v<RowState, int64_t>) definition_.row_state = DType::Int64;
    definition_.lr_offset = offset_of<float>(&R::lr);
    definition_.begin_step = [](RuleBytes& bytes, Step& step) {
      R rule = unpack(bytes);
      rule.begin_step(step);
      std::memcpy(bytes.bytes, &rule, sizeof rule);
    };
    definition_.update = [](const RuleBytes& bytes, const Tables& tables, const Batch& batch) {
      update_batch(unpack(bytes), tables, batch);
    };
  }

  // In the order of the operator's inputs. Those per element go to `update` in this order.
  Optimizer& state(const char* name, const char* doc, Per per = Per::Element) {
    add_port(definition_.states, name, doc, per);
    return *this;
  }
  // An optional output: one of the Reports that `update` returns, or the Step's.
  Optimizer& report(const char* name, const char* doc, Per per = Per::Element) {
    add_port(definition_.reports, name, doc, per);
    return *this;
  }

  Optimizer& arg(const char* name, float R::* member, double fallback, const Range& range,
                 const char* doc) {
    add_argument(name, doc, offset_of<float>(member), false, fallback, range);
    return *this;
  }
  Optimizer& flag(const char* name, bool R::* member, bool fallback, const char* doc) {
    add_argument(name, doc, offset_of<bool>(member), true, fallback, kFinite);
    return *this;
  }
  Optimizer& ignore_arg(const char* name) {
    definition_.ignored.emplace_back(name);
    return *this;
  }
  // In place of the `lr` input: an argument, which an optional last input overrides.
  Optimizer& lr_arg(const char* name, double fallback, const char* doc) {
    definition_.lr_argument = name;
    return arg(name, &R::lr, fallback, kPositive, doc);
  }

  // An `iter` input, for the Step's `number`.
  Optimizer& with_iter() { return set(definition_.iter); }
  // The Step's sums of squares, at the cost of one more pass.
  Optimizer& with_norms() { return set(definition_.norms); }
  // An optional `counter` input of the sparse forms, by which rare rows decay more.
  Optimizer& with_counter() { return set(definition_.counter); }

  // The rule subtracts its step, so descent passes `lr` positive.
  Optimizer& subtracts() { return set(definition_.subtracts); }
  // The builders and classes refuse bfloat16 state, since the rule drifts with it.
  Optimizer& needs_float32_state() { return set(definition_.needs_float32_state); }

  Optimizer& dense(std::string_view name, Schema::Names inputs = {}, Schema::Names outputs = {}) {
    add_form(Form::Dense, name, inputs, outputs);
    return *this;
  }
  // Also declares the fused forms.
  Optimizer& sparse(std::string_view name, Schema::Names inputs = {}, Schema::Names outputs = {}) {
    add_form(Form::Sparse, name, inputs, outputs);
    return fused(name, "");
  }
  Optimizer& fused(std::string_view name, std::string_view suffix) {
    add_fused(name, suffix);
    return *this;
  }
  // `name`, "Sparse" + `name`, and the fused forms.
  Optimizer& all_forms(std::string_view name) {
    return dense(name).sparse(concat({"Sparse", name}));
  }

 private:
  Optimizer& set(bool& option) {
    option = true;
    return *this;
  }

  static R unpack(const RuleBytes& bytes) {
    R rule;
    std::memcpy(static_cast<void*>(&rule), bytes.bytes, sizeof rule);
    return rule;
  }

  template <class T>
  static size_t offset_of(T R::* member) {
    const R rule = {};
    return reinterpret_cast<const char*>(&(rule.*member)) - reinterpret_cast<const char*>(&rule);
  }
};

}  // namespace opreg::optimizers
