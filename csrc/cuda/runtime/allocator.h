// One device's memory, cached, since cudaMalloc and cudaFree both stall the whole device.
#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace opreg::cuda {

// A block may be freed while work that uses it is still queued. It can then serve again on that
// same stream at once, but on another only after the first has been waited for. The allocator does
// not know which stream that was, so it considers all that were busy at the time.
class Allocator {
 public:
  explicit Allocator(int device) : device_(device) {}

  // `stream` only identifies one, and may be null.
  std::shared_ptr<void> allocate(size_t bytes, const void* stream);
  // The stream has no work queued now. If `busy`, it may queue more.
  void mark_drained(const void* stream, bool busy);

 private:
  struct Block {
    void* memory;
    uint64_t freed_at;
  };

  void* take_cached(size_t bytes, const void* stream);
  void release_cached();

  const int device_;
  std::mutex mutex_;
  uint64_t clock_ = 0;
  std::multimap<size_t, Block> cached_;  // By size, and then oldest first.
  std::map<const void*, uint64_t> busy_since_;
};

}  // namespace opreg::cuda
