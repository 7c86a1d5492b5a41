// RoIAlign. Averaging bilinear samples over a lattice is separable, so each bin is a small
// weighted window, and the weights along each axis are worked out once for all channels.
#include "core/operator.h"
#include "ops/common/long_sums.h"

namespace opreg {
namespace {

struct Alignment {
  int64_t images, channels, height, width, regions, rows, columns, sampling;
  int64_t box_size;  // 5 if each box starts with its image's number.
  double scale;
  bool aligned, channels_last;

  // Of channel `c` and pixel `pixel`, in image `n` of a stack with `pixels` to each channel.
  int64_t offset(int64_t n, int64_t c, int64_t pixel, int64_t pixels) const {
    return channels_last ? (n * pixels + pixel) * channels + c
                         : (n * channels + c) * pixels + pixel;
  }
  Shape pooled() const {
    if (channels_last) return {regions, rows, columns, channels};
    return {regions, channels, rows, columns};
  }
};

Alignment plan_alignment(PlanContext& c) {
  const Shape &x = c.expect_rank(0, 4).shape, &boxes = c.expect_rank(1, 2).shape;
  OPREG_CHECK(boxes[1] == 4 || boxes[1] == 5, c.input_name(1),
              " must have 4 or 5 columns, got shape ", boxes);
  const bool last = c.choice_arg("order", {"NCHW", "NHWC"}) == 1;
  return {x[0],
          x[last ? 3 : 1],
          x[last ? 1 : 2],
          x[last ? 2 : 3],
          boxes[0],
          c.int_arg("pooled_h", 1, 1 << 16),
          c.int_arg("pooled_w", 1, 1 << 16),
          c.int_arg("sampling_ratio", INT64_MIN, 1 << 10),
          boxes[1],
          c.float_arg("spatial_scale"),
          c.bool_arg("aligned"),
          last};
}

// The weights of the pixels in each bin, along one axis.
class Bins {
 public:
  struct Tap {
    int64_t pixel;
    double weight;
  };

  void place(const Alignment& plan, double from, double to, int64_t bins, int64_t size) {
    const double start = from * plan.scale - (plan.aligned ? 0.5 : 0);
    const double extent = (to - from) * plan.scale;
    const double bin = (plan.aligned ? extent : std::max(extent, 1.0)) / bins;
    const double samples = plan.sampling > 0 ? plan.sampling : std::ceil(bin);
    taps_.clear();
    ends_.assign(1, 0);
    for (int64_t i = 0; i < bins; ++i) {
      if (samples >= 1 && size > 0) add_bin(start + i * bin, bin / samples, samples, size);
      ends_.push_back(taps_.size());
    }
  }

  const Tap* begin(int64_t bin) const { return taps_.data() + ends_[bin]; }
  const Tap* end(int64_t bin) const { return taps_.data() + ends_[bin + 1]; }

 private:
  // Samples more than a pixel outside count as zero. They are skipped, as a box may be huge.
  void add_bin(double start, double step, double samples, int64_t size) {
    const double skipped = step > 0.5 ? std::max(std::floor((-2 - start) / step), 0.0) : 0;
    const double count = std::min(samples - skipped, step > 0.5 ? 2.0 * size + 12 : samples);
    for (int64_t k = 0; k < count; ++k) {
      const double at = start + (skipped + k + 0.5) * step;
      if (!(at >= -1 && at <= size)) continue;
      const double inside = std::clamp(at, 0.0, size - 1.0);
      const auto low = static_cast<int64_t>(inside);
      add_tap(low, (low + 1 - inside) / samples);
      if (inside > low) add_tap(low + 1, (inside - low) / samples);
    }
  }

  // Neighbouring samples share pixels.
  void add_tap(int64_t pixel, double weight) {
    for (size_t k = taps_.size(); k > ends_.back() && k + 2 > taps_.size(); --k) {
      if (taps_[k - 1].pixel == pixel) return void(taps_[k - 1].weight += weight);
    }
    taps_.push_back({pixel, weight});
  }

