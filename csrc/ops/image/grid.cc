// The spatial transformer's grid and sampler (Jaderberg et al. 2015).
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/gemm/gemm.h"
#include "kernels/image/sampling.h"
#include "kernels/windows/window_walk.h"
#include "ops/common/long_sums.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

struct Lattice {
  int64_t batch;
  Shape sizes;
  bool align_corners;

  Shape theta_shape() const { return {batch, sizes.rank(), sizes.rank() + 1}; }
  Shape grid_shape() const { return Shape{batch} + sizes + Shape{sizes.rank()}; }
};

Lattice read_lattice(PlanContext& c, int64_t batch, int64_t rank) {
  OPREG_CHECK(c.has_input(1) != c.has_arg("size"), "give 'size' as an input or as an argument");
  const Ints size = c.has_input(1) ? c.input_ints(1) : c.ints_arg("size");
  const auto given = static_cast<int64_t>(size.size());
  OPREG_CHECK(given == rank || given == rank + 2, "'size' must have ", rank, " or ", rank + 2,
              " values, but is ", size);
  const Lattice lattice{batch, Shape(size).from(static_cast<int>(given - rank)),
                        c.bool_arg("align_corners")};
  lattice.grid_shape().checked_size();
  return lattice;
}

// A row for each pixel: its coordinates, the last axis first, and a 1.
template <class T>
class Homogeneous : public Scratch<T> {
 public:
  explicit Homogeneous(const Lattice& lattice)
      : Scratch<T>(lattice.batch == 0 ? 0 : lattice.sizes.size() * (lattice.sizes.rank() + 1)) {
    T* next = this->data();
    for (int64_t pixel = 0; lattice.batch > 0 && pixel < lattice.sizes.size(); ++pixel) {
      int64_t rest = pixel;
      for (int axis = lattice.sizes.rank() - 1; axis >= 0; rest /= lattice.sizes[axis--]) {
        const int64_t size = lattice.sizes[axis], span = size - lattice.align_corners;
        *next++ = span == 0 ? -1 : static_cast<T>(2 * (rest % size) + 1 - size) / span;
      }
      *next++ = 1;
    }
  }
};

Lattice plan_affine_grid(PlanContext& c) {
  const Shape& theta = c.expect_rank(0, 3).shape;
  OPREG_CHECK(theta[1] >= 1 && theta[1] <= kMaxSampledAxes && theta[2] == theta[1] + 1,
              c.input_name(0), " must have shape [N, R, R + 1] with R from 1 to 3, but has ",
              theta);
  const Lattice lattice = read_lattice(c, theta[0], theta[1]);
  c.set_output(0, c.input(0).dtype, lattice.grid_shape());
  return lattice;
}

template <class T>
void run_affine_grid(RunContext& c, const Lattice& lattice) {
  const int64_t rank = lattice.sizes.rank(), pixels = lattice.sizes.size();
  const Homogeneous<T> points(lattice);
  gemm(Gemm<T>{pixels, rank, rank + 1, row_major<T>(points.data(), rank + 1),
               row_major(c.input<T>(0), rank + 1).transposed(), c.output<T>(0), rank},
       {lattice.batch, 0, rank * (rank + 1), pixels * rank});
}

void lattice_args(Schema& schema) {
  schema.optional_input("size", kIndices, "The argument `size`, as a tensor.")
      .optional_arg("size", ArgType::Ints, "[H, W] or [D, H, W]. A leading N and C are ignored.")
      .arg("align_corners", 0, "-1 and 1 are the centres of the corner pixels, not their edges.");
}

OPREG_OPERATOR(AffineGrid)
    .doc("Applies affine maps to a lattice of points from -1 to 1, to give a grid for GridSample.")
    .input("theta", kFloats, "[N, 2, 3] for images, or [N, 3, 4] for volumes.")
    .output("grid", "[N, H, W, 2] or [N, D, H, W, 3].")
    .with(lattice_args)
    .plan(plan_affine_grid)
    .cpu(OPREG_EACH(run_affine_grid, float, double))
    .gradient("AffineGridGradient", {"dgrid", "size"}, {"dtheta"});

