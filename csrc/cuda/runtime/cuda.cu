// The runtime layer on a GPU. No other file calls CUDA.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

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

// The runtime has loaded the driver by the time that a device is used.
template <class Function>
Function* from_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* function = driver ? dlsym(driver, name) : nullptr;
  OPREG_CHECK(function, "the CUDA driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

// The thread's context is PyTorch's too, so it is put back. cudaSetDevice cannot do that: a thread
// that has no context reports device 0, and selecting a device makes a context on it.
template <class Call>
void on_device(int device, const char* action, const Call& call) {
  static const auto get_context = from_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto set_context = from_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  CUcontext before = nullptr;
  OPREG_CHECK(get_context(&before) == CUDA_SUCCESS, "CUDA could not find the thread's context");
  check(cudaSetDevice(device), "select a device");
  const cudaError_t status = call();
  const CUresult restored = set_context(before);
  check(status, action);
  OPREG_CHECK(restored == CUDA_SUCCESS, "CUDA could not restore the thread's context");
}

std::string dotted(int version) { return concat({version / 1000, ".", version % 1000 / 10}); }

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
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) {
    int supported = 0;
    static_cast<void>(cudaDriverGetVersion(&supported));
    OPREG_CHECK(supported > 0 && status != cudaErrorStubLibrary, "no NVIDIA driver is installed");
    OPREG_FAIL("the NVIDIA driver is too old: it supports CUDA ", dotted(supported),
               ", and opreg was built with ", dotted(CUDART_VERSION));
  }
  OPREG_CHECK(status != cudaErrorNoDevice, "the NVIDIA driver finds no GPU");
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
