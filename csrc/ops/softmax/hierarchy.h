// The trees of a hierarchical softmax, read from and written as the messages of proto/hsm.proto.
// Each inner node has a row of the weights for each of its branches, and they are consecutive.
#pragma once

#include <unordered_map>

#include "core/operator.h"

namespace opreg::hierarchy {

struct Choice {
  int64_t first_row, branches, taken;
};

// The choices that lead to each word.
using Paths = std::unordered_map<int64_t, std::vector<Choice>>;

// Its branches are its children and then its words.
struct Node {
  int64_t first_row = 0;
  std::string name;
  std::vector<Node> children;
  Ints words;

  int64_t branches() const { return static_cast<int64_t>(children.size() + words.size()); }
};

// Of a HierarchyProto and of a TreeProto. Both check that the weights' `rows` are enough.
Paths read_paths(std::string_view message, int64_t rows);
Node read_tree(std::string_view message, int64_t rows);

}  // namespace opreg::hierarchy