Lattice plan_affine_grid_gradient(PlanContext& c) {
  const Shape& grid = c.expect_rank(0, 3, 2 + kMaxSampledAxes).shape;
  const Lattice lattice = read_lattice(c, grid[0], grid.rank() - 2);
  c.expect_shape(0, lattice.grid_shape());
  c.set_output(0, c.input(0).dtype, lattice.theta_shape());
  return lattice;
}

template <class T>
void run_affine_grid_gradient(RunContext& c, const Lattice& lattice) {
  const int64_t rank = lattice.sizes.rank(), pixels = lattice.sizes.size();
  const Homogeneous<T> points(lattice);
  gemm(Gemm<T>{rank, rank + 1, pixels, row_major(c.input<T>(0), rank).transposed(),
               row_major<T>(points.data(), rank + 1), c.output<T>(0), rank + 1},
       {lattice.batch, pixels * rank, 0, rank * (rank + 1)});
}

OPREG_OPERATOR(AffineGridGradient)
    .doc("The gradient of AffineGrid.")
    .input("dgrid", kFloats, "The gradient of the grid.")
    .output("dtheta", "The gradient of the maps.")
    .with(lattice_args)
    .plan(plan_affine_grid_gradient)
    .cpu(OPREG_EACH(run_affine_grid_gradient, float, double))
    .gradient("AffineGrid", {"ddtheta", "size"}, {"ddgrid"});

struct Grid {
  Sampler sampler;
  int64_t batch, channels, points;
  ImageLayout image, result;
  Shape result_shape;
  int first_direction;

  template <class T>
  Samples<T> samples(const RunContext& c, int64_t n, int64_t first, int64_t count) const {
    const int64_t at = (n * points + first) * sampler.rank;
    Samples<T> s{channels,
                 count,
                 c.input<T>(0) + image.at(n, 0, 0),
                 image.pixel_step,
                 image.channel_step,
                 result.pixel_step,
                 result.channel_step,
                 c.input<T>(1) + at};
    for (int i = first_direction; i < c.num_inputs(); ++i) {
      s.directions[s.direction_count++] = c.input<T>(i) + at;
    }
    return s;
  }
};

Grid read_grid(const PlanContext& c, int first_direction) {
  const Shape& x = c.expect_rank(0, 3, 2 + kMaxSampledAxes).shape;
  const bool last = is_channels_last(c);
  const Shape sizes = spatial_dims(x, last);
  const Shape lattice = spatial_dims(c.expect_rank(1, x.rank()).shape, true);
  c.expect_shape(1, image_shape(x[0], sizes.rank(), lattice, true));
  OPREG_CHECK(c.num_inputs() - first_direction <= kMaxDirections, "at most ", kMaxDirections,
              " directions are supported, but got ", c.num_inputs() - first_direction);
  for (int i = first_direction; i < c.num_inputs(); ++i) c.expect_same_shape(i, 1);

  Sampler sampler;
  sampler.rank = sizes.rank();
  std::copy(sizes.begin(), sizes.end(), sampler.sizes);
  sampler.interpolation =
      static_cast<Interpolation>(c.choice_arg("mode", {"linear", "nearest", "cubic"}));
  sampler.outside = static_cast<Sampler::Outside>(
      c.choice_arg("padding_mode", {"zeros", "border", "reflection"}));
  sampler.units =
      c.bool_arg("align_corners") ? Sampler::Units::CornerPixels : Sampler::Units::ImageEdges;
  const int64_t channels = last ? x.back() : x[1];
  const Shape result = image_shape(x[0], channels, lattice, last);
  result.checked_size();
  return {sampler,
          x[0],
          channels,
          lattice.size(),
          {last, sizes.size(), channels},
          {last, lattice.size(), channels},
          result,
          first_direction};
}

