#include "kernels/embeddings/summed.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "core/parallel.h"
#include "core/shape.h"

namespace opreg::lookup {
namespace {

constexpr int64_t kWorkPerId = 32;

int64_t ids_of(const SummedGradient& gradient) {
  int64_t count = 0;
  for (const Use& use : gradient.uses) count += use.bags.entries();
  return count;
}

int64_t work_of(const SummedGradient& gradient) {
  return ids_of(gradient) * (gradient.width + kWorkPerId);
}

struct Part {
  SummedGradient& gradient;
  Share share;
  Groups groups;
  uint32_t* ranks;  // For each id of the gradient, how many distinct ones came before it.

  Part(SummedGradient& whole, Share owned, uint32_t* order)
      : gradient(whole), share(owned), groups(ids_of(whole)), ranks(order) {}

  void find() { groups.find(gradient.uses.data(), gradient.uses.size(), share); }

  void sum() const {
    const Scratch<uint32_t> targets(groups.size());
    for (int64_t g = 0; g < groups.size(); ++g) {
      targets[g] = share.parts == 1 ? g : ranks[groups.first_position(g)];
      gradient.ids[targets[g]] = groups.row(g);
    }
    const Rows sums = Rows::packed(gradient.sums, RowFormat::Float32, gradient.width);
    groups.sum(sums, targets.data(), 0, groups.size());
  }
};

// Takes the parts of one gradient, from `first` on.
void rank_ids(const std::deque<Part>& parts, size_t first) {
  uint32_t* ranks = parts[first].ranks;
  const int64_t count = ids_of(parts[first].gradient);
  std::fill_n(ranks, count, 0);
  for (size_t k = first; k < first + parts[first].share.parts; ++k) {
    const Groups& groups = parts[k].groups;
    for (int64_t g = 0; g < groups.size(); ++g) ranks[groups.first_position(g)] = 1;
  }
  std::exclusive_scan(ranks, ranks + count, ranks, 0u);
}

}  // namespace

void sum_gradients(std::vector<SummedGradient>& gradients, void (*allocate)(void*, SummedGradient&),
                   void* context) {
  int64_t total = 1, ids = 0;
  for (const SummedGradient& gradient : gradients) {
    total += work_of(gradient);
    ids += ids_of(gradient);
  }
  const int64_t threads = task_count(total, 4 * grain_for(1));
  const Scratch<uint32_t> ranks(ids);
  std::deque<Part> parts;
  ids = 0;
  for (SummedGradient& gradient : gradients) {
    const uint64_t count = std::max<int64_t>(ceil_div(threads * work_of(gradient), total), 1);
    for (uint64_t k = 0; k < count; ++k) {
      parts.emplace_back(gradient, Share{k, count}, ranks.data() + ids);
    }
    ids += ids_of(gradient);
  }

  parallel_tasks(parts.size(), [&](int64_t k) { parts[k].find(); });
  for (size_t k = 0; k < parts.size(); ++k) {
    const Part& part = parts[k];
    part.gradient.count += part.groups.size();
    if (part.share.part == 0 && part.share.parts > 1) rank_ids(parts, k);
  }
  for (SummedGradient& gradient : gradients) allocate(context, gradient);
  parallel_tasks(parts.size(), [&](int64_t k) { parts[k].sum(); });
}

}  // namespace opreg::lookup
