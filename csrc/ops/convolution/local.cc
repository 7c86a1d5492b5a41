// Locally connected layers: a matrix product for each window, over the batch.
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/convolution/columns.h"
#include "kernels/movement/gather_scatter.h"
#include "kernels/movement/strided_copy.h"
#include "ops/convolution/plan.h"

namespace opreg {
namespace {

struct Local {
  Window window;
  Shape positions;
  int64_t filters, depth;     // At each position, and the size of each.
  int bias = -1, image = -1;  // The positions of those gradients.

  int64_t count() const { return positions.size(); }
  ImageLayout layout() const {
    return {window.channels_last, window.input_pixels(), window.channels};
  }

  // The products want [examples, positions, width], as channels-last images already are.
  Tensor by_position(const Tensor& images, int64_t width) const {
    return turned(images, width, count());
  }
  Tensor by_order(const Tensor& rows, int64_t width) const { return turned(rows, count(), width); }
  Tensor rows(DType dtype, int64_t width) const { return {dtype, {window.batch, count(), width}}; }

  Tensor turned(const Tensor& from, int64_t height, int64_t width) const {
    if (window.channels_last) return from;
    Tensor to(from.dtype(), {window.batch, width, height});
    transposition(from.dtype(), window.batch, height, width)(to.raw(), from.raw());
    return to;
  }
};

Local plan_layer(const PlanContext& c) {
  const int spatial = c.expect_rank(0, 3, 2 + kWindowAxes).rank() - 2;
  const Shape filter = c.expect_rank(1, 2 * spatial + 2).shape.from(spatial);
  c.int_arg("group", 1, 1);
  const Window window = plan_window(c, c.input(0).shape, &filter);
  const Shape positions = spatial_dims(output_shape(window, filter[0]), window.channels_last);
  c.expect_shape(1,
                 positions + filter.with(window.channels_last ? spatial + 1 : 1, window.channels));
  return {window, positions, filter[0], filter.product_from(1)};
}

template <class T>
Tensor unfolded(const Local& plan, const T* x) {
  Tensor columns = plan.rows(dtype_of<T>, plan.depth);
  const int64_t each = plan.count() * plan.depth;
  parallel_for(each ? plan.window.batch : 0, grain_for(each), [&](int64_t first, int64_t last) {
    for (int64_t n = first; n < last; ++n) {
      unfold_columns(plan.window, plan.window.channels, x + n * plan.layout().image_step,
                     plan.layout(), columns.data<T>() + n * each);
    }
  });
  return plan.by_position(columns, plan.depth);
}

Local plan_forward(PlanContext& c) {
  const Local plan = plan_layer(c);
  if (c.has_input(2)) c.expect_shape(2, plan.positions + Shape{plan.filters});
  c.set_output(0, c.input(0).dtype, output_shape(plan.window, plan.filters));
  return plan;
}

template <class T>
void run_forward(RunContext& c, const Local& plan) {
  if (c.output(0).size() == 0) return;
  const int64_t n = plan.window.batch, p = plan.count(), m = plan.filters, k = plan.depth;
  const Tensor columns = unfolded(plan, c.input<T>(0));
  Tensor y = plan.rows(dtype_of<T>, m);
  Gemm<T> product{n,
                  m,
                  k,
                  row_major(columns.data<T>(), p * k),
                  row_major(c.input<T>(1), k).transposed(),
                  y.data<T>(),
                  p * m};
  if (const T* bias = c.input<T>(2)) {
    for (int64_t e = 0; e < n; ++e) std::copy_n(bias, p * m, product.c + e * p * m);
    product.beta = 1;
  }
  gemm(product, {p, k, m * k, m});
  copy_elements(dtype_of<T>, c.output(0).raw(), plan.by_order(y, m).raw(), y.size());
}

Local plan_gradient(PlanContext& c) {
  Local plan = plan_layer(c);
  c.expect_shape(2, output_shape(plan.window, plan.filters));
  c.set_output(0, c.input(1));
  const BiasAndImage outputs = plan_bias_and_image(c, 1, 0);
  plan.bias = outputs.bias;
  plan.image = outputs.image;
  if (plan.bias >= 0)
    c.set_output(plan.bias, c.input(0).dtype, plan.positions + Shape{plan.filters});
  return plan;
}

template <class T>
void run_gradient(RunContext& c, const Local& plan) {
  const int64_t n = plan.window.batch, p = plan.count(), m = plan.filters, k = plan.depth;
  if (c.input(2).size() == 0) {
    for (int j = 0; j < c.num_outputs(); ++j) {
      if (c.has_output(j)) clear_elements(dtype_of<T>, c.output(j).raw(), c.output(j).size());
    }
    return;
  }
  const Tensor dy = plan.by_position(c.input(2), m);
  const MatrixView<T> dy_rows = row_major(dy.data<T>(), p * m);
  if (plan.bias >= 0) bias_gradient(n, p * m, 1, dy_rows.data, c.output<T>(plan.bias));
  if (k == 0) return;
  if (c.has_output(0)) {
    const Tensor columns = unfolded(plan, c.input<T>(0));
    gemm(Gemm<T>{m, k, n, dy_rows.transposed(), row_major(columns.data<T>(), p * k), c.output<T>(0),
                 k},
         {p, m, k, m * k});
  }
  if (plan.image < 0) return;
  Tensor columns = plan.rows(dtype_of<T>, k);
  gemm(Gemm<T>{n, k, m, dy_rows, row_major(c.input<T>(1), k), columns.data<T>(), p * k},
       {p, m, m * k, k});
  columns = plan.by_order(columns, k);
  parallel_for(n, grain_for(p * k), [&](int64_t first, int64_t last) {
    for (int64_t e = first; e < last; ++e) {
      fold_columns<T>(plan.window, plan.window.channels, columns.data<T>() + e * p * k, nullptr,
                      plan.layout(), c.output<T>(plan.image) + e * plan.layout().image_step);
    }
  });
}

void local_layer(Schema& schema) {
  schema.input("X", kFloats, "1-D, 2-D or 3-D images: [N, C, ...] or [N, ..., C], by `order`.")
      .input("filter", like("X"), "The spatial dimensions of Y, then those of Conv's filters.")
      .with(window_args)
      .arg("group", 1, "Must be 1.");
}

OPREG_DECLARATIONS {
  for (const std::string name : {"LC", "LC1D", "LC2D", "LC3D"}) {
    declare(name)
        .doc(name == "LC" ? "A convolution in which each window has filters of its own."
                          : "Another name for LC.")
        .with(local_layer)
        .optional_input("bias", like("X"), "The spatial dimensions of Y, then M.")
        .output("Y", "Images with M channels.")
        .ignore_args({"no_bias"})
        .plan(plan_forward)
        .cpu(OPREG_EACH(run_forward, float, double));
    declare(name + "Gradient")
        .doc("The gradients of " + name + ". One whose name is empty or left out is not computed.")
        .with(local_layer)
        .input("dY", like("X"), "The gradient of Y.")
        .optional_output("dfilter", "The gradient of the filters.")
        .with(bias_and_image_outputs)
        .trait(traits::kGradientOf, name)
        .plan(plan_gradient)
        .cpu(OPREG_EACH(run_gradient, float, double));
  }
}

}  // namespace
}  // namespace opreg
