#include "cuda/runtime/backend.h"

#include <atomic>
#include <deque>

#include "core/registry.h"

namespace opreg::cuda {
namespace {

class CudaBackend : public Backend {
 public:
  std::map<std::string, Placement, std::less<>> placements;

  int device_count() override { return static_cast<int>(devices().size()); }
  int version() override { return runtime::version(); }

  // A workspace's stream goes on to serve another, since many live for one operator only.
  std::shared_ptr<Stream> create_stream(int id) override {
    DeviceState& device = devices()[id];
    const std::lock_guard lock(mutex_);
    if (device.spare.empty()) {
      device.spare.push_back(new CudaStream(runtime::create_queue(id), device.allocator));
    }
    CudaStream* stream = device.spare.back();
    device.spare.pop_back();
    return {stream, [this, &device](CudaStream* done) {
              const std::lock_guard returning(mutex_);
              device.spare.push_back(done);
            }};
  }

  std::shared_ptr<void> allocate(int id, size_t bytes, Stream* stream) override {
    return devices()[id].allocator.allocate(bytes, static_cast<CudaStream*>(stream));
  }

  void copy(int id, void* to, const void* from, size_t bytes) override {
    // A copy between devices may read or write memory that either of them shares.
    for (int each = 0; each < device_count(); ++each) wait_for_other_libraries(each);
    const Queue queue = runtime::this_threads_queue(id);
    runtime::copy(queue, to, from, bytes);
    runtime::wait(queue);
  }

  std::shared_ptr<void> begin_sharing(int id) override {
    std::atomic<int>& sharers = devices()[id].sharers;
    ++sharers;
    return {&sharers, [id](std::atomic<int>* count) {
              try {
                runtime::wait_for_device(id);
              } catch (const Error&) {
                // A deleter cannot fail. A device that has failed refuses the next call too.
              }
              --*count;
            }};
  }

  void wait_for_other_libraries(int id) {
    if (devices()[id].sharers > 0) runtime::wait_for_device(id);
  }

  const Placement& placement(const Schema& schema) override {
    const auto found = placements.find(schema->name);
    return found == placements.end() ? usual_ : found->second;
  }

 private:
  struct DeviceState {
    explicit DeviceState(int id) : allocator(id) {}
    Allocator allocator;
    std::vector<CudaStream*> spare;
    std::atomic<int> sharers{0};
  };

  std::deque<DeviceState>& devices() {
    // Not call_once, which hangs in some C libraries after its function has thrown.
    [[maybe_unused]] static const size_t count = [&] {
      for (int id = 0, found = runtime::device_count(); id < found; ++id) devices_.emplace_back(id);
      return devices_.size();
    }();
    return devices_;
  }

  std::deque<DeviceState> devices_;
  std::mutex mutex_;
  const Placement usual_ = {};
};

// Never destroyed, since tensors may be freed at any point of the process's exit.
CudaBackend& backend() {
  static CudaBackend* instance = new CudaBackend;
  return *instance;
}

[[maybe_unused]] const bool registered = (register_backend(DeviceType::CUDA, backend()), true);

}  // namespace

void CudaStream::start() {
  backend().wait_for_other_libraries(queue_.device);
  allocator_.mark_drained(this, true);
}

void CudaStream::wait() {
  runtime::wait(queue_);
  allocator_.mark_drained(this, true);
}

void CudaStream::finish() {
  runtime::wait(queue_);
  allocator_.mark_drained(this, false);
}

void CudaStream::transfer(void* to, const void* from, size_t bytes) {
  if (bytes > 0) runtime::copy(queue_, to, from, bytes);
  wait();
}

void CudaStream::copy(Tensor& to, const Tensor& from) {
  if (from.size() == 0 || to.raw() == from.raw()) return;
  const Device source = from.info().device;
  if (!source.is_cpu() && source.id != queue_.device) backend().wait_for_other_libraries(source.id);
  runtime::copy(queue_, to.raw(), from.raw(), from.bytes());
  // Memory that is not this device's could be freed and reused before the copy ran.
  if (source != to.info().device) wait();
}

void place(std::string_view name, Placement placement) {
  backend().placements.emplace(name, std::move(placement));
}

void attach(std::string_view name, const Kernel& kernel, Placement placement) {
  extend(name).kernel(DeviceType::CUDA, "", kernel);
  place(name, std::move(placement));
}

std::vector<const Schema*> planned_as(const std::type_info& plan) {
  std::vector<const Schema*> schemas;
  for (const std::string& name : operator_names()) {
    const Schema& schema = schema_for(name);
    if (schema->planner.plan_type && *schema->planner.plan_type == plan) schemas.push_back(&schema);
  }
  return schemas;
}

}  // namespace opreg::cuda
