// A softmax over many words, as a small one at each node on the way down a tree.
#include <map>

#include "kernels/movement/gather_scatter.h"
#include "ops/softmax/hierarchy.h"

namespace opreg::hierarchy {
namespace {

constexpr double kLeastProbability = 1e-20;

// Returns the number of examples.
int64_t plan_layer(const PlanContext& c) {
  const Shape& x = c.expect_min_rank(0, 1).shape;
  const int64_t examples = x.rank() > 1 ? x[0] : 1, rows = c.expect_min_rank(1, 2).shape[0];
  c.expect_size(1, checked_mul(rows, x.product_from(x.rank() > 1)));
  c.expect_shape(2, {rows});
  return examples;
}

void layer_inputs(Schema& schema) {
  schema.input("X", kFloats, "[examples, features].")
      .input("W", like("X"), "[branches of all the nodes, features].")
      .input("b", like("X"), "A bias for each branch.");
}

template <class T>
struct Layer {
  explicit Layer(const RunContext& c)
      : x(c.input<T>(0)),
        w(c.input<T>(1)),
        b(c.input<T>(2)),
        width(c.input(1).shape().product_from(1)) {}

  // Writes a node's logits, and after them its probabilities.
  void choose(T* out, int64_t example, int64_t first_row, int64_t branches) const {
    const T* features = x + example * width;
    for (int64_t k = 0; k < branches; ++k) {
      const T* row = w + (first_row + k) * width;
      double sums[4] = {b[first_row + k]};
      int64_t i = 0;
      for (; i + 4 <= width; i += 4) {
        for (int lane = 0; lane < 4; ++lane) sums[lane] += row[i + lane] * features[i + lane];
      }
      for (; i < width; ++i) sums[0] += row[i] * features[i];
      out[k] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    const T peak = *std::max_element(out, out + branches);
    double total = 0;
    for (int64_t k = 0; k < branches; ++k) total += out[branches + k] = std::exp(out[k] - peak);
    for (int64_t k = 0; k < branches; ++k) out[branches + k] /= total;
  }

  const T *x, *w, *b;
  int64_t width;
};

double surprise(double probability) { return -std::log(std::max(probability, kLeastProbability)); }

// Each example's path, and where its logits and probabilities are among those that are saved.
struct Routes {
  Routes(const RunContext& c, const Paths& all) : starts{0} {
    const Indices labels = c.indices(3);
    for (int64_t e = 0; e < labels.size; ++e) {
      const auto found = all.find(labels[e]);
      OPREG_CHECK(found != all.end(), c.input_name(3), " has ", labels[e], " at position ", e,
                  ", for which the hierarchy has no path");
      paths.push_back(&found->second);
      starts.push_back(starts.back());
      for (const Choice& choice : found->second) starts.back() += 2 * choice.branches;
    }
  }

