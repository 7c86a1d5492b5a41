#include "kernels/elementwise/map.h"

#include <algorithm>
#include <cstring>

#include "core/convert.h"
#include "core/parallel.h"
#include "kernels/elementwise/function.h"
#include "kernels/elementwise/functors/logic.h"

namespace opreg {
namespace {

constexpr int64_t kTile = 1024;
// Shorter rows are not worth a call each, and are gathered several to a tile.
constexpr int64_t kLongRow = 256;
// Rows shorter than a vector are best staged, even where a loop could take them as they are.
constexpr int64_t kShortRow = 16;
constexpr int64_t kGrain = 1 << 14;

// Runs of one value are written in whole strokes, the last of which may overshoot.
constexpr int64_t kStrokeBytes = 64;

struct alignas(64) Tile {
  Tile() {}  // Leaves the bytes uninitialised.
  char bytes[kTile * sizeof(int64_t) + kStrokeBytes];
};

const void* advanced(const void* data, DType dtype, int64_t count) {
  return static_cast<const char*>(data) + count * element_size(dtype);
}

DType bits_of(DType dtype) {
  switch (dtype == DType::String ? 0 : element_size(dtype)) {
    case 1: return DType::UInt8;
    case 2: return DType::UInt16;
    case 4: return DType::UInt32;
    case 8: return DType::UInt64;
    default: return dtype;
  }
}

// A position in a strided view, kept as coordinates so that moving on needs no division.
struct Cursor {
  Cursor(const Shape& dims, const Shape& strides, int64_t position)
      : dims(dims), strides(strides), last(dims.rank() - 1) {
    for (int axis = last; axis > 0; position /= dims[axis--]) {
      offset += (index[axis] = position % dims[axis]) * strides[axis];
    }
    offset += (index[0] = position) * strides[0];
  }

  int64_t left_in_row() const { return dims[last] - index[last]; }

  // How many rows, from this one on, are evenly spaced, and by how much.
  int64_t rows_in_step() const { return last == 0 ? 1 : dims[last - 1] - index[last - 1]; }
  int64_t row_stride() const { return last == 0 ? 0 : strides[last - 1]; }

  // To the start of a later row, at most `rows_in_step` on.
  void skip_rows(int64_t count) {
    offset -= index[last] * strides[last];
    index[last] = 0;
    for (int axis = last - 1; axis >= 0; --axis, count = 1) {
      offset += count * strides[axis];
      if ((index[axis] += count) < dims[axis]) return;
      offset -= dims[axis] * strides[axis];
      index[axis] = 0;
    }
  }

  // Moves over `count` positions, and calls `visit(offset, rows, width)` for each run of evenly
  // spaced rows, or part of one row.
  template <class Visit>
  void walk(int64_t count, const Visit& visit) {
    while (count > 0) {
      const int64_t width = std::min(count, left_in_row());
      const int64_t rows = width < dims[last] ? 1 : std::min(count / width, rows_in_step());
      visit(offset, rows, width);
      count -= rows * width;
      skip_rows(rows);
    }
  }

  const Shape &dims, &strides;
  const int last;
  int64_t index[kMaxRank];
  int64_t offset = 0;
};

template <class T>
void gather_row(T* to, const T* from, int64_t stride, int64_t count) {
  constexpr int64_t kStroke = kStrokeBytes / sizeof(T);
  if (stride == 0) {
    const T value = *from;
    for (int64_t i = 0; i < count; i += kStroke) {
#pragma GCC unroll 16
      for (int64_t k = 0; k < kStroke; ++k) to[i + k] = value;
    }
  } else if (stride == 1) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
  }
}

void gather_row(const std::string** to, const std::string* from, int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from + i * stride;
}

// Strings are gathered as their addresses.
template <class T>
void gather(void* tile, const void* data, Cursor& cursor, int64_t count) {
  auto* to = static_cast<std::conditional_t<std::is_same_v<T, std::string>, const T*, T>*>(tile);
  const int64_t stride = cursor.strides[cursor.last], row_stride = cursor.row_stride();
  cursor.walk(count, [&](int64_t offset, int64_t rows, int64_t width) {
    const T* from = static_cast<const T*>(data) + offset;
    for (int64_t row = 0; row < rows; ++row, to += width) {
      gather_row(to, from + row * row_stride, stride, width);
    }
  });
}

void gather(DType dtype, void* tile, const void* data, Cursor& cursor, int64_t count) {
  visit_dtype<uint32_t, uint64_t, uint16_t, uint8_t, std::string>(bits_of(dtype), [&](auto tag) {
    gather<typename decltype(tag)::type>(tile, data, cursor, count);
  });
}

}  // namespace

