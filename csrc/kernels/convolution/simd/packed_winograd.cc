// Winograd's F(4 x 4, 3 x 3), after Lavin and Gray 2015: 36 products give 16 outputs, not 144.
//
// The filter is transformed on every run, a cache-sized chunk at a time. Stored transformed, it
// would be four times the size, and reading it from main memory would take about as long.

#include "core/tuning.h"
#include "kernels/convolution/simd/packed_conv.h"

namespace opreg {
namespace {

using namespace vec;

constexpr int kSide = kWinogradTile + 2, kPoints = kSide * kSide;
constexpr int kPanelChannels = kPanelBlocks * kFilterBlock;
constexpr int kChunk = 64;  // Input channels whose filters are transformed at once.

// The polynomials are evaluated at 0, +-a, +-b and infinity. Points near 1 in size lose several
// times less to rounding than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

OPREG_INLINE void transform_filter(const Floats (&g)[3], Floats (&u)[kSide]) {
  const Floats even_a = g[0] + kAA * g[2], even_b = g[0] + kBB * g[2];
  u[0] = g[0];
  u[1] = even_a + kA * g[1];
  u[2] = even_a - kA * g[1];
  u[3] = even_b + kB * g[1];
  u[4] = even_b - kB * g[1];
  u[5] = g[2];
}

OPREG_INLINE void transform_input(const Floats (&d)[kSide], Floats (&v)[kSide]) {
  const Floats even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  const Floats even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  v[0] = even_a - kAA * (d[2] - kBB * d[0]);
  v[1] = even_a + kA * odd_a;
  v[2] = even_a - kA * odd_a;
  v[3] = even_b + kB * odd_b;
  v[4] = even_b - kB * odd_b;
  v[5] = d[5] - kBB * d[3] - kAA * odd_a;
}

// The divisors of Lagrange's formula are applied here, where they cost nothing.
OPREG_INLINE void transform_output(const Floats (&m)[kSide], Floats (&y)[kWinogradTile]) {
  constexpr float k0 = 1 / (kAA * kBB);
  constexpr float kOverA = 1 / (2 * kAA * (kAA - kBB)), kOverB = 1 / (2 * kBB * (kBB - kAA));
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = k0 * m[0] + kOverA * even_a + kOverB * even_b;
  y[1] = kA * kOverA * odd_a + kB * kOverB * odd_b;
  y[2] = kAA * kOverA * even_a + kBB * kOverB * even_b;
  y[3] = m[5] + kA * kAA * kOverA * odd_a + kB * kBB * kOverB * odd_b;
}

// Applies a transform down the columns of `read(i, j)`, then along the rows, into `write(i, j, v)`.
template <int In, int Out, void (*Transform)(const Floats (&)[In], Floats (&)[Out]), class Read,
          class Write>
OPREG_INLINE void transform_square(Read read, Write write) {
  Floats columns[In][Out];
  OPREG_UNROLL for (int j = 0; j < In; ++j) {
    Floats column[In];
    OPREG_UNROLL for (int i = 0; i < In; ++i) column[i] = read(i, j);
    Transform(column, columns[j]);
  }
  OPREG_UNROLL for (int i = 0; i < Out; ++i) {
    Floats row[In], result[Out];
    OPREG_UNROLL for (int j = 0; j < In; ++j) row[j] = columns[j][i];
    Transform(row, result);
    OPREG_UNROLL for (int j = 0; j < Out; ++j) write(i, j, result[j]);
  }
}

// Three arrays of one matrix for each point. An odd number of cache lines between the points keeps
// the 36 streams of a transform in different sets of the cache.
struct Buffers {
  int64_t input_stride, filter_stride, sum_stride, chunks;

  Buffers(const PackedConv& c, int64_t tiles)
      : input_stride(tiles * kChunk | 16),
        filter_stride(kPanelChannels * kChunk | 16),
        sum_stride(tiles * kPanelChannels | 16),
        chunks(ceil_div(c.inputs, kChunk)) {}

