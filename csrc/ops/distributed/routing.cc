// The local half of a sharded lookup: sorting ids by the rank that owns them, and packing tensors
// into one message for each rank. The collectives themselves are in opreg/train/distributed.
#include <numeric>

#include "core/operator.h"

namespace opreg {
namespace {

constexpr int64_t kMaxRanks = 1 << 20;

struct Routing {
  int64_t ranks, rows, first;
  bool mean;
};

Routing plan_route(PlanContext& c) {
  const int64_t ranks = c.int_arg("ranks", 1, kMaxRanks), count = c.input(0).size();
  OPREG_CHECK(count <= INT32_MAX, c.input_name(0), " has more than 2^31 ids");
  OPREG_CHECK(!c.has_input(1) || c.expect_rank(1, 1).size() <= INT32_MAX, c.input_name(1),
              " has more than 2^31 bags");
  if (c.has_input(2)) c.expect_size(2, count);
  c.set_output(0, DType::Int64, {count});
  c.set_output(1, DType::Int64, {ranks});
  c.defer_output(2, DType::Int32);
  c.set_output(3, DType::Int64, {ranks});
  c.defer_output(4, DType::Int64);
  c.set_output(5, DType::Int64, c.input(0).shape);
  c.set_output(6, DType::Float32, {count});
  return {ranks, c.int_arg("rows", 0), c.int_arg("first", 0, ranks - 1), c.bool_arg("mean")};
}

// No loop here or below runs over one bag, because short bags' ends cannot be predicted.
void number_bags(int32_t* bags, Indices lengths, int64_t count) {
  std::fill_n(bags, count, 0);
  for (int64_t bag = 0, start = 0; start < count; start += lengths[bag++]) bags[start] = bag;
  int32_t bag = 0;
  for (int64_t i = 0; i < count; ++i) bags[i] = bag = std::max(bag, bags[i]);
}

// A counting sort. It is stable, so an owner sees duplicates in the order of the batch.
void run_route(RunContext& c, const Routing& plan) {
  const Indices ids = c.checked_indices(0, plan.rows);
  const Indices lengths = c.has_input(1) ? c.checked_lengths(1, ids.size) : Indices{};
  const int64_t ranks = plan.ranks, first = plan.first, count = ids.size;
  const Scratch<int32_t> bags(count), owners(count), sorted_bags(count), part_starts(count + 1);
  const Scratch<int64_t> rows(count), next(ranks);
  c.has_input(1) ? number_bags(bags.data(), lengths, count)
                 : std::iota(bags.data(), bags.data() + count, 0);

  int64_t *id_counts = c.output<int64_t>(1), *part_counts = c.output<int64_t>(3);
  std::fill_n(id_counts, ranks, 0);
  const bool narrow = plan.rows <= UINT32_MAX;  // Dividing is then several times faster.
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids[i];
    const int64_t row =
        narrow ? static_cast<uint32_t>(id) / static_cast<uint32_t>(ranks) : id / ranks;
    int64_t owner = id - row * ranks + first;
    owner -= ranks & -int64_t{owner >= ranks};
    rows[i] = row;
    owners[i] = static_cast<int32_t>(owner);
    ++id_counts[owner];
  }

  int64_t *local_ids = c.output<int64_t>(0), *positions = c.output<int64_t>(5);
  const float* weights = c.input<float>(2);
  float* routed_weights = c.output<float>(6);
  const bool mean = plan.mean && c.has_input(1);
  std::exclusive_scan(id_counts, id_counts + ranks, next.data(), int64_t{0});
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = next[owners[i]]++;
    local_ids[at] = rows[i];
    sorted_bags[at] = bags[i];
    if (positions) positions[i] = at;
    if (routed_weights)
      routed_weights[at] = (weights ? weights[i] : 1) / (mean ? lengths[bags[i]] : 1);
  }