DType compute_type(DType dtype) {
  if (kHalves.contains(dtype)) return DType::Float32;
  if (dtype == DType::UInt32) return DType::Int64;
  return element_size(dtype) < sizeof(int32_t) ? DType::Int32 : dtype;
}

Operand::Operand(int slot, DType dtype, const Shape& shape)
    : slot(slot), dtype(dtype), shape(shape), strides(shape.strides()) {}

Operand Operand::expanded(const Shape& to) const {
  const int added = to.rank() - shape.rank();
  OPREG_CHECK(added >= 0 && broadcast_shapes(shape, to) == to, "shape ", shape,
              " does not broadcast to ", to);
  Operand result = *this;
  result.shape = to;
  result.strides = Shape::filled(to.rank(), 0);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] != 1) result.strides[added + axis] = strides[axis];
  }
  return result;
}

// Hands out one operand's elements as the loop wants them.
class Map::Reader {
 public:
  const void* read(const View& view, DType dtype, Slots slots, int64_t position, int64_t count) {
    if (view.contiguous() && view.dtype == dtype && dtype != DType::String) {
      return advanced(slots[view.slot], dtype, view.offset + position);
    }
    const void* data = advanced(slots[view.slot], view.dtype, view.offset);
    Cursor cursor(view.dims, view.strides, position);
    const bool one_row = count <= cursor.left_in_row();
    if (one_row && view.strides.back() == 1 && dtype != DType::String) {
      data = advanced(data, view.dtype, cursor.offset);
      if (view.dtype == dtype) return data;
      convert_elements(dtype, &tile_, view.dtype, data, count);
      held_ = {};
      return &tile_;
    }
    // A scalar, a bias or a channel's factor gives the same tile many times in a row.
    const int64_t key = one_row ? -1 - cursor.offset : position % view.period;
    if (held_.view == &view && held_.key == key && held_.count >= count) return &tile_;
    held_ = {&view, key, count};
    if (view.dtype == dtype) {
      gather(dtype, &tile_, data, cursor, count);
    } else {
      Tile narrow;
      gather(view.dtype, &narrow, data, cursor, count);
      convert_elements(dtype, &tile_, view.dtype, &narrow, count);
    }
    return &tile_;
  }

 private:
  Tile tile_;
  struct {
    const View* view = nullptr;
    int64_t key = 0, count = 0;
  } held_;
};

Map::Map(Function function, const Operands& operands, fn::Parameters parameters, DType dtype)
    : loop_(function(dtype == DType::Undefined ? compute_type(operands[0].dtype) : dtype)),
      parameters_(parameters) {
  OPREG_CHECK(loop_.run, "there is no kernel for ", operands[0].dtype);
  bind(operands);
}

Map::Map(const Operand& operand, DType dtype) {
  if (operand.dtype == DType::String) {
    loop_ = on_types<fn::Identity, const std::string&>(operand.dtype);
  } else {
    loop_.result = loop_.operands[0] = dtype == DType::Undefined ? operand.dtype : dtype;
  }
  bind({operand});
}

Map Map::of_bits(Function function, Operands operands) {
  const DType bits = bits_of(operands.back().dtype);
  const Loop loop = function(bits);
  for (size_t k = 0; k < operands.size(); ++k) operands[k].dtype = loop.operands[k];
  Map map(function, operands, {}, bits);
  map.raw_bits_ = true;
  return map;
}

void Map::bind(const Operands& operands) {
  for (const Operand& operand : operands) shape_ = broadcast_shapes(shape_, operand.shape);
  row_ = shape_.checked_size();
  untiled_ = static_cast<int>(operands.size()) == loop_.arity;
  for (const Operand& operand : operands) {
    const Shape strides = operand.expanded(shape_).strides;
    View view{operand.slot, operand.dtype, operand.offset, {}, {}, 1};
    for (int axis = 0; axis < shape_.rank(); ++axis) {
      const int last = view.dims.rank() - 1;
      if (shape_[axis] == 1) continue;
      if (last >= 0 && view.strides[last] == strides[axis] * shape_[axis]) {
        view.dims[last] *= shape_[axis];
        view.strides[last] = strides[axis];
      } else {
        view.dims.push_back(shape_[axis]);
        view.strides.push_back(strides[axis]);
      }
    }
    if (view.dims.rank() == 0) view.dims = view.strides = {1};
    view.period = view.dims.product_from(view.strides[0] == 0 ? 1 : 0);
    row_ = std::min(row_, view.dims.back());
    untiled_ = untiled_ && view.contiguous() && view.dtype == loop_.operands[views_.size()] &&
               view.dtype != DType::String;
    views_.push_back(view);
  }
  row_operand_ = find_row_operand();
  if (row_ >= kLongRow || row_ == 0) return;
  // As many whole blocks of trailing dimensions as fit, so that a repeating operand lines up.
  int first = shape_.rank();
  while (first > 0 && shape_.product_from(first - 1) <= kTile) --first;
  row_ = kTile - kTile % shape_.product_from(first);
}

