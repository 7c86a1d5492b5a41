// Deals a step's rows out to threads.
#pragma once

#include "core/indices.h"
#include "kernels/optimizers/batch.h"

namespace opreg::optimizers {

// Which rows a step visits, and with which gradient. Indices and lengths have been checked.
struct Walk {
  int64_t count = 0, width = 0;
  int64_t last_width = 0;  // Of a dense walk's last row, which may be short.
  bool sparse = false;
  Indices indices;

  // Each row of the gradient serves one bag of indices.
  bool pooled = false, mean = false;
  Indices lengths;
  const float* weights = nullptr;

  float scale = 1, weight_decay = 0;
  // Weight decay is multiplied by `halflife / counts[row]`, where that count is positive.
  const double* counts = nullptr;
  double halflife = 0;

  bool row_state = false;

  // All of `size` elements, in blocks that do not depend on the number of threads.
  static Walk over_elements(int64_t size);
  static Walk over_rows(int64_t count, int64_t width);
  static Walk over_indices(Indices indices, int64_t width);
};

void run_batches(const Walk& walk, void (*call)(const void* body, const Batch&), const void* body);

// Calls `body(batch)` on several threads. All the visits to one row come in order, on one thread.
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
Totals total_products(const Walk& walk, const Tables& tables);

}  // namespace opreg::optimizers
