"""The optimizers, with Caffe2's arguments, defaults and names for their state.

A class's fields are its arguments, in order. All also take the keywords of RuleOptimizer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import BlobReference, GradientSlice
from opreg.graph.net import Net
from opreg.train.optimizers.base import Optimizer
from opreg.train.optimizers.updates import RuleOptimizer, Update, master_of, refresh_half
from opreg.train.parameters import ParameterInfo

Aggregator = str | None

_MOMENTUM = {"moment": "_momentum"}
_MOMENTS = {"moment_1": "_first_moment", "moment_2": "_second_moment"}


def _own(optimizer: Optimizer, names: str) -> dict[str, Any]:
    """Return the options that have the same names as the operator's arguments."""
    return {name: getattr(optimizer, name) for name in names.split()}


def _refuse(optimizer: Optimizer, names: str) -> None:
    for name in names.split():
        if getattr(optimizer, name):
            raise Error(f"the optimizer option '{name}' is not supported")


def _rate_reports(optimizer: "AdagradOptimizer | WngradOptimizer", sparse: bool) -> dict[str, str]:
    count = 2 if optimizer.output_effective_lr_and_update else int(optimizer.output_effective_lr)
    return {} if sparse else {name: f"_{name}" for name in ["effective_lr", "update"][:count]}


class SgdOptimizer(RuleOptimizer):
    """Gradient descent. Note that momentum is Nesterov's by default."""

    base_learning_rate: float = 0.01
    policy: str = "fixed"
    momentum: float = 0.0
    nesterov: bool = True
    sparse_dedup_aggregator: Aggregator = "sum"
    lars: float | None = None

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        if not self.momentum:
            return Update("SGD")
        return Update("MomentumSGDUpdate", _own(self, "momentum nesterov"), _MOMENTUM)


class LarsOptimizer(RuleOptimizer):
    """Momentum with a rate for each parameter that follows its norm over its gradient's."""

    base_learning_rate: float = 0.1
    momentum: float = 0.9
    trust: float = 0.001
    nesterov: bool = False
    policy: str = "fixed"

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        return Update("LarsUpdate", _own(self, "momentum trust nesterov"), _MOMENTUM)


class AdagradOptimizer(RuleOptimizer):
    """Adagrad. `rowWise` keeps one number for each row of the parameters with sparse gradients.

    As in Caffe2, `weight_decay` leaves vectors alone, since those are biases as a rule.
    """

    alpha: float = 0.01
    epsilon: float = 1e-4
    decay: float = 1
    weight_decay: float = 0.0
    policy: str = "fixed"
    sparse_dedup_aggregator: Aggregator = "sum"
    rowWise: bool = False
    engine: str = ""
    lars: float | None = None
    output_effective_lr: bool = False
    output_effective_lr_and_update: bool = False
    pruning_options: Any = None
    swa_options: Any = None
    ema_options: Any = None
    weight_scale: Any = None
    counter_halflife: int = -1

    def _check_options(self) -> None:
        _refuse(self, "pruning_options swa_options ema_options weight_scale")
        if self.counter_halflife > 0 and not self.rowWise:
            raise Error("counter_halflife needs rowWise=True")
        if self.rowWise and self.decay != 1:
            raise Error(f"row-wise Adagrad has no decay, got {self.decay}")

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        args = _own(self, "epsilon")
        if info.shape is not None and len(info.shape) == 1:
            args["weight_decay"] = None
        if self.rowWise and sparse:
            args["counter_halflife"] = self.counter_halflife if self.counter_halflife > 0 else None
            return Update("RowWiseAdagrad", args, {"moment": "_avg_squared_sum"})
        args["decay"] = None if self.decay == 1 else self.decay
        return Update("Adagrad", args, {"moment": "_squared_sum"}, _rate_reports(self, sparse))

    def _more_state(
        self, init: Net, blobs: Mapping[str, BlobReference]
    ) -> dict[str, BlobReference]:
        if self.counter_halflife <= 0 or "indices" not in blobs:
            return {}
        param = blobs["param"]
        return {
            "counter": self._add_state(init, param, "_update_counter", "row", "float64"),
            "last_update": self._add_state(init, param, "_prev_update_iter", "row", "int64"),
        }

    def _after_update(self, net: Net, blobs: Mapping[str, BlobReference]) -> None:
        if "counter" in blobs:
            kept = [blobs["last_update"], blobs["counter"]]
            inputs = [*kept, blobs["indices"], blobs["iter"]]
            net.RowWiseCounter(inputs, kept, counter_halflife=self.counter_halflife)


class WngradOptimizer(RuleOptimizer):
    """Gradient descent whose one rate for each parameter falls as the gradient's norms add up."""

    alpha: float = 1.0
    epsilon: float = 1e-9
    policy: str = "fixed"
    sparse_dedup_aggregator: Aggregator = "sum"
    engine: str = ""
    moment_init: float = 100.0
    lars: float | None = None
    output_effective_lr: bool = False
    output_effective_lr_and_update: bool = False

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        args, reports = _own(self, "epsilon"), _rate_reports(self, sparse)
        return Update("Wngrad", args, {"seq_b": "_moment"}, reports, self.moment_init)


class StormOptimizer(RuleOptimizer):
    """Momentum whose rate and memory adapt to the gradient's norms."""

    lr: float = 0.1
    momentum: float = 10.0
    beta: float = 0.1
    grad_sq_init: float = 0.01
    policy: str = "fixed"
    sparse_dedup_aggregator: Aggregator = "sum"
    lars: float | None = None

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        return Update("Storm", _own(self, "momentum beta"), start=self.grad_sq_init)


