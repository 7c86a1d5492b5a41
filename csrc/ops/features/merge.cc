// Merging features that are stored apart into one sparse map for each example.
//
// The inputs come in groups. A *single* group is one feature, which each example has or lacks, and
// a *multi* group is already a map, with a count of features for each example. A feature's value is
// a scalar, a list, or a map of its own. One walk serves all six kinds and their gradients.
#include "core/traits.h"
#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"

namespace opreg {
namespace {

// The positions of a group's inputs within it; -1 for those that it lacks.
struct Roles {
  int size;
  int presence = -1, counts = -1, ids = -1;  // Of features.
  int lengths = -1, keys = -1, values = -1;  // Of their contents.
};

struct Merge : Roles {
  int groups;
  int64_t examples;
  Ints feature_ids;
};

// One example's share of one group.
struct Part {
  int group;
  int64_t example, first_feature, features, first_value, values;
};

class Groups {
 public:
  Groups(const RunContext& c, const Merge& merge) : merge_(merge), groups_(merge.groups) {
    for (int g = 0; g < merge.groups; ++g) {
      Group& group = groups_[g];
      const int at = g * merge.size;
      if (merge.presence >= 0) {
        group.present = c.input<bool>(at + merge.presence);
        group.features = std::count(group.present, group.present + merge.examples, true);
      } else {
        group.features = segments::total_length(c, at + merge.counts);
        group.counts = c.indices(at + merge.counts);
        if (merge.ids >= 0) c.checked_lengths(at + merge.counts, c.input(at + merge.ids).size());
      }
      group.values = group.features;
      if (merge.lengths >= 0) measure_lists(c, group, at);
      features = checked_add(features, group.features);
      values = checked_add(values, group.values);
    }
  }

  // How many values the group stores. A single scalar has one even where it is absent.
  int64_t stored(int g) const { return is_column() ? merge_.examples : groups_[g].values; }
  bool is_column() const { return merge_.presence >= 0 && merge_.lengths < 0; }
  int64_t length(int g, int64_t feature) const { return groups_[g].lengths[feature]; }

  // In the order of the merged result. It can be called once.
  template <class Visit>
  void walk(const Visit& visit) {
    for (int64_t e = 0; e < merge_.examples; ++e) {
      for (int g = 0; g < merge_.groups; ++g) {
        Group& group = groups_[g];
        const int64_t first = group.present ? e : group.next_feature;
        const int64_t count = group.present ? group.present[e] : group.counts[e];
        int64_t size = merge_.lengths < 0 ? count : 0;
        for (int64_t k = 0; merge_.lengths >= 0 && k < count; ++k) size += group.lengths[first + k];
        visit(Part{g, e, first, count, is_column() ? e : group.next_value, size});
        group.next_feature += count;
        group.next_value += size;
      }
    }
  }

  int64_t features = 0, values = 0;

 private:
  struct Group {
    const bool* present = nullptr;
    Indices counts, lengths;
    int64_t features = 0, values = 0, next_feature = 0, next_value = 0;
  };

  void measure_lists(const RunContext& c, Group& group, int at) const {
    group.values = segments::total_length(c, at + merge_.lengths);
    group.lengths = c.indices(at + merge_.lengths);
    if (merge_.counts >= 0) c.checked_lengths(at + merge_.counts, group.lengths.size);
    for (int64_t e = 0; merge_.presence >= 0 && e < merge_.examples; ++e) {
      if (!group.present[e]) group.values -= group.lengths[e];
    }
  }

