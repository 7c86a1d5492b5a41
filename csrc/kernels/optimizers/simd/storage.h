// How the optimizers' kernels read, write and prefetch their tables.
#pragma once

#include "core/vec.h"
#include "kernels/optimizers/batch.h"
#include "kernels/optimizers/rounding.h"

namespace opreg::optimizers {
namespace {

using vec::All;
using vec::Floats;
using vec::UInt32s;

constexpr int kLanes = vec::kLanes<float>;

// Where converting a half takes many instructions, a call costs little and saves much code.
#if defined(__AVX2__) || defined(OPREG_ISA_NEON)
#define OPREG_CONVERSION OPREG_INLINE
constexpr bool kCheapHalves = true;
#else
#define OPREG_CONVERSION __attribute__((noinline))
constexpr bool kCheapHalves = false;
#endif

// The parameter and all its states are of type T, and round to nearest. The gradient is float32.
template <class T>
struct TypedStorage {
  using ForGradient = TypedStorage<float>;  // And for reports, which have its type.

  OPREG_INLINE TypedStorage(const Tables&, const Visit&) {}
  OPREG_INLINE void seek(int64_t) {}

  template <class N>
  static OPREG_INLINE Floats read(Array array, int64_t at, N n) {
    return vec::load(static_cast<const T*>(array.data) + at, n);
  }
  template <class N>
  static OPREG_INLINE void write(Array array, int64_t at, Floats x, N n) {
    vec::store(static_cast<T*>(array.data) + at, x, n);
  }
  template <class N>
  OPREG_INLINE void round(Array array, int64_t at, Floats x, N n) {
    write(array, at, x, n);
  }
};

// Any other mix of types. One kernel with branches that always go the same way stands in for dozens
// of instantiations. On AVX2 they make a float16 step about a quarter slower.
struct MixedStorage {
  using ForGradient = MixedStorage;

  bool stochastic;
  uint64_t key;
  UInt32s noise = {};

  OPREG_INLINE MixedStorage(const Tables& tables, const Visit& visit)
      : stochastic(tables.stochastic), key(stochastic ? tables.random.bits(visit.position) : 0) {}

  OPREG_INLINE void seek(int64_t column) {
    UInt32s lanes = {};
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    if (stochastic) noise = noise_at(key, lanes + static_cast<uint32_t>(column));
  }

  template <class N>
  static OPREG_CONVERSION Floats read(Array array, int64_t at, N n) {
    if (array.dtype == DType::Float16) return vec::load(static_cast<Float16*>(array.data) + at, n);
    if (array.dtype == DType::Float32) return TypedStorage<float>::read(array, at, n);
    return array.data ? vec::load(static_cast<BFloat16*>(array.data) + at, n) : Floats{};
  }

  template <class N>
  static OPREG_CONVERSION void write(Array array, int64_t at, Floats x, N n) {
    if (array.dtype == DType::Float16) {
      vec::store(static_cast<Float16*>(array.data) + at, x, n);
    } else if (array.dtype == DType::Float32) {
      TypedStorage<float>::write(array, at, x, n);
    } else if (array.data) {
      vec::store(static_cast<BFloat16*>(array.data) + at, x, n);
    }
  }

  template <class V, class Bits>
  static OPREG_CONVERSION V round_for(DType dtype, V x, Bits bits) {
    if (dtype == DType::Float16) return round_randomly(x, bits, Tag<Float16>{});
    return dtype == DType::BFloat16 ? round_randomly(x, bits, Tag<BFloat16>{}) : x;
  }

  // Writes a parameter or a state.
  template <class N>
  OPREG_INLINE void round(Array array, int64_t at, Floats x, N n) {
    if (stochastic) {
      x = round_for(array.dtype, x, noise);
      noise = next_noise(noise);
    }
    write(array, at, x, n);
  }
};

#undef OPREG_CONVERSION

// Fetching brings a row to the second-level cache, which can wait for many more lines at once than
// the first. Claiming, a little later, takes it from any other core that has read it; the stores
// would otherwise wait for that one by one. It costs a tenth where no core has, so only an update
// that is fused with a lookup claims its rows.
enum class Request { Fetch, Claim };

// Asks for rows of one array before they are needed.
class Prefetcher {
 public:
  Prefetcher() = default;
  OPREG_INLINE Prefetcher(Array array, int64_t row_elements)
      : base_(reinterpret_cast<uintptr_t>(array.data)),
        bytes_(row_elements * (kHalves.contains(array.dtype)   ? 2
                               : array.dtype == DType::Float32 ? 4
                                                               : 8)) {
    // A row that may straddle one more line gets one more request, needed or not, because a loop
    // whose length varied would be mispredicted.
    const int64_t span = bytes_ < kMaxSpan ? bytes_ : kMaxSpan;
    last_ = (base_ | bytes_) % kLine == 0 ? span - kLine : span - 1;
  }

  OPREG_INLINE void first_element(int64_t row, Request kind) const {
    request(base_ + row * bytes_, kind);
  }
  OPREG_INLINE void whole(int64_t row, Request kind) const {
    const uintptr_t first = base_ + row * bytes_;
#pragma GCC unroll 16
    for (int64_t at = 0; at < kMaxSpan; at += kLine) {
      if (at >= last_) break;
      request(first + at, kind);
    }
    request(first + last_, kind);
  }

  // How many visits ahead to ask, for `arrays` like this one.
  OPREG_INLINE int distance(int arrays) const {
    const int64_t visits = ceil_div(kLinesAhead, arrays * (last_ / kLine + 1));
    return static_cast<int>(visits < kMaxDistance ? visits : kMaxDistance);
  }

 private:
  // The hardware follows a long row by itself.
  static constexpr int64_t kLine = 64, kMaxSpan = 1024, kMaxDistance = 32;
  // Measured on Zen 4 for AVX-512, and on Zen 3 for AVX2.
  static constexpr int64_t kLinesAhead = vec::kBytes == 64 ? 128 : 64;

  static OPREG_INLINE void request(uintptr_t address, Request kind) {
    const auto* line = reinterpret_cast<const void*>(address);
    kind == Request::Fetch ? __builtin_prefetch(line, 0, 2) : __builtin_prefetch(line, 1, 3);
  }

  uintptr_t base_;
  int64_t bytes_, last_;
};

// Calls `body` on each visit in order. `prefetch` fetches it `distance` visits earlier, and then
// claims it.
template <class Prefetch, class Body>
OPREG_INLINE void for_each_visit(Batch batch, int distance, Prefetch prefetch, Body body) {
  const int prefetched = batch.scattered ? batch.count : 0;
  const int claimed = batch.pooled ? prefetched : 0;
  const int near = (distance + 3) / 4;
  for (int v = -distance; v < batch.count; ++v) {
    if (v + distance < prefetched) prefetch(batch.visits[v + distance], Request::Fetch);
    if (v + near >= 0 && v + near < claimed) prefetch(batch.visits[v + near], Request::Claim);
    if (v >= 0) body(batch.visits[v]);
  }
}

}  // namespace
}  // namespace opreg::optimizers
