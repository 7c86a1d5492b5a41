// The update rules. `lr` is added, so descent passes it negative, except where a rule says not.
#pragma once

#include "kernels/optimizers/batch.h"

namespace opreg::optimizers {

struct Sgd : Rule<0> {
  template <class V>
  OPREG_INLINE Reports<V> update(V& param, V grad) const {
    param += lr * grad;
    return {lr * grad};
  }
};
OPREG_DECLARE_RULE(Sgd);

// Wu, Ward and Bottou 2018.
struct Wngrad : Sgd {
  float epsilon;

  void begin_step(Step& step) {
    step.report = lr /= step.state + epsilon;
    // Caffe2's sparse form leaves epsilon out here.
    step.state += step.decayed_grad_squares / (step.state + (step.sparse ? 0 : epsilon));
  }
};

// Polyak 1964; Sutskever et al. 2013. The step is subtracted.
struct Momentum : Rule<1> {
  float momentum, dampening;
  bool nesterov, lr_inside;
  float grad_gain, step_gain;

  void begin_step(Step&) {
    grad_gain = (1 - dampening) * (lr_inside ? lr : 1);
    step_gain = lr_inside ? 1 : lr;
  }

  template <class V>
  OPREG_INLINE Reports<V> update(V& param, V& moment, V grad) const {
    moment = momentum * moment + grad_gain * grad;
    const V step = step_gain * (nesterov ? momentum * moment + grad_gain * grad : moment);
    param -= step;
    return {step};
  }
};
OPREG_DECLARE_RULE(Momentum);

// You, Gitman and Ginsburg 2017: the factor by which a layer's learning rate is multiplied.
struct LayerRate {
  double trust, damping, least, most;

  double operator()(double param_squares, double grad_squares) const {
    const double ratio = __builtin_sqrt(grad_squares / param_squares);
    const double rate = param_squares == 0 ? 1 : trust / (ratio + damping);
    return __builtin_fmax(__builtin_fmin(rate, most), least);
  }
};

struct Lars : Momentum {
  float trust, offset, lr_min, lr_max;

  void begin_step(Step& step) {
    const LayerRate rate = {trust, step.weight_decay + offset, lr_min, lr_max};
    grad_gain = static_cast<float>(lr * rate(step.param_squares, step.grad_squares));
    step_gain = -1;
  }
};

// Duchi, Hazan and Singer 2011.
struct Adagrad : Rule<1> {
  float decay, epsilon;

  template <class V>
  OPREG_INLINE Reports<V> update(V& param, V& grad_sq, V grad) const {
    grad_sq = decay * grad_sq + grad * grad;
    const V rate = lr / (sqrt(grad_sq) + epsilon);
    param += rate * grad;
    return {rate, rate * grad};
  }
};
OPREG_DECLARE_RULE(Adagrad);

struct RowWiseAdagrad : Rule<0> {
  using RowState = float;
  float epsilon;

  OPREG_INLINE Sgd for_row(float& grad_sq, float mean_square) const {
    grad_sq += mean_square;
    return {{lr / (sqrt(grad_sq) + epsilon)}};
  }
};
OPREG_DECLARE_RULE(RowWiseAdagrad);

// Zeiler 2012.
struct Adadelta : Rule<2> {
  float decay, epsilon;

  template <class V>
  OPREG_INLINE void update(V& param, V& grad_sq, V& step_sq, V grad) const {
    grad_sq = moving_average(grad_sq, grad * grad, decay);
    const V step = sqrt((step_sq + epsilon) / (grad_sq + epsilon)) * grad;
    step_sq = moving_average(step_sq, step * step, decay);
    param += lr * step;
  }
};
OPREG_DECLARE_RULE(Adadelta);

// Tieleman and Hinton 2012.
struct RmsProp : Rule<2> {
  float decay, momentum, epsilon;
  bool epsilon_inside, lr_inside;

  template <class V>
  OPREG_INLINE Reports<V> update(V& param, V& grad_sq, V& moment, V grad) const {
    grad_sq = moving_average(grad_sq, grad * grad, decay);
    const V root = sqrt(grad_sq + (epsilon_inside ? epsilon : 0)) + (epsilon_inside ? 0 : epsilon);
    moment = momentum * moment + (lr_inside ? lr : 1) * grad / root;
    const V step = (lr_inside ? 1 : lr) * moment;
    param += step;
    return {step};
  }
};
OPREG_DECLARE_RULE(RmsProp);

// Kingma and Ba 2015; rectified as in Liu et al. 2020; with `shrink`, Loshchilov and Hutter 2019.
struct Adam : Rule<2> {
  float beta1, beta2, epsilon, shrink;
  bool rectify, correct_epsilon;
  float square_gain, correction;
  bool plain_momentum;

