// Dropout (Srivastava et al. 2014), scaled while training so that testing is a plain copy.
#include "core/operator.h"
#include "core/traits.h"

namespace opreg {
namespace {

struct Dropping {
  bool active;
  double scale;
  uint32_t threshold;  // An element is kept if its 32 random bits are at least this.
};

Dropping plan_dropping(PlanContext& c) {
  c.set_output(0, c.input(0));
  if (c.bool_arg("is_test")) return {false, 1, 0};
  const double ratio = c.float_arg("ratio");
  OPREG_CHECK(ratio >= 0 && ratio < 1, "ratio must be in [0, 1), got ", ratio);
  return {true, 1 / (1 - ratio), static_cast<uint32_t>(ratio * 0x1p32)};
}

template <class T>
void scale_kept(T* y, const T* x, const uint8_t* mask, int64_t count, double scale) {
  const auto factor = static_cast<T>(scale);
  for (int64_t i = 0; i < count; ++i) y[i] = x[i] * (static_cast<T>(mask[i] != 0) * factor);
}

Dropping plan_dropout(PlanContext& c) {
  c.set_output(1, DType::Bool, c.input(0).shape);
  return plan_dropping(c);
}

template <class T>
void run_dropout(RunContext& c, const Dropping& plan) {
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  bool* mask = c.output<bool>(1);
  const int64_t size = c.input(0).size();
  if (!plan.active) {
    if (mask) std::fill_n(mask, size, true);
    return copy_elements(dtype_of<T>, y, x, size);
  }
  constexpr int64_t kBlock = 1024;
  const RandomStream stream = c.random();
  parallel_for(ceil_div(size, kBlock), grain_for(4 * kBlock), [&](int64_t begin, int64_t end) {
    uint8_t kept[kBlock];
    for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const int64_t count = std::min(kBlock, size - first);
      for (int64_t i = 0; i < count; i += 2) {
        const uint64_t bits = stream.bits((first + i) / 2);
        kept[i] = static_cast<uint32_t>(bits) >= plan.threshold;
        kept[i + 1] = bits >> 32 >= plan.threshold;
      }
      scale_kept(y + first, x + first, kept, count, plan.scale);
      if (mask) std::memcpy(mask + first, kept, count);
    }
  });
}

void declare_ratio(Schema& schema) {
  schema.arg("ratio", 0.5, "The chance that an element is dropped.")
      .arg("is_test", 0, "Whether to pass everything through unchanged.");
}

OPREG_OPERATOR(Dropout)
    .doc("Sets elements to zero at random, and divides the others by 1 - ratio.")
    .input("X", kFloats, "Any tensor.")
    .output("Y", "Shaped like X.")
    .optional_output("mask", "True where an element was kept. The gradient needs it.")
    .with(declare_ratio)
    .allow_in_place("X", "Y")
    .effect(Effect::Random)
    .trait(traits::kCopies)
    .plan(plan_dropout)
    .cpu(OPREG_EACH(run_dropout, float, double));

Dropping plan_dropout_gradient(PlanContext& c) {
  const Dropping plan = plan_dropping(c);
  OPREG_CHECK(!plan.active || c.has_input(1), "the input mask is needed unless is_test is set");
  if (plan.active) c.expect_same_shape(1, 0);
  return plan;
}

template <class T>
void run_dropout_gradient(RunContext& c, const Dropping& plan) {
  const T* dy = c.input<T>(0);
  T* dx = c.output<T>(0);
  const int64_t size = c.input(0).size();
  if (!plan.active) return copy_elements(dtype_of<T>, dx, dy, size);
  const auto* mask = static_cast<const uint8_t*>(c.input(1).raw());
  parallel_for(size, grain_for(1), [&](int64_t begin, int64_t end) {
    scale_kept(dx + begin, dy + begin, mask + begin, end - begin, plan.scale);
  });
}

OPREG_OPERATOR(DropoutGrad)
    .doc("The gradient of Dropout.")
    .input("dY", kFloats, "The gradient of Y.")
    .optional_input("mask", DType::Bool, "From Dropout. Not needed with `is_test`.")
    .output("dX", "The gradient of X.")
    .with(declare_ratio)
    .allow_in_place("dY", "dX")
    .plan(plan_dropout_gradient)
    .cpu(OPREG_EACH(run_dropout_gradient, float, double))
    .gradient("DropoutGrad", {"ddX", "mask"}, {"ddY"});

}  // namespace
}  // namespace opreg
