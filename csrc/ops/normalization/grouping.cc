#include "ops/normalization/grouping.h"

namespace opreg {
namespace {

using AxisSet = uint32_t;

AxisSet axes_arg(const PlanContext& c, int rank) {
  AxisSet axes = 0;
  for (const int64_t given : c.ints_arg("axes")) {
    const AxisSet axis = 1u << normalize_axis(given, rank, "axes");
    OPREG_CHECK(!(axes & axis), "axes names an axis twice: ", c.ints_arg("axes"));
    axes |= axis;
  }
  return axes;
}

// Fills inner, channels, outer and, if `slots` is 4, batches: in turn reduced and kept.
Grouping reduce_over(const TensorInfo& x, AxisSet reduced, int slots) {
  const auto is_reduced = [&](int64_t axis) { return (reduced >> axis & 1) != 0; };
  int64_t sizes[kMaxRank + 4];
  std::fill_n(sizes, kMaxRank + 4, 1);
  int slot = 0;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (x.shape[axis] == 1) continue;
    slot += is_reduced(axis) != (slot % 2 == 0);
    sizes[slot] *= x.shape[axis];
  }
  if (slot < slots) return {{sizes[3], sizes[2], sizes[1], sizes[0]}};

  Ints order;
  int64_t totals[] = {1, 1};
  for (const bool part : {false, true}) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (is_reduced(axis) != part) continue;
      order.push_back(axis);
      totals[part] *= x.shape[axis];
    }
  }
  View sorted(x.shape);
  sorted.permute(order);
  const DType dtype = widened(x.dtype);
  return {{1, 1, totals[0], totals[1]},
          true,
          StridedCopy(dtype, sorted),
          StridedCopy(dtype, sorted, sorted.dense())};
}

int channel_axis(const PlanContext& c, int x) {
  const int rank = c.expect_min_rank(x, 2).rank();
  return c.choice_arg("order", {"NCHW", "NHWC"}) == 0 ? 1 : rank - 1;
}

}  // namespace

Grouping group_by_channel(const PlanContext& c, int x) {
  const TensorInfo& info = c.input(x);
  const AxisSet axes = c.has_arg("axes") ? axes_arg(c, info.rank()) : ~(1u << channel_axis(c, x));
  return reduce_over(info, axes, 3);
}

Grouping group_by_example(const PlanContext& c, int x, int64_t groups) {
  const int axis = channel_axis(c, x);
  const Shape& shape = c.input(x).shape;
  const int64_t channels = shape[axis];
  OPREG_CHECK(groups == 0 || (channels >= groups && channels % groups == 0), "the ", channels,
              " channels of ", c.input_name(x), " cannot be divided into ", groups, " groups");
  return {{shape[0], shape.product(1, axis), channels, shape.product_from(axis + 1),
           groups == 0 ? 1 : channels / groups}};
}

Grouping group_along_axes(const PlanContext& c, int x) {
  const TensorInfo& info = c.input(x);
  const int rank = info.rank();
  return reduce_over(info, c.has_arg("axes") ? axes_arg(c, rank) : 1u << c.axis_arg("axis", rank),
                     4);
}

ChannelLayout group_by_row(const PlanContext& c, int x) {
  const Shape& shape = c.input(x).shape;
  const int axis = c.axis_arg("axis", shape.rank());
  const int64_t width = shape.product_from(axis);
  return {shape.product(0, axis), 1, width, 1, width};
}

void expect_parameters(const PlanContext& c, int x, std::initializer_list<int> inputs,
                       int64_t size) {
  const DType dtype = c.input(x).dtype;
  for (const int i : inputs) {
    if (!c.has_input(i)) continue;
    c.expect_size(i, size);
    const DType given = c.input(i).dtype;
    OPREG_CHECK(given == dtype || given == widened(dtype), c.input_name(i), " must be ",
                dtype | widened(dtype), " to go with ", c.input_name(x), ", got ", given);
  }
}

double epsilon_arg(const PlanContext& c, const char* name) {
  const double epsilon = c.float_arg(name);
  OPREG_CHECK(epsilon >= 0, name, " must not be negative, got ", epsilon);
  return epsilon;
}

void order_argument(Schema& s) {
  s.arg("order", "NCHW",
        "\"NCHW\" has the channels second, and \"NHWC\" last, at any rank from 2.");
}

void channel_arguments(Schema& s) {
  s.with(order_argument)
      .optional_arg("axes", ArgType::Ints,
                    "In place of `order`: the axes that a channel spans. Each position along the "
                    "others is a channel.");
}

}  // namespace opreg
