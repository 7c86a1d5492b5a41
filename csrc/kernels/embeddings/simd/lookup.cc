#include "kernels/embeddings/lookup.h"

#include "core/tuning.h"
#include "core/vec.h"
#include "kernels/math/simd/sum.h"
#include "kernels/movement/prefetch.h"

namespace opreg::lookup {
namespace {

using namespace vec;

using Bytes = VectorOf<uint8_t, kLanes<float>>::type;
using HalfPairs = VectorOf<uint32_t, kLanes<float> / 2>::type;

// A row format says how to read a vector of elements, and what scale and bias apply to the row.
template <class Stored, class Compute = float>
struct FloatRow {
  using Real = Compute;
  static constexpr int kBits = 8 * sizeof(Stored);
  static constexpr bool kAffine = false;

  template <class N>
  static OPREG_INLINE Of<Real> read(const char* at, N n) {
    return load(reinterpret_cast<const Stored*>(at), n);
  }
};

template <int Bits>
struct QuantizedRow {
  using Real = float;
  static constexpr int kBits = Bits;
  static constexpr bool kAffine = true;
  struct Affine {
    float scale, bias;
  };

  static OPREG_INLINE Affine affine(const char* row_end) {
    if constexpr (Bits == 8) {
      Affine tail;
      __builtin_memcpy(&tail, row_end - sizeof tail, sizeof tail);
      return tail;
    } else {
      HalfPairs tail = {};
      tail[0] = load_bits<uint32_t>(row_end - sizeof(uint32_t), All{});
      const Floats both = widen((HalfBits)tail, Tag<Float16>{});
      return {both[0], both[1]};
    }
  }

  template <class N>
  static OPREG_INLINE Floats read(const char* at, N n) {
    Int32s codes;
    if constexpr (Bits == 8) {
      codes = extend(load_bits<Bytes>(at, n));
    } else {
      uint32_t words[2] = {};
      __builtin_memcpy(words, at, lanes(n) * Bits / 8);
      UInt32s bit = {};
      for (int i = 0; i < kLanes<float>; ++i) bit[i] = i * Bits;
      const UInt32s word = bit < 32 ? splat(words[0]) : splat(words[1]);
      codes = (Int32s)(word >> bit % 32 & ((1u << Bits) - 1));
    }
    return __builtin_convertvector(codes, Floats);
  }

  static OPREG_INLINE int lanes(All) { return kLanes<float>; }
  static OPREG_INLINE int lanes(int n) { return n; }

  static OPREG_INLINE Int32s extend(Bytes bytes) {
#if defined(__AVX512F__)
    return (Int32s)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
    return (Int32s)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
#else
    return __builtin_convertvector(bytes, Int32s);
#endif
  }
};

// Rows lie anywhere in a table far larger than the caches, so the loop runs at the speed at which
// they can be requested ahead of their use. This reads `span` bytes of each, from `offset` on.
struct Reader {
  const char* data;
  int64_t stride, offset, span, ahead, end;
  Bags bags;

  OPREG_INLINE Reader(const Rows& table, const Bags& all, int64_t last_bag, int64_t from,
                      int64_t bytes)
      : data(static_cast<const char*>(table.data)),
        stride(table.stride),
        offset(from),
        span(bytes),
        ahead(2 + tuning::kLookupLinesAhead / (1 + bytes / tuning::kCacheLine)),
        end(all.rows.data && bytes > 0 ? all.start(last_bag) : 0),
        bags(all) {}

  OPREG_INLINE const char* row(int64_t entry) const { return data + bags.row(entry) * stride; }

  // Asks for the rows that `prefetch` is too late for.
  OPREG_INLINE void begin(int64_t first) const {
    for (int64_t k = first - ahead; k < first; ++k) prefetch(k);
  }

