#include "kernels/image/resample.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "kernels/convolution/convolution_kernels.h"

namespace opreg {
namespace {

template <class T>
void apply(const AxisMap& map, int64_t outer, int64_t inner, const T* x, T* y) {
  const int64_t inputs = map.inputs, outputs = map.outputs(), terms = map.starts.back();
  const auto combine = [&](int64_t begin, int64_t end, int64_t width, const T* from, T* to) {
    simd<ResampleKernels<T>>().combine_rows(map.terms.data(), map.starts.data(), begin, end, width,
                                            from, to);
  };
  if (inner > 1) {
    parallel_for(
        outer * outputs, grain_for(terms / outputs * inner), [&](int64_t begin, int64_t end) {
          for (int64_t i = begin / outputs; i * outputs < end; ++i) {
            combine(std::max<int64_t>(begin - i * outputs, 0), std::min(end - i * outputs, outputs),
                    inner, x + i * inputs * inner, y + i * outputs * inner);
          }
        });
    return;
  }
  // Along the last axis, rows are transposed so that vectors can run across them.
  const auto copy = simd<ConvolutionKernels<T>>().copy;
  const int64_t most = std::min<int64_t>(outer, 32);
  parallel_for(ceil_div(outer, most), grain_for(terms * most), [&](int64_t begin, int64_t end) {
    const Scratch<T> from(inputs * most), to(outputs * most);
    for (int64_t top = begin * most; top < std::min(end * most, outer); top += most) {
      const int64_t rows = std::min(most, outer - top);
      copy(from.data(), rows, {x + top * inputs, 1, inputs}, inputs, rows);
      combine(0, outputs, rows, from.data(), to.data());
      copy(y + top * outputs, outputs, {to.data(), 1, rows}, rows, outputs);
    }
  });
}

// Shrinking goes first, and the last axis, which is the slowest, where the data is smallest.
int place_in_order(const AxisMap& map) {
  return map.outputs() < map.inputs ? map.axis - kMaxRank : kMaxRank - map.axis;
}

}  // namespace

AxisMap AxisMap::adjoint() const {
  AxisMap result{axis, outputs(), std::vector<RowTerm>(terms.size()), Ints(inputs + 1)};
  for (const RowTerm& term : terms) ++result.starts[term.source + 1];
  for (int64_t i = 0; i < inputs; ++i) result.starts[i + 1] += result.starts[i];
  Ints next = result.starts;
  for (int64_t o = 0; o < outputs(); ++o) {
    for (int64_t k = starts[o]; k < starts[o + 1]; ++k) {
      result.terms[next[terms[k].source]++] = {o, terms[k].weight};
    }
  }
  return result;
}

template <class T>
void resample(const Shape& shape, const std::vector<AxisMap>& maps, const T* x, T* y) {
  if (maps.empty()) return void(std::copy_n(x, shape.size(), y));
  const AxisMap* order[kMaxRank];
  int count = 0, first_axis = kMaxRank;
  Shape result = shape;
  for (const AxisMap& map : maps) {
    int i = count++;
    for (; i > 0 && place_in_order(*order[i - 1]) > place_in_order(map); --i)
      order[i] = order[i - 1];
    order[i] = &map;
    first_axis = std::min(first_axis, map.axis);
    result[map.axis] = map.outputs();
  }
  // All the maps are applied to a block of leading slices while it is in the cache.
  const int64_t slices = shape.product(0, first_axis);
  const int64_t from_size = shape.product_from(first_axis),
                to_size = result.product_from(first_axis);
  const int64_t largest = std::max(from_size, to_size),
                block = std::min(grain_for(largest), slices);
  parallel_for(ceil_div(slices, block), 1, [&](int64_t begin, int64_t end) {
    const Scratch<T> scratch(std::min(count - 1, 2) * block * largest);
    for (int64_t slice = begin * block; slice < std::min(end * block, slices); slice += block) {
      Shape now = shape;
      const T* from = x + slice * from_size;
      for (int i = 0; i < count; ++i) {
        const AxisMap& map = *order[i];
        T* to = i == count - 1 ? y + slice * to_size : &scratch[i % 2 * block * largest];
        apply(map, std::min(block, slices - slice) * now.product(first_axis, map.axis),
              now.product_from(map.axis + 1), from, to);
        now[map.axis] = map.outputs();
        from = to;
      }
    }
  });
}

template void resample(const Shape&, const std::vector<AxisMap>&, const float*, float*);
template void resample(const Shape&, const std::vector<AxisMap>&, const double*, double*);

}  // namespace opreg
