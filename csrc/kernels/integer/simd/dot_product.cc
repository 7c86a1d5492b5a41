// An integer layer as a matrix product. The windows of a band of pixels are gathered into rows,
// which costs little beside their products, and then meet one panel of the filter after another.
#include "core/tuning.h"
#include "kernels/integer/simd/dot.h"

namespace opreg {
namespace {

using namespace vec;

constexpr int kSumLanes = kLanes<int32_t>;

// Copies each pixel's window to a row, with `flip` applied, and the zero point for the padding.
// Whole vectors are written, so each run spills over what is written after it.
void gather(const IntegerLayer& layer, const IntegerTask& task, Interval pixels, uint8_t flip) {
  const Window& window = layer.window;
  const WindowAxis w = window.width;
  const int64_t inputs = layer.filter.inputs, depth = layer.filter.depth();
  const int64_t channels = window.channels, stride = task.row_bytes;
  const uint8_t* x = layer.x + task.group * inputs;
  const uint8_t* end = layer.x + window.batch * window.input_pixels() * channels;
  const Bytes zeros = splat(static_cast<uint8_t>(layer.x_coding.zero ^ flip));
  const bool taps_touch = inputs == channels && w.dilation == 1;
  const auto copy = [=](uint8_t* to, const uint8_t* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kBytes) {
      const int64_t left = end - (from + i);
      store(to + i,
            (left >= kBytes ? load(from + i) : load(from + i, static_cast<int>(left))) ^ flip);
    }
  };
  if (depth == 0) return;
  PixelWalk walk(window, pixels.begin);
  uint8_t* row = task.rows;
  for (int64_t left = pixels.size(), count; left > 0; left -= count, row += count * stride) {
    if (taps_touch && (count = at_most(walk.clear(), left)) > 0) {
      const int64_t run = w.kernel * inputs, step = w.stride * inputs;
      walk.each_row([=](int64_t i, int64_t first) {
        uint8_t* to = row + i * run;
        const uint8_t* from = x + first * inputs;
        if (run <= 32 && end - from >= (count - 1) * step + 32) {  // As in a first layer.
          using Short = VectorOf<uint8_t, 32>::type;
          for (int64_t k = 0; k < count; ++k, to += stride, from += step) {
            store_bits(to, load_bits<Short>(from, All{}) ^ flip, All{});
          }
        } else {
          for (int64_t k = 0; k < count; ++k) copy(to + k * stride, from + k * step, run);
        }
      });
      walk.next(count);
      continue;
    }
    const Interval columns = walk.columns();
    int64_t done = 0;
    const auto pad_to = [&](int64_t at) {
      for (; done < at; done += kBytes) store(row + done, zeros);
    };
    walk.each_row([&](int64_t i, int64_t first) {
      const int64_t taps = taps_touch ? columns.size() : 1;
      for (int64_t k = columns.begin; k < columns.end; k += taps) {
        const int64_t at = (i * w.kernel + k) * inputs;
        pad_to(at);
        copy(row + at, x + (first + k * w.dilation) * channels, taps * inputs);
        done = at + taps * inputs;
      }
    });
    pad_to(depth);
    walk.next(count = 1);
  }
}

// Memory that is wanted soon, of which each step of a tile requests a cache line. The last tile may
// go past the end.
struct Ahead {
  uintptr_t next, end;

