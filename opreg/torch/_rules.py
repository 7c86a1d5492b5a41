"""Each rule's arguments and states under PyTorch's names, and their operators."""

from typing import Any, ClassVar

import torch

from opreg.torch._optimizer import Group, Optimizer, Params, State, Update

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
        super().__init__(
            params,
            options,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def _update(self, group: Group, step: int) -> Update:
        if not group["momentum"]:
            return Update("SGD", "SparseSGD", -group["lr"], {}, {})
        args = {"momentum": group["momentum"], "nesterov": group["nesterov"], "lr_inside": False}
        args["dampening"] = group["dampening"] if step else 0
        states = {"moment": State("momentum_buffer")}
        return Update("MomentumSGDUpdate", "SparseMomentumSGDUpdate", group["lr"], states, args)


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

    def _update(self, group: Group, step: int) -> Update:
        states = {"moment": State("square_avg"), "moment_delta": State("acc_delta")}
        args = {"decay": group["rho"], "epsilon": group["eps"]}
        return Update("Adadelta", "SparseAdadelta", -group["lr"], states, args)


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    _operators, _per = ("Adagrad", "SparseAdagrad"), "element"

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

    def _update(self, group: Group, step: int) -> Update:
        lr = -group["lr"] / (1 + step * group["lr_decay"])
        states = {"moment": State("sum", self._per, group["initial_accumulator_value"])}
        return Update(*self._operators, lr, states, {"epsilon": group["eps"]})


class RowWiseAdagrad(Adagrad):
    """Adagrad with one number of state for each row."""

    _operators, _per = ("RowWiseAdagrad", "RowWiseSparseAdagrad"), "row"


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

    def _update(self, group: Group, step: int) -> Update:
        states = {"mean_squares": State("square_avg"), "moment": State("momentum_buffer")}
        args = {"decay": group["alpha"], "epsilon": group["eps"], "momentum": group["momentum"]}
        args |= {"epsilon_inside": False, "lr_inside": False}
        return Update("RmsPropUpdate", "SparseRmsProp", -group["lr"], states, args)


class _TwoMoments(Optimizer):
    _operators: ClassVar[tuple[str, str]]
    _args: ClassVar[Group] = {}
    _states: ClassVar = {"moment_1": State("exp_avg"), "moment_2": State("exp_avg_sq")}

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

    def _update(self, group: Group, step: int) -> Update:
        beta1, beta2 = map(float, group["betas"])
        args = {"beta1": beta1, "beta2": beta2, "epsilon": group["eps"], **self._args}
        return Update(*self._operators, -group["lr"], self._states, args)


class Adam(_TwoMoments):
    """As `torch.optim.Adam`, without `amsgrad`."""

    _operators, _args = ("Adam", "SparseAdam"), {"correct_epsilon": True}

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
        super().__init__(params, lr, betas, eps, weight_decay, **options)
        self.defaults["decoupled_weight_decay"] = decoupled_weight_decay
        for group in self.param_groups:
            group.setdefault("decoupled_weight_decay", decoupled_weight_decay)

    def _update(self, group: Group, step: int) -> Update:
        update = super()._update(group, step)
        if group["decoupled_weight_decay"]:
            return update._replace(dense="AdamW", sparse="SparseAdamW")
        return update


class AdamW(_TwoMoments):
    """As `torch.optim.AdamW`, without `amsgrad`."""

    _operators, _args = ("AdamW", "SparseAdamW"), {"correct_epsilon": True}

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


class RowWiseAdam(_TwoMoments):
    """Adam with one second moment for each row."""

    _operators = ("RowWiseAdam", "RowWiseSparseAdam")
    _states: ClassVar = _TwoMoments._states | {"moment_2": State("exp_avg_sq", "row")}


class SmartDecayAdam(_TwoMoments):
    """Adam without bias correction, in which a row makes up for the steps that it sat out."""

    _operators = ("SmartDecayAdam", "SmartDecaySparseAdam")
    _states: ClassVar = _TwoMoments._states | {
        "last_seen": State("last_seen", "row", dtype=torch.int64)
    }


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

    def _update(self, group: Group, step: int) -> Update:
        states = {"moment_1": State("exp_avg"), "moment_2": State("sum")}
        args = {"beta1": group["beta"], "epsilon": group["eps"]}
        return Update("DecayAdagrad", "SparseDecayAdagrad", -group["lr"], states, args)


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

    def _update(self, group: Group, step: int) -> Update:
        args = {"beta": group["beta"], "lambda1": group["l1"], "lambda2": group["l2"]}
        return Update("Ftrl", "SparseFtrl", group["lr"], {"n_z": State("n_z", "pair")}, args)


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

    def _update(self, group: Group, step: int) -> Update:
        states = {"seq_b": State("b", "tensor", group["initial_value"], torch.float32)}
        return Update("Wngrad", "SparseWngrad", -group["lr"], states, {"epsilon": group["eps"]})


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

    def _update(self, group: Group, step: int) -> Update:
        total = State("grad_sq_sum", "tensor", dtype=torch.float32)
        states = {"moment": State("momentum_buffer"), "grad_sq_sum": total}
        args = {"momentum": group["momentum"], "beta": group["beta"]}
        return Update("Storm", "SparseStorm", -group["lr"], states, args)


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

    def _update(self, group: Group, step: int) -> Update:
        args = {name: group[name] for name in ("momentum", "trust", "nesterov")}
        states = {"moment": State("momentum_buffer")}
        return Update("LarsUpdate", "SparseLars", -group["lr"], states, args)
