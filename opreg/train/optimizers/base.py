"""The base classes of the optimizers, which add update operators to a net."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, GradientSlice
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.graph.schema import schema_of
from opreg.graph.tensors import data_type_of
from opreg.train.optimizers.clipping import take_pooled_gradient, unscaled
from opreg.train.parameters import Gradient, ParameterInfo

ITERATION = "optimizer_iteration"

_instances: Counter[str] = Counter()


def reset_optimizer_instance_count() -> None:
    """Number optimizers from 0 again, so that a rebuilt model gets the same blob names."""
    _instances.clear()


class AuxOptimizerParams(NamedTuple):
    """The blobs that a checkpoint needs besides the parameters: of one parameter, or of all."""

    local: list[BlobReference]
    shared: list[BlobReference]


def _writes(net: Net, blob: BlobReference) -> bool:
    return net.BlobIsDefined(blob) and not net.is_external_input(blob)


class Optimizer:
    """Call one with a parameter to add its update to a net. Subclasses define `_run`."""

    _divides_by_loss_scale: ClassVar[bool] = False  # If not, `_run` gets unscaled gradients.

    def __init__(self) -> None:
        self._aux_params = AuxOptimizerParams([], [])
        self._instance_num = _instances[type(self).__name__]
        _instances[type(self).__name__] += 1
        self._lr_multiplier: Blob | None = None
        self._multiplier_of_build: Blob | None = None

    def __call__(
        self,
        net: Net,
        param_init_net: Net,
        param: ParameterInfo | Blob,
        grad: Gradient | None = None,
    ) -> None:
        if not isinstance(param, ParameterInfo):
            param = ParameterInfo(None, BlobReference(param), grad=grad)
        if param.grad is None:
            raise Error(f"cannot update '{param}': it has no gradient")
        if param.loss_scale != 1 and not self._divides_by_loss_scale:
            param = replace(param, grad=unscaled(net, param.grad, param.loss_scale), loss_scale=1.0)
        self._run(net, param_init_net, param)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        raise NotImplementedError

    def make_unique_blob_name(self, base_str: str) -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}_cpu"

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        return self._aux_params

    def add_lr_multiplier(self, lr_multiplier: Blob | None) -> None:
        """Multiply the learning rate by a blob of one number."""
        self._lr_multiplier = lr_multiplier

    def _take_multiplier_of_build(self, lr_multiplier: Blob | None) -> None:
        """Replace what the last `build` gave, which may be a blob of another model."""
        if lr_multiplier is not None or self._lr_multiplier is self._multiplier_of_build:
            self.add_lr_multiplier(lr_multiplier)
            self._multiplier_of_build = lr_multiplier

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        learning_rate_blob: Blob | None = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[BlobReference, BlobReference]:
        """Return the learning rate and the step counter, adding their operators once to a net.

        The counter goes up before the rate is computed, so it is 1 during the first step.
        """
        iteration = BlobReference(ITERATION, net)
        if not _writes(param_init_net, iteration):
            param_init_net.ConstantFill(
                [], iteration, shape=[1], value=iter_val, dtype=DataType.INT64
            )
        if not net.get_attributes(ITERATION):
            net.add_attribute(ITERATION, net.Iter(iteration, iteration))
        if iteration not in self._aux_params.shared:
            self._aux_params.shared.append(iteration)

        lr = BlobReference(learning_rate_blob or self.make_unique_blob_name("lr"), net)
        if not net.BlobIsDefined(lr):
            rate = float(base_learning_rate)
            net.LearningRate(iteration, lr, base_lr=rate, policy=policy, **kwargs)
        if self._lr_multiplier is None:
            return lr, iteration
        multiplier = BlobReference(self._lr_multiplier)
        product = f"{lr} * {multiplier}"
        if not net.get_attributes(product):
            scaled = net.NextBlob(self.make_unique_blob_name("scaled_lr"))
            net.Mul([lr, multiplier], scaled, broadcast=1)
            net.add_attribute(product, scaled)
        return net.get_attributes(product)[0], iteration

    @staticmethod
    def dedup(net: Net, sparse_dedup_aggregator: str | None, grad: GradientSlice) -> GradientSlice:
        if not sparse_dedup_aggregator:
            return grad
        return net.DeduplicateGradientSlices(grad, sparse_dedup_aggregator)


class State(NamedTuple):
    """A blob named after the parameter plus `suffix`, with a number for each element or more."""

    suffix: str
    per: Literal["element", "pair", "row", "tensor"] = "element"
    value: float = 0.0
    data_type: int = DataType.FLOAT  # Of a state per row or per tensor.


@dataclass
class Update:
    """One use of an update rule. States and reports are keyed by the names of their ports."""

    dense: str
    sparse: str | None
    states: Mapping[str, State]
    args: Mapping[str, Any] = field(default_factory=dict)
    reports: Mapping[str, str] = field(default_factory=dict)  # Optional outputs, with suffixes.
    sign: int = -1  # Of the rate: most operators add their step.


class RuleOptimizer(Optimizer):
    """An optimizer whose rule is an operator with dense, sparse and fused forms.

    These keywords are common to all. Any others go to the LearningRate operator.

    - `weight_decay`: this times the parameter is added to the gradient.
    - `sparse_dedup_aggregator`: "sum" or "mean" combines repeated indices before the update.
    - `fuse`: whether a pooled lookup's gradient goes straight into the update, unstored.
    - `state_dtype`: the type of the state, by default the parameter's.
    - `stochastic_rounding`: whether half precision is rounded at random, so small steps add up.
    - `loss_scale`: what the gradients were multiplied by, if not by a model's own `loss_scale`.
    - `lars`: if given, the offset of a rate for each dense parameter that follows its norm.
    """

    _divides_by_loss_scale: ClassVar[bool] = True
    _default_state_dtype: ClassVar[str | None] = None

    def __init__(
        self,
        rate: float,
        policy: str | None,
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        lars: float | None = None,
        *,
        weight_decay: float = 0.0,
        fuse: bool = True,
        state_dtype: npt.DTypeLike | None = None,
        stochastic_rounding: bool = False,
        loss_scale: float = 1.0,
        **policy_args: Any,
    ) -> None:
        super().__init__()
        if not rate >= 0:
            raise Error(f"the learning rate must not be negative, got {rate}")
        if policy is None and policy_args:
            raise TypeError(f"{type(self).__name__} does not take {', '.join(policy_args)}")
        self.alpha, self.policy, self.init_kwargs = rate, policy, policy_args
        self.sparse_dedup_aggregator = sparse_dedup_aggregator
        self.engine, self.lars = engine, lars
        self.weight_decay, self.loss_scale = weight_decay, loss_scale
        self.fuse, self.stochastic_rounding = fuse, stochastic_rounding
        self.state_dtype = self._default_state_dtype if state_dtype is None else state_dtype

    def scale_learning_rate(self, scale: float) -> None:
        """Multiply the base rate, for nets that are yet to be built."""
        self.alpha *= scale

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        raise NotImplementedError

    def _after_update(self, net: Net, blobs: Mapping[str, BlobReference]) -> None:
        """Add operators that follow the update. `blobs` has its inputs and reports by port."""

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha == 0:
            return
        grad = param_info.grad
        assert grad is not None
        update = self._update(param_info, isinstance(grad, GradientSlice))
        loss_scale = float(self.loss_scale if param_info.loss_scale == 1 else param_info.loss_scale)
        copies = param_info.blob_copy or {}
        param = copies.get(DataType.FLOAT, param_info.blob)
        op_type, blobs = self._choose_form(net, update, param, grad)
        blobs["param"] = param
        for port, state in update.states.items():
            blobs[port] = self._create_state(param_init_net, param, state)
        if self.policy is not None:
            blobs["lr"], blobs["iter"] = self.build_lr(
                net,
                param_init_net,
                update.sign * self.alpha,
                policy=self.policy,
                **self.init_kwargs,
            )
        if self.lars is not None and "indices" not in blobs:
            blobs["lr"] = self._layer_rate(net, param_init_net, blobs, self.lars, loss_scale)
        blobs |= self._add_operator(net, op_type, update, blobs, loss_scale)
        self._after_update(net, blobs)
        half = param_info.blob if param != param_info.blob else copies.get(DataType.FLOAT16)
        if half is not None:
            _round_into(net, half, param, blobs.get("indices"))

    def _choose_form(
        self, net: Net, update: Update, param: BlobReference, grad: Gradient
    ) -> tuple[str, dict[str, BlobReference]]:
        """Return the operator, and the inputs that stand for the gradient."""
        if not isinstance(grad, GradientSlice):
            return update.dense, {"grad": BlobReference(grad)}
        if update.sparse is None:
            raise Error(f"{update.dense} cannot update '{param}', whose gradient is sparse")
        grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
        if self.fuse and not update.reports and (pooled := take_pooled_gradient(net, grad)):
            return f"{update.sparse}FusedWithSparseLengths{pooled.reducer}Gradient", pooled.ports
        indices, values = map(BlobReference, grad)
        return update.sparse, {"indices": indices, "grad": values}

    def _create_state(self, init: Net, param: BlobReference, state: State) -> BlobReference:
        blob, value = param + state.suffix, state.value
        if state.per == "tensor":
            init.ConstantFill([], blob, shape=[1], value=value)
        elif state.per == "row":
            rows = init.Shape(param, param + "_num_rows", axes=[0])
            init.ConstantFill(rows, blob, input_as_shape=1, value=value, dtype=state.data_type)
        else:
            given = self.state_dtype
            typed = {"like_input": 1} if given is None else {"dtype": data_type_of(given)}
            extra = [2] if state.per == "pair" else None
            init.ConstantFill(param, blob, value=value, extra_shape=extra, **typed)
        self._aux_params.local.append(blob)
        return blob

    def _layer_rate(
        self,
        net: Net,
        init: Net,
        blobs: Mapping[str, BlobReference],
        offset: float,
        loss_scale: float,
    ) -> BlobReference:
        # Scaling `trust` and `offset` like the gradient leaves their ratio to it unchanged.
        constants = {"lars_decay": 0.0, "lars_trust": loss_scale, "lars_max": 3.4e38}
        inputs = [BlobReference(self.make_unique_blob_name(name)) for name in constants]
        for blob, value in zip(inputs, constants.values(), strict=True):
            if not init.BlobIsDefined(blob):
                init.ConstantFill([], blob, shape=[1], value=value)
        param = blobs["param"]
        factor = net.Lars(
            [param, blobs["grad"], *inputs],
            param + "_lars_rate",
            offset=offset * loss_scale,
            lr_min=0.0,
        )
        return net.Mul([blobs["lr"], factor], factor, broadcast=1)

    def _add_operator(
        self,
        net: Net,
        op_type: str,
        update: Update,
        blobs: Mapping[str, BlobReference],
        loss_scale: float,
    ) -> dict[str, BlobReference]:
        """Wire the operator by the names of its ports, whose order varies, and return reports."""
        schema = schema_of(op_type)
        reports = {port: blobs["param"] + suffix for port, suffix in update.reports.items()}
        # Momentum must write its step somewhere, and the gradient may be another parameter's too.
        written = {**blobs, "grad": BlobReference(self.make_unique_blob_name("step")), **reports}
        ports = {port.name.removeprefix("output_"): port.arity for port in schema.outputs}
        options = {
            "weight_decay": float(self.weight_decay) or None,
            "loss_scale": None if loss_scale == 1 else loss_scale,
            "stochastic_rounding": 1 if self.stochastic_rounding else None,
        }
        net.add_operator(
            op_type,
            [blobs[port.name] for port in schema.inputs if port.name in blobs],
            [written[port] for port, arity in ports.items() if arity == "one" or port in reports],
            engine=self.engine or None,
            **{**options, **update.args},
        )
        return {f"output_{port}": blob for port, blob in reports.items()}


def _round_into(
    net: Net, half: BlobReference, master: BlobReference, indices: BlobReference | None
) -> None:
    """Bring a float16 copy up to date: all of it, or the rows that changed."""
    if indices is None:
        net.FloatToHalf(master, half)
        return
    rows = net.Gather([master, indices], master + "_changed_rows")
    net.ScatterAssign([half, indices, net.FloatToHalf(rows, half + "_rounded_rows")], half)
