// The runtime layer on the host: two small devices that are as unforgiving as real ones. Work is
// put off until someone waits for it, items run in a scrambled order, new memory holds NaNs, and
// the host crashes if it touches device memory itself.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "cuda/runtime/launch.h"

namespace opreg::cuda::runtime {
namespace {

constexpr int kDevices = 2;
constexpr size_t kMemory = size_t{256} << 20;  // For both together.

using Work = std::vector<std::function<void()>>;

struct Machine {
  std::mutex mutex;
  char* memory = static_cast<char*>(
      mmap(nullptr, kMemory, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::map<size_t, size_t> blocks;  // Where each begins, and ends.
  std::deque<Work> queues;

  template <class F>
  void with_access(const F& f) {
    const size_t used = blocks.empty() ? 0 : blocks.rbegin()->second;
    OPREG_CHECK(mprotect(memory, used, PROT_READ | PROT_WRITE) == 0, "cannot open device memory");
    f();
    OPREG_CHECK(mprotect(memory, used, PROT_NONE) == 0, "cannot close device memory");
  }

  void run(Work& work) {
    if (work.empty()) return;
    with_access([&] {
      for (const auto& each : std::exchange(work, {})) each();
    });
  }
};

Machine& machine() {
  static Machine* instance = new Machine;
  return *instance;
}

void enqueue(Queue queue, std::function<void()> work) {
  const std::lock_guard lock(machine().mutex);
  static_cast<Work*>(queue.handle)->push_back(std::move(work));
}

}  // namespace

int device_count() { return kDevices; }
int version() { return 0; }

void* try_allocate(int, size_t bytes) {
  Machine& m = machine();
  const std::lock_guard lock(m.mutex);
  size_t at = 0;
  for (const auto& [begin, end] : m.blocks) {
    if (begin - at >= bytes) break;
    at = end;
  }
  if (m.memory == MAP_FAILED || bytes > kMemory - at) return nullptr;
  m.blocks[at] = at + round_up(bytes, 256);
  m.with_access([&] { std::memset(m.memory + at, 0xff, bytes); });
  return m.memory + at;
}

void release(int device, void* memory) {
  wait_for_device(device);
  const std::lock_guard lock(machine().mutex);
  machine().blocks.erase(static_cast<char*>(memory) - machine().memory);
}

Queue create_queue(int device) {
  const std::lock_guard lock(machine().mutex);
  return {device, &machine().queues.emplace_back()};
}

Queue this_threads_queue(int device) {
  thread_local void* handle = create_queue(device).handle;
  return {device, handle};
}

void wait(Queue queue) {
  const std::lock_guard lock(machine().mutex);
  machine().run(*static_cast<Work*>(queue.handle));
}

void wait_for_device(int) {
  const std::lock_guard lock(machine().mutex);
  for (Work& work : machine().queues) machine().run(work);
}

void copy(Queue queue, void* to, const void* from, size_t bytes) {
  enqueue(queue, [=] { std::memcpy(to, from, bytes); });
}

void clear(Queue queue, void* to, size_t bytes) {
  enqueue(queue, [=] { std::memset(to, 0, bytes); });
}

size_t sort_space(Queue, int count, int) { return count * sizeof(uint32_t); }

void sort(Queue queue, Pairs to, Pairs from, int count, int bits, void* space, size_t) {
  enqueue(queue, [=] {
    auto* order = static_cast<uint32_t*>(space);
    std::iota(order, order + count, 0);
    std::stable_sort(order, order + count, [&](uint32_t a, uint32_t b) {
      return from.keys[a] << (32 - bits) < from.keys[b] << (32 - bits);
    });
    for (int i = 0; i < count; ++i) {
      to.keys[i] = from.keys[order[i]];
      to.values[i] = from.values[order[i]];
    }
  });
}

void launch_items(Queue queue, int64_t count, std::function<void(int64_t)> item) {
  int64_t stride = count * 5 / 8 + 1;
  while (std::gcd(stride, count) > 1) ++stride;
  enqueue(queue, [=] {
    for (int64_t k = 0, i = count / 2; k < count; ++k, i = (i + stride) % count) item(i);
  });
}

// For tests, as another library would: clears memory on a stream of its own, and does not wait.
extern "C" void opreg_clear_elsewhere(void* to, size_t bytes) { clear(create_queue(0), to, bytes); }

}  // namespace opreg::cuda::runtime
