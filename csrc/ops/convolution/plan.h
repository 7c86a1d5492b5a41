// What the convolution operators share when they declare and plan themselves.
#pragma once

#include "ops/convolution/window_args.h"

namespace opreg {

// The window's arguments, `group` and `no_gradient_to_input`.
void convolution_args(Schema& schema);

// Checks input `filter` against the image in input 0.
NdConvolution plan_convolution(const PlanContext& c, int filter);

// The positions of a gradient operator's last outputs, which depend on `no_bias`; -1 for none.
struct BiasAndImage {
  int bias, image;
};
void bias_and_image_outputs(Schema& schema);
BiasAndImage plan_bias_and_image(PlanContext& c, int first, int64_t biases);

template <class T>
T* output_at(RunContext& c, int j) {
  return j < 0 ? nullptr : c.output<T>(j);
}

// Sums each channel of an image.
template <class T>
void sum_channels(const Tensor& image, bool channels_last, T* sums) {
  const Shape& shape = image.shape();
  const int axis = channels_last ? shape.rank() - 1 : 1;
  bias_gradient(shape.product(0, axis), shape[axis], shape.product_from(axis + 1), image.data<T>(),
                sums);
}

}  // namespace opreg
