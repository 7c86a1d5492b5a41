// RoIAlign, upright and rotated. Each bin is a weighted sum of a few pixels, and the weights are
// worked out once for all channels.
#include "kernels/image/resample_kernels.h"
#include "ops/common/long_sums.h"
#include "ops/detection/boxes.h"
#include "ops/detection/regions.h"

namespace opreg::detection {
namespace {

// In one rotated region, whose samples are all visited.
constexpr int64_t kMostSamples = 1 << 22;

struct Alignment : Regions {
  int64_t sampling;
  bool aligned;

  bool rotated() const { return box_size == 5; }
  double shift() const { return aligned ? 0.5 : 0; }
  double side(double given) const { return aligned ? given * scale : std::max(given * scale, 1.0); }
  double samples(double bin) const { return sampling > 0 ? sampling : std::ceil(bin); }
};

// Calls `visit(pixel, weight)` for the pixels that a sample lies between, along one axis. One that
// is more than a pixel outside counts as zero.
template <class Visit>
void around(double at, int64_t size, const Visit& visit) {
  if (!(at >= -1 && at <= size)) return;
  const double inside = std::clamp(at, 0.0, size - 1.0);
  const auto low = static_cast<int64_t>(inside);
  visit(low, low + 1 - inside);
  if (inside > low) visit(low + 1, inside - low);
}

// The weights of the pixels in each bin, along one axis. Averaging over an upright lattice is
// separable, so a bin's weights are products of these.
class Bins {
 public:
  void place(const Alignment& plan, double from, double to, int64_t bins, int64_t size) {
    const double start = from * plan.scale - plan.shift();
    const double bin = plan.side(to - from) / bins, samples = plan.samples(bin);
    taps_.clear();
    ends_.assign(1, 0);
    for (int64_t i = 0; i < bins; ++i) {
      if (samples >= 1 && size > 0) add_bin(start + i * bin, bin / samples, samples, size);
      ends_.push_back(taps_.size());
    }
  }

  const RowTerm* begin(int64_t bin) const { return taps_.data() + ends_[bin]; }
  const RowTerm* end(int64_t bin) const { return taps_.data() + ends_[bin + 1]; }

 private:
  // Samples that are far outside are skipped, as a box may be huge.
  void add_bin(double start, double step, double samples, int64_t size) {
    const double skipped = step > 0.5 ? std::max(std::floor((-2 - start) / step), 0.0) : 0;
    const double count = std::min(samples - skipped, step > 0.5 ? 2.0 * size + 12 : samples);
    for (int64_t k = 0; k < count; ++k) {
      const double at = start + (skipped + k + 0.5) * step;
      around(at, size, [&](int64_t pixel, double weight) { add_tap(pixel, weight / samples); });
    }
  }

  // Neighbouring samples share pixels.
  void add_tap(int64_t pixel, double weight) {
    for (size_t k = taps_.size(); k > ends_.back() && k + 2 > taps_.size(); --k) {
      if (taps_[k - 1].source == pixel) return void(taps_[k - 1].weight += weight);
    }
    taps_.push_back({pixel, weight});
  }

  std::vector<RowTerm> taps_;
  std::vector<size_t> ends_;
};

// The pixels of one region at a time. Bin `b` is the sum of terms `starts[b]` up to `starts[b +
// 1]`.
class Weights {
 public:
  std::vector<RowTerm> terms;
  Ints starts;

  template <class T>
  void place(const Alignment& plan, const T* box) {
    terms.clear();
    starts.assign(1, 0);
    if (plan.rotated()) return place_rotated(plan, {box[0], box[1], box[2], box[3], box[4]});
    across_.place(plan, box[0], box[2], plan.columns, plan.width);
    down_.place(plan, box[1], box[3], plan.rows, plan.height);
    place_upright(plan);
  }

 private:
  void place_upright(const Alignment& plan) {
    terms.resize((down_.end(plan.rows - 1) - down_.begin(0)) *
                 (across_.end(plan.columns - 1) - across_.begin(0)));
    RowTerm* term = terms.data();
    for (int64_t i = 0; i < plan.rows; ++i) {
      for (int64_t j = 0; j < plan.columns; ++j) {
        for (auto* p = down_.begin(i); p < down_.end(i); ++p) {
          for (auto* q = across_.begin(j); q < across_.end(j); ++q) {
            *term++ = {p->source * plan.width + q->source, p->weight * q->weight};
          }
        }
        starts.push_back(term - terms.data());
      }
    }
  }

