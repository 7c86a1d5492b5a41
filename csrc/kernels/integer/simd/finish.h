// What an integer layer does before and after its products.
#pragma once

#include "kernels/integer/layer.h"
#include "kernels/integer/simd/codes.h"

namespace opreg::vec {
inline namespace OPREG_PASTE(for_, OPREG_ISA) {

// Sums wrap, so that the terms for the zero points may be added in any order.
using Sums = UInt32s;

// How many pixels' sums wait to be finished, each for one panel.
inline constexpr int kSumRows = 24;

// Fills the task's tables. `x_zero` is the zero point of the codes as the kernel multiplies them.
OPREG_INLINE void prepare_channels(const IntegerLayer& layer, const IntegerTask& task,
                                   int32_t x_zero) {
  const IntegerFilter& f = layer.filter;
  const int64_t first = task.panels.begin * kIntegerPanel;
  const int64_t count = at_most(task.panels.end * kIntegerPanel, f.width()) - first;
  const int32_t* totals = layer.packed + f.totals_at() + task.group * f.padded_width() + first;
  const int64_t output = task.group * f.width() + first;
  for_each<float>(count, [&](int64_t j, auto n) {
    Sums start = (Sums)load(totals + j) * static_cast<uint32_t>(-x_zero);
    if (layer.bias) start += (Sums)load(layer.bias + output + j, n);
    store(task.starts + j, (Int32s)start);
    if (layer.result == IntegerLayer::Result::Sums) return;
    const Floats scale =
        layer.scale_step ? load(layer.scales + output + j, n) : splat(*layer.scales);
    store(task.scales + j, scale * layer.x_coding.scale / layer.y_scale);
    if (layer.shifts) store(task.shifts + j, load(layer.shifts + output + j, n) / layer.y_scale);
  });
  for (int64_t j = round_up(count, kLanes<float>); j % kIntegerBlock != 0; ++j) task.starts[j] = 0;
}

// One panel of a task.
struct Panel {
  int64_t first, width;  // Among the outputs of the packed group.
  const int32_t* starts;
  const float *scales, *shifts;
  int64_t y_at, y_stride;

  OPREG_INLINE Panel(const IntegerLayer& layer, const IntegerTask& task, int64_t panel)
      : first(panel * kIntegerPanel),
        width(at_most(kIntegerPanel, layer.filter.width() - first)),
        starts(task.starts + (panel - task.panels.begin) * kIntegerPanel),
        scales(task.scales + (starts - task.starts)),
        shifts(task.shifts + (starts - task.starts)),
        y_at(task.group * layer.filter.width() + first),
        y_stride(layer.filter.groups * layer.filter.outputs) {}
};

// Calls `body(sums, position in Y, width)` for each pixel. It must capture by value, since a store
// of bytes could be taken to change anything else.
template <class Body>
OPREG_INLINE void each_pixel(const Panel& p, const int32_t* sums, Interval pixels, Body body) {
  const int64_t width = p.width, stride = p.y_stride;
  int64_t at = pixels.begin * stride + p.y_at;
  for (int64_t left = pixels.size(); left > 0; --left, at += stride, sums += kIntegerPanel) {
    body(sums, at, width);
  }
}

template <bool Shifts>
__attribute__((flatten)) void finish_scaled(const IntegerLayer& layer, const Panel& p,
                                            const int32_t* sums, Interval pixels) {
  const auto scaled = [scales = p.scales, shifts = p.shifts](const int32_t* row, int64_t j) {
    const Floats product = rounded_product(to_floats(load(row + j)), load(scales + j));
    return Shifts ? product + load(shifts + j) : product;
  };
  const Rounding r = layer.rounding;
  if (layer.result == IntegerLayer::Result::Floats) {
    auto* y = static_cast<float*>(layer.y);
    const auto* residual = static_cast<const float*>(layer.residual);
    return each_pixel(p, sums, pixels, [=](const int32_t* row, int64_t at, int64_t width) {
      for_each<float>(width, [&](int64_t j, auto n) {
        const Floats x = residual ? scaled(row, j) + load(residual + at + j, n) : scaled(row, j);
        store(y + at + j, min(splat(r.high), max(splat(r.low), x)), n);  // NaN gets through.
      });
    });
  }
  auto* y = static_cast<uint8_t*>(layer.y);
  if (const auto* residual = static_cast<const uint8_t*>(layer.residual)) {
    const CodeSum sum = layer.sum;
    return each_pixel(p, sums, pixels, [=](const int32_t* row, int64_t at, int64_t width) {
      write_codes(y + at, width, sum.y, [&](int64_t j, auto n) {
        return add_centred(clamp_and_round(scaled(row, j), r) - kRounder, residual + at + j, sum,
                           n);
      });
    });
  }
  each_pixel(p, sums, pixels, [=](const int32_t* row, int64_t at, int64_t width) {
    write_codes(y + at, width, r, [&](int64_t j, auto) { return scaled(row, j); });
  });
}

// Writes the results of `sums`, which has a row of kIntegerPanel for each pixel.
OPREG_INLINE void finish(const IntegerLayer& layer, const Panel& p, const int32_t* sums,
                         Interval pixels) {
  if (layer.result == IntegerLayer::Result::Sums) {
    auto* y = static_cast<int32_t*>(layer.y);
    each_pixel(p, sums, pixels, [=](const int32_t* row, int64_t at, int64_t width) {
      for_each<int32_t>(width, [&](int64_t j, auto n) { store(y + at + j, load(row + j), n); });
    });
  } else if (layer.shifts) {
    finish_scaled<true>(layer, p, sums, pixels);
  } else {
    finish_scaled<false>(layer, p, sums, pixels);
  }
}

}  // namespace OPREG_PASTE(for_,OPREG_ISA)
}  // namespace opreg::vec
