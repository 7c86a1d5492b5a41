#include "kernels/embeddings/lookup.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/tuning.h"

namespace opreg::lookup {
namespace {

// Calls `body(first, last)` on runs of bags that are about equal in work, however uneven the bags.
template <class Body>
void split_bags(const Table& table, const Bags& bags, const Body& body) {
  constexpr int64_t kTasksPerThread = 4;
  if (bags.count == 0) return;
  const auto work_before = [&](int64_t bag) { return bags.start(bag) + bag; };
  const int64_t work = work_before(bags.count);
  const int64_t threads = task_count(work, grain_for(table.width + tuning::kLookupMissCost));
  if (threads == 1) return body(0, bags.count);

  const int64_t tasks = threads * kTasksPerThread, share = ceil_div(work, tasks);
  const auto boundary = [&](int64_t task) {
    int64_t low = 0, high = bags.count;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      work_before(middle) < task* share ? low = middle + 1 : high = middle;
    }
    return low;
  };
  parallel_tasks(tasks, [&](int64_t task) { body(boundary(task), boundary(task + 1)); });
}

// The most entries that are added in float32, whose total would otherwise stop growing.
constexpr int64_t kRun = 1024;

void sum_long_bag(float* sum, const Table& table, const Bags& bags, int64_t bag) {
  const int64_t begin = bags.start(bag), end = bags.start(bag + 1);
  Scratch<double> totals(table.width);
  std::fill_n(totals.data(), table.width, 0);
  for (int64_t first = begin; first < end; first += kRun) {
    const int64_t run[] = {first, std::min(first + kRun, end)};
    simd<Kernels>().sum(sum, table, {1, run, bags.rows, bags.weights}, 0, 1);
    for (int64_t i = 0; i < table.width; ++i) totals[i] += sum[i];
  }
  const double divisor = bags.mean ? end - begin : 1;
  for (int64_t i = 0; i < table.width; ++i) sum[i] = static_cast<float>(totals[i] / divisor);
}

}  // namespace

void sum_bags(void* sums, const Table& table, const Bags& bags) {
  if (table.width == 0) return;
  split_bags(table, bags, [&](int64_t first, int64_t last) {
    const bool may_stall = bags.offsets && table.format != Format::Float64;
    for (int64_t bag = first; may_stall && bag < last; ++bag) {
      if (bags.offsets[bag + 1] - bags.offsets[bag] <= kRun) continue;
      simd<Kernels>().sum(sums, table, bags, first, bag);
      sum_long_bag(static_cast<float*>(sums) + bag * table.width, table, bags, bag);
      first = bag + 1;
    }
    simd<Kernels>().sum(sums, table, bags, first, last);
  });
}

void dot_bags(void* dots, const void* vectors, const Table& table, const Bags& bags) {
  split_bags(table, bags, [&](int64_t first, int64_t last) {
    simd<Kernels>().dot(dots, vectors, table, bags, first, last);
  });
}

}  // namespace opreg::lookup
