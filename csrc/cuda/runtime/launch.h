// Running a kernel body, which is a struct that knows nothing of grids, blocks or warps.
//
//   launch(queue, count, body)                 body(i) for each i below count, in any order
//   launch_groups(queue, count, lanes, body)   body(i, group), where lanes share item i
#pragma once

#include <cstdint>

#include "core/platform.h"
#include "cuda/runtime/runtime.h"

#ifdef __CUDACC__
#define OPREG_DEVICE __device__ __forceinline__
#else
#include <functional>
#define OPREG_DEVICE inline
#endif

namespace opreg::cuda {

inline constexpr int kMaxLanes = 32;

// The power of two that covers a row of so many pieces, as far as a warp goes.
inline int lanes_for(int64_t pieces) {
  int lanes = 1;
  while (lanes < pieces && lanes < kMaxLanes) lanes *= 2;
  return lanes;
}

#ifdef __CUDACC__

// Every lane runs a body, and so computes the same outside of these calls. A lane may read only
// what it wrote itself.
class Group {
 public:
  OPREG_DEVICE explicit Group(int lanes) : lanes_(lanes), lane_(threadIdx.x & (lanes - 1)) {}

  // Calls `f(piece)` for each piece below `count`. A piece always goes to the same lane.
  template <class F>
  OPREG_DEVICE void for_each(int64_t count, const F& f) const {
#pragma unroll 1
    for (int64_t piece = lane_; piece < count; piece += lanes_) f(piece);
  }
  // The sum of `f(piece)`, in a fixed order.
  template <class F>
  OPREG_DEVICE float sum(int64_t count, const F& f) const {
    float total = 0;
    for_each(count, [&](int64_t piece) { total += f(piece); });
    for (int step = lanes_ / 2; step > 0; step /= 2) total += __shfl_xor_sync(mask(), total, step);
    return total;
  }
  // Calls `f` on one lane, after the group's earlier reads and before its later ones.
  template <class F>
  OPREG_DEVICE void once(const F& f) const {
    __syncwarp(mask());
    if (lane_ == 0) f();
    __syncwarp(mask());
  }

 private:
  OPREG_DEVICE unsigned mask() const {
    return ~0u >> (kMaxLanes - lanes_) << (threadIdx.x % kMaxLanes - lane_);
  }

  int lanes_, lane_;
};

namespace runtime {

inline constexpr int kBlock = 128;
void launch_threads(Queue queue, const void* kernel, int64_t threads, void** arguments);

template <class Body>
__global__ __launch_bounds__(kBlock) void run_groups(int64_t count, int shift,
                                                     const __grid_constant__ Body body) {
  const int64_t i = (int64_t{blockIdx.x} * kBlock + threadIdx.x) >> shift;
  if (i < count) body(i, Group(1 << shift));
}

}  // namespace runtime

template <class Body>
void launch_groups(Queue queue, int64_t count, int lanes, Body body) {
  int shift = __builtin_ctz(lanes);
  void* arguments[] = {&count, &shift, &body};
  runtime::launch_threads(queue, reinterpret_cast<const void*>(runtime::run_groups<Body>),
                          count * lanes, arguments);
}

#else

// The same with lanes that take turns, the last one first.
class Group {
 public:
  explicit Group(int lanes) : lanes_(lanes) {}

  template <class F>
  void for_each(int64_t count, const F& f) const {
    for (int lane = lanes_ - 1; lane >= 0; --lane) {
      for (int64_t piece = lane; piece < count; piece += lanes_) f(piece);
    }
  }
  template <class F>
  float sum(int64_t count, const F& f) const {
    float totals[kMaxLanes] = {};
    for_each(count, [&](int64_t piece) { totals[piece % lanes_] += f(piece); });
    for (int step = lanes_ / 2; step > 0; step /= 2) {
      for (int lane = 0; lane < step; ++lane) totals[lane] += totals[lane + step];
    }
    return totals[0];
  }
  template <class F>
  void once(const F& f) const {
    f();
  }

 private:
  int lanes_;
};

namespace runtime {
void launch_items(Queue queue, int64_t count, std::function<void(int64_t)> item);
}

template <class Body>
void launch_groups(Queue queue, int64_t count, int lanes, Body body) {
  runtime::launch_items(queue, count, [=](int64_t i) { body(i, Group(lanes)); });
}

#endif

template <class Body>
struct Ungrouped {
  Body body;
  OPREG_DEVICE void operator()(int64_t i, Group) const { body(i); }
};

template <class Body>
void launch(Queue queue, int64_t count, const Body& body) {
  launch_groups(queue, count, 1, Ungrouped<Body>{body});
}

}  // namespace opreg::cuda
