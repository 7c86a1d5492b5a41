// The gradient of lookups, gathered by the row of the table that each part belongs to, so that
// repeated ids can be summed.
#pragma once

#include "core/memory.h"
#include "kernels/embeddings/lookup.h"

namespace opreg::lookup {

// One lookup in a table, and the gradient of its result: a row for each bag. Weights are float.
struct Use {
  Bags bags;
  Rows grad;
};

// The rows of a table that one of `parts` threads owns. Every thread reads all the ids and keeps
// its own, which needs no sorting, no locks and no memory that grows with the table.
struct Share {
  uint64_t part = 0, parts = 1;
  int shift = 0;  // Runs of 2^shift rows stay together, for rows that may share a cache line.

  OPREG_INLINE bool owns(int64_t row) const {
    return (static_cast<uint64_t>(row >> shift) * 0x9e3779b97f4a7c15u >> 32) * parts >> 32 == part;
  }
};

// One id's part of its row's gradient.
struct Term {
  const char* source;
  float factor;
  uint32_t position;  // Among all the uses' ids.
};

// Group g is the terms from starts[g] up to starts[g + 1], in the order of their ids.
struct GroupedTerms {
  const Term* terms;
  const uint32_t* starts;
  RowFormat format;  // Of the sources.
  bool cold;         // Whether they need prefetching.
};

struct GroupKernels {
  // Sums the groups from `first` up to `last` into float32 rows: group g into row `targets[g]`,
  // or without targets into row `g - first`.
  void (*sum)(const Rows& sums, const uint32_t* targets, const GroupedTerms&, int64_t first,
              int64_t last);
};
OPREG_DECLARE_SIMD(GroupKernels);

// Moves the distinct ones of `rows` to the front, in the order in which they first come, and
// returns their number. `groups` gets the place of each row among them. `slots` is 4 * count + 2 of
// scratch.
uint32_t number_distinct(int64_t* rows, uint32_t count, uint32_t* groups, uint32_t* slots);

// The distinct rows of one share, in the order in which they first come.
class Groups {
 public:
  // Takes memory for so many ids, and refuses 2^30 or more. Any thread may then call `find`.
  explicit Groups(int64_t ids);
  // The uses' gradients have one format.
  void find(const Use* uses, int count, Share share);

  int64_t size() const { return size_; }
  bool has_repeats() const { return starts_[size_] != size_; }
  int64_t row(int64_t group) const { return rows_[group]; }
  int64_t first_position(int64_t group) const { return grouped_.terms[starts_[group]].position; }
  void sum(const Rows& sums, const uint32_t* targets, int64_t first, int64_t last) const {
    simd<GroupKernels>().sum(sums, targets, grouped_, first, last);
  }

 private:
  void sort_terms(const Use* uses, uint32_t count);

  int64_t capacity_, size_ = 0;
  Scratch<char> memory_;
  Term* terms_;
  int64_t* rows_;
  uint32_t *positions_, *groups_, *starts_, *slots_;
  GroupedTerms grouped_ = {};
};

}  // namespace opreg::lookup
