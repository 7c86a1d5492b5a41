#include "kernels/optimizers/walk.h"

#include <algorithm>

#include "core/parallel.h"
#include "core/tuning.h"

namespace opreg::optimizers {
namespace {

using lookup::Share;

constexpr int kBatchSize = 512;
constexpr int64_t kDenseBlock = 1024;

void walk_dense(const Walk& walk, int64_t begin, int64_t end, BatchCall call, const void* body) {
  Visit visits[kBatchSize];
  const int64_t whole = std::min(end, walk.count - (walk.last_width != walk.width));
  for (int64_t row = begin; row < end;) {
    const bool last = row == whole;
    const int count = last ? 1 : static_cast<int>(std::min<int64_t>(kBatchSize, whole - row));
    for (int v = 0; v < count; ++v, ++row)
      visits[v] = {row, row, row, walk.scale, walk.weight_decay};
    call(body, {visits, count, last ? walk.last_width : walk.width, walk.grad});
  }
}

void decay_by_count(const Walk& walk, Visit* visits, int count) {
  if (!walk.counts) return;
  for (int v = 0; v < count; ++v) {
    const double seen = walk.counts[visits[v].row];
    if (seen > 0) visits[v].weight_decay *= walk.halflife / seen;
  }
}

template <class Index>
void walk_in_order(const Walk& walk, Share share, BatchCall call, const void* body) {
  const lookup::Bags bags = walk.bags;
  const auto* indices = static_cast<const Index*>(bags.rows.data);
  const auto* weights = static_cast<const float*>(bags.weights);
  const bool pooled = bags.offsets;
  const float weight_decay = walk.weight_decay;
  Visit visits[kBatchSize];
  int count = 0;
  const auto flush = [&] {
    for (int v = 0; weights && v < count; ++v) visits[v].scale *= weights[visits[v].position];
    decay_by_count(walk, visits, count);
    call(body, {visits, count, walk.width, walk.grad, true, !pooled, pooled});
    count = 0;
  };
  for (int64_t bag = 0, i = 0; i < walk.count; ++bag) {
    const int64_t end = pooled ? bags.offsets[bag + 1] : walk.count;
    const float scale = bags.mean && end > i ? walk.scale / (end - i) : walk.scale;
    for (; i < end; ++i) {
      const int64_t row = indices[i];
      visits[count] = {row, pooled ? bag : i, i, scale, weight_decay};
      count += share.owns(row);  // A branch here could not be predicted.
      if (count == kBatchSize) flush();
    }
  }
  if (count > 0) flush();
}

void walk_sparse(const Walk& walk, Share share, BatchCall call, const void* body) {
  (walk.bags.rows.wide ? walk_in_order<int64_t> : walk_in_order<int32_t>)(walk, share, call, body);
}

// Each row's gradient is summed just before its update, so no sum leaves the cache.
void walk_summed(const Walk& walk, Share share, BatchCall call, const void* body) {
  const lookup::Use use = {walk.bags, walk.grad};
  lookup::Groups groups(walk.count);
  groups.find(walk.uses ? walk.uses : &use, walk.use_count, share);
  // Summing would only copy these, bit for bit.
  const bool plain = walk.use_count == 1 && !use.bags.weights && !use.bags.mean &&
                     use.grad.format == RowFormat::Float32;
  if (plain && !groups.has_repeats()) return walk_sparse(walk, share, call, body);

  const int64_t most = std::clamp<int64_t>(tuning::kSummedFloats / walk.width, 1, kBatchSize);
  const Scratch<float> memory(most * walk.width);
  const Rows sums = Rows::packed(memory.data(), RowFormat::Float32, walk.width);
  Visit visits[kBatchSize];
  for (int64_t first = 0; first < groups.size(); first += most) {
    const auto count = static_cast<int>(std::min(most, groups.size() - first));
    groups.sum(sums, nullptr, first, first + count);
    for (int v = 0; v < count; ++v) {
      const int64_t g = first + v;
      visits[v] = {groups.row(g), v, groups.first_position(g), walk.scale, walk.weight_decay};
    }
    decay_by_count(walk, visits, count);
    call(body, {visits, count, walk.width, sums, true, false, use.bags.offsets != nullptr});
  }
}

}  // namespace

Walk Walk::over_elements(int64_t size) {
  Walk walk = over_rows(ceil_div(size, kDenseBlock), kDenseBlock);
  if (size % kDenseBlock != 0) walk.last_width = size % kDenseBlock;
  return walk;
}

Walk Walk::over_rows(int64_t count, int64_t width) {
  Walk walk;
  walk.count = count;
  walk.width = walk.last_width = width;
  return walk;
}

Walk Walk::over_indices(Indices indices, int64_t width) {
  Walk walk = over_rows(indices.size, width);
  walk.sparse = true;
  walk.bags.count = indices.size;
  walk.bags.rows = indices;
  return walk;
}

Walk Walk::over_uses(const lookup::Use* uses, int count) {
  Walk walk = over_rows(0, uses->grad.width);
  for (int k = 0; k < count; ++k) walk.count += uses[k].bags.entries();
  walk.sparse = walk.summed = true;
  walk.bags = uses->bags;
  walk.grad = uses->grad;
  walk.uses = uses;
  walk.use_count = count;
  return walk;
}

void walk_part(const Walk& walk, int64_t part, int64_t parts, BatchCall call, const void* body) {
  if (walk.count == 0 || walk.width == 0) return;
  if (!walk.sparse) {
    return walk_dense(walk, walk.count * part / parts, walk.count * (part + 1) / parts, call, body);
  }
  const int shift = walk.row_state || walk.width % 16 != 0 ? 4 : 0;
  const Share share = {static_cast<uint64_t>(part), static_cast<uint64_t>(parts), shift};
  (walk.summed ? walk_summed : walk_sparse)(walk, share, call, body);
}

void run_batches(const Walk& walk, BatchCall call, const void* body) {
  if (walk.count == 0) return;
  const int64_t parts = task_count(walk.count, grain_for(walk.work() / walk.count));
  parallel_tasks(parts, [&](int64_t part) { walk_part(walk, part, parts, call, body); });
}

Totals total_products(const Walk& walk, const Rows& param) {
  Totals totals;
  if (walk.width == 0) return totals;
  const Scratch<Products> rows(walk.count);
  if (walk.summed) std::fill_n(rows.data(), walk.count, Products{});  // Repeats are not visited.
  for_each_batch(
      walk, [&](const Batch& batch) { simd<ProductKernel>().measure(rows.data(), param, batch); });
  for (int64_t i = 0; i < walk.count; ++i) {
    totals.param_param += rows[i].param_param;
    totals.param_grad += rows[i].param_grad;
    totals.grad_grad += rows[i].grad_grad;
  }
  return totals;
}

}  // namespace opreg::optimizers