  const Merge& merge_;
  std::vector<Group> groups_;
};

void expect_type(const PlanContext& c, int i, DTypes types) {
  OPREG_CHECK(types.contains(c.input(i).dtype), c.input_name(i), " must be ", types, ", got ",
              c.input(i).dtype);
}

Merge plan_groups(PlanContext& c, int inputs) {
  const Roles& roles = *static_cast<const Roles*>(c.schema()->data.get());
  OPREG_CHECK(inputs % roles.size == 0, "the inputs come in groups of ", roles.size, ", got ",
              inputs);
  const int by_example = std::max(roles.presence, roles.counts);
  for (int i = 0; i < inputs; ++i) {
    const int role = i % roles.size;
    c.expect_rank(i, 1);
    const bool is_content = role == roles.keys || role == roles.values;
    expect_type(c, i,
                is_content               ? c.input(role).dtype
                : role == roles.presence ? DType::Bool
                                         : kIndices);
    if (role == by_example || (role == roles.lengths && roles.presence >= 0)) {
      c.expect_same_shape(i, by_example);
    }
    if (role == roles.keys) c.expect_same_shape(i, i - role + roles.values);
  }
  return {roles, inputs / roles.size, c.input(by_example).size(), {}};
}

Ints plan_feature_ids(const PlanContext& c, int64_t features) {
  const Ints& ids = c.ints_arg("feature_ids");
  OPREG_CHECK(static_cast<int64_t>(ids.size()) == features, "argument 'feature_ids' must list ",
              features, " ids, one for each feature, got ", ids.size());
  return ids;
}

Merge plan_merge(PlanContext& c) {
  Merge merge = plan_groups(c, c.num_inputs());
  if (merge.presence >= 0) merge.feature_ids = plan_feature_ids(c, merge.groups);
  c.set_output(0, DType::Int32, {merge.examples});
  c.defer_output(1, DType::Int64);
  if (merge.lengths >= 0) c.defer_output(2, DType::Int32);
  if (merge.keys >= 0) c.defer_output(3, c.input(merge.keys).dtype);
  c.defer_output(c.num_outputs() - 1, c.input(merge.values).dtype);
  return merge;
}

void run_merge(RunContext& c, const Merge& merge) {
  Groups groups(c, merge);
  std::vector<Indices> given_ids(merge.groups);
  for (int g = 0; g < merge.groups; ++g) {
    const int i = g * merge.size + merge.values;
    OPREG_CHECK(c.input(i).size() == groups.stored(g), c.input_name(i), " must have ",
                groups.stored(g), " values, got ", c.input(i).size());
    if (merge.ids >= 0) given_ids[g] = c.indices(g * merge.size + merge.ids);
  }
  OPREG_CHECK(std::max(groups.features, groups.values) <= INT32_MAX,
              "the merged features are too many for int32 lengths");
  int32_t* counts = c.output<int32_t>(0);
  int64_t* ids = c.allocate_output(1, {groups.features}).data<int64_t>();
  int32_t* lengths =
      merge.lengths < 0 ? nullptr : c.allocate_output(2, {groups.features}).data<int32_t>();
  RowWriter values(c.allocate_output(c.num_outputs() - 1, {groups.values}));
  RowWriter keys = merge.keys < 0 ? values : RowWriter(c.allocate_output(3, {groups.values}));
  std::fill_n(counts, merge.examples, 0);
  groups.walk([&](const Part& part) {
    const int g = part.group;
    counts[part.example] += part.features;
    for (int64_t k = part.first_feature; k < part.first_feature + part.features; ++k) {
      *ids++ = merge.ids < 0 ? merge.feature_ids[g] : given_ids[g][k];
      if (lengths) *lengths++ = static_cast<int32_t>(groups.length(g, k));
    }
    values.copy(c.input(g * merge.size + merge.values), part.first_value, part.values);
    if (merge.keys < 0) return;
    keys.copy(c.input(g * merge.size + merge.keys), part.first_value, part.values);
  });
}

Merge plan_unmerge(PlanContext& c) {
  const int last = c.num_inputs() - 1;
  const Merge merge = plan_groups(c, last);
  OPREG_CHECK(c.num_outputs() == merge.groups, "each of the ", merge.groups,
              " groups of inputs needs an output, got ", c.num_outputs());
  for (int g = 0; g < merge.groups; ++g) c.defer_output(g, c.expect_rank(last, 1).dtype);
  return merge;
}

void run_unmerge(RunContext& c, const Merge& merge) {
  Groups groups(c, merge);
  const int last = c.num_inputs() - 1;
  const Tensor& merged = c.input(last);
  OPREG_CHECK(merged.size() == groups.values, c.input_name(last), " must have ", groups.values,
              " values, got ", merged.size());
  std::vector<RowWriter> outputs;
  for (int g = 0; g < merge.groups; ++g) {
    outputs.emplace_back(c.allocate_output(g, {groups.stored(g)}));
  }
  int64_t next = 0;
  groups.walk([&](const Part& part) {
    outputs[part.group].copy(merged, next, part.values);
    if (groups.is_column() && part.values == 0) outputs[part.group].clear(1);
    next += part.values;
  });
}

void merged_features(Schema& schema) {
  schema.output("lengths", "How many features each example has, as int32.")
      .output("keys", "Their int64 ids.");
}

// `ports` lists a group's inputs, which also tells their roles.
Roles roles_of(std::initializer_list<std::string_view> ports, std::string& doc) {
  Roles roles{0};
  for (const std::string_view port : ports) {
    doc += concat({roles.size == 0 ? "For each group: " : ", ", port});
    (port == "presence"         ? roles.presence
     : port == "feature counts" ? roles.counts
     : port == "feature ids"    ? roles.ids
     : port == "lengths"        ? roles.lengths
     : port == "keys"           ? roles.keys
                                : roles.values) = roles.size++;
  }
  doc += ".";
  return roles;
}

void declare_merge(const char* name, const char* gradient, const char* what, Schema::Names ports,
                   Schema::Names gradient_ports) {
  std::string doc, gradient_doc;
  const Roles roles = roles_of(ports, doc), fewer = roles_of(gradient_ports, gradient_doc);
  Schema& schema = declare(name)
                       .doc(concat({"Merges ", what, " into one sparse map for each example."}))
                       .variadic_input("features", kTensors, doc, roles.size)
                       .with(merged_features);
  if (roles.lengths >= 0) schema.output("values_lengths", "Each feature's int32 length.");
  if (roles.keys >= 0) schema.output("values_keys", "The keys within the features.");
  if (roles.presence >= 0) schema.required_arg("feature_ids", ArgType::Ints, "Each group's id.");
  schema.output("values", "The features' values.")
      .data(std::make_shared<Roles>(roles))
      .plan(plan_merge)
      .cpu(run_merge);
  declare(gradient)
      .doc(concat({"The gradient of ", name, ": deals the merged values back to their groups."}))
      .variadic_input("features", kIndices | DType::Bool, gradient_doc, fewer.size)
      .input("dvalues", kTensors, "The gradient of the merged values.")
      .variadic_output("dfeatures", "The gradient of each group's values.")
      .ignore_args({"feature_ids"})
      .trait(traits::kGradientOf, name)
      .data(std::make_shared<Roles>(fewer))
      .plan(plan_unmerge)
      .cpu(run_unmerge);
}

OPREG_DECLARATIONS {
  declare_merge("MergeSingleScalarFeatureTensors", "MergeSingleScalarFeatureTensorsGradient",
                "scalar features", {"values", "presence"}, {"presence"});
  declare_merge("MergeSingleListFeatureTensors", "MergeSingleListFeatureTensorsGradient",
                "list features", {"lengths", "values", "presence"}, {"lengths", "presence"});
  declare_merge("MergeSingleMapFeatureTensors", "MergeSingleMapFeatureTensorsGradient",
                "map features", {"lengths", "keys", "values", "presence"}, {"lengths", "presence"});
  declare_merge("MergeMultiScalarFeatureTensors", "MergeMultiScalarFeatureTensorsGradient",
                "maps of scalar features", {"feature counts", "feature ids", "values"},
                {"feature counts"});
  declare_merge("MergeMultiListFeatureTensors", "MergeMultiListFeatureTensorsGradient",
                "maps of list features", {"feature counts", "feature ids", "lengths", "values"},
                {"feature counts", "lengths"});
  declare_merge("MergeMultiMapFeatureTensors", "MergeMultiMapFeatureTensorsGradient",
                "maps of map features",
                {"feature counts", "feature ids", "lengths", "keys", "values"},
                {"feature counts", "lengths"});
}

Ints plan_dense(PlanContext& c) {
  const TensorInfo& dense = c.expect_rank(0, 2);
  c.expect_same_shape(1, 0);
  c.set_output(0, DType::Int32, {dense.shape[0]});
  c.defer_output(1, DType::Int64);
  c.defer_output(2, dense.dtype);
  return plan_feature_ids(c, dense.shape[1]);
}

void run_dense(RunContext& c, const Ints& feature_ids) {
  const bool* present = c.input<bool>(1);
  const int64_t total = std::count(present, present + c.input(1).size(), true);
  int32_t* counts = c.output<int32_t>(0);
  int64_t* ids = c.allocate_output(1, {total}).data<int64_t>();
  RowWriter values(c.allocate_output(2, {total}));
  for (int64_t e = 0, at = 0; e < c.output(0).size(); ++e) {
    counts[e] = 0;
    for (const int64_t id : feature_ids) {
      if (!present[at++]) continue;
      ++counts[e];
      *ids++ = id;
      values.copy(c.input(0), at - 1);
    }
  }
}

OPREG_OPERATOR(MergeDenseFeatureTensors)
    .doc("Makes a sparse map for each example from a matrix with a column for each feature.")
    .input("dense", kTensors, "[examples, features].")
    .input("presence", DType::Bool, "Which of its elements count.")
    .with(merged_features)
    .output("values", "The features' values.")
    .required_arg("feature_ids", ArgType::Ints, "Each column's id.")
    .plan(plan_dense)
    .cpu(run_dense)
    .not_differentiable();

}  // namespace
}  // namespace opreg
