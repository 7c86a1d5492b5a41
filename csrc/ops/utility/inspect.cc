// Operators that check or report on a tensor.
#include <cstdio>

#include "core/procedure.h"
#include "core/traits.h"
#include "core/workspace.h"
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

std::string element_text(const Tensor& tensor, int64_t i) {
  const DType dtype = tensor.dtype();
  if (dtype == DType::String) return concat({"'", tensor.data<std::string>()[i], "'"});
  if (dtype == DType::UInt64) return concat({tensor.data<uint64_t>()[i]});
  const void* element = static_cast<const char*>(tensor.raw()) + i * element_size(dtype);
  double real;
  int64_t whole;
  convert_elements(DType::Float64, &real, dtype, element, 1);
  convert_elements(DType::Int64, &whole, dtype, element, 1);
  return kFloats.contains(dtype) ? concat({real}) : concat({whole});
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
  OPREG_CHECK(bad < 0, c.input_name(0), " must be finite, but has ", element_text(x, bad), " at ",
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

void report(const std::string& line) {
  std::fwrite((line + "\n").data(), 1, line.size() + 1, stderr);
}

// A procedure, because its count of runs must outlive a change of shape, as no plan does.
class Print : public Procedure {
 public:
  Print(const OperatorContext& c, Workspace& workspace)
      : workspace_(workspace),
        name_(c.spec().inputs[0]),
        limit_(c.int_arg("limit", 0) ? c.int_arg("limit") : 1000),
        period_(c.int_arg("every_n", 1)) {}

  void run() override {
    if (runs_++ % period_ != 0) return;
    const Tensor& x = workspace_.get(name_);
    if (x.object()) return report(concat({name_, ": ", x.object()->type_name()}));
    std::string line = concat({name_, " ", x.info(), ":"});
    for (int64_t i = 0; i < std::min(x.size(), limit_); ++i) line += " " + element_text(x, i);
    report(x.size() > limit_ ? line + " ..." : line);
  }

 private:
  Workspace& workspace_;
  std::string name_;
  int64_t limit_, period_, runs_ = 0;
};

std::unique_ptr<Procedure> make_print(const OperatorContext& c, Workspace& workspace) {
  return std::make_unique<Print>(c, workspace);
}

OPREG_OPERATOR(Print)
    .doc("Writes the name, type, shape and elements of X to standard error.")
    .input("X", kAnything, "Any blob.")
    .arg("limit", 0, "The most elements to write. 0 means 1000.")
    .arg("every_n", 1, "Write on the first run, and then once in this many.")
    .ignore_args({"to_file"})
    .effect(Effect::Stateful)
    .procedure(make_print)
    .zero_gradient();

void plan_summarize(PlanContext& c) {
  OPREG_CHECK(c.input(0).size() > 0, c.input_name(0), " is empty");
  c.set_output(0, c.input(0).dtype, {4});
}

template <class T>
void run_summarize(RunContext& c) {
  const T* x = c.input<T>(0);
  const int64_t size = c.input(0).size();
  double least = x[0], most = x[0], sum = 0, squares = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (x[i] < least || x[i] != x[i]) least = x[i];
    if (x[i] > most || x[i] != x[i]) most = x[i];
    sum += x[i];
  }
  const double mean = sum / static_cast<double>(size);
  for (int64_t i = 0; i < size; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double deviation = size > 1 ? std::sqrt(squares / static_cast<double>(size - 1)) : 0;
  if (T* y = c.output<T>(0)) {
    for (const double value : {least, most, mean, deviation}) *y++ = static_cast<T>(value);
  } else {
    report(concat({c.spec().inputs[0], ": min ", least, ", max ", most, ", mean ", mean, ", std ",
                   deviation}));
  }
}

OPREG_OPERATOR(Summarize)
    .doc("The minimum, maximum, mean and sample standard deviation of X.")
    .input("X", kFloats, "Not empty.")
    .optional_output("summary", "The four numbers. Without it, they go to standard error.")
    .ignore_args({"to_file"})
    .effect(Effect::Stateful)
    .plan(plan_summarize)
    .cpu(OPREG_EACH(run_summarize, float, double))
    .not_differentiable();

}  // namespace
}  // namespace opreg
