// Operators that check a tensor.
#include "core/traits.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

template <bool Wanted>
bool plan_has_elements(PlanContext& c) {
  bool any = false;
  for (int i = 0; i < c.num_inputs(); ++i) any |= c.input(i).size() > 0;
  c.set_output(0, DType::Bool, {});
  return any == Wanted;
}

void run_answer(RunContext& c, const bool& answer) { *c.output<bool>(0) = answer; }

OPREG_OPERATOR(HasElements)
    .doc("Whether any of the inputs has an element.")
    .variadic_input("X", kTensors, "Any tensors.")
    .output("Y", "A bool scalar.")
    .plan(plan_has_elements<true>)
    .cpu(run_answer)
    .zero_gradient();

OPREG_OPERATOR(IsEmpty)
    .doc("Whether X has no elements.")
    .input("X", kTensors, "Any tensor.")
    .output("Y", "A bool scalar.")
    .plan(plan_has_elements<false>)
    .cpu(run_answer)
    .zero_gradient();

double element_at(const Tensor& tensor, int64_t i) {
  const void* element = static_cast<const char*>(tensor.raw()) + i * element_size(tensor.dtype());
  double value;
  convert_elements(DType::Float64, &value, tensor.dtype(), element, 1);
  return value;
}

// "[1, 0, 2]".
std::string position_text(const Shape& shape, int64_t i) {
  Shape position = shape;
  for (int axis = shape.rank(); axis-- > 0; i /= shape[axis]) position[axis] = i % shape[axis];
  return to_string(position);
}

// The position of the first element of X, converted to T, that `is_bad`; or -1.
template <class T, class Predicate>
int64_t find_first(const Tensor& x, Predicate is_bad) {
  constexpr int64_t kBlock = 1024;
  T block[kBlock];
  for (int64_t first = 0, size = x.size(); first < size; first += kBlock) {
    const int64_t count = std::min(kBlock, size - first);
    convert_elements(dtype_of<T>, block, x.dtype(),
                     static_cast<const char*>(x.raw()) + first * element_size(x.dtype()), count);
    int found = 0;  // Counting vectorizes, and searching does not.
    for (int64_t i = 0; i < count; ++i) found += is_bad(block[i]);
    if (found) return first + (std::find_if(block, block + count, is_bad) - block);
  }
  return -1;
}

void run_enforce_finite(RunContext& c) {
  const Tensor& x = c.input(0);
  const auto is_bad = [](auto value) { return value - value != 0; };
  const int64_t bad =
      x.dtype() == DType::Float64 ? find_first<double>(x, is_bad) : find_first<float>(x, is_bad);
  OPREG_CHECK(bad < 0, c.input_name(0), " must be finite, but has ", element_at(x, bad), " at ",
              position_text(x.shape(), bad));
}

void plan_nothing(PlanContext&) {}

OPREG_OPERATOR(EnforceFinite)
    .doc("Fails if X has a NaN or an infinity.")
    .input("X", kFloats, "The tensor to check.")
    .effect(Effect::Stateful)
    .plan(plan_nothing)
    .cpu(run_enforce_finite)
    .zero_gradient();

void run_nan_check(RunContext& c) {
  run_enforce_finite(c);
  run_copy(c);
}

OPREG_OPERATOR(NanCheck)
    .doc("Copies X, and fails if it has a NaN or an infinity. Its gradient is checked too.")
    .input("X", kFloats, "The tensor to check.")
    .variadic_input("context", kAnything, "Blobs to list in the error.", 0)
    .output("Y", "The value of X.")
    .allow_in_place("X", "Y")
    .effect(Effect::Stateful)
    .trait(traits::kKeepsValues)
    .plan(plan_like_input)
    .cpu(run_nan_check)
    .gradient("NanCheck", {"dY"}, {"dX"});

void run_assert(RunContext& c) {
  const int64_t bad = find_first<int64_t>(c.input(0), [](int64_t value) { return value == 0; });
  if (bad < 0) return;
  const std::string& note = c.string_arg("error_msg");
  OPREG_FAIL(c.input_name(0), " is false at ", position_text(c.input(0).shape(), bad),
             note.empty() ? "" : ": ", note);
}

OPREG_OPERATOR(Assert)
    .doc("Fails unless every element of X is true.")
    .input("X", kIntegers | DType::Bool, "Conditions. Any integer but 0 is true.")
    .arg("error_msg", "", "Added to the error.")
    .effect(Effect::Stateful)
    .plan(plan_nothing)
    .cpu(run_assert)
    .zero_gradient();

}  // namespace
}  // namespace opreg