class AdadeltaOptimizer(RuleOptimizer):
    """Adadelta. The paper's rule has `alpha` 1."""

    alpha: float = 0.01
    epsilon: float = 1e-4
    decay: float = 0.95
    policy: str = "fixed"
    sparse_dedup_aggregator: Aggregator = "sum"
    engine: str = ""

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        suffixes = {"moment": "_squared_moment", "moment_delta": "_squared_moment_update"}
        return Update("Adadelta", _own(self, "epsilon decay"), suffixes)


class FtrlOptimizer(RuleOptimizer):
    """FTRL-Proximal. Its rate `alpha` is fixed."""

    alpha: float = 0.01
    beta: float = 1e-4
    lambda1: float = 0
    lambda2: float = 0
    sparse_dedup_aggregator: Aggregator = "sum"
    engine: str = ""

    def _check_options(self) -> None:
        if self.engine == "SIMD":  # Caffe2's SIMD engine is what the default one is here.
            self.engine = ""

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        return Update("Ftrl", _own(self, "alpha beta lambda1 lambda2"), {"n_z": "_ftrl_nz"})


@dataclass(eq=False)
class GFtrlOptimizer(Optimizer):
    """FTRL with a group penalty, for dense gradients. As in Caffe2, the last two are unused."""

    alpha: float = 0.01
    beta: float = 1e-4
    lambda1: float = 0
    lambda2: float = 0
    sparse_dedup_aggregator: Aggregator = None
    engine: str = ""

    def __post_init__(self) -> None:
        super().__init__()

    def scale_learning_rate(self, scale: float) -> None:
        self.alpha *= scale

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, grad = master_of(param_info), param_info.grad
        if isinstance(grad, GradientSlice):
            raise Error(f"GFtrl cannot update '{param}', whose gradient is sparse")
        self._refuse_multiplier()
        if self.alpha != 0:
            n_z = self._add_state(param_init_net, param, "_gftrl_nz", "pair", "float32")
            args = _own(self, "alpha beta lambda1 lambda2")
            if param != param_info.blob:  # The gradient is that of the half copy.
                grad = net.CastLike([grad, param], net.NextBlob(f"{param}_grad"))
            net.GFtrl([param, n_z, grad], [param, n_z], widen_state=1, **args)
            refresh_half(net, param_info)


class AdamOptimizer(RuleOptimizer):
    """Adam. `rowWise` and `use_smart_decay` apply to the parameters with sparse gradients."""

    alpha: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    policy: str = "fixed"
    use_lr_adaption: bool = False
    lr_alpha: float = 0.01
    normalized_lr_adaption: bool = True
    sparse_dedup_aggregator: Aggregator = "sum"
    rowWise: bool = False
    engine: str = ""
    enableRAdam: bool = False
    use_smart_decay: bool = False

    def _check_options(self) -> None:
        variants = self.rowWise + self.enableRAdam + self.use_smart_decay
        if variants > 1 or (self.use_smart_decay and self.use_lr_adaption):
            raise Error(
                "rowWise, enableRAdam and use_smart_decay exclude each other, "
                "and the last also excludes use_lr_adaption"
            )

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        rule, args, suffixes = "Adam", _own(self, "beta1 beta2 epsilon"), _MOMENTS
        args["enableRAdam"] = self.enableRAdam or None
        if sparse and self.rowWise:
            rule, suffixes = "RowWiseAdam", _MOMENTS | {"moment_2": "_avg_second_moment"}
        if sparse and self.use_smart_decay:
            rule = "SmartDecayAdam"
        reports = {"grad": "_effective_grad"} if self.use_lr_adaption else {}
        return Update(rule, args, suffixes, reports)

    def _after_update(self, net: Net, blobs: Mapping[str, BlobReference]) -> None:
        if self.use_lr_adaption:
            net.LearningRateAdaption(
                [blobs["lr"], blobs["grad"], blobs["output_grad"]],
                blobs["lr"],
                lr_alpha=self.lr_alpha,
                normalized_lr_adaption=self.normalized_lr_adaption,
            )


class AdamWOptimizer(RuleOptimizer):
    """Adam whose weight decay shrinks the parameter directly, bypassing the moments."""

    alpha: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    policy: str = "fixed"

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        return Update("AdamW", _own(self, "beta1 beta2 epsilon weight_decay"), _MOMENTS)


class DecayAdagradOptimizer(RuleOptimizer):
    """Adagrad with Adam's first moment and AdamW's weight decay. `beta2` has no effect."""

    alpha: float = 0.01
    beta1: float = 0.0
    beta2: float = 0.999
    epsilon: float = 0.1
    weight_decay: float = 0.0
    ema_options: Any = None
    bias_correction_first: bool = True
    policy: str = "fixed"
    engine: str = ""

    def _check_options(self) -> None:
        _refuse(self, "ema_options")

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        # Caffe2's checkpoints have this misspelt name.
        suffixes = _MOMENTS | {"moment_1": "_first_mo1ment"}
        return Update("DecayAdagrad", _own(self, "beta1 epsilon bias_correction_first"), suffixes)


class RmsPropOptimizer(RuleOptimizer):
    """RMSProp, with momentum."""

    alpha: float = 0.01
    decay: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-5
    policy: str = "fixed"
    engine: str = ""

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        return Update("RmsPropUpdate", _own(self, "decay momentum epsilon"), _MOMENTUM)
