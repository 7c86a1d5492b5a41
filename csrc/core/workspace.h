// Named blobs, and the random state of the operators that run on them.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "core/tensor.h"

namespace opreg {

class Stream;

// A slot that operators hold on to, whatever is later stored in it.
struct Blob {
  bool frozen = false;  // Something was derived from the value, so writes are refused.
  bool erased = false;  // Kept only for the operators that hold it.
  Tensor tensor;        // Undefined until it is first written.

  bool exists() const { return !erased || tensor.defined(); }
};

// All that decides the next random numbers, so that a checkpoint can hold it.
struct RandomState {
  uint64_t seed = 0;
  std::map<std::string, uint64_t> draws;  // How many streams were taken, by output blob.
  bool chosen = false;  // Or else the seed came from the system, and a forked child takes another.
};

// Not synchronized: whoever uses a workspace from several threads holds `mutex()` meanwhile.
//
// A child reads and writes the blobs that its parent has, and keeps to itself those that it
// creates. The two have one lock and one random state.
class Workspace : public std::enable_shared_from_this<Workspace> {
 public:
  explicit Workspace(std::shared_ptr<Workspace> parent = nullptr);

  bool contains(const std::string& name) const;
  // Creates the blob if it is missing.
  const std::shared_ptr<Blob>& blob(const std::string& name);
  // Operators that hold the blob find it empty. A parent's blob is left alone.
  void erase(const std::string& name);
  std::vector<std::string> names() const;

  // Fails, with the nearest name, unless the blob exists and has a value.
  const Tensor& get(const std::string& name) const;
  void set(const std::string& name, Tensor tensor);
  // The blob's tensor, uninitialised, and in its old memory if that will do.
  Tensor& allocate(const std::string& name, DType dtype, const Shape& shape);

  RandomState& random;
  std::set<std::string> fallbacks;  // Operators that have said that they run on the CPU instead.

  // This workspace's stream on a device, started. Work on any other device is finished first.
  Stream& stream(Device device);
  void wait_for_stream();
  bool has_started_stream() const { return started_ != nullptr; }
  void finish_stream();

  // Recursive, because an operator written in Python may use the workspace that it runs in. A
  // forked child gets a new one, since the thread that held the old one is gone.
  std::recursive_timed_mutex& mutex();
  // How many threads wait for `mutex()`. It is not fair, so a long run must make room for them.
  std::atomic<int>& waiting;

 private:
  Blob& writable_blob(const std::string& name);
  // Null unless the blob exists, here or in an ancestor.
  const std::shared_ptr<Blob>* find(const std::string& name) const;

  std::shared_ptr<Workspace> parent_;
  RandomState random_;
  std::atomic<int> waiting_{0};
  std::unordered_map<std::string, std::shared_ptr<Blob>> blobs_;
  std::recursive_timed_mutex mutex_;
  int forks_seen_;
  std::vector<std::pair<Device, std::shared_ptr<Stream>>> streams_;
  Stream* started_ = nullptr;
};

[[noreturn]] void fail_frozen(const std::string& name);

}  // namespace opreg
