// An ordinary operator.
#include <opreg/core/operator.h>
#include <opreg/core/traits.h>

namespace {

using namespace opreg;

double plan_squareplus(PlanContext& c) {
  const double b = c.float_arg("b");
  OPREG_CHECK(b > 0, "argument 'b' must be positive, got ", b);
  c.set_output(0, c.input(0));
  return b;
}

template <class T>
void run_squareplus(RunContext& c, const double& b) {
  const T* x = c.input<T>(0);
  T* y = c.output<T>(0);
  parallel_for(c.input(0).size(), grain_for(4), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = (x[i] + std::sqrt(x[i] * x[i] + T(b))) / 2;
  });
}

// The halves have no kernel of their own, so they run on float's. The gradient is a rule in
// opreg_example/__init__.py.
OPREG_OPERATOR(Squareplus)
    .doc("A smooth Relu: (X + sqrt(X^2 + b)) / 2.")
    .input("X", kFloats, "Any tensor.")
    .output("Y", "Shaped like X.")
    .arg("b", 4.0, "The width of the bend.")
    .allow_in_place("X", "Y")
    .trait(traits::kPointwise)  // So optimized nets run it in place, in any layout.
    .plan(plan_squareplus)
    .cpu(OPREG_EACH(run_squareplus, float, double));

}  // namespace
