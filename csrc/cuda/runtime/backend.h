// CUDA as the core sees it, and as the operators in cuda/ops use it.
#pragma once

#include "core/backend.h"
#include "core/operator.h"
#include "cuda/runtime/allocator.h"
#include "cuda/runtime/runtime.h"

namespace opreg::cuda {

class CudaStream : public Stream {
 public:
  CudaStream(Queue queue, Allocator& allocator) : queue_(queue), allocator_(allocator) {}

  void start() override;
  void wait() override;
  void finish() override;

  Queue queue() const { return queue_; }
  // It may be dropped as soon as the work that uses it is queued.
  template <class T>
  std::shared_ptr<T> scratch(int64_t count) {
    return std::static_pointer_cast<T>(allocator_.allocate(count * sizeof(T), this));
  }
  // To or from the host, and complete on return.
  void transfer(void* to, const void* from, size_t bytes);
  void copy(Tensor& to, const Tensor& from);

 private:
  const Queue queue_;
  Allocator& allocator_;
};

inline CudaStream& cuda_stream(RunContext& c) { return static_cast<CudaStream&>(stream_of(c)); }

// Both are for use as the library loads.
void place(std::string_view name, Placement placement);
void attach(std::string_view name, const Kernel& kernel, Placement placement = {});

// A placement for a kernel. See core/backend.h.
inline Placement only_if(decltype(Placement::accepts) accepts,
                         std::vector<std::string> unmoved = {}) {
  return {Placement::Kind::Kernel, accepts, std::move(unmoved), false};
}

// The registered operators whose plan is of this type.
std::vector<const Schema*> planned_as(const std::type_info& plan);

}  // namespace opreg::cuda