  std::vector<const std::vector<Choice>*> paths;
  Ints starts;
};

Paths plan_paths(const PlanContext& c) {
  c.expect_size(3, plan_layer(c));
  return read_paths(c.string_arg("hierarchy"), c.input(2).size());
}

Paths plan_loss(PlanContext& c) {
  c.set_output(0, c.input(0).dtype, {c.input(3).size()});
  c.defer_output(1, c.input(0).dtype);
  return plan_paths(c);
}

template <class T>
void run_loss(RunContext& c, const Paths& paths) {
  const Layer<T> layer(c);
  const Routes routes(c, paths);
  T* saved = c.allocate_output(1, {routes.starts.back()}).data<T>();
  parallel_for(c.output(0).size(), grain_for(32 * layer.width), [&](int64_t first, int64_t last) {
    for (int64_t e = first; e < last; ++e) {
      T* node = saved + routes.starts[e];
      double loss = 0;
      for (const Choice& choice : *routes.paths[e]) {
        layer.choose(node, e, choice.first_row, choice.branches);
        loss += surprise(node[choice.branches + choice.taken]);
        node += 2 * choice.branches;
      }
      c.output<T>(0)[e] = loss;
    }
  });
}

void labelled(Schema& schema) {
  schema.with(layer_inputs)
      .input("labels", kIndices, "Each example's word.")
      .required_arg("hierarchy", ArgType::String, "A serialized HierarchyProto.");
}

OPREG_OPERATOR(HSoftmax)
    .doc("The cross entropy of a hierarchical softmax, which visits only the nodes above a label.")
    .with(labelled)
    .output("loss", "One for each example.")
    .output("saved", "The logits and probabilities at those nodes.")
    .plan(plan_loss)
    .cpu(OPREG_EACH(run_loss, float, double))
    .gradient("HSoftmaxGradient", {"X", "W", "b", "labels", "saved", "dloss"}, {"dX", "dW", "db"});

Paths plan_gradient(PlanContext& c) {
  c.expect_size(5, c.input(3).size());
  for (const int j : {0, 1, 2}) c.set_output(j, c.input(j));
  c.set_output(3, c.input(4));
  return plan_paths(c);
}

template <class T>
void run_gradient(RunContext& c, const Paths& paths) {
  const Layer<T> layer(c);
  const Routes routes(c, paths);
  OPREG_CHECK(c.input(4).size() == routes.starts.back(), c.input_name(4), " must have ",
              routes.starts.back(), " elements for these labels, got ", c.input(4).size());
  for (int j = 0; j < c.num_outputs(); ++j) {
    if (c.has_output(j)) clear_elements(dtype_of<T>, c.output(j).raw(), c.output(j).size());
  }
  const int64_t width = layer.width;
  T *db = c.output<T>(2), *dsaved = c.output<T>(3);
  for (int64_t e = 0, at = 0; e < c.input(3).size(); ++e) {
    const T *x = layer.x + e * width, dloss = c.input<T>(5)[e];
    T* __restrict dx = c.output<T>(0) + e * width;
    for (const auto& [first_row, branches, taken] : *routes.paths[e]) {
      const T* probabilities = c.input<T>(4) + at + branches;
      for (int64_t k = 0; k < branches; ++k) {
        const T dlogit = dloss * (probabilities[k] - (k == taken));
        const T* w = layer.w + (first_row + k) * width;
        T* __restrict dw = c.output<T>(1) + (first_row + k) * width;
        for (int64_t i = 0; i < width; ++i) {
          dx[i] += dlogit * w[i];
          dw[i] += dlogit * x[i];
        }
        db[first_row + k] += dlogit;
        if (dsaved) dsaved[at + k] = dlogit;
      }
      const T probability = std::max<T>(probabilities[taken], kLeastProbability);
      if (dsaved) dsaved[at + branches + taken] = -dloss / probability;
      at += 2 * branches;
    }
  }
}

OPREG_OPERATOR(HSoftmaxGradient)
    .doc("The gradient of HSoftmax.")
    .with(labelled)
    .input("saved", like("X"), "What HSoftmax saved.")
    .input("dloss", like("X"), "The gradient of the loss.")
    .output("dX", "Shaped like X.")
    .output("dW", "Shaped like W.")
    .output("db", "Shaped like b.")
    .optional_output("dsaved", "Shaped like `saved`.")
    .plan(plan_gradient)
    .cpu(OPREG_EACH(run_gradient, float, double))
    .not_differentiable();

struct Search {
  Node root;
  int64_t best;
  double beam;
};

Search plan_search(PlanContext& c) {
  const Shape shape{plan_layer(c), c.int_arg("topN", 1)};
  c.set_output(0, DType::String, shape);
  c.set_output(1, c.input(0).dtype, shape);
  return {read_tree(c.string_arg("tree"), c.input(2).size()), shape[1], c.float_arg("beam")};
}

using Found = std::multimap<double, std::string>;

template <class T>
void descend(Found& found, const Layer<T>& layer, int64_t example, const Node& node, double above,
             double beam) {
  const int64_t branches = node.branches(), children = node.children.size();
  std::vector<T> choice(2 * branches);
  layer.choose(choice.data(), example, node.first_row, branches);
  for (int64_t k = 0; k < branches; ++k) {
    const double cost = surprise(choice[branches + k]);
    if (!(cost < beam)) continue;
    found.emplace(above + cost,
                  k < children ? node.children[k].name : concat({node.words[k - children]}));
    if (k < children) descend(found, layer, example, node.children[k], above + cost, beam);
  }
}

template <class T>
void run_search(RunContext& c, const Search& search) {
  const Layer<T> layer(c);
  for (int64_t e = 0, at = 0; e < c.output(0).shape()[0]; ++e) {
    Found found;
    descend(found, layer, e, search.root, 0, search.beam);
    auto next = found.begin();
    for (int64_t rank = 0; rank < search.best; ++rank, ++at) {
      const bool more = next != found.end();
      c.output<std::string>(0)[at] = more ? next->second : "";
      c.output<T>(1)[at] = more ? next++->first : 0;
    }
  }
}

OPREG_OPERATOR(HSoftmaxSearch)
    .doc("The likeliest nodes and words of a hierarchical softmax, for each example.")
    .with(layer_inputs)
    .output("names", "[examples, topN]: nodes' names and words' numbers, then empty strings.")
    .output("scores", "The negative logarithm of each one's probability, then zeros.")
    .required_arg("tree", ArgType::String, "A serialized TreeProto.")
    .arg("topN", 5, "How many to give.")
    .arg("beam", 0.01, "A branch is followed if it adds less than this to the score.")
    .plan(plan_search)
    .cpu(OPREG_EACH(run_search, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg::hierarchy
