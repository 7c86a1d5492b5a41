// Deals a step's rows out to threads.
#pragma once

#include "kernels/embeddings/groups.h"
#include "kernels/optimizers/batch.h"

namespace opreg::optimizers {

// Which rows a step visits, and with which gradient. Ids and offsets have been checked.
struct Walk {
  int64_t count = 0, width = 0;
  int64_t last_width = 0;  // Of a dense walk's last row, which may be short.
  Rows grad;

  bool sparse = false;
  lookup::Bags bags;    // Of a sparse walk. Each has one row of the gradient; weights are float.
  bool summed = false;  // Whether a repeated row is visited once, with the sum of its gradients.

  // A summed walk may cover several lookups. `bags` and `grad` are then the first one's.
  const lookup::Use* uses = nullptr;
  int use_count = 1;

  float scale = 1, weight_decay = 0;
  // Weight decay is multiplied by `halflife / counts[row]`, where that count is positive.
  const double* counts = nullptr;
  double halflife = 0;

  bool row_state = false;

  // All of `size` elements, in blocks that do not depend on the number of threads.
  static Walk over_elements(int64_t size);
  static Walk over_rows(int64_t count, int64_t width);
  static Walk over_indices(Indices indices, int64_t width);
  static Walk over_uses(const lookup::Use* uses, int count);

  // About how many passes over one float the whole walk costs.
  int64_t work() const { return count * (4 * width + (sparse ? 128 : 0)); }
};

using BatchCall = void (*)(const void* body, const Batch&);
// One of `parts` parts, on this thread. All the visits to one row come in order, in one part.
void walk_part(const Walk& walk, int64_t part, int64_t parts, BatchCall call, const void* body);
void run_batches(const Walk& walk, BatchCall call, const void* body);

// Calls `body(batch)` for all the parts, on several threads.
template <class Body>
void for_each_batch(const Walk& walk, const Body& body) {
  run_batches(
      walk, [](const void* f, const Batch& batch) { (*static_cast<const Body*>(f))(batch); },
      &body);
}

// The Products of the walk's rows, added up in an order that does not depend on threads.
struct Totals {
  double param_param = 0, param_grad = 0, grad_grad = 0;
};
Totals total_products(const Walk& walk, const Rows& param);

}  // namespace opreg::optimizers
