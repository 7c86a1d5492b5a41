// Operators that repeat elements. Each gradient adds up the copies.
#include "kernels/reduction/add_rows.h"
#include "ops/shape/moves.h"

namespace opreg {
namespace {

// to[o, i] = the sum over k of from[o, k, i], for rows `o` that may lie any distance apart.
struct Fold {
  int64_t outer, copies, inner;
  int64_t to_stride = inner, from_stride = copies * inner;
  int64_t to_offset = 0, from_offset = 0;
};

template <class T>
void fold(T* to, const T* from, const Fold& f) {
  constexpr int64_t kBlock = 2048, kFewCopies = 1024;
  const int64_t blocks = ceil_div(f.inner, kBlock);
  const int64_t grain = grain_for(std::min(f.copies, kBlock) * std::min(f.inner, kBlock));
  parallel_for(f.outer * blocks, grain, [&](int64_t begin, int64_t end) {
    int64_t row = begin / blocks, first = begin % blocks * kBlock;
    for (int64_t item = begin; item < end; ++item) {
      const int64_t count = std::min(kBlock, f.inner - first);
      T* out = to + f.to_offset + row * f.to_stride + first;
      const T* in = from + f.from_offset + row * f.from_stride + first;
      if (f.copies > kFewCopies) {
        add_rows(out, in, f.copies, count, f.inner);
      } else {
        for (int64_t i = 0; i < count; ++i) out[i] = f.copies ? in[i] : 0;
        for (int64_t k = 1; k < f.copies; ++k) {
          for (int64_t i = 0; i < count; ++i) out[i] += in[k * f.inner + i];
        }
      }
      first += kBlock;
      if (first >= f.inner) first = 0, ++row;
    }
  });
}

// Each fold reads what the one before it wrote.
template <class T>
void run_chained_folds(RunContext& c, const std::vector<Fold>& folds) {
  Tensor partial = c.input(0);
  for (const Fold& f : folds) {
    Tensor next = &f == &folds.back() ? c.output(0) : Tensor(dtype_of<T>, {f.outer, f.inner});
    fold(next.data<T>(), partial.data<T>(), f);
    partial = std::move(next);
  }
}

struct Tiling {
  int axis;
  int64_t tiles;
};

Tiling read_tiling(PlanContext& c) {
  const auto read = [&](int i, const char* name) {
    if (!c.has_input(i)) return c.int_arg(name);
    c.expect_size(i, 1);
    return c.input_ints(i)[0];
  };
  const Tiling tiling{normalize_axis(read(2, "axis"), c.input(0).rank()), read(1, "tiles")};
  OPREG_CHECK(tiling.tiles >= 0, "tiles must not be negative, got ", tiling.tiles);
  return tiling;
}

void declare_tiling(Schema& schema) {
  schema.optional_input("tiles", kIndices, "One element, which overrides the argument.")
      .optional_input("axis", kIndices, "One element, which overrides the argument.")
      .optional_arg("tiles", ArgType::Int, "The number of copies.")
      .optional_arg("axis", ArgType::Int, "The axis along which they are laid.")
      .ignore_args({"dynamic"});
}

StridedCopy plan_tile(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  const auto [axis, tiles] = read_tiling(c);
  c.set_output(0, x.dtype, x.shape.with(axis, checked_mul(x.shape[axis], tiles)));
  return {x.dtype, View(x.shape).repeat(axis, tiles)};
}

OPREG_OPERATOR(Tile)
    .doc("Lays copies of X one after another along an axis.")
    .input("X", kTensors, "Any tensor.")
    .with(declare_tiling)
    .output("Y", "The copies.")
    .plan(plan_tile)
    .cpu(run_strided_copy)
    .gradient("TileGradient", {"dY", "tiles", "axis"}, {"dX"});

std::vector<Fold> plan_tile_gradient(PlanContext& c) {
  const TensorInfo& dy = c.input(0);
  const auto [axis, tiles] = read_tiling(c);
  OPREG_CHECK(tiles > 0 && dy.shape[axis] % tiles == 0, "tiles ", tiles, " does not divide axis ",
              axis, " of ", c.input_name(0), ", of shape ", dy.shape);
  const Shape dx = dy.shape.with(axis, dy.shape[axis] / tiles);
  c.set_output(0, dy.dtype, dx);
  return {{dx.product(0, axis), tiles, dx.product_from(axis)}};
}

OPREG_OPERATOR(TileGradient)
    .doc("The gradient of Tile.")
    .input("dY", kFloats, "The gradient of Y.")
    .with(declare_tiling)
    .output("dX", "The sum over the copies.")
    .plan(plan_tile_gradient)
    .cpu(OPREG_EACH(run_chained_folds, float, double))
    .gradient("Tile", {"ddX", "tiles", "axis"}, {"ddY"});

Ints read_repeats(PlanContext& c, int i) {
  Ints repeats = input_or_arg(c, i, "repeats");
  for (const int64_t count : repeats) {
    OPREG_CHECK(count >= 0, "repeats must not be negative, got ", count);
  }
  return repeats;
}

void declare_tile_repeats(Schema& schema) {
  schema.optional_input("repeats", kIndices, "In place of the argument.")
      .optional_arg("repeats", ArgType::Ints, "The number of copies along each axis.");
}

Shape tiled_shape(Shape shape, const Ints& repeats) {
  OPREG_CHECK(repeats.size() == static_cast<size_t>(shape.rank()), "repeats ", repeats,
              " must have one entry for each axis of shape ", shape);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    shape[axis] = checked_mul(shape[axis], repeats[axis]);
  }
  return shape;
}

StridedCopy plan_numpy_tile(PlanContext& c) {
  const TensorInfo& x = c.input(0);
  const Ints repeats = read_repeats(c, 1);
  c.set_output(0, x.dtype, tiled_shape(x.shape, repeats));
  View view(x.shape);
  for (int axis = x.rank(); axis-- > 0;) view.repeat(axis, repeats[axis]);
  return {x.dtype, view};
}

OPREG_OPERATOR(NumpyTile)
    .doc("Lays copies of X along every axis, as `numpy.tile` does.")
    .input("X", kTensors, "Any tensor.")
    .with(declare_tile_repeats)
    .output("Y", "The copies.")
    .plan(plan_numpy_tile)
    .cpu(run_strided_copy)
    .gradient("NumpyTileGradient", {"dY", "X", "repeats"}, {"dX"});

std::vector<Fold> plan_numpy_tile_gradient(PlanContext& c) {
  const Shape &dy = c.input(0).shape, &x = c.input(1).shape;
  const Ints repeats = read_repeats(c, 2);
  c.expect_shape(0, tiled_shape(x, repeats));
  c.set_output(0, c.input(0).dtype, x);
  if (dy.size() == 0 || dy == x) return {{1, dy.size() > 0, x.size()}};
  std::vector<Fold> folds;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    folds.push_back({x.product(0, axis), repeats[axis], x[axis] * dy.product_from(axis + 1)});
  }
  return folds;
}

