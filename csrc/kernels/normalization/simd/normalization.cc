#include "kernels/normalization/normalization.h"

#include "core/vec.h"

namespace opreg {
namespace {

using namespace vec;

// Sums move from vectors to doubles after this many elements, so rounding does not grow with size.
constexpr int64_t kRun = 4096;

OPREG_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// A row's passes take turns to read, compute and write. Fetching ahead while it computes keeps
// memory busy throughout.
template <int Level = 1, class T>
OPREG_INLINE void prefetch(const T* base, int64_t ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead * sizeof(T)), 0,
      4 - Level);
}

// Adjacent elements belong to adjacent channels. Sums run down the columns of a few rows, which the
// CPU cannot foresee, so later rows are meanwhile fetched in the order in which they lie.
template <class T>
void column_sums(const Slab& slab, double* sums, double* dots, const T* u, const T* u_shift,
                 const T* v, const T* v_shift) {
  constexpr int64_t kRows = 8, kLeastLead = 1024;
  const int64_t stride = slab.stride, channels = slab.channels;
  int64_t later_row = (kRows + kLeastLead / channels) * stride, later_column = 0;
  for (int64_t first = 0; first < slab.rows; first += kRows) {
    const int64_t last = least(first + kRows, slab.rows);
    for_each<T>(channels, [&](int64_t c, auto n) {
      const Of<T> p_shift = load(u_shift + c, n), q_shift = load(v_shift + c, n);
      Of<T> sum = {}, dot = {};
      for (int64_t at = first * stride + c; at < last * stride; at += stride) {
        prefetch<2>(u, later_row + later_column);
        prefetch<2>(v, later_row + later_column);
        if ((later_column += kLanes<T>) >= channels) {
          later_column = 0;
          later_row += stride;
        }
        const Of<T> p = load(u + at, n) - p_shift;
        sum += p;
        dot += p * (load(v + at, n) - q_shift);
      }
      int lanes = kLanes<T>;
      if constexpr (!__is_same(decltype(n), All)) lanes = n;
      for (int lane = 0; lane < lanes; ++lane) sums[c + lane] += sum[lane];
      for (int lane = 0; lane < lanes; ++lane) dots[c + lane] += dot[lane];
    });
  }
}

template <class T>
void sums(const Slab& slab, double* sums, double* dots, const T* u, const T* u_shift, const T* v,
          const T* v_shift) {
  if (slab.inner == 1) return column_sums(slab, sums, dots, u, u_shift, v, v_shift);
  for (int64_t c = 0; c < slab.channels; ++c) {
    const Of<T> p_shift = splat(u_shift[c]), q_shift = splat(v_shift[c]);
    Of<T> sum = {}, dot = {};
    int64_t pending = 0;
    for (int64_t row = 0; row < slab.rows; ++row) {
      for (int64_t first = 0; first < slab.inner; first += kRun) {
        const int64_t at = row * slab.stride + c * slab.inner + first;
        const int64_t count = least(kRun, slab.inner - first);
        for_each<T>(count, [&](int64_t i, auto n) {
          const Of<T> p = keep_first(load(u + at + i, n) - p_shift, n, T{0});
          sum += p;
          dot += p * (load(v + at + i, n) - q_shift);
        });
        if ((pending += count + kLanes<T>) < kRun) continue;
        sums[c] += sum_lanes(sum);
        dots[c] += sum_lanes(dot);
        sum = dot = Of<T>{};
        pending = 0;
      }
    }
    sums[c] += sum_lanes(sum);
    dots[c] += sum_lanes(dot);
  }
}

template <class T>
void affine(const Slab& slab, T* y, const T* x, const ChannelAffine<T>& given, const T* dy) {
  const ChannelAffine<T> map = given;  // A copy, which stores to `y` cannot be thought to change.
  const int64_t channels = slab.channels, inner = slab.inner;
  for (int64_t row = 0; row < slab.rows; ++row) {
    // `get(array, i, n)` gives the coefficients of the `n` elements from `i` on.
    const auto run = [&](int64_t at, int64_t count, auto get) {
      for_each<T>(count, [&](int64_t i, auto n) {
        Of<T> value = (load(x + at + i, n) - get(1, i, n)) * get(0, i, n) + get(2, i, n);
        if (dy) value += load(dy + at + i, n) * get(3, i, n);
        store(y + at + i, value, n);
      });
    };
    const T* const arrays[] = {map.slope, map.shift, map.offset, map.dy_slope};
    if (inner == 1) {
      run(row * slab.stride, channels,
          [&](int array, int64_t i, auto n) { return load(arrays[array] + i, n); });
      continue;
    }
    for (int64_t c = 0; c < channels; ++c) {
      const T values[] = {map.slope[c], map.shift[c], map.offset[c], dy ? map.dy_slope[c] : 0};
      run(row * slab.stride + c * inner, inner,
          [&](int array, int64_t, auto) { return splat(values[array]); });
    }
  }
}

