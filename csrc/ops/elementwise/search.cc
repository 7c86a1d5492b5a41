// Looking each element up in a sorted list that an argument gives.
#include "core/operator.h"
#include "ops/common/sorted.h"

namespace opreg {
namespace {

struct Members {
  Ints numbers;
  std::vector<std::string> strings;
};

Members plan_is_member_of(PlanContext& c) {
  c.set_output(0, DType::Bool, c.input(0).shape);
  if (!c.has_arg("value")) return {};
  const Argument& value = c.arg("value");
  Members members{value.ints, value.strings};
  if (value.type == ArgType::Int) members.numbers = {value.i};
  if (value.type == ArgType::String) members.strings = {value.s};
  const bool text = c.input(0).dtype == DType::String;
  const bool empty_list = value.type == ArgType::Ints && value.ints.empty();
  OPREG_CHECK(empty_list || (text ? members.strings.size() : members.numbers.size()) > 0,
              "argument 'value' must list ", text ? "strings" : "integers", ", as ",
              c.input_name(0), " is ", c.input(0).dtype);
  std::sort(members.numbers.begin(), members.numbers.end());
  std::sort(members.strings.begin(), members.strings.end());
  return members;
}

template <class T>
void find_members(RunContext& c, const T* x, const std::vector<T>& members) {
  bool* found = c.output<bool>(0);
  parallel_for(c.input(0).size(), grain_for(16), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const size_t rank = rank_among(members.data(), members.size(), x[i]);
      found[i] = rank < members.size() && members[rank] == x[i];
    }
  });
}

// Untyped, because the executor's widening of bool inputs would widen the output too.
void run_is_member_of(RunContext& c, const Members& members) {
  const Tensor& x = c.input(0);
  if (x.dtype() == DType::String) return find_members(c, x.data<std::string>(), members.strings);
  const Scratch<int64_t> numbers(x.size());
  convert_elements(DType::Int64, numbers.data(), x.dtype(), x.raw(), x.size());
  find_members(c, numbers.data(), members.numbers);
}

OPREG_OPERATOR(IsMemberOf)
    .doc("Whether each element is one of the listed values.")
    .input("X", kIndices | DType::Bool | DType::String, "A tensor of any shape.")
    .output("Y", "Booleans, shaped like X.")
    .optional_arg("value", ArgType::Any, "The integers or strings to look for.")
    .ignore_args({"dtype"})
    .plan(plan_is_member_of)
    .cpu(run_is_member_of)
    .zero_gradient();

std::vector<float> plan_bucketize(PlanContext& c) {
  const std::vector<float>& boundaries = c.floats_arg("boundaries");
  for (size_t k = 1; k < boundaries.size(); ++k) {
    OPREG_CHECK(boundaries[k - 1] <= boundaries[k], "argument 'boundaries' must be sorted, but ",
                boundaries[k], " follows ", boundaries[k - 1]);
  }
  c.set_output(0, DType::Int32, c.input(0).shape);
  return boundaries;
}

template <class T>
void run_bucketize(RunContext& c, const std::vector<float>& boundaries) {
  const T* x = c.input<T>(0);
  int32_t* buckets = c.output<int32_t>(0);
  parallel_for(c.input(0).size(), grain_for(16), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      buckets[i] = static_cast<int32_t>(rank_among(boundaries.data(), boundaries.size(), x[i]));
    }
  });
}

OPREG_OPERATOR(Bucketize)
    .doc("Counts the boundaries below each element. NaN goes in the last bucket.")
    .input("X", kFloats, "A tensor of any shape.")
    .output("buckets", "int32, shaped like X.")
    .optional_arg("boundaries", ArgType::Floats,
                  "In rising order. Each belongs to the bucket below it.")
    .plan(plan_bucketize)
    .cpu(OPREG_EACH(run_bucketize, float, double))
    .zero_gradient();

}  // namespace
}  // namespace opreg
