// How often each of the ids that wait for a row has come, in bounded memory.
#pragma once

#include <cstddef>
#include <vector>

#include "core/random.h"

namespace opreg::tables {

// A set-associative cache, which doubles up to 32 MiB and then forgets the ids that were seen least
// recently. A sketch would err the other way, and admit every id once a long stream had filled it.
// An entry is 48 bits of the id's hash above a count, and each bucket has the latest first.
class Sightings {
 public:
  static constexpr int kWays = 8, kMaxCount = 0xffff;

  Sightings() = default;
  // From `entries()`.
  explicit Sightings(std::vector<uint64_t> entries);

  int count(int64_t id) const;
  // Counts one more, and returns whether that makes `enough`, in which case the id is dropped.
  bool add(int64_t id, int enough);
  void prefetch(int64_t id) const { __builtin_prefetch(entries_.data() + bucket(key(id)), 0, 2); }

  const std::vector<uint64_t>& entries() const { return entries_; }

 private:
  static uint64_t key(int64_t id) { return mix_bits(id) & ~uint64_t{kMaxCount}; }
  size_t bucket(uint64_t key) const {
    return ((key >> 32) * (entries_.size() / kWays) >> 32) * kWays;
  }
  // The place of the key in its bucket, or of the first empty entry, or kWays.
  int place(uint64_t key) const;
  void double_buckets();

  std::vector<uint64_t> entries_ = std::vector<uint64_t>(kWays);
};

}  // namespace opreg::tables
