// Direct convolution that skips the zeros of the image, padding included.
#include "kernels/convolution/simd/packed_slabs.h"
#include "kernels/gemm/simd/skipping_strip.h"
#include "kernels/movement/prefetch.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {
namespace {

// A run has at least a chunk, so it takes under twice the chunks that its length needs.
static_assert(2 * kSlabDepth <= SkippingStrip::kMaxChunks * SkippingStrip::kChunk);
static_assert(kSkippingPanelBlocks * kFilterBlock <= SkippingStrip::kVectors * kFloatLanes);

struct Panel {
  static constexpr int kTogether = kFilterBlock;
  const float* data;
  int64_t block_stride;

  OPREG_INLINE Panel from(int64_t k) const { return {data + k * kFilterBlock, block_stride}; }
  OPREG_INLINE const float* column(int j) const { return data + packed_offset(j, block_stride); }
  OPREG_INLINE int64_t step() const { return kFilterBlock; }
};

// `channels` of the slab's channels from `channel` on, for the strip that begins at `pixel`.
void multiply_panel(const SkippingStrip& strip, const SlabWork& work, int64_t pixel,
                    int64_t channel, int64_t channels, Lookahead& next) {
  alignas(kBytes) float bias[kSkippingPanelBlocks * kFilterBlock] = {};
  if (work.bias) __builtin_memcpy(bias, work.bias + channel, channels * sizeof(float));
  const int64_t stride = work.y_stride, start = pixel * stride + channel;
  const float* addend = work.addend ? work.addend + start : nullptr;
  const float low = work.low, high = work.high;
  float* y = work.y + start;
  const auto fetch = [&](int64_t i, bool last) {
    if (next.pace > 0)
      prefetch_bytes(reinterpret_cast<const char*>(next.block) + next.done, next.pace);
    next.advance(1);
    if (last) prefetch_output((addend ? addend : y) + i * stride, stride, channels);
  };
  const auto finish = [&](int64_t i, const float* sums) {
    for_each<float>(channels, [&](int64_t j, auto n) {
      Floats sum = load(sums + j);
      if (addend) sum += load(addend + i * stride + j, n);
      store(y + i * stride + j, clamp(sum, low, high), n);
    });
  };
  const auto* weights = static_cast<const float*>(work.weights);
  const Panel panel{weights + packed_offset(channel, work.block_stride), work.block_stride};
  strip.multiply(panel, channels, bias, fetch, finish);
}

}  // namespace

bool worth_skipping_zeros(const PackedConv& c, int64_t group, Interval pixels, Interval blocks) {
  if (!c.finite_filter || c.inputs < SkippingStrip::kChunk) return false;
  if (pixels.size() < tuning::kSkippingLeastRows) return false;
  if (blocks.size() * kFilterBlock < tuning::kSkippingLeastColumns) return false;
  const Window& w = c.window;
  const int64_t image = w.batch * w.height.input * w.width.input;
  return image > 0 && has_many_zeros(c.x + group * c.inputs, image, w.channels, c.inputs);
}

void multiply_skipping_zeros(const PackedConv& c, int64_t group, Interval pixels,
                             const SlabWork& work) {
  const WindowAxis &h = c.window.height, &w = c.window.width;
  const Slab& slab = work.slab;
  const float* x = c.x + group * c.inputs + slab.start;
  const int64_t panels = ceil_div(slab.blocks.size(), kSkippingPanelBlocks);
  const int64_t step = ceil_div(slab.blocks.size(), panels) * kFilterBlock;
  const int64_t chunks = slab.segments.size() * ceil_div(slab.length, SkippingStrip::kChunk);
  Lookahead next = work.next.paced(pixels.size() * panels * chunks, 16);

  for (int64_t first = pixels.begin, rows; first < pixels.end; first += rows) {
    rows = next_piece<SkippingStrip::kRows>(pixels.end - first);
    SkippingStrip strip(rows);
    for (int64_t tap = slab.segments.begin; tap < slab.segments.end; ++tap) {
      const int64_t down = tap / w.kernel * h.dilation, across = tap % w.kernel * w.dilation;
      int64_t column = first % w.output, row = first / w.output % h.output;
      int64_t image = first / w.output / h.output;
      strip.append(slab.length, [&](int64_t) {
        const int64_t top = h.position(row) + down, left = w.position(column) + across;
        const bool inside = top >= 0 && top < h.input && left >= 0 && left < w.input;
        const float* run =
            inside ? x + ((image * h.input + top) * w.input + left) * c.window.channels : kPadding;
        if (++column == w.output) {
          column = 0;
          row = row + 1 < h.output ? row + 1 : 0;
          image += row == 0;
        }
        return run;
      });
    }
    for (int64_t j = 0; j < work.width; j += step) {
      multiply_panel(strip, work, first, j, at_most(work.width - j, step), next);
    }
  }
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
