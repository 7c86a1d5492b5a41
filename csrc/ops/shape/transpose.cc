// Operators that reorder axes.
#include <numeric>

#include "core/traits.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

Schema& declare_reordering(const char* name, const char* doc, Planner plan, const char* x_doc,
                           const char* y_doc) {
  return declare(name)
      .doc(doc)
      .input("X", kTensors, x_doc)
      .output("Y", y_doc)
      .plan(plan)
      .cpu(run_strided_copy);
}

StridedCopy plan_permutation(PlanContext& c, const Ints& order) {
  const TensorInfo& x = c.input(0);
  Shape shape;
  for (const int64_t axis : order) shape.push_back(x.shape[static_cast<int>(axis)]);
  c.set_output(0, x.dtype, shape);
  return {x.dtype, View(x.shape).permute(order)};
}

StridedCopy plan_transpose(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  Ints order = c.ints_arg("axes");
  if (order.empty()) {
    for (int axis = x.rank(); axis-- > 0;) order.push_back(axis);
  }
  OPREG_CHECK(order.size() == static_cast<size_t>(x.rank()), "axes ", order,
              " must be a permutation of the axes of shape ", x.shape);
  return plan_permutation(c, distinct_axes(order, x.rank()));
}

template <bool ToLast>
StridedCopy plan_move_channels(PlanContext& c) {
  Ints order(c.expect_min_rank(0, 3).rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, ToLast ? order.begin() + 2 : order.end() - 1, order.end());
  return plan_permutation(c, order);
}

template <bool Undo>
StridedCopy plan_shuffle(PlanContext& c) {
  const TensorInfo& x = c.expect_min_rank(0, 2);
  const int axis = channels_last(c) ? x.rank() - 1 : 1;
  const int64_t groups = c.int_arg("group", 1), each = x.shape[axis] / groups;
  OPREG_CHECK(x.shape[axis] % groups == 0, "group ", groups, " does not divide the ", x.shape[axis],
              " channels of ", c.input_name(0));
  c.set_output(0, x);
  if (x.size() == 0) return {};
  View view({x.shape.product(0, axis), Undo ? each : groups, Undo ? groups : each,
             x.shape.product_from(axis + 1)});
  return {x.dtype, view.permute({0, 2, 1, 3})};
}

void declare_groups(Schema& schema) {
  schema.arg("group", 1, "The number of groups.")
      .arg("order", "NCHW", "NCHW or NHWC.")
      .ignore_args({"kernel"});
}

OPREG_DECLARATIONS {
  declare_reordering("Transpose", "Permutes the axes of X.", plan_transpose, "Any tensor.",
                     "Its axis i is axis `axes[i]` of X.")
      .optional_arg("axes", ArgType::Ints, "A permutation. By default, the axes reversed.")
      .trait(traits::kMovesAxes, "permute");
  declare_reordering("NCHW2NHWC", "Moves the channels from axis 1 to the last axis.",
                     plan_move_channels<true>, "[N, C, ...].", "[N, ..., C].")
      .gradient("NHWC2NCHW", {"dY"}, {"dX"});
  declare_reordering("NHWC2NCHW", "Moves the channels from the last axis to axis 1.",
                     plan_move_channels<false>, "[N, ..., C].", "[N, C, ...].")
      .gradient("NCHW2NHWC", {"dY"}, {"dX"});
  declare_reordering("ChannelShuffle", "Interleaves groups of channels, as in ShuffleNet.",
                     plan_shuffle<false>, "Images.",
                     "The first channel of each group, then the second, and so on.")
      .with(declare_groups)
      .trait(traits::kOrdered)
      .gradient("ChannelShuffleGradient", {"dY"}, {"dX"});
}

