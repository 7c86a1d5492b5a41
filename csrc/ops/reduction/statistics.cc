#include "ops/reduction/statistics.h"

#include "kernels/elementwise/function.h"

namespace opreg {

Extent extent_between(const Shape& whole, int first, int last) {
  const Shape before = whole.slice(0, first), after = whole.from(last);
  return {whole, before + Shape::filled(last - first, 1) + after, before + after,
          whole.product(first, last)};
}

Program plan_statistic(PlanContext& c, Statistic statistic, const Extent& extent) {
  const Operand x = operand(c, 0);
  const DType real = real_type(x.dtype);
  Program program(c);
  const auto over = [&](Reducer reducer, const Map& terms) {
    return Reduction(reducer, terms, extent.kept);
  };
  const auto work = [&]() -> Reduction {
    switch (statistic) {
      case Statistic::Sum: return over(Reducer::Sum, summands(x));
      case Statistic::Product: return over(Reducer::Product, summands(x));
      case Statistic::Max: return over(Reducer::Max, summands(x));
      case Statistic::Min: return over(Reducer::Min, summands(x));
      case Statistic::L1: return over(Reducer::Sum, Map(on_numbers<fn::Abs>, {x}));
      case Statistic::L2: {
        const Map squares(on_floats<fn::Sqr>, {x}, {}, real);
        return Map(on_floats<fn::Sqrt>, {program.temporary(over(Reducer::Sum, squares))});
      }
      case Statistic::Mean: break;
    }
    return Map(on_floats<fn::DivideBy>, {program.temporary(over(Reducer::Sum, Map(x, real)))},
               {static_cast<double>(extent.count)});
  };
  program.write(c, 0, x.dtype, extent.result, work());
  return program;
}

Map statistic_gradient(const PlanContext& c, Statistic statistic, const Extent& extent,
                       GradientPorts ports) {
  const auto spread = [&](int i) {
    c.expect_size(i, extent.kept.size());
    return operand(c, i).reshaped(extent.kept).expanded(extent.whole);
  };
  const Operand dy = spread(ports.dy);
  if (statistic == Statistic::Sum) return Map(dy);
  if (statistic == Statistic::Mean) {
    return Map(on_floats<fn::DivideBy>, {dy}, {static_cast<double>(extent.count)});
  }
  const Operand x = operand(c, ports.x);
  if (statistic == Statistic::L1) return Map(on_floats<fn::AbsGradient>, {x, dy});
  return Map(
      statistic == Statistic::L2 ? on_floats<fn::NormGradient> : on_floats<fn::ExtremumGradient>,
      {x, spread(ports.y), dy});
}

}  // namespace opreg
