#include "cuda/runtime/backend.h"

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
    const Queue queue = runtime::this_threads_queue(id);
    runtime::copy(queue, to, from, bytes);
    runtime::wait(queue);
  }

  void synchronize(int id) override { runtime::wait_for_device(id); }

  const Placement& placement(const Schema& schema) override {
    const auto found = placements.find(schema->name);
    return found == placements.end() ? usual_ : found->second;
  }

 private:
  struct DeviceState {
    explicit DeviceState(int id) : allocator(id) {}
    Allocator allocator;
    std::vector<CudaStream*> spare;
  };

  std::deque<DeviceState>& devices() {
    std::call_once(counted_, [&] {
      const int count = runtime::device_count();
      for (int id = 0; id < count; ++id) devices_.emplace_back(id);
    });
    return devices_;
  }

  std::once_flag counted_;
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
  runtime::copy(queue_, to.raw(), from.raw(), from.bytes());
  // Memory that is not this device's could be freed and reused before the copy ran.
  if (from.info().device != to.info().device) wait();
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
