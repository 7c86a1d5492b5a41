#include "kernels/tables/sightings.h"

#include <algorithm>

#include "core/error.h"

namespace opreg::tables {
namespace {

constexpr size_t kMaxEntries = 1 << 22;

}  // namespace

Sightings::Sightings(std::vector<uint64_t> entries) : entries_(std::move(entries)) {
  const size_t size = entries_.size();
  bool sound = size >= kWays && size <= kMaxEntries && (size & (size - 1)) == 0;
  for (size_t k = 0; sound && k < size; ++k) {
    sound = entries_[k] == 0 || bucket(entries_[k]) == k / kWays * kWays;
  }
  OPREG_CHECK(sound, "the counts of ids are damaged");
}

int Sightings::place(uint64_t key) const {
  const uint64_t* ways = &entries_[bucket(key)];
  int way = 0;
  while (way < kWays && ways[way] != 0 && (ways[way] ^ key) > kMaxCount) ++way;
  return way;
}

int Sightings::count(int64_t id) const {
  const int way = place(key(id));
  return way == kWays ? 0 : entries_[bucket(key(id)) + way] & kMaxCount;
}

void Sightings::double_buckets() {
  std::vector<uint64_t> old(2 * entries_.size());
  old.swap(entries_);
  for (const uint64_t entry : old) {
    if (entry != 0) entries_[bucket(entry) + place(entry & ~uint64_t{kMaxCount})] = entry;
  }
}

bool Sightings::add(int64_t id, int enough) {
  const uint64_t hashed = key(id);
  int way = place(hashed);
  for (; way == kWays && entries_.size() < kMaxEntries; way = place(hashed)) double_buckets();
  uint64_t* ways = &entries_[bucket(hashed)];
  const int seen = 1 + (way == kWays ? 0 : ways[way] & kMaxCount);
  way = std::min(way, kWays - 1);
  if (seen >= enough) {
    *std::copy(ways + way + 1, ways + kWays, ways + way) = 0;
    return true;
  }
  std::copy_backward(ways, ways + way, ways + way + 1);
  ways[0] = hashed | seen;
  return false;
}

}  // namespace opreg::tables
