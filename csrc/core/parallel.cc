#include "core/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "core/cpu_quota.h"
#include "core/error.h"

namespace opreg {
namespace {

using Call = void (*)(const void*, int64_t);

// The affinity mask, capped by the container's CPU quota.
int usable_cpus() {
  int64_t cpus = std::thread::hardware_concurrency();
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) cpus = CPU_COUNT(&mask);
  cpus = std::min(cpus, cpu_quota().value_or(cpus));
#endif
  return static_cast<int>(std::clamp<int64_t>(cpus, 1, kMaxThreads));
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins for about as long as the gap between two operators, and says whether `ready` came true.
// Yielding now and then keeps an oversubscribed machine moving.
template <class Ready>
bool spin_until(Ready ready) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline;
  for (int round = 0;; ++round) {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      relax();
    }
    if (round == 0) deadline = Clock::now() + std::chrono::microseconds(300);
    if (Clock::now() > deadline) return false;
    std::this_thread::yield();
  }
}

// Tasks are claimed, never assigned, so the caller does not wait for a worker that is still
// waking up or has been descheduled.
class Pool {
 public:
  // False if the pool is busy.
  bool try_run(int threads, uint32_t count, Call call, const void* task) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (threads != threads_) resize(threads);
    call_ = call;
    task_ = task;
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    if (parked_.load() > 0) notify(work_posted_);
    work();
    const auto finished = [&] { return unfinished_.load() == 0; };
    while (!spin_until(finished)) park(work_finished_, caller_parked_, finished);
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  void resize(int threads) noexcept {
    stopping_ = true;
    notify(work_posted_);
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    threads_ = threads;
    sigset_t blocked, before;  // Ctrl-C should land on a thread of the host's.
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      // The system has no more threads to give. Those that exist claim all the tasks.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void serve() {
    const auto wanted = [&] { return unclaimed_.load() > 0 || stopping_.load(); };
    while (!stopping_) {
      work();
      // Whether or not a task is left on waking, more loops are likely to follow: spin again.
      if (!spin_until(wanted)) park(work_posted_, parked_, wanted);
    }
  }

  // The job's fields are read only after a claim, and the job cannot end while one is open.
  void work() {
    for (uint32_t left = unclaimed_.load(); left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        call_(task_, count_ - left);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        if (!error_) error_ = std::current_exception();
      }
      if (unfinished_.fetch_sub(1) == 1 && caller_parked_.load() > 0) notify(work_finished_);
      left = unclaimed_.load();
    }
  }

  template <class Ready>
  void park(std::condition_variable& event, std::atomic<int>& sleepers, Ready ready) {
    std::unique_lock lock(mutex_);
    ++sleepers;
    if (!ready()) event.wait(lock);
    --sleepers;
  }

  void notify(std::condition_variable& event) {
    const std::lock_guard lock(mutex_);
    event.notify_all();
  }

  alignas(64) std::atomic<uint32_t> unclaimed_{0};
  std::atomic<bool> stopping_{false};
  uint32_t count_ = 0;
  Call call_ = nullptr;
  const void* task_ = nullptr;
  alignas(64) std::atomic<uint32_t> unfinished_{0};
  alignas(64) std::atomic<bool> busy_{false};
  std::atomic<int> parked_{0}, caller_parked_{0};
  int threads_ = 1;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable work_posted_, work_finished_;
  std::exception_ptr error_;
};

// Never destroyed: workers may outlive main, and a forked child has none to join.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

std::atomic<int> thread_count{usable_cpus()};

thread_local struct {
  BorrowedThreads::Run run = nullptr;
  int threads = 0;  // None are borrowed.
} borrowed;

struct BorrowedLoop {
  static void work(void* data) {
    auto& loop = *static_cast<BorrowedLoop*>(data);
    const BorrowedThreads alone(nullptr, 1);
    for (int64_t i; (i = loop.next.fetch_add(1, std::memory_order_relaxed)) < loop.count;) {
      try {
        loop.call(loop.task, i);
      } catch (...) {
        if (!loop.failed.exchange(true)) loop.error = std::current_exception();
      }
    }
  }

  int64_t count;
  Call call;
  const void* task;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error = nullptr;
};

}  // namespace

bool eager_splitting_ = false;

int num_threads() {
  return borrowed.threads > 0 ? borrowed.threads : thread_count.load(std::memory_order_relaxed);
}

void set_num_threads(int count) {
  OPREG_CHECK(count >= 1 && count <= kMaxThreads, "the number of threads must be from 1 to ",
              kMaxThreads, ", got ", count);
  thread_count = count;
}

BorrowedThreads::BorrowedThreads(Run run, int threads)
    : outer_run_(borrowed.run), outer_threads_(borrowed.threads) {
  borrowed = {run, std::clamp(threads, 1, kMaxThreads)};
}

BorrowedThreads::~BorrowedThreads() { borrowed = {outer_run_, outer_threads_}; }

void set_eager_splitting(bool enabled) { eager_splitting_ = enabled; }

int64_t task_count(int64_t count, int64_t grain) {
  const int64_t wanted = eager_splitting_ || grain < 1 ? count : count / grain;
  return std::clamp<int64_t>(wanted, 1, num_threads());
}

void run_tasks(int64_t count, Call call, const void* task) {
  const int threads = num_threads();
  const bool worth_it = threads > 1 && count > 1 && count <= UINT32_MAX;
  if (worth_it && borrowed.run) {
    BorrowedLoop loop{count, call, task};
    borrowed.run(BorrowedLoop::work, &loop, threads);
    if (loop.error) std::rethrow_exception(loop.error);
    return;
  }
  if (worth_it && pool->try_run(threads, static_cast<uint32_t>(count), call, task)) return;
  for (int64_t i = 0; i < count; ++i) call(task, i);
}

void run_ranges(int64_t count, int64_t grain, void (*call)(const void*, int64_t, int64_t),
                const void* body) {
  const int64_t tasks = task_count(count, grain);
  // Long ranges start at multiples of 64 items, so that threads share no cache line.
  const int64_t unit = count / tasks >= 1024 ? 64 : 1, units = ceil_div(count, unit);
  const auto start = [&](int64_t i) { return std::min(count, units * i / tasks * unit); };
  parallel_tasks(tasks, [&](int64_t i) { call(body, start(i), start(i + 1)); });
}

}  // namespace opreg
