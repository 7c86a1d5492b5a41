#include "kernels/convolution/packed_conv.h"

#include <algorithm>
#include <cstring>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/tuning.h"
#include "kernels/convolution/packed_conv_kernels.h"

namespace opreg {
namespace {

constexpr int64_t kLargeFilter = tuning::kLargeFilterBytes / sizeof(float);

Interval share(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// The part of `range` that is in the `index`-th run of `size` items, counted from the run's start.
Interval part_within(Interval range, int64_t index, int64_t size) {
  return {std::max<int64_t>(range.begin - index * size, 0),
          std::min(range.end - index * size, size)};
}

// Calls `body(rows, blocks)` on one piece of the output for each thread. Besides its products, a
// piece pays to fetch or transform its rows of the input and its blocks of the filter. A row costs
// as much as `row_cost` blocks of its products.
template <class Body>
void divide_output(int64_t rows, int64_t blocks, int64_t work_per_cell, double row_cost,
                   const Body& body) {
  const int64_t tasks = task_count(rows * blocks, grain_for(work_per_cell));
  const auto cost = [&](int64_t down) {
    // Fewer than 20 rows are no faster: they wait for the filter to come from memory.
    return (std::max<int64_t>(ceil_div(rows, down), 20) + 4.0) *
           (ceil_div(blocks, tasks / down) + row_cost);
  };
  int64_t down = std::min(tasks, rows);
  for (int64_t parts = down - 1; parts >= 1; --parts) {
    if (cost(parts) < cost(down)) down = parts;
  }
  const int64_t across = std::min(tasks / down, blocks);
  parallel_tasks(down * across, [&](int64_t task) {
    body(share(rows, task / across, down), share(blocks, task % across, across));
  });
}

int64_t winograd_tiles(const Window& w) {
  return w.batch * ceil_div(w.height.output, kWinogradTile) *
         ceil_div(w.width.output, kWinogradTile);
}

// The window of a 1 x 1 convolution. As one long row, no tile crosses an edge.
Window one_row(int64_t pixels, int64_t channels) {
  Window w;
  w.batch = 1;
  w.channels = channels;
  w.width.input = w.width.output = pixels;
  return w;
}

void convolve_direct(PackedConv conv) {
  Window& w = conv.window;
  const int64_t pixels = w.batch * w.output_pixels(), blocks = conv.blocks();
  if (w.is_identity()) w = one_row(pixels, w.channels);
  const DirectConvKernels& kernels = simd<DirectConvKernels>();
  const int64_t work = (conv.depth() + 8) * (pixels < 4 ? 4 : 1);
  // Rows are dear: the last layer left them in the cache of the thread that had the same pixels.
  // But a large filter comes from main memory, and each thread had better fetch only its part.
  const bool large = conv.groups * blocks * conv.depth() * kFilterBlock > kLargeFilter;
  divide_output(
      pixels, conv.groups * blocks, work, large ? 2 : 10, [&](Interval rows, Interval all) {
        const Scratch<float> scratch(kernels.scratch_size);
        for (int64_t group = all.begin / blocks; group * blocks < all.end; ++group) {
          kernels.convolve(conv, group, rows, part_within(all, group, blocks), scratch.data());
        }
      });
}

// Some pixels of the output of one 1-D image, as a convolution of their own.
PackedConv stretch_of(PackedConv conv, int64_t image, Interval pixels) {
  WindowAxis& w = conv.window.width;
  const int64_t start = w.position(pixels.begin), first = std::clamp<int64_t>(start, 0, w.input);
  const int64_t written = (image * w.output + pixels.begin) * conv.groups;
  conv.x += (image * w.input + first) * conv.groups;
  conv.y += written;
  if (conv.residual) conv.residual += written;
  w.input -= first;
  w.output = pixels.size();
  w.pad_begin = first - start;
  return conv;
}

// A 1-D image is a single row, so threads divide its pixels.
void convolve_depthwise_1d(const PackedConv& conv) {
  const Window& w = conv.window;
  const int64_t length = w.width.output, work = conv.groups * (2 + w.taps() / 8);
  parallel_for(w.batch * length, grain_for(work), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / length; image * length < end; ++image) {
      const Interval pixels = part_within({begin, end}, image, length);
      simd<DepthwiseConvKernels>().convolve(stretch_of(conv, image, pixels), {0, 1});
    }
  });
}

void convolve_depthwise(const PackedConv& conv) {
  const Window& w = conv.window;
  if (w.rank == 1) return convolve_depthwise_1d(conv);
  const int64_t work = w.width.output * conv.groups;
  parallel_for(w.batch * w.height.output, grain_for(2 * work), [&](int64_t begin, int64_t end) {
    simd<DepthwiseConvKernels>().convolve(conv, {begin, end});
  });
}

// Winograd's transforms mix a tile's whole patch of the input into each of its outputs, and what
// should cancel leaves its rounding behind. That is harmless unless the patch holds a value far
// larger than all that one of the outputs reads, or one that is not finite or may overflow.
bool would_spoil(const Window& window, int64_t tile, const int32_t* peaks) {
  constexpr int kSide = kWinogradTile + 2;
  constexpr float kMostRatio = 64, kLargest = 1e30f;
  const WindowAxis &h = window.height, &w = window.width;
  const Corner corner(window, tile);
  const int64_t top = h.position(corner.row), left = w.position(corner.column);
  const Interval rows = steps_inside(top, 1, kSide, h.input);
  const Interval columns = steps_inside(left, 1, kSide, w.input);
  int32_t patch[kSide][kSide] = {}, most = 0, least = INT32_MAX;
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    for (int64_t j = columns.begin; j < columns.end; ++j) {
      patch[i][j] = peaks[(corner.image * h.input + top + i) * w.input + left + j];
      most = std::max(most, patch[i][j]);
    }
  }
  for (int i = 0; i < kWinogradTile && corner.row + i < h.output; ++i) {
    int32_t down[kSide];
    for (int j = 0; j < kSide; ++j)
      down[j] = std::max({patch[i][j], patch[i + 1][j], patch[i + 2][j]});
    for (int j = 0; j < kWinogradTile && corner.column + j < w.output; ++j) {
      least = std::min(least, std::max({down[j], down[j + 1], down[j + 2]}));
    }
  }
  return most > bit_cast<int32_t>(kLargest) ||
         bit_cast<float>(most) > kMostRatio * bit_cast<float>(least);
}

