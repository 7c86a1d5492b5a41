#include "kernels/optimizers/rules.h"

#include "kernels/optimizers/simd/driver.h"

namespace opreg::optimizers {
namespace {

void measure(Products* products, const Rows& table, const Batch& batch) {
  const Prefetcher params(table);
  const auto prefetch = [&](const Visit& visit, Request kind) {
    if (kind == Request::Fetch) params.whole(visit.row, kind);
  };
  for_each_visit(batch, params.distance(1), prefetch, [&](Visit visit) {
    Floats param_param = {}, param_grad = {}, grad_grad = {};
    vec::for_each<float>(batch.width, [&](int64_t i, auto n) {
      const Floats param = Untyped::read({table, visit.row}, i, n);
      const Floats grad = visit.scale * Untyped::read({batch.grad, visit.source}, i, n);
      param_param += param * param;
      param_grad += param * grad;
      grad_grad += grad * grad;
    });
    products[visit.position] = {vec::sum_lanes(param_param), vec::sum_lanes(param_grad),
                                vec::sum_lanes(grad_grad)};
  });
}

}  // namespace

OPREG_DEFINE_SIMD(ProductKernel, measure)

OPREG_DEFINE_RULE(Sgd)
OPREG_DEFINE_RULE(Momentum)
OPREG_DEFINE_RULE(Adagrad)
OPREG_DEFINE_RULE(RowWiseAdagrad)
OPREG_DEFINE_RULE(Adadelta)
OPREG_DEFINE_RULE(RmsProp)
OPREG_DEFINE_RULE(Adam)
OPREG_DEFINE_RULE(RowWiseAdam)
OPREG_DEFINE_RULE(SmartDecayAdam)
OPREG_DEFINE_RULE(Ftrl)
OPREG_DEFINE_RULE(Storm)

}  // namespace opreg::optimizers
