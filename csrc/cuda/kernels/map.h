// The CPU's functors on operands that broadcast. See kernels/elementwise/map.h.
#pragma once

#include <typeinfo>

#include "cuda/kernels/array.h"
#include "cuda/runtime/runtime.h"
#include "kernels/elementwise/functors/functor.h"

namespace opreg::cuda {

struct MapWork {
  static constexpr int kMaxOperands = 8, kMaxAxes = 6;
  struct View {
    Array array;
    int rank;
    int64_t dims[kMaxAxes], strides[kMaxAxes];
    bool packed;  // Set by `run_map`: four elements from any fourth on are one aligned load.
  };

  // What it computes in. Operands and result are the same, or halves beside float32, or the
  // result is bool.
  DType dtype;
  int functor, arity;
  fn::Parameters parameters;
  Array result;
  int64_t count;
  int operand_count;
  View operands[kMaxOperands];
};

// A number for MapWork, or -1 if the functor is not built for that type. Null is the identity.
int find_functor(const std::type_info* functor, DType dtype);
void run_map(Queue queue, MapWork work);

}  // namespace opreg::cuda
