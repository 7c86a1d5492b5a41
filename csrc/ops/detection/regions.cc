#include "ops/detection/regions.h"

#include "kernels/convolution/convolution_kernels.h"

namespace opreg::detection {

void declare_regions(Schema& schema, bool rotated) {
  schema.input("X", kFloats, "Images: [N, C, H, W] or [N, H, W, C], by `order`.")
      .input("RoIs", like("X"),
             concat({"A row for each region: its image, then ",
                     rotated ? "its centre's x and y, width, height and counter-clockwise degrees"
                             : "left, top, right and bottom",
                     ". Without the first column, all are in image 0. No gradient flows to them."}))
      .arg("pooled_h", 1, "Rows of bins.")
      .arg("pooled_w", 1, "Columns of bins.")
      .arg("spatial_scale", 1.0, "From the regions' coordinates to pixels of X.")
      .arg("order", "NCHW", "Where the channels are: `NCHW` or `NHWC`.");
}

Regions plan_regions(PlanContext& c, bool rotated) {
  const Shape &x = c.expect_rank(0, 4).shape, &rois = c.expect_rank(1, 2).shape;
  const int64_t size = 4 + rotated;
  OPREG_CHECK(rois[1] == size || rois[1] == size + 1, c.input_name(1), " must have ", size, " or ",
              size + 1, " columns, got shape ", rois);
  const bool last = c.choice_arg("order", {"NCHW", "NHWC"}) == 1;
  return {x[0],
          x[last ? 3 : 1],
          x[last ? 1 : 2],
          x[last ? 2 : 3],
          rois[0],
          c.int_arg("pooled_h", 1, 1 << 16),
          c.int_arg("pooled_w", 1, 1 << 16),
          size,
          rois[1] > size,
          c.float_arg("spatial_scale"),
          last};
}

template <class T>
void check_regions(const RunContext& c, const Regions& regions) {
  for (int64_t r = 0; r < regions.count; ++r) {
    const T* box = regions.box(c.input<T>(1), r);
    const double image = regions.numbered ? box[-1] : 0;
    OPREG_CHECK(image >= 0 && image < regions.images, "row ", r, " of ", c.input_name(1),
                " is for image ", image, ", but there are ", regions.images);
    for (int64_t i = 0; i < regions.box_size; ++i) {
      const double value = i < 4 ? box[i] * regions.scale : box[i];
      OPREG_CHECK(std::abs(value) < 1e15, "row ", r, " of ", c.input_name(1), " has the ",
                  i < 4 ? "scaled coordinate " : "angle ", value);
    }
  }
}

template <class T>
void interleave(T* to, const T* planes, int64_t channels, int64_t places) {
  simd<ConvolutionKernels<T>>().copy(to, channels, {planes, 1, places}, places, channels);
}

template <class T>
void separate(T* planes, const T* from, int64_t channels, int64_t places) {
  interleave(planes, from, places, channels);
}

template <class T>
FeatureMaps<T>::FeatureMaps(const RunContext& c, const Regions& regions,
                            Extent (*extent)(const Regions&, const T*))
    : regions_(regions), x_(c.input<T>(0)), staged_(regions.channels_last ? 0 : c.input(0).size()) {
  if (regions.channels_last || c.input(0).size() == 0) return;
  struct Span {
    int64_t begin, end;
  };
  const auto span = [](double a, double b, int64_t size) {
    const auto pixel = [&](double at) {
      return static_cast<int64_t>(std::clamp(at, 0., size + 0.));
    };
    return Span{pixel(std::min(a, b) - 2), pixel(std::max(a, b) + 3)};
  };
  const int64_t height = regions.height, width = regions.width, pixels = regions.pixels();
  std::vector<Span> wanted(regions.images * height, {width, 0});  // Of each row.
  for (int64_t r = 0; r < regions.count; ++r) {
    const Extent e = extent(regions, regions.box(c.input<T>(1), r));
    const Span down = span(e.top, e.bottom, height), across = span(e.left, e.right, width);
    Span* rows = &wanted[regions.image(c.input<T>(1), r) * height];
    for (int64_t y = down.begin; y < down.end; ++y) {
      rows[y] = {std::min(rows[y].begin, across.begin), std::max(rows[y].end, across.end)};
    }
  }
  const int64_t blocks = ceil_div(regions.channels, kBlockChannels);
  const auto stage = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t y = task % height, first = task / height % blocks * kBlockChannels;
      const int64_t image = task / height / blocks, size = regions.block_size(first);
      const Span row = wanted[image * height + y];
      if (row.begin >= row.end) continue;
      const int64_t start = regions.start(image, first, pixels), pixel = y * width + row.begin;
      simd<ConvolutionKernels<T>>().copy(&staged_[start + pixel * size], size,
                                         {x_ + start + pixel, 1, pixels}, row.end - row.begin,
                                         size);
    }
  };
  parallel_for(regions.images * blocks * height, grain_for(width * kBlockChannels), stage);
}

#define OPREG_INSTANTIATE(T)                                         \
  template void check_regions<T>(const RunContext&, const Regions&); \
  template void interleave(T*, const T*, int64_t, int64_t);          \
  template void separate(T*, const T*, int64_t, int64_t);            \
  template class FeatureMaps<T>;
OPREG_INSTANTIATE(float)
OPREG_INSTANTIATE(double)

}  // namespace opreg::detection
