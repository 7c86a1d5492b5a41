// Operators that pass a value on, and differ in what happens to its memory or its gradient.
#include "core/traits.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

Schema& declare_copy(const char* name, const char* doc) {
  return declare(name)
      .doc(doc)
      .input("X", kTensors, "Any tensor.")
      .output("Y", "The value of X.")
      .allow_in_place("X", "Y")
      .trait(traits::kKeepsValues)
      .plan(plan_like_input)
      .cpu(run_copy);
}

OPREG_DECLARATIONS {
  declare_copy("Copy", "Copies X.").trait(traits::kCopies);
  declare_copy("CopyFromCPUInput", "Copies X from the host to the operator's device.");
  declare_copy("CopyCPUToGPU", "Copies X to a GPU. On the CPU it is a plain copy.");
  declare_copy("CopyGPUToCPU", "Copies X from a GPU. On the CPU it is a plain copy.");
  declare_copy("EnsureCPUOutput", "Copies X to the host from wherever it is.");
  declare_copy("CopyOnDeviceLike", "Copies X to the device that another tensor is on.")
      .input("like", kTensors, "Only its device is read.");
  declare_copy("EnsureDense", "Copies X, and makes a sparse gradient of Y a dense one of X.");
  declare_copy("StopGradient", "Copies X, and lets no gradient through.")
      .trait(traits::kCopies)
      .zero_gradient();
}

void run_alias(RunContext& c) { c.set_output(0, c.input(0)); }

void declare_alias(Schema& schema) {
  schema.input("X", kTensors, "Any tensor.")
      .output("Y", "Shares the elements of X.")
      .allow_in_place("X", "Y")
      .trait(traits::kKeepsValues)
      .trait(traits::kAliases)
      .plan(plan_like_input)
      .cpu(run_alias);
}

OPREG_OPERATOR(Alias)
    .doc("Names the memory of X again, without a copy. An update in place of one changes both.")
    .with(declare_alias);

OPREG_OPERATOR(AliasWithName)
    .doc("Alias, with a note for the tools that export Detectron2's models.")
    .with(declare_alias)
    .optional_arg("name", ArgType::String, "What they call the blob. It changes nothing here.")
    .ignore_args({"is_backward"});

void plan_nothing(PlanContext&) {}
void run_nothing(RunContext&) {}

OPREG_OPERATOR(ZeroGradient)
    .doc("Does nothing, but gives X a gradient of zeros if it would otherwise have none.")
    .input("X", kTensors, "Any tensor.")
    .trait(traits::kStartsGradient)
    .plan(plan_nothing)
    .cpu(run_nothing);

void plan_free(PlanContext& c) {
  OPREG_CHECK(c.num_outputs() == c.num_inputs(), "the outputs must be the ", c.num_inputs(),
              " inputs, got ", c.num_outputs());
  for (int i = 0; i < c.num_inputs(); ++i) c.set_output(i, c.input(i).dtype, {0});
}

OPREG_OPERATOR(Free)
    .doc("Releases the memory of tensors.")
    .variadic_input("X", kTensors, "Tensors that are no longer needed.")
    .variadic_output("Y", "The same blobs, now empty.")
    .require_in_place("X", "Y")
    .effect(Effect::Stateful)
    .trait(traits::kKeepsValues)
    .plan(plan_free)
    .cpu(run_nothing)
    .not_differentiable();

struct Bounds {
  double least, most;
};

Bounds plan_ensure_clipped(PlanContext& c) {
  const Bounds bounds{c.has_arg("min") ? c.float_arg("min") : -HUGE_VAL,
                      c.has_arg("max") ? c.float_arg("max") : HUGE_VAL};
  OPREG_CHECK(bounds.least <= bounds.most, "min must be at most max, got ", bounds.least, " and ",
              bounds.most);
  if (c.has_input(1)) c.expect_min_rank(0, 1);
  plan_like_input(c);
  return bounds;
}

// Halves have kernels of their own, since widening would convert the whole table.
template <class T>
void clip(T* values, int64_t count, Bounds bounds) {
  if constexpr (std::is_floating_point_v<T>) {
    const auto least = static_cast<T>(bounds.least), most = static_cast<T>(bounds.most);
    for (int64_t i = 0; i < count; ++i) values[i] = std::min(std::max(values[i], least), most);
  } else {
    constexpr int64_t kBlock = 512;
    float block[kBlock];
    for (int64_t first = 0; first < count; first += kBlock) {
      const int64_t size = std::min(kBlock, count - first);
      convert_elements(DType::Float32, block, dtype_of<T>, values + first, size);
      clip(block, size, bounds);
      convert_elements(dtype_of<T>, values + first, DType::Float32, block, size);
    }
  }
}

template <class T>
void run_ensure_clipped(RunContext& c, const Bounds& bounds) {
  const Shape& shape = c.input(0).shape();
  const Indices rows = c.has_input(1) ? c.checked_indices(1, shape[0]) : Indices{};
  run_copy(c);
  T* y = c.output<T>(0);
  if (c.has_input(1)) {
    const int64_t width = shape.product_from(1);
    for (int64_t k = 0; k < rows.size; ++k) clip(y + rows[k] * width, width, bounds);
  } else {
    parallel_for(shape.size(), grain_for(1),
                 [&](int64_t begin, int64_t end) { clip(y + begin, end - begin, bounds); });
  }
}

OPREG_OPERATOR(EnsureClipped)
    .doc("Clips a parameter after an update: all of it, or the rows that a sparse update touched.")
    .input("param", kFloats, "The parameter.")
    .optional_input("indices", kIndices, "The rows to clip.")
    .optional_input("grad", kFloats, "Not read.")
    .output("clipped", "The parameter, usually in place.")
    .optional_arg("min", ArgType::Float, "The least value. By default there is none.")
    .optional_arg("max", ArgType::Float, "The greatest value. By default there is none.")
    .allow_in_place("param", "clipped")
    .plan(plan_ensure_clipped)
    .cpu(OPREG_EACH(run_ensure_clipped, float, double, Float16, BFloat16))
    .not_differentiable();

}  // namespace
}  // namespace opreg
