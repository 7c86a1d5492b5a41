#include "python/recycler.h"

#include <pthread.h>

#include <map>
#include <mutex>

#include "core/memory.h"

namespace opreg::python {
namespace {

class Recycler {
 public:
  static std::shared_ptr<void> take(size_t bytes) {
    const auto [capacity, data] = instance_->remove(bytes);
    return {data, [size = capacity](void* block) {
              const std::lock_guard lock(instance_->mutex_);
              instance_->blocks_.emplace(size, block);
            }};
  }

 private:
  std::pair<size_t, void*> remove(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto found = blocks_.lower_bound(bytes);
    if (found != blocks_.end() && found->first <= 2 * bytes + kSmall) {
      const auto node = blocks_.extract(found);
      return {node.key(), node.mapped()};
    }
    if (!blocks_.empty()) {
      const auto node = blocks_.extract(found == blocks_.begin() ? found : --found);
      free_host(node.mapped(), node.key());
    }
    const size_t capacity = bytes + bytes / 8 + 64;  // The next batch has a few more ids.
    return {capacity, allocate_host(capacity)};
  }

  static constexpr size_t kSmall = 4096;
  static Recycler* instance_;  // Never destroyed, and new in a forked child.
  std::mutex mutex_;
  std::multimap<size_t, void*> blocks_;
};

Recycler* Recycler::instance_ = [] {
  pthread_atfork(nullptr, nullptr, [] { instance_ = new Recycler; });
  return new Recycler;
}();

}  // namespace

std::shared_ptr<void> recycled_block(size_t bytes) { return Recycler::take(bytes); }

}  // namespace opreg::python
