// What a plug-in supplies so that tensors and kernels can be on a device other than the CPU.
//
// Device memory is idle whenever no net is running: a run ends by waiting for its stream. A tensor
// never recycles device memory, since the backend's allocator does that, in stream order.
#pragma once

#include "core/schema.h"

namespace opreg {

// A queue of work on one device.
class Stream {
 public:
  virtual ~Stream() = default;
  // Work is queued only between `start` and `finish`.
  virtual void start() = 0;
  // Both return once all the work so far is done, and fail if any of it did.
  virtual void wait() = 0;
  virtual void finish() = 0;
};

// How an operator behaves when it is asked to run on the device.
struct Placement {
  enum class Kind : uint8_t {
    Kernel,  // On the device if it has a kernel there, and else on the CPU with a warning.
    Upload,  // The CPU computes it, by design, and the outputs go to the device.
    Host,    // The CPU computes it, and the outputs stay there.
  };
  Kind kind = Kind::Kernel;
  // Whether the device's kernel can carry out this plan. Null accepts all.
  bool (*accepts)(const PlanContext& c, const void* plan) = nullptr;
  // Input ports that the kernel takes wherever they are. The others are brought to its device.
  std::vector<std::string> unmoved;
  // Whether an output that is also the input changes device, where others would stay.
  bool moves = false;
};

class Backend {
 public:
  virtual ~Backend() = default;
  // Fails, with the reason, if there is none.
  virtual int device_count() = 0;
  virtual int version() = 0;
  virtual std::shared_ptr<Stream> create_stream(int id) = 0;
  // For use on `stream`, or anywhere if that is null.
  virtual std::shared_ptr<void> allocate(int id, size_t bytes, Stream* stream) = 0;
  // To, from or within device `id`. The source is idle, and the copy is complete on return.
  virtual void copy(int id, void* to, const void* from, size_t bytes) = 0;
  // The result is held for as long as another library can reach some of our tensors' memory. Its
  // streams are unknown, so meanwhile each run and copy first waits for the whole device, and so
  // does letting go.
  virtual std::shared_ptr<void> begin_sharing(int id) = 0;
  virtual const Placement& placement(const Schema& schema) = 0;
};

// As the plug-in loads. The backend lives as long as the process.
void register_backend(DeviceType type, Backend& backend);
// Null if there is none.
Backend* find_backend(DeviceType type);
// Fails unless the device is there.
Backend& backend_for(Device device);

// "cpu" or "cuda:0".
std::string to_string(Device device);

// Uninitialised, on `info.device`.
Tensor allocate_tensor(const TensorInfo& info, Stream* stream = nullptr);
// Between idle tensors of one type and size, on any devices.
void copy_tensor(Tensor& to, const Tensor& from);
// The idle tensor itself if it is there already, or holds strings or an object, and else a copy.
Tensor to_device(const Tensor& tensor, Device device);

// For a device's kernels: the stream to work on, and an unmoved input made readable by the host.
Stream& stream_of(RunContext& c);
void fetch_input(RunContext& c, int i);

}  // namespace opreg
