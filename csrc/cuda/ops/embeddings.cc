// Gather, and the sums and means over bags with their gradients.
#include "cuda/kernels/rows.h"
#include "cuda/ops/inputs.h"
#include "ops/embeddings/segments.h"
#include "ops/embeddings/slices.h"

namespace opreg::cuda {
namespace {

void run_gather(RunContext& c, const Slices& slices) {
  if (slices.picks == 0) return;
  check_indices(c, 1, slices.rows, slices.wrap);
  RowSelection in_bytes = slices;
  in_bytes.width *= element_size(c.input(0).dtype());
  gather(cuda_stream(c).queue(), c.output(0).raw(), c.input(0).raw(), c.indices(1), in_bytes);
}

bool accepts_bags(const PlanContext& c, const void*) {
  const segments::Layout layout(c);
  for (const int i : {layout.data, layout.weights, layout.dy}) {
    if (i >= 0 && c.input(i).dtype == DType::Float64) return false;
  }
  return c.input(layout.groups).size() <= kMaxCount;
}

Array array_at(const RunContext& c, int i) { return i < 0 ? Array{} : array_of(c.input(i)); }

void run_sum(RunContext& c) {
  const segments::Layout layout(c);
  const Shape& data = c.input(layout.data).shape();
  const Indices rows = layout.sparse ? c.indices(layout.indices) : Indices{};
  const int64_t entries = layout.sparse ? rows.size : data[0];
  if (layout.sparse) check_indices(c, layout.indices, data[0]);
  const auto offsets = checked_offsets(c, layout.groups, entries);
  sum_bags(cuda_stream(c).queue(), array_of(c.output(0)), array_at(c, layout.data),
           {c.input(layout.groups).size(), entries, data.product_from(1), offsets.get(), rows,
            array_at(c, layout.weights), layout.mean});
}

void run_spread(RunContext& c) {
  const segments::Layout layout(c);
  const Shape& dy = c.input(layout.dy).shape();
  if (!c.output(0).defined()) {  // Only the lengths tell its shape.
    fetch_input(c, layout.groups);
    c.allocate_output(0, dy.with(0, segments::total_length(c, layout.groups)));
  }
  const int64_t entries = c.output(0).shape()[0];
  const auto offsets = checked_offsets(c, layout.groups, entries);
  if (c.output(0).size() == 0) return;
  CudaStream& stream = cuda_stream(c);
  const auto bags = bag_of_each_entry(stream, offsets.get(), dy[0], entries);
  spread_bags(stream.queue(), array_of(c.output(0)), array_at(c, layout.dy),
              {dy[0],
               entries,
               dy.product_from(1),
               offsets.get(),
               {},
               array_at(c, layout.weights),
               layout.mean},
              bags.get());
}

OPREG_DECLARATIONS_(attach_embeddings) {
  attach("Gather", run_gather);
  attach("BatchGather", run_gather);

  // Gradients read only the shape of INDICES.
  const Placement forward = only_if(accepts_bags, {"LENGTHS"});
  const Placement backward = only_if(accepts_bags, {"LENGTHS", "INDICES"});
  for (const std::string family : {"Lengths", "SparseLengths"}) {
    for (const std::string reducer : {"Sum", "Mean", "WeightedSum"}) {
      attach(family + reducer, run_sum, forward);
      attach(family + reducer + "Gradient", run_spread, backward);
      if (family == "Lengths" && reducer == "WeightedSum") continue;
      attach(family + "IndicesInGradient" + reducer + "Gradient", run_spread, backward);
    }
  }
}

}  // namespace
}  // namespace opreg::cuda
