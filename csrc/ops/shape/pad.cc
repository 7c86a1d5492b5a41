// Padding, which crops where it is negative.
#include "core/traits.h"
#include "kernels/movement/copy_rows.h"
#include "ops/common/long_sums.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

enum class Mode { Constant, Reflect, Edge, Wrap };

constexpr int64_t kMaxPad = int64_t{1} << 48;

// `count` elements in each of `height` consecutive rows. `plain` is negative for the constant.
struct Patch {
  int64_t padded, plain, count, height;
};

struct Band {
  int64_t source, height;  // The source is a row, or -1 for the constant.
};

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

  // Calls `run(patch)` for patches that cover rows [begin, end) of the padded tensor.
  template <class Run>
  void for_each_patch(int64_t begin, int64_t end, const Run& run) const {
    if (begin == end) return;
    const int last = plain.rank() - 1;
    const int64_t width = padded[last];
    const int64_t left = std::clamp<int64_t>(before[last], 0, width);
    const int64_t right = std::clamp<int64_t>(before[last] + plain[last], left, width);
    for (int64_t row = begin; row < end;) {
      const Band band = band_at(row, end);
      const auto emit = [&](int64_t at, int64_t i, int64_t count) {
        const int64_t from = i < 0 ? -1 : (band.source * plain[last] + i) * inner;
        if (count) run(Patch{(row * width + at) * inner, from, count * inner, band.height});
      };
      const auto border = [&](int64_t first, int64_t stop) {
        if (mode == Mode::Constant) return emit(first, -1, stop - first);
        for (int64_t at = first; at < stop; ++at) emit(at, source(last, at), 1);
      };
      if (band.source < 0) {
        emit(0, -1, width);
      } else {
        emit(left, left - before[last], right - left);
        border(0, left);
        border(right, width);
      }
      row += band.height;
    }
  }

  // The rows from `row` on that come from consecutive rows, or as many as stay in cache.
  Band band_at(int64_t row, int64_t end) const {
    const int up = plain.rank() - 2;
    const int64_t most = std::min(end - row, grain_for(16 * padded.back() * inner));
    Band band{0, up < 0 ? most : 1};
    int64_t stride = 1;
    for (int axis = up; axis >= 0; stride *= plain[axis--]) {
      const int64_t at = row % padded[axis], i = source(axis, at);
      if (i < 0) return {-1, band.height};
      if (axis == up && i == at - before[up]) {
        band.height = std::min({most, plain[up] - i, padded[up] - at});
      }
      band.source += i * stride;
      row /= padded[axis];
    }
    band.source += row * stride;
    return band;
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
  const int64_t y_row = plan.padded.back() * plan.inner, x_row = plan.plain.back() * plan.inner;
  const auto write = [=](Patch p) {
    T* to = y + p.padded;
    const int64_t bytes = p.count * sizeof(T);
    if (p.plain < 0) {
      for (int64_t r = 0; r < p.height; ++r) std::fill_n(to + r * y_row, p.count, value);
    } else if (p.count == 1) {
      for (int64_t r = 0; r < p.height; ++r) to[r * y_row] = x[p.plain + r * x_row];
    } else {
      copy_rows(to, y_row * sizeof(T), x + p.plain, x_row * sizeof(T), p.height, bytes);
    }
  };
  parallel_for(plan.outer * plan.rows_per_slab(), grain_for(y_row),
               [&](int64_t begin, int64_t end) { plan.for_each_patch(begin, end, write); });
}

void run_pad(RunContext& c, const Padding& plan) {
  constexpr decltype(&pad<uint8_t>) kBySize[] = {pad<uint8_t>, pad<uint16_t>, pad<uint32_t>,
                                                 pad<uint64_t>};
  Tensor& y = c.output(0);
  if (y.size() == 0) return;
  const Tensor& value = c.has_input(3) ? c.input(3) : plan.value;
  kBySize[__builtin_ctzll(element_size(y.dtype()))](y.raw(), c.input(0).raw(), value.raw(), plan);
}

// About the most copies that one element has.
int64_t most_copies(const Padding& plan) {
  if (plan.mode == Mode::Constant || plan.plain.size() == 0) return 1;
  if (plan.mode != Mode::Edge) return plan.padded.size() / plan.plain.size();
  int64_t copies = 1;
  for (int axis = 0; axis < plan.plain.rank(); ++axis) {
    const int64_t after = plan.padded[axis] - plan.plain[axis] - plan.before[axis];
    copies *= std::min(1 + std::max({plan.before[axis], after, int64_t{0}}), plan.padded[axis]);
  }
  return copies;
}

template <class T>
void run_pad_gradient(RunContext& c, const Padding& plan) {
  const T* dy = c.input<T>(0);
  T* dx = c.output<T>(0);
  if (c.output(0).size() == 0) return;
  const int64_t slab = plan.plain.size() * plan.inner;
  const int64_t rows = c.input(0).size() ? plan.rows_per_slab() : 0;
  const int64_t y_row = plan.padded.back() * plan.inner, x_row = plan.plain.back() * plan.inner;
  const auto add = [=](Patch p) {
    for (int64_t r = 0; r < p.height && p.plain >= 0; ++r) {
      for (int64_t i = 0; i < p.count; ++i)
        dx[p.plain + r * x_row + i] += dy[p.padded + r * y_row + i];
    }
  };
  const int64_t batch = grain_for(8 * slab);  // Slabs that stay in cache once they are zeroed.
  parallel_for(plan.outer, grain_for(2 * slab), [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; k += batch) {
      const int64_t stop = std::min(k + batch, end);
      std::fill(dx + k * slab, dx + stop * slab, T{0});
      plan.for_each_patch(k * rows, stop * rows, add);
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
    .trait(traits::kGradientOf, "Pad")
    .plan(plan_pad<true>)
    .cpu(OPREG_SUMMING(run_pad_gradient, most_copies));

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
    .trait(traits::kOrdered)
    .plan(plan_pad_image<false>)
    .cpu(run_pad)
    .gradient("PadImageGradient", {"dY"}, {"dX"});

OPREG_OPERATOR(PadImageGradient)
    .doc("The gradient of PadImage.")
    .input("dY", kFloats, "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(declare_image_pads)
    .plan(plan_pad_image<true>)
    .cpu(OPREG_SUMMING(run_pad_gradient, most_copies));

}  // namespace
}  // namespace opreg
