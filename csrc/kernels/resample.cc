#include "kernels/resample.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/platform.h"

namespace opreg {
namespace {

// Along the last axis. Several rows go at once, to share the reading of the map.
template <int Rows, class T>
void map_rows(const AxisMap& map, const T* x, T* __restrict y) {
  const int64_t inputs = map.inputs, outputs = map.outputs();
  const AxisMap::Term *first = map.terms.data(), *term = first;
  for (int64_t o = 0; o < outputs; ++o) {
    T sums[Rows] = {};
    for (const AxisMap::Term* end = first + map.ends[o]; term != end; ++term) {
      const auto weight = static_cast<T>(term->weight);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sums[r] += weight * x[r * inputs + term->source];
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) y[r * outputs + o] = sums[r];
  }
}

// One output along any other axis: a weighted sum of runs of `inner` elements, two at a time.
template <class T>
void map_run(const AxisMap& map, int64_t o, int64_t inner, const T* x, T* __restrict y) {
  const auto run = [&](int64_t k) { return x + map.terms[k].source * inner; };
  const auto weight = [&](int64_t k) { return static_cast<T>(map.terms[k].weight); };
  const int64_t first = map.begin(o), end = map.ends[o];
  if (first == end) return std::fill(y, y + inner, T{0});
  int64_t k = first;
  if ((end - first) % 2 != 0) {
    const T *a = run(k), u = weight(k);
    for (int64_t i = 0; i < inner; ++i) y[i] = u * a[i];
    ++k;
  }
  for (; k < end; k += 2) {
    const T *a = run(k), *b = run(k + 1), u = weight(k), v = weight(k + 1);
    if (k == first) {
      for (int64_t i = 0; i < inner; ++i) y[i] = u * a[i] + v * b[i];
    } else {
      for (int64_t i = 0; i < inner; ++i) y[i] += u * a[i] + v * b[i];
    }
  }
}

template <class T>
void apply(const AxisMap& map, int64_t outer, int64_t inner, const T* x, T* y) {
  const int64_t inputs = map.inputs, outputs = map.outputs();
  const auto terms = static_cast<int64_t>(map.terms.size());
  if (inner == 1) {
    parallel_for(outer, grain_for(2 * terms), [&](int64_t row, int64_t end) {
      for (; row + 8 <= end; row += 8) map_rows<8>(map, x + row * inputs, y + row * outputs);
      for (; row < end; ++row) map_rows<1>(map, x + row * inputs, y + row * outputs);
    });
    return;
  }
  parallel_for(outer * outputs, grain_for(terms / outputs * inner), [&](int64_t i, int64_t end) {
    const T* from = x + i / outputs * inputs * inner;
    for (int64_t o = i % outputs; i < end; ++i) {
      map_run(map, o, inner, from, y + i * inner);
      if (++o == outputs) o = 0, from += inputs * inner;
    }
  });
}

// Shrinking goes first, and the last axis, which is not vectorized, where the data is smallest.
int place_in_order(const AxisMap& map) {
  return map.outputs() < map.inputs ? map.axis - kMaxRank : kMaxRank - map.axis;
}

}  // namespace

AxisMap AxisMap::adjoint() const {
  AxisMap result{axis, outputs(), std::vector<Term>(terms.size()), Ints(inputs)};
  for (const Term& term : terms) ++result.ends[term.source];
  int64_t total = 0;  // Each end starts as a beginning, and moves up as its terms are placed.
  for (int64_t& end : result.ends) total += end, end = total - end;
  for (int64_t o = 0; o < outputs(); ++o) {
    for (int64_t k = begin(o); k < ends[o]; ++k) {
      result.terms[result.ends[terms[k].source]++] = {o, terms[k].weight};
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