// Tiles that are side by side go together.
void convolve_tiles_directly(const PackedConv& conv, const bool* chosen) {
  const Window& w = conv.window;
  const DirectConvKernels& kernels = simd<DirectConvKernels>();
  const int64_t across = ceil_div(w.width.output, kWinogradTile);
  parallel_for(winograd_tiles(w) / across, 1, [&](int64_t begin, int64_t end) {
    const Scratch<float> scratch(kernels.scratch_size);
    for (int64_t tile = begin * across; tile < end * across; ++tile) {
      if (!chosen[tile]) continue;
      const Corner corner(w, tile);
      int64_t count = kWinogradTile;
      for (; (tile + 1) % across != 0 && chosen[tile + 1]; ++tile) count += kWinogradTile;
      count = std::min(count, w.width.output - corner.column);
      const int64_t bottom = std::min(corner.row + kWinogradTile, w.height.output);
      for (int64_t row = corner.row; row < bottom; ++row) {
        const int64_t first =
            (corner.image * w.height.output + row) * w.width.output + corner.column;
        kernels.convolve(conv, 0, {first, first + count}, {0, conv.blocks()}, scratch.data());
      }
    }
  });
}

void convolve_winograd(const PackedConv& conv) {
  const WinogradConvKernels& kernels = simd<WinogradConvKernels>();
  const Window& w = conv.window;
  const int64_t pixels = w.batch * w.input_pixels(), count = winograd_tiles(w);
  const Scratch<int32_t> peaks(pixels);
  parallel_for(pixels, grain_for(conv.inputs + 16), [&](int64_t begin, int64_t end) {
    kernels.peaks(peaks.data(), conv, {begin, end});
  });
  const Scratch<bool> spoilt(count);
  parallel_for(count, grain_for(256), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile)
      spoilt[tile] = would_spoil(w, tile, peaks.data());
  });
  const int64_t redone = std::count(spoilt.data(), spoilt.data() + count, true);
  if (redone > count / 4) return convolve_direct(conv);

  divide_output(count, conv.blocks(), 36 * conv.inputs, 1, [&](Interval tiles, Interval blocks) {
    const Scratch<float> scratch(kernels.scratch_size(conv, tiles.size()));
    kernels.convolve(conv, tiles, blocks, spoilt.data(), scratch.data());
  });
  if (redone > 0) convolve_tiles_directly(conv, spoilt.data());
}

constexpr int64_t kStripSize = tuning::kExpandedStripBytes / sizeof(float);

