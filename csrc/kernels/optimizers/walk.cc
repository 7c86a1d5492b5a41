#include "kernels/optimizers/walk.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"

namespace opreg::optimizers {
namespace {

using Call = void (*)(const void*, const Batch&);

constexpr int kBatchSize = 512;
constexpr int64_t kDenseBlock = 1024;

void walk_dense(const Walk& walk, int64_t begin, int64_t end, Call call, const void* body) {
  Visit visits[kBatchSize];
  const int64_t whole = std::min(end, walk.count - (walk.last_width != walk.width));
  for (int64_t row = begin; row < end;) {
    const bool last = row == whole;
    const int count = last ? 1 : static_cast<int>(std::min<int64_t>(kBatchSize, whole - row));
    for (int v = 0; v < count; ++v, ++row)
      visits[v] = {row, row, row, walk.scale, walk.weight_decay};
    call(body, {visits, count, last ? walk.last_width : walk.width, false, false});
  }
}

// Fills in what only some walks have, for the visits that this thread keeps.
void finish_visits(const Walk& walk, Visit* visits, int count) {
  if (walk.weights) {
    for (int v = 0; v < count; ++v) visits[v].scale *= walk.weights[visits[v].position];
  }
  if (walk.counts) {
    for (int v = 0; v < count; ++v) {
      const double seen = walk.counts[visits[v].row];
      if (seen > 0) visits[v].weight_decay *= walk.halflife / seen;
    }
  }
}

// Every thread reads all the indices and keeps the rows that hash to it, which orders duplicates
// with no sorting, no locks and no memory that grows with the table.
template <class Index>
void walk_sparse(const Walk& walk, uint64_t task, uint64_t tasks, Call call, const void* body) {
  const auto* indices = static_cast<const Index*>(walk.indices.data);
  // Rows that may share a cache line have one owner.
  const int shift = walk.row_state || walk.width % 16 != 0 ? 4 : 0;
  const bool pooled = walk.pooled;
  const float weight_decay = walk.weight_decay;
  Visit visits[kBatchSize];
  int count = 0;
  const auto flush = [&] {
    finish_visits(walk, visits, count);
    call(body, {visits, count, walk.width, true, pooled});
    count = 0;
  };
  for (int64_t bag = 0, i = 0; i < walk.count; ++bag) {
    const int64_t length = pooled ? walk.lengths[bag] : walk.count;
    const float scale = walk.mean && length > 0 ? walk.scale / length : walk.scale;
    for (const int64_t end = i + length; i < end; ++i) {
      const int64_t row = indices[i];
      const uint64_t hash = static_cast<uint64_t>(row >> shift) * 0x9e3779b97f4a7c15u >> 32;
      visits[count] = {row, pooled ? bag : i, i, scale, weight_decay};
      count += hash * tasks >> 32 == task;  // A branch here could not be predicted.
      if (count == kBatchSize) flush();
    }
  }
  if (count > 0) flush();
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
  walk.indices = indices;
  return walk;
}

void run_batches(const Walk& walk, Call call, const void* body) {
  if (walk.count == 0 || walk.width == 0) return;
  if (!walk.sparse) {
    return parallel_for(walk.count, grain_for(4 * walk.width), [&](int64_t begin, int64_t end) {
      walk_dense(walk, begin, end, call, body);
    });
  }
  const int64_t tasks = task_count(walk.count, grain_for(4 * walk.width + 128));
  parallel_tasks(tasks, [&](int64_t task) {
    (walk.indices.wide ? walk_sparse<int64_t> : walk_sparse<int32_t>)(walk, task, tasks, call,
                                                                      body);
  });
}

Totals total_products(const Walk& walk, const Tables& tables) {
  Totals totals;
  if (walk.width == 0) return totals;
  const Scratch<Products> rows(walk.count);
  for_each_batch(
      walk, [&](const Batch& batch) { simd<ProductKernel>().measure(rows.data(), tables, batch); });
  for (int64_t i = 0; i < walk.count; ++i) {
    totals.param_param += rows[i].param_param;
    totals.param_grad += rows[i].param_grad;
    totals.grad_grad += rows[i].grad_grad;
  }
  return totals;
}

}  // namespace opreg::optimizers
