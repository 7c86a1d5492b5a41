#include "cuda/runtime/allocator.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/runtime/runtime.h"

namespace opreg::cuda {
namespace {

// Eight sizes to each doubling, so that a batch a little larger than the last reuses its block.
// A table is allocated once, and an eighth of it would be too much to waste.
size_t size_class(size_t bytes) {
  size_t step = 512;
  while (step * 16 < bytes && step < size_t{32} << 20) step *= 2;
  return round_up(std::max<size_t>(bytes, 1), step);
}

}  // namespace

std::shared_ptr<void> Allocator::allocate(size_t wanted, const void* stream) {
  const size_t bytes = size_class(wanted);
  void* memory = take_cached(bytes, stream);
  if (!memory) memory = runtime::try_allocate(device_, bytes);
  if (!memory) {
    release_cached();
    memory = runtime::try_allocate(device_, bytes);
  }
  OPREG_CHECK(memory, "out of memory on cuda:", device_, ": cannot allocate ", wanted, " bytes");
  return {memory, [this, bytes](void* freed) {
            const std::lock_guard lock(mutex_);
            cached_.emplace(bytes, Block{freed, ++clock_});
          }};
}

void Allocator::mark_drained(const void* stream, bool busy) {
  const std::lock_guard lock(mutex_);
  busy_since_.erase(stream);
  if (busy) busy_since_[stream] = ++clock_;
}

void* Allocator::take_cached(size_t bytes, const void* stream) {
  const std::lock_guard lock(mutex_);
  const auto oldest = cached_.lower_bound(bytes);
  if (oldest == cached_.end() || oldest->first != bytes) return nullptr;
  const Block block = oldest->second;
  for (const auto& [other, since] : busy_since_) {
    if (other != stream && since < block.freed_at) return nullptr;
  }
  cached_.erase(oldest);
  return block.memory;
}

void Allocator::release_cached() {
  std::multimap<size_t, Block> blocks;
  {
    const std::lock_guard lock(mutex_);
    blocks.swap(cached_);
  }
  runtime::wait_for_device(device_);
  for (const auto& [bytes, block] : blocks) runtime::release(device_, block.memory);
}

}  // namespace opreg::cuda