  // `Lines`, unless it is 0, is how many cache lines `span` has if it starts on one.
  template <int Lines = 0>
  OPREG_INLINE void prefetch(int64_t current) const {
    if (current + ahead >= end) return;
    const char* start = data + bags.rows[current + ahead] * stride + offset;
    if constexpr (Lines == 0) return prefetch_bytes(start, span);
#pragma GCC unroll 16
    for (int i = 0; i < Lines; ++i) prefetch_bytes(start + i * tuning::kCacheLine, 1);
    prefetch_bytes(start + span - 1, 1);
  }
};

// The bags from `first` up to `last`, of a task that goes on until `horizon`.
struct Pass {
  int64_t column, first, last, horizon;
  bool starts;  // Whether `first` is the task's first bag.
};

// Sums some columns in `Vectors` registers, the first `Whole` of which lie side by side. A later
// one that would pass the end of the row moves back and repeats columns of its neighbour, so only
// rows narrower than a vector need a partial load.
template <class Row, int Vectors, int Whole, class N>
__attribute__((noinline)) void sum_columns(const Rows& sums, const Rows& table, const Bags& bags,
                                           Pass pass, N n) {
  using Real = typename Row::Real;
  constexpr int64_t kStep = kLanes<Real>, kStepBytes = kStep * Row::kBits / 8;
  // With only the last vector in doubt, so is only the last cache line.
  constexpr int kLines = Whole + 1 == Vectors ? Whole * kStepBytes / tuning::kCacheLine + 1 : 0;
  const int64_t width = table.width, last_column = width < kStep ? 0 : width - kStep;
  const int64_t offset = pass.column * Row::kBits / 8;
  const int64_t row_bytes = table.row_bytes();
  const bool reaches_end = pass.column + Vectors * kStep >= width;
  const Reader reader(table, bags, pass.horizon, offset,
                      reaches_end ? row_bytes - offset : Vectors * kStepBytes);
  const auto* weights = static_cast<const Real*>(bags.weights);
  if (pass.starts) reader.begin(bags.start(pass.first));
  int64_t columns[Vectors];
#pragma GCC unroll 16
  for (int v = 0; v < Vectors; ++v) {
    const int64_t wanted = pass.column + v * kStep;
    columns[v] = v < Whole || wanted < last_column ? wanted : last_column;
  }
  for (int64_t bag = pass.first; bag < pass.last; ++bag) {
    const int64_t begin = reader.bags.start(bag), end = reader.bags.start(bag + 1);
    Of<Real> totals[Vectors] = {};
    Real bias = 0;
    for (int64_t k = begin; k < end; ++k) {
      reader.prefetch<Row::kAffine ? 0 : kLines>(k);
      const char* row = reader.row(k);
      Real weight = weights ? weights[k] : 1;
      if constexpr (Row::kAffine) {
        const auto affine = Row::affine(row + row_bytes);
        bias += weight * affine.bias;
        weight *= affine.scale;
      }
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) {
        const char* at =
            v < Whole ? row + offset + v * kStepBytes : row + uint64_t(columns[v]) * Row::kBits / 8;
        totals[v] += weight * Row::read(at, n);
      }
    }
    auto* sum = reinterpret_cast<Real*>(sums[bag]);
    const Real share = reader.bags.mean && end > begin ? 1 / Real(end - begin) : 1;
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (Row::kAffine) totals[v] += bias;
      store(sum + columns[v], totals[v] * share, n);
    }
  }
}

constexpr int kMostVectors = kBytes == 64 ? 16 : 8;

// The loop for up to `Count` vectors. Float32 has one for each count. The formats that spend their
// time on widening make do with powers of two.
template <class Row, int Count = kMostVectors>
OPREG_INLINE auto columns_loop(int64_t vectors) {
  constexpr int kFewer = __is_same(Row, FloatRow<float>) ? Count - 1 : Count / 2;
  if constexpr (kFewer > 0) {
    if (vectors <= kFewer) return columns_loop<Row, kFewer>(vectors);
  }
  return &sum_columns<Row, Count, kFewer, All>;
}

