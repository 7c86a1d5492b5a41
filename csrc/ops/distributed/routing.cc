// The local half of a sharded lookup: sorting ids by the rank that owns them, and packing tensors
// into one message for each rank. The collectives themselves are in opreg/train/distributed.
#include "core/operator.h"

namespace opreg {
namespace {

constexpr int64_t kMaxRanks = 1 << 20;

struct Routing {
  int64_t ranks, rows;
  bool mean;
};

Routing plan_route(PlanContext& c) {
  const int64_t ranks = c.int_arg("ranks", 1, kMaxRanks), count = c.input(0).size();
  OPREG_CHECK(count <= INT32_MAX, c.input_name(0), " has more than 2^31 ids");
  if (c.has_input(1)) c.expect_rank(1, 1);
  if (c.has_input(2)) c.expect_size(2, count);
  c.set_output(0, DType::Int64, {count});
  c.set_output(1, DType::Int64, {ranks});
  c.defer_output(2, DType::Int32);
  c.set_output(3, DType::Int64, {ranks});
  c.defer_output(4, DType::Int64);
  c.set_output(5, DType::Int64, c.input(0).shape);
  c.set_output(6, DType::Float32, {count});
  return {ranks, c.int_arg("rows", 0), c.bool_arg("mean")};
}

// Turns counts into where each rank's share starts, and returns the total.
int64_t fill_starts(int64_t* starts, const int64_t* counts, int64_t ranks) {
  int64_t total = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) total = (starts[rank] = total) + counts[rank];
  return total;
}

// A counting sort. It is stable, so an owner sees duplicates in the order of the batch.
void run_route(RunContext& c, const Routing& plan) {
  const Indices ids = c.checked_indices(0, plan.rows);
  const Indices lengths = c.has_input(1) ? c.checked_lengths(1, ids.size) : Indices{};
  const int64_t ranks = plan.ranks, bags = c.has_input(1) ? lengths.size : ids.size;
  const bool pooled = c.has_input(1);
  Scratch<int64_t> last_bag(ranks), next_id(ranks), next_part(ranks);
  Scratch<int32_t> owners(ids.size);
  Scratch<int64_t> rows(ids.size);
  for (int64_t i = 0; i < ids.size; ++i) {
    rows[i] = ids[i] / ranks;
    owners[i] = static_cast<int32_t>(ids[i] - rows[i] * ranks);
  }
  // `opens` says that the id is its bag's first for its owner.
  const auto for_each_id = [&](auto visit) {
    std::fill_n(last_bag.data(), ranks, -1);
    for (int64_t bag = 0, i = 0; bag < bags; ++bag) {
      const int64_t length = pooled ? lengths[bag] : 1;
      for (const int64_t end = i + length; i < end; ++i) {
        const bool opens = last_bag[owners[i]] != bag;
        last_bag[owners[i]] = bag;
        visit(i, owners[i], bag, length, opens);
      }
    }
  };

  int64_t *id_counts = c.output<int64_t>(1), *part_counts = c.output<int64_t>(3);
  std::fill_n(id_counts, ranks, 0);
  std::fill_n(part_counts, ranks, 0);
  for_each_id([&](int64_t, int owner, int64_t, int64_t, bool opens) {
    ++id_counts[owner];
    part_counts[owner] += opens;
  });
  fill_starts(next_id.data(), id_counts, ranks);
  const int64_t parts = fill_starts(next_part.data(), part_counts, ranks);

  auto* part_lengths = c.allocate_output(2, {parts}).data<int32_t>();
  auto* part_bags = c.allocate_output(4, {parts}).data<int64_t>();
  int64_t *local_ids = c.output<int64_t>(0), *positions = c.output<int64_t>(5);
  const float* weights = c.input<float>(2);
  float* routed_weights = c.output<float>(6);
  std::fill_n(part_lengths, parts, 0);
  for_each_id([&](int64_t i, int owner, int64_t bag, int64_t length, bool opens) {
    const int64_t at = next_id[owner]++, part = (next_part[owner] += opens) - 1;
    local_ids[at] = rows[i];
    ++part_lengths[part];
    part_bags[part] = bag;
    if (positions) positions[i] = at;
    if (routed_weights) routed_weights[at] = (weights ? weights[i] : 1) / (plan.mean ? length : 1);
  });
}

OPREG_OPERATOR(RouteIds)
    .doc(
        "Sorts the ids of a lookup by the rank that owns them. Id i is row i / ranks on rank "
        "i % ranks. A part is the ids of one bag that go to one rank; none is empty.")
    .input("ids", kIndices, "Rows of the whole table.")
    .optional_input("lengths", kIndices, "The ids in each bag. Without it each id is a bag.")
    .optional_input("weights", DType::Float32, "One for each id.")
    .output("local_ids", "Rows of the shards, sorted by rank and otherwise in order.")
    .output("id_counts", "How many ids go to each rank.")
    .output("part_lengths", "The ids in each part.")
    .output("part_counts", "How many parts go to each rank.")
    .output("part_bags", "The bag of each part.")
    .optional_output("positions", "Where each id is in `local_ids`.")
    .optional_output("local_weights", "The weights, in the order of `local_ids`.")
    .required_arg("ranks", ArgType::Int, "How many ranks share the table.")
    .required_arg("rows", ArgType::Int, "The rows of the whole table.")
    .arg("mean", 0, "Divides each weight by the length of its bag.")
    .plan(plan_route)
    .cpu(run_route)
    .not_differentiable();

// The message for one rank is an int64 row count for each tensor, then each tensor's rows.

int64_t row_bytes(const Tensor& tensor) {
  return tensor.shape().product_from(1) * element_size(tensor.dtype());
}

void plan_pack(PlanContext& c) {
  OPREG_CHECK(c.num_inputs() % 2 == 0, "the inputs must be pairs of a tensor and its counts");
  for (int i = 0; i < c.num_inputs(); i += 2) {
    c.expect_min_rank(i, 1);
    c.expect_rank(i + 1, 1);
    c.expect_same_shape(i + 1, 1);
  }
  c.defer_output(0, DType::UInt8);
  c.set_output(1, DType::Int64, c.input(1).shape);
}

void run_pack(RunContext& c) {
  const int tensors = c.num_inputs() / 2;
  const int64_t ranks = c.input(1).size();
  int64_t total = ranks * tensors * sizeof(int64_t);
  std::vector<const char*> from;
  for (int k = 0; k < tensors; ++k) {
    c.checked_lengths(2 * k + 1, c.input(2 * k).shape()[0]);
    total += c.input(2 * k).bytes();
    from.push_back(static_cast<const char*>(c.input(2 * k).raw()));
  }
  uint8_t* to = c.allocate_output(0, {total}).data<uint8_t>();
  for (int64_t rank = 0; rank < ranks; ++rank) {
    uint8_t* const message = to;
    to += tensors * sizeof(int64_t);
    for (int k = 0; k < tensors; ++k) {
      const int64_t rows = c.indices(2 * k + 1)[rank], bytes = rows * row_bytes(c.input(2 * k));
      std::memcpy(message + k * sizeof rows, &rows, sizeof rows);
      std::copy_n(from[k], bytes, reinterpret_cast<char*>(to));
      from[k] += bytes;
      to += bytes;
    }
    c.output<int64_t>(1)[rank] = to - message;
  }
}

OPREG_OPERATOR(PackByRank)
    .doc("Joins rows of several tensors into one message for each rank, for a single Alltoall.")
    .variadic_input("pairs", kPlain, "Each tensor, then how many of its rows go to each rank.", 2)
    .output("messages", "Bytes.")
    .output("sizes", "The bytes for each rank.")
    .plan(plan_pack)
    .cpu(run_pack)
    .not_differentiable();

void plan_unpack(PlanContext& c) {
  const int tensors = c.num_inputs() - 2;
  OPREG_CHECK(c.num_outputs() == 2 * tensors, "expected ", 2 * tensors, " outputs, got ",
              c.num_outputs());
  for (int k = 0; k < tensors; ++k) {
    c.defer_output(2 * k, c.expect_min_rank(k + 2, 1).dtype);
    c.set_output(2 * k + 1, DType::Int64, c.expect_rank(1, 1).shape);
  }
}

void run_unpack(RunContext& c) {
  const int tensors = c.num_inputs() - 2;
  const int64_t header = tensors * sizeof(int64_t);
  const Indices sizes = c.checked_lengths(1, c.input(0).size());
  Scratch<int64_t> counts(checked_mul(sizes.size, tensors));
  Ints totals(tensors);
  const uint8_t* from = c.input<uint8_t>(0);
  for (int64_t rank = 0; rank < sizes.size; from += sizes[rank++]) {
    OPREG_CHECK(sizes[rank] >= header, "the message from rank ", rank, " is too short");
    std::memcpy(&counts[rank * tensors], from, header);
    int64_t expected = header;
    for (int k = 0; k < tensors; ++k) {
      const int64_t rows = counts[rank * tensors + k];
      OPREG_CHECK(rows >= 0, "the message from rank ", rank, " has a negative count");
      expected = checked_add(expected, checked_mul(rows, row_bytes(c.input(k + 2))));
      totals[k] = checked_add(totals[k], rows);
    }
    OPREG_CHECK(expected == sizes[rank], "the message from rank ", rank, " has ", sizes[rank],
                " bytes, but rows of this rank's types and shapes would take ", expected);
  }

  std::vector<uint8_t*> to;
  for (int k = 0; k < tensors; ++k) {
    Tensor& rows = c.allocate_output(2 * k, c.input(k + 2).shape().with(0, totals[k]));
    to.push_back(static_cast<uint8_t*>(rows.raw()));
  }
  from = c.input<uint8_t>(0);
  for (int64_t rank = 0; rank < sizes.size; ++rank) {
    from += header;
    for (int k = 0; k < tensors; ++k) {
      const int64_t rows = c.output<int64_t>(2 * k + 1)[rank] = counts[rank * tensors + k];
      const int64_t bytes = rows * row_bytes(c.input(k + 2));
      to[k] = std::copy_n(from, bytes, to[k]);
      from += bytes;
    }
  }
}

OPREG_OPERATOR(UnpackByRank)
    .doc(
        "Splits the messages of PackByRank into tensors again, with rows in the order of the "
        "ranks.")
    .input("messages", DType::UInt8, "Bytes.")
    .input("sizes", kIndices, "The bytes from each rank.")
    .variadic_input("like", kPlain, "For each tensor, one with its type and the shape of its rows.")
    .variadic_output("pairs", "Each tensor, then how many of its rows came from each rank.", 2)
    .plan(plan_unpack)
    .cpu(run_unpack)
    .not_differentiable();

}  // namespace
}  // namespace opreg
