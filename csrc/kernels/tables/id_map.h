// A hash table from any 64-bit id to a small number, its slot.
#pragma once

#include "core/indices.h"
#include "core/random.h"
#include "kernels/tables/region.h"

namespace opreg::tables {

// Slots start at 1, and 0 stands for an id that is not there. A new id takes the lowest free slot.
//
// The ids lie in the order of their slots, 16 bytes each with their stamps. The table proper is
// open-addressed, from 30% to 60% full, and has 4 bytes an entry: a slot, and as much of the hash
// as fits above it. It is rebuilt from the ids, so the old and the new are never held together.
// That makes at most 30 bytes an id. Not synchronized.
class IdMap {
 public:
  static constexpr int64_t kMaxSize = INT32_MAX - 1;
  static constexpr int64_t kAhead = 64;  // How many ids before its use to `prefetch` one.

  struct Record {
    int64_t id;
    uint64_t stamp;  // The caller's, and never 0, which marks a free slot.
  };

  IdMap();

  int64_t size() const { return size_; }
  // One more than the highest slot that was ever given.
  int64_t end() const { return end_; }
  const Record& operator[](int64_t slot) const { return records_[slot]; }

  // Writes the `size()` ids, in the order of their slots.
  void list(int64_t* ids) const;

  int32_t find(int64_t id) const;
  // Finds many at once, on all threads, and returns how many are not there. A `stamp` other than 0
  // replaces that of each one found.
  int64_t find(Indices ids, int32_t* slots, uint64_t stamp = 0);
  void prefetch(int64_t id) const { request(entries_ + home(hash(id))); }

  // `id` is not there yet. If this fails, nothing has changed.
  int32_t insert(int64_t id, uint64_t stamp);
  void erase(int32_t slot);

  // Gives the next slot to an id, or with no stamp leaves it free. For loading a new map.
  void append(Record record);

 private:
  // To the second-level cache, which can wait for more lines at once. That halves a lookup's time.
  static void request(const void* line) { __builtin_prefetch(line, 0, 2); }

  uint64_t hash(int64_t id) const { return mix_bits(id ^ salt_); }
  uint32_t home(uint64_t hash) const { return hash >> shift_; }
  uint32_t tag(uint64_t hash) const { return static_cast<uint32_t>(hash) & ~mask_; }

  template <class Id>
  int64_t find_run(const Id* ids, int64_t count, int32_t* slots, uint64_t stamp);
  void enter(int32_t slot);
  void add_slot();
  void rebuild(int bits);

  Tensor memory_, table_;
  Record* records_;
  uint32_t* entries_;
  uint64_t salt_;  // No choice of ids can make them collide. No result depends on it.
  uint32_t mask_;
  int shift_;
  int64_t size_ = 0, end_ = 1, first_free_ = 1;  // No slot below the last is free.
};

}  // namespace opreg::tables
