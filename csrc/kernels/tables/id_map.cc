#include "kernels/tables/id_map.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "core/parallel.h"

namespace opreg::tables {
IdMap::IdMap() : memory_(reserved_zeros(DType::Int64, {256, 2})) {
  records_ = static_cast<Record*>(memory_.raw());
  std::random_device device;
  salt_ = uint64_t{device()} << 32 | device();
  rebuild(4);
}

void IdMap::list(int64_t* ids) const {
  for (int64_t slot = 1; slot < end_; ++slot) {
    if (records_[slot].stamp != 0) *ids++ = records_[slot].id;
  }
}

int32_t IdMap::find(int64_t id) const {
  const uint64_t hashed = hash(id);
  for (uint32_t at = home(hashed); entries_[at] != 0; at = (at + 1) & mask_) {
    const uint32_t slot = entries_[at] ^ tag(hashed);
    if (slot <= mask_ && records_[slot].id == id) return slot;
  }
  return 0;
}

template <class Id>
int64_t IdMap::find_run(const Id* ids, int64_t count, int32_t* slots, uint64_t stamp) {
  const uint32_t *entries = entries_, mask = mask_;
  const uint64_t salt = salt_;
  const int shift = shift_;
  Record* records = records_;
  uint64_t hashes[kAhead];
  int64_t missing = 0;
  for (int64_t k = -2 * kAhead; k < count; ++k) {
    uint64_t& hashed = hashes[k & (kAhead - 1)];
    if (const int64_t next = k + kAhead; next >= 0 && next < count) {
      // The first entry with the right tag, or the empty one that ends the run.
      const uint32_t tag = static_cast<uint32_t>(hashed) & ~mask;
      uint32_t at = hashed >> shift;
      const auto passes = [&] { return (entries[at] != 0) & ((entries[at] ^ tag) > mask); };
      at = (at + passes()) & mask;  // Needed too often to be left to a branch.
      while (OPREG_UNLIKELY(passes())) at = (at + 1) & mask;
      request(records + (slots[next] = entries[at] & mask));
    }
    if (k + 2 * kAhead < count) {
      hashed = mix_bits(int64_t{ids[k + 2 * kAhead]} ^ salt);
      request(entries + (hashed >> shift));
    }
    if (k < 0) continue;
    int32_t slot = slots[k];
    if (OPREG_UNLIKELY(records[slot].id != ids[k]) && slot != 0) slot = slots[k] = find(ids[k]);
    missing += slot == 0;
    // Threads may store the same stamp together.
    if (stamp != 0 && slot != 0) __atomic_store_n(&records[slot].stamp, stamp, __ATOMIC_RELAXED);
  }
  return missing;
}

int64_t IdMap::find(Indices ids, int32_t* slots, uint64_t stamp) {
  std::atomic<int64_t> missing = 0;
  parallel_for(ids.size, grain_for(16), [&](int64_t begin, int64_t end) {
    const auto run = [&](auto* all) {
      return find_run(all + begin, end - begin, slots + begin, stamp);
    };
    missing += ids.wide ? run(static_cast<const int64_t*>(ids.data))
                        : run(static_cast<const int32_t*>(ids.data));
  });
  return missing;
}

void IdMap::enter(int32_t slot) {
  const uint64_t hashed = hash(records_[slot].id);
  uint32_t at = home(hashed);
  while (entries_[at] != 0) at = (at + 1) & mask_;
  entries_[at] = tag(hashed) | slot;
}

void IdMap::rebuild(int bits) {
  table_ = Tensor(DType::Int32, {int64_t{1} << bits});
  entries_ = static_cast<uint32_t*>(table_.raw());
  mask_ = table_.size() - 1, shift_ = 64 - bits;
  std::fill_n(entries_, table_.size(), 0);
  for (int64_t slot = 1; slot < end_; ++slot) {
    if (slot + kAhead < end_) prefetch(records_[slot + kAhead].id);
    if (records_[slot].stamp != 0) enter(slot);
  }
}

void IdMap::add_slot() {
  OPREG_CHECK(end_ <= kMaxSize, "an index holds at most ", kMaxSize, " ids");
  if (end_ == memory_.shape()[0]) {
    memory_ = grown(memory_, end_ + std::min<int64_t>(end_, 1 << 16));
    records_ = static_cast<Record*>(memory_.raw());
  }
  if (5 * end_ > 3 * table_.size()) rebuild(65 - shift_);
  ++end_;
}

int32_t IdMap::insert(int64_t id, uint64_t stamp) {
  if (size_ + 1 == end_) {
    add_slot();
    first_free_ = end_ - 1;
  }
  while (records_[first_free_].stamp != 0) ++first_free_;
  records_[first_free_] = {id, stamp};
  enter(first_free_);
  ++size_;
  return first_free_++;
}

void IdMap::append(Record record) {
  OPREG_CHECK(record.stamp == 0 || find(record.id) == 0, "the key '", record.id, "' is repeated");
  add_slot();
  if (record.stamp == 0) return;
  records_[end_ - 1] = record;
  enter(end_ - 1);
  ++size_;
}

// Later entries of the run move back over the gap, so that no tombstones lengthen the probes.
void IdMap::erase(int32_t slot) {
  uint32_t gap = home(hash(records_[slot].id));
  while ((entries_[gap] & mask_) != static_cast<uint32_t>(slot)) gap = (gap + 1) & mask_;
  for (uint32_t at = (gap + 1) & mask_; entries_[at] != 0; at = (at + 1) & mask_) {
    const uint32_t wanted = home(hash(records_[entries_[at] & mask_].id));
    if (((at - wanted) & mask_) < ((at - gap) & mask_)) continue;
    entries_[gap] = entries_[at];
    gap = at;
  }
  entries_[gap] = 0;
  records_[slot] = {};
  first_free_ = std::min<int64_t>(first_free_, slot);
  --size_;
}

}  // namespace opreg::tables
