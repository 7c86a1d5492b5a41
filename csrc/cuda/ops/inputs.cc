#include "cuda/ops/inputs.h"

#include "cuda/kernels/rows.h"
#include "ops/embeddings/segments.h"
#include "ops/embeddings/slices.h"

namespace opreg::cuda {

void check_indices(RunContext& c, int i, int64_t limit, bool wrap, Pairs pairs) {
  if (c.input(i).size() == 0) return;
  CudaStream& stream = cuda_stream(c);
  const auto flag = stream.scratch<uint32_t>(1);
  runtime::clear(stream.queue(), flag.get(), sizeof(uint32_t));
  scan_indices(stream.queue(), flag.get(), pairs, c.indices(i), wrap ? -limit : 0, limit);
  uint32_t found = 0;
  stream.transfer(&found, flag.get(), sizeof found);
  if (!found) return;
  fetch_input(c, i);
  resolved_indices(c, i, limit, wrap);
  OPREG_FAIL(c.input_name(i), " changed while the operator ran");
}

SortedIndices::SortedIndices(RunContext& c, int i, int64_t limit) {
  const int64_t count = c.input(i).size();
  if (count == 0) return;
  CudaStream& stream = cuda_stream(c);
  const auto unsorted = stream.scratch<uint32_t>(2 * count);
  const Pairs given = {unsorted.get(), unsorted.get() + count};
  check_indices(c, i, limit, false, given);

  int bits = 1;
  while (int64_t{1} << bits < limit) ++bits;
  memory = stream.scratch<uint32_t>(2 * count);
  pairs = {memory.get(), memory.get() + count};
  const size_t bytes = runtime::sort_space(stream.queue(), count, bits);
  const auto space = stream.scratch<char>(bytes);
  runtime::sort(stream.queue(), pairs, given, count, bits, space.get(), bytes);
}

// On the host, which has to wait for the check anyway. There are far fewer lengths than indices.
std::shared_ptr<int64_t> checked_offsets(RunContext& c, int i, int64_t entries) {
  fetch_input(c, i);
  const Indices lengths = c.checked_lengths(i, entries);
  const Scratch<int64_t> totals(lengths.size + 1);
  segments::accumulate_lengths(totals.data(), lengths);
  CudaStream& stream = cuda_stream(c);
  auto offsets = stream.scratch<int64_t>(lengths.size + 1);
  stream.transfer(offsets.get(), totals.data(), (lengths.size + 1) * sizeof(int64_t));
  return offsets;
}

std::shared_ptr<uint32_t> bag_of_each_entry(CudaStream& stream, const int64_t* offsets,
                                            int64_t count, int64_t entries) {
  auto bags = stream.scratch<uint32_t>(entries);
  find_bags(stream.queue(), bags.get(), entries, offsets, count);
  return bags;
}

}  // namespace opreg::cuda
