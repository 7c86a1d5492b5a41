#include "kernels/embeddings/lookup.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/tuning.h"

namespace opreg::lookup {
namespace {

constexpr int64_t kTasksPerThread = 4;

int64_t work_of(const Rows& table, const Bags& bags) {
  return bags.count == 0 ? 0
                         : (bags.entries() + bags.count) * (table.width + tuning::kLookupMissCost);
}

int64_t tasks_for(int64_t work) {
  const int64_t threads = task_count(work, grain_for(1));
  return threads == 1 ? 1 : threads * kTasksPerThread;
}

// Where one of `parts` runs of bags starts. They are about equal in work, however uneven the bags.
int64_t boundary(const Bags& bags, int64_t part, int64_t parts) {
  const auto work_before = [&](int64_t bag) { return bags.start(bag) + bag; };
  const int64_t wanted = part * ceil_div(work_before(bags.count), parts);
  int64_t low = 0, high = bags.count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    work_before(middle) < wanted ? low = middle + 1 : high = middle;
  }
  return low;
}

// The most entries that are added in float32, whose total would otherwise stop growing.
constexpr int64_t kRun = 1024;

void sum_long_bag(float* sum, const Rows& table, const Bags& bags, int64_t bag) {
  const int64_t begin = bags.start(bag), end = bags.start(bag + 1);
  Scratch<double> totals(table.width);
  std::fill_n(totals.data(), table.width, 0);
  for (int64_t first = begin; first < end; first += kRun) {
    const int64_t run[] = {first, std::min(first + kRun, end)};
    simd<Kernels>().sum({sum}, table, {1, run, bags.rows, bags.weights}, 0, 1);
    for (int64_t i = 0; i < table.width; ++i) totals[i] += sum[i];
  }
  const double divisor = bags.mean ? end - begin : 1;
  for (int64_t i = 0; i < table.width; ++i) sum[i] = static_cast<float>(totals[i] / divisor);
}

void sum_run(const Lookup& lookup, int64_t first, int64_t last) {
  const auto& [sums, table, bags] = lookup;
  const bool may_stall = bags.offsets && table.format != RowFormat::Float64;
  for (int64_t bag = first; may_stall && bag < last; ++bag) {
    if (bags.offsets[bag + 1] - bags.offsets[bag] <= kRun) continue;
    simd<Kernels>().sum(sums, table, bags, first, bag);
    sum_long_bag(reinterpret_cast<float*>(sums[bag]), table, bags, bag);
    first = bag + 1;
  }
  simd<Kernels>().sum(sums, table, bags, first, last);
}

}  // namespace

void sum_bags(const Lookup* lookups, int64_t count) {
  int64_t total = 0;
  for (int64_t k = 0; k < count; ++k) total += work_of(lookups[k].table, lookups[k].bags);
  if (total == 0) return;
  const int64_t tasks = tasks_for(total);
  // Each task takes the same part of every lookup, so tasks are equal and write far apart.
  parallel_tasks(tasks, [&](int64_t task) {
    for (int64_t k = 0; k < count; ++k) {
      const auto& [sums, table, bags] = lookups[k];
      if (table.width == 0 || bags.count == 0) continue;
      sum_run(lookups[k], boundary(bags, task, tasks), boundary(bags, task + 1, tasks));
    }
  });
}

void sum_bags(void* sums, const Rows& table, const Bags& bags) {
  const RowFormat format = table.format == RowFormat::Float64 ? table.format : RowFormat::Float32;
  const Lookup lookup = {Rows::packed(sums, format, table.width), table, bags};
  sum_bags(&lookup, 1);
}

void dot_bags(void* dots, const void* vectors, const Rows& table, const Bags& bags) {
  if (bags.count == 0) return;
  const int64_t tasks = tasks_for(work_of(table, bags));
  parallel_tasks(tasks, [&](int64_t task) {
    simd<Kernels>().dot(dots, vectors, table, bags, boundary(bags, task, tasks),
                        boundary(bags, task + 1, tasks));
  });
}

}  // namespace opreg::lookup
