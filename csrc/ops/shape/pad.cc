// Padding, which crops where it is negative.
#include "ops/shape/moves.h"

namespace opreg {
namespace {

enum class Mode { Constant, Reflect, Edge, Wrap };

constexpr int64_t kMaxPad = int64_t{1} << 48;

// The padded tensor is walked as rows along the last padded axis. Each position of a row is a
// block of `inner` elements, and `outer` counts the leading slabs, which no padding mixes.
struct Padding {
  Mode mode;
  Shape plain, padded, before;  // From the first padded axis to the last.
  int64_t outer, inner;
  Tensor value;

  // The position that `at` is a copy of, or -1 for the constant.
  int64_t source(int axis, int64_t at) const {
    const int64_t size = plain[axis], i = at - before[axis];
    if (i >= 0 && i < size) return i;
    if (mode == Mode::Constant) return -1;
    if (mode == Mode::Edge || size == 1) return i < 0 ? 0 : size - 1;
    const int64_t period = mode == Mode::Wrap ? size : 2 * size - 2;
    const int64_t phase = i % period + (i % period < 0 ? period : 0);
    return phase < size ? phase : period - phase;
  }

  // Calls `run(padded_at, plain_at, count)` for runs of elements that cover rows [begin, end) of
  // the padded tensor. `plain_at` is negative for the constant.
  template <class Run>
  __attribute__((flatten)) void for_each_run(int64_t begin, int64_t end, Run run) const {
    const int last = plain.rank() - 1;
    const int64_t width = padded[last];
    const int64_t left = std::clamp<int64_t>(before[last], 0, width);
    const int64_t right = std::clamp<int64_t>(before[last] + plain[last], left, width);
    const bool copies = mode != Mode::Constant && begin < end;
    const Scratch<int64_t> border_sources(copies ? left + width - right : 0);
    for (int64_t k = 0; copies && k < left + width - right; ++k) {
      border_sources[k] = source(last, k < left ? k : k - left + right);
    }
    const Shape strides = plain.strides();
    const int64_t slab_size = plain.size();
    Shape index = padded;
    int64_t slab = begin;
    for (int axis = last - 1; axis >= 0 && begin < end; --axis) {
      index[axis] = slab % padded[axis];
      slab /= padded[axis];
    }
    for (int64_t row = begin; row < end; ++row) {
      int64_t from = slab * slab_size;
      bool constant = false, carry = true;
      for (int axis = last - 1; axis >= 0; --axis) {
        const int64_t i = source(axis, index[axis]);
        constant |= i < 0;
        from += i * strides[axis];
        if (carry && (carry = ++index[axis] == padded[axis])) index[axis] = 0;
      }
      slab += carry;
      const auto emit = [&, inner = inner](int64_t at, int64_t i, int64_t count) {
        if (count) run((row * width + at) * inner, i < 0 ? -1 : (from + i) * inner, count * inner);
      };
      const auto border = [&](int64_t first, int64_t stop, const int64_t* sources) {
        if (!copies) return emit(first, -1, stop - first);
        for (int64_t at = first; at < stop; ++at) emit(at, *sources++, 1);
      };
      if (constant) {
        emit(0, -1, width);
      } else {
        border(0, left, border_sources.data());
        emit(left, left - before[last], right - left);
        border(right, width, border_sources.data() + (copies ? left : 0));
      }
    }
  }

