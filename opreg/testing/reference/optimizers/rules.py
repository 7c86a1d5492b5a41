"""The update rules, each for one row."""

from typing import Any

import numpy as np

from opreg.testing.reference.optimizers.forms import Ranges, Values, update_rule

FLAG = [1, 0]
EPSILON: Ranges = {"epsilon": (1e-3, 0.5)}
BETAS: Ranges = {"beta1": (0, 0.95), "beta2": (0.9, 0.99), **EPSILON}
MOMENTS = {"moment_1": "signed", "moment_2": "squares"}


def average(old: Any, new: Any, decay: float) -> Any:
    return decay * old + (1 - decay) * new


@update_rule("SGD", {}, {})
def sgd(v: Values) -> None:
    v.param += v.lr * v.grad


@update_rule(
    "MomentumSGDUpdate",
    {"moment": "signed"},
    {"momentum": (0.5, 1), "dampening": (0, 0.5), "nesterov": FLAG, "lr_inside": FLAG},
    without_param=("MomentumSGD",),
)
def momentum(v: Values) -> None:
    old = v.moment
    v.moment = v.momentum * old + (v.lr if v.lr_inside else 1) * (1 - v.dampening) * v.grad
    ahead = v.moment + v.momentum * (v.moment - old) if v.nesterov else v.moment
    v.step = ahead if v.lr_inside else v.lr * ahead
    v.param -= v.step


@update_rule(
    "LarsUpdate",
    {"moment": "signed"},
    {"momentum": (0, 1), "trust": (0.1, 2), "offset": (0, 1), "lr_min": (0, 0.3), "nesterov": FLAG},
)
def lars(v: Values) -> None:
    rate = v.trust / (np.sqrt(v.norms.grad / v.norms.param) + v.weight_decay + v.offset)
    step = v.lr * np.clip(rate if v.norms.param else 1, v.lr_min, v.lr_max) * v.grad
    v.moment = v.momentum * v.moment + step
    v.param += v.momentum * v.moment + step if v.nesterov else v.moment


@update_rule("Wngrad", {"seq_b": "scalar"}, EPSILON)
def wngrad(v: Values) -> None:
    v.effective_lr = v.lr / (v.seq_b + v.epsilon)
    v.seq_b += v.norms.decayed_grad / (v.seq_b + (0 if v.sparse else v.epsilon))
    v.update = v.effective_lr * v.grad
    v.param += v.update


@update_rule(
    "Storm",
    {"moment": "signed", "grad_sq_sum": "scalar"},
    {"momentum": (1, 20), "beta": (0.1, 2)},
)
def storm(v: Values) -> None:
    v.grad_sq_sum += v.norms.decayed_grad
    rate = v.lr / np.cbrt(v.beta + v.grad_sq_sum)
    v.moment = average(v.moment, v.grad, 1 - v.momentum * rate**2)
    v.param += rate * v.moment


@update_rule(
    "Adadelta",
    {"moment": "squares", "moment_delta": "squares"},
    {"decay": (0.1, 0.99), **EPSILON},
)
def adadelta(v: Values) -> None:
    v.moment = average(v.moment, v.grad**2, v.decay)
    step = np.sqrt(v.moment_delta + v.epsilon) / np.sqrt(v.moment + v.epsilon) * v.grad
    v.moment_delta = average(v.moment_delta, step**2, v.decay)
    v.param += v.lr * step


@update_rule("Adagrad", {"moment": "squares"}, {"decay": (0.5, 1), **EPSILON})
def adagrad(v: Values) -> None:
    v.moment = v.decay * v.moment + v.grad**2
    v.effective_lr = v.lr / (np.sqrt(v.moment) + v.epsilon)
    v.update = v.effective_lr * v.grad
    v.param += v.update


@update_rule("RowWiseAdagrad", {"moment": "row"}, {"counter_halflife": [3], **EPSILON})
def row_wise_adagrad(v: Values) -> None:
    v.moment += np.mean(v.grad**2)
    v.param += v.lr * v.grad / (np.sqrt(v.moment) + v.epsilon)


