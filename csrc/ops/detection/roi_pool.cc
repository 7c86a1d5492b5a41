// RoIPool, of Fast R-CNN (Girshick 2015), and a fixed grid of regions for it.
#include "core/traits.h"
#include "ops/common/long_sums.h"
#include "ops/detection/regions.h"

namespace opreg::detection {
namespace {

// Coordinates are rounded in float32 whatever their type, so that every type finds the same bins.
template <class T>
Extent extent_of(const Regions& regions, const T* box) {
  const auto pixel = [&](int i) -> double {
    return std::round(static_cast<float>(box[i]) * static_cast<float>(regions.scale));
  };
  return {pixel(0), pixel(1), std::max(pixel(0), pixel(2)), std::max(pixel(1), pixel(3))};
}

struct Span {
  int64_t begin, end;
};

// Bin `i` of those that share the pixels from `first` to `last`. Inherited: float32's rounding may
// give a bin one more pixel.
Span span_of(double first, double last, int64_t i, int64_t bins, int64_t size) {
  const float step = static_cast<float>(last - first + 1) / static_cast<float>(bins);
  const double end = std::min(last + 2, size + 0.0);
  const auto pixel = [&](double at) {
    return static_cast<int64_t>(std::max(std::min(at, end), 0.));
  };
  return {pixel(first + std::floor(i * step)), pixel(first + std::ceil((i + 1) * step))};
}

// For each of `size` channels. An empty bin gives 0, and -1 for its pixel.
template <class T>
void find_maxima(Block<const T> from, int64_t width, Span down, Span across, int64_t size,
                 T* __restrict best, int32_t* __restrict where) {
  if (down.begin >= down.end || across.begin >= across.end) {
    std::fill_n(best, size, T{0});
    std::fill_n(where, size, -1);
    return;
  }
  std::fill_n(best, size, -std::numeric_limits<T>::infinity());
  std::fill_n(where, size, static_cast<int32_t>(down.begin * width + across.begin));
  for (int64_t y = down.begin; y < down.end; ++y) {
    for (int64_t pixel = y * width + across.begin; pixel < y * width + across.end; ++pixel) {
      const T* __restrict x = from.data + pixel * from.stride;
      for (int64_t k = 0; k < size; ++k) {
        const bool wins = (x[k] > best[k]) | (x[k] != x[k]);
        where[k] += (static_cast<int32_t>(pixel) - where[k]) & -int32_t{wins};
        best[k] = wins ? x[k] : best[k];
      }
    }
  }
}

Regions plan_pooling(PlanContext& c) {
  const Regions plan = plan_regions(c, false);
  OPREG_CHECK(plan.pixels() <= INT32_MAX, "the images of ", c.input_name(0),
              " must have under 2^31 pixels, got shape ", c.input(0).shape);
  for (int i = 2; i < c.num_inputs(); ++i) c.expect_shape(i, plan.pooled());
  return plan;
}

Regions plan_forward(PlanContext& c) {
  const Regions plan = plan_pooling(c);
  c.set_output(0, c.input(0).dtype, plan.pooled());
  c.set_output(1, DType::Int32, plan.pooled());
  return plan;
}

template <class T>
void run_forward(RunContext& c, const Regions& plan) {
  check_regions<T>(c, plan);
  if (c.output(0).size() == 0) return;
  const FeatureMaps<T> maps(c, plan, extent_of<T>);
  const T* rois = c.input<T>(1);
  const int64_t bins = plan.bins();
  const int64_t bin_step = plan.channels_last ? plan.channels : 1, step = plan.start(0, 1, bins);
  parallel_for(plan.count, grain_for(8 * plan.channels * bins), [&](int64_t begin, int64_t end) {
    T best[kBlockChannels];
    int32_t where[kBlockChannels];
    for (int64_t r = begin; r < end; ++r) {
      const Extent e = extent_of(plan, plan.box(rois, r));
      for (int64_t first = 0; first < plan.channels; first += kBlockChannels) {
        const int64_t size = plan.block_size(first);
        for (int64_t bin = 0; bin < bins; ++bin) {
          find_maxima(maps.block(plan.image(rois, r), first), plan.width,
                      span_of(e.top, e.bottom, bin / plan.columns, plan.rows, plan.height),
                      span_of(e.left, e.right, bin % plan.columns, plan.columns, plan.width), size,
                      best, where);
          const int64_t start = plan.start(r, first, bins) + bin * bin_step;
          T* y = c.output<T>(0) + start;
          for (int64_t k = 0; k < size; ++k) y[k * step] = best[k];
          if (int32_t* argmaxes = c.output<int32_t>(1)) {
            for (int64_t k = 0; k < size; ++k) argmaxes[start + k * step] = where[k];
          }
        }
      }
    }
  });
}

// Clears output 0, and calls `visit(offset in Y, offset in X)` for each bin that is not empty.
// Regions overlap, so threads share out the channels.
template <class T, class Visit>
void for_each_maximum(RunContext& c, const Regions& plan, const Visit& visit) {
  check_regions<T>(c, plan);
  const int32_t* argmaxes = c.input<int32_t>(2);
  const int64_t bins = plan.bins(), pixels = plan.pixels(), count = c.input(2).size();
  for (int64_t k = 0; k < count; ++k) {
    OPREG_CHECK(argmaxes[k] >= -1 && argmaxes[k] < pixels, c.input_name(2), " has ", argmaxes[k],
                " at position ", k, ", but an image has ", pixels, " pixels");
  }
  std::fill_n(c.output<T>(0), c.output(0).size(), T{0});
  if (count == 0) return;
  const int64_t step = plan.channels_last ? plan.channels : 1;
  parallel_for(plan.channels, grain_for(4 * plan.count * bins), [&](int64_t begin, int64_t end) {
    for (int64_t r = 0; r < plan.count; ++r) {
      const int64_t image = plan.image(c.input<T>(1), r);
      for (int64_t channel = begin; channel < end; ++channel) {
        const int64_t x = plan.start(image, channel, pixels), first = plan.start(r, channel, bins);
        for (int64_t y = first; y < first + bins * step; y += step) {
          if (argmaxes[y] >= 0) visit(y, x + argmaxes[y] * step);
        }
      }
    }
  });
}

Regions plan_backward(PlanContext& c) {
  const Regions plan = plan_pooling(c);
  c.set_output(0, c.input(0));
  return plan;
}

int64_t scattered(const Regions& plan) { return plan.count / std::max<int64_t>(plan.images, 1); }

template <class T>
void run_backward(RunContext& c, const Regions& plan) {
  const T* dy = c.input<T>(3);
  T* dx = c.output<T>(0);
  for_each_maximum<T>(c, plan, [=](int64_t bin, int64_t pixel) { dx[pixel] += dy[bin]; });
}

template <class T>
void run_lookup(RunContext& c, const Regions& plan) {
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  for_each_maximum<T>(c, plan, [=](int64_t bin, int64_t pixel) { y[bin] = x[pixel]; });
}

void declare_pooling(Schema& schema) { declare_regions(schema, false); }

OPREG_DECLARATIONS {
  for (const char* name : {"RoIPool", "RoIPoolF"}) {
    declare(name)
        .doc(
            "Rounds each region to whole pixels, cuts it into bins, and takes the maximum of each.")
        .with(declare_pooling)
        .output("Y", "An image for each region, with a pixel for each bin. An empty bin gives 0.")
        .optional_output("argmaxes", "int32: the pixel that each comes from, as y * W + x, or -1.")
        .plan(plan_forward)
        .cpu(OPREG_EACH(run_forward, float, double));
  }
}

OPREG_OPERATOR(RoIPoolGradient)
    .doc("The gradient of RoIPool.")
    .with(declare_pooling)
    .input("argmaxes", DType::Int32, "From RoIPool.")
    .input("dY", like("X"), "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .trait(traits::kGradientOf, "RoIPool")
    .plan(plan_backward)
    .cpu(OPREG_SUMMING(run_backward, scattered))
    .gradient("RoIPoolGradientGradient", {"ddX", "RoIs", "argmaxes"}, {"ddY"});

OPREG_OPERATOR(RoIPoolGradientGradient)
    .doc("The gradient of RoIPoolGradient, which reads the pixels that RoIPool chose.")
    .with(declare_pooling)
    .input("argmaxes", DType::Int32, "From RoIPool.")
    .output("Y", "Shaped like `argmaxes`.")
    .plan(plan_forward)
    .cpu(OPREG_EACH(run_lookup, float, double))
    .gradient("RoIPoolGradient", {"X", "RoIs", "argmaxes", "dY"}, {"dX"});

// The squares of one image, as rows of left, top, right and bottom.
std::vector<float> plan_grid(PlanContext& c) {
  const Shape& x = c.expect_rank(0, 4).shape;
  const int64_t height = x[2], width = x[3], shorter = std::min(height, width);
  // The largest squares overlap by about `overlap` if there are this many more along the longer
  // side.
  int64_t extra = 1;
  const auto miss = [&](int64_t more) {
    return std::abs(1 - std::abs(height - width) / (1.0 * more * shorter) - c.float_arg("overlap"));
  };
  for (int64_t more = 2; more <= 6; ++more) extra = miss(more) < miss(extra) ? more : extra;
  std::vector<float> squares;
  for (int64_t scale = 1, scales = c.int_arg("scales", 0, 64); scale <= scales; ++scale) {
    const int64_t side = 2 * shorter / (scale + 1);
    const int64_t columns = scale + (width > height) * extra,
                  rows = scale + (height > width) * extra;
    for (int64_t k = 0; side > 0 && k < columns * rows; ++k) {
      const int64_t left = k / rows * (width - side) / std::max<int64_t>(columns - 1, 1);
      const int64_t top = k % rows * (height - side) / std::max<int64_t>(rows - 1, 1);
      for (const int64_t at : {left, top, left + side - 1, top + side - 1}) squares.push_back(at);
    }
  }
  c.set_output(0, DType::Float32, {checked_mul(x[0], squares.size() / 4), 5});
  return squares;
}

void run_grid(RunContext& c, const std::vector<float>& squares) {
  float* to = c.output<float>(0);
  for (int64_t image = 0; !squares.empty() && image < c.input(0).shape()[0]; ++image) {
    for (size_t k = 0; k < squares.size(); k += 4) {
      *to++ = static_cast<float>(image);
      to = std::copy_n(&squares[k], 4, to);
    }
  }
}

OPREG_OPERATOR(RMACRegions)
    .doc(
        "Squares of several sizes, spread evenly over each image, for RoIPool (Tolias et al. "
        "2016).")
    .input("X", kFloats, "[N, C, H, W]. Only its shape is used.")
    .output("RoIs", "A float32 row of image, left, top, right and bottom for each.")
    .arg("scales", 3, "How many sizes. The kth is 2 / (k + 1) of the image's shorter side.")
    .arg("overlap", 0.4, "About how much the largest squares should overlap.")
    .plan(plan_grid)
    .cpu(run_grid)
    .zero_gradient();

}  // namespace
}  // namespace opreg::detection
