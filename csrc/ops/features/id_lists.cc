// Making, merging and searching lists of ids.
#include <unordered_set>

#include "ops/common/row_writer.h"
#include "ops/embeddings/segments.h"
#include "ops/features/id_positions.h"

namespace opreg {
namespace {

void id_list_outputs(Schema& schema) {
  schema.output("lengths", "How many ids each example has, as int32.")
      .output("ids", "The ids, ascending within each example.")
      .zero_gradient();
}

void plan_merge(PlanContext& c) {
  OPREG_CHECK(c.num_inputs() % 2 == 0, "the inputs come in pairs, got ", c.num_inputs());
  for (int i = 0; i < c.num_inputs(); i += 2) {
    c.expect_shape(i, c.expect_rank(0, 1).shape);
    OPREG_CHECK(c.expect_rank(i + 1, 1).dtype == c.input(1).dtype, c.input_name(i + 1), " must be ",
                c.input(1).dtype, " like the other ids, got ", c.input(i + 1).dtype);
  }
  c.defer_output(0, DType::Int32);
  c.defer_output(1, c.input(1).dtype);
}

void run_merge(RunContext& c) {
  struct List {
    Indices lengths, ids;
    int64_t next;
  };
  std::vector<List> lists;
  for (int i = 0; i < c.num_inputs(); i += 2) {
    lists.push_back({c.checked_lengths(i, c.input(i + 1).size()), c.indices(i + 1), 0});
  }
  Ints lengths(c.input(0).size()), ids;
  for (size_t e = 0; e < lengths.size(); ++e) {
    const size_t first = ids.size();
    for (List& list : lists) {
      for (int64_t k = list.lengths[e]; k > 0; --k) ids.push_back(list.ids[list.next++]);
    }
    std::sort(ids.begin() + first, ids.end());
    ids.erase(std::unique(ids.begin() + first, ids.end()), ids.end());
    lengths[e] = ids.size() - first;
  }
  output_integers(c, 0, lengths);
  output_integers(c, 1, ids);
}

OPREG_OPERATOR(MergeIdLists)
    .doc("The union of several lists of ids, for each example.")
    .variadic_input("lists", kIndices, "For each list: its lengths, then its ids.", 2)
    .with(id_list_outputs)
    .plan(plan_merge)
    .cpu(run_merge);

void plan_nonzero(PlanContext& c) {
  c.expect_rank(0, 2);
  c.defer_output(0, DType::Int32);
  c.defer_output(1, DType::Int64);
}

void run_nonzero(RunContext& c) {
  const Tensor flags = segments::as_type(c.input(0), DType::Bool);
  const bool* set = flags.data<bool>();
  Tensor& lengths = c.allocate_output(0, {flags.shape()[0]});
  const int64_t total = std::count(set, set + flags.size(), true), width = flags.shape()[1];
  int64_t* ids = c.allocate_output(1, {total}).data<int64_t>();
  for (int64_t e = 0, found = 0; e < lengths.size(); ++e, set += width) {
    const int64_t before = found;
    for (int64_t id = 0; id < width && found < total; found += set[id++]) ids[found] = id;
    lengths.data<int32_t>()[e] = static_cast<int32_t>(found - before);
  }
}

OPREG_OPERATOR(DenseVectorToIdList)
    .doc("Lists, as int64 ids, the columns at which each row is not zero.")
    .input("dense", kPlain, "[examples, columns].")
    .with(id_list_outputs)
    .plan(plan_nonzero)
    .cpu(run_nonzero);

int64_t plan_find(PlanContext& c) {
  c.set_output(0, c.input(1));
  return c.int_arg("missing_value", INT32_MIN, INT32_MAX);
}

template <class T>
void run_find(RunContext& c, const int64_t& missing) {
  const IdPositions positions(c.indices(0));
  const T* wanted = c.input<T>(1);
  std::transform(wanted, wanted + c.input(1).size(), c.output<T>(0), [&](T id) {
    const int64_t position = positions[id];
    return static_cast<T>(position < 0 ? missing : position);
  });
}

OPREG_OPERATOR(Find)
    .doc("The last position of each id in a list.")
    .input("index", kIndices, "The list.")
    .input("query", like("index"), "The ids to look for, in any shape.")
    .output("positions", "Like `query`.")
    .arg("missing_value", -1, "What stands for an id that is not there.")
    .plan(plan_find)
    .cpu(OPREG_EACH(run_find, int32_t, int64_t))
    .zero_gradient();

void plan_duplicates(PlanContext& c) {
  c.expect_rank(0, 1);
  c.defer_output(0, DType::Int64);
}

void run_duplicates(RunContext& c) {
  // Each element is known by its bytes.
  Tensor data = c.input(0);
  if (kFloats.contains(data.dtype())) {
    data = segments::as_type(data, DType::Float64).clone();
    for (int64_t k = 0; k < data.size(); ++k) data.data<double>()[k] += 0.0;  // -0 becomes 0.
  }
  const size_t size = element_size(data.dtype());
  std::unordered_set<std::string_view> seen(data.size());
  Ints repeats;
  for (int64_t k = 0; k < data.size(); ++k) {
    const std::string_view bytes =
        data.dtype() == DType::String
            ? data.data<std::string>()[k]
            : std::string_view(static_cast<const char*>(data.raw()) + k * size, size);
    const bool is_nan = data.dtype() == DType::Float64 && std::isnan(data.data<double>()[k]);
    if (!is_nan && !seen.insert(bytes).second) repeats.push_back(k);
  }
  output_integers(c, 0, repeats);
}

OPREG_OPERATOR(FindDuplicateElements)
    .doc("The positions of the elements that equal an earlier one.")
    .input("data", kTensors, "A vector.")
    .output("indices", "int64, in ascending order.")
    .plan(plan_duplicates)
    .cpu(run_duplicates)
    .zero_gradient();

}  // namespace
}  // namespace opreg
