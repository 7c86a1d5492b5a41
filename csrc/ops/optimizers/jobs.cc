#include "ops/optimizers/jobs.h"

namespace opreg::optimizers {
namespace {

struct Task {
  const Job* job;
  int64_t part, parts, work;
};

void begin(Job& job) {
  const Definition& definition = job.settings->layout->definition;
  Step step;
  step.number = job.earlier_steps + 1;
  step.sparse = job.walk.sparse;
  step.weight_decay = job.walk.weight_decay;
  if (job.tensor_state) step.state = *job.tensor_state;
  if (definition.norms) {
    set_norms(step, job.totals ? *job.totals : total_products(job.walk, job.tables.param));
  }
  definition.begin_step(job.rule, step);
  if (job.tensor_state && (job.walk.count > 0 || job.totals)) *job.tensor_state = step.state;
}

void update(const void* erased, const Batch& batch) {
  const Job& job = *static_cast<const Job*>(erased);
  job.settings->layout->definition.update(job.rule, job.tables, batch);
}

// Two parameters may be views of one memory.
bool any_overlap(const std::vector<Job>& jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Job& job : jobs) {
    const auto start = reinterpret_cast<uintptr_t>(job.tables.param.data);
    if (job.param_bytes > 0) spans.emplace_back(start, start + job.param_bytes);
  }
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](const auto& a, const auto& b) { return a.second > b.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

}  // namespace

void run_jobs(std::vector<Job>& jobs) {
  if (any_overlap(jobs)) {
    for (Job& job : jobs) {
      begin(job);
      run_batches(job.walk, update, &job);
    }
    return;
  }
  int64_t total = 0;
  for (Job& job : jobs) {
    begin(job);
    total += job.walk.work();
  }
  if (total == 0) return;

  // Describing a job takes the host about as long as this much work, and threads woken for so
  // little then spin beside it.
  constexpr int64_t kWorkPerJob = 8192;
  const int64_t grain = std::max<int64_t>(grain_for(1), kWorkPerJob * jobs.size());
  const int64_t threads = task_count(total, grain);
  // Each part of a sparse walk reads all its ids, so a job is split only as its share demands.
  std::vector<Task> tasks;
  for (const Job& job : jobs) {
    const int64_t work = job.walk.work();
    const int64_t parts = std::min(threads, ceil_div(2 * threads * work, total));
    for (int64_t part = 0; part < parts; ++part) tasks.push_back({&job, part, parts, work / parts});
  }
  const auto run = [&](int64_t k) {
    walk_part(tasks[k].job->walk, tasks[k].part, tasks[k].parts, update, tasks[k].job);
  };
  if (threads == 1) {
    for (size_t k = 0; k < tasks.size(); ++k) run(k);
    return;
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](Task a, Task b) { return a.work > b.work; });
  parallel_tasks(tasks.size(), run);
}

}  // namespace opreg::optimizers