int Map::find_row_operand() const {
  if (!loop_.by_rows || views_.size() != 2) return -1;
  for (int k = 0; k < 2; ++k) {
    const View &values = views_[k], &rows = views_[1 - k];
    if (values.strides.back() == 0 && values.dims.back() >= kShortRow && rows.contiguous() &&
        values.dtype == loop_.result && rows.dtype == loop_.result) {
      return k;
    }
  }
  return -1;
}

void Map::evaluate_rows(void* out, Slots slots, int64_t begin, int64_t end) const {
  const View &values = views_[row_operand_], &rows = views_[1 - row_operand_];
  const DType dtype = loop_.result;
  Cursor cursor(values.dims, values.strides, begin);
  int64_t done = 0;
  cursor.walk(end - begin, [&](int64_t offset, int64_t count, int64_t width) {
    loop_.by_rows[row_operand_](static_cast<char*>(out) + done * element_size(dtype),
                                advanced(slots[rows.slot], dtype, rows.offset + begin + done),
                                advanced(slots[values.slot], dtype, values.offset + offset),
                                cursor.row_stride(), count, width);
    done += count * width;
  });
}

int64_t Map::tile_length(int64_t position) const { return std::min(kTile, row_ - position % row_); }

Loop Map::loop_writing(DType dtype) const {
  const auto run = dtype == DType::Float16 ? loop_.run_float16 : loop_.run_bfloat16;
  if (!kHalves.contains(dtype) || !run || static_cast<int>(views_.size()) > loop_.arity)
    return loop_;
  for (const View& view : views_) {
    if (view.dtype != dtype) return loop_;
  }
  return {run, loop_.arity, {dtype, dtype, dtype}, dtype};
}

void Map::evaluate(DType dtype, void* out, Slots slots, int64_t begin, int64_t end) const {
  if (raw_bits_) dtype = loop_.result;
  if (row_operand_ >= 0 && dtype == loop_.result && begin < end) {
    return evaluate_rows(out, slots, begin, end);
  }
  const Loop loop = loop_writing(dtype);
  const bool convert = dtype != loop.result;
  const size_t size = element_size(dtype);
  if (const View& view = views_[0]; !loop.run && view.contiguous()) {
    const void* from = advanced(slots[view.slot], view.dtype, view.offset + begin);
    return convert_elements(dtype, out, view.dtype, from, end - begin);
  }
  Reader readers[3];
  Tile result;
  for (int64_t at = begin, n; at < end; at += n) {
    n = untiled_ && !convert ? end - at : std::min(end - at, tile_length(at));
    const void* in[3] = {};
    for (int k = 0; k < loop.arity; ++k) {
      in[k] = readers[k].read(views_[k], loop.operands[k], slots, at, n);
    }
    for (size_t k = loop.arity; k < views_.size(); ++k) {
      loop.run(&result, in[0], in[1], nullptr, n, parameters_);
      in[0] = &result;
      in[1] = readers[1].read(views_[k], loop.operands[1], slots, at, n);
    }
    void* to = static_cast<char*>(out) + (at - begin) * size;
    if (loop.run) loop.run(convert ? &result : to, in[0], in[1], in[2], n, parameters_);
    if (convert || !loop.run) {
      convert_elements(dtype, to, loop.result, loop.run ? &result : in[0], n);
    }
  }
}

void Map::run(DType dtype, void* out, Slots slots) const {
  parallel_for(shape_.size(), kGrain, [&](int64_t begin, int64_t end) {
    evaluate(dtype, static_cast<char*>(out) + begin * element_size(dtype), slots, begin, end);
  });
}

const void* Map::existing(Slots slots) const {
  if (loop_.run || !untiled_) return nullptr;
  return advanced(slots[views_[0].slot], views_[0].dtype, views_[0].offset);
}

Map::Call Map::as_call(DType dtype) const {
  if (!untiled_ || (dtype != loop_.result && !raw_bits_) || shape_.size() > kGrain) return {};
  Call call{loop_.run, shape_.size(), {}, parameters_};
  for (int k = 0; k < loop_.arity; ++k) {
    if (views_[k].offset != 0) return {};
    call.slots[k] = views_[k].slot;
  }
  return call;
}

}  // namespace opreg
