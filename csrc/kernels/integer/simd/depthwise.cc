// An integer layer with one filter for each channel, which has a lane to itself.
#include "kernels/integer/simd/dot.h"

namespace opreg {
namespace {

using namespace vec;

// Each lane of `codes` is a byte, and each of `weights` fits in 16 bits.
OPREG_INLINE Sums products(Int32s codes, Int32s weights) {
#if defined(__x86_64__)
  return (Sums)OPREG_X86(madd_epi16)((Register)codes, (Register)weights);
#else
  return (Sums)codes * (Sums)weights;
#endif
}

// Notes where in X each tap of each window is, or -1 if it is in the padding.
void locate_taps(const Window& window, Interval pixels, int64_t* places) {
  const WindowAxis w = window.width;
  const int64_t taps = window.taps(), channels = window.channels;
  PixelWalk walk(window, pixels.begin);
  for (int64_t left = pixels.size(); left > 0; --left, places += taps, walk.next()) {
    const Interval columns = walk.columns();
    if (!walk.clear()) __builtin_memset(places, 0xff, taps * sizeof *places);
    walk.each_row([=](int64_t i, int64_t first) {
      for (int64_t k = columns.begin; k < columns.end; ++k) {
        places[i * w.kernel + k] = (first + k * w.dilation) * channels;
      }
    });
  }
}

struct Windows {
  const uint8_t *x, *padding;
  const int64_t* places;
  int64_t count, taps;
  const int32_t* weights;
  int64_t tap_stride;
};

template <int Vectors, uint8_t SignBit, class N>
OPREG_INLINE void add_taps(const Windows& w, const int32_t* starts, int32_t* sums, int64_t j, N n) {
  const int64_t* place = w.places;
  for (int64_t i = 0; i < w.count; ++i) {
    Tile<uint32_t, 1, Vectors> tile;
    tile.each([&](Sums& sum, int, int c) { sum = (Sums)load(starts + j + c); });
    for (int64_t t = 0; t < w.taps; ++t, ++place) {
      const uint8_t* x = (*place < 0 ? w.padding : w.x + *place) + j;
      const int32_t* weights = w.weights + t * w.tap_stride + j;
      tile.each([&](Sums& sum, int, int c) {
        sum += products(widen_bytes(load_bits<LaneBytes>(x + c, n)) ^ SignBit, load(weights + c));
      });
    }
    tile.each([&](Sums& sum, int, int c) { store(sums + i * kIntegerPanel + j + c, (Int32s)sum); });
  }
}

template <uint8_t SignBit>
void add_windows(Windows w, const Panel& panel, int32_t* sums) {
  constexpr int kLanes32 = kLanes<int32_t>;
  int64_t j = 0;
  for (; j + 4 * kLanes32 <= panel.width; j += 4 * kLanes32) {
    add_taps<4, SignBit>(w, panel.starts, sums, j, All{});
  }
  if (j + 2 * kLanes32 <= panel.width) {
    add_taps<2, SignBit>(w, panel.starts, sums, j, All{});
    j += 2 * kLanes32;
  }
  for_each<int32_t>(panel.width - j, [&](int64_t c, auto n) {
    add_taps<1, SignBit>(w, panel.starts, sums, j + c, n);
  });
}

void run(const IntegerLayer& layer, const IntegerTask& task) {
  const IntegerFilter& f = layer.filter;
  const Coding& coding = layer.x_coding;
  prepare_channels(layer, task, coding.zero - coding.least());
  const auto add = coding.is_signed ? add_windows<0x80> : add_windows<0>;
  auto* places = reinterpret_cast<int64_t*>(task.rows);
  alignas(64) int32_t sums[kSumRows * kIntegerPanel];
  alignas(64) uint8_t padding[kIntegerPanel];
  __builtin_memset(padding, coding.zero, sizeof padding);

  const int64_t band = at_most(task.band, kSumRows);
  for (int64_t first = task.pixels.begin; first < task.pixels.end; first += band) {
    const Interval pixels = {first, at_most(first + band, task.pixels.end)};
    locate_taps(layer.window, pixels, places);
    for (int64_t k = task.panels.begin; k < task.panels.end; ++k) {
      const Panel panel(layer, task, k);
      const int32_t* weights = layer.packed + f.weights_at() + panel.first;
      add({layer.x + panel.first, padding, places, pixels.size(), f.taps, weights,
           f.padded_width()},
          panel, sums);
      finish(layer, panel, sums, pixels);
    }
  }
}

}  // namespace

OPREG_DEFINE_SIMD(IntegerDepthwiseKernels, run)

}  // namespace opreg
