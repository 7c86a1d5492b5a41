// Packing rows of many tensors into one message for each rank, and reading those that arrive. The
// collectives that carry them are in opreg/train/distributed.
//
// The message for another rank is an int64 row count for each tensor, then each tensor's rows. A
// rank's message to itself is empty: its own rows go straight from the inputs to the results.
#include <cstring>
#include <optional>
#include <utility>

#include "core/operator.h"
#include "kernels/movement/gather_scatter.h"

namespace opreg {
namespace {

// What the inputs say of each tensor, after its rows and how many go to each rank.
enum class Bags {
  None,      // Nothing more.
  Sent,      // The bag of each row to send, and something of the bags' shape. A bag has one row.
  Received,  // The same for the rows that arrive.
};

// The inputs, from `first` on, are `count` groups that each begin with a tensor.
struct Groups {
  int first, count;
  Bags bags;
  int64_t ranks, self;
  std::vector<Shape> row_shapes;
  Ints row_bytes;

  int input(int k, int member) const { return first + k * (bags == Bags::None ? 2 : 4) + member; }
  int64_t header_bytes() const { return count * sizeof(int64_t); }
};

Groups plan_groups(PlanContext& c, int first, Bags bags) {
  const int inputs = c.num_inputs() - first, members = bags == Bags::None ? 2 : 4;
  OPREG_CHECK(inputs % members == 0, "expected ", members, " inputs for each tensor, got ", inputs);
  const int64_t ranks = c.expect_rank(first + 1, 1).size();
  if (first > 0) c.expect_shape(1, {ranks});  // The sizes of the messages.
  Groups groups{first, inputs / members, bags, ranks, c.int_arg("rank", 0, ranks - 1), {}, {}};
  for (int k = 0; k < groups.count; ++k) {
    const int at = groups.input(k, 0);
    c.expect_shape(at + 1, {ranks});
    if (bags != Bags::None) c.expect_rank(at + 2, 1);
    const int leading = bags == Bags::Sent ? c.input(at + 3).shape.rank() : 1;
    const TensorInfo& tensor = c.expect_min_rank(at, leading);
    const Shape row = tensor.shape.from(leading);
    if (bags == Bags::Sent) c.expect_shape(at, c.input(at + 3).shape + row);
    groups.row_shapes.push_back(row);
    groups.row_bytes.push_back(row.checked_size() * element_size(tensor.dtype));
  }
  return groups;
}

// The rows of one tensor that this rank sends, itself included.
class Outgoing {
 public:
  Outgoing(const RunContext& c, const Groups& groups, int k)
      : rows_(static_cast<const uint8_t*>(c.input(groups.input(k, 0)).raw())),
        row_bytes_(groups.row_bytes[k]),
        starts_(groups.ranks + 1) {
    const int at = groups.input(k, 0);
    if (groups.bags == Bags::Sent) bags_ = c.checked_indices(at + 2, c.input(at + 3).size());
    const int64_t total = groups.bags == Bags::Sent ? bags_->size : c.input(at).shape()[0];
    const Indices counts = c.checked_lengths(at + 1, total);
    for (int64_t rank = 0; rank < groups.ranks; ++rank) {
      starts_[rank + 1] = starts_[rank] + counts[rank];
    }
  }

  int64_t count(int64_t rank) const { return starts_[rank + 1] - starts_[rank]; }
  // Only where the rows are not by bag.
  const uint8_t* rows(int64_t rank) const { return rows_ + starts_[rank] * row_bytes_; }

  // Returns the end of the copy.
  uint8_t* copy(int64_t rank, uint8_t* to) const {
    if (!bags_) return std::copy_n(rows(rank), count(rank) * row_bytes_, to);
    const auto* first =
        static_cast<const char*>(bags_->data) + starts_[rank] * (bags_->wide ? 8 : 4);
    RowSelection selection;
    selection.width = row_bytes_;
    selection.picks = count(rank);
    gather_rows(DType::UInt8, to, rows_, {first, count(rank), bags_->wide}, selection);
    return to + count(rank) * row_bytes_;
  }

 private:
  const uint8_t* rows_;
  int64_t row_bytes_;
  Ints starts_;
  std::optional<Indices> bags_;
};

std::vector<Outgoing> outgoing(const RunContext& c, const Groups& groups) {
  std::vector<Outgoing> all;
  all.reserve(groups.count);
  for (int k = 0; k < groups.count; ++k) all.emplace_back(c, groups, k);
  return all;
}

// The rows of each tensor that came from each rank, found in the messages of inputs 0 and 1.
class Incoming {
 public:
  struct Piece {
    const uint8_t* rows;  // Null for this rank's own.
    int64_t count;
  };

