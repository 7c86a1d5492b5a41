// The runtime layer on a GPU. No other file calls CUDA.
#include <cuda_runtime.h>

#include <cub/device/device_radix_sort.cuh>

#include "core/error.h"
#include "cuda/runtime/launch.h"

namespace opreg::cuda::runtime {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or CUB would report it again.
  OPREG_FAIL("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

// The current device is PyTorch's too, so it is put back.
template <class Call>
void on_device(int device, const char* action, const Call& call) {
  int before = 0;
  check(cudaGetDevice(&before), "find the current device");
  if (before != device) check(cudaSetDevice(device), "select a device");
  const cudaError_t status = call();
  if (before != device) check(cudaSetDevice(before), "select a device");
  check(status, action);
}

cudaStream_t stream(Queue queue) { return static_cast<cudaStream_t>(queue.handle); }

// With no space, it only says how much is needed.
void radix_sort(Queue queue, Pairs to, Pairs from, int count, int bits, void* space,
                size_t& bytes) {
  on_device(queue.device, "sort", [&] {
    return cub::DeviceRadixSort::SortPairs(space, bytes, from.keys, to.keys, from.values, to.values,
                                           count, 0, bits, stream(queue));
  });
}

}  // namespace

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  const bool absent = status == cudaErrorNoDevice || status == cudaErrorInsufficientDriver ||
                      status == cudaErrorStubLibrary;
  if (absent) return 0;
  check(status, "count the devices");
  return count;
}

int version() { return CUDART_VERSION; }

void* try_allocate(int device, size_t bytes) {
  void* memory = nullptr;
  on_device(device, "allocate memory", [&] {
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status != cudaErrorMemoryAllocation) return status;
    memory = nullptr;
    static_cast<void>(cudaGetLastError());
    return cudaSuccess;
  });
  return memory;
}

void release(int device, void* memory) {
  on_device(device, "free memory", [&] { return cudaFree(memory); });
}

Queue create_queue(int device) {
  cudaStream_t created = nullptr;
  on_device(device, "create a stream",
            [&] { return cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking); });
  return {device, created};
}

Queue this_threads_queue(int device) { return {device, cudaStreamPerThread}; }

void wait(Queue queue) {
  on_device(queue.device, "finish its work", [&] { return cudaStreamSynchronize(stream(queue)); });
}

void wait_for_device(int device) { on_device(device, "finish its work", cudaDeviceSynchronize); }

void copy(Queue queue, void* to, const void* from, size_t bytes) {
  on_device(queue.device, "copy memory",
            [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream(queue)); });
}

void clear(Queue queue, void* to, size_t bytes) {
  on_device(queue.device, "clear memory",
            [&] { return cudaMemsetAsync(to, 0, bytes, stream(queue)); });
}

size_t sort_space(Queue queue, int count, int bits) {
  size_t bytes = 0;
  radix_sort(queue, {}, {}, count, bits, nullptr, bytes);
  return bytes;
}

void sort(Queue queue, Pairs to, Pairs from, int count, int bits, void* space, size_t bytes) {
  radix_sort(queue, to, from, count, bits, space, bytes);
}

void launch_threads(Queue queue, const void* kernel, int64_t threads, void** arguments) {
  if (threads == 0) return;
  const int64_t blocks = ceil_div(threads, kBlock);
  OPREG_CHECK(blocks <= INT32_MAX, "CUDA cannot launch ", threads, " threads at once");
  on_device(queue.device, "launch a kernel", [&] {
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(kBlock), arguments, 0, stream(queue));
  });
}

}  // namespace opreg::cuda::runtime