OPREG_OPERATOR(ChannelShuffleGradient)
    .doc("The gradient of ChannelShuffle, which is also its inverse.")
    .input("dY", kTensors, "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .with(declare_groups)
    .plan(plan_shuffle<true>)
    .cpu(run_strided_copy)
    .gradient("ChannelShuffle", {"ddX"}, {"ddY"});

// Between padded images and their blocks.
struct Blocks {
  Shape padded;  // Only if there is padding.
  StridedCopy interior, rearrange;
};

// `space` is the shape without padding.
Blocks plan_blocks(PlanContext& c, const Shape& space, bool to_batch) {
  const DType dtype = c.input(0).dtype;
  const int64_t block = c.int_arg("block_size"), pad = c.int_arg("pad");
  const int h = channels_last(c) ? 1 : 2, w = h + 1;
  const Shape padded = space.with(h, space[h] + 2 * pad).with(w, space[w] + 2 * pad);
  if (padded.checked_size() == 0) return {};
  View blocks(padded), interior(padded);
  blocks.split(w, padded[w] / block, block).split(h, padded[h] / block, block);
  blocks.permute(h == 1 ? Ints{2, 4, 0, 1, 3, 5} : Ints{3, 5, 0, 1, 2, 4});
  interior.narrow(h, pad, space[h]).narrow(w, pad, space[w]);
  const Shape scratch = pad ? padded : Shape{};
  if (to_batch) return {scratch, {dtype, interior, interior.dense()}, {dtype, blocks}};
  return {scratch, {dtype, interior}, {dtype, blocks, blocks.dense()}};
}

Blocks plan_space_to_batch(PlanContext& c) {
  const TensorInfo& x = c.expect_rank(0, 4);
  const int64_t block = c.int_arg("block_size", 1), pad = c.int_arg("pad", 0, INT32_MAX);
  Shape shape = x.shape.with(0, checked_mul(x.shape[0], checked_mul(block, block)));
  const int first = channels_last(c) ? 1 : 2;
  for (const int axis : {first, first + 1}) {
    const int64_t size = shape[axis] + 2 * pad;
    OPREG_CHECK(size % block == 0, "block_size ", block, " does not divide ", size,
                ", the padded size of axis ", axis);
    shape[axis] = size / block;
  }
  c.set_output(0, x.dtype, shape);
  return plan_blocks(c, x.shape, true);
}

void run_space_to_batch(RunContext& c, const Blocks& plan) {
  if (plan.padded.rank() == 0) return run_strided_copy(c, plan.rearrange);
  const DType dtype = c.input(0).dtype();
  const Scratch<char> padded(plan.padded.size() * element_size(dtype));
  fill_elements(dtype, padded.data(), nullptr, plan.padded.size());
  plan.interior(padded.data(), c.input(0).raw());
  plan.rearrange(c.output(0).raw(), padded.data());
}

Blocks plan_batch_to_space(PlanContext& c) {
  const TensorInfo& x = c.expect_rank(0, 4);
  const int64_t block = c.int_arg("block_size", 1), pad = c.int_arg("pad", 0, INT32_MAX);
  const int64_t area = checked_mul(block, block);
  OPREG_CHECK(x.shape[0] % area == 0, "the square of block_size ", block,
              " does not divide the batch size, ", x.shape[0]);
  Shape shape = x.shape.with(0, x.shape[0] / area);
  const int first = channels_last(c) ? 1 : 2;
  for (const int axis : {first, first + 1}) {
    const int64_t size = checked_mul(shape[axis], block);
    OPREG_CHECK(size >= 2 * pad, "pad ", pad, " cannot be cut from both ends of axis ", axis,
                ", of size ", size);
    shape[axis] = size - 2 * pad;
  }
  c.set_output(0, x.dtype, shape);
  return plan_blocks(c, shape, false);
}

void run_batch_to_space(RunContext& c, const Blocks& plan) {
  if (plan.padded.rank() == 0) return run_strided_copy(c, plan.rearrange);
  const Scratch<char> padded(c.input(0).bytes());
  plan.rearrange(padded.data(), c.input(0).raw());
  plan.interior(c.output(0).raw(), padded.data());
}

void declare_blocks(Schema& schema) {
  schema.arg("block_size", 2, "The side of a block, B.")
      .arg("pad", 0, "The width of the border of zeros around the whole images.")
      .arg("order", "NCHW", "NCHW or NHWC.");
}

OPREG_OPERATOR(SpaceToBatch)
    .doc("Pads images, then makes a smaller image of each position within their blocks.")
    .input("X", kPlain, "[N, C, H, W].")
    .output("Y", "[B * B * N, C, (H + 2 pad) / B, (W + 2 pad) / B].")
    .with(declare_blocks)
    .plan(plan_space_to_batch)
    .cpu(run_space_to_batch)
    .gradient("BatchToSpace", {"dY"}, {"dX"});

OPREG_OPERATOR(BatchToSpace)
    .doc("The inverse of SpaceToBatch.")
    .input("X", kPlain, "[B * B * N, C, H, W].")
    .output("Y", "[N, C, H * B - 2 pad, W * B - 2 pad].")
    .with(declare_blocks)
    .plan(plan_batch_to_space)
    .cpu(run_batch_to_space)
    .gradient("SpaceToBatch", {"dY"}, {"dX"});

}  // namespace
}  // namespace opreg