  Incoming(const RunContext& c, const Groups& groups, const std::vector<Outgoing>& own)
      : groups_(groups), pieces_(checked_mul(groups.ranks, groups.count)) {
    const Indices sizes = c.checked_lengths(1, c.input(0).size());
    OPREG_CHECK(sizes[groups.self] == 0, "the message from this rank to itself must be empty");
    const uint8_t* message = c.input<uint8_t>(0);
    for (int64_t rank = 0; rank < groups.ranks; message += sizes[rank++]) {
      if (rank != groups.self) read(rank, message, sizes[rank]);
    }
    for (int k = 0; k < groups.count; ++k) {
      pieces_[groups.self * groups.count + k] = {nullptr, own[k].count(groups.self)};
    }
  }

  Piece piece(int64_t rank, int k) const { return pieces_[rank * groups_.count + k]; }

  int64_t total(int k) const {
    int64_t sum = 0;
    for (int64_t rank = 0; rank < groups_.ranks; ++rank)
      sum = checked_add(sum, piece(rank, k).count);
    return sum;
  }

 private:
  void read(int64_t rank, const uint8_t* message, int64_t size) {
    int64_t at = groups_.header_bytes();
    OPREG_CHECK(size >= at, "a message of ", size, " bytes is too short");
    for (int k = 0; k < groups_.count; ++k) {
      int64_t count;
      std::memcpy(&count, message + k * sizeof count, sizeof count);
      OPREG_CHECK(count >= 0, "a message has the negative count ", count);
      pieces_[rank * groups_.count + k] = {message + std::min(at, size), count};
      at = checked_add(at, checked_mul(count, groups_.row_bytes[k]));
    }
    OPREG_CHECK(at == size, "a message has ", size,
                " bytes, but rows of this rank's types and shapes would take ", at);
  }

