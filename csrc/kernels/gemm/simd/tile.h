// Blocks of vectors that live in registers: the inner loop of every matrix product, and transposes.
#pragma once

#include "core/vec.h"

// An array stays in registers only if every loop over it is unrolled.
#define OPREG_UNROLL _Pragma("GCC unroll 32")

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// The largest tile that leaves registers for a row of B and an element of A.
inline constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

OPREG_INLINE int64_t at_most(int64_t value, int64_t limit) { return value < limit ? value : limit; }

template <class T, int Rows, int Vectors>
struct Tile {
  Of<T> sums[Rows][Vectors];

  // Calls `body(sum, row, column)` for each vector.
  template <class Body>
  OPREG_INLINE void each(Body body) {
    OPREG_UNROLL for (int i = 0; i < Rows; ++i) {
      OPREG_UNROLL for (int j = 0; j < Vectors; ++j) body(sums[i][j], i, j * kLanes<T>);
    }
  }

  // Makes -0 into +0. That is the one way in which a sum can tell whether zero terms were skipped.
  OPREG_INLINE void unsign_zeros() {
    each([](Of<T>& sum, int, int) { sum += T{0}; });
  }

  // Adds the outer product of element `at` of each row of A and one row of B.
  OPREG_INLINE void add_product(const T* const (&a)[Rows], int64_t at, const T* b) {
    add_scattered_product(a, at, [b](int column) { return b + column; });
  }

  // The same for a row whose vectors lie apart, each at `b(column)`.
  template <class Row>
  OPREG_INLINE void add_scattered_product(const T* const (&a)[Rows], int64_t at, Row b) {
    Of<T> right[Vectors];
    OPREG_UNROLL for (int j = 0; j < Vectors; ++j) right[j] = load(b(j * kLanes<T>));
    OPREG_UNROLL for (int i = 0; i < Rows; ++i) {
      const Of<T> left = splat(a[i][at]);
      OPREG_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += left * right[j];
    }
  }
};

template <int... Lanes>
struct LaneList {};
template <int Count, int... Lanes>
struct FirstLanes : FirstLanes<Count - 1, Count - 1, Lanes...> {};
template <int... Lanes>
struct FirstLanes<0, Lanes...> : LaneList<Lanes...> {};

#ifdef __clang__
#define OPREG_SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes...)
#else
#define OPREG_SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, decltype(a < b){lanes...})
#endif

template <int Half, class V, int... Lanes>
OPREG_INLINE V interleave(V a, V b, LaneList<Lanes...>) {
  constexpr int kCount = sizeof...(Lanes);
  return OPREG_SHUFFLE(a, b, (Half * kCount / 2 + Lanes / 2 + Lanes % 2 * kCount));
}

// a0 b0 a1 b1 ..., from the low (0) or the high (1) halves of `a` and `b`.
template <int Half, class V>
OPREG_INLINE V interleave(V a, V b) {
  return interleave<Half>(a, b, FirstLanes<sizeof(V) / sizeof(a[0])>{});
}

template <int By, class V, int... Lanes>
OPREG_INLINE V rotate(V v, LaneList<Lanes...>) {
  return OPREG_SHUFFLE(v, v, ((Lanes + By) % int{sizeof...(Lanes)}));
}

// Lane i gets the sum of the lanes whose numbers are congruent to i modulo `Period`.
template <int Period, class V>
OPREG_INLINE V fold_lanes(V v) {
  constexpr int kCount = sizeof(V) / sizeof(v[0]);
  if constexpr (Period >= kCount) {
    return v;
  } else {
    v = fold_lanes<2 * Period>(v);
    return v + rotate<Period>(v, FirstLanes<kCount>{});
  }
}

// Each perfect shuffle moves one bit of the row number into the lane number.
template <class V, int Count>
OPREG_INLINE void transpose(V (&rows)[Count]) {
  OPREG_UNROLL for (int round = 1; round < Count; round *= 2) {
    V next[Count];
    OPREG_UNROLL for (int i = 0; i < Count / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + Count / 2]);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + Count / 2]);
    }
    OPREG_UNROLL for (int i = 0; i < Count; ++i) rows[i] = next[i];
  }
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
