// Parallel loops on the process's one thread pool.
//
// The caller works too. A loop that starts while the pool is busy, from another thread or from
// inside a task, runs on its caller alone. An exception in a task reaches the caller.
#pragma once

#include <cstdint>

namespace opreg {

inline constexpr int kMaxThreads = 1024;

// By default, the number of CPUs that the process may use.
int num_threads();
void set_num_threads(int count);

// While one lives, this thread's loops run on a host program's threads in place of the pool, so
// that two sets of spinning workers do not compete for the cores. `run(work, data, threads)` calls
// `work(data)` on each of that many threads, the caller among them, and returns when all have.
// With a null `run`, loops use the pool with that many threads.
class BorrowedThreads {
 public:
  using Run = void (*)(void (*work)(void*), void* data, int threads);

  BorrowedThreads(Run run, int threads);
  ~BorrowedThreads();
  BorrowedThreads(const BorrowedThreads&) = delete;
  BorrowedThreads& operator=(const BorrowedThreads&) = delete;

 private:
  Run outer_run_;
  int outer_threads_;
};

// The least number of items worth a task, if each costs about `work` passes over one float.
inline int64_t grain_for(int64_t work) {
  constexpr int64_t kTaskWork = 1 << 15;
  return work >= kTaskWork ? 1 : kTaskWork / (work > 0 ? work : 1);
}

// Makes loops ignore their grain, so that checks on small inputs cover the threaded paths.
void set_eager_splitting(bool enabled);
extern bool eager_splitting_;

// How many tasks `count` items deserve: from 1 to `num_threads()`.
int64_t task_count(int64_t count, int64_t grain);

void run_tasks(int64_t count, void (*call)(const void* task, int64_t i), const void* task);

// Calls `task(i)` for each i in [0, count). Threads take the next task as they come free.
template <class Task>
void parallel_tasks(int64_t count, const Task& task) {
  run_tasks(count, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }, &task);
}

void run_ranges(int64_t count, int64_t grain,
                void (*call)(const void* body, int64_t begin, int64_t end), const void* body);

// Calls `body(begin, end)` on ranges that cover [0, count), at most one per thread. Where the
// ranges end depends on the thread count, so a result must not.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const auto call = [](const void* f, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(f))(begin, end);
  };
  if (count <= 0) return;
  if (count <= grain && !eager_splitting_) return call(&body, 0, count);
  run_ranges(count, grain, call, &body);
}

}  // namespace opreg
