// Steps of many parameters in one parallel loop, for callers that have memory and no workspace.
#pragma once

#include <optional>

#include "ops/optimizers/update.h"

namespace opreg::optimizers {

// One parameter's step, checked. The walk has its shape and gradient, and the tables their rows.
struct Job {
  const Settings* settings;
  RuleBytes rule;  // With its rate set.
  int64_t earlier_steps;
  Walk walk;
  Tables tables;
  float* tensor_state = nullptr;
  int64_t param_bytes = 0;
  // Given where the parameter is one shard of a table, and the step touches some row of the whole.
  std::optional<Totals> totals = std::nullopt;
};

// Gives what the jobs would give one after another.
void run_jobs(std::vector<Job>& jobs);

}  // namespace opreg::optimizers
