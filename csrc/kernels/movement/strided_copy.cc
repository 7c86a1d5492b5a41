#include "kernels/movement/strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/parallel.h"
#include "core/tuning.h"
#include "kernels/movement/copy_rows.h"

namespace opreg {
namespace {

using Axis = StridedCopy::Axis;
using MoveTile = void (*)(char* to, const char* from, Axis rows, Axis columns);

constexpr int64_t kTaskBytes = 128 << 10;
constexpr int kMaxWalk = 64;  // Axes have two elements or more, and a tensor at most 2^48.

template <int Size>
void move_strided(char* to, const char* from, Axis rows, Axis columns) {
  if (columns.size < 8 && rows.size > columns.size) std::swap(rows, columns);
  for (int64_t r = 0; r < rows.size; ++r) {
    char* __restrict out = to + r * rows.to;
    const char* __restrict in = from + r * rows.from;
    if (columns.to == Size && columns.from == 0) {
      for (int64_t c = 0; c < columns.size; ++c) std::memcpy(out + c * Size, in, Size);
    } else {
#pragma GCC unroll 4
      for (int64_t c = 0; c < columns.size; ++c) {
        std::memcpy(out + c * columns.to, in + c * columns.from, Size);
      }
    }
  }
}

void move_contiguous(char* to, const char* from, Axis rows, Axis columns) {
  copy_rows(to, rows.to, from, rows.from, rows.size, columns.size * columns.to);
}

void move_strings(char* to, const char* from, Axis rows, Axis columns) {
  for (int64_t r = 0; r < rows.size; ++r) {
    for (int64_t c = 0; c < columns.size; ++c) {
      *reinterpret_cast<std::string*>(to + r * rows.to + c * columns.to) =
          *reinterpret_cast<const std::string*>(from + r * rows.from + c * columns.from);
    }
  }
}

// Alternates the lanes of `a` and `b`, from lane `First` on.
template <int First, class V, size_t... I>
OPREG_INLINE V interleave(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, V{(First + I / 2 + I % 2 * sizeof...(I))...});
#endif
}

// A square of 16 bytes a side, which every instruction set can turn in registers. Wider vectors
// gain little, since memory sets the pace.
template <class T>
OPREG_INLINE void transpose_square(char* to, int64_t to_stride, const char* from,
                                   int64_t from_stride) {
  typedef T V __attribute__((vector_size(16)));
  constexpr int kSide = 16 / sizeof(T);
  constexpr auto kLanes = std::make_index_sequence<kSide>();
  V lines[kSide], next[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) std::memcpy(&lines[i], from + i * from_stride, 16);
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<0>(lines[i], lines[i + kSide / 2], kLanes);
      next[2 * i + 1] = interleave<kSide / 2>(lines[i], lines[i + kSide / 2], kLanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) lines[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &lines[i], 16);
}

// The source is contiguous down a column, and the destination along a row.
template <class T>
void move_transposed(char* to, const char* from, Axis rows, Axis columns) {
  constexpr int64_t kSize = sizeof(T), kSide = 16 / kSize;
  // Lines a large power of two apart share a cache set, and would evict each other between uses.
  alignas(64) char staged[tuning::kTransposeTileBytes];
  if (columns.from % 512 == 0 && columns.size > 8) {
    const int64_t line = rows.size * kSize;
    move_contiguous(staged, from, {columns.size, line, columns.from}, {line, 1, 1});
    from = staged;
    columns.from = line;
  }
  const int64_t height = rows.size / kSide * kSide, width = columns.size / kSide * kSide;
  for (int64_t r = 0; r < height; r += kSide) {
    for (int64_t c = 0; c < width; c += kSide) {
      transpose_square<T>(to + r * rows.to + c * kSize, rows.to,
                          from + r * kSize + c * columns.from, columns.from);
    }
  }
  if (width < columns.size) {
    move_strided<kSize>(to + width * kSize, from + width * columns.from, {height, rows.to, kSize},
                        {columns.size - width, kSize, columns.from});
  }
  if (height < rows.size) {
    move_strided<kSize>(to + height * rows.to, from + height * kSize,
                        {rows.size - height, rows.to, kSize}, columns);
  }
}

// By the logarithm of the element size.
constexpr MoveTile kStrided[] = {move_strided<1>, move_strided<2>, move_strided<4>, move_strided<8>,
                                 move_strided<16>};
constexpr MoveTile kTransposed[] = {move_transposed<uint8_t>, move_transposed<uint16_t>,
                                    move_transposed<uint32_t>, move_transposed<uint64_t>,
                                    move_strided<16>};

// The fewest axes that describe the copy, in the order that the destination is laid out.
std::vector<Axis> merged_axes(const View& to, const View& from, int64_t element) {
  std::vector<Axis> axes, merged;
  for (size_t i = 0; i < to.axes.size(); ++i) {
    if (to.axes[i].size == 1) continue;
    const Axis axis{to.axes[i].size, to.axes[i].stride * element, from.axes[i].stride * element};
    const auto is_inner = [&](const Axis& other) { return std::abs(other.to) < std::abs(axis.to); };
    axes.insert(std::find_if(axes.begin(), axes.end(), is_inner), axis);
  }
  for (const Axis& axis : axes) {
    Axis* outer = merged.empty() ? nullptr : &merged.back();
    if (outer && outer->to == axis.to * axis.size && outer->from == axis.from * axis.size) {
      *outer = {outer->size * axis.size, axis.to, axis.from};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

}  // namespace

void copy_rows(void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t count,
               int64_t bytes) {
  char* out = static_cast<char*>(to);
  const char* in = static_cast<const char*>(from);
  if (bytes >= 64 && bytes <= 2048) {
    return simd<CopyKernels>().rows(out, to_stride, in, from_stride, count, bytes);
  }
  for (int64_t r = 0; r < count; ++r) std::memcpy(out + r * to_stride, in + r * from_stride, bytes);
}

View::View(const Shape& shape) {
  const Shape strides = shape.strides();
  axes.reserve(shape.rank() + 1);
  for (int axis = 0; axis < shape.rank(); ++axis) axes.push_back({shape[axis], strides[axis]});
}

View& View::narrow(int axis, int64_t start, int64_t count, int64_t step) {
  offset += start * axes[axis].stride;
  axes[axis] = {count, count > 1 ? axes[axis].stride * step : axes[axis].stride};
  return *this;
}

View& View::split(int axis, int64_t outer, int64_t inner) {
  axes[axis].size = inner;
  axes.insert(axes.begin() + axis, {outer, axes[axis].stride * inner});
  return *this;
}

View& View::repeat(int axis, int64_t count) {
  axes.insert(axes.begin() + axis, {count, 0});
  return *this;
}

View& View::permute(const Ints& order) {
  const std::vector<Axis> before = axes;
  for (size_t i = 0; i < order.size(); ++i) axes[i] = before[order[i]];
  return *this;
}

View View::dense() const {
  View view = *this;
  view.offset = 0;
  // Unsigned, since the other sizes of an empty view may multiply to anything.
  uint64_t stride = 1;
  for (size_t i = axes.size(); i-- > 0; stride *= axes[i].size) view.axes[i].stride = stride;
  return view;
}

StridedCopy::StridedCopy(DType dtype, const View& to, const View& from) {
  for (const View::Axis& axis : to.axes) {
    if (axis.size == 0) return;
  }
  const auto element = static_cast<int64_t>(element_size(dtype));
  to_offset_ = to.offset * element;
  from_offset_ = from.offset * element;
  walk_ = merged_axes(to, from, element);
  choose_tiles(dtype == DType::String, element);
  walk_.push_back(
      {ceil_div(rows_.size, tile_rows_), rows_.to * tile_rows_, rows_.from * tile_rows_});
  walk_.push_back({ceil_div(columns_.size, tile_columns_), columns_.to * tile_columns_,
                   columns_.from * tile_columns_});
  tile_count_ = 1;
  for (const Axis& axis : walk_) tile_count_ *= axis.size;
}

void StridedCopy::choose_tiles(bool strings, int64_t element) {
  const auto take_innermost = [&] {
    if (walk_.empty()) return Axis{1, element, element};
    const Axis axis = walk_.back();
    walk_.pop_back();
    return axis;
  };
  const auto is_contiguous = [&] { return columns_.to == element && columns_.from == element; };
  columns_ = take_innermost();
  // A short run moves as one wider element.
  const int64_t run = columns_.size * element;
  if (!strings && is_contiguous() && run <= 16 && (run & (run - 1)) == 0) {
    element = run;
    columns_ = take_innermost();
  }
  // Rows follow the axis that comes next in the source, if there is one, so that reads stream.
  const int64_t next = is_contiguous() ? columns_.size * element : element;
  const auto down =
      std::find_if(walk_.begin(), walk_.end(), [&](const Axis& axis) { return axis.from == next; });
  const bool streams = columns_.to == element && columns_.from != 0 && down != walk_.end();
  const bool transposed = streams && !strings && !is_contiguous();
  if (streams) std::rotate(down, down + 1, walk_.end());
  rows_ = take_innermost();

  const int size_class = __builtin_ctzll(element);
  move_tile_ = strings           ? move_strings
               : is_contiguous() ? move_contiguous
               : transposed      ? kTransposed[size_class]
                                 : kStrided[size_class];
  const int64_t area = tuning::kTransposeTileBytes / element;
  // Transposed tiles are about square, unless the matrix is too thin for that.
  const int64_t least_rows = transposed ? std::min<int64_t>(rows_.size, 64) : 1;
  tile_columns_ = std::min(columns_.size, area / least_rows / 16 * 16);
  tile_rows_ = std::min(rows_.size, area / tile_columns_);
  if (transposed && tile_rows_ < rows_.size) tile_rows_ -= tile_rows_ % 16;
  grain_ = ceil_div(kTaskBytes, tile_rows_ * tile_columns_ * element + 64);
}

void StridedCopy::copy_tiles(void* to, const void* from, int64_t begin, int64_t end) const {
  const int last = static_cast<int>(walk_.size()) - 1;
  int64_t index[kMaxWalk], to_at = to_offset_, from_at = from_offset_, rest = begin;
  for (int k = last; k >= 0; --k) {
    index[k] = rest % walk_[k].size;
    rest /= walk_[k].size;
    to_at += index[k] * walk_[k].to;
    from_at += index[k] * walk_[k].from;
  }
  for (int64_t tile = begin; tile < end; ++tile) {
    Axis rows = rows_, columns = columns_;
    rows.size = std::min(tile_rows_, rows.size - index[last - 1] * tile_rows_);
    columns.size = std::min(tile_columns_, columns.size - index[last] * tile_columns_);
    move_tile_(static_cast<char*>(to) + to_at, static_cast<const char*>(from) + from_at, rows,
               columns);
    for (int k = last; k >= 0; --k) {
      const int64_t steps = index[k] + 1 < walk_[k].size ? 1 : -index[k];
      index[k] += steps;
      to_at += steps * walk_[k].to;
      from_at += steps * walk_[k].from;
      if (steps == 1) break;
    }
  }
}

void StridedCopy::operator()(void* to, const void* from) const {
  if (tile_count_ == 1) {
    return move_tile_(static_cast<char*>(to) + to_offset_,
                      static_cast<const char*>(from) + from_offset_, rows_, columns_);
  }
  parallel_for(tile_count_, grain_,
               [&](int64_t begin, int64_t end) { copy_tiles(to, from, begin, end); });
}

StridedCopy transposition(DType dtype, int64_t batch, int64_t rows, int64_t columns) {
  return {dtype, View({batch, rows, columns}).permute({0, 2, 1})};
}

void fill_elements(DType dtype, void* to, const void* value, int64_t count) {
  if (dtype == DType::String) {
    const std::string text = value ? *static_cast<const std::string*>(value) : "";
    std::fill_n(static_cast<std::string*>(to), count, text);
    return;
  }
  const auto size = static_cast<int64_t>(element_size(dtype));
  uint64_t bits = 0;
  if (value) std::memcpy(&bits, value, size);
  parallel_for(count, kTaskBytes >> __builtin_ctzll(size), [&](int64_t begin, int64_t end) {
    char* out = static_cast<char*>(to) + begin * size;
    if (bits == 0) return void(std::memset(out, 0, (end - begin) * size));
    // memcpy has wider stores than this file is built for, so it spreads a filled head.
    const int64_t bytes = (end - begin) * size, head = std::min(bytes, tuning::kTransposeTileBytes);
    kStrided[__builtin_ctzll(size)](out, reinterpret_cast<const char*>(&bits), {1, 0, 0},
                                    {head >> __builtin_ctzll(size), size, 0});
    for (int64_t at = head; at < bytes; at += head) {
      std::memcpy(out + at, out, std::min(head, bytes - at));
    }
  });
}

}  // namespace opreg
