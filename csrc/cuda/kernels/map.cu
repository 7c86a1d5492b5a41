// One kernel for each type holds every functor, behind a branch that all threads take alike. Next
// to the loads that costs nothing, and it compiles in a fraction of the time of a kernel each.
#include <utility>

#include "cuda/kernels/map.h"
#include "cuda/kernels/packs.h"
#include "kernels/elementwise/functors/logic.h"
#include "kernels/elementwise/map_loops.h"

namespace opreg::cuda {
namespace {

template <template <class> class... Fs>
auto with_comparisons(fn::List<Fs...>)
    -> fn::List<fn::Identity, fn::Equal, fn::NotEqual, fn::Less, fn::LessOrEqual, fn::Greater,
                fn::GreaterOrEqual, Fs...>;

// No division: the CPU's kernel checks for zeros first.
using OnIntegers = fn::List<fn::Add, fn::Sub, fn::Mul, fn::Negative, fn::Max, fn::Min, fn::Abs,
                            fn::Sign, fn::Sqr, fn::Cube, fn::Relu>;

template <class T>
using Functors = decltype(with_comparisons(
    std::conditional_t<std::is_integral_v<T>, OnIntegers, fn::OnFloatVectors>{}));

template <class T, template <class> class... Fs>
int position_among(fn::List<Fs...>, const std::type_info& functor) {
  int position = 0;
  return ((functor == typeid(Fs<T>) || (++position, false)) || ...) ? position : -1;
}

// Leaves the result in the first operand.
template <template <class> class F, class T, int N>
OPREG_DEVICE void apply_functor(const fn::Parameters& parameters, Pack<T, N> (&x)[3]) {
  const F<T> f = fn::make<F, T>(parameters);
  for_each_element<N>([&](int i) {
    if constexpr (std::is_invocable_v<F<T>, T>) {
      x[0].at[i] = f(x[0].at[i]);
    } else if constexpr (std::is_invocable_v<F<T>, T, T>) {
      x[0].at[i] = f(x[0].at[i], x[1].at[i]);
    } else {
      x[0].at[i] = f(x[0].at[i], x[1].at[i], x[2].at[i]);
    }
  });
}

OPREG_DEVICE int64_t offset_in(const MapWork::View& view, int64_t position) {
  int64_t offset = 0;
#pragma unroll 1
  for (int axis = view.rank - 1; axis > 0; --axis) {
    const int64_t outer = position / view.dims[axis];
    offset += (position - outer * view.dims[axis]) * view.strides[axis];
    position = outer;
  }
  return offset + position * view.strides[0];
}

template <class T>
struct MapElements {
  static constexpr int N = std::is_same_v<T, float> ? 4 : 1;
  MapWork work;
  bool packed_result;

  OPREG_DEVICE void operator()(int64_t pack) const {
    const int64_t at = pack * N;
    const int count = work.count - at < N ? static_cast<int>(work.count - at) : N;
    Pack<T, N> x[3] = {};
    for_each_element<3>([&](int k) {
      if (k < work.arity) x[k] = read(work.operands[k], at, count);
    });
    // A function of two folds further operands from the left.
#pragma unroll 1
    for (int next = work.arity;; x[1] = read(work.operands[next++], at, count)) {
      apply_chosen(Functors<T>{}, std::make_index_sequence<Functors<T>::kSize>{}, x);
      if (next == work.operand_count) break;
    }
    write(x[0], at, count);
  }

  template <template <class> class... Fs, size_t... K>
  OPREG_DEVICE void apply_chosen(fn::List<Fs...>, std::index_sequence<K...>,
                                 Pack<T, N> (&x)[3]) const {
    const size_t chosen = work.functor;
    static_cast<void>(((chosen == K && (apply_functor<Fs>(work.parameters, x), true)) || ...));
  }

  static OPREG_DEVICE Pack<T, N> read(const MapWork::View& view, int64_t at, int count) {
    Pack<T, N> x = {};
    if constexpr (N == 1) {
      x.at[0] = static_cast<const T*>(view.array.data)[offset_in(view, at)];
    } else if (view.packed && count == N) {
      x = load<N>(view.array, offset_in(view, at));
    } else {
      for_each_element<N>([&](int i) {
        if (i < count) x.at[i] = load<1>(view.array, offset_in(view, at + i)).at[0];
      });
    }
    return x;
  }

  OPREG_DEVICE void write(const Pack<T, N>& x, int64_t at, int count) const {
    const Array to = work.result;
    if (to.dtype == DType::Bool) {
      for_each_element<N>([&](int i) {
        if (i < count) static_cast<uint8_t*>(to.data)[at + i] = x.at[i] != 0;
      });
    } else if constexpr (N == 1) {
      static_cast<T*>(to.data)[at] = x.at[0];
    } else if (packed_result && count == N) {
      store(to, at, x);
    } else {
      for_each_element<N>([&](int i) {
        if (i < count) store<1>(to, at + i, {{x.at[i]}});
      });
    }
  }
};

bool is_packed(const MapWork::View& view) {
  const int last = view.rank - 1;
  bool packed = is_aligned(view.array.data) && view.strides[last] == 1;
  for (int axis = 0; axis < last; ++axis) packed &= (view.strides[axis] | view.dims[last]) % 4 == 0;
  return packed;
}

template <class F>
void visit_computed_type(DType dtype, const F& f) {
  visit_dtype<float, double, int32_t, int64_t>(dtype, f);
}

}  // namespace

int find_functor(const std::type_info* functor, DType dtype) {
  int position = -1;
  visit_computed_type(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    position = position_among<T>(Functors<T>{}, functor ? *functor : typeid(fn::Identity<T>));
  });
  return position;
}

void run_map(Queue queue, MapWork work) {
  for (int k = 0; k < work.operand_count; ++k)
    work.operands[k].packed = is_packed(work.operands[k]);
  visit_computed_type(work.dtype, [&](auto tag) {
    using Body = MapElements<typename decltype(tag)::type>;
    launch(queue, ceil_div(work.count, Body::N), Body{work, is_aligned(work.result.data)});
  });
}

}  // namespace opreg::cuda