  const Groups& groups_;
  std::vector<Piece> pieces_;
};

Bags sent_bags(PlanContext& c) { return c.bool_arg("by_bag") ? Bags::Sent : Bags::None; }

Groups plan_pack(PlanContext& c) {
  Groups groups = plan_groups(c, 0, sent_bags(c));
  c.defer_output(0, DType::UInt8);
  c.set_output(1, DType::Int64, {groups.ranks});
  return groups;
}

void run_pack(RunContext& c, const Groups& groups) {
  const std::vector<Outgoing> tensors = outgoing(c, groups);
  Ints sizes(groups.ranks);
  int64_t total = 0;
  for (int64_t rank = 0; rank < groups.ranks; total = checked_add(total, sizes[rank++])) {
    sizes[rank] = rank == groups.self ? 0 : groups.header_bytes();
    for (int k = 0; k < groups.count && rank != groups.self; ++k) {
      sizes[rank] =
          checked_add(sizes[rank], checked_mul(tensors[k].count(rank), groups.row_bytes[k]));
    }
  }
  uint8_t* to = c.allocate_output(0, {total}).data<uint8_t>();
  std::copy(sizes.begin(), sizes.end(), c.output<int64_t>(1));
  for (int64_t rank = 0; rank < groups.ranks; ++rank) {
    if (rank == groups.self) continue;
    for (const Outgoing& tensor : tensors) {
      const int64_t count = tensor.count(rank);
      to = std::copy_n(reinterpret_cast<const uint8_t*>(&count), sizeof count, to);
    }
    for (const Outgoing& tensor : tensors) to = tensor.copy(rank, to);
  }
}

OPREG_OPERATOR(PackByRank)
    .doc("Joins rows of several tensors into one message for each other rank, for one Alltoall.")
    .variadic_input("groups", kPlain, "Each tensor, then how many of its rows go to each rank.", 2)
    .output("messages", "Bytes.")
    .output("sizes", "The bytes for each rank.")
    .required_arg("rank", ArgType::Int, "This rank, whose rows are left out.")
    .arg("by_bag", 0,
         "Each tensor has a row for each bag, and its group has two more inputs: the bag of each "
         "row to send, and any tensor with an element for each bag.")
    .plan(plan_pack)
    .cpu(run_pack)
    .not_differentiable();

Groups plan_unpack(PlanContext& c) {
  Groups groups = plan_groups(c, 2, sent_bags(c));
  OPREG_CHECK(c.num_outputs() == 2 * groups.count, "expected ", 2 * groups.count, " outputs, got ",
              c.num_outputs());
  for (int k = 0; k < groups.count; ++k) {
    c.defer_output(2 * k, c.input(groups.input(k, 0)).dtype);
    c.set_output(2 * k + 1, DType::Int64, {groups.ranks});
  }
  return groups;
}

void run_unpack(RunContext& c, const Groups& groups) {
  const std::vector<Outgoing> own = outgoing(c, groups);
  const Incoming incoming(c, groups, own);
  for (int k = 0; k < groups.count; ++k) {
    c.allocate_output(2 * k, Shape{incoming.total(k)} + groups.row_shapes[k]);
  }
  for (int k = 0; k < groups.count; ++k) {
    auto* to = static_cast<uint8_t*>(c.output(2 * k).raw());
    for (int64_t rank = 0; rank < groups.ranks; ++rank) {
      const auto [rows, count] = incoming.piece(rank, k);
      c.output<int64_t>(2 * k + 1)[rank] = count;
      to = rank == groups.self ? own[k].copy(rank, to)
                               : std::copy_n(rows, count * groups.row_bytes[k], to);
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
    .arg("by_bag", 0, "As it was for PackByRank.")
    .plan(plan_unpack)
    .cpu(run_unpack)
    .not_differentiable();

Groups plan_pool(PlanContext& c) {
  Groups groups = plan_groups(c, 2, Bags::Received);
  OPREG_CHECK(c.num_outputs() == groups.count, "expected ", groups.count, " outputs, got ",
              c.num_outputs());
  for (int k = 0; k < groups.count; ++k) {
    const int at = groups.input(k, 0);
    c.set_output(k, c.input(at).dtype, c.input(at + 3).shape + groups.row_shapes[k]);
  }
  return groups;
}

// Rows in a message may lie at any address.
void add_floats(uint8_t* __restrict to, const uint8_t* __restrict from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += sizeof(float)) {
    float x;
    std::memcpy(&x, from + at, sizeof x);
    *reinterpret_cast<float*>(to + at) += x;
  }
}

// A byte for each bag, at first 0.
struct Marks : Scratch<uint8_t> {
  explicit Marks(int64_t count) : Scratch(count) { std::fill_n(data(), count, 0); }
};

// `at` is the first input of a group.
void check_bags(const RunContext& c, int at, int64_t rows) {
  const Indices bags = c.checked_indices(at + 2, c.input(at + 3).size());
  OPREG_CHECK(rows == bags.size, rows, " rows came, but ", c.input_name(at + 2),
              " has the bags of ", bags.size);
  if (c.input(at).dtype() == DType::Float32) return;
  const Marks begun(c.input(at + 3).size());
  for (int64_t part = 0; part < bags.size; ++part) {
    OPREG_CHECK(!std::exchange(begun[bags[part]], 1), "only rows of float32 can share a bag, but ",
                c.input_name(at), " is ", c.input(at).dtype());
  }
}

void run_pool(RunContext& c, const Groups& groups) {
  const std::vector<Outgoing> own = outgoing(c, groups);
  const Incoming incoming(c, groups, own);
  for (int k = 0; k < groups.count; ++k) check_bags(c, groups.input(k, 0), incoming.total(k));
  for (int k = 0; k < groups.count; ++k) {
    const int64_t bag_count = c.input(groups.input(k, 3)).size(), bytes = groups.row_bytes[k];
    if (bytes == 0) continue;
    const Indices bags = c.indices(groups.input(k, 2));
    auto* sums = static_cast<uint8_t*>(c.output(k).raw());
    const Marks begun(bag_count);
    for (int64_t rank = 0, part = 0; rank < groups.ranks; ++rank) {
      auto [row, count] = incoming.piece(rank, k);
      if (rank == groups.self) row = own[k].rows(rank);
      for (; count > 0; --count, row += bytes) {
        const int64_t bag = bags[part++];
        if (std::exchange(begun[bag], 1)) {
          add_floats(sums + bag * bytes, row, bytes);
        } else {
          std::memcpy(sums + bag * bytes, row, bytes);
        }
      }
    }
    for (int64_t bag = 0; bag < bag_count; ++bag) {
      if (!begun[bag]) std::memset(sums + bag * bytes, 0, bytes);
    }
  }
}

OPREG_OPERATOR(PoolByRank)
    .doc(
        "Adds up the rows in the messages of PackByRank, bag by bag. Only rows of float32 may "
        "share a bag.")
    .input("messages", DType::UInt8, "Bytes.")
    .input("sizes", kIndices, "The bytes from each rank.")
    .variadic_input("groups", kPlain,
                    "Each pair of inputs of this rank's PackByRank, then the bag of each row that "
                    "comes, and any tensor with an element for each bag.",
                    4)
    .variadic_output("sums", "For each tensor, a row for each bag.", 1)
    .required_arg("rank", ArgType::Int, "This rank.")
    .plan(plan_pool)
    .cpu(run_pool)
    .not_differentiable();

}  // namespace
}  // namespace opreg
