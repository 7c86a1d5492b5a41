#include "ops/fill/filled_shape.h"

namespace opreg {

Schema& declare_fill(const char* name, const char* doc) {
  return declare(name)
      .doc(doc)
      .optional_input("X", kTensors, "A tensor of the shape wanted, in place of `shape`.")
      .output("Y", "The filled tensor.")
      // Not Ints, which would let a lone number pass. Caffe2 refuses one.
      .optional_arg("shape", ArgType::Any, "A list of sizes. Without it or X, Y is a scalar.")
      .optional_arg("extra_shape", ArgType::Ints, "Sizes to append to the shape that X gives.")
      .arg("input_as_shape", 0, "Whether X holds the sizes, instead of having them.")
      .ignore_args({"run_once"})
      .zero_gradient();
}

Shape filled_shape(PlanContext& c) {
  Shape shape;
  if (c.has_arg("shape")) {
    const Argument& given = c.arg("shape");
    OPREG_CHECK(given.type == ArgType::Ints, "argument 'shape' must be a list of integers, got ",
                arg_type_name(given.type));
    shape = given.ints;
  }
  if (c.has_input(0)) {
    OPREG_CHECK(shape.rank() == 0, "argument 'shape' and the input ", c.input_name(0),
                " cannot both be given");
    shape = c.bool_arg("input_as_shape") ? Shape(c.input_ints(0)) : c.input(0).shape;
  } else {
    OPREG_CHECK(!c.bool_arg("input_as_shape"), "input_as_shape needs an input");
  }
  shape = shape + c.ints_arg("extra_shape");
  shape.checked_size();
  return shape;
}

DType filled_dtype(const PlanContext& c, DType fallback, DTypes allowed) {
  const DType dtype = c.has_arg("dtype") ? c.dtype_arg("dtype") : fallback;
  OPREG_CHECK(allowed.contains(dtype), "dtype must be ", allowed, ", got ", dtype);
  return dtype;
}

}  // namespace opreg