template <class Row>
void sum_as(const Rows& sums, const Rows& table, const Bags& bags, int64_t first, int64_t last) {
  constexpr int64_t kStep = kLanes<typename Row::Real>, kBlock = kMostVectors * kStep;
  const int64_t width = table.width;
#ifdef __AVX512F__
  // A masked load waits for every cache line under the vector, even one that it takes nothing from.
  if (width < kStep && width >= kStep / 2) {
    return simd_table(Tag<Kernels>{}, IsaTag<Isa::Avx2>{}).sum(sums, table, bags, first, last);
  }
#endif
  if (width < kStep)
    return sum_columns<Row, 1, 0>(sums, table, bags, {0, first, last, last, true}, int(width));

  // Wide rows take several passes. Going bag by bag keeps those close in time.
  const int64_t batch = width > kBlock ? 1 : last - first;
  for (int64_t bag = first; bag < last; bag += batch) {
    for (int64_t column = 0; column < width; column += kBlock) {
      const auto run = columns_loop<Row>(ceil_div(width - column, kStep));
      run(sums, table, bags, {column, bag, bag + batch, last, bag == first}, All{});
    }
  }
}

template <class Row>
void dot_as(void* out, const void* vectors, const Rows& table, const Bags& bags, int64_t first,
            int64_t last) {
  using Real = typename Row::Real;
  const Reader reader(table, bags, last, 0, table.row_bytes());
  for (int64_t bag = first; bag < last; ++bag) {
    const Real* vector = static_cast<const Real*>(vectors) + bag * table.width;
    for (int64_t k = bags.start(bag); k < bags.start(bag + 1); ++k) {
      reader.prefetch(k);
      const char* row = reader.row(k);
      static_cast<Real*>(out)[k] = sum_terms<Real>(table.width, [&](int64_t i, auto n) {
        return load(vector + i, n) * Row::read(row + i * (Row::kBits / 8), n);
      });
    }
  }
}

// Both tables are in the order of RowFormat.
void sum(const Rows& sums, const Rows& table, const Bags& bags, int64_t first, int64_t last) {
  constexpr decltype(&sum) kByFormat[] = {
      sum_as<FloatRow<float>>,          sum_as<FloatRow<Float16>>, sum_as<FloatRow<BFloat16>>,
      sum_as<FloatRow<double, double>>, sum_as<QuantizedRow<8>>,   sum_as<QuantizedRow<4>>,
      sum_as<QuantizedRow<2>>};
  kByFormat[static_cast<int>(table.format)](sums, table, bags, first, last);
}

void dot(void* dots, const void* vectors, const Rows& table, const Bags& bags, int64_t first,
         int64_t last) {
  constexpr decltype(&dot) kByFormat[] = {dot_as<FloatRow<float>>, dot_as<FloatRow<Float16>>,
                                          dot_as<FloatRow<BFloat16>>,
                                          dot_as<FloatRow<double, double>>};
  kByFormat[static_cast<int>(table.format)](dots, vectors, table, bags, first, last);
}

void extremes(const float* row, int64_t width, float* least, float* most) {
  Floats low = splat(row[0]), high = low, poison = {};
  for_each<float>(width, [&](int64_t i, auto n) {
    const Floats x = keep_first(load(row + i, n), n, row[0]);
    low = min(x, low);
    high = max(x, high);
    poison += x * 0;
  });
  *least = -max_lane(-low);
  *most = max_lane(high) + sum_lanes(poison);
}

void encode(uint8_t* codes, const float* row, int64_t width, float bias, float gain, float top) {
  for_each<float>(width, [&](int64_t i, auto n) {
    const Floats level = min(max((load(row + i, n) - bias) * gain, Floats{}), splat(top));
    // Floats from 2^23 on are spaced by one, so the addition rounds into the lowest bits.
    store_bits(codes + i, __builtin_convertvector((Int32s)(level + 0x1p23f), Bytes), n);
  });
}

}  // namespace

OPREG_DEFINE_SIMD(Kernels, sum, dot, extremes, encode)

}  // namespace opreg::lookup
