#include "cuda/kernels/packs.h"
#include "cuda/kernels/rows.h"

namespace opreg::cuda {
namespace {

struct ScanIndices {
  uint32_t* found;
  Pairs pairs;
  Indices indices;
  int64_t least, limit;

  OPREG_DEVICE void operator()(int64_t i) const {
    const int64_t index = indices[i];
    if (index < least || index >= limit) *found = 1;
    if (!pairs.keys) return;
    pairs.keys[i] = static_cast<uint32_t>(index);
    pairs.values[i] = static_cast<uint32_t>(i);
  }
};

struct FindBags {
  uint32_t* bags;
  const int64_t* offsets;
  int64_t count;

  OPREG_DEVICE void operator()(int64_t entry) const {
    int64_t low = 0, high = count;  // offsets[low] <= entry < offsets[high].
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (offsets[middle] <= entry ? low : high) = middle;
    }
    bags[entry] = static_cast<uint32_t>(low);
  }
};

// A long row goes to several groups, a span each.
constexpr int64_t kSpan = 8 * kMaxLanes;

template <class Unit>
struct GatherRows {
  Unit* slices;
  const Unit* tables;
  Indices indices;
  RowSelection s;
  int64_t spans;

  OPREG_DEVICE void operator()(int64_t item, Group group) const {
    const int64_t slice = spans == 1 ? item : item / spans, begin = (item - slice * spans) * kSpan;
    const int64_t block = s.blocks == 1 ? 0 : slice / s.picks;
    const int64_t index = indices[s.separate ? slice : slice - block * s.picks];
    const Unit* from = tables + (block * s.rows + (index < 0 ? index + s.rows : index)) * s.width;
    Unit* to = slices + slice * s.width;
    const int64_t rest = s.width - begin;
    group.for_each(rest < kSpan ? rest : kSpan,
                   [&](int64_t i) { to[begin + i] = from[begin + i]; });
  }
};

template <class Unit>
bool gather_as(Queue queue, void* slices, const void* tables, Indices indices, RowSelection s) {
  const auto bits = reinterpret_cast<uintptr_t>(slices) | reinterpret_cast<uintptr_t>(tables);
  if ((bits | s.width) % sizeof(Unit) != 0) return false;
  s.width /= sizeof(Unit);
  const int64_t spans = ceil_div(s.width, kSpan);
  launch_groups(queue, s.blocks * s.picks * spans, lanes_for(s.width),
                GatherRows<Unit>{static_cast<Unit*>(slices), static_cast<const Unit*>(tables),
                                 indices, s, spans});
  return true;
}

OPREG_DEVICE float weight_of(const Bags& bags, int64_t entry) {
  return bags.weights.data ? load<1>(bags.weights, entry).at[0] : 1;
}

template <int N>
struct SumBags {
  static constexpr int kInFlight = 4;
  static constexpr int kRun = 1024;  // Rows that are added apart, or a long sum would stop growing.

  Array sums, table;
  Bags bags;

  OPREG_DEVICE void operator()(int64_t bag, Group group) const {
    const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
    group.for_each(bags.width / N, [&](int64_t pack) {
      Pack<float, N> sum = {};
      for (int64_t first = begin; first < end; first += kRun) {
        const int64_t last = end - first < kRun ? end : first + kRun;
        Pack<float, N> run = {};
        for (int64_t k = first; k < last; k += kInFlight) add_rows(run, k, last, pack * N);
        for_each_element<N>([&](int i) { sum.at[i] += run.at[i]; });
      }
      if (bags.mean && end > begin) {
        for_each_element<N>([&](int i) { sum.at[i] /= static_cast<float>(end - begin); });
      }
      store(sums, bag * bags.width + pack * N, sum);
    });
  }

  OPREG_DEVICE void add_rows(Pack<float, N>& sum, int64_t first, int64_t end,
                             int64_t column) const {
    int64_t rows[kInFlight];
    Stored<N> stored[kInFlight];
    for_each_element<kInFlight>([&](int k) {
      const int64_t entry = first + k < end ? first + k : first;
      rows[k] = bags.rows.data ? bags.rows[entry] : entry;
    });
    for_each_element<kInFlight>(
        [&](int k) { stored[k] = fetch<N>(table, rows[k] * bags.width + column); });
    for_each_element<kInFlight>([&](int k) {
      if (first + k >= end) return;
      const float weight = weight_of(bags, first + k);
      const Pack<float, N> row = widen(stored[k]);
      for_each_element<N>([&](int i) { sum.at[i] += weight * row.at[i]; });
    });
  }
};

template <int N>
struct SpreadBags {
  Array dentries, dsums;
  Bags bags;
  const uint32_t* bag_of_entry;

  OPREG_DEVICE void operator()(int64_t entry, Group group) const {
    const int64_t bag = bag_of_entry[entry];
    float weight = weight_of(bags, entry);
    if (bags.mean) weight /= static_cast<float>(bags.offsets[bag + 1] - bags.offsets[bag]);
    group.for_each(bags.width / N, [&](int64_t pack) {
      Pack<float, N> row = load<N>(dsums, bag * bags.width + pack * N);
      for_each_element<N>([&](int i) { row.at[i] *= weight; });
      store(dentries, entry * bags.width + pack * N, row);
    });
  }
};

}  // namespace

void scan_indices(Queue queue, uint32_t* found, Pairs pairs, Indices indices, int64_t least,
                  int64_t limit) {
  launch(queue, indices.size, ScanIndices{found, pairs, indices, least, limit});
}

void find_bags(Queue queue, uint32_t* bags, int64_t entries, const int64_t* offsets,
               int64_t count) {
  launch(queue, entries, FindBags{bags, offsets, count});
}

void gather(Queue queue, void* slices, const void* tables, Indices indices, const RowSelection& s) {
  if (gather_as<Chunk<4>>(queue, slices, tables, indices, s)) return;
  if (gather_as<uint32_t>(queue, slices, tables, indices, s)) return;
  gather_as<uint8_t>(queue, slices, tables, indices, s);
}

void sum_bags(Queue queue, Array sums, Array table, const Bags& bags) {
  with_pack({sums, table}, bags.width, [&](auto n) {
    launch_groups(queue, bags.count, lanes_for(bags.width / n),
                  SumBags<decltype(n)::value>{sums, table, bags});
  });
}

void spread_bags(Queue queue, Array dentries, Array dsums, const Bags& bags,
                 const uint32_t* bag_of_entry) {
  with_pack({dentries, dsums}, bags.width, [&](auto n) {
    launch_groups(queue, bags.entries, lanes_for(bags.width / n),
                  SpreadBags<decltype(n)::value>{dentries, dsums, bags, bag_of_entry});
  });
}

}  // namespace opreg::cuda
