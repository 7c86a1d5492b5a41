#include "kernels/integer/layer.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/tuning.h"

namespace opreg {
namespace {

// Threads share out the pixels, the panels of all groups, or both.
struct Shares {
  int64_t pixels, panels;
};

Shares share_out(const IntegerFilter& f, int64_t pixels) {
  const int64_t panels = f.packed_groups() * f.panels(), depth = 4 * f.quads() + 32;
  const int64_t tasks = task_count(pixels * panels, grain_for(depth * kIntegerPanel / 16));
  Shares best = {1, 1};
  double least = __builtin_inf();
  for (int64_t across = 1; across <= std::min(tasks, panels); ++across) {
    const int64_t down = std::min(tasks / across, pixels);
    const double rows = std::max(ceil_div(pixels, down), tuning::kIntegerLeastRows);
    const double columns = ceil_div(panels, across) * std::min<int64_t>(f.width(), kIntegerPanel);
    const double cost = rows * columns * (across > 1 ? tuning::kIntegerCrossingCost : 1);
    if (cost < least) least = cost, best = {down, across};
  }
  return best;
}

void run_share(const IntegerLayer& layer, Interval pixels, Interval panels) {
  const IntegerFilter& f = layer.filter;
  IntegerTask task;
  task.pixels = pixels;
  // A depthwise window is gathered as the addresses of its taps.
  task.row_bytes = round_up(f.is_depthwise() ? f.taps * 8 : f.depth() + 63, tuning::kCacheLine);
  const int64_t weights = f.depth() * panels.size() * kIntegerPanel;
  task.band = std::min(tuning::integer_band(task.row_bytes, weights), pixels.size());
  const int64_t channels = std::min(panels.size(), f.panels()) * kIntegerPanel;
  const Scratch<int32_t> integers(channels + task.band);
  const Scratch<float> floats(2 * channels);
  const Scratch<uint8_t> rows(task.band * task.row_bytes);
  task.starts = integers.data();
  task.row_sums = task.starts + channels;
  task.scales = floats.data();
  task.shifts = task.scales + channels;
  task.rows = rows.data();
  const auto run =
      f.is_depthwise() ? simd<IntegerDepthwiseKernels>().run : simd<IntegerProductKernels>().run;
  for (int64_t panel = panels.begin; panel < panels.end; panel += task.panels.size()) {
    task.group = panel / f.panels();
    task.panels = {panel % f.panels(), std::min(panels.end - task.group * f.panels(), f.panels())};
    run(layer, task);
  }
}

}  // namespace

int64_t pack_integer_filter(const IntegerFilter& f, const uint8_t* weights, bool is_signed,
                            ZeroPoints zeros, int32_t* packed) {
  std::fill_n(packed, f.size(), 0);
  if (f.outputs == 0) return 0;
  const auto as_signed = [flip = is_signed ? 0 : 0x80](uint8_t byte) {
    return static_cast<int8_t>(byte ^ flip);
  };
  const int64_t depth = f.depth(), quads = f.quads();
  std::vector<int8_t> row(4 * quads);
  int64_t greatest = 0;
  int widest = 0;
  for (int64_t output = 0; output < f.groups * f.outputs; ++output) {
    const int zero = as_signed(zeros.count == 0 ? 0 : zeros.bytes[zeros.count == 1 ? 0 : output]);
    std::transform(weights + output * depth, weights + (output + 1) * depth, row.data(), as_signed);
    int64_t total = 0, magnitude = 0;
    for (int64_t k = 0; k < depth; ++k)
      total += row[k] - zero, magnitude += std::abs(row[k] - zero);
    greatest = std::max(greatest, 255 * magnitude);
    const int64_t at = output / f.width() * f.padded_width() + output % f.width();
    packed[f.totals_at() + at] = static_cast<int32_t>(total);
    packed[f.zeros_at() + at] = zero;
    packed[IntegerFilter::kHasZeros] |= zero != 0;
    int32_t* to = packed + f.weights_at();
    if (f.is_depthwise()) {
      for (int64_t k = 0; k < depth; ++k) to[k * f.padded_width() + at] = row[k] - zero;
      continue;
    }
    for (int64_t k = 0; k < depth; k += 2) widest = std::max(widest, std::abs(row[k] + row[k + 1]));
    to += at / kIntegerBlock * quads * kIntegerBlock + at % kIntegerBlock;
    for (int64_t q = 0; q < quads; ++q) std::memcpy(to + q * kIntegerBlock, &row[4 * q], 4);
  }
  packed[IntegerFilter::kIsWide] = widest > 128;
  return greatest;
}

void convolve(const IntegerLayer& layer) {
  const int64_t pixels = layer.window.batch * layer.window.output_pixels();
  const int64_t panels = layer.filter.packed_groups() * layer.filter.panels();
  if (pixels == 0 || panels == 0) return;
  const Shares shares = share_out(layer.filter, pixels);
  const auto part = [](int64_t count, int64_t i, int64_t parts) {
    return Interval{count * i / parts, count * (i + 1) / parts};
  };
  parallel_tasks(shares.pixels * shares.panels, [&](int64_t i) {
    run_share(layer, part(pixels, i / shares.panels, shares.pixels),
              part(panels, i % shares.panels, shares.panels));
  });
}

}  // namespace opreg
