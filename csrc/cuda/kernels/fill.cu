#include <cmath>
#include <cstring>

#include "cuda/kernels/fill.h"
#include "cuda/kernels/packs.h"

namespace opreg::cuda {
namespace {

template <class Unit>
struct FillUnits {
  Unit* to;
  Unit value;

  OPREG_DEVICE void operator()(int64_t i) const { to[i] = value; }
};

struct FillBytes {
  uint8_t* to;
  uint64_t pattern;

  OPREG_DEVICE void operator()(int64_t i) const { to[i] = uint8_t(pattern >> i % 8 * 8); }
};

// Two elements to a thread, which for the normal distribution are a pair of Box and Muller's.
template <class T>
struct DrawReals {
  Array to;
  int64_t count;
  Distribution d;
  RandomStream stream;

  OPREG_DEVICE void operator()(int64_t pair) const {
    const double u = stream.uniform(2 * pair), v = stream.uniform(2 * pair + 1);
    T first = T(d.offset + d.scale * u), second = T(d.offset + d.scale * v);
    if (d.normal) {
      const T radius = T(d.scale) * std::sqrt(-2 * std::log(T(1 - u)));
      const T angle = T(2 * M_PI * (v - 0.5));
      first = T(d.offset) + radius * std::cos(angle);
      second = T(d.offset) + radius * std::sin(angle);
    }
    put(2 * pair, first);
    if (2 * pair + 1 < count) put(2 * pair + 1, second);
  }

  OPREG_DEVICE void put(int64_t i, float x) const { store<1>(to, i, {{x}}); }
  OPREG_DEVICE void put(int64_t i, double x) const { static_cast<double*>(to.data)[i] = x; }
};

struct DrawIntegers {
  void* to;
  size_t size;
  IntegerRange range;
  RandomStream stream;

  OPREG_DEVICE void operator()(int64_t i) const {
    const int64_t value = range.draw(stream, i);
    if (size == 1) static_cast<uint8_t*>(to)[i] = static_cast<uint8_t>(value);
    if (size == 2) static_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(value);
    if (size == 4) static_cast<uint32_t*>(to)[i] = static_cast<uint32_t>(value);
    if (size == 8) static_cast<int64_t*>(to)[i] = value;
  }
};

}  // namespace

void fill(Queue queue, void* to, int64_t count, const void* value, size_t size) {
  Chunk<4> chunk;
  for (size_t at = 0; at < sizeof chunk; at += size) {
    std::memcpy(reinterpret_cast<char*>(&chunk) + at, value, size);
  }
  const int64_t bytes = count * size, chunks = is_aligned(to) ? bytes / 16 : 0;
  launch(queue, chunks, FillUnits<Chunk<4>>{static_cast<Chunk<4>*>(to), chunk});
  launch(queue, bytes - 16 * chunks,
         FillBytes{static_cast<uint8_t*>(to) + 16 * chunks,
                   chunk.words[0] | uint64_t{chunk.words[1]} << 32});
}

void draw_reals(Queue queue, Array to, int64_t count, Distribution d, RandomStream stream) {
  if (to.dtype == DType::Float64) {
    launch(queue, ceil_div(count, 2), DrawReals<double>{to, count, d, stream});
  } else {
    launch(queue, ceil_div(count, 2), DrawReals<float>{to, count, d, stream});
  }
}

void draw_integers(Queue queue, void* to, int64_t count, size_t size, IntegerRange range,
                   RandomStream stream) {
  launch(queue, count, DrawIntegers{to, size, range, stream});
}

}  // namespace opreg::cuda
