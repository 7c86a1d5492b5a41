"""Each rule's options and states under PyTorch's names.

A class lists its options, with their defaults, in the order in which they follow `params`.
"""

import functools
from typing import Any, ClassVar

from opreg.optim.rules import rule_of
from opreg.torch._base import Group, Optimizer, Update


class SGD(Optimizer, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    """Gradient descent, with or without momentum.

        m  = momentum m + (1 - dampening) g, which is g at the first step
        p -= lr (nesterov ? g + momentum m : m)

    Sutskever et al. 2013, On the importance of initialization and momentum in deep learning.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        if not group["momentum"]:
            return Update("SGD", group["lr"], {})
        args = {"momentum": group["momentum"], "nesterov": group["nesterov"], "lr_inside": False}
        args["dampening"] = group["dampening"] if "momentum_buffer" in state else 0
        return Update("MomentumSGDUpdate", group["lr"], args, ("momentum_buffer",))


class Adadelta(Optimizer, lr=1.0, rho=0.9, eps=1e-6, weight_decay=0):
    """Scales the gradient by the RMS of earlier steps over that of gradients.

        v  = rho v + (1 - rho) g²
        s  = √((d + eps) / (v + eps)) g
        d  = rho d + (1 - rho) s²
        p -= lr s

    Zeiler 2012, ADADELTA: an adaptive learning rate method.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"decay": group["rho"], "epsilon": group["eps"]}
        return Update("Adadelta", group["lr"], args, ("square_avg", "acc_delta"))


class Adagrad(
    Optimizer, lr=1e-2, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10
):
    """Divides the gradient by the root of its summed squares.

        v += g², from initial_accumulator_value
        p -= lr / (1 + (t - 1) lr_decay) · g / (√v + eps)

    Duchi, Hazan and Singer 2011, Adaptive subgradient methods for online learning and stochastic
    optimization.
    """

    _rule = "Adagrad"

    def _update(self, group: Group, step: int, state: Group) -> Update:
        lr, start = group["lr"] / (1 + step * group["lr_decay"]), group["initial_accumulator_value"]
        return Update(self._rule, lr, {"epsilon": group["eps"]}, ("sum",), start)


class RowWiseAdagrad(Adagrad):
    """Adagrad with one number of state for each row.

        v += the row's mean of g²
        p -= lr / (1 + (t - 1) lr_decay) · g / (√v + eps)

    The rule is Caffe2's, after Duchi, Hazan and Singer 2011.
    """

    _rule = "RowWiseAdagrad"


class RMSprop(Optimizer, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0):
    """Divides the gradient by its running RMS.

        v  = alpha v + (1 - alpha) g²
        m  = momentum m + g / (√v + eps)
        p -= lr m

    Tieleman and Hinton 2012, Neural networks for machine learning, lecture 6.5.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"decay": group["alpha"], "epsilon": group["eps"], "momentum": group["momentum"]}
        args |= {"epsilon_inside": False, "lr_inside": False}
        keys = "square_avg", "momentum_buffer" if group["momentum"] else None
        return Update("RmsPropUpdate", group["lr"], args, keys)


_MOMENTS: Group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}


class _TwoMoments(Optimizer, **_MOMENTS, weight_decay=0):
    _rule: ClassVar = "Adam"
    _args: ClassVar[Group] = {}
    _keys: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def _update(self, group: Group, step: int, state: Group) -> Update:
        beta1, beta2 = group["betas"]
        args = {"beta1": beta1, "beta2": beta2, "epsilon": group["eps"], **self._args}
        return Update(self._rule, group["lr"], args, self._keys)


class Adam(_TwoMoments):
    """Steps by the gradient's mean over its RMS. `decoupled_weight_decay` makes it AdamW.

        b1, b2 = betas
        m  = b1 m + (1 - b1) g
        v  = b2 v + (1 - b2) g²
        s  = m / (1 - b1^t) / (√(v / (1 - b2^t)) + eps)
        p -= lr s

    Kingma and Ba 2015, Adam: a method for stochastic optimization.
    """

    _args: ClassVar = {"correct_epsilon": True}
    _keywords: ClassVar = {"decoupled_weight_decay": False}

    def _update(self, group: Group, step: int, state: Group) -> Update:
        update = super()._update(group, step, state)
        return update._replace(rule="AdamW") if group["decoupled_weight_decay"] else update


class AdamW(_TwoMoments, **_MOMENTS, weight_decay=1e-2):
    """Adam whose weight decay bypasses the moments.

        p -= lr (s + weight_decay p), where s is Adam's

    Loshchilov and Hutter 2019, Decoupled weight decay regularization.
    """

    _rule, _args = "AdamW", {"correct_epsilon": True}


class RAdam(Adam):
    """Adam with the variance of its first steps rectified.

        R  = 2 / (1 - b2) - 1
        r  = R - 2t b2^t / (1 - b2^t)
        p -= lr (r < 5 ? m / (1 - b1^t) : √((r-4)(r-2)R / ((R-4)(R-2)r)) s), with SparseAdam's s

    Liu et al. 2020, On the variance of the adaptive learning rate and beyond.
    """

    _args: ClassVar = {"enableRAdam": True}


class SparseAdam(_TwoMoments, **_MOMENTS, maximize=False):
    """Adam with `eps` added before the bias correction. It takes dense gradients too.

        s  = √(1 - b2^t) / (1 - b1^t) · m / (√v + eps), with Adam's m and v
        p -= lr s

    Kingma and Ba 2015, Adam: a method for stochastic optimization, section 2.
    """


class RowWiseAdam(_TwoMoments):
    """SparseAdam with one second moment for each row.

        v = b2 v + (1 - b2) · the row's mean of g²

    The rule is Caffe2's, after Kingma and Ba 2015.
    """

    _rule = "RowWiseAdam"


class SmartDecayAdam(_TwoMoments):
    """Adam without bias correction, in which a row makes up for the steps that it sat out.

        k  = the number of steps since the row's last update
        c  = (b1 + … + b1^(k-1)) m
        m  = b1^k m + (1 - b1) g
        v  = b2^k v + (1 - b2) g²
        p -= lr (c + m) / (√v + eps)

    The rule is Caffe2's, after Kingma and Ba 2015.
    """

    _rule, _keys = "SmartDecayAdam", (*_TwoMoments._keys, "last_seen")


class DecayAdagrad(Optimizer, lr=1e-2, beta=0.9, eps=1e-8, weight_decay=0):
    """Adagrad with Adam's first moment and AdamW's weight decay.

        m  = beta m + (1 - beta) g
        v += g²
        p -= lr (m / (1 - beta^t) / (√v + eps) + weight_decay p)

    The rule is Caffe2's, after Duchi, Hazan and Singer 2011.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"beta1": group["beta"], "epsilon": group["eps"]}
        return Update("DecayAdagrad", group["lr"], args, ("exp_avg", "sum"))


