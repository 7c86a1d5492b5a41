#include "kernels/embeddings/groups.h"

#include <algorithm>

#include "core/error.h"

namespace opreg::lookup {
namespace {

constexpr int64_t kMaxIds = int64_t{1} << 30;
constexpr uint32_t kEmpty = UINT32_MAX;
// The hash table has from two to four slots for each id.
constexpr int64_t kBytesPerId = 2 * sizeof(Term) + sizeof(int64_t) + (2 + 4) * sizeof(uint32_t);

int64_t capacity_for(int64_t ids) {
  OPREG_CHECK(ids < kMaxIds, "repeated ids can be summed among fewer than 2^30, got ", ids);
  return ids + 2;  // The loops write one element ahead, where a branch could not be predicted.
}

// Appends the ids that `share` owns, with their terms, and returns the new count.
template <class Index>
uint32_t keep_owned(const Use& use, Share share, uint32_t position, int64_t* rows, Term* terms,
                    uint32_t count) {
  const Bags bags = use.bags;
  const Rows grad = use.grad;
  const auto* ids = static_cast<const Index*>(bags.rows.data);
  const auto* weights = static_cast<const float*>(bags.weights);
  for (int64_t bag = 0, i = bags.start(0); bag < bags.count; ++bag) {
    const int64_t end = bags.start(bag + 1);
    const float factor = bags.mean && end > i ? 1 / static_cast<float>(end - i) : 1;
    for (const char* source = grad[bag]; i < end; ++i) {
      const int64_t row = rows[count] = ids[i];
      terms[count] = {source, weights ? factor * weights[i] : factor, position++};
      count += share.owns(row);
    }
  }
  return count;
}

}  // namespace

Groups::Groups(int64_t ids) : capacity_(capacity_for(ids)), memory_(capacity_ * kBytesPerId) {
  found_ = reinterpret_cast<Term*>(memory_.data());
  sorted_ = found_ + capacity_;
  rows_ = reinterpret_cast<int64_t*>(sorted_ + capacity_);
  groups_ = reinterpret_cast<uint32_t*>(rows_ + capacity_);
  starts_ = groups_ + capacity_;
  slots_ = starts_ + capacity_;
}

// Gives each of the first `count` ids its group, and moves the distinct ones to the front.
uint32_t Groups::number_rows(uint32_t count) {
  int bits = 1;
  while (uint64_t{1} << bits < 2 * uint64_t{count}) ++bits;
  const uint32_t mask = (uint32_t{1} << bits) - 1;
  uint32_t *slots = slots_, *groups = groups_, distinct = 0;
  int64_t* rows = rows_;
  std::fill_n(slots, mask + 1, kEmpty);
  for (uint32_t i = 0; i < count; ++i) {
    // An empty slot stands for the next group, which has this row, so only a collision branches.
    const int64_t row = rows[distinct] = rows[i];
    uint32_t slot = static_cast<uint64_t>(row) * 0xbf58476d1ce4e5b9u >> (64 - bits), group;
    while (OPREG_UNLIKELY(rows[group = std::min(slots[slot], distinct)] != row)) {
      slot = (slot + 1) & mask;
    }
    groups[i] = slots[slot] = group;
    distinct += group == distinct;
  }
  return distinct;
}

void Groups::find(const Use* uses, int use_count, Share share) {
  uint32_t count = 0, position = 0;
  bool cold = false;
  for (const Use* use = uses; use < uses + use_count; ++use) {
    const auto keep = use->bags.rows.wide ? keep_owned<int64_t> : keep_owned<int32_t>;
    count = keep(*use, share, position, rows_, found_, count);
    position += use->bags.entries();
    cold |= !use->bags.offsets;
  }
  size_ = number_rows(count);
  grouped_ = {sorted_, starts_, uses->grad.format, cold};

  // A counting sort. Each group's start is kept one place on, and moves up to the next one's.
  uint32_t *next = starts_ + 1, *groups = groups_;
  std::fill_n(starts_, size_ + 2, 0);
  for (uint32_t i = 0; i < count; ++i) ++next[groups[i] + 1];
  for (int64_t group = 0; group < size_; ++group) next[group + 1] += next[group];
  for (uint32_t i = 0; i < count; ++i) sorted_[next[groups[i]]++] = found_[i];
}

}  // namespace opreg::lookup