  // A part is a run of one bag among the ids of one rank.
  int64_t parts = 0;
  for (int64_t rank = 0, at = 0; rank < ranks; ++rank) {
    const int64_t before = parts;
    for (int32_t last = -1; at < next[rank]; last = sorted_bags[at++]) {
      part_starts[parts] = static_cast<int32_t>(at);
      parts += sorted_bags[at] != last;
    }
    part_counts[rank] = parts - before;
  }
  part_starts[parts] = static_cast<int32_t>(count);
  auto* part_lengths = c.allocate_output(2, {parts}).data<int32_t>();
  auto* part_bags = c.allocate_output(4, {parts}).data<int64_t>();
  for (int64_t part = 0; part < parts; ++part) {
    part_lengths[part] = part_starts[part + 1] - part_starts[part];
    part_bags[part] = sorted_bags[part_starts[part]];
  }
}

OPREG_OPERATOR(RouteIds)
    .doc(
        "Sorts the ids of a lookup by the rank that owns them. Id i is row i / ranks on rank "
        "(first + i) % ranks. A part is the ids of one bag that go to one rank; none is empty.")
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
    .arg("first", 0, "The rank that owns id 0.")
    .arg("mean", 0, "Divides each weight by the length of its bag.")
    .plan(plan_route)
    .cpu(run_route)
    .not_differentiable();

// The message for another rank is an int64 row count for each tensor, then each tensor's rows. A
// rank's message to itself is empty: its own rows go straight from the inputs to the results.

int64_t row_bytes(const Tensor& tensor) {
  return tensor.shape().product_from(1) * element_size(tensor.dtype());
}

struct Pairs {
  int first, count;  // Of the inputs that are a tensor and its counts.
  int64_t ranks, self;

  const Tensor& rows(const RunContext& c, int k) const { return c.input(first + 2 * k); }
  Indices counts(const RunContext& c, int k) const {
    return c.checked_lengths(first + 2 * k + 1, rows(c, k).shape()[0]);
  }
};

Pairs plan_pairs(PlanContext& c, int first) {
  const int inputs = c.num_inputs() - first;
  OPREG_CHECK(inputs % 2 == 0, "expected pairs of a tensor and its counts, got ", inputs,
              " inputs");
  for (int i = first; i < c.num_inputs(); i += 2) {
    c.expect_min_rank(i, 1);
    c.expect_rank(i + 1, 1);
    c.expect_same_shape(i + 1, 1);
  }
  const int64_t ranks = c.input(1).size();
  return {first, inputs / 2, ranks, c.int_arg("rank", 0, ranks - 1)};
}

Pairs plan_pack(PlanContext& c) {
  c.defer_output(0, DType::UInt8);
  c.set_output(1, DType::Int64, c.input(1).shape);
  return plan_pairs(c, 0);
}

void run_pack(RunContext& c, const Pairs& pairs) {
  const int64_t header = pairs.count * sizeof(int64_t);
  int64_t total = (pairs.ranks - 1) * header;
  std::vector<Indices> counts;
  for (int k = 0; k < pairs.count; ++k) {
    counts.push_back(pairs.counts(c, k));
    total += pairs.rows(c, k).bytes() - counts[k][pairs.self] * row_bytes(pairs.rows(c, k));
  }
  uint8_t* to = c.allocate_output(0, {total}).data<uint8_t>();
  Ints read(pairs.count);
  for (int64_t rank = 0; rank < pairs.ranks; ++rank) {
    uint8_t* const message = to;
    if (rank != pairs.self) to += header;
    for (int k = 0; k < pairs.count; ++k) {
      const int64_t rows = counts[k][rank], bytes = rows * row_bytes(pairs.rows(c, k));
      if (rank != pairs.self) {
        std::memcpy(message + k * sizeof rows, &rows, sizeof rows);
        to = std::copy_n(static_cast<const uint8_t*>(pairs.rows(c, k).raw()) + read[k], bytes, to);
      }
      read[k] += bytes;
    }
    c.output<int64_t>(1)[rank] = to - message;
  }
}

OPREG_OPERATOR(PackByRank)
    .doc("Joins rows of several tensors into one message for each other rank, for one Alltoall.")
    .variadic_input("pairs", kPlain, "Each tensor, then how many of its rows go to each rank.", 2)
    .output("messages", "Bytes.")
    .output("sizes", "The bytes for each rank.")
    .required_arg("rank", ArgType::Int, "This rank, whose rows are left out.")
    .plan(plan_pack)
    .cpu(run_pack)
    .not_differentiable();

