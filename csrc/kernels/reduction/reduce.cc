#include "kernels/reduction/reduce.h"

#include <algorithm>
#include <limits>

#include "core/convert.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/tuning.h"
#include "kernels/elementwise/functors/arithmetic.h"

namespace opreg {
namespace {

constexpr int64_t kRowBlock = 4096;    // Elements of a row that are combined at once.
constexpr int64_t kColumnBlock = 128;  // The least number of rows, when reducing down columns.

// Integer results do not depend on the order, so the compiler may vectorize these as it likes.
template <class T, template <class> class F>
void integer_rows(void* out, const void* in, int64_t count, int64_t width) {
  const T* x = static_cast<const T*>(in);
  for (int64_t row = 0; row < count; ++row, x += width) {
    T total = x[0];
    for (int64_t i = 1; i < width; ++i) total = F<T>{}(total, x[i]);
    static_cast<T*>(out)[row] = total;
  }
}

template <class T, template <class> class F>
void integer_columns(void* out, const void* in, int64_t count, int64_t width, int64_t stride,
                     bool resume) {
  T* __restrict totals = static_cast<T*>(out);
  const T* x = static_cast<const T*>(in);
  if (!resume) std::copy_n(x, width, totals);
  for (int64_t row = resume ? 0 : 1; row < count; ++row) {
    for (int64_t j = 0; j < width; ++j) totals[j] = F<T>{}(totals[j], x[row * stride + j]);
  }
}

template <class T, template <class> class... Fs>
constexpr ReduceLoops<T> kIntegerLoops{{{integer_rows<T, Fs>, integer_columns<T, Fs>}...}};

ReduceLoop find_loop(Reducer reducer, DType dtype) {
  ReduceLoop loop{};
  const bool found = visit_dtype<float, double, int32_t, int64_t, uint64_t>(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto which = static_cast<int>(reducer);
    if constexpr (std::is_integral_v<T>) {
      loop = kIntegerLoops<T, fn::Add, fn::Mul, fn::Max, fn::Min>.by_reducer[which];
    } else {
      loop = simd<ReduceLoops<T>>().by_reducer[which];
    }
  });
  OPREG_CHECK(found, "there is no reduction in ", dtype);
  return loop;
}

}  // namespace

void fill_identity(Reducer reducer, DType dtype, void* out, int64_t count) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double real[] = {0, 1, -kInfinity, kInfinity};
  const uint64_t all = ~uint64_t{0}, highest = all >> (65 - 8 * element_size(dtype));
  const bool is_signed = kSigned.contains(dtype);
  const uint64_t whole[] = {0, 1, is_signed ? ~highest : 0, is_signed ? highest : all};
  const auto which = static_cast<int>(reducer);
  const bool is_real = kFloats.contains(dtype);
  const void* value = is_real ? static_cast<const void*>(real + which) : whole + which;
  const Operand identity(0, is_real ? DType::Float64 : DType::UInt64, {});
  Map(identity.expanded({count}), dtype).run(dtype, out, &value);
}

Reduction::Reduction(Map source) : source_(std::move(source)), kept_(source_.shape()) {}

Reduction::Reduction(Reducer reducer, Map source, const Shape& kept)
    : reducer_(reducer), source_(std::move(source)), kept_(kept) {
  const Shape& shape = source_.shape();
  const Shape kept_strides = Operand(0, DType::Undefined, kept).expanded(shape).strides;
  if (shape.size() == 0 || !reduces()) return;
  loop_ = find_loop(reducer, source_.result_type());

  // Neighbouring dimensions that are both reduced, or both kept, count as one.
  Shape dims;
  bool reduced[kMaxRank] = {};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) continue;
    const bool reduce = kept_strides[axis] == 0;
    if (dims.rank() == 0 || reduced[dims.rank() - 1] != reduce) dims.push_back(1);
    reduced[dims.rank() - 1] = reduce;
    dims[dims.rank() - 1] *= shape[axis];
  }
  // The longest goes first, which leaves the least for later passes.
  while (true) {
    int longest = -1;
    for (int axis = 0; axis < dims.rank(); ++axis) {
      if (reduced[axis] && dims[axis] > (longest < 0 ? 1 : dims[longest])) longest = axis;
    }
    if (longest < 0) break;
    const int64_t extent = dims[longest], inner = dims.product_from(longest + 1);
    const int64_t block = std::min(extent, std::max(kColumnBlock, kRowBlock / inner));
    dims[longest] = ceil_div(extent, block);
    passes_.push_back({dims.product(0, longest), extent, inner, block, dims[longest]});
  }
}

