#include "kernels/convolution/columns.h"

#include "core/operator.h"
#include "ops/convolution/window_args.h"

namespace opreg {
namespace {

Shape columns_shape(const Window& window) {
  return output_shape(window, checked_mul(window.channels, window.taps()));
}

// Calls `body(channels, layout, image, columns)`, with offsets, for independent parts of the batch.
template <class Body>
void for_each_part(const Window& window, const Body& body) {
  const int64_t channels = window.channels_last ? window.channels : 1;
  const int64_t parts = window.batch * (window.channels_last ? 1 : window.channels);
  const ImageLayout layout(window.channels_last, window.input_pixels(), channels);
  const int64_t size = channels * window.output_pixels() * window.taps();
  parallel_for(parts, grain_for(size), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(channels, layout, i * layout.image_step, i * size);
  });
}

Window plan_im2col(PlanContext& c) {
  const Window window = plan_window(c, c.input(0).shape);
  c.set_output(0, c.input(0).dtype, columns_shape(window));
  return window;
}

template <class T>
void run_im2col(RunContext& c, const Window& window) {
  if (c.output(0).size() == 0) return;
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  for_each_part(window, [&](int64_t channels, const ImageLayout& layout, int64_t from, int64_t to) {
    unfold_columns(window, channels, x + from, layout, y + to);
  });
}

OPREG_OPERATOR(Im2Col)
    .doc("Gathers every window of an image into the channels of one pixel.")
    .input("X", kFloats, "1-D, 2-D or 3-D images with C channels.")
    .output("columns",
            "Images with C * taps channels: by channel and then tap in NCHW, and the other way "
            "round in NHWC.")
    .with(window_args)
    .plan(plan_im2col)
    .cpu(OPREG_EACH(run_im2col, float, double))
    .gradient("Col2Im", {"dcolumns", "X"}, {"dX"});

Window plan_col2im(PlanContext& c) {
  const Window window = plan_window(c, c.input(1).shape);
  c.expect_shape(0, columns_shape(window));
  c.set_output(0, c.input(0).dtype, c.input(1).shape);
  return window;
}

template <class T>
void run_col2im(RunContext& c, const Window& window) {
  if (c.output(0).size() == 0) return;
  const T* columns = c.input<T>(0);
  T* y = c.output<T>(0);
  for_each_part(window, [&](int64_t channels, const ImageLayout& layout, int64_t to, int64_t from) {
    fold_columns<T>(window, channels, columns + from, nullptr, layout, y + to);
  });
}

OPREG_OPERATOR(Col2Im)
    .doc("The adjoint of Im2Col: adds each window back to where it came from.")
    .input("columns", kFloats, "As Im2Col gives them.")
    .input("X", kNumbers, "Only its shape is used.")
    .output("Y", "Shaped like X.")
    .with(window_args)
    .plan(plan_col2im)
    .cpu(OPREG_EACH(run_col2im, float, double))
    .gradient("Im2Col", {"dY"}, {"dcolumns"});

}  // namespace
}  // namespace opreg
