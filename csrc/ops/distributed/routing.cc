// Sorting the ids of a sharded lookup by the rank that owns them.
#include <numeric>

#include "core/operator.h"
#include "kernels/embeddings/placement.h"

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
  c.set_output(5, DType::Float32, {count});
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
  const int64_t ranks = plan.ranks, count = ids.size;
  const Scratch<int32_t> bags(count), owners(count), sorted_bags(count), part_starts(count + 1);
  const Scratch<int64_t> rows(count), next(ranks);
  c.has_input(1) ? number_bags(bags.data(), lengths, count)
                 : std::iota(bags.data(), bags.data() + count, 0);

  int64_t *id_counts = c.output<int64_t>(1), *part_counts = c.output<int64_t>(3);
  std::fill_n(id_counts, ranks, 0);
  const lookup::Placement place(ranks, plan.first, plan.rows);
  for (int64_t i = 0; i < count; ++i) {
    const auto [owner, row] = place(ids[i]);
    rows[i] = row;
    owners[i] = static_cast<int32_t>(owner);
    ++id_counts[owner];
  }

  int64_t* local_ids = c.output<int64_t>(0);
  const float* weights = c.input<float>(2);
  float* routed_weights = c.output<float>(5);
  const bool mean = plan.mean && c.has_input(1);
  std::exclusive_scan(id_counts, id_counts + ranks, next.data(), int64_t{0});
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = next[owners[i]]++;
    local_ids[at] = rows[i];
    sorted_bags[at] = bags[i];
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
    .optional_output("local_weights", "The weights, in the order of `local_ids`.")
    .required_arg("ranks", ArgType::Int, "How many ranks share the table.")
    .required_arg("rows", ArgType::Int, "The rows of the whole table.")
    .arg("first", 0, "The rank that owns id 0.")
    .arg("mean", 0, "Divides each weight by the length of its bag.")
    .plan(plan_route)
    .cpu(run_route)
    .not_differentiable();

}  // namespace
}  // namespace opreg
