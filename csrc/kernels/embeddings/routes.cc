#include "kernels/embeddings/routes.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/embeddings/groups.h"

namespace opreg::lookup {
namespace {

template <class T>
int32_t* put(int32_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
  return to + sizeof value / sizeof *to;
}

// Vectors of several widths share the floats, so a "row" is one float on from the last.
Rows at_any_float(const float* floats, int64_t width) {
  return {const_cast<float*>(floats), RowFormat::Float32, width, sizeof(float)};
}

}  // namespace

void Route::find_distinct(int64_t count) {
  distinct_.resize(count);
  groups_.resize(count);
  for (int64_t i = 0; i < count; ++i) distinct_[i] = bags_.rows[i];
  const Scratch<uint32_t> slots(4 * count + 2);
  distinct_.resize(number_distinct(distinct_.data(), count, groups_.data(), slots.data()));
}

void Route::plan() {
  const Placement place = placement_;
  const int64_t entries = bags_.entries(), both_ways = 2 * width_;
  // Up to this many distinct ids take no more words than the parts of the bags would.
  int64_t most = entries;
  if (bags_.offsets) {
    const int64_t words = entries * (id_words() + (bags_.weights != nullptr)) +
                          bags_.count * place.ranks() * (1 + both_ways);
    most = words / (id_words() + wants_counts_ + both_ways);
  }
  // The first ids usually settle it.
  const int64_t sample = 3 * most;
  if (2 * sample < entries) find_distinct(sample);
  if (static_cast<int64_t>(distinct_.size()) <= most) find_distinct(entries);
  by_parts_ = static_cast<int64_t>(distinct_.size()) > most;

  const Indices sent = by_parts_
                           ? Indices{bags_.rows.data, entries, bags_.rows.wide}
                           : Indices{distinct_.data(), static_cast<int64_t>(distinct_.size())};
  id_counts_.resize(place.ranks());
  int64_t* counts = id_counts_.data();
  for (int64_t i = 0; i < sent.size; ++i) ++counts[place(sent[i]).owner];
}

Route::Words Route::words(int64_t owner) const {
  const int64_t ids = id_counts_[owner];
  const bool has_extras = by_parts_ ? bags_.weights != nullptr : wants_counts_;
  return {ids * id_words(), by_parts_ ? bags_.count : 0, has_extras ? ids : 0};
}

int64_t Route::reply_floats(int64_t owner) const {
  return (by_parts_ ? bags_.count : id_counts_[owner]) * width_;
}

void Route::write_distinct(int32_t* const* messages, const int64_t* reply_starts) {
  const Placement place = placement_;
  const int64_t entries = bags_.entries();
  std::vector<int32_t> repeats(wants_counts_ ? distinct_.size() : 0);
  for (int64_t i = 0; wants_counts_ && i < entries; ++i) ++repeats[groups_[i]];
  std::vector<int64_t> written(place.ranks());
  for (size_t k = 0; k < distinct_.size(); ++k) {
    const auto [owner, row] = place(distinct_[k]);
    const int64_t at = written[owner]++;
    int32_t* ids = messages[owner];
    place.is_narrow() ? put(ids + at, static_cast<int32_t>(row)) : put(ids + 2 * at, row);
    if (wants_counts_) ids[id_counts_[owner] * id_words() + at] = repeats[k];
    distinct_[k] = reply_starts[owner] + at * width_;
  }
  places_.resize(entries);
  for (int64_t i = 0; i < entries; ++i) places_[i] = distinct_[groups_[i]];
  if (bags_.offsets) offsets_.assign(bags_.offsets, bags_.offsets + bags_.count + 1);
  if (const auto* weights = static_cast<const float*>(bags_.weights)) {
    weights_.assign(weights, weights + entries);
  }
}

template <class Id>
void Route::write_parts(int32_t* const* messages) const {
  const Placement place = placement_;
  const Bags bags = bags_;
  const auto* weights = static_cast<const float*>(bags.weights);
  constexpr int64_t kWords = sizeof(Id) / sizeof(int32_t);
  const Scratch<int32_t*> next(place.ranks()), starts(place.ranks()), next_weight(place.ranks());
  for (int64_t owner = 0; owner < place.ranks(); ++owner) {
    next[owner] = messages[owner];
    starts[owner] = next[owner] + id_counts_[owner] * kWords;
    next_weight[owner] = starts[owner] + bags.count;
  }
  for (int64_t bag = 0, i = 0; bag < bags.count; ++bag) {
    for (int64_t owner = 0; owner < place.ranks(); ++owner) {
      starts[owner][bag] = static_cast<int32_t>((next[owner] - messages[owner]) / kWords);
    }
    for (const int64_t end = bags.offsets[bag + 1]; i < end; ++i) {
      const auto [owner, row] = place(bags.rows[i]);
      put(std::exchange(next[owner], next[owner] + kWords), static_cast<Id>(row));
      if (weights) put(next_weight[owner]++, weights[i]);
    }
  }
}

// Each bag becomes its sums from all the owners.
void Route::expect_parts(const int64_t* reply_starts) {
  const int64_t ranks = placement_.ranks(), count = bags_.count;
  offsets_.resize(count + 1);
  places_.resize(count * ranks);
  weights_.resize(bags_.mean ? count * ranks : 0);
  for (int64_t bag = 0; bag < count; ++bag) {
    offsets_[bag + 1] = (bag + 1) * ranks;
    const int64_t length = std::max<int64_t>(bags_.start(bag + 1) - bags_.start(bag), 1);
    for (int64_t owner = 0; owner < ranks; ++owner) {
      places_[bag * ranks + owner] = reply_starts[owner] + bag * width_;
      if (bags_.mean) weights_[bag * ranks + owner] = 1 / static_cast<float>(length);
    }
  }
  bags_.mean = false;
}

void Route::write(int32_t* const* messages, const int64_t* reply_starts) {
  if (by_parts_) {
    placement_.is_narrow() ? write_parts<int32_t>(messages) : write_parts<int64_t>(messages);
    expect_parts(reply_starts);
  } else {
    write_distinct(messages, reply_starts);
  }
  bags_.offsets = bags_.offsets ? offsets_.data() : nullptr;
  bags_.rows = {places_.data(), static_cast<int64_t>(places_.size())};
  bags_.weights = weights_.empty() ? nullptr : weights_.data();
}

Lookup Route::pooling(const Rows& result, const float* replies) const {
  return {result, at_any_float(replies, width_), bags_};
}

void Route::spread(float* replies, const Rows& result_grad, float scale) const {
  const int64_t entries = bags_.entries();
  const Scratch<float> weights(entries);
  for (int64_t i = 0; i < entries; ++i) weights[i] = weights_.empty() ? scale : scale * weights_[i];
  Use use = {bags_, result_grad};
  use.bags.weights = weights.data();
  Groups groups(entries);
  groups.find(&use, 1, {});
  const Scratch<uint32_t> targets(groups.size());
  for (int64_t g = 0; g < groups.size(); ++g) targets[g] = static_cast<uint32_t>(groups.row(g));
  groups.sum(at_any_float(replies, width_), targets.data(), 0, groups.size());
}

}  // namespace opreg::lookup
