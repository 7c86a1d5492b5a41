// Running kernels straight on another library's tensors and threads, with no workspace between.
#pragma once

#include "core/parallel.h"
#include "kernels/rows.h"
#include "python/bindings.h"

namespace opreg::python {

// A tensor on the CPU, whose memory lives as long as `capsule` does.
struct Foreign {
  py::object capsule;
  void* data;
  DType dtype;
  Shape shape, strides;

  bool is_contiguous() const;
  Indices as_indices(const char* name) const;
};

// Reads a DLPack capsule, and leaves it unused.
Foreign peek_dlpack(py::object capsule);

// A capsule of a writable tensor on the CPU.
py::capsule lend_dlpack(const Tensor& tensor);

// Raises IndexError, as PyTorch does, with the first id that is not a row.
void check_ids(Indices ids, int64_t rows);

class Host {
 public:
  // `to_dlpack(tensor)` gives a capsule. `team` is the address of the library's GOMP_parallel, or
  // 0 for opreg's own pool.
  Host(py::object to_dlpack, uintptr_t team) : to_dlpack_(std::move(to_dlpack)), team_(team) {}

  void use_own_threads() { team_ = 0; }

  Foreign read(py::handle tensor) const { return peek_dlpack(to_dlpack_(tensor)); }

  // Calls `work` without the GIL, on at most `threads` threads.
  template <class F>
  void run(int threads, const F& work) const {
    without_gil([&] {
      const BorrowedThreads borrowed(runner(threads), std::min(threads, num_threads()));
      work();
    });
  }

 private:
  BorrowedThreads::Run runner(int threads) const;

  py::object to_dlpack_;
  uintptr_t team_;
};

void bind_rules(py::module_& module, py::class_<Host>& host);
void bind_shards(py::module_& module, py::class_<Host>& host);
void bind_growing(py::module_& module, py::class_<Host>& host);
void bind_tables(py::class_<Host>& host);

}  // namespace opreg::python
