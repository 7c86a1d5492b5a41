// What the resizing operators share: a description of the whole job, and its kernels.
#pragma once

#include "core/context.h"

namespace opreg {

struct Resizing {
  enum class Mode { Nearest, Linear, Cubic };
  // From an output's position to the input's. All but the last are ONNX's, in the order declared.
  enum class Transform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    CropAndResize,
    AsymmetricInFloat,
  };
  enum class Rounding { HalfDown, HalfUp, Floor, Ceil };
  struct Axis {
    int axis;
    double scale, start = 0, end = 1;
  };

  Shape input, output;
  std::vector<Axis> axes;
  Mode mode = Mode::Nearest;
  Transform transform = Transform::HalfPixel;
  Rounding rounding = Rounding::Floor;
  bool antialias = false, exclude_outside = false;
  double cubic_a = 0, extrapolation = 0;
  int gradient_input = 0;  // Which input of a gradient operator is dY.

  // Checks and sets the output's size along an axis.
  void add(const Axis& axis, double size);
};

// The values of a float input.
std::vector<double> input_reals(PlanContext& c, int i);

// From input 0, or dY, to output 0.
template <class T>
void run_resizing(RunContext& c, const Resizing& resizing);
template <class T>
void run_resizing_gradient(RunContext& c, const Resizing& resizing);

}  // namespace opreg
