#include "kernels/embeddings/groups.h"

#include <algorithm>

#include "core/error.h"

namespace opreg::lookup {
namespace {

constexpr int64_t kMaxIds = int64_t{1} << 30;
constexpr uint32_t kEmpty = UINT32_MAX;
// The hash table has from two to four slots for each id.
constexpr int64_t kBytesPerId = sizeof(Term) + sizeof(int64_t) + (3 + 4) * sizeof(uint32_t);

int64_t capacity_for(int64_t ids) {
  OPREG_CHECK(ids < kMaxIds, "repeated ids can be summed among fewer than 2^30, got ", ids);
  return ids + 2;  // The loops write one element ahead, where a branch could not be predicted.
}

// Appends the ids that `share` owns, with their positions, and returns the new count.
template <class Index>
uint32_t keep_owned(const Bags& bags, Share share, uint32_t position, int64_t* rows,
                    uint32_t* positions, uint32_t count) {
  const Index* ids = static_cast<const Index*>(bags.rows.data) + bags.start(0);
  for (const Index* end = ids + bags.entries(); ids < end; ++ids) {
    const int64_t row = rows[count] = *ids;
    positions[count] = position++;
    count += share.owns(row);
  }
  return count;
}

}  // namespace

Groups::Groups(int64_t ids) : capacity_(capacity_for(ids)), memory_(capacity_ * kBytesPerId) {
  terms_ = reinterpret_cast<Term*>(memory_.data());
  rows_ = reinterpret_cast<int64_t*>(terms_ + capacity_);
  positions_ = reinterpret_cast<uint32_t*>(rows_ + capacity_);
  groups_ = positions_ + capacity_;
  starts_ = groups_ + capacity_;
  slots_ = starts_ + capacity_;
}

uint32_t number_distinct(int64_t* rows, uint32_t count, uint32_t* groups, uint32_t* slots) {
  int bits = 1;
  while (uint64_t{1} << bits < 2 * uint64_t{count}) ++bits;
  const uint32_t mask = (uint32_t{1} << bits) - 1;
  uint32_t distinct = 0;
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

// A counting sort. Each group's start is kept one place on, and moves up to the next one's.
void Groups::sort_terms(const Use* use, uint32_t count) {
  uint32_t* next = starts_ + 1;
  const uint32_t *groups = groups_, *positions = positions_;
  Term* terms = terms_;
  std::fill_n(starts_, size_ + 2, 0);
  for (uint32_t i = 0; i < count; ++i) ++next[groups[i] + 1];
  for (int64_t group = 0; group < size_; ++group) next[group + 1] += next[group];
  for (int64_t i = 0, first = 0; i < count; first += use++->bags.entries()) {
    const Bags bags = use->bags;
    const Rows grad = use->grad;
    const auto* weights = static_cast<const float*>(bags.weights);
    const int64_t shift = bags.start(0) - first;  // From a position to its entry.
    for (; !bags.offsets && i < count && positions[i] + shift < bags.count; ++i) {
      const int64_t entry = positions[i] + shift;
      terms[next[groups[i]]++] = {grad[entry], weights ? weights[entry] : 1, positions[i]};
    }
    for (int64_t bag = 0; bags.offsets && bag < bags.count; ++bag) {
      const int64_t begin = bags.start(bag), end = bags.start(bag + 1);
      const float factor = bags.mean && end > begin ? 1 / static_cast<float>(end - begin) : 1;
      for (const char* source = grad[bag]; i < count && positions[i] + shift < end; ++i) {
        const float weight = weights ? weights[positions[i] + shift] : 1;
        terms[next[groups[i]]++] = {source, factor * weight, positions[i]};
      }
    }
  }
}

void Groups::find(const Use* uses, int use_count, Share share) {
  uint32_t count = 0, position = 0;
  bool cold = false;
  for (const Use* use = uses; use < uses + use_count; ++use) {
    const auto keep = use->bags.rows.wide ? keep_owned<int64_t> : keep_owned<int32_t>;
    count = keep(use->bags, share, position, rows_, positions_, count);
    position += use->bags.entries();
    cold |= !use->bags.offsets;
  }
  size_ = number_distinct(rows_, count, groups_, slots_);
  sort_terms(uses, count);
  grouped_ = {terms_, starts_, uses->grad.format, cold};
}

}  // namespace opreg::lookup