class Ftrl(Optimizer, lr=5e-3, beta=1.0, l1=1e-3, l2=1e-3, weight_decay=0):
    """FTRL-Proximal, whose `l1` term makes weights exactly zero. `lr` must stay above 0.

        z += g - (√(n + g²) - √n) / lr · p
        n += g²
        p  = |z| ≤ l1 ? 0 : (sign(z) l1 - z) / ((beta + √n) / lr + l2)

    McMahan et al. 2013, Ad click prediction: a view from the trenches.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"beta": group["beta"], "lambda1": group["l1"], "lambda2": group["l2"]}
        return Update("Ftrl", group["lr"], args, ("n_z",))


class Wngrad(Optimizer, lr=1.0, initial_value=100.0, eps=1e-9, weight_decay=0):
    """Gradient descent whose one rate for each tensor falls as its gradients' norms add up.

        p -= lr g / (b + eps)
        b += ‖g‖² / (b + eps), from initial_value

    Wu, Ward and Bottou 2018, WNGrad: learn the learning rate in gradient descent.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"epsilon": group["eps"]}
        return Update("Wngrad", group["lr"], args, ("b",), group["initial_value"])


class Storm(Optimizer, lr=0.1, momentum=10.0, beta=0.1, weight_decay=0):
    """Momentum whose rate and memory adapt to the gradients' norms.

        S += ‖g‖²
        r  = lr / ∛(beta + S)
        m  = g + (1 - momentum r²) (m - g)
        p -= r m

    Cutkosky and Orabona 2019, Momentum-based variance reduction in non-convex SGD.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"momentum": group["momentum"], "beta": group["beta"]}
        return Update("Storm", group["lr"], args, ("momentum_buffer", "grad_sq_sum"))


class Lars(Optimizer, lr=1.0, momentum=0.9, trust=1e-3, weight_decay=0, nesterov=False):
    """Momentum with a rate for each tensor that follows its norm over its gradient's.

        r  = min(trust / (‖g‖ / ‖p‖ + weight_decay), 1)
        m  = momentum m + lr r g
        p -= m

    You, Gitman and Ginsburg 2017, Large batch training of convolutional networks.
    """

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {name: group[name] for name in ("momentum", "trust", "nesterov")}
        return Update("LarsUpdate", group["lr"], args, ("momentum_buffer",))


def optimizer_for(rule: str) -> type[Optimizer]:
    """Return an optimizer class for a rule that a plug-in declares, such as "Lion".

    It takes `params`, `lr`, and the rule's own arguments, with their declared defaults. Its states
    have the names that the declaration gives them.
    """
    return _declared_class(rule_of(rule).name)


@functools.cache
def _declared_class(name: str) -> type[Optimizer]:
    rule = rule_of(name)

    class Declared(Optimizer, lr=1e-3, **rule.defaults, weight_decay=rule.weight_decay):
        __doc__ = rule.doc

        def __reduce__(self) -> tuple[Any, ...]:
            return _new_declared, (name,), self.__getstate__()

        def _update(self, group: Group, step: int, state: Group) -> Update:
            args = {key: group[key] for key in rule.defaults}
            return Update(name, group["lr"], args, tuple(rule.states))

    Declared.__name__ = Declared.__qualname__ = name
    return Declared


def _new_declared(name: str) -> Any:
    """Pickles name this function."""
    return object.__new__(_declared_class(name))
