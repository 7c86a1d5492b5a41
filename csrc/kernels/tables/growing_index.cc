#include "kernels/tables/growing_index.h"

#include <algorithm>

namespace opreg::tables {
namespace {

constexpr int64_t kAhead = IdMap::kAhead;

}  // namespace

GrowingIndex::GrowingIndex(int64_t admit_after, int64_t max_rows)
    : admit_after(admit_after), max_rows(max_rows) {
  OPREG_CHECK(admit_after >= 1 && admit_after <= Sightings::kMaxCount,
              "admit_after must be from 1 to ", Sightings::kMaxCount, ", got ", admit_after);
  OPREG_CHECK(max_rows >= 1 && max_rows <= IdMap::kMaxSize, "max_rows must be from 1 to ",
              IdMap::kMaxSize, ", got ", max_rows);
}

std::vector<GrowingIndex::Fresh> GrowingIndex::admit(Indices ids, int32_t* slots, uint64_t needed) {
  const int64_t missing = map_.find(ids, slots, ++clock_);
  if (missing == 0) return {};
  if (const int64_t room = max_rows - map_.size(); missing > room) {
    make_room(count_admissions(ids, slots) - room, std::min(needed, clock_));
  }
  std::vector<Fresh> fresh;
  try {
    for (int64_t k = 0; k < ids.size; ++k) {
      if (k + kAhead < ids.size && slots[k + kAhead] == 0) {
        map_.prefetch(ids[k + kAhead]);
        sightings_.prefetch(ids[k + kAhead]);
      }
      if (slots[k] != 0 || (slots[k] = map_.find(ids[k])) != 0) continue;
      if (admit_after > 1 && !sightings_.add(ids[k], admit_after)) continue;
      if (map_.size() == max_rows) continue;  // Two ids shared a count.
      Fresh& row = fresh.emplace_back(Fresh{0, ids[k]});
      row.slot = slots[k] = map_.insert(row.id, clock_);
    }
  } catch (...) {
    forget(fresh.data(), fresh.size());
    throw;
  }
  // An id reads the same row wherever it stands in the batch.
  if (admit_after > 1 && !fresh.empty()) map_.find(ids, slots);
  return fresh;
}

int64_t GrowingIndex::count_admissions(Indices ids, const int32_t* slots) const {
  std::vector<int64_t> unknown;
  for (int64_t k = 0; k < ids.size; ++k) {
    if (slots[k] == 0) unknown.push_back(ids[k]);
  }
  std::sort(unknown.begin(), unknown.end());
  int64_t count = 0;
  for (auto first = unknown.begin(), last = first; first != unknown.end(); first = last) {
    while (last != unknown.end() && *last == *first) ++last;
    count += last - first + sightings_.count(*first) >= admit_after;
  }
  return count;
}

// One pass over the stamps lists a share of the rows, and so pays for many evictions.
void GrowingIndex::list_oldest(int64_t count, uint64_t needed) {
  oldest_ = {};
  oldest_.reserve(std::min(2 * count, map_.size()));
  Aged bound = {needed, 0};
  for (int32_t slot = 1; slot < map_.end(); ++slot) {
    const Aged row = {map_[slot].stamp, slot};
    if (row.stamp == 0 || !(row < bound)) continue;
    oldest_.push_back(row);
    if (static_cast<int64_t>(oldest_.size()) < 2 * count) continue;
    std::nth_element(oldest_.begin(), oldest_.begin() + count, oldest_.end());
    bound = oldest_[count];
    oldest_.resize(count);
  }
  std::sort(oldest_.rbegin(), oldest_.rend());
}

void GrowingIndex::make_room(int64_t rows, uint64_t needed) {
  if (rows <= 0) return;
  const auto is_idle = [&](Aged row) {
    return map_[row.slot].stamp == row.stamp && row.stamp < needed;
  };
  int64_t found = 0;
  for (auto row = oldest_.rbegin(); row != oldest_.rend() && found < rows; ++row) {
    found += is_idle(*row);
  }
  if (found < rows) {
    list_oldest(std::max(rows, map_.size() / 32), needed);
    found = oldest_.size();
  }
  OPREG_CHECK(found >= rows, "this step needs ", max_rows + rows - found,
              " rows at once, and max_rows is ", max_rows);
  for (; rows > 0; oldest_.pop_back()) {
    if (!is_idle(oldest_.back())) continue;
    drop(oldest_.back().slot);
    --rows;
  }
}

void GrowingIndex::drop(int32_t slot) {
  newest_evicted_ = std::max(newest_evicted_, map_[slot].stamp);
  map_.erase(slot);
}

int64_t GrowingIndex::evict(int64_t idle_steps, uint64_t needed) {
  OPREG_CHECK(idle_steps >= 0, "idle_steps must not be negative, got ", idle_steps);
  const int64_t steps = (clock_ >> kLookupBits) + in_step(), before = map_.size();
  needed = std::min<uint64_t>(needed, std::max<int64_t>(steps - idle_steps, 0) << kLookupBits);
  for (int32_t slot = 1; slot < map_.end(); ++slot) {
    if (map_[slot].stamp != 0 && map_[slot].stamp < needed) drop(slot);
  }
  return before - map_.size();
}

void GrowingIndex::forget(const Fresh* rows, int64_t count) {
  for (const Fresh* row = rows; row < rows + count; ++row) {
    if (const int32_t slot = map_.find(row->id)) map_.erase(slot);
  }
}

GrowingIndex::Saved GrowingIndex::save() const {
  const auto& counts = sightings_.entries();
  const int64_t buckets = counts.size() / Sightings::kWays;
  Saved saved = {{DType::Int64, {map_.end()}},
                 {DType::Int64, {map_.end()}},
                 {DType::Int64, {buckets, Sightings::kWays}},
                 clock_};
  int64_t *ids = saved.ids.data<int64_t>(), *stamps = saved.stamps.data<int64_t>();
  for (int64_t slot = 0; slot < map_.end(); ++slot) {
    ids[slot] = map_[slot].id, stamps[slot] = map_[slot].stamp;
  }
  std::copy(counts.begin(), counts.end(), saved.counts.data<int64_t>());
  return saved;
}

void GrowingIndex::load(const Saved& saved) {
  const int64_t end = saved.ids.size();
  const int64_t *ids = saved.ids.data<int64_t>(), *stamps = saved.stamps.data<int64_t>();
  OPREG_CHECK(end > 0 && saved.stamps.size() == end && stamps[0] == 0 && saved.clock >> 62 == 0,
              "the index is damaged");
  IdMap map;
  for (int64_t slot = 1; slot < end; ++slot) {
    const uint64_t stamp = stamps[slot];
    OPREG_CHECK(stamp <= saved.clock, "the index is damaged");
    if (slot + kAhead < end) map.prefetch(ids[slot + kAhead]);
    map.append({ids[slot], stamp});
  }
  OPREG_CHECK(map.size() <= max_rows, "cannot load ", map.size(), " rows, since max_rows is ",
              max_rows);
  const int64_t* counts = saved.counts.data<int64_t>();
  sightings_ = Sightings({counts, counts + saved.counts.size()});
  map_ = std::move(map);
  oldest_ = {};
  clock_ = saved.clock, newest_evicted_ = 0;
}

}  // namespace opreg::tables