  Ahead(const void* base, int64_t begin, int64_t bytes)
      : next(reinterpret_cast<uintptr_t>(base) + begin), end(next + bytes) {}
  bool is_done() const { return next >= end; }
};

struct Product {
  const uint8_t* rows;
  int64_t stride, quads;
  const int32_t *weights, *starts;
  int32_t* sums;
};

template <class Way, int Rows, int Vectors>
void multiply_tile(const Product& p, Ahead& ahead) {
  Tile<uint32_t, Rows, Vectors> tile;
  tile.each([&](Sums& sum, int, int j) { sum = (Sums)load(p.starts + j); });
  const int64_t quads = p.quads, stride = p.stride;
  const uint8_t* x = p.rows;
  const int32_t* w = p.weights;
  uintptr_t wanted = ahead.next;
  const int64_t step = ahead.is_done() ? 0 : tuning::kCacheLine;
  for (int64_t left = quads; left > 0; --left, x += 4, w += kIntegerBlock, wanted += step) {
    __builtin_prefetch(reinterpret_cast<const void*>(wanted), 0, 2);
    decltype(Way::weights(Int32s{})) right[Vectors];
    OPREG_UNROLL for (int j = 0; j < Vectors; ++j) {
      const int column = j * kSumLanes, lane = column % kIntegerBlock;
      right[j] = Way::weights(load(w + (column - lane) * quads + lane));
    }
    OPREG_UNROLL for (int i = 0; i < Rows; ++i) {
      int32_t quad;
      __builtin_memcpy(&quad, x + i * stride, 4);
      const auto codes = Way::codes(splat(quad));
      OPREG_UNROLL for (int j = 0; j < Vectors; ++j) {
        tile.sums[i][j] = Way::add(tile.sums[i][j], codes, right[j]);
      }
    }
  }
  ahead.next = wanted;
  int32_t* sums = p.sums;
  tile.each([=](Sums& sum, int i, int j) { store(sums + i * kIntegerPanel + j, (Int32s)sum); });
}

// Only where a vector is a whole block can a tile be narrower than usual.
template <class Way, int Rows = Way::kRows, int Vectors = Way::kVectors>
OPREG_INLINE void multiply(int64_t rows, int64_t columns, const Product& p, Ahead& ahead) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Way, Rows - 1, Vectors>(rows, columns, p, ahead);
  }
  if constexpr (Vectors > 1 && kSumLanes == kIntegerBlock) {
    if (columns <= (Vectors - 1) * kSumLanes) {
      return multiply<Way, Rows, Vectors - 1>(rows, columns, p, ahead);
    }
  }
  multiply_tile<Way, Rows, Vectors>(p, ahead);
}

// The first of the fewest pieces of at most `most` that `count` makes, all of about one size.
OPREG_INLINE int64_t first_piece(int64_t count, int64_t most) {
  return count >= 3 * most ? most : count <= most ? count : ceil_div(count, ceil_div(count, most));
}

template <class Way>
void multiply_rows(Product p, int64_t count, int64_t width, Ahead& ahead) {
  for (int64_t j = 0; j < width; j += Way::kVectors * kSumLanes) {
    const int64_t lane = j % kIntegerBlock;
    Product tile = {p.rows,       p.stride,  p.quads, p.weights + (j - lane) * p.quads + lane,
                    p.starts + j, p.sums + j};
    for (int64_t left = count, rows; left > 0; left -= rows) {
      rows = first_piece(left, Way::kRows);
      multiply<Way>(rows, width - j, tile, ahead);
      tile.rows += rows * p.stride;
      tile.sums += rows * kIntegerPanel;
    }
  }
}

int32_t sum_of_codes(const uint8_t* row, int64_t count) {
  Sums sums = {};
  for_each<uint8_t>(count, [&](int64_t i, auto n) {
    sums = Dot::add(sums, Dot::codes((Int32s)load(row + i, n)), Dot::weights(splat(0x01010101)));
  });
  return static_cast<int32_t>(sum_lanes(sums));
}

// Takes from each sum its weights' zero point times the sum of its codes.
void remove_zero_points(int32_t* sums, int64_t rows, int64_t width, const int32_t* zeros,
                        const int32_t* row_sums) {
  for (int64_t i = 0; i < rows; ++i, sums += kIntegerPanel) {
    for (int64_t j = 0; j < width; j += kSumLanes) {
      const Sums excess = (Sums)load(zeros + j) * static_cast<uint32_t>(row_sums[i]);
      store(sums + j, (Int32s)((Sums)load(sums + j) - excess));
    }
  }
}