Pairs plan_unpack(PlanContext& c) {
  const Pairs pairs = plan_pairs(c, 2);
  OPREG_CHECK(c.num_outputs() == 2 * pairs.count, "expected ", 2 * pairs.count, " outputs, got ",
              c.num_outputs());
  for (int k = 0; k < pairs.count; ++k) {
    c.defer_output(2 * k, c.input(2 * k + 2).dtype);
    c.set_output(2 * k + 1, DType::Int64, {pairs.ranks});
  }
  return pairs;
}

// Reads one message's header into `counts`, and checks it against the message's size.
void read_header(RunContext& c, const Pairs& pairs, const uint8_t* message, int64_t size,
                 int64_t* counts) {
  int64_t expected = pairs.count * sizeof(int64_t);
  OPREG_CHECK(size >= expected, "a message of ", size, " bytes is too short");
  std::memcpy(counts, message, expected);
  for (int k = 0; k < pairs.count; ++k) {
    OPREG_CHECK(counts[k] >= 0, "a message has the negative count ", counts[k]);
    expected = checked_add(expected, checked_mul(counts[k], row_bytes(pairs.rows(c, k))));
  }
  OPREG_CHECK(expected == size, "a message has ", size,
              " bytes, but rows of this rank's types and shapes would take ", expected);
}

void run_unpack(RunContext& c, const Pairs& pairs) {
  const Indices sizes = c.checked_lengths(1, c.input(0).size());
  OPREG_CHECK(sizes[pairs.self] == 0, "the message from this rank to itself must be empty");
  Scratch<int64_t> counts(checked_mul(pairs.ranks, pairs.count));
  const uint8_t* from = c.input<uint8_t>(0);
  for (int64_t rank = 0; rank < pairs.ranks; from += sizes[rank++]) {
    if (rank != pairs.self) read_header(c, pairs, from, sizes[rank], &counts[rank * pairs.count]);
  }
  std::vector<const uint8_t*> own;
  std::vector<Shape> shapes;
  for (int k = 0; k < pairs.count; ++k) {
    const Indices sent = pairs.counts(c, k);
    const Tensor& rows = pairs.rows(c, k);
    int64_t before = 0, total = 0;
    counts[pairs.self * pairs.count + k] = sent[pairs.self];
    for (int64_t rank = 0; rank < pairs.ranks; ++rank) {
      before += rank < pairs.self ? sent[rank] : 0;
      total = checked_add(total, counts[rank * pairs.count + k]);
    }
    own.push_back(static_cast<const uint8_t*>(rows.raw()) + before * row_bytes(rows));
    shapes.push_back(rows.shape().with(0, total));
  }

  std::vector<uint8_t*> to;
  for (int k = 0; k < pairs.count; ++k) {
    to.push_back(static_cast<uint8_t*>(c.allocate_output(2 * k, shapes[k]).raw()));
  }
  from = c.input<uint8_t>(0);
  for (int64_t rank = 0; rank < pairs.ranks; ++rank) {
    if (rank != pairs.self) from += pairs.count * sizeof(int64_t);
    for (int k = 0; k < pairs.count; ++k) {
      const int64_t rows = c.output<int64_t>(2 * k + 1)[rank] = counts[rank * pairs.count + k];
      const int64_t bytes = rows * row_bytes(pairs.rows(c, k));
      to[k] = std::copy_n(rank == pairs.self ? own[k] : from, bytes, to[k]);
      if (rank != pairs.self) from += bytes;
    }
  }
}

OPREG_OPERATOR(UnpackByRank)
    .doc(
        "Splits the messages of PackByRank into tensors again, with rows in the order of the "
        "ranks.")
    .input("messages", DType::UInt8, "Bytes.")
    .input("sizes", kIndices, "The bytes from each rank.")
    .variadic_input("own", kPlain, "The inputs of this rank's PackByRank.", 2)
    .variadic_output("pairs", "Each tensor, then how many of its rows came from each rank.", 2)
    .required_arg("rank", ArgType::Int, "This rank.")
    .plan(plan_unpack)
    .cpu(run_unpack)
    .not_differentiable();

}  // namespace
}  // namespace opreg
