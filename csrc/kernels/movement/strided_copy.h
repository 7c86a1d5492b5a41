// Data movement. Slices, transposes, tiles and concatenations are all one copy between two views.
// It goes by element size, so it serves every type, strings too, and is threaded when large.
#pragma once

#include <vector>

#include "core/dtype.h"
#include "core/shape.h"

namespace opreg {

// Some elements of a dense tensor, arranged as another. Nothing here is checked. Axes may
// outnumber kMaxRank.
struct View {
  struct Axis {
    int64_t size, stride;
  };
  std::vector<Axis> axes;
  int64_t offset = 0;

  explicit View(const Shape& shape);

  // Keeps `count` positions of an axis, `step` apart. The step may be negative.
  View& narrow(int axis, int64_t start, int64_t count, int64_t step = 1);
  // Makes two axes of one, whose size is `outer * inner`.
  View& split(int axis, int64_t outer, int64_t inner);
  // Inserts an axis along which the same elements appear `count` times.
  View& repeat(int axis, int64_t count);
  View& permute(const Ints& order);
  // The whole of a dense tensor with this view's sizes.
  View dense() const;
};

// Worked out once, usually in a plan, and then run any number of times.
class StridedCopy {
 public:
  struct Axis {
    int64_t size, to, from;  // Strides in bytes.
  };

  StridedCopy() = default;  // Copies nothing.
  // The views have equal sizes, and `to` has no element twice.
  StridedCopy(DType dtype, const View& to, const View& from);
  // Into a dense tensor.
  StridedCopy(DType dtype, const View& from) : StridedCopy(dtype, from.dense(), from) {}

  // Takes the start of each tensor. What is read and what is written must not overlap.
  void operator()(void* to, const void* from) const;

 private:
  void choose_tiles(bool strings, int64_t element);
  void copy_tiles(void* to, const void* from, int64_t begin, int64_t end) const;

  // The two innermost axes are cut into tiles, and `walk_` steps from one tile to the next.
  void (*move_tile_)(char* to, const char* from, Axis rows, Axis columns) = nullptr;
  Axis rows_ = {}, columns_ = {};
  std::vector<Axis> walk_;
  int64_t tile_rows_ = 0, tile_columns_ = 0, tile_count_ = 0, grain_ = 1;
  int64_t to_offset_ = 0, from_offset_ = 0;
};

// [batch, rows, columns] to [batch, columns, rows].
StridedCopy transposition(DType dtype, int64_t batch, int64_t rows, int64_t columns);

// `value` points to one element. Null stands for zero, or the empty string.
void fill_elements(DType dtype, void* to, const void* value, int64_t count);

}  // namespace opreg