  int64_t rows_per_slab() const { return padded.product(0, padded.rank() - 1); }
};

// `pads` has each axis's leading pad, then each one's trailing pad. For a gradient, input 0 is
// the padded tensor.
Padding plan_padding(PlanContext& c, const Ints& axes, const Ints& pads, bool gradient) {
  const TensorInfo& x = c.input(0);
  OPREG_CHECK(pads.size() == 2 * axes.size(), "pads must have ", 2 * axes.size(),
              " entries, two for each padded axis, got ", pads);
  const auto mode =
      static_cast<Mode>(c.choice_arg("mode", {"constant", "reflect", "edge", "wrap"}));
  Shape result = x.shape, before = Shape::filled(x.rank(), 0);
  int first = x.rank(), stop = 0;
  for (size_t k = 0; k < axes.size(); ++k) {
    const auto axis = static_cast<int>(axes[k]);
    const int64_t lead = pads[k], trail = pads[k + axes.size()];
    OPREG_CHECK(std::min(lead, trail) >= -kMaxPad && std::max(lead, trail) <= kMaxPad, "pads ",
                pads, " are too large");
    result[axis] += gradient ? -lead - trail : lead + trail;
    OPREG_CHECK(result[axis] >= 0, "pads ", pads, " remove more than all of axis ", axis,
                " of shape ", x.shape);
    before[axis] = lead;
    if (lead || trail) first = std::min(first, axis), stop = std::max(stop, axis + 1);
  }
  c.set_output(0, x.dtype, result);
  const Shape &plain = gradient ? result : x.shape, &padded = gradient ? x.shape : result;
  OPREG_CHECK(mode == Mode::Constant || plain.size() > 0 || padded.size() == 0, "mode '",
              c.string_arg("mode"), "' has nothing to copy from the empty shape ", plain);
  if (stop == 0) return {mode, {x.size()}, {x.size()}, {0}, 1, 1, {}};
  return {mode,
          plain.slice(first, stop),
          padded.slice(first, stop),
          before.slice(first, stop),
          plain.product(0, first),
          plain.product_from(stop),
          {}};
}

Padding with_value(const PlanContext& c, Padding plan) {
  const double value = c.float_arg("value");
  plan.value = Tensor(c.input(0).dtype, {});
  convert_elements(plan.value.dtype(), plan.value.raw(), DType::Float64, &value, 1);
  return plan;
}

// T is any type of the elements' size.
template <class T>
void pad(void* padded, const void* plain, const void* constant, const Padding& plan) {
  T* y = static_cast<T*>(padded);
  const T *x = static_cast<const T*>(plain), value = *static_cast<const T*>(constant);
  const int64_t grain = grain_for(plan.padded.back() * plan.inner + 32);
  parallel_for(plan.outer * plan.rows_per_slab(), grain, [&](int64_t begin, int64_t end) {
    plan.for_each_run(begin, end, [=](int64_t to, int64_t from, int64_t count) {
      if (count == 1) {
        y[to] = from < 0 ? value : x[from];
      } else if (from < 0) {
        std::fill_n(y + to, count, value);
      } else {
        std::memcpy(y + to, x + from, count * sizeof(T));
      }
    });
  });
}

void run_pad(RunContext& c, const Padding& plan) {
  constexpr decltype(&pad<uint8_t>) kBySize[] = {pad<uint8_t>, pad<uint16_t>, pad<uint32_t>,
                                                 pad<uint64_t>};
  Tensor& y = c.output(0);
  if (y.size() == 0) return;
  const Tensor& value = c.has_input(3) ? c.input(3) : plan.value;
  kBySize[__builtin_ctzll(element_size(y.dtype()))](y.raw(), c.input(0).raw(), value.raw(), plan);
}

template <class T>
void run_pad_gradient(RunContext& c, const Padding& plan) {
  const T* dy = c.input<T>(0);
  T* dx = c.output<T>(0);
  if (c.output(0).size() == 0) return;
  const int64_t slab = plan.plain.size() * plan.inner;
  const int64_t rows = c.input(0).size() ? plan.rows_per_slab() : 0;
  const int64_t batch = grain_for(8 * slab);  // Slabs that stay in cache once they are zeroed.
  parallel_for(plan.outer, grain_for(2 * slab), [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; k += batch) {
      const int64_t stop = std::min(k + batch, end);
      std::fill(dx + k * slab, dx + stop * slab, T{0});
      plan.for_each_run(k * rows, stop * rows, [&](int64_t from, int64_t to, int64_t count) {
        if (to < 0) return;
        for (int64_t i = 0; i < count; ++i) dx[to + i] += dy[from + i];
      });
    }
  });
}

void declare_mode(Schema& schema) {
  schema.arg("mode", "constant", "constant, reflect, edge or wrap, as in `numpy.pad`.")
      .arg("value", 0.0, "The constant.");
}

void declare_pads(Schema& schema) {
  schema.optional_input("pads", kIndices, "In place of the argument.")
      .optional_input("axes", kIndices, "In place of the argument.")
      .optional_arg("pads", ArgType::Ints, "The pad before each axis, then the pad after each.")
      .optional_arg("axes", ArgType::Ints, "The padded axes. By default, all.")
      .with(declare_mode);
}

template <bool Gradient>
Padding plan_pad(PlanContext& c) {
  if (c.has_input(3)) c.expect_size(3, 1);
  const int rank = c.input(0).rank();
  Ints axes = distinct_axes(input_or_arg(c, 2, "axes"), rank);
  if (axes.empty()) {
    for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
  }
  return with_value(c, plan_padding(c, axes, input_or_arg(c, 1, "pads"), Gradient));
}

OPREG_OPERATOR(Pad)
    .doc("Pads X along any axes. A negative pad crops.")
    .input("X", kPlain, "Any tensor.")
    .with(declare_pads)
    .optional_input("constant", like("X"), "One element, which overrides `value`.")
    .output("Y", "X with its border.")
    .plan(plan_pad<false>)
    .cpu(run_pad);

OPREG_OPERATOR(PadGradient)
    .doc("The gradient of Pad.")
    .input("dY", kFloats, "The gradient of Y.")
    .with(declare_pads)
    .output("dX", "The gradient of X.")
    .plan(plan_pad<true>)
    .cpu(OPREG_EACH(run_pad_gradient, float, double));

constexpr const char* kSides[] = {"pad_t", "pad_l", "pad_b", "pad_r"};

void declare_image_pads(Schema& schema) {
  schema.arg("pad", 0, "The pad on every side that has none of its own.");
  for (const char* side : kSides) schema.optional_arg(side, ArgType::Int, "The pad on one side.");
  schema.optional_arg("pads", ArgType::Ints, "All four: top, left, bottom, right.")
      .with(declare_mode)
      .arg("order", "NCHW", "NCHW or NHWC.")
      .ignore_args({"kernel", "kernels", "stride", "strides", "legacy_pad"});
}

template <bool Gradient>
Padding plan_pad_image(PlanContext& c) {
  c.expect_rank(0, 4);
  Ints pads = c.ints_arg("pads");
  if (pads.empty()) {
    for (const char* side : kSides) pads.push_back(c.int_arg(c.has_arg(side) ? side : "pad"));
  }
  return with_value(c, plan_padding(c, channels_last(c) ? Ints{1, 2} : Ints{2, 3}, pads, Gradient));
}

OPREG_OPERATOR(PadImage)
    .doc("Pads the height and width of images. A negative pad crops.")
    .input("X", kPlain, "A batch of images.")
    .output("Y", "The images with their borders.")
    .with(declare_image_pads)
    .plan(plan_pad_image<false>)
    .cpu(run_pad)
    .gradient("PadImageGradient", {"dY"}, {"dX"});

OPREG_OPERATOR(PadImageGradient)
    .doc("The gradient of PadImage.")
    .input("dY", kFloats, "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(declare_image_pads)
    .plan(plan_pad_image<true>)
    .cpu(OPREG_EACH(run_pad_gradient, float, double));

}  // namespace
}  // namespace opreg
