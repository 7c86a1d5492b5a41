// Reduction over any set of dimensions, of elements that a Map supplies as they are needed.
//
// It is a series of passes, each of which shortens one run of reduced dimensions by combining
// blocks of a fixed length. The order of operations so depends on the shape alone, not on the
// thread count, and rounding errors grow with the logarithm of the length.
#pragma once

#include "kernels/elementwise/map.h"
#include "kernels/reduction/reduce_loops.h"

namespace opreg {

// Writes what a reduction of no elements gives: 0, 1, or the type's lowest or highest value.
void fill_identity(Reducer reducer, DType dtype, void* out, int64_t count);

class Reduction {
 public:
  // `kept` broadcasts to the source's shape, and has 1 or nothing for each dimension to reduce.
  Reduction(Reducer reducer, Map source, const Shape& kept);
  // Reduces nothing.
  Reduction(Map source);

  const Map& source() const { return source_; }
  const Shape& shape() const { return kept_; }
  bool reduces() const { return kept_.size() != source_.shape().size(); }

  // Writes the result as `dtype`, threaded.
  void run(DType dtype, void* out, Slots slots) const;

 private:
  // From [outer, extent, inner] to [outer, blocks, inner].
  struct Pass {
    int64_t outer, extent, inner, block, blocks;
    int64_t result_size() const { return outer * blocks * inner; }
  };

  // These read `in`, or the source if that is null.
  void reduce_rows(const Pass& pass, char* out, const char* in, Slots slots) const;
  void reduce_columns(const Pass& pass, char* out, const char* in, Slots slots) const;

  Reducer reducer_ = Reducer::Sum;
  Map source_;
  Shape kept_;
  ReduceLoop loop_{};
  std::vector<Pass> passes_;
};

}  // namespace opreg
