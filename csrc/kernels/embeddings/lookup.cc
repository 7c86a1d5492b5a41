#include "kernels/embeddings/lookup.h"

#include "core/parallel.h"

namespace opreg::lookup {
namespace {

// Calls `body(first, last)` on runs of bags that are about equal in work, however uneven the bags.
template <class Body>
void split_bags(const Table& table, const Bags& bags, const Body& body) {
  constexpr int64_t kCacheMiss = 48, kTasksPerThread = 4;
  if (bags.count == 0) return;
  const auto work_before = [&](int64_t bag) { return bags.start(bag) + bag; };
  const int64_t work = work_before(bags.count);
  const int64_t threads = task_count(work, grain_for(table.width + kCacheMiss));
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

}  // namespace

void sum_bags(void* sums, const Table& table, const Bags& bags) {
  if (table.width == 0) return;
  split_bags(table, bags, [&](int64_t first, int64_t last) {
    simd<Kernels>().sum(sums, table, bags, first, last);
  });
}

void dot_bags(void* dots, const void* vectors, const Table& table, const Bags& bags) {
  split_bags(table, bags, [&](int64_t first, int64_t last) {
    simd<Kernels>().dot(dots, vectors, table, bags, first, last);
  });
}

}  // namespace opreg::lookup
