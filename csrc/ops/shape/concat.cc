// Joining tensors along an axis, and cutting them apart.
#include "core/traits.h"
#include "core/tuning.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

// The whole is `rows` rows, and in each the parts have `sizes` blocks of `block_bytes`.
struct Parts {
  Ints sizes;
  int64_t rows, block_bytes, row_bytes;
  std::vector<StridedCopy> copies;  // One for each part, unless they go row by row.
};

// `ends(k)` gives the destination and the source for part k.
template <bool Joining, class Ends>
void move_parts(const Parts& parts, const Ends& ends) {
  const auto count = static_cast<int>(parts.sizes.size());
  if (!parts.copies.empty()) {
    for (int k = 0; k < count; ++k) parts.copies[k](ends(k).first, ends(k).second);
    return;
  }
  parallel_for(parts.rows, grain_for(parts.row_bytes / 4), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin, at = begin * parts.row_bytes; row < end; ++row) {
      for (int k = 0; k < count; ++k) {
        const int64_t bytes = parts.sizes[k] * parts.block_bytes;
        if (bytes == 0) continue;
        std::memcpy(static_cast<char*>(ends(k).first) + (Joining ? at : row * bytes),
                    static_cast<const char*>(ends(k).second) + (Joining ? row * bytes : at), bytes);
        at += bytes;
      }
    }
  });
}

void declare_axis(Schema& schema) {
  schema.optional_arg("axis", ArgType::Int, "By default, the channel axis that `order` implies.")
      .arg("order", "NCHW", "Without `axis`: NCHW means axis 1, and NHWC axis 3.")
      .arg("add_axis", 0, "Whether the parts lack the axis, as in a stack.");
}

// `rank` is that of the whole.
int joined_axis(const PlanContext& c, int rank) {
  if (c.has_arg("axis")) return c.axis_arg("axis", rank);
  return normalize_axis(channels_last(c) ? 3 : 1, rank);
}

Parts plan_parts(const TensorInfo& whole, int axis, Ints sizes, bool joining) {
  const Shape& shape = whole.shape;
  const View all({shape.product(0, axis), shape[axis], shape.product_from(axis + 1)});
  const int64_t block_bytes = all.axes[2].size * element_size(whole.dtype);
  Parts parts{std::move(sizes), all.axes[0].size, block_bytes, block_bytes * shape[axis], {}};
  // Part by part, a whole that is too large for the cache would be passed over many times.
  const bool wide = parts.row_bytes >= 64 * static_cast<int64_t>(parts.sizes.size());
  const bool large = parts.rows >= 64 && parts.rows * parts.row_bytes > tuning::kLargeConcatBytes;
  if (wide && large && whole.dtype != DType::String) return parts;
  int64_t start = 0;
  for (const int64_t size : parts.sizes) {
    View part = all;
    part.narrow(1, start, size);
    parts.copies.push_back(joining ? StridedCopy(whole.dtype, part, part.dense())
                                   : StridedCopy(whole.dtype, part));
    start += size;
  }
  return parts;
}

DType joined_type(const PlanContext& c) {
  const DType first = c.input(0).dtype;
  DType joined = first;
  for (int i = 1; i < c.num_inputs(); ++i) {
    const DType part = c.input(i).dtype;
    if (part == first) continue;
    joined = widened(first);
    OPREG_CHECK(c.bool_arg("widen") && widened(part) == joined, c.input_name(i), " must be ", first,
                " like ", c.input_name(0), ", got ", part);
  }
  return joined;
}

Parts plan_concat(PlanContext& c) {
  const bool stacks = c.bool_arg("add_axis");
  const TensorInfo& first = c.input(0);
  const int axis = joined_axis(c, first.rank() + stacks);
  Ints sizes;
  int64_t total = 0;
  for (int i = 0; i < c.num_inputs(); ++i) {
    const Shape& part = c.input(i).shape;
    if (stacks) c.expect_same_shape(i, 0);
    OPREG_CHECK(stacks || (part.rank() == first.rank() &&
                           part.with(axis, first.shape[axis]) == first.shape),
                c.input_name(i), " has shape ", part, ", which may differ from that of ",
                c.input_name(0), ", ", first.shape, ", only on axis ", axis);
    sizes.push_back(stacks ? 1 : part[axis]);
    total = checked_add(total, sizes.back());
    OPREG_CHECK(!c.has_output(1) || sizes.back() <= INT32_MAX, "the size ", sizes.back(),
                " does not fit the int32 output split_info");
  }
  c.set_output(0, joined_type(c),
               stacks ? first.shape.inserted(axis, total) : first.shape.with(axis, total));
  c.set_output(1, DType::Int32, {c.num_inputs()});
  return plan_parts(c.outputs()[0].info, axis, std::move(sizes), true);
}

