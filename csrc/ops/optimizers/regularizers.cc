#include "ops/optimizers/rows.h"
#include "ops/optimizers/update.h"

namespace opreg::optimizers {
namespace {

void sparse_ports(Schema& schema) {
  schema.input("param", kFloats, "The table.")
      .input("indices", kIndices, "The rows to change. One that comes twice changes twice.")
      .optional_input("grad", kTensors, "Not used.")
      .output("output_param", "The table.")
      .require_in_place("param", "output_param")
      .not_differentiable();
}

template <class T, class Edit>
void edit_indexed_rows(RunContext& c, const Edit& edit) {
  const Shape& shape = c.input(0).shape();
  const Walk walk = Walk::over_indices(c.checked_indices(1, shape[0]), shape.product_from(1));
  for_each_batch(walk, [&](const Batch& batch) {
    edit_rows<T>(c.output(0), batch, [&](T* row, const Visit&) { edit(row, batch.width); });
  });
}

struct Normalizer {
  double norm;
  bool only_shrink;
};

Normalizer plan_normalize(PlanContext& c) {
  c.set_output(0, c.expect_min_rank(0, 1));
  return {float_arg_in(c, "norm", kNonNegative), c.bool_arg("use_max_norm")};
}

template <class T>
void run_normalize(RunContext& c, const Normalizer& plan) {
  edit_indexed_rows<T>(c, [&](T* row, int64_t width) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += double{row[i]} * row[i];
    const double norm = std::sqrt(squares) + 1e-12;
    if (plan.only_shrink && norm <= plan.norm) return;
    const auto factor = static_cast<T>(plan.norm / norm);
    for (int64_t i = 0; i < width; ++i) row[i] *= factor;
  });
}

OPREG_DECLARATIONS {
  for (const char* name : {"SparseNormalize", "Float16SparseNormalize"}) {
    declare(name)
        .doc("Scales the indexed rows of a table, in place, to a given L2 norm.")
        .with(sparse_ports)
        .arg("norm", 1.0, "The norm.")
        .arg("use_max_norm", 1, "Leaves alone the rows whose norm is lower.")
        .plan(plan_normalize)
        .cpu(OPREG_BY_ROWS(run_normalize));
  }
}

struct Penalty {
  bool l1;
  double strength;
};

Penalty plan_penalty(PlanContext& c) {
  const double p = c.float_arg("p");
  OPREG_CHECK(p == 1 || p == 2, "argument 'p' must be 1 or 2, got ", p);
  c.set_output(0, c.expect_min_rank(0, 1));
  return {p == 1, float_arg_in(c, "reg_lambda", kNonNegative)};
}

template <class T>
void run_penalty(RunContext& c, const Penalty& plan) {
  const auto strength = static_cast<T>(plan.strength);
  edit_indexed_rows<T>(c, [&](T* row, int64_t width) {
    for (int64_t i = 0; i < width; ++i) {
      row[i] -= plan.l1 ? std::clamp(row[i], -strength, strength) : strength * row[i];
    }
  });
}

OPREG_OPERATOR(SparseLpRegularizer)
    .doc("Shrinks the indexed rows of a table, in place.")
    .with(sparse_ports)
    .arg("p", 2.0, "1 moves each value `reg_lambda` towards zero; 2 takes off that share of it.")
    .arg("reg_lambda", 1e-5, "The strength.")
    .plan(plan_penalty)
    .cpu(OPREG_BY_ROWS(run_penalty));

}  // namespace
}  // namespace opreg::optimizers