// Some rows of one image's output, by strips of the wide image that are at most `capacity` rows.
void expand_and_convolve_rows(const PackedConv& expand, const PackedConv& depthwise, int64_t image,
                              Interval rows, int64_t capacity) {
  const DirectConvKernels& direct = simd<DirectConvKernels>();
  const WindowAxis &h = depthwise.window.height, &w = depthwise.window.width;
  const int64_t row_size = w.input * expand.outputs;
  const Scratch<float> strip(capacity * row_size), scratch(direct.scratch_size);
  Interval held{0, 0};
  for (int64_t row = rows.begin, count; row < rows.end; row += count) {
    count = std::min(rows.end - row, (capacity - h.span()) / h.stride + 1);
    const Interval needed{std::clamp<int64_t>(h.position(row), 0, h.input),
                          std::clamp<int64_t>(h.position(row + count - 1) + h.span(), 0, h.input)};
    const int64_t kept = std::max<int64_t>(held.end - needed.begin, 0);
    std::memmove(strip.data(), &strip[(held.size() - kept) * row_size],
                 kept * row_size * sizeof(float));
    held = needed;

    PackedConv part = expand;
    const int64_t pixels = (held.size() - kept) * w.input;
    part.window = one_row(pixels, expand.inputs);
    part.x += (image * h.input + held.begin + kept) * w.input * expand.inputs;
    part.y = &strip[kept * row_size];
    if (pixels > 0) direct.convolve(part, 0, {0, pixels}, {0, part.blocks()}, scratch.data());

    part = depthwise;
    part.window.height.input = held.size();
    part.window.height.output = count;
    part.window.height.pad_begin = held.begin - h.position(row);
    part.x = strip.data();
    part.y += (image * h.output + row) * w.output * expand.outputs;
    simd<DepthwiseConvKernels>().convolve(part, {0, count});
  }
}

}  // namespace

void expand_and_convolve(PackedConv expand, PackedConv depthwise) {
  const Window& w = depthwise.window;
  const int64_t row_size = w.width.input * expand.outputs, height = w.height.output;
  const int64_t size = w.batch * w.height.input * row_size, span = w.height.span();
  // Where two threads meet, both expand the rows that they share, so each needs some of its own.
  // Even for a small image that costs less than handing half of the wide one to another core.
  const bool has_rows = w.batch * w.height.input >= 2 * span * num_threads();
  // Images are expanded one by one, and tiny ones would each read the filter for too little work.
  if (!has_rows || w.input_pixels() < 32 || row_size == 0) {
    const Scratch<float> wide(size);
    depthwise.x = expand.y = wide.data();
    convolve(expand, ConvAlgorithm::Direct);
    return convolve(depthwise, ConvAlgorithm::Depthwise);
  }
  const int64_t capacity = std::max(kStripSize / row_size, 2 * span);
  const int64_t grain = grain_for(row_size * (2 + expand.inputs / 16));
  parallel_for(w.batch * height, grain, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / height; image * height < end; ++image) {
      expand_and_convolve_rows(expand, depthwise, image, part_within({begin, end}, image, height),
                               capacity);
    }
  });
}

ConvAlgorithm choose_algorithm(const PackedConv& conv, bool allow_winograd) {
  if (is_depthwise(conv.groups, conv.inputs, conv.outputs)) return ConvAlgorithm::Depthwise;
  const Window& w = conv.window;
  const auto fits = [](const WindowAxis& a) {
    return a.kernel == 3 && a.stride == 1 && a.dilation == 1;
  };
  if (!allow_winograd || conv.groups != 1 || conv.inputs < 8 || !fits(w.height) || !fits(w.width)) {
    return ConvAlgorithm::Direct;
  }
  // In vector operations. Each of the three transforms takes about 200 for a vector of channels.
  const double tiles = winograd_tiles(w), blocks = conv.blocks(), inputs = conv.inputs;
  const double transforms =
      tiles * (ceil_div(conv.inputs, kFilterBlock) + blocks) + inputs * blocks;
  const double winograd = 40 * tiles * inputs * blocks + 200 * transforms;
  const double direct = 9.0 * w.batch * w.output_pixels() * inputs * blocks;
  return winograd < direct ? ConvAlgorithm::Winograd : ConvAlgorithm::Direct;
}

void convolve(const PackedConv& conv, ConvAlgorithm algorithm) {
  if (conv.window.batch == 0 || conv.window.output_pixels() == 0 || conv.outputs == 0) return;
  switch (algorithm) {
    case ConvAlgorithm::Direct: return convolve_direct(conv);
    case ConvAlgorithm::Depthwise: return convolve_depthwise(conv);
    case ConvAlgorithm::Winograd: return convolve_winograd(conv);
  }
}

}  // namespace opreg