Grid plan_grid_sample(PlanContext& c) {
  const Grid grid = read_grid(c, 2);
  c.set_output(0, c.input(0).dtype, grid.result_shape);
  return grid;
}

template <class T>
void run_grid_sample(RunContext& c, const Grid& grid) {
  const int64_t grain = grain_for(40 + 4 * grid.channels);
  parallel_for(grid.batch * grid.points, grain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t n = begin / grid.points, first = begin % grid.points;
      const int64_t count = std::min(end - begin, grid.points - first);
      sample(grid.sampler, grid.samples<T>(c, n, first, count),
             c.output<T>(0) + grid.result.at(n, first, 0));
      begin += count;
    }
  });
}

void sampler_inputs(Schema& schema) {
  schema.input("X", kFloats, "1-D, 2-D or 3-D images: [N, C, ...] or [N, ..., C], by `order`.")
      .input("grid", like("X"), "[N, ..., rank]: points from -1 to 1, as x, then y, then z.")
      .arg("mode", "linear", "`linear`, `nearest` or `cubic`.")
      .arg("padding_mode", "zeros", "What is around the image: `zeros`, `border` or `reflection`.")
      .arg("align_corners", 0, "-1 and 1 are the centres of the corner pixels, not their edges.")
      .with(order_arg);
}

OPREG_OPERATOR(GridSample)
    .doc("Reads images at the points of a grid.")
    .with(sampler_inputs)
    .output("Y", "Images with one pixel for each point.")
    .plan(plan_grid_sample)
    .cpu(OPREG_EACH(run_grid_sample, float, double));

OPREG_OPERATOR(GridSampleDerivative)
    .doc("GridSample, differentiated in `grid` along each direction. Higher gradients use it.")
    .with(sampler_inputs)
    .variadic_input("directions", like("X"), "Each shaped like `grid`.")
    .output("Y", "As for GridSample.")
    .plan(plan_grid_sample)
    .cpu(OPREG_EACH(run_grid_sample, float, double));

Grid plan_grid_sample_gradient(PlanContext& c) {
  const Grid grid = read_grid(c, 3);
  c.expect_shape(2, grid.result_shape);
  c.set_output(0, c.input(0));
  c.set_output(1, c.input(1));
  return grid;
}

// How many points a pixel has, if a tenth of the image is sampled.
int64_t points_per_pixel(const Grid& grid) {
  return 10 * grid.points * grid.channels / std::max<int64_t>(grid.image.image_step, 1);
}

template <class T>
void run_grid_sample_gradient(RunContext& c, const Grid& grid) {
  T *dx = c.output<T>(0), *dgrid = c.output<T>(1);
  if (c.input(0).size() == 0 && grid.points == 0) return;
  const int64_t grain = grain_for(grid.points * (40 + 8 * grid.channels));
  parallel_for(grid.batch, grain, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      T* dimage = dx ? dx + grid.image.at(n, 0, 0) : nullptr;
      if (dx) std::fill_n(dimage, grid.image.image_step, T{0});
      sample_gradient(grid.sampler, grid.samples<T>(c, n, 0, grid.points),
                      c.input<T>(2) + grid.result.at(n, 0, 0), dimage,
                      dgrid ? dgrid + n * grid.points * grid.sampler.rank : nullptr);
    }
  });
}

OPREG_OPERATOR(GridSampleGradient)
    .doc(
        "The gradients of GridSample or, given directions, of GridSampleDerivative. One whose name "
        "is empty or left out is not computed.")
    .with(sampler_inputs)
    .input("dY", like("X"), "The gradient of Y.")
    .variadic_input("directions", like("X"), "Each shaped like `grid`.", 0)
    .optional_output("dX", "The gradient of X.")
    .optional_output("dgrid", "The gradient of the grid.")
    .trait(traits::kGradientOf, "GridSample")
    .plan(plan_grid_sample_gradient)
    .cpu(OPREG_SUMMING(run_grid_sample_gradient, points_per_pixel));

}  // namespace
}  // namespace opreg
