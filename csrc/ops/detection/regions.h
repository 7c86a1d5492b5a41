// What the operators that pool regions of feature maps share. They work on a block of channels at a
// time, with each pixel's channels side by side, so that one vector serves many in either layout.
#pragma once

#include "core/operator.h"

namespace opreg::detection {

inline constexpr int64_t kBlockChannels = 64;

// Each of `count` regions is cut into `rows` by `columns` bins.
struct Regions {
  int64_t images, channels, height, width, count, rows, columns;
  int64_t box_size;  // 4, or 5 if rotated.
  bool numbered;     // Whether each box comes after its image's number.
  double scale;
  bool channels_last;

  int64_t pixels() const { return height * width; }
  int64_t bins() const { return rows * columns; }
  int64_t block_size(int64_t first) const { return std::min(kBlockChannels, channels - first); }
  Shape pooled() const {
    if (channels_last) return {count, rows, columns, channels};
    return {count, channels, rows, columns};
  }
  // Of a channel's first element in item `n` of a stack with `places` pixels or bins to a channel.
  int64_t start(int64_t n, int64_t channel, int64_t places) const {
    return n * channels * places + channel * (channels_last ? 1 : places);
  }

  template <class T>
  const T* box(const T* rois, int64_t r) const {
    return rois + r * (box_size + numbered) + numbered;
  }
  template <class T>
  int64_t image(const T* rois, int64_t r) const {
    return numbered ? static_cast<int64_t>(box(rois, r)[-1]) : 0;
  }
};

// The inputs X and RoIs, and the arguments that `plan_regions` reads.
void declare_regions(Schema& schema, bool rotated);
Regions plan_regions(PlanContext& c, bool rotated);

// Refuses a region whose image does not exist, or that is not finite.
template <class T>
void check_regions(const RunContext& c, const Regions& regions);

// The channels of a block, for one pixel or bin after another.
template <class T>
struct Block {
  T* data;
  int64_t stride;
};

// [channels, places] to [places, channels], and back.
template <class T>
void interleave(T* to, const T* planes, int64_t channels, int64_t places);
template <class T>
void separate(T* planes, const T* from, int64_t channels, int64_t places);

// In pixels. It may reach beyond the image.
struct Extent {
  double left, top, right, bottom;
};

// X in blocks. Of channels-first images, only the pixels near some region are rearranged, so a few
// small regions cost little however large the images are.
template <class T>
class FeatureMaps {
 public:
  // Pixels more than two outside `extent(box)` must not be read.
  FeatureMaps(const RunContext& c, const Regions& regions,
              Extent (*extent)(const Regions&, const T* box));

  Block<const T> block(int64_t image, int64_t first) const {
    const int64_t start = regions_.start(image, first, regions_.pixels());
    if (regions_.channels_last) return {x_ + start, regions_.channels};
    return {&staged_[start], regions_.block_size(first)};
  }

 private:
  const Regions& regions_;
  const T* x_;
  const Scratch<T> staged_;
};

}  // namespace opreg::detection
