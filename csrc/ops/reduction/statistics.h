// What reductions compute, whichever way an operator chooses its dimensions.
#pragma once

#include "ops/elementwise/program.h"

namespace opreg {

// Which dimensions of a tensor are reduced.
struct Extent {
  Shape whole;
  Shape kept;         // `whole`, with 1 for each reduced dimension.
  Shape result;       // As the output has it: the size of `kept`.
  int64_t count = 1;  // Elements to each result.
};

// Dimensions [first, last), which the result drops.
Extent extent_between(const Shape& whole, int first, int last);

enum class Statistic { Sum, Mean, Product, Max, Min, L1, L2 };

// Of input 0.
Program plan_statistic(PlanContext& c, Statistic statistic, const Extent& extent);

// The positions of a gradient operator's inputs.
struct GradientPorts {
  int dy, x, y;
};

// The gradient at each element of X. Sum and Mean read neither X nor Y.
Map statistic_gradient(const PlanContext& c, Statistic statistic, const Extent& extent,
                       GradientPorts ports);

}  // namespace opreg