  // The filter is [point][block][channel of the chunk][kFilterBlock], and comes first.
  // The sums are [point][tile][channel of the panel].
  int64_t sums() const { return kPoints * filter_stride; }
  // The input is [chunk][point][tile][channel of the chunk].
  int64_t input(int64_t chunk) const {
    return sums() + kPoints * (sum_stride + chunk * input_stride);
  }
};

// Bit `i * Side + j` says whether (top + i, left + j) is in the image.
template <int Side>
OPREG_INLINE uint64_t inside_mask(int64_t top, int64_t left, int64_t height, int64_t width) {
  uint64_t row = 0, mask = 0;
  for (int j = 0; j < Side; ++j) row |= uint64_t{left + j >= 0 && left + j < width} << j;
  for (int i = 0; i < Side; ++i) mask |= top + i >= 0 && top + i < height ? row << i * Side : 0;
  return mask;
}

void prepare_input(const PackedConv& c, Interval tiles, const Buffers b, float* scratch) {
  const WindowAxis &h = c.window.height, &w = c.window.width;
  const float* x = c.x;
  const int64_t channels = c.inputs, row_step = w.input * channels;
  for (int64_t t = 0; t < tiles.size(); ++t) {
    const Corner corner(c.window, tiles.begin + t);
    const int64_t top = h.position(corner.row), left = w.position(corner.column);
    const uint64_t inside = inside_mask<kSide>(top, left, h.input, w.input);
    const int64_t first = inside ? (corner.image * h.input + top) * row_step + left * channels : 0;
    for (int64_t channel = 0; channel < channels; channel += kFloatLanes) {
      const int n = at_most(channels - channel, kFloatLanes);
      float* to = scratch + b.input(channel / kChunk) + t * kChunk + channel % kChunk;
      transform_square<kSide, kSide, transform_input>(
          [&](int i, int j) {
            if (!(inside >> (i * kSide + j) & 1)) return Floats{};
            return load(x + (first + i * row_step + j * channels + channel), n);
          },
          [&](int, int, Floats v) {
            store(to, v);
            to += b.input_stride;
          });
    }
  }
}

// `from` is the first block's first tap at the chunk's first channel.
void prepare_filter(const float* from, int64_t tap_stride, int64_t blocks, int64_t depth, float* to,
                    int64_t point_stride) {
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t at = 0; at < depth * kFilterBlock; at += kFloatLanes) {
      const float* taps = from + block * 9 * tap_stride + at;
      float* point = to + block * kChunk * kFilterBlock + at;
      transform_square<3, kSide, transform_filter>(
          [&](int i, int j) { return load(taps + (3 * i + j) * tap_stride); },
          [&](int, int, Floats u) {
            store(point, u);
            point += point_stride;
          });
    }
  }
}

void finish_output(const PackedConv& conv, Interval tiles, Interval channels, const bool* omitted,
                   const float* sums, int64_t point_stride) {
  const PackedConv c = conv;
  const int64_t height = c.window.height.output, width = c.window.width.output;
  for (int64_t t = 0; t < tiles.size(); ++t) {
    if (omitted[tiles.begin + t]) continue;
    const Corner corner(c.window, tiles.begin + t);
    const uint64_t inside = inside_mask<kWinogradTile>(corner.row, corner.column, height, width);
    const int64_t first =
        ((corner.image * height + corner.row) * width + corner.column) * c.outputs;
    for (int64_t channel = channels.begin; channel < channels.end; channel += kFloatLanes) {
      const int n = at_most(channels.end - channel, kFloatLanes);
      const float* from = sums + t * kPanelChannels + channel - channels.begin;
      const Floats bias = load(c.bias + channel, n);
      transform_square<kSide, kWinogradTile, transform_output>(
          [&](int i, int j) { return load(from + (i * kSide + j) * point_stride); },
          [&](int i, int j, Floats y) {
            if (!(inside >> (i * kWinogradTile + j) & 1)) return;
            const int64_t at = first + (i * width + j) * c.outputs + channel;
            y += bias;
            if (c.residual) y += load(c.residual + at, n);
            y = clamp(y, c.low, c.high);
            n == kFloatLanes ? store(c.y + at, y) : store(c.y + at, y, n);
          });
    }
  }
}

