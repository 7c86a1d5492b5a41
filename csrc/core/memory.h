// Host memory: aligned blocks, and scratch space for kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opreg {

// Aligned to a cache line. Large blocks ask for huge pages, without which a sparse update spends
// most of its time on TLB misses. Fails with an Error.
void* allocate_host(size_t bytes);
void free_host(void* block, size_t bytes);

// Uninitialised memory from a per-thread cache, so that a steady run makes no system call.
class ScratchBlock {
 public:
  ScratchBlock(int64_t count, size_t element_size);
  ~ScratchBlock();
  ScratchBlock(const ScratchBlock&) = delete;
  ScratchBlock& operator=(const ScratchBlock&) = delete;

 protected:
  void* data_;
  size_t capacity_;
};

template <class T>
class Scratch : ScratchBlock {
 public:
  explicit Scratch(int64_t count) : ScratchBlock(count, sizeof(T)) {}
  T* data() const { return static_cast<T*>(data_); }
  T& operator[](int64_t i) const { return data()[i]; }
};

}  // namespace opreg
