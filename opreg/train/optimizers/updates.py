"""Adding the operators of a declared update rule to a net."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.blobs import BlobReference, GradientSlice
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.graph.schema import schema_of
from opreg.graph.tensors import DTYPE_NAMES, data_type_of
from opreg.io.files import FilePath
from opreg.optim import policy as state_policy
from opreg.optim.rules import Rule, rule_of
from opreg.train.optimizers.base import Optimizer
from opreg.train.parameters import Gradient, ParameterInfo, fresh_rows_key


@dataclass
class Update:
    """One use of a rule. States and reports are keyed by the names of their ports."""

    rule: str
    args: Mapping[str, Any] = field(default_factory=dict)
    suffixes: Mapping[str, str] = field(default_factory=dict)  # Of states; by default `_PORT`.
    reports: Mapping[str, str] = field(default_factory=dict)  # Optional outputs, with suffixes.
    start: float = 0.0  # Of a state that is one number.


def _check_schedule(owner: str, policy: str | None, args: Mapping[str, Any]) -> None:
    """Refuse the keywords that the LearningRate operator would not read."""
    read = {"learning_rate_blob", "iter_val"} if policy else set()
    if policy:
        listed = schema_of("LearningRate").traits.get(f"policy:{policy}")
        if listed is None:
            raise Error(f"there is no learning rate policy '{policy}'")
        read.update(listed.split())
    of_parts = r"sub_policy_\d+_\w+" if "sub_policy_num_iters" in read else ""
    if unread := [name for name in args if name not in read and not re.fullmatch(of_parts, name)]:
        also = f", nor does its policy '{policy}'" if policy else ""
        raise TypeError(f"{owner} does not take {', '.join(unread)}{also}")


def _fields_of(kind: type) -> list[str]:
    return [name for name in inspect.get_annotations(kind) if not name.startswith("_")]


class RuleOptimizer(Optimizer):
    """An optimizer whose rule is declared in C++, with dense, sparse and fused forms.

    These keywords are common to all. Any others are those of the `policy` of LearningRate.

    - `weight_decay`: this times the parameter is added to the gradient.
    - `sparse_dedup_aggregator`: "sum" updates a repeated row once, as a dense step would. "mean"
      averages its gradients, and None applies them one after another, as Caffe2 does.
    - `fuse`: whether a pooled lookup's gradient goes straight into the update, unstored.
    - `state_dtype`: float32, or bfloat16 to halve the state.
    - `stochastic_rounding`: whether half precision is rounded at random, so small steps add up.
    - `seed`: decides that rounding, together with the count of steps.
    - `loss_scale`: what the gradients were multiplied by, if not by a model's own `loss_scale`.
    - `folder`: where to keep the state of sparsely updated tables, in mapped files.
    - `lars`: if given, the offset of a rate for each dense parameter that follows its norm.
    """

    _divides_by_loss_scale: ClassVar[bool] = True
    _fields: ClassVar[Sequence[str]] = ()  # A subclass's positional arguments. First is the rate.

    policy: str | None = None
    engine: str = ""
    weight_decay: float = 0.0
    sparse_dedup_aggregator: str | None = "sum"
    fuse: bool = True
    state_dtype: npt.DTypeLike | None = None
    stochastic_rounding: bool = True
    seed: int = state_policy.SEED
    loss_scale: float = 1.0
    lars: float | None = None
    folder: FilePath | None = None

    def __init_subclass__(cls) -> None:
        """Take the fields as arguments. A dataclass could not also take those of a policy."""
        cls._fields = list(dict.fromkeys([*cls._fields, *_fields_of(cls)]))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        owner, given = type(self).__name__, dict(zip(self._fields, args, strict=False))
        if len(args) > len(given) or given.keys() & kwargs.keys():
            raise TypeError(f"{owner} takes {', '.join(self._fields)}, each at most once")
        common = {*_fields_of(RuleOptimizer)} - {"policy"}
        given |= {name: kwargs.pop(name) for name in {*self._fields, *common} & kwargs.keys()}
        vars(self).update(given)
        self.init_kwargs = kwargs
        if not self._rate >= 0:
            raise Error(f"the learning rate must not be negative, got {self._rate}")
        if self.policy is None and self.lars is not None:
            raise TypeError(f"{owner} does not take lars")
        _check_schedule(owner, self.policy, kwargs)
        state_policy.check_seed(self.seed)
        self._state_dtype = DTYPE_NAMES[
            data_type_of("float32" if self.state_dtype is None else self.state_dtype)
        ]
        self._check_options()

    @property
    def _rate(self) -> float:
        return getattr(self, self._fields[0])

    def scale_learning_rate(self, scale: float) -> None:
        """Multiply the base rate, for nets that are yet to be built."""
        setattr(self, self._fields[0], self._rate * scale)

    def _check_options(self) -> None:
        """Refuse the combinations that the rule does not have."""

    def _update(self, info: ParameterInfo, sparse: bool) -> Update:
        raise NotImplementedError

    def _more_state(
        self, init: Net, blobs: Mapping[str, BlobReference]
    ) -> dict[str, BlobReference]:
        """Create what the update reads besides the rule's own states, and return it by port."""
        return {}

    def _after_update(self, net: Net, blobs: Mapping[str, BlobReference]) -> None:
        """Add operators that follow the update. `blobs` has its inputs and reports by port."""

    def _loss_scale(self, info: ParameterInfo) -> float:
        scales = {self.loss_scale, info.loss_scale} - {1}
        if len(scales) > 1:
            raise Error(f"loss_scale is {self.loss_scale}, but the model's is {info.loss_scale}")
        return float(max(scales, default=1))

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self._rate == 0:
            return
        grad, init = param_info.grad, param_init_net
        assert grad is not None
        update = self._update(param_info, isinstance(grad, GradientSlice))
        rule = rule_of(update.rule)
        state_policy.check_state_dtype(rule, self._state_dtype, self.stochastic_rounding)
        loss_scale, param = self._loss_scale(param_info), master_of(param_info)
        op_type, blobs = self._choose_form(net, rule, update, param, grad)
        blobs["param"] = param
        folder = self.folder if isinstance(grad, GradientSlice) else None
        fresh = net.get_attributes(fresh_rows_key(param))
        for port, kind in rule.states.items():
            dtype = state_policy.state_dtype(kind, self._state_dtype)
            suffix, start = update.suffixes.get(port, f"_{port}"), update.start * (kind == "tensor")
            blobs[port] = self._add_state(init, param, suffix, kind, dtype, start, folder)
            if fresh and kind != "tensor":
                net.GrowRows([blobs[port], *fresh], blobs[port])
        blobs |= self._more_state(init, blobs)
        takes_count = any(port.name == "iter" for port in schema_of(op_type).inputs)
        needed = takes_count or self.policy not in (None, "fixed")
        blobs["iter"] = self._count_steps(net, init, self.init_kwargs.get("iter_val", 0), needed)
        if self.policy is None:
            self._refuse_multiplier()
        else:
            rate, args = rule.sign * self._rate, self.init_kwargs
            lr, _ = self.build_lr(net, init, rate, policy=self.policy, **args)
            if self.lars is not None and "indices" not in blobs:
                lr = self._layer_rate(net, init, lr, blobs, self.lars, loss_scale)
            blobs[rule.rate_port] = lr
        if self.stochastic_rounding:
            blobs["seed"] = self._noise(net, init, blobs["iter"])
        blobs |= self._add_operator(net, op_type, update, blobs, loss_scale)
        if fresh:  # Unknown ids share a row, which must stay zeros.
            net.GrowRows(param, param)
        self._after_update(net, blobs)
        refresh_half(net, param_info, blobs.get("indices"))

    def _choose_form(
        self, net: Net, rule: Rule, update: Update, param: BlobReference, grad: Gradient
    ) -> tuple[str, dict[str, BlobReference]]:
        """Return the operator, and the inputs that stand for the gradient."""
        form = rule.sparse if isinstance(grad, GradientSlice) else rule.dense
        if not form:
            raise Error(f"{rule.name} has no form for the gradient of '{param}'")
        if not isinstance(grad, GradientSlice):
            return form, {"grad": BlobReference(grad)}
        # The update sums for itself, unless a report must line up with the summed gradient.
        if self.sparse_dedup_aggregator != "sum" or update.reports:
            grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
        if self.fuse and not update.reports and (pooled := net.take_pooled_gradient(grad)):
            return rule.fused[pooled.pooling], pooled.ports
        indices, values = map(BlobReference, grad)
        return form, {"indices": indices, "grad": values}

    def _noise(self, net: Net, init: Net, iteration: BlobReference) -> BlobReference:
        """Return the number that decides a step's rounding. It follows from saved blobs alone."""
        if self.seed == state_policy.SEED:
            return iteration
        seed = BlobReference(self.make_unique_blob_name("seed"), net)
        if not net.get_attributes(str(seed)):
            first = state_policy.first_noise(self.seed)
            init.ConstantFill([], seed, shape=[1], value=first, dtype=DataType.INT64)
            net.add_attribute(str(seed), net.Add([seed, iteration], seed + "_now"))
            self._aux_params.shared.append(seed)
        return net.get_attributes(str(seed))[0]

    def _layer_rate(
        self,
        net: Net,
        init: Net,
        lr: BlobReference,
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
        return net.Mul([lr, factor], factor, broadcast=1)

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
            "sum_duplicates": 1 if "indices" in blobs and self.sparse_dedup_aggregator else None,
            "widen_state": 1,  # That of a checkpoint from when state had the parameter's type.
        }
        inputs = [blobs.get(port.name, BlobReference("")) for port in schema.inputs]
        net.add_operator(
            op_type,
            inputs[: max(i for i, blob in enumerate(inputs) if str(blob)) + 1],
            [written[port] for port, arity in ports.items() if arity == "one" or port in reports],
            engine=self.engine or None,
            **{**options, **update.args},
        )
        return {f"output_{port}": blob for port, blob in reports.items()}


def master_of(info: ParameterInfo) -> BlobReference:
    return (info.blob_copy or {}).get(DataType.FLOAT, info.blob)


def refresh_half(net: Net, info: ParameterInfo, indices: BlobReference | None = None) -> None:
    """Bring any float16 copy up to date: all of it, or the rows that changed."""
    master = master_of(info)
    half = info.blob if master != info.blob else (info.blob_copy or {}).get(DataType.FLOAT16)
    if half is None:
        return
    if indices is None:
        net.FloatToHalf(master, half)
        return
    rows = net.Gather([master, indices], master + "_changed_rows")
    net.ScatterAssign([half, indices, net.FloatToHalf(rows, half + "_rounded_rows")], half)
