// The arguments that describe a sliding window, and the geometry that they give.
#pragma once

#include "core/schema.h"
#include "kernels/windows/window_nd.h"

namespace opreg {

// Parts for `Schema::with`. Each includes the one that it is indented under.
void order_arg(Schema& schema);               // order
void window_args(Schema& schema);             //   kernel, stride, pad, dilation, auto_pad...
void pooling_window_args(Schema& schema);     //     global_pooling, ceil_mode, cover_all
void transposed_window_args(Schema& schema);  //     adj, output_shape

bool is_channels_last(const OperatorContext& c);

// The spatial dimensions of an image or a filter: all but the first and the channels.
Shape spatial_dims(const Shape& shape, bool channels_last);
Shape image_shape(int64_t batch, int64_t channels, const Shape& spatial, bool channels_last);
Shape input_shape(const NdWindow& window, int64_t channels);
Shape output_shape(const NdWindow& window, int64_t channels);

// The window over an image of the given shape. `filter` is the shape of the filter, for operators
// that have one: it gives the kernel, with which any kernel arguments must agree.
NdWindow plan_nd_window(const OperatorContext& c, const Shape& image,
                        const Shape* filter = nullptr);

// The same, for operators that stop at three spatial axes.
Window plan_window(const OperatorContext& c, const Shape& image, const Shape* filter = nullptr);

// The window whose output is `image`. Its `channels` are left as the image's.
NdWindow plan_transposed_window(const OperatorContext& c, const Shape& image,
                                const Shape* filter = nullptr);

}  // namespace opreg
