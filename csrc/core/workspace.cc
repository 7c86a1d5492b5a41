#include "core/workspace.h"

#include <pthread.h>

#include <algorithm>
#include <random>
#include <utility>

#include "core/backend.h"

namespace opreg {
namespace {

int forks = [] {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return 0;
}();

uint64_t system_seed() {
  static std::random_device* entropy = new std::random_device;
  return uint64_t{(*entropy)()} << 32 | (*entropy)();
}

// A miss searches no more names than this for the nearest, since callers may expect to miss.
constexpr size_t kMostSearched = 2000;

}  // namespace

Workspace::Workspace(std::shared_ptr<Workspace> parent)
    : random(parent ? parent->random : random_),
      waiting(parent ? parent->waiting : waiting_),
      parent_(std::move(parent)),
      forks_seen_(forks) {
  if (!parent_) random.seed = system_seed();
}

const std::shared_ptr<Blob>* Workspace::find(const std::string& name) const {
  const auto found = blobs_.find(name);
  if (found != blobs_.end() && found->second->exists()) return &found->second;
  return parent_ ? parent_->find(name) : nullptr;
}

const std::shared_ptr<Blob>& Workspace::blob(const std::string& name) {
  const std::shared_ptr<Blob>* found = find(name);
  if (!found) {
    std::shared_ptr<Blob>& slot = blobs_[name];
    if (!slot) slot = std::make_shared<Blob>();
    found = &slot;
  }
  (*found)->erased = false;
  return *found;
}

bool Workspace::contains(const std::string& name) const { return find(name) != nullptr; }

void Workspace::erase(const std::string& name) {
  const auto found = blobs_.find(name);
  if (found == blobs_.end()) return;
  const std::shared_ptr<Blob> blob = found->second;
  if (blob.use_count() == 2) blobs_.erase(found);  // No operator holds it.
  *blob = {false, true, {}};
}

std::vector<std::string> Workspace::names() const {
  std::vector<std::string> names = parent_ ? parent_->names() : std::vector<std::string>();
  for (const auto& [name, blob] : blobs_) {
    if (blob->exists()) names.push_back(name);
  }
  std::sort(names.begin(), names.end());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

const Tensor& Workspace::get(const std::string& name) const {
  const std::shared_ptr<Blob>* found = find(name);
  OPREG_CHECK(found, "the workspace has no blob '", name, "'",
              blobs_.size() > kMostSearched ? "" : suggestion(name, names()));
  OPREG_CHECK((*found)->tensor.defined(), "blob '", name, "' has no value yet");
  return (*found)->tensor;
}

Blob& Workspace::writable_blob(const std::string& name) {
  Blob& found = *blob(name);
  if (found.frozen) fail_frozen(name);
  return found;
}

void Workspace::set(const std::string& name, Tensor tensor) {
  writable_blob(name).tensor = std::move(tensor);
}

Tensor& Workspace::allocate(const std::string& name, DType dtype, const Shape& shape) {
  Tensor& tensor = writable_blob(name).tensor;
  return tensor = tensor.recycled(dtype, shape);
}

Stream& Workspace::stream(Device device) {
  auto found = std::find_if(streams_.begin(), streams_.end(),
                            [&](const auto& each) { return each.first == device; });
  if (found == streams_.end()) {
    found = streams_.emplace(found, device, backend_for(device).create_stream(device.id));
  }
  if (started_ != found->second.get()) {
    finish_stream();
    (started_ = found->second.get())->start();
  }
  return *started_;
}

void Workspace::wait_for_stream() {
  if (started_) started_->wait();
}

void Workspace::finish_stream() {
  if (started_) std::exchange(started_, nullptr)->finish();
}

std::recursive_timed_mutex& Workspace::mutex() {
  if (parent_) return parent_->mutex();
  if (forks_seen_ != forks) {
    new (&mutex_) std::recursive_timed_mutex;
    waiting = 0;
    if (!random.chosen) random.seed = system_seed();
    forks_seen_ = forks;
  }
  return mutex_;
}

void fail_frozen(const std::string& name) {
  OPREG_FAIL("blob '", name, "' is frozen, because an optimized net was built from its value");
}

}  // namespace opreg
