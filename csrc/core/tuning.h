// Every constant that was fitted to a CPU's caches, and every branch on its vendor. Operators'
// declarations do not see this file, so retuning rebuilds only the kernels.
//
// Some values go by `vector_bytes`, the vector width of the instruction set being built: CPUs with
// wider vectors have larger second-level caches. Sizes that decide the order of a sum stay beside
// their kernels, since they change results.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace opreg::tuning {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kFirstLevelBytes = 32 << 10;

// Rows that are picked from a large table.

// How far ahead of its use a row is requested.
inline constexpr int64_t kLookupLinesAhead = 160, kGatherRowsAhead = 24;
// What fetching a row costs, in elements of arithmetic.
inline constexpr int64_t kLookupMissCost = 48, kScatterMissCost = 16;
// How far ahead an update requests the rows of all its arrays. Measured on Zen 4 and Zen 3.
OPREG_INLINE constexpr int update_lines_ahead(int vector_bytes) {
  return vector_bytes == 64 ? 128 : 64;
}
// Repeated ids: how far ahead their gradients are requested, and how much is summed at once.
inline constexpr int64_t kTermsAhead = 16, kSummedFloats = 1 << 15;

// Copies.

// A transposed tile, whose source and destination both stay in the first-level cache.
inline constexpr int64_t kTransposeTileBytes = kFirstLevelBytes / 2;
// From here on, Concat and Split go by bands of rows and not part by part.
inline constexpr int64_t kLargeConcatBytes = 512 << 10;

// Matrix products.

// The packed block of B, which stays in the second-level cache.
OPREG_INLINE constexpr int gemm_block_bytes(int vector_bytes) {
  return vector_bytes == 64 ? 384 << 10 : 160 << 10;
}

// Products that skip zeros.

// Smaller products gain nothing. On AVX2, 32 columns take a fifth longer than the dense tile.
inline constexpr int kSkippingLeastRows = 24, kSkippingLeastColumns = 64;

// The share of nonzeros below which skipping the rest is faster than the dense tile. Measured on
// Skylake for Intel, and on Zen 3 and Zen 4 for the others.
OPREG_INLINE double skipping_break_even() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) return 0.4;
#endif
  return 0.56;
}

// The blocks of a packed filter that are taken together. Each fills one way of the first-level
// cache, so eight are too many.
OPREG_INLINE constexpr int skipping_panel_blocks(int vector_bytes) {
  return vector_bytes == 64 ? 6 : vector_bytes / 8;
}

// Convolution and pooling.

// The part of a packed filter that stays in the second-level cache while the pixels go by.
OPREG_INLINE constexpr int filter_slab_bytes(int vector_bytes) {
  return vector_bytes == 64 ? 256 << 10 : 96 << 10;
}
// Threads share out a larger filter's channels, and a smaller one's pixels.
inline constexpr int64_t kLargeFilterBytes = 768 << 10;
// The rows between an expansion and the depthwise convolution that is fused with it.
inline constexpr int64_t kExpandedStripBytes = 256 << 10;
// The output tiles that share one transform of Winograd's filters.
inline constexpr int kWinogradTiles = 54;
// The elements of a channels-first image that are transposed for a channels-last kernel at once.
inline constexpr int64_t kBandElements = 1 << 14;

// Integer layers.

// A thread with fewer pixels spends its time waiting for the weights.
inline constexpr int64_t kIntegerLeastRows = 20;
// How much longer threads take if they share out channels, and so read each other's results.
inline constexpr double kIntegerCrossingCost = 1.1;
// A thread's share of a filter stays in the second-level cache if it is no larger.
inline constexpr int64_t kIntegerCachedFilterBytes = 384 << 10;

// The pixels that meet all of a thread's weights together. If those do not stay in the cache, as
// many do as will stay themselves.
OPREG_INLINE constexpr int64_t integer_band(int64_t window_bytes, int64_t filter_bytes) {
  const int64_t fitting = (256 << 10) / window_bytes;
  if (fitting < 48) return fitting < 6 ? 6 : fitting;
  return filter_bytes <= kIntegerCachedFilterBytes ? 48 : fitting < 192 ? fitting : 192;
}

// Reductions.

// The columns whose running totals stay in the cache together.
inline constexpr int64_t kReducedColumns = 2048;

}  // namespace opreg::tuning