  void begin_step(Step& step) {
    const double faded = power(beta2, step.number), root = __builtin_sqrt(1 - faded);
    double gain = root;
    if (rectify) {
      const double limit = 2 / (1.0 - beta2) - 1;
      const double length = limit - 2 * static_cast<double>(step.number) * faded / (1 - faded);
      const auto spread = [](double n) { return (n - 4) * (n - 2) / n; };
      plain_momentum = length < 5;  // Too few samples yet for a variance.
      gain = plain_momentum ? 1 : root * __builtin_sqrt(spread(length) / spread(limit));
    }
    if (correct_epsilon) epsilon *= root;
    correction = static_cast<float>(gain / (1 - power(beta1, step.number)));
    square_gain = 1 - beta2;
  }

  template <class V>
  OPREG_INLINE Reports<V> update(V& param, V& mean, V& grad_sq, V grad) const {
    mean = moving_average(mean, grad, beta1);
    grad_sq = beta2 * grad_sq + square_gain * grad * grad;
    V step = correction * mean;
    if (!plain_momentum) step /= sqrt(grad_sq) + epsilon;
    param += lr * (step + shrink * param);
    return {step};
  }
};
OPREG_DECLARE_RULE(Adam);

// AdamW whose second moment never forgets.
struct DecayAdagrad : Adam {
  bool correct_mean;

  void begin_step(Step& step) {
    beta2 = square_gain = 1;
    correction = correct_mean ? static_cast<float>(1 / (1 - power(beta1, step.number))) : 1;
  }
};

struct RowWiseAdam : Rule<1> {
  using RowState = float;
  float beta1, beta2, epsilon, correction;

  struct Row {
    float lr, beta1, gain;

    template <class V>
    OPREG_INLINE Reports<V> update(V& param, V& mean, V grad) const {
      mean = moving_average(mean, grad, beta1);
      param += lr * (gain * mean);
      return {gain * mean};
    }
  };

  void begin_step(Step& step) {
    correction = static_cast<float>(__builtin_sqrt(1 - power(beta2, step.number)) /
                                    (1 - power(beta1, step.number)));
  }

  OPREG_INLINE Row for_row(float& grad_sq, float mean_square) const {
    grad_sq = moving_average(grad_sq, mean_square, beta2);
    return {lr, beta1, correction / (sqrt(grad_sq) + epsilon)};
  }
};
OPREG_DECLARE_RULE(RowWiseAdam);

// Adam without bias correction, in which a row makes up for the steps that it sat out.
struct SmartDecayAdam : Rule<2> {
  using RowState = int64_t;
  float beta1, beta2, epsilon;
  int64_t now;

  struct Row {
    float lr, beta1, beta2, epsilon, fade1, fade2, missed;

    template <class V>
    OPREG_INLINE void update(V& param, V& mean, V& grad_sq, V grad) const {
      const V coasted = missed * mean;
      mean = fade1 * mean + (1 - beta1) * grad;
      grad_sq = fade2 * grad_sq + (1 - beta2) * grad * grad;
      param += lr * (coasted + mean) / (sqrt(grad_sq) + epsilon);
    }
  };

  void begin_step(Step& step) { now = step.number; }

  OPREG_INLINE Row for_row(int64_t& last_seen, float) const {
    // A row that comes twice in one step decays once.
    const uint64_t gap = last_seen < now ? uint64_t(now) - uint64_t(last_seen) : 0;
    last_seen = now;
    const double fade1 = power(beta1, gap), missed = gap > 1 ? (beta1 - fade1) / (1 - beta1) : 0;
    return {lr, beta1, beta2, epsilon, float(fade1), float(power(beta2, gap)), float(missed)};
  }
};
OPREG_DECLARE_RULE(SmartDecayAdam);

// McMahan et al. 2013. `lr` is the paper's alpha, and positive.
struct Ftrl : Rule<2> {
  static constexpr bool kPaired = true;
  float beta, lambda1, lambda2, inverse_lr;

  void begin_step(Step&) { inverse_lr = 1 / lr; }

  template <class V>
  OPREG_INLINE void update(V& param, V& n, V& z, V grad) const {
    const V before = sqrt(n);
    n += grad * grad;
    const V root = sqrt(n);
    z += grad - (root - before) * inverse_lr * param;
    const V solution = (sign(z) * lambda1 - z) / ((beta + root) * inverse_lr + lambda2);
    param = abs(z) <= lambda1 ? V{} : solution;
  }
};
OPREG_DECLARE_RULE(Ftrl);

// Cutkosky and Orabona 2019, with one gradient per step.
struct Storm : Rule<1> {
  float momentum, beta, keep;

  void begin_step(Step& step) {
    step.state += step.decayed_grad_squares;
    lr /= __builtin_cbrtf(beta + step.state);
    keep = 1 - momentum * lr * lr;
  }

  template <class V>
  OPREG_INLINE void update(V& param, V& moment, V grad) const {
    moment = grad + keep * (moment - grad);
    param += lr * moment;
  }
};
OPREG_DECLARE_RULE(Storm);

}  // namespace opreg::optimizers