  void place_rotated(const Alignment& plan, const Rotated& box) {
    const double width = plan.side(box.width), height = plan.side(box.height);
    const double across = plan.samples(width / plan.columns),
                 down = plan.samples(height / plan.rows);
    const double x_step = width / plan.columns / across, y_step = height / plan.rows / down;
    const double x = box.x * plan.scale - plan.shift(), y = box.y * plan.scale - plan.shift();
    const int64_t samples = plan.pixels() > 0 ? static_cast<int64_t>(across * down) : 0;
    for (int64_t bin = 0; bin < plan.bins(); ++bin) {
      for (int64_t k = 0; k < samples; ++k) {
        const auto [i, j] = std::div(k, static_cast<int64_t>(across));
        const Point offset =
            box.turned({(bin % plan.columns * across + j + 0.5) * x_step - width / 2,
                        (bin / plan.columns * down + i + 0.5) * y_step - height / 2});
        around(y + offset.y, plan.height, [&](int64_t row, double u) {
          around(x + offset.x, plan.width, [&](int64_t column, double v) {
            terms.push_back({row * plan.width + column, u * v / samples});
          });
        });
      }
      starts.push_back(static_cast<int64_t>(terms.size()));
    }
  }

  Bins down_, across_;
};

// Loose enough for either value of `aligned`.
template <class T>
Extent extent_of(const Regions& regions, const T* box) {
  const double x = box[0] * regions.scale, y = box[1] * regions.scale;
  const double third = box[2] * regions.scale, fourth = box[3] * regions.scale;
  if (regions.box_size == 4) {
    return {std::min(x, third) - 1, std::min(y, fourth) - 1, std::max(x, third) + 1,
            std::max(y, fourth) + 1};
  }
  const double reach = std::hypot(third, fourth) / 2 + 2;
  return {x - reach, y - reach, x + reach, y + reach};
}

template <class T>
void check_boxes(const RunContext& c, const Alignment& plan) {
  check_regions<T>(c, plan);
  for (int64_t r = 0; plan.rotated() && r < plan.count; ++r) {
    const T* box = plan.box(c.input<T>(1), r);
    const double width = plan.side(box[2]), height = plan.side(box[3]);
    OPREG_CHECK(width >= 0 && height >= 0, "row ", r, " of ", c.input_name(1),
                " has a negative size: ", width, " by ", height, " pixels");
    const double samples =
        plan.samples(width / plan.columns) * plan.samples(height / plan.rows) * plan.bins();
    OPREG_CHECK(samples <= kMostSamples, "row ", r, " of ", c.input_name(1), " would take ",
                samples, " samples, and the limit is ", kMostSamples,
                "; set a small sampling_ratio");
  }
}

// About how many terms a bin of the largest region has, and a pixel that is in every region.
int64_t gathered(const Alignment& plan) {
  const int64_t pixels = plan.pixels() / plan.bins(), taps = 4 * std::pow(plan.samples(0), 2);
  if (plan.rotated()) return taps ? taps : 4 * pixels;
  return taps ? std::min(pixels, taps) : pixels;
}
int64_t scattered(const Alignment& plan) { return plan.count / std::max<int64_t>(plan.images, 1); }

Alignment plan_alignment(PlanContext& c, bool rotated) {
  return {plan_regions(c, rotated), c.int_arg("sampling_ratio", INT64_MIN, 1 << 10),
          c.bool_arg("aligned")};
}

template <bool IsRotated>
Alignment plan_forward(PlanContext& c) {
  const Alignment plan = plan_alignment(c, IsRotated);
  c.set_output(0, c.input(0).dtype, plan.pooled());
  return plan;
}

template <class T>
void run_forward(RunContext& c, const Alignment& plan) {
  check_boxes<T>(c, plan);
  if (c.output(0).size() == 0) return;
  const FeatureMaps<T> maps(c, plan, extent_of<T>);
  const T* rois = c.input<T>(1);
  const int64_t bins = plan.bins();
  parallel_for(plan.count, grain_for(4 * plan.channels * bins), [&](int64_t begin, int64_t end) {
    const Scratch<T> staged(plan.channels_last ? 0 : bins * plan.block_size(0));
    Weights weights;
    for (int64_t r = begin; r < end; ++r) {
      weights.place(plan, plan.box(rois, r));
      for (int64_t first = 0; first < plan.channels; first += kBlockChannels) {
        const int64_t size = plan.block_size(first);
        T* y = c.output<T>(0) + plan.start(r, first, bins);
        const Block<const T> from = maps.block(plan.image(rois, r), first);
        const auto to =
            plan.channels_last ? Block<T>{y, plan.channels} : Block<T>{&staged[0], size};
        simd<ResampleKernels<T>>().collect(
            {weights.terms.data(), weights.starts.data(), bins, size}, from.data, from.stride,
            to.data, to.stride);
        if (!plan.channels_last) separate(y, to.data, size, bins);
      }
    }
  });
}

template <bool IsRotated>
Alignment plan_backward(PlanContext& c) {
  const Alignment plan = plan_alignment(c, IsRotated);
  c.expect_shape(2, plan.pooled());
  c.set_output(0, c.input(0));
  return plan;
}

// Regions overlap, so threads share out the images and their blocks of channels.
template <class T>
void run_backward(RunContext& c, const Alignment& plan) {
  check_boxes<T>(c, plan);
  if (c.output(0).size() == 0) return;
  const T* rois = c.input<T>(1);
  const int64_t bins = plan.bins(), pixels = plan.pixels();
  const int64_t blocks = ceil_div(plan.channels, kBlockChannels);
  const int64_t work = (pixels + 4 * scattered(plan) * bins) * plan.block_size(0);
  std::vector<Ints> regions_in(plan.images);
  for (int64_t r = 0; r < plan.count; ++r) regions_in[plan.image(rois, r)].push_back(r);
  parallel_for(plan.images * blocks, grain_for(work), [&](int64_t begin, int64_t end) {
    const int64_t staged_size = plan.channels_last ? 0 : plan.block_size(0);
    const Scratch<T> sums(pixels * staged_size), staged(plan.count ? bins * staged_size : 0);
    Weights weights;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / blocks, first = task % blocks * kBlockChannels;
      const int64_t size = plan.block_size(first),
                    stride = plan.channels_last ? plan.channels : size;
      T* dx = c.output<T>(0) + plan.start(image, first, pixels);
      T* to = plan.channels_last ? dx : sums.data();
      for (int64_t p = 0; p < pixels; ++p) std::fill_n(to + p * stride, size, T{0});
      for (const int64_t r : regions_in[image]) {
        weights.place(plan, plan.box(rois, r));
        const T* dy = c.input<T>(2) + plan.start(r, first, bins);
        if (!plan.channels_last) interleave(staged.data(), dy, size, bins);
        simd<ResampleKernels<T>>().spread({weights.terms.data(), weights.starts.data(), bins, size},
                                          plan.channels_last ? dy : staged.data(), stride, to,
                                          stride);
      }
      if (!plan.channels_last) separate(dx, to, size, pixels);
    }
  });
}

template <bool IsRotated>
void declare_alignment(const std::string& name, std::string_view doc) {
  const auto shared = [](Schema& schema) {
    declare_regions(schema, IsRotated);
    schema
        .arg("sampling_ratio", -1, "Samples along each side of a bin; one a pixel if not positive.")
        .arg("aligned", 0,
             "Whether pixel i is centred at i + 0.5, and regions may be under a pixel.");
  };
  declare(name)
      .doc(doc)
      .with(shared)
      .output("Y", "An image for each region, with a pixel for each bin.")
      .plan(plan_forward<IsRotated>)
      .cpu(OPREG_SUMMING(run_forward, gathered))
      .gradient(name + "Gradient", {"X", "RoIs", "dY"}, {"dX"});
  declare(name + "Gradient")
      .doc("The gradient of " + name + ".")
      .with(shared)
      .input("dY", like("X"), "The gradient of Y.")
      .output("dX", "The gradient of X.")
      .plan(plan_backward<IsRotated>)
      .cpu(OPREG_SUMMING(run_backward, scattered))
      .gradient(name, {"ddX", "RoIs"}, {"ddY"});
}

OPREG_DECLARATIONS {
  declare_alignment<false>(
      "RoIAlign",
      "Cuts each region into bins, and averages bilinear samples in each (He et al. 2017).");
  declare_alignment<true>("RoIAlignRotated", "RoIAlign for regions that are turned.");
}

}  // namespace
}  // namespace opreg::detection
