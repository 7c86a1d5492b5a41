#include "ops/softmax/hierarchy.h"

#include <queue>

#include "ops/common/wire.h"

namespace opreg::hierarchy {
namespace {

// The fields' numbers.
enum { kRootNode = 1, kChildren = 1, kWordIds = 2, kOffset = 3, kName = 4 };
enum { kPaths = 2, kWordId = 1, kPathNodes = 2, kIndex = 1, kLength = 2, kTarget = 3 };

constexpr int kDeepest = 100;  // As for protobuf's own parsers.

void check_rows(int64_t first, int64_t count, int64_t rows, const char* what) {
  OPREG_CHECK(first >= 0 && count > 0 && count <= rows - first, what, " has a node with ", count,
              " branches from row ", first, " on, but the weights have ", rows, " rows");
}

Node read_node(std::string_view message, int64_t rows, int depth) {
  constexpr char kWhat[] = "argument 'tree'";
  OPREG_CHECK(depth <= kDeepest, kWhat, " is more than ", kDeepest, " levels deep");
  const auto fields = wire::fields(message, kWhat);
  Node node{wire::integer(fields, kOffset), {}, {}, wire::integers(fields, kWordIds, kWhat)};
  for (const wire::Field& field : fields) {
    if (field.number == kName) node.name = field.bytes;
    if (field.number == kChildren) node.children.push_back(read_node(field.bytes, rows, depth + 1));
  }
  check_rows(node.first_row, node.branches(), rows, kWhat);
  return node;
}

int64_t plan_huffman(PlanContext& c) {
  c.set_output(0, DType::String, {1});
  return c.int_arg("num_classes", 2, INT32_MAX / 2);
}

// Node `classes + k` joins the two in `joined[k]`, and those before are words.
std::string write_node(const Scratch<int64_t[2]>& joined, int64_t classes, int64_t node,
                       int64_t& next_row) {
  std::string children, rest;
  const int64_t first_row = next_row;
  next_row += 2;
  for (const int64_t branch : joined[node - classes]) {
    if (branch < classes) {
      wire::put_integer(rest, kWordIds, branch);
    } else {
      wire::put_bytes(children, kChildren, write_node(joined, classes, branch, next_row));
    }
  }
  wire::put_integer(rest, kOffset, first_row);
  return children + rest;
}

void run_huffman(RunContext& c, const int64_t& classes) {
  const Indices labels = c.checked_indices(0, classes);
  const Scratch<int64_t[2]> joined(classes - 1);
  using Counted = std::pair<int64_t, int64_t>;  // The older of two equal nodes goes first.
  std::vector<Counted> words(classes);
  for (int64_t word = 0; word < classes; ++word) words[word].second = word;
  for (int64_t k = 0; k < labels.size; ++k) ++words[labels[k]].first;
  std::priority_queue<Counted, std::vector<Counted>, std::greater<>> rarest({}, std::move(words));
  for (int64_t k = 0; k < classes - 1; ++k) {
    int64_t count = 0;
    for (int64_t& branch : joined[k]) {
      count += rarest.top().first;
      branch = rarest.top().second;
      rarest.pop();
    }
    rarest.push({count, classes + k});
  }
  std::string tree;
  int64_t next_row = 0;
  wire::put_bytes(tree, kRootNode, write_node(joined, classes, 2 * classes - 2, next_row));
  *c.output<std::string>(0) = std::move(tree);
}

OPREG_OPERATOR(HuffmanTreeHierarchy)
    .doc("Builds a binary tree for HSoftmax, in which frequent words have short paths.")
    .input("labels", kIndices, "A sample of words.")
    .output("tree", "One string: a serialized TreeProto.")
    .required_arg("num_classes", ArgType::Int, "How many words there are.")
    .plan(plan_huffman)
    .cpu(run_huffman)
    .zero_gradient();

}  // namespace

Paths read_paths(std::string_view message, int64_t rows) {
  constexpr char kWhat[] = "argument 'hierarchy'";
  Paths paths;
  for (const wire::Field& path : wire::fields(message, kWhat)) {
    if (path.number != kPaths) continue;
    const auto fields = wire::fields(path.bytes, kWhat);
    std::vector<Choice> choices;
    for (const wire::Field& field : fields) {
      if (field.number != kPathNodes) continue;
      const auto node = wire::fields(field.bytes, kWhat);
      const Choice choice{wire::integer(node, kIndex), wire::integer(node, kLength),
                          wire::integer(node, kTarget)};
      check_rows(choice.first_row, choice.branches, rows, kWhat);
      OPREG_CHECK(choice.taken >= 0 && choice.taken < choice.branches, kWhat, " takes branch ",
                  choice.taken, " of a node that has ", choice.branches);
      choices.push_back(choice);
    }
    paths.emplace(wire::integer(fields, kWordId), std::move(choices));
  }
  return paths;
}

Node read_tree(std::string_view message, int64_t rows) {
  for (const wire::Field& field : wire::fields(message, "argument 'tree'")) {
    if (field.number == kRootNode) return read_node(field.bytes, rows, 1);
  }
  OPREG_FAIL("argument 'tree' has no root node");
}

}  // namespace opreg::hierarchy
