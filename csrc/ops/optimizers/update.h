// The plan and the CPU kernel that all the forms of all the rules share.
#pragma once

#include <functional>

#include "ops/optimizers/optimizer.h"
#include "ops/optimizers/rows.h"

namespace opreg::optimizers {

// What a parameter, a state or a gradient may be stored as.
inline constexpr DTypes kStored = kHalves | DType::Float32;

// Where an operator has each of its inputs and outputs; kAbsent if it has not.
struct Layout {
  static constexpr int kAbsent = -1;
  struct Updated {
    int input = kAbsent, output = kAbsent;
  };

  Definition definition;
  Form form;
  Updated param, row_state, tensor_state;
  std::vector<Updated> states;
  int indices = kAbsent, grad = kAbsent, lr = kAbsent, iter = kAbsent;
  int lengths = kAbsent, weights = kAbsent, counter = kAbsent, seed = kAbsent;
  std::vector<int> reports;
  int tensor_report = kAbsent, weights_grad = kAbsent;
  bool own_weight_decay = false;
};

// An operator's arguments, checked.
struct Settings {
  const Layout* layout;
  RuleBytes rule;  // With its arguments set.
  float grad_scale, weight_decay;
  bool stochastic, summed;
};

// `argument(name)` gives the value of a number or a flag.
Settings read_settings(const Layout& layout, const std::function<double(const char*)>& argument);
// Refuses a rate that the rule cannot take.
void set_rate(const Definition& definition, RuleBytes& rule, double lr);
// Gives a step the sums of squares that follow from the totals.
void set_norms(Step& step, const Totals& totals);

struct UpdatePlan : Settings {
  int64_t rows, width;
  double halflife;
};

// The type that state `i` has after the step. Integers become float32, since scripts feed a first
// state such as `np.full(shape, 0)`, and so does float16 with `widen_state`.
DType next_state_type(const PlanContext& c, const Layout& layout, int i);

UpdatePlan plan_update(PlanContext& c);
void run_update(RunContext& c, const UpdatePlan& plan);

// The parts of a step that touch tensors, and so differ from one device to another.
class Driver {
 public:
  // Only a CPU's driver is asked to widen.
  virtual void copy(Tensor& to, const Tensor& from) const = 0;
  virtual void write(Tensor& scalar, double value) const = 0;
  virtual void write_weights_grad(Tensor& result, const Walk&, const Tables&) const = 0;
  virtual Totals totals(const Walk&, const Tables&) const = 0;
  virtual void update(const Definition&, const RuleBytes&, const Walk&, const Tables&) const = 0;
};

// Reads no tensor's elements, so it checks none, and leaves out offsets, weights and gradient.
Walk unchecked_walk(const RunContext& c, const UpdatePlan& plan);
// The inputs of one number must be on the host.
void take_step(RunContext& c, const UpdatePlan& plan, Walk walk, const Driver& driver);

// Helpers for the family's other operators.

double float_arg_in(const OperatorContext& c, std::string_view name, const Range& range);
// Input `i` has a row of input `table` for each element of input `indices`.
void expect_row_per_index(const PlanContext& c, int i, int table, int indices);
// The value of an iteration counter, checked so that adding one is safe.
int64_t read_iter(const RunContext& c, int i);
void write_scalar(Tensor& tensor, double value);

}  // namespace opreg::optimizers
