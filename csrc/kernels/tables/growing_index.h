// Which ids have a row in a growing table: admission by count, and eviction by age.
#pragma once

#include <mutex>

#include "kernels/tables/id_map.h"
#include "kernels/tables/sightings.h"

namespace opreg::tables {

// Each lookup in training has a stamp, which is its step above kLookupBits and its place in that
// step below. A row has the stamp of the last lookup that read it. What happens next follows from
// the saved state alone. Whoever shares one between threads holds `mutex`.
class GrowingIndex {
 public:
  static constexpr int kLookupBits = 20;

  // A row to be given its first values.
  struct Fresh {
    int64_t slot, id;
  };
  // As int64 tensors: each slot's id and stamp, and the counts.
  struct Saved {
    Tensor ids, stamps, counts;
    uint64_t clock;
  };

  GrowingIndex(int64_t admit_after, int64_t max_rows);

  // Gives each id its slot, or 0.
  void find(Indices ids, int32_t* slots) { map_.find(ids, slots); }
  // The same in training, where ids are counted and admitted. Rows with a stamp from `needed` on
  // stay, as do this lookup's. If that leaves too little room, it fails and adds no id.
  std::vector<Fresh> admit(Indices ids, int32_t* slots, uint64_t needed);
  // Drops the rows that none of the last `idle_steps` steps read, and returns their number.
  int64_t evict(int64_t idle_steps, uint64_t needed);
  // Undoes an admission whose rows could not be made.
  void forget(const Fresh* rows, int64_t count);

  void end_step() { clock_ = ((clock_ >> kLookupBits) + 1) << kLookupBits; }
  bool in_step() const { return clock_ % (1 << kLookupBits) != 0; }
  uint64_t clock() const { return clock_; }  // The stamp of the last lookup, or a later one.
  uint64_t newest_evicted() const { return newest_evicted_; }
  const IdMap& map() const { return map_; }

  Saved save() const;
  // Changes nothing unless all of it is sound.
  void load(const Saved& saved);

  const int64_t admit_after, max_rows;
  std::mutex mutex;

 private:
  struct Aged {
    uint64_t stamp;
    int32_t slot;
    bool operator<(const Aged& other) const {
      return stamp != other.stamp ? stamp < other.stamp : slot < other.slot;
    }
  };

  int64_t count_admissions(Indices ids, const int32_t* slots) const;
  void make_room(int64_t rows, uint64_t needed);
  void list_oldest(int64_t count, uint64_t needed);
  void drop(int32_t slot);

  IdMap map_;
  Sightings sightings_;
  std::vector<Aged> oldest_;  // The next to go is last. One that was read since is passed over.
  uint64_t clock_ = 0, newest_evicted_ = 0;
};

}  // namespace opreg::tables
