"""Each rule's arguments and states under PyTorch's names, and the rules that they run."""

import functools
from typing import Any, ClassVar

from opreg.optim.rules import rule_of
from opreg.torch._base import Group, Optimizer, Params, Update

_Betas = tuple[float, float]


class SGD(Optimizer):
    """Gradient descent, with or without momentum. As `torch.optim.SGD`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum and no dampening")
        super().__init__(
            params,
            options,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def _update(self, group: Group, step: int, state: Group) -> Update:
        if not group["momentum"]:
            return Update("SGD", group["lr"], {})
        args = {"momentum": group["momentum"], "nesterov": group["nesterov"], "lr_inside": False}
        args["dampening"] = group["dampening"] if "momentum_buffer" in state else 0
        return Update("MomentumSGDUpdate", group["lr"], args, ("momentum_buffer",))


class Adadelta(Optimizer):
    """As `torch.optim.Adadelta`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, options, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"decay": group["rho"], "epsilon": group["eps"]}
        return Update("Adadelta", group["lr"], args, ("square_avg", "acc_delta"))


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    _rule = "Adagrad"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def _update(self, group: Group, step: int, state: Group) -> Update:
        lr, start = group["lr"] / (1 + step * group["lr_decay"]), group["initial_accumulator_value"]
        return Update(self._rule, lr, {"epsilon": group["eps"]}, ("sum",), start)


class RowWiseAdagrad(Adagrad):
    """Adagrad with one number of state for each row."""

    _rule = "RowWiseAdagrad"


class RMSprop(Optimizer):
    """As `torch.optim.RMSprop`, without `centered`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
        )

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"decay": group["alpha"], "epsilon": group["eps"], "momentum": group["momentum"]}
        args |= {"epsilon_inside": False, "lr_inside": False}
        keys = "square_avg", "momentum_buffer" if group["momentum"] else None
        return Update("RmsPropUpdate", group["lr"], args, keys)


class _TwoMoments(Optimizer):
    _rule: ClassVar[str]
    _args: ClassVar[Group] = {}
    _keys: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _update(self, group: Group, step: int, state: Group) -> Update:
        beta1, beta2 = group["betas"]
        args = {"beta1": beta1, "beta2": beta2, "epsilon": group["eps"], **self._args}
        return Update(self._rule, group["lr"], args, self._keys)


class Adam(_TwoMoments):
    """As `torch.optim.Adam`, without `amsgrad`."""

    _rule, _args = "Adam", {"correct_epsilon": True}

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        own = {"betas": betas, "eps": eps, "decoupled_weight_decay": decoupled_weight_decay}
        Optimizer.__init__(self, params, options, lr=lr, weight_decay=weight_decay, **own)

    def _update(self, group: Group, step: int, state: Group) -> Update:
        update = super()._update(group, step, state)
        return update._replace(rule="AdamW") if group["decoupled_weight_decay"] else update


class AdamW(_TwoMoments):
    """As `torch.optim.AdamW`, without `amsgrad`."""

    _rule, _args = "AdamW", {"correct_epsilon": True}

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, **options)


class RAdam(Adam):
    """As `torch.optim.RAdam`."""

    _args: ClassVar = {"enableRAdam": True}


class SparseAdam(_TwoMoments):
    """As `torch.optim.SparseAdam`, whose `eps` is added before the bias correction.

    It takes dense gradients too.
    """

    _rule = "Adam"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, maximize=maximize, **options)


class RowWiseAdam(_TwoMoments):
    """Adam with one second moment for each row."""

    _rule = "RowWiseAdam"


class SmartDecayAdam(_TwoMoments):
    """Adam without bias correction, in which a row makes up for the steps that it sat out."""

    _rule, _keys = "SmartDecayAdam", (*_TwoMoments._keys, "last_seen")


class DecayAdagrad(Optimizer):
    """Adagrad with Adam's first moment and AdamW's weight decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta: float = 0.9,
        eps: float = 1e-8,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, options, lr=lr, beta=beta, eps=eps, weight_decay=weight_decay)

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"beta1": group["beta"], "epsilon": group["eps"]}
        return Update("DecayAdagrad", group["lr"], args, ("exp_avg", "sum"))


class Ftrl(Optimizer):
    """FTRL-Proximal, whose `l1` term makes weights exactly zero. `lr` must stay above 0."""

    def __init__(
        self,
        params: Params,
        lr: float = 5e-3,
        beta: float = 1.0,
        l1: float = 1e-3,
        l2: float = 1e-3,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, options, lr=lr, beta=beta, l1=l1, l2=l2, weight_decay=weight_decay)

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"beta": group["beta"], "lambda1": group["l1"], "lambda2": group["l2"]}
        return Update("Ftrl", group["lr"], args, ("n_z",))


class Wngrad(Optimizer):
    """Gradient descent whose one rate for each tensor falls as its gradients' norms add up."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        initial_value: float = 100.0,
        eps: float = 1e-9,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            params, options, lr=lr, initial_value=initial_value, eps=eps, weight_decay=weight_decay
        )

    def _update(self, group: Group, step: int, state: Group) -> Update:
        return Update(
            "Wngrad", group["lr"], {"epsilon": group["eps"]}, ("b",), group["initial_value"]
        )


class Storm(Optimizer):
    """Momentum whose rate and memory adapt to the gradients' norms."""

    def __init__(
        self,
        params: Params,
        lr: float = 0.1,
        momentum: float = 10.0,
        beta: float = 0.1,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            params, options, lr=lr, momentum=momentum, beta=beta, weight_decay=weight_decay
        )

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {"momentum": group["momentum"], "beta": group["beta"]}
        return Update("Storm", group["lr"], args, ("momentum_buffer", "grad_sq_sum"))


class Lars(Optimizer):
    """Momentum with a rate for each tensor that follows its norm over its gradient's."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        momentum: float = 0.9,
        trust: float = 1e-3,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            momentum=momentum,
            trust=trust,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def _update(self, group: Group, step: int, state: Group) -> Update:
        args = {name: group[name] for name in ("momentum", "trust", "nesterov")}
        return Update("LarsUpdate", group["lr"], args, ("momentum_buffer",))


def optimizer_for(rule: str) -> type[Optimizer]:
    """Return an optimizer class for a rule that a plug-in declares, such as "Lion".

    It takes `params`, `lr`, and the rule's own arguments by keyword, with their declared defaults.
    Its states have the names that the declaration gives them.
    """
    return _declared_class(rule_of(rule).name)


@functools.cache
def _declared_class(name: str) -> type[Optimizer]:
    rule = rule_of(name)

    class Declared(Optimizer):
        __doc__ = rule.doc

        def __init__(self, params: Params, lr: float = 1e-3, **options: Any) -> None:
            own = {**rule.defaults, "weight_decay": rule.weight_decay}
            own |= {key: options.pop(key) for key in own if key in options}
            super().__init__(params, options, lr=lr, **own)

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