// The mean of `term(i, n)`, which must be zero in the lanes past `n`.
template <class T, class Term>
OPREG_INLINE double mean_of(int64_t count, Term term) {
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t last = least(first + kRun, count);
    Of<T> even = {}, odd = {};
    int64_t i = first;
    for (; i + 2 * kLanes<T> <= last; i += 2 * kLanes<T>) {
      even += term(i, All{});
      odd += term(i + kLanes<T>, All{});
    }
    for (; i < last; i += kLanes<T>) even += term(i, static_cast<int>(least(kLanes<T>, last - i)));
    total += sum_lanes(even + odd);
  }
  return total / static_cast<double>(count);
}

template <class T>
void forward_rows(int64_t begin, int64_t end, int64_t width, const NormForward<T>& t) {
  const T *scale = t.scale, *bias = t.bias;
  for (int64_t row = begin; row < end; ++row) {
    const T* x = t.x + row * width;
    T* y = t.y + row * width;
    T mean = 0;
    if (t.mean) {
      mean = static_cast<T>(mean_of<T>(width, [&](int64_t i, auto n) { return load(x + i, n); }));
      t.mean[row] = mean;
    }
    const double variance = mean_of<T>(width, [&](int64_t i, auto n) {
      prefetch(y, i);
      const Of<T> centred = keep_first(load(x + i, n) - mean, n, T{0});
      return centred * centred;
    });
    const T rstd = t.rstd[row] = static_cast<T>(1 / __builtin_sqrt(variance + t.epsilon));
    for_each<T>(width, [&](int64_t i, auto n) {
      prefetch(x, width + i);
      Of<T> value = (load(x + i, n) - mean) * rstd;
      if (scale) value *= load(scale + i, n);
      if (bias) value += load(bias + i, n);
      store(y + i, value, n);
    });
  }
}

template <class T>
void backward_rows(int64_t begin, int64_t end, int64_t width, const NormBackward<T>& t) {
  const T* scale = t.scale;
  T *dscale = t.dscale, *dbias = t.dbias;
  for (int64_t row = begin; row < end; ++row) {
    const T *x = t.x + row * width, *dy = t.dy + row * width;
    T* dx = t.dx + row * width;
    const T mean = t.mean ? t.mean[row] : 0, rstd = t.rstd[row];
    const auto unit = [&](int64_t i, auto n) { return (load(x + i, n) - mean) * rstd; };
    const auto scaled = [&](int64_t i, auto n) {
      return scale ? load(dy + i, n) * load(scale + i, n) : load(dy + i, n);
    };
    const auto along = static_cast<T>(mean_of<T>(width, [&](int64_t i, auto n) {
      prefetch(dx, i);
      return scaled(i, n) * unit(i, n);
    }));
    const auto common = static_cast<T>(t.mean ? mean_of<T>(width, scaled) : 0);
    for_each<T>(width, [&](int64_t i, auto n) {
      prefetch(x, width + i);
      prefetch(dy, width + i);
      const Of<T> seed = load(dy + i, n), u = unit(i, n), g = scaled(i, n);
      if (dscale) {
        store(dscale + i, load(dscale + i, n) + seed * u, n);
        store(dbias + i, load(dbias + i, n) + seed, n);
      }
      store(dx + i, (g - common - u * along) * rstd, n);
    });
  }
}

}  // namespace

OPREG_DEFINE_SIMD(NormalizationKernels<float>, sums, affine, forward_rows, backward_rows)
OPREG_DEFINE_SIMD(NormalizationKernels<double>, sums, affine, forward_rows, backward_rows)

}  // namespace opreg