void run_concat(RunContext& c, const Parts& parts) {
  Tensor& whole = c.output(0);
  std::vector<Tensor> wider;  // Stays empty if all parts have one type.
  for (int i = 0; i < c.num_inputs(); ++i) {
    const Tensor& part = c.input(i);
    if (part.dtype() == whole.dtype()) continue;
    wider.resize(c.num_inputs());
    wider[i] = Tensor(whole.dtype(), part.shape());
    convert_elements(whole.dtype(), wider[i].raw(), part.dtype(), part.raw(), part.size());
  }
  move_parts<true>(parts, [&](int i) {
    const Tensor& part = c.input(i).dtype() == whole.dtype() ? c.input(i) : wider[i];
    return std::pair(whole.raw(), part.raw());
  });
  if (int32_t* sizes = c.output<int32_t>(1)) {
    std::copy(parts.sizes.begin(), parts.sizes.end(), sizes);
  }
}

Ints split_sizes(PlanContext& c, int64_t total) {
  const int count = c.num_outputs();
  Ints sizes = input_or_arg(c, 1, "split");
  if (sizes.empty()) {
    const int64_t each = ceil_div(total, count);
    OPREG_CHECK(total % count == 0 || c.bool_arg("uneven"), "an axis of size ", total,
                " does not split evenly into ", count, " outputs");
    for (int j = 0; j < count; ++j) sizes.push_back(std::clamp<int64_t>(total - j * each, 0, each));
  }
  OPREG_CHECK(sizes.size() == static_cast<size_t>(count), "split ", sizes,
              " must have one size for each of the ", count, " outputs");
  int64_t sum = 0;
  for (const int64_t size : sizes) {
    OPREG_CHECK(size >= 0, "split ", sizes, " has a negative size");
    sum = checked_add(sum, size);
  }
  OPREG_CHECK(sum == total, "split ", sizes, " must add up to the size of the axis, ", total);
  return sizes;
}

Parts plan_split(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  const int axis = joined_axis(c, x.rank());
  const bool unstacks = c.bool_arg("add_axis");
  OPREG_CHECK(!unstacks || x.shape[axis] == c.num_outputs(), "with add_axis, axis ", axis,
              " of shape ", x.shape, " must have one entry for each of the ", c.num_outputs(),
              " outputs");
  Ints sizes = unstacks ? Ints(c.num_outputs(), 1) : split_sizes(c, x.shape[axis]);
  for (int j = 0; j < c.num_outputs(); ++j) {
    c.set_output(j, x.dtype, unstacks ? x.shape.erased(axis) : x.shape.with(axis, sizes[j]));
  }
  return plan_parts(x, axis, std::move(sizes), false);
}

void run_split(RunContext& c, const Parts& parts) {
  move_parts<false>(parts, [&](int j) { return std::pair(c.output(j).raw(), c.input(0).raw()); });
}

void declare_concat(Schema& schema) {
  schema
      .variadic_input("parts", kTensors,
                      "Tensors of one type whose shapes differ only on the axis.")
      .output("Y", "The parts, one after another.")
      .optional_output("split_info", "Each part's size on the axis, as int32.")
      .with(declare_axis)
      .trait(traits::kMovesAxes, "insert")
      .arg("widen", 0,
           "Whether types may mix: halves and float32 give float32, and integers int64.")
      .plan(plan_concat)
      .cpu(run_concat);
}

void declare_split(Schema& schema) {
  schema.input("X", kTensors, "The tensor to cut.")
      .optional_input("sizes", kIndices, "In place of the argument `split`.")
      .variadic_output("parts", "Consecutive parts of X.")
      .with(declare_axis)
      .trait(traits::kMovesAxes, "remove")
      .optional_arg("split", ArgType::Ints, "Each part's size on the axis. By default, all equal.")
      .arg("uneven", 0, "Without `split`: whether the last parts may be smaller than the others.")
      .plan(plan_split)
      .cpu(run_split);
}

OPREG_OPERATOR(Concat).doc("Joins tensors along an axis.").with(declare_concat);
OPREG_OPERATOR(Split).doc("Cuts a tensor into parts along an axis.").with(declare_split);
OPREG_OPERATOR(DepthConcat).doc("An older name for Concat.").with(declare_concat);
OPREG_OPERATOR(DepthSplit).doc("An older name for Split.").with(declare_split);

}  // namespace
}  // namespace opreg
