// Convolution as a matrix product whose rows, one for each output pixel, are read straight from the
// image through a table of pointers.
#include "kernels/convolution/simd/packed_slabs.h"

namespace opreg {
namespace {

using namespace vec;

constexpr int kMaxRows = 8 * kTileRows;  // That meet one panel of the filter before the next.
constexpr int kPatchesSize = kMaxSegments * kTileRows * kMaxPatch;
constexpr int kScratchSize =
    kPatchesSize + kSlabSize + kSlabDepth * (kSkippingPanelBlocks + kPanelBlocks) * kFilterBlock;

// Up to this many pixels, a filter of halves is widened in registers, each time that it is read.
constexpr int kFewPixels = 3 * kTileRows;
static_assert(kFewPixels < tuning::kSkippingLeastRows);

// Walks over the output pixels, and points each tile at its runs of the image.
class Gatherer {
 public:
  Gatherer(const PackedConv& c, const Cuts& cuts, const Slab& slab, const float* x, int64_t pixel,
           float* patches)
      : h_(c.window.height),
        w_(c.window.width),
        clear_(clear_windows(w_)),
        channels_(c.window.channels),
        width_(cuts.pixels_per_run),
        count_(slab.segments.size()),
        x_(x + slab.start),
        patches_(patches),
        column_(pixel % w_.output),
        row_(pixel / w_.output % h_.output),
        image_(pixel / w_.output / h_.output) {
    const int64_t per_row = w_.kernel / width_;
    for (int64_t s = 0; s < count_; ++s) {
      down_[s] = (slab.segments.begin + s) / per_row * h_.dilation;
      across_[s] = (slab.segments.begin + s) % per_row * w_.dilation;
      if (h_.span() > h_.input || w_.span() > w_.input) continue;
      for (int64_t i = 0; i < at_most(kTileRows, w_.output); ++i) {
        inner_[s * kTileRows + i] =
            x_ + index(0, down_[s], across_[s] + at_most(i * w_.stride, w_.input));
      }
    }
  }

  // Sets `p` to some of the `left` pixels to come. Most lie side by side and clear of the padding,
  // and need no table of their own.
  OPREG_INLINE void next(PackedProduct& p, int64_t left) {
    const int64_t top = h_.position(row_);
    if (top >= 0 && top + h_.span() <= h_.input && column_ >= clear_.begin &&
        column_ < clear_.end) {
      const int64_t wanted = left < 2 * kMaxRows ? left : kMaxRows, clear = clear_.end - column_;
      p.rows = wanted <= clear ? wanted : clear - clear % kTileRows;
      if (p.rows > 0) {
        p.runs = inner_;
        p.offset = index(image_, top, w_.position(column_));
        return advance(p.rows);
      }
    }
    p.rows = next_piece<kTileRows>(left);
    for (int64_t i = 0; i < p.rows; ++i, advance(1)) {
      for (int64_t s = 0; s < count_; ++s) outer_[s * kTileRows + i] = find_run(s, i);
    }
    p.runs = outer_;
    p.offset = 0;
  }

 private:
  int64_t index(int64_t image, int64_t row, int64_t column) const {
    return ((image * h_.input + row) * w_.input + column) * channels_;
  }

  void advance(int64_t pixels) {
    if ((column_ += pixels) < w_.output) return;
    column_ = 0;
    if (++row_ < h_.output) return;
    row_ = 0;
    ++image_;
  }

  const float* find_run(int64_t s, int64_t i) const {
    const int64_t row = h_.position(row_) + down_[s], left = w_.position(column_) + across_[s];
    if (row < 0 || row >= h_.input || left + width_ <= 0 || left >= w_.input) return kPadding;
    const int64_t at = index(image_, row, left);
    if (left >= 0 && left + width_ <= w_.input) return x_ + at;
    float* patch = patches_ + (s * kTileRows + i) * kMaxPatch;
    const int64_t first = -left * channels_, end = (w_.input - left) * channels_;
    for (int64_t j = 0; j < width_ * channels_; ++j)
      patch[j] = j >= first && j < end ? x_[at + j] : 0;
    return patch;
  }