OPREG_OPERATOR(NumpyTileGradient)
    .doc("The gradient of NumpyTile.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("X", kFloats, "Only its shape is read.")
    .with(declare_tile_repeats)
    .output("dX", "The sum over the copies.")
    .plan(plan_numpy_tile_gradient)
    .cpu(OPREG_EACH(run_chained_folds, float, double))
    .gradient("NumpyTile", {"ddX", "repeats"}, {"ddY"});

// Repeat, described from Y back to X: one fold if all the counts are one number, else one each.
struct Repetition {
  Shape shape;
  std::vector<Fold> folds;
};

Repetition read_repetition(PlanContext& c, int x_input) {
  const TensorInfo& given = c.input(x_input);
  const Shape x = c.has_arg("axis") ? given.shape : Shape{given.size()};
  const int axis = c.has_arg("axis") ? c.axis_arg("axis", x.rank()) : 0;
  const Ints repeats = read_repeats(c, x_input + 1);
  const bool uniform = repeats.size() == 1;
  OPREG_CHECK(uniform || repeats.size() == static_cast<size_t>(x[axis]),
              "repeats must have 1 entry, or one for each of the ", x[axis], " positions, got ",
              repeats.size());
  int64_t total = 0;
  for (const int64_t count : repeats) total = checked_add(total, count);
  Repetition plan{x.with(axis, uniform ? checked_mul(total, x[axis]) : total), {}};
  plan.shape.checked_size();
  const int64_t outer = x.product(0, axis), inner = x.product_from(axis + 1);
  if (x.size() == 0) return plan;
  if (uniform) return {plan.shape, {{outer * x[axis], total, inner}}};
  for (int64_t k = 0, at = 0; k < x[axis]; at += repeats[k++]) {
    plan.folds.push_back(
        {outer, repeats[k], inner, x[axis] * inner, total * inner, k * inner, at * inner});
  }
  return plan;
}

void declare_repetition(Schema& schema) {
  schema.optional_input("repeats", kIndices, "In place of the argument.")
      .optional_arg("repeats", ArgType::Ints, "One count for all positions, or one for each.")
      .optional_arg("axis", ArgType::Int, "Without it, X is flattened first.");
}

std::vector<StridedCopy> plan_repeat(PlanContext& c) {
  const Repetition plan = read_repetition(c, 0);
  c.set_output(0, c.input(0).dtype, plan.shape);
  std::vector<StridedCopy> copies;
  for (const Fold& f : plan.folds) {
    View y({f.outer, f.copies, f.inner}), x = y;
    y.offset = f.from_offset;
    y.axes[0].stride = f.from_stride;
    x.offset = f.to_offset;
    x.axes[0].stride = f.to_stride;
    x.axes[1].stride = 0;
    copies.emplace_back(c.input(0).dtype, y, x);
  }
  return copies;
}

void run_repeat(RunContext& c, const std::vector<StridedCopy>& copies) {
  for (const StridedCopy& copy : copies) run_strided_copy(c, copy);
}

OPREG_OPERATOR(Repeat)
    .doc("Repeats each position along an axis, as `numpy.repeat` does.")
    .input("X", kTensors, "Any tensor.")
    .with(declare_repetition)
    .output("Y", "The copies of each position, side by side.")
    .plan(plan_repeat)
    .cpu(run_repeat)
    .gradient("RepeatGradient", {"dY", "X", "repeats"}, {"dX"});

std::vector<Fold> plan_repeat_gradient(PlanContext& c) {
  Repetition plan = read_repetition(c, 1);
  c.expect_shape(0, plan.shape);
  c.set_output(0, c.input(0).dtype, c.input(1).shape);
  return std::move(plan.folds);
}

template <class T>
void run_repeat_gradient(RunContext& c, const std::vector<Fold>& folds) {
  for (const Fold& f : folds) fold(c.output<T>(0), c.input<T>(0), f);
}

OPREG_OPERATOR(RepeatGradient)
    .doc("The gradient of Repeat.")
    .input("dY", kFloats, "The gradient of Y.")
    .input("X", kFloats, "Only its shape is read.")
    .with(declare_repetition)
    .output("dX", "The sum over the copies.")
    .plan(plan_repeat_gradient)
    .cpu(OPREG_EACH(run_repeat_gradient, float, double))
    .gradient("Repeat", {"ddX", "repeats"}, {"ddY"});

}  // namespace
}  // namespace opreg