  std::vector<Tap> taps_;
  std::vector<size_t> ends_;
};

template <class T>
void check_boxes(const RunContext& c, const Alignment& plan) {
  for (int64_t r = 0; r < plan.regions; ++r) {
    const T* box = c.input<T>(1) + r * plan.box_size;
    const double image = plan.box_size == 5 ? box[0] : 0;
    OPREG_CHECK(image >= 0 && image < plan.images, "row ", r, " of ", c.input_name(1),
                " is for image ", image, ", but there are ", plan.images);
    for (int64_t i = plan.box_size - 4; i < plan.box_size; ++i) {
      OPREG_CHECK(std::abs(box[i] * plan.scale) < 1e15, "row ", r, " of ", c.input_name(1),
                  " has the scaled coordinate ", box[i] * plan.scale);
    }
  }
}

// Calls `visit(offset in Y, offset in X, weight)` for some channels of some regions.
template <class T, class Visit>
void for_each_tap(const Alignment& plan, const T* boxes, int64_t first_region, int64_t last_region,
                  int64_t first_channel, int64_t last_channel, const Visit& visit) {
  const int64_t bins = plan.rows * plan.columns, pixels = plan.height * plan.width;
  const int64_t y_step = plan.offset(0, 1, 0, bins), x_step = plan.offset(0, 1, 0, pixels);
  // Planes that are far apart are taken a few at a time, so that they stay in the cache.
  const int64_t group = plan.channels_last ? plan.channels : 8;
  Bins down, across;
  for (int64_t r = first_region; r < last_region; ++r) {
    const T* box = boxes + (r + 1) * plan.box_size - 4;
    const auto image = plan.box_size == 5 ? static_cast<int64_t>(box[-1]) : 0;
    across.place(plan, box[0], box[2], plan.columns, plan.width);
    down.place(plan, box[1], box[3], plan.rows, plan.height);
    for (int64_t c = first_channel; c < last_channel; c += group) {
      const int64_t count = std::min(group, last_channel - c);
      for (int64_t bin = 0; bin < bins; ++bin) {
        const int64_t i = bin / plan.columns, j = bin % plan.columns;
        const int64_t y = plan.offset(r, c, bin, bins);
        for (auto* p = down.begin(i); p < down.end(i); ++p) {
          for (auto* q = across.begin(j); q < across.end(j); ++q) {
            const int64_t x = plan.offset(image, c, p->pixel * plan.width + q->pixel, pixels);
            const auto weight = static_cast<T>(p->weight * q->weight);
            for (int64_t k = 0; k < count; ++k) visit(y + k * y_step, x + k * x_step, weight);
          }
        }
      }
    }
  }
}

// About how many terms a bin of the largest region has, and a pixel that is in every region.
int64_t gathered(const Alignment& plan) {
  const int64_t pixels = plan.height * plan.width / (plan.rows * plan.columns);
  return plan.sampling > 0 ? std::min(pixels, 4 * plan.sampling * plan.sampling) : pixels;
}
int64_t scattered(const Alignment& plan) {
  return plan.regions / std::max<int64_t>(plan.images, 1);
}

Alignment plan_forward(PlanContext& c) {
  const Alignment plan = plan_alignment(c);
  c.set_output(0, c.input(0).dtype, plan.pooled());
  return plan;
}

template <class T>
void run_forward(RunContext& c, const Alignment& plan) {
  check_boxes<T>(c, plan);
  if (c.output(0).size() == 0) return;
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  const int64_t size = plan.channels * plan.rows * plan.columns;
  parallel_for(plan.regions, grain_for(16 * size), [&](int64_t begin, int64_t end) {
    std::fill(y + begin * size, y + end * size, T{0});
    for_each_tap(plan, c.input<T>(1), begin, end, 0, plan.channels,
                 [=](int64_t to, int64_t from, T weight) { y[to] += weight * x[from]; });
  });
}

Alignment plan_backward(PlanContext& c) {
  const Alignment plan = plan_alignment(c);
  c.expect_shape(2, plan.pooled());
  c.set_output(0, c.input(0));
  return plan;
}

// Regions overlap, so threads share out the channels.
template <class T>
void run_backward(RunContext& c, const Alignment& plan) {
  check_boxes<T>(c, plan);
  if (c.output(0).size() == 0) return;
  const T* dy = c.input<T>(2);
  T* dx = c.output<T>(0);
  std::fill_n(dx, c.output(0).size(), T{0});
  const int64_t work = 16 * plan.regions * plan.rows * plan.columns;
  parallel_for(plan.channels, grain_for(work), [&](int64_t begin, int64_t end) {
    for_each_tap(plan, c.input<T>(1), 0, plan.regions, begin, end,
                 [=](int64_t from, int64_t to, T weight) { dx[to] += weight * dy[from]; });
  });
}

void declare_alignment(Schema& schema) {
  schema.input("X", kFloats, "Images: [N, C, H, W] or [N, H, W, C], by `order`.")
      .input("RoIs", like("X"),
             "A row of image, left, top, right and bottom for each region. With four columns, "
             "all are in image 0. No gradient flows to them.")
      .arg("pooled_h", 1, "Rows of bins.")
      .arg("pooled_w", 1, "Columns of bins.")
      .arg("spatial_scale", 1.0, "From the regions' coordinates to pixels of X.")
      .arg("sampling_ratio", -1, "Samples along each side of a bin; one a pixel if not positive.")
      .arg("aligned", 0, "Whether pixel i is centred at i + 0.5, and regions may be under a pixel.")
      .arg("order", "NCHW", "Where the channels are: `NCHW` or `NHWC`.");
}

OPREG_OPERATOR(RoIAlign)
    .doc("Cuts each region into bins, and averages bilinear samples in each (He et al. 2017).")
    .with(declare_alignment)
    .output("Y", "An image for each region, with a pixel for each bin.")
    .plan(plan_forward)
    .cpu(OPREG_SUMMING(run_forward, gathered))
    .gradient("RoIAlignGradient", {"X", "RoIs", "dY"}, {"dX"});

OPREG_OPERATOR(RoIAlignGradient)
    .doc("The gradient of RoIAlign.")
    .with(declare_alignment)
    .input("dY", like("X"), "The gradient of Y.")
    .output("dX", "The gradient of X.")
    .plan(plan_backward)
    .cpu(OPREG_SUMMING(run_backward, scattered));

}  // namespace
}  // namespace opreg