  const WindowAxis h_, w_;
  const Interval clear_;
  const int64_t channels_, width_, count_;
  const float* const x_;
  float* const patches_;
  int64_t column_, row_, image_;
  int64_t down_[kMaxSegments], across_[kMaxSegments];
  const float *inner_[kMaxSegments * kTileRows], *outer_[kMaxSegments * kTileRows];
};

OPREG_INLINE int64_t next_width(int64_t channels_left) {
  // Only where a vector is a whole block can a tile start at any vector.
  const int64_t vectors = kFloatLanes == kFilterBlock
                              ? next_piece<kTileVectors>(ceil_div(channels_left, kFloatLanes))
                              : kTileVectors;
  return at_most(vectors * kFloatLanes, channels_left);
}

void multiply_slab(const PackedConv& c, const Cuts& cuts, int64_t group, Interval pixels,
                   const SlabWork& work, float* scratch) {
  const Slab& slab = work.slab;
  const int64_t width = work.width;
  PackedProduct p;
  p.row_step = at_most(c.window.width.stride, c.window.width.input) * c.window.channels;
  p.segments = slab.segments.size();
  p.length = slab.length;
  p.block_stride = work.block_stride;
  p.format = work.format;
  p.y_stride = work.y_stride;
  p.low = work.low;
  p.high = work.high;

  const int64_t steps =
      p.segments * p.length * ceil_div(width, kTileChannels);  // For a row of tiles.
  Lookahead filter = work.next.paced(steps * ceil_div(pixels.size(), 2 * kTileRows));
  // With the filter fetched, the next rows follow, of whichever of X and Y is wider.
  const bool fetch_x = c.window.is_identity() && c.inputs > width;
  const float* image = fetch_x ? c.x : work.addend ? work.addend : work.y;
  const int64_t image_stride = fetch_x ? c.window.channels : p.y_stride;
  const bool contiguous = image_stride == (fetch_x ? slab.length : width);
  const Lookahead one_tile = Lookahead::over(image, 1, kTileRows * image_stride, 0, steps);

  Gatherer gatherer(c, cuts, slab, c.x + group * c.inputs, pixels.begin, scratch);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += p.rows) {
    gatherer.next(p, pixels.end - pixel);
    // One pass over the rows can fetch just ahead of itself. Several fetch the rows after theirs.
    const int64_t lead = width <= kTileChannels ? 2 * kTileRows : p.rows + kTileRows;
    Lookahead rows;
    if (contiguous && pixel + lead < pixels.end) {
      rows = one_tile;
      rows.block += (pixel + lead) * image_stride;
      rows.size = at_most(p.rows, pixels.end - pixel - lead) * image_stride * sizeof(float);
    }
    for (int64_t j = 0; j < width; j += p.channels) {
      const int64_t at = pixel * p.y_stride + j;
      p.channels = next_width(width - j);
      p.weights = weights_from(work.weights, p.format, packed_offset(j, p.block_stride));
      p.bias = work.bias ? work.bias + j : nullptr;
      p.addend = work.addend ? work.addend + at : nullptr;
      p.y = work.y + at;
      multiply(p, filter.blocks > 0 ? filter : rows);
    }
  }
}

template <class Half>
void widen_slab(SlabWork& work, float* to) {
  const int64_t size = work.slab.segments.size() * work.slab.length * kFilterBlock;
  for (int64_t block = 0; block < work.slab.blocks.size(); ++block) {
    const Half* from = static_cast<const Half*>(work.weights) + block * work.block_stride;
    for (int64_t i = 0; i < size; i += kFloatLanes) store(to + block * size + i, load(from + i));
  }
  work.weights = to;
  work.format = RowFormat::Float32;
  work.block_stride = size;
}

void convolve(const PackedConv& c, int64_t group, Interval pixels, Interval blocks,
              float* scratch) {
  const bool skipping = worth_skipping_zeros(c, group, pixels, blocks);
  const Cuts cuts(c, skipping ? kSkippingPanelBlocks : kPanelBlocks);
  for (Slab slab = cuts.slab(blocks.begin, blocks.end, 0, 0); slab.blocks.size() > 0;) {
    const Slab next = cuts.after(slab, blocks.end);
    SlabWork work(c, cuts, group, slab, next);
    if (c.format != RowFormat::Float32 && pixels.size() > kFewPixels) {
      const auto widen =
          c.format == RowFormat::Float16 ? widen_slab<Float16> : widen_slab<BFloat16>;
      widen(work, scratch + kPatchesSize);
    }
    skipping ? multiply_skipping_zeros(c, group, pixels, work)
             : multiply_slab(c, cuts, group, pixels, work, scratch);
    slab = next;
  }
}

}  // namespace

OPREG_DEFINE_SIMD(DirectConvKernels, kScratchSize, convolve)

}  // namespace opreg
