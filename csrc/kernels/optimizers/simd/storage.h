// How the optimizers' kernels read, write and prefetch their tables.
#pragma once

#include "core/tuning.h"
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

// One row of an array.
struct Row {
  char* data = nullptr;
  RowFormat format = RowFormat::Absent;

  Row() = default;
  OPREG_INLINE Row(const Rows& rows, int64_t row) : data(rows[row]), format(rows.format) {}

  template <class T>
  OPREG_INLINE T* at(int64_t column) const {
    return reinterpret_cast<T*>(data) + column;
  }
};

// The random bits for the vectors of one visit, if it rounds stochastically.
struct Noise {
  bool enabled;
  uint64_t key;
  UInt32s bits = {};

  OPREG_INLINE Noise(bool stochastic, const Tables& tables, const Visit& visit)
      : enabled(stochastic), key(enabled ? tables.random.bits(visit.position) : 0) {}

  OPREG_INLINE void seek(int64_t column) {
    UInt32s lanes = {};
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    if (enabled) bits = noise_at(key, lanes + static_cast<uint32_t>(column));
  }
  OPREG_INLINE UInt32s take() {
    const UInt32s taken = bits;
    bits = next_noise(bits);
    return taken;
  }
};

// Access to an array whose type is known when the kernel is built.
template <class T>
struct Typed {
  template <class N>
  static OPREG_INLINE Floats read(Row row, int64_t column, N n) {
    return vec::load(row.at<T>(column), n);
  }
  template <class N>
  static OPREG_INLINE void write(Row row, int64_t column, Floats x, N n) {
    vec::store(row.at<T>(column), x, n);
  }
  static OPREG_INLINE Floats round(Row, Floats x, [[maybe_unused]] UInt32s bits) {
    if constexpr (vec::kIsHalf<T>) x = round_randomly(x, bits, Tag<T>{});
    return x;
  }
};

// Access to an array of any type, through branches that always go the same way.
struct Untyped {
  template <class N>
  static OPREG_CONVERSION Floats read(Row row, int64_t column, N n) {
    if (row.format == RowFormat::Float32) return Typed<float>::read(row, column, n);
    if (row.format == RowFormat::Float16) return Typed<Float16>::read(row, column, n);
    return row.format == RowFormat::BFloat16 ? Typed<BFloat16>::read(row, column, n) : Floats{};
  }
  template <class N>
  static OPREG_CONVERSION void write(Row row, int64_t column, Floats x, N n) {
    if (row.format == RowFormat::Float32) return Typed<float>::write(row, column, x, n);
    if (row.format == RowFormat::Float16) return Typed<Float16>::write(row, column, x, n);
    if (row.format == RowFormat::BFloat16) Typed<BFloat16>::write(row, column, x, n);
  }
  template <class V>
  static OPREG_CONVERSION V round(Row row, V x, UInt32s bits) {
    if (row.format == RowFormat::Float16) return Typed<Float16>::round(row, x, bits);
    return row.format == RowFormat::BFloat16 ? Typed<BFloat16>::round(row, x, bits) : x;
  }
};

// The types of the parameter and of its states. The gradient and the reports are float32.
template <class P, class S, bool Stochastic>
struct TypedStorage {
  using Param = Typed<P>;
  using State = Typed<S>;
  using Gradient = Typed<float>;
  static OPREG_INLINE bool stochastic(const Tables&) { return Stochastic; }
};

// Any other mix. One kernel stands in for dozens, and on AVX2 is about a quarter slower.
struct MixedStorage {
  using Param = Untyped;
  using State = Untyped;
  using Gradient = Untyped;
  static OPREG_INLINE bool stochastic(const Tables& tables) { return tables.stochastic; }
};

// Writes a parameter or a state.
template <class Access, class N>
OPREG_INLINE void store_rounded(Row row, int64_t column, Floats x, Noise& noise, N n) {
  Access::write(row, column, noise.enabled ? Access::round(row, x, noise.take()) : x, n);
}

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
  OPREG_INLINE explicit Prefetcher(const Rows& rows)
      : base_(reinterpret_cast<uintptr_t>(rows.data)), stride_(rows.stride) {
    // A row that may straddle one more line gets one more request, needed or not, because a loop
    // whose length varied would be mispredicted.
    const int64_t span = rows.row_bytes() < kMaxSpan ? rows.row_bytes() : kMaxSpan;
    last_ = span == 0 ? 0 : (base_ | stride_ | span) % kLine == 0 ? span - kLine : span - 1;
  }

  OPREG_INLINE void first_element(int64_t row, Request kind) const {
    request(base_ + row * stride_, kind);
  }
  OPREG_INLINE void whole(int64_t row, Request kind) const {
    const uintptr_t first = base_ + row * stride_;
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
  static constexpr int64_t kLine = tuning::kCacheLine, kMaxSpan = 1024, kMaxDistance = 32;
  static constexpr int64_t kLinesAhead = tuning::update_lines_ahead(vec::kBytes);

  static OPREG_INLINE void request(uintptr_t address, Request kind) {
    const auto* line = reinterpret_cast<const void*>(address);
    kind == Request::Fetch ? __builtin_prefetch(line, 0, 2) : __builtin_prefetch(line, 1, 3);
  }

  uintptr_t base_;
  int64_t stride_, last_;
};

// Calls `body` on each visit in order. `prefetch` fetches it `distance` visits earlier, and then
// claims it.
template <class Prefetch, class Body>
OPREG_INLINE void for_each_visit(const Batch& batch, int distance, Prefetch prefetch, Body body) {
  const int prefetched = batch.scattered ? batch.count : 0;
  const int claimed = batch.looked_up ? prefetched : 0;
  const int near = (distance + 3) / 4;
  for (int v = -distance; v < batch.count; ++v) {
    if (v + distance < prefetched) prefetch(batch.visits[v + distance], Request::Fetch);
    if (v + near >= 0 && v + near < claimed) prefetch(batch.visits[v + near], Request::Claim);
    if (v >= 0) body(batch.visits[v]);
  }
}

}  // namespace
}  // namespace opreg::optimizers
