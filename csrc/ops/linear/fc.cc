// Fully connected layers. FC holds W as outputs x inputs, and FCTransposed as inputs x outputs.
#include "core/operator.h"
#include "core/traits.h"
#include "kernels/gemm/gemm.h"

namespace opreg {
namespace {

struct Layer {
  int64_t rows, inputs, outputs;
  bool transposed;
  Shape result;

  // As inputs x outputs.
  template <class T>
  MatrixView<T> weights(const T* w) const {
    return transposed ? row_major(w, outputs) : row_major(w, inputs).transposed();
  }
};

Layer measure(const PlanContext& c, bool transposed) {
  const Shape &x = c.input(0).shape, &w = c.input(1).shape;
  const int axis = c.axis_arg("axis", x.rank()), axis_w = c.axis_arg("axis_w", w.rank());
  int64_t outputs = w.product(0, axis_w), inputs = w.product_from(axis_w);
  if (transposed) std::swap(inputs, outputs);
  OPREG_CHECK(x.product_from(axis) == inputs, c.input_name(1), " of shape ", w, " takes ", inputs,
              " features, but ", c.input_name(0), " of shape ", x, " has ", x.product_from(axis),
              " from axis ", axis, " on");
  return {x.product(0, axis), inputs, outputs, transposed, x.slice(0, axis) + Shape{outputs}};
}

template <bool Transposed>
Layer plan_fc(PlanContext& c) {
  const Layer layer = measure(c, Transposed);
  if (c.has_input(2)) c.expect_shape(2, {layer.outputs});
  c.set_output(0, c.input(0).dtype, layer.result);
  return layer;
}

template <class T>
void run_fc(RunContext& c, const Layer& l) {
  Gemm<T> y{l.rows,
            l.outputs,
            l.inputs,
            row_major(c.input<T>(0), l.inputs),
            l.weights(c.input<T>(1)),
            c.output<T>(0),
            l.outputs};
  y.column_bias = c.input<T>(2);
  gemm(y);
}

template <bool Transposed>
Layer plan_fc_gradient(PlanContext& c) {
  const Layer layer = measure(c, Transposed);
  c.expect_shape(2, layer.result);
  c.set_output(0, c.input(1));
  c.set_output(1, c.input(1).dtype, {layer.outputs});
  c.set_output(2, c.input(0));
  return layer;
}

template <class T>
void run_fc_gradient(RunContext& c, const Layer& l) {
  const MatrixView<T> x = row_major(c.input<T>(0), l.inputs);
  const MatrixView<T> dy = row_major(c.input<T>(2), l.outputs);
  if (T* dw = c.output<T>(0); dw && l.transposed) {
    gemm<T>({l.inputs, l.outputs, l.rows, x.transposed(), dy, dw, l.outputs});
  } else if (dw) {
    gemm<T>({l.outputs, l.inputs, l.rows, dy.transposed(), x, dw, l.inputs});
  }
  if (T* db = c.output<T>(1); db && l.outputs > 0) {
    const Scratch<T> ones(l.rows);
    std::fill_n(ones.data(), l.rows, T{1});
    gemm<T>({1, l.outputs, l.rows, row_major<T>(ones.data(), l.rows), dy, db, l.outputs});
  }
  if (T* dx = c.output<T>(2)) {
    gemm<T>({l.rows, l.inputs, l.outputs, dy, l.weights(c.input<T>(1)).transposed(), dx, l.inputs});
  }
}

void operands(Schema& s) {
  s.input("X", kFloats, "Features, read as a matrix whose columns start at `axis`.")
      .input("W", like("X"), "Weights, read as a matrix whose columns start at `axis_w`.")
      .arg("axis", 1, "The first dimension of X that holds features.")
      .arg("axis_w", 1, "The first dimension of W that counts as columns.")
      .ignore_args({"float16_compute"});
}

void forward(Schema& s) {
  s.with(operands)
      .optional_input("b", like("X"), "One bias for each output.")
      .output("Y", "X's dimensions before `axis`, then the outputs.")
      .trait(traits::kAlong, "all")
      .trait(traits::kWeights, "W")
      .cpu(OPREG_EACH(run_fc, float, double));
}

void backward(Schema& s) {
  s.with(operands)
      .input("dY", like("X"), "The gradient of Y.")
      .optional_output("dW", "The gradient of W.")
      .optional_output("db", "The gradient of b.")
      .optional_output("dX", "The gradient of X.")
      .cpu(OPREG_EACH(run_fc_gradient, float, double));
}

OPREG_OPERATOR(FC)
    .doc("A fully connected layer: Y = X W^T + b, with one row of W for each output.")
    .with(forward)
    .plan(plan_fc<false>);

OPREG_OPERATOR(FCTransposed)
    .doc("A fully connected layer: Y = X W + b, with one column of W for each output.")
    .with(forward)
    .plan(plan_fc<true>);

OPREG_OPERATOR(FCGradient)
    .doc("The gradients of FC. Only those that are named are computed.")
    .with(backward)
    .trait(traits::kGradientOf, "FC")
    .plan(plan_fc_gradient<false>);

OPREG_OPERATOR(FCTransposedGradient)
    .doc("The gradients of FCTransposed. Only those that are named are computed.")
    .with(backward)
    .trait(traits::kGradientOf, "FCTransposed")
    .plan(plan_fc_gradient<true>);

}  // namespace
}  // namespace opreg
