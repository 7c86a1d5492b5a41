// All that the plug-in asks of CUDA. cuda.cu passes it on, and emulation.cc stands in for it on
// the host. Each call fails with an Error, and leaves the thread's current device as it was.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opreg::cuda {

struct Queue {
  int device;
  void* handle;
};

// Keys, each with a value.
struct Pairs {
  uint32_t *keys, *values;
};

namespace runtime {

// Fails, with the reason, if there is none.
int device_count();
int version();

// Aligned to 256 bytes, or null if the device is full.
void* try_allocate(int device, size_t bytes);
void release(int device, void* memory);

// Queues are never destroyed.
Queue create_queue(int device);
Queue this_threads_queue(int device);
void wait(Queue queue);
void wait_for_device(int device);

// The rest only queue their work. Host memory must stay as it is until the next wait.
void copy(Queue queue, void* to, const void* from, size_t bytes);
void clear(Queue queue, void* to, size_t bytes);

// A stable sort by the low `bits` of the keys, in `sort_space` bytes of scratch memory.
size_t sort_space(Queue queue, int count, int bits);
void sort(Queue queue, Pairs to, Pairs from, int count, int bits, void* space, size_t bytes);

}  // namespace runtime
}  // namespace opreg::cuda
