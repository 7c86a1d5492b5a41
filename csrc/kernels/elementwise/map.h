// The broadcast walker: a function of tensors that broadcast together, element by element.
//
// Loops only ever see contiguous elements of the type they compute in. An operand that is not
// like that, because it is broadcast, strided or narrower, is staged in a tile that stays in cache.
// The cheapest functions also have loops that take an operand's value for each row as it is.
#pragma once

#include <typeinfo>

#include "core/tensor.h"
#include "kernels/elementwise/functors/functor.h"

namespace opreg {

struct Loop {
  void (*run)(void* out, const void* a, const void* b, const void* c, int64_t count,
              const fn::Parameters& parameters) = nullptr;
  int arity = 1;
  DType operands[3] = {};
  DType result = DType::Undefined;
  // The same with halves in and out, where that is built.
  decltype(run) run_float16 = nullptr, run_bfloat16 = nullptr;
  // The functor and its value type, by which another device finds its own loop.
  const std::type_info* functor = nullptr;
  // Its two RowLoops (see map_loops.h), where those are built.
  void (*const* by_rows)(void* out, const void* rows, const void* values, int64_t stride,
                         int64_t count, int64_t width) = nullptr;
};

// A functor's loop for a type to compute in. See function.h.
using Function = Loop (*)(DType);

// float32 for halves, and int32 or int64 for bool and the integers that fit in them.
DType compute_type(DType dtype);

// Plans know a tensor by its position in an array of addresses that each run supplies.
using Slots = const void* const*;

struct Operand {
  Operand(int slot, DType dtype, const Shape& shape);

  // Of a contiguous operand, and to the same size.
  Operand reshaped(const Shape& to) const { return {slot, dtype, to}; }
  // To a shape that this one broadcasts to.
  Operand expanded(const Shape& to) const;

  int slot;
  DType dtype;
  Shape shape, strides;
  int64_t offset = 0;
};

class Map {
 public:
  using Operands = std::vector<Operand>;

  // Computes in `dtype`, by default the compute type of the first operand. A function of two,
  // given more operands, folds them from the left.
  Map(Function function, const Operands& operands, fn::Parameters parameters = {},
      DType dtype = DType::Undefined);
  // The operand itself, as `dtype`, by default its own.
  explicit Map(const Operand& operand, DType dtype = DType::Undefined);
  // For functions that care only for an element's size, which is the last operand's.
  static Map of_bits(Function function, Operands operands);

  const Shape& shape() const { return shape_; }
  DType result_type() const { return loop_.result; }

  // Writes every element as `dtype`, threaded. `out` may be an operand of the full size.
  void run(DType dtype, void* out, Slots slots) const;
  // Writes the elements in [begin, end) from `out` on, on this thread.
  void evaluate(DType dtype, void* out, Slots slots, int64_t begin, int64_t end) const;
  // The result where it is simply an operand, or else null.
  const void* existing(Slots slots) const;

  // What is left to do when the work is too small for threads and needs no tile.
  struct Call {
    decltype(Loop::run) run = nullptr;  // Null if there is more to it.
    int64_t count = 0;
    int slots[3] = {};
    fn::Parameters parameters;
  };
  Call as_call(DType dtype) const;

  // An operand as the result's positions see it, with the dimensions that run on merged.
  struct View {
    int slot;
    DType dtype;
    int64_t offset;
    Shape dims, strides;
    int64_t period;  // After how many positions it repeats.

    bool contiguous() const { return dims.rank() == 1 && strides[0] == 1; }
  };

  // For other devices.
  const Loop& loop() const { return loop_; }
  const fn::Parameters& parameters() const { return parameters_; }
  const std::vector<View>& views() const { return views_; }

 private:
  class Reader;

  void bind(const Operands& operands);
  Loop loop_writing(DType dtype) const;
  int64_t tile_length(int64_t position) const;
  int find_row_operand() const;
  void evaluate_rows(void* out, Slots slots, int64_t begin, int64_t end) const;

  Loop loop_;
  fn::Parameters parameters_;
  Shape shape_;
  std::vector<View> views_;
  int64_t row_ = 1;       // Tiles end where rows of this length do.
  bool untiled_ = true;   // Whether the loop can read every operand where it lies.
  int row_operand_ = -1;  // The one that the loop takes by rows, if any.
  bool raw_bits_ = false;
};

}  // namespace opreg
