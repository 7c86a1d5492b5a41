// Reading and writing N neighbouring elements, stored as float32 or a half, with accesses of up
// to 16 bytes. Types are told apart by branches that every thread takes alike.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "cuda/kernels/array.h"
#include "cuda/runtime/launch.h"

namespace opreg::cuda {

template <class T, int N>
struct Pack {
  T at[N];
};

// Elements as they are stored. A kernel fetches from all its arrays before it widens any, so that
// the loads are in flight together.
template <int N>
struct Stored {
  uint32_t words[N];
  DType dtype;
};

template <int Words>
struct alignas(4 * Words) Chunk {
  uint32_t words[Words];
};

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

// Calls `f(n)` with the widest pack, as a constant, that rows of these arrays divide into.
template <class F>
void with_pack(std::initializer_list<Array> arrays, int64_t width, const F& f) {
  bool aligned = true, halves = false;
  for (const Array& array : arrays) {
    aligned &= is_aligned(array.data);
    halves |= kHalves.contains(array.dtype);
  }
  if (aligned && halves && width % 8 == 0) return f(std::integral_constant<int, 8>{});
  if (aligned && width % 4 == 0) return f(std::integral_constant<int, 4>{});
  f(std::integral_constant<int, 1>{});
}

template <int Words>
OPREG_DEVICE void load_words(uint32_t* to, const void* from) {
  constexpr int kEach = Words < 4 ? Words : 4;
#pragma unroll
  for (int k = 0; k < Words / kEach; ++k) {
    const Chunk<kEach> chunk = static_cast<const Chunk<kEach>*>(from)[k];
#pragma unroll
    for (int i = 0; i < kEach; ++i) to[k * kEach + i] = chunk.words[i];
  }
}

template <int Words>
OPREG_DEVICE void store_words(void* to, const uint32_t* from) {
  constexpr int kEach = Words < 4 ? Words : 4;
#pragma unroll
  for (int k = 0; k < Words / kEach; ++k) {
    Chunk<kEach> chunk;
#pragma unroll
    for (int i = 0; i < kEach; ++i) chunk.words[i] = from[k * kEach + i];
    static_cast<Chunk<kEach>*>(to)[k] = chunk;
  }
}

OPREG_DEVICE float from_half(uint16_t bits) {
#ifdef __CUDACC__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  return to_float(Float16{bits});
#endif
}

OPREG_DEVICE uint16_t to_half(float x) {
#ifdef __CUDACC__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return from_float<Float16>(x).bits;
#endif
}

// An absent array reads as zeros.
template <int N>
OPREG_DEVICE Stored<N> fetch(Array array, int64_t at) {
  Stored<N> stored = {{}, array.dtype};
  if (array.dtype == DType::Float32) {
    load_words<N>(stored.words, static_cast<const float*>(array.data) + at);
  } else if (array.data) {
    const uint16_t* from = static_cast<const uint16_t*>(array.data) + at;
    if constexpr (N == 1) {
      stored.words[0] = *from;
    } else {
      load_words<N / 2>(stored.words, from);
    }
  }
  return stored;
}

template <int N, class F>
OPREG_DEVICE void for_each_element(const F& f) {
#pragma unroll
  for (int i = 0; i < N; ++i) f(i);
}

template <int N>
OPREG_DEVICE Pack<float, N> widen(const Stored<N>& stored) {
  Pack<float, N> x;
  const auto half = [&](int i) { return uint16_t(stored.words[i / 2] >> i % 2 * 16); };
  if (stored.dtype == DType::Float32) {
    for_each_element<N>([&](int i) { x.at[i] = bit_cast<float>(stored.words[i]); });
  } else if (stored.dtype == DType::Float16) {
    for_each_element<N>([&](int i) { x.at[i] = from_half(half(i)); });
  } else {
    for_each_element<N>([&](int i) { x.at[i] = to_float(BFloat16{half(i)}); });
  }
  return x;
}

template <int N>
OPREG_DEVICE Pack<float, N> load(Array array, int64_t at) {
  return widen(fetch<N>(array, at));
}

// An absent array ignores it.
template <int N>
OPREG_DEVICE void store(Array array, int64_t at, const Pack<float, N>& x) {
  if (!array.data) return;
  uint32_t words[N] = {};
  if (array.dtype == DType::Float32) {
    for_each_element<N>([&](int i) { words[i] = bit_cast<uint32_t>(x.at[i]); });
    return store_words<N>(static_cast<float*>(array.data) + at, words);
  }
  const auto put = [&](int i, uint32_t half) { words[i / 2] |= half << i % 2 * 16; };
  if (array.dtype == DType::Float16) {
    for_each_element<N>([&](int i) { put(i, to_half(x.at[i])); });
  } else {
    for_each_element<N>([&](int i) { put(i, from_float<BFloat16>(x.at[i]).bits); });
  }
  uint16_t* to = static_cast<uint16_t*>(array.data) + at;
  if constexpr (N == 1) {
    *to = static_cast<uint16_t>(words[0]);
  } else {
    store_words<N / 2>(to, words);
  }
}

}  // namespace opreg::cuda
