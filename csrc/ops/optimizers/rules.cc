#include "kernels/optimizers/rules.h"

#include "ops/optimizers/formulas.h"
#include "ops/optimizers/optimizer.h"

namespace opreg::optimizers {
namespace {

constexpr const char* kEpsilon = "Keeps the divisor away from zero.";
constexpr const char* kMean = "The moving average of the gradient.";
constexpr const char* kMeanSquare = "The moving average of the squared gradient.";
constexpr const char* kSquareSum = "The sum of the squared gradients.";
constexpr const char* kVelocity = "The decaying sum of earlier steps.";
constexpr const char* kMomentum = "How much of `moment` is kept.";
constexpr const char* kLrInside = "Applies `lr` on the way into `moment`; PyTorch does not.";
constexpr const char* kBeta1 = "The decay of `moment_1`.";
constexpr const char* kBeta2 = "The decay of `moment_2`.";
constexpr const char* kDirection = "The step before it is multiplied by `lr`.";
constexpr const char* kShrink = "`lr` times this times the parameter is added to the parameter.";

OPREG_DECLARATIONS {
  Optimizer<Sgd>(formulas::kSgd).all_forms("SGD");

  Optimizer<Momentum>(formulas::kMomentum)
      .subtracts()
      .state("moment", kVelocity)
      .report("grad", "The step that is subtracted.")
      .arg("momentum", &Momentum::momentum, 0.0, kFinite, kMomentum)
      .arg("dampening", &Momentum::dampening, 0.0, kFinite, "The share of `grad` left out.")
      .flag("nesterov", &Momentum::nesterov, false, "Looks one step ahead.")
      .flag("lr_inside", &Momentum::lr_inside, true, kLrInside)
      .dense("MomentumSGD", {"grad", "moment", "lr"}, {"grad", "moment"})
      .dense("MomentumSGDUpdate", {"grad", "moment", "lr", "param"}, {"grad", "moment", "param"})
      .sparse("SparseMomentumSGDUpdate", {"grad", "moment", "lr", "param", "indices"},
              {"grad", "moment", "param"});

  Optimizer<Lars>(formulas::kLars)
      .state("moment", kVelocity)
      .with_norms()
      .arg("momentum", &Lars::momentum, 0.9, kFinite, kMomentum)
      .arg("trust", &Lars::trust, 0.001, kNonNegative, "The step's size relative to the parameter.")
      .arg("offset", &Lars::offset, 0.0, kNonNegative, "Added to the ratio of the norms.")
      .arg("lr_min", &Lars::lr_min, 0.0, kNonNegative, "The least factor of `lr`.")
      .arg("lr_max", &Lars::lr_max, 1.0, kNonNegative, "The greatest factor of `lr`.")
      .flag("nesterov", &Lars::nesterov, false, "Looks one step ahead.")
      .dense("LarsUpdate")
      .sparse("SparseLars");

  Optimizer<Wngrad>(formulas::kWngrad)
      .state("seq_b", "The one number that `lr` is divided by.", Per::Tensor)
      .report("effective_lr", "The rate that was used.", Per::Tensor)
      .report("update", "What was added to the parameter.")
      .with_norms()
      .arg("epsilon", &Wngrad::epsilon, 1e-5, kNonNegative, kEpsilon)
      .all_forms("Wngrad");

  Optimizer<Storm>(formulas::kStorm)
      .needs_float32_state()
      .state("moment", kMean)
      .state("grad_sq_sum", "One number: the sum of the gradient's squared norms.", Per::Tensor)
      .with_norms()
      .arg("momentum", &Storm::momentum, 10.0, kFinite, "The higher, the sooner `moment` forgets.")
      .arg("beta", &Storm::beta, 0.1, kFinite, "Added to `grad_sq_sum`.")
      .dense("Storm")
      .sparse("SparseStorm", {"param", "moment", "grad_sq_sum", "grad", "indices", "lr"});
}

OPREG_DECLARATIONS {
  Optimizer<Adadelta>(formulas::kAdadelta)
      .state("moment", kMeanSquare)
      .state("moment_delta", "The moving average of the squared step.")
      .arg("epsilon", &Adadelta::epsilon, 1e-5, kNonNegative, "Added to both averages.")
      .arg("decay", &Adadelta::decay, 0.95, kFraction, "The decay of both averages.")
      .all_forms("Adadelta");

  // Caffe2's Approx forms let the weights' gradient see updated rows. Here they are exact too.
  Optimizer<Adagrad>(formulas::kAdagrad)
      .state("moment", kSquareSum)
      .report("effective_lr", "The rate of each element.")
      .report("update", "What was added to the parameter.")
      .arg("epsilon", &Adagrad::epsilon, 1e-5, kNonNegative, kEpsilon)
      .arg("decay", &Adagrad::decay, 1.0, kFraction, "How much of `moment` is kept.")
      .ignore_arg("counter_halflife")
      .all_forms("Adagrad")
      .fused("SparseAdagrad", "Approx");

  Optimizer<RowWiseAdagrad>(formulas::kRowWiseAdagrad)
      .state("moment", "For each row, the sum of its gradients' mean squares.", Per::Row)
      .with_counter()
      .arg("epsilon", &RowWiseAdagrad::epsilon, 1e-5, kNonNegative, kEpsilon)
      .ignore_arg("decay")
      .dense("RowWiseAdagrad")
      .sparse("RowWiseSparseAdagrad")
      .fused("RowWiseSparseAdagrad", "Approx");

  Optimizer<RmsProp>(formulas::kRmsProp)
      .state("mean_squares", kMeanSquare)
      .state("moment", kVelocity)
      .report("grad", "The step that is added.")
      .arg("decay", &RmsProp::decay, 0.9, kFraction, "The decay of `mean_squares`.")
      .arg("momentum", &RmsProp::momentum, 0.0, kFinite, kMomentum)
      .arg("epsilon", &RmsProp::epsilon, 1e-5, kNonNegative, kEpsilon)
      .flag("epsilon_inside", &RmsProp::epsilon_inside, true,
            "Adds `epsilon` under the root; PyTorch does not.")
      .flag("lr_inside", &RmsProp::lr_inside, true, kLrInside)
      .dense("RmsProp", {"grad", "mean_squares", "moment", "lr"},
             {"grad", "mean_squares", "moment"})
      .dense("RmsPropUpdate")
      .sparse("SparseRmsProp");

  Optimizer<Ftrl>(formulas::kFtrl)
      .state("n_z", "Shaped like param, then 2: the summed squares and the adjusted sum.")
      .subtracts()
      .needs_float32_state()
      .lr_arg("alpha", 0.005, "The learning rate, which is positive.")
      .arg("beta", &Ftrl::beta, 1.0, kFinite, "Damps the first steps.")
      .arg("lambda1", &Ftrl::lambda1, 0.001, kFinite, "The L1 penalty.")
      .arg("lambda2", &Ftrl::lambda2, 0.001, kFinite, "The L2 penalty.")
      .all_forms("Ftrl");
}

template <class R>
Optimizer<R>& adam_arguments(Optimizer<R>&& optimizer, Per second_moment = Per::Element) {
  return optimizer.state("moment_1", kMean)
      .state("moment_2",
             second_moment == Per::Row ? "For each row, the moving average of its mean square."
                                       : kMeanSquare,
             second_moment)
      .with_iter()
      .arg("beta1", &R::beta1, 0.9, kBelowOne, kBeta1)
      .arg("beta2", &R::beta2, 0.999, kBelowOne, kBeta2)
      .arg("epsilon", &R::epsilon, 1e-5, kNonNegative, kEpsilon);
}

Optimizer<Adam>& adam_options(Optimizer<Adam>& optimizer) {
  return optimizer.report("grad", kDirection)
      .flag("enableRAdam", &Adam::rectify, false, "Rectifies the variance of the first steps.")
      .flag("correct_epsilon", &Adam::correct_epsilon, false,
            "Adds `epsilon` after the bias correction, as PyTorch does.");
}

OPREG_DECLARATIONS {
  adam_options(adam_arguments(Optimizer<Adam>(formulas::kAdam))).all_forms("Adam");

  adam_options(adam_arguments(Optimizer<Adam>(formulas::kAdamW)))
      .arg("weight_decay", &Adam::shrink, 0.01, kFinite, kShrink)
      .all_forms("AdamW");

  adam_arguments(Optimizer<RowWiseAdam>(formulas::kRowWiseAdam), Per::Row)
      .report("grad", kDirection)
      .dense("RowWiseAdam")
      .sparse("RowWiseSparseAdam");

  adam_arguments(Optimizer<SmartDecayAdam>(formulas::kSmartDecayAdam))
      .state("last_seen", "For each row, the number of the step that last updated it.", Per::Row)
      .dense("SmartDecayAdam")
      .sparse("SmartDecaySparseAdam");

  Optimizer<DecayAdagrad>(formulas::kDecayAdagrad)
      .state("moment_1", kMean)
      .state("moment_2", kSquareSum)
      .with_iter()
      .arg("beta1", &DecayAdagrad::beta1, 0.9, kBelowOne, kBeta1)
      .arg("epsilon", &DecayAdagrad::epsilon, 1e-5, kNonNegative, kEpsilon)
      .arg("weight_decay", &DecayAdagrad::shrink, 0.0, kFinite, kShrink)
      .flag("bias_correction_first", &DecayAdagrad::correct_mean, true,
            "Corrects `moment_1` for starting at zero.")
      .ignore_arg("beta2")
      .all_forms("DecayAdagrad");
}

}  // namespace
}  // namespace opreg::optimizers
