// Which elements of a tensor share their statistics: the planning that normalizations have in
// common.
#pragma once

#include "core/operator.h"
#include "kernels/movement/strided_copy.h"
#include "kernels/normalization/normalization.h"

namespace opreg {

struct Grouping {
  ChannelLayout layout;
  // Kept and reduced axes that alternate too often for a layout are sorted in a copy.
  bool permuted = false;
  StridedCopy gather = {}, scatter = {};

  // Calls `kernel(y, u, v)` with tensors that follow `layout`. `v` may be null.
  template <class T, class Kernel>
  void run(T* y, const T* u, const T* v, const Kernel& kernel) const {
    const int64_t size = permuted ? layout.size() : 0;
    const Scratch<T> copies(3 * size);
    if (permuted) {
      gather(&copies[0], u);
      u = &copies[0];
      if (v) gather(&copies[size], v);
      if (v) v = &copies[size];
    }
    kernel(permuted ? &copies[2 * size] : y, u, v);
    if (permuted) scatter(y, &copies[2 * size]);
  }
};

// These take the position of X among the inputs, and read the arguments named.

// By `axes` if it is given, else `order`. There is one batch, and a channel is a group.
Grouping group_by_channel(const PlanContext& c, int x);
// By `order`: each example's channels make `groups` groups, or with 0, one each.
Grouping group_by_example(const PlanContext& c, int x, int64_t groups);
// A group runs along `axes` if it is given, else along `axis`.
Grouping group_along_axes(const PlanContext& c, int x);
// By `axis`: a batch is one group, whose channels are the dimensions from there on.
ChannelLayout group_by_row(const PlanContext& c, int x);

// Each of `inputs` that is there has `size` elements and X's type, or float32 beside halves.
void expect_parameters(const PlanContext& c, int x, std::initializer_list<int> inputs,
                       int64_t size);
double epsilon_arg(const PlanContext& c, const char* name = "epsilon");

void order_argument(Schema& s);
void channel_arguments(Schema& s);

// The coefficients of a ChannelAffine, all zero at first.
template <class T>
class AffineBuffer {
 public:
  explicit AffineBuffer(int64_t channels) : channels_(channels), values_(4 * channels) {
    std::fill_n(values_.data(), 4 * channels, T{0});
  }
  void set(int64_t channel, double slope, double shift = 0, double offset = 0,
           double dy_slope = 0) const {
    for (const double value : {slope, shift, offset, dy_slope}) {
      values_[channel] = static_cast<T>(value);
      channel += channels_;
    }
  }
  ChannelAffine<T> map() const {
    return {&values_[0], &values_[channels_], &values_[2 * channels_], &values_[3 * channels_]};
  }

 private:
  int64_t channels_;
  Scratch<T> values_;
};

// Writes to an output that may have been left out.
template <class T>
void set_if_wanted(T* output, int64_t i, double value) {
  if (output) output[i] = static_cast<T>(value);
}

}  // namespace opreg