void run(const IntegerLayer& layer, const IntegerTask& task) {
  const IntegerFilter& f = layer.filter;
  const bool flips = layer.x_coding.is_signed != Dot::kSignedCodes;
  prepare_channels(layer, task, layer.x_coding.zero + flips * (Dot::kSignedCodes ? -128 : 128));
  const bool in_place = !flips && f.depth() % 4 == 0 && layer.window.is_identity();
  const bool has_zeros = layer.packed[IntegerFilter::kHasZeros];
  const auto multiply_all =
      layer.packed[IntegerFilter::kIsWide] ? multiply_rows<Dot> : multiply_rows<NarrowDot>;
  const int64_t quads = f.quads(), group_at = task.group * f.padded_width();
  const int32_t* weights = layer.packed + f.weights_at() + group_at * quads;
  const auto weights_of = [&](int64_t panel) {
    return weights + at_most(panel * kIntegerPanel, f.padded_width()) * quads;
  };
  const bool stays_cached =
      f.depth() * task.panels.size() * kIntegerPanel <= tuning::kIntegerCachedFilterBytes;
  const bool has_all = f.groups == 1 && task.panels.size() == f.panels();
  const int64_t y_bytes =
      has_all * f.outputs * (layer.result == IntegerLayer::Result::Codes ? 1 : 4);
  alignas(64) int32_t sums[kSumRows * kIntegerPanel];

  for (int64_t first = task.pixels.begin, count; first < task.pixels.end; first += count) {
    count = first_piece(task.pixels.end - first, task.band);
    const int64_t stride = in_place ? layer.window.channels : task.row_bytes;
    const uint8_t* rows = in_place ? layer.x + first * stride + task.group * f.inputs : task.rows;
    if (!in_place) gather(layer, task, {first, first + count}, flips ? 0x80 : 0);
    for (int64_t i = 0; has_zeros && i < count; ++i) {
      task.row_sums[i] = sum_of_codes(rows + i * stride, f.depth());
    }
    // The next band's part of X and of Y, where this task uses all that lies between their ends.
    const int64_t after = first + count, coming = at_most(task.band, task.pixels.end - after);
    Ahead x_ahead(layer.x, after * stride, in_place && f.groups == 1 ? coming * stride : 0);
    Ahead y_ahead(layer.residual ? layer.residual : layer.y, after * y_bytes, coming * y_bytes);
    for (int64_t k = task.panels.begin; k < task.panels.end; ++k) {
      const Panel panel(layer, task, k);
      const bool is_last = k + 1 == task.panels.end;
      const int64_t next = is_last ? task.panels.begin : k + 1;
      const bool is_cold =
          stays_cached ? first == task.pixels.begin && !is_last : coming > 0 || !is_last;
      Ahead w_ahead(weights_of(next), 0, 4 * (weights_of(next + is_cold) - weights_of(next)));
      for (int64_t i = 0, some; i < count; i += some) {
        some = first_piece(count - i, kSumRows);
        Ahead& ahead = !w_ahead.is_done()   ? w_ahead
                       : !x_ahead.is_done() ? x_ahead
                       : !y_ahead.is_done() ? y_ahead
                                            : w_ahead;
        multiply_all({rows + i * stride, stride, quads, weights_of(k), panel.starts, sums}, some,
                     panel.width, ahead);
        if (has_zeros) {
          const int32_t* zeros = layer.packed + f.zeros_at() + group_at + panel.first;
          remove_zero_points(sums, some, panel.width, zeros, task.row_sums + i);
        }
        finish(layer, panel, sums, {first + i, first + i + some});
      }
    }
  }
}

}  // namespace

OPREG_DEFINE_SIMD(IntegerProductKernels, run)

}  // namespace opreg