// The sums at every point for some tiles and one panel of blocks, of which `last_block` ends the
// task's.
void multiply_panel(const PackedConv& c, int64_t tiles, Interval panel, int64_t last_block,
                    const Buffers& b, float* scratch) {
  const int64_t tap_stride = c.inputs * kFilterBlock, width = panel.size() * kFilterBlock;
  const auto filter_at = [&](int64_t block, int64_t chunk) {
    return c.float_filter() + block * 9 * tap_stride + chunk * kChunk * kFilterBlock;
  };
  const float* runs[kTileRows];
  for (int i = 0; i < kTileRows; ++i) runs[i] = scratch + at_most(i, tiles) * kChunk;
  PackedProduct p = {};
  p.rows = tiles;
  p.row_step = kChunk;
  p.runs = runs;
  p.segments = 1;
  p.block_stride = kChunk * kFilterBlock;
  p.y_stride = kPanelChannels;
  p.low = -kInfinity;
  p.high = kInfinity;
  for (int64_t chunk = 0; chunk < b.chunks; ++chunk) {
    p.length = at_most(c.inputs - chunk * kChunk, kChunk);
    prepare_filter(filter_at(panel.begin, chunk), tap_stride, panel.size(), p.length, scratch,
                   b.filter_stride);
    // The taps of all the blocks are equally far apart, so one lookahead covers the next chunk.
    const bool wraps = chunk + 1 == b.chunks;
    const int64_t next = wraps ? 0 : chunk + 1;
    const int64_t blocks = wraps ? at_most(last_block - panel.end, kPanelBlocks) : panel.size();
    const int64_t steps = p.length * ceil_div(tiles, kTileRows) * ceil_div(width, kTileChannels);
    Lookahead filter = Lookahead::over(filter_at(wraps ? panel.end : panel.begin, next), 9 * blocks,
                                       at_most(c.inputs - next * kChunk, kChunk) * kFilterBlock,
                                       tap_stride, kPoints * steps);
    for (int64_t point = 0; point < kPoints; ++point) {
      p.offset = b.input(chunk) + point * b.input_stride;
      for (int64_t j = 0; j < width; j += kTileChannels) {
        p.channels = at_most(width - j, kTileChannels);
        p.weights = scratch + point * b.filter_stride + packed_offset(j, p.block_stride);
        p.y = scratch + b.sums() + point * b.sum_stride + j;
        p.addend = chunk > 0 ? p.y : nullptr;
        multiply(p, filter);
      }
    }
  }
}

int64_t scratch_size(const PackedConv& c, int64_t tiles) {
  const Buffers b(c, at_most(tiles, tuning::kWinogradTiles));
  return b.input(b.chunks);
}

void convolve(const PackedConv& c, Interval tiles, Interval blocks, const bool* omitted,
              float* scratch) {
  const int64_t batch = ceil_div(tiles.size(), ceil_div(tiles.size(), tuning::kWinogradTiles));
  const Buffers b(c, batch);
  for (int64_t first = tiles.begin; first < tiles.end; first += batch) {
    const Interval some{first, at_most(first + batch, tiles.end)};
    prepare_input(c, some, b, scratch);
    for (Interval panel{0, blocks.begin}; panel.end < blocks.end;) {
      panel = {panel.end, panel.end + next_piece<kPanelBlocks>(blocks.end - panel.end)};
      multiply_panel(c, some.size(), panel, blocks.end, b, scratch);
      const Interval channels{panel.begin * kFilterBlock,
                              at_most(panel.end * kFilterBlock, c.outputs)};
      finish_output(c, some, channels, omitted, scratch + b.sums(), b.sum_stride);
    }
  }
}

void peaks(int32_t* to, const PackedConv& c, Interval pixels) {
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    const float* x = c.x + pixel * c.inputs;
    Int32s peak = {};
    for_each<float>(c.inputs,
                    [&](int64_t i, auto n) { peak = max(peak, (Int32s)abs(load(x + i, n))); });
    to[pixel] = max_lane(peak);
  }
}

}  // namespace

OPREG_DEFINE_SIMD(WinogradConvKernels, scratch_size, convolve, peaks)

}  // namespace opreg
