// Functors applied to contiguous elements, and which of them are built per instruction set.
#pragma once

#include "core/dtype.h"
#include "core/isa.h"
#include "kernels/elementwise/functors/activations.h"
#include "kernels/elementwise/functors/analytic.h"
#include "kernels/elementwise/functors/arithmetic.h"

namespace opreg {

// For a function of two, on `count` rows of `width` elements. One operand is contiguous, in `rows`,
// and the other has a value for each row, `stride` apart. `out` may be `rows`.
using RowLoop = void (*)(void* out, const void* rows, const void* values, int64_t stride,
                         int64_t count, int64_t width);

// `out` may be an operand. Operands that the functor does not take are ignored.
using MapLoop = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count,
                         const fn::Parameters& parameters);

namespace fn {

template <template <class> class... Fs>
struct List {
  static constexpr int kSize = sizeof...(Fs);

  // kSize if it is not listed.
  template <template <class> class F>
  static constexpr int position() {
    int before = 0;
    (void)((std::is_same_v<List<F>, List<Fs>> || (++before, false)) || ...);
    return before;
  }
};

// These run as SIMD vectors; any other functor, or type, gets a portable scalar loop. The basic
// ones cost so little that they are also built for halves, widened in registers.
using Basic = List<Add, Sub, Mul, Div, Negative, Max, Min, Sqr, Scale, DivideBy, SquaredDifference,
                   Sqrt, Relu, ReluGradient>;
using OnFloatVectors =
    List<Add, Sub, Mul, Div, Negative, Pow, PowBy, PowByWhole, Max, Min, Abs, AbsGradient, Sign,
         Sqr, Cube, CubeGradient, Reciprocal, ReciprocalGradient, Floor, Ceil, Round, Scale,
         DivideBy, DivisorGradient, SquaredDifference, MomentsGradient, ExtremumGradient,
         NormGradient, SquareRootDivide, LinearInterpolate, Sqrt, Rsqrt, RsqrtGradient, Cbrt,
         CbrtGradient, Exp, Expm1, Log, Log1p, Log1pGradient, ExpBelowPeak, Erf, ErfGradient, Sin,
         SinGradient, Cos, CosGradient, Tan, TanGradient, Asin, AsinGradient, Acos, AcosGradient,
         Atan, AtanGradient, Sinh, SinhGradient, Cosh, CoshGradient, Tanh, TanhGradient, Asinh,
         Acosh, Atanh, Relu, ReluGradient, Clip, ClipGradient, ReluN, ReluNGradient,
         ThresholdedRelu, ThresholdedReluGradient, PRelu, PReluGradient, PReluSlopeGradient,
         LeakyRelu, LeakyReluGradient, Elu, EluGradient, Selu, SeluGradient, Sigmoid,
         SigmoidGradient, HardSigmoid, HardSigmoidGradient, Logit, LogitGradient, Softplus,
         SoftplusGradient, Softsign, SoftsignGradient, Glu, Swish, SwishGradient, Mish,
         MishGradient, Gelu, GeluGradient, FastGelu, FastGeluGradient, ReplaceNaN>;
// These are often given a value for each channel, and cost less than staging it would.
using ByRows = List<Add, Sub, Mul, Div, SquaredDifference, PRelu>;

template <class T>
using Vectorized =
    std::conditional_t<std::is_floating_point_v<T>, OnFloatVectors,
                       std::conditional_t<kFloats.contains(dtype_of<T>), Basic, List<>>>;

}  // namespace fn

template <class T>
struct MapLoops {
  MapLoop each[fn::Vectorized<T>::kSize];
};
OPREG_DECLARE_SIMD(MapLoops<float>);
OPREG_DECLARE_SIMD(MapLoops<double>);
OPREG_DECLARE_SIMD(MapLoops<Float16>);
OPREG_DECLARE_SIMD(MapLoops<BFloat16>);

template <class T>
struct RowLoops {
  RowLoop each[fn::ByRows::kSize][2];  // By which operand has a value for each row.
};
OPREG_DECLARE_SIMD(RowLoops<float>);
OPREG_DECLARE_SIMD(RowLoops<double>);

}  // namespace opreg
