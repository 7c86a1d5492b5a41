"""The base class of the optimizers, which add update operators to a net."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, GradientSlice
from opreg.graph.net import Net
from opreg.graph.operators import DataType, IsGPUDeviceType
from opreg.graph.scope import CurrentDeviceScope
from opreg.graph.tensors import data_type_of
from opreg.io.files import FilePath
from opreg.train.optimizers.clipping import unscaled
from opreg.train.optimizers.counter import ITERATION, depends_on_count
from opreg.train.parameters import Gradient, ParameterInfo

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
        self._counting: dict[Net, Net] = {}  # The nets that it counts steps in, and their inits.
        self._rounds_state = False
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

    def _name_on_device(self, base_str: str) -> str:
        """Name a blob of which each GPU has its own."""
        name, device = self.make_unique_blob_name(base_str), CurrentDeviceScope()
        if device is None or not IsGPUDeviceType(device.device_type):
            return name
        return f"{name.removesuffix('cpu')}gpu{device.device_id}"

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """Return the state. The step counter is part of it unless nothing depends on that."""
        local, shared = self._aux_params
        nets = self._counting.items()
        if self._rounds_state or any(depends_on_count(net, init) for net, init in nets):
            return self._aux_params
        return AuxOptimizerParams(local, [blob for blob in shared if blob != ITERATION])

    def add_lr_multiplier(self, lr_multiplier: Blob | None) -> None:
        """Multiply the learning rate by a blob of one number."""
        self._lr_multiplier = lr_multiplier

    def _take_multiplier_of_build(self, lr_multiplier: Blob | None) -> None:
        """Replace what the last `build` gave, which may be a blob of another model."""
        if lr_multiplier is not None or self._lr_multiplier is self._multiplier_of_build:
            self.add_lr_multiplier(lr_multiplier)
            self._multiplier_of_build = lr_multiplier

    def _refuse_multiplier(self) -> None:
        if self._lr_multiplier is not None:
            raise Error(
                f"{type(self).__name__} has a fixed rate, so it cannot take allow_lr_injection, "
                "max_gradient_norm or a multiplier: build it apart, for its own `parameters`"
            )

    def _count_steps(
        self, net: Net, init: Net, start: int = 0, needed: bool = True
    ) -> BlobReference:
        """Return the step counter. If not `needed`, it starts at 0 where a checkpoint lacks it."""
        iteration = BlobReference(ITERATION, net)
        if not _writes(init, iteration):
            init.ConstantFill([], iteration, shape=[1], value=start, dtype=DataType.INT64)
            init.add_attribute("iter_val", start)
        if start and start not in init.get_attributes("iter_val"):
            raise Error(f"iter_val is {start}, but '{ITERATION}' has been given its start already")
        if not net.get_attributes(ITERATION):
            net.add_attribute(ITERATION, net.Iter([iteration] * needed, iteration))
        if iteration not in self._aux_params.shared:
            self._aux_params.shared.append(iteration)
        self._counting[net] = init
        return iteration

    def _add_state(
        self,
        init: Net,
        param: BlobReference,
        suffix: str,
        kind: str,
        dtype: str,
        value: float = 0.0,
        folder: FilePath | None = None,
    ) -> BlobReference:
        """Add a state, of one of the kinds that `Rule.states` has, to the init net."""
        blob, fill = param + suffix, partial(init.ConstantFill, value=value)
        if folder is not None and kind != "tensor":
            fill = partial(init.MappedZeros, folder=os.fspath(folder))
        fill = partial(fill, dtype=data_type_of(dtype))
        if kind == "tensor":
            fill([], blob, shape=[1])
        elif kind in ("element", "pair"):
            fill(param, blob, extra_shape=[2] if kind == "pair" else None)
        else:
            fill(init.Shape(param, param + "_num_rows", axes=[0]), blob, input_as_shape=1)
        self._aux_params.local.append(blob)
        self._rounds_state |= dtype == "bfloat16"
        return blob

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
        iteration = self._count_steps(net, param_init_net, iter_val)
        lr = BlobReference(learning_rate_blob or self._name_on_device("lr"), net)
        schedule = {"base_lr": float(base_learning_rate), "policy": policy, **kwargs}
        if not net.BlobIsDefined(lr):
            net.LearningRate(iteration, lr, **schedule)
            net.add_attribute(str(lr), schedule)
        for earlier in net.get_attributes(str(lr)):
            if earlier is not schedule and earlier != schedule:
                raise Error(f"the rate '{lr}' is {earlier} already, and cannot also be {schedule}")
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