void Reduction::reduce_rows(const Pass& pass, char* out, const char* in, Slots slots) const {
  const DType dtype = source_.result_type();
  const int64_t size = element_size(dtype);
  const int64_t batch = pass.blocks == 1 ? kRowBlock / pass.extent : 1;
  parallel_for(pass.result_size(), grain_for(pass.block), [&](int64_t begin, int64_t end) {
    const Scratch<char> staged(in ? 0 : kRowBlock * size);
    for (int64_t item = begin; item < end; item += batch) {
      const int64_t rows = std::min(batch, end - item), start = item % pass.blocks * pass.block;
      const int64_t width = std::min(pass.block, pass.extent - start);
      const int64_t at = item / pass.blocks * pass.extent + start;
      if (!in) source_.evaluate(dtype, staged.data(), slots, at, at + rows * width);
      loop_.rows(out + item * size, in ? in + at * size : staged.data(), rows, width);
    }
  });
}

void Reduction::reduce_columns(const Pass& pass, char* out, const char* in, Slots slots) const {
  const DType dtype = source_.result_type();
  const int64_t size = element_size(dtype), strips = ceil_div(pass.inner, tuning::kReducedColumns);
  const int64_t grain = grain_for(pass.block * std::min(pass.inner, tuning::kReducedColumns));
  parallel_for(pass.outer * pass.blocks * strips, grain, [&](int64_t begin, int64_t end) {
    const Scratch<char> staged(in ? 0 : kRowBlock * size);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t line = item / strips, column = item % strips * tuning::kReducedColumns;
      const int64_t start = line % pass.blocks * pass.block;
      const int64_t rows = std::min(pass.block, pass.extent - start);
      const int64_t width = std::min(tuning::kReducedColumns, pass.inner - column);
      const int64_t at = (line / pass.blocks * pass.extent + start) * pass.inner + column;
      char* totals = out + (line * pass.inner + column) * size;
      if (in) {
        loop_.columns(totals, in + at * size, rows, width, pass.inner, false);
        continue;
      }
      const int64_t batch = strips == 1 ? kRowBlock / width : 1;
      for (int64_t row = 0; row < rows; row += batch) {
        const int64_t count = std::min(batch, rows - row), from = at + row * pass.inner;
        source_.evaluate(dtype, staged.data(), slots, from, from + count * width);
        loop_.columns(totals, staged.data(), count, width, width, row > 0);
      }
    }
  });
}

void Reduction::run(DType dtype, void* out, Slots slots) const {
  if (!reduces()) return source_.run(dtype, out, slots);
  if (passes_.empty()) return fill_identity(reducer_, dtype, out, kept_.size());

  const DType wide = source_.result_type();
  const int64_t size = element_size(wide);
  int64_t partial_count = 0;
  for (const Pass& pass : passes_) partial_count += pass.result_size();
  const Scratch<char> partials((partial_count - (dtype == wide ? kept_.size() : 0)) * size);

  const auto* in = static_cast<const char*>(source_.existing(slots));
  char* next = partials.data();
  for (const Pass& pass : passes_) {
    char* to = &pass == &passes_.back() && dtype == wide ? static_cast<char*>(out) : next;
    pass.inner == 1 ? reduce_rows(pass, to, in, slots) : reduce_columns(pass, to, in, slots);
    in = to;
    next = to + pass.result_size() * size;
  }
  convert_elements(dtype, out, wide, in, kept_.size());
}

}  // namespace opreg