@update_rule(
    "RmsPropUpdate",
    {"mean_squares": "squares", "moment": "signed"},
    {"decay": (0.5, 1), "momentum": (0, 1), "epsilon_inside": FLAG, "lr_inside": FLAG, **EPSILON},
    without_param=("RmsProp",),
)
def rms_prop(v: Values) -> None:
    squares = v.mean_squares = average(v.mean_squares, v.grad**2, v.decay)
    root = np.sqrt(squares + v.epsilon) if v.epsilon_inside else np.sqrt(squares) + v.epsilon
    v.moment = v.momentum * v.moment + (v.lr if v.lr_inside else 1) * v.grad / root
    v.step = v.moment if v.lr_inside else v.lr * v.moment
    v.param += v.step


@update_rule(
    "Ftrl",
    {"n_z": "pairs"},
    {"alpha": (0.05, 1), "beta": (0.1, 1), "lambda1": (0, 1), "lambda2": (0, 1)},
)
def ftrl(v: Values) -> None:
    n = v.n_z[..., 0] + v.grad**2
    z = v.n_z[..., 1] + v.grad - (np.sqrt(n) - np.sqrt(v.n_z[..., 0])) / v.alpha * v.param
    shrunk = np.sign(z) * np.maximum(np.abs(z) - v.lambda1, 0)
    v.param = -shrunk / ((v.beta + np.sqrt(n)) / v.alpha + v.lambda2)
    v.n_z = np.stack([n, z], -1)


def adam_direction(v: Values, squares: Any, rectify: bool, correct_epsilon: bool) -> Any:
    v.moment_1 = average(v.moment_1, v.grad, v.beta1)
    v.moment_2 = average(v.moment_2, squares, v.beta2)
    mean, filled = v.moment_1 / (1 - v.beta1**v.t), 1 - v.beta2**v.t
    epsilon = v.epsilon if correct_epsilon else v.epsilon / np.sqrt(filled)
    direction = mean / (np.sqrt(v.moment_2 / filled) + epsilon)
    if not rectify:
        return direction
    limit = 2 / (1 - v.beta2) - 1
    rho = limit - 2 * v.t * v.beta2**v.t / filled
    if rho < 5:
        return mean
    return direction * np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))


ADAM: Ranges = {"enableRAdam": FLAG, "correct_epsilon": FLAG, **BETAS}


@update_rule("Adam", MOMENTS, ADAM)
def adam(v: Values) -> None:
    v.step = adam_direction(v, v.grad**2, v.enableRAdam, v.correct_epsilon)
    v.param += v.lr * v.step


@update_rule("AdamW", MOMENTS, ADAM, decoupled=True)
def adam_w(v: Values) -> None:
    v.param *= 1 + v.lr * v.weight_decay
    adam(v)


@update_rule("RowWiseAdam", {"moment_1": "signed", "moment_2": "row"}, BETAS)
def row_wise_adam(v: Values) -> None:
    v.step = adam_direction(v, np.mean(v.grad**2), False, False)
    v.param += v.lr * v.step


@update_rule("SmartDecayAdam", {**MOMENTS, "last_seen": "steps"}, BETAS)
def smart_decay_adam(v: Values) -> None:
    gap, v.last_seen = max(v.t - v.last_seen, 0), v.t
    coasted = sum(v.beta1**k * v.moment_1 for k in range(1, gap))
    v.moment_1 = v.beta1**gap * v.moment_1 + (1 - v.beta1) * v.grad
    v.moment_2 = v.beta2**gap * v.moment_2 + (1 - v.beta2) * v.grad**2
    v.param += v.lr * (coasted + v.moment_1) / (np.sqrt(v.moment_2) + v.epsilon)


@update_rule(
    "DecayAdagrad",
    MOMENTS,
    {"bias_correction_first": FLAG, **BETAS},
    decoupled=True,
)
def decay_adagrad(v: Values) -> None:
    v.moment_1 = average(v.moment_1, v.grad, v.beta1)
    v.moment_2 += v.grad**2
    mean = v.moment_1 / (1 - v.beta1**v.t) if v.bias_correction_first else v.moment_1
    v.param += v.lr * (mean / (np.sqrt(v.moment_2) + v.epsilon) + v.weight_decay * v.param)
