"""What the optimizer classes share: their state, and running an operator on it in place."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg.errors import Error
from opreg.graph import devices
from opreg.graph.blobs import BlobReference
from opreg.graph.operators import CreateOperator
from opreg.graph.schema import schema_of
from opreg.proto.caffe2_pb2 import PROTO_CUDA, DeviceOption
from opreg.runtime.workspace import CreatedNet, RandomState, Workspace

Group = dict[str, Any]
Params = Iterable[Any]

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SHARED_OPTIONS = {
    "maximize": False,
    "loss_scale": 1.0,
    "stochastic_rounding": False,
    "state_dtype": torch.float32,
    "coalesce": True,
}
_IGNORED = {"foreach", "fused", "capturable"}  # They choose among PyTorch's implementations.
_MUST_BE_OFF = ("amsgrad", "centered", "differentiable")


class State(NamedTuple):
    key: str  # In `optimizer.state[param]`.
    per: str = "element"  # Or "pair", "row" or "tensor".
    start: float = 0
    dtype: Any = None

    def made_from(self, old: Any, param: Any, group: Group) -> Any:
        """Return the state in the group's type: `old`, which may have been loaded, or a new one."""
        dtype = self.dtype or group["state_dtype"] or param.dtype
        if old is not None:
            return old.to(dtype)
        if self.per == "element":
            return torch.full_like(param, self.start, dtype=dtype)
        shape = {"pair": (*param.shape, 2), "row": param.shape[:1], "tensor": (1,)}[self.per]
        return torch.full(shape, self.start, dtype=dtype, device=param.device)


class Update(NamedTuple):
    """One step of one parameter, in the terms of an operator."""

    dense: str
    sparse: str
    lr: float
    states: dict[str, State]  # By the operator's names for them.
    args: dict[str, Any]


class _Runner:
    """Runs operators on tensors that stay where they are."""

    def __init__(self) -> None:
        self._workspace = Workspace()
        self._workspace.update(lr=np.zeros(1, np.float32), iter=np.zeros(1, np.int64))
        self._lr, self._iter = self._workspace.view("lr"), self._workspace.view("iter")
        self._workspace.share("alpha", self._lr)
        self._net = functools.lru_cache(64)(functools.partial(self._create, self._workspace))

    @staticmethod
    def _create(workspace: Workspace, op_type: str, gpu: int | None, **args: Any) -> CreatedNet:
        schema = schema_of(op_type)
        inputs = [port.name for port in schema.inputs if port.name != "counter"]
        outputs = [port.name.removeprefix("output_") for port in schema.outputs]
        outputs = ["step" if name == "grad" else name for name in outputs[: schema.min_outputs]]
        for name in inputs:
            workspace.setdefault(name, 0)
        blobs = ([BlobReference(name) for name in names] for names in (inputs, outputs))
        option = (
            DeviceOption() if gpu is None else DeviceOption(device_type=PROTO_CUDA, device_id=gpu)
        )
        op = CreateOperator(op_type, next(blobs), next(blobs), device_option=option, **args)
        return workspace.create_net(op)

    def seed(self, seed: int) -> None:
        self._workspace.random_state = RandomState(seed, {})

    def run(
        self, op_type: str, tensors: dict[str, Any], lr: float, step: int, args: dict[str, Any]
    ) -> None:
        self._lr[0], self._iter[0] = lr, step
        packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
        gpu = tensors["param"].device.index if tensors["param"].is_cuda else None
        try:
            # PyTorch exports only from its current device. Sharing waits for its work there.
            with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
                for name, tensor in packed.items():
                    self._workspace.share(name, tensor)
            self._net(op_type, gpu, **args).run()
        finally:
            for name in packed:
                self._workspace.share(name, self._lr)  # Lets go of the tensor.
        for name, tensor in tensors.items():
            if packed[name] is not tensor and name not in ("grad", "indices"):
                tensor.copy_(packed[name])


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    def __init__(self, params: Params, options: Group, **defaults: Any) -> None:
        for name in options.keys() - {*_SHARED_OPTIONS, *_IGNORED, *_MUST_BE_OFF}:
            raise TypeError(f"{type(self).__name__} takes no argument '{name}'")
        used = {name: value for name, value in options.items() if name not in _IGNORED}
        super().__init__(params, defaults | _SHARED_OPTIONS | used)

    def _update(self, group: Group, step: int) -> Update:
        """Describe the step that follows `step` earlier ones."""
        raise NotImplementedError

    @functools.cached_property
    def _runner(self) -> _Runner:
        return _Runner()

    def add_param_group(self, param_group: Group) -> None:
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay", "momentum", "initial_accumulator_value"):
            if not group.get(name, 0) >= 0:
                raise ValueError(f"{name} must be at least 0, got {group[name]}")
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ValueError(f"betas must be at least 0 and below 1, got {group['betas']}")
        if group["state_dtype"] not in (None, *_DTYPES):
            raise ValueError(
                f"state_dtype must be None or one of {_DTYPES}, got {group['state_dtype']!r}"
            )
        if group.get("nesterov") and (not group["momentum"] or group.get("dampening")):
            raise ValueError("nesterov needs a momentum and no dampening")
        for name in filter(group.get, _MUST_BE_OFF):
            raise ValueError(f"{type(self).__name__} does not support {name}")

    def load_state_dict(self, state_dict: Group) -> None:
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        for group in groups:
            self._check(group)
        super().load_state_dict(state_dict | {"param_groups": groups})
        # PyTorch has just cast every state to its parameter's dtype.
        saved = itertools.chain.from_iterable(group["params"] for group in groups)
        for key, (_, param) in zip(saved, self._parameters(), strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if torch.is_tensor(value):
                    self.state[param][name] = value.to(param.device, copy=True)

    def _parameters(self) -> Iterable[tuple[Group, Any]]:
        return ((group, param) for group in self.param_groups for param in group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for _, param in self._parameters():
            if param.grad is not None:
                _check_parameter(param)
        with torch.no_grad():
            for number, (group, param) in enumerate(self._parameters()):
                if param.grad is not None:
                    self._step_parameter(number, group, param)
        return loss

    def _step_parameter(self, number: int, group: Group, param: Any) -> None:
        state = self.state[param]
        step = int(state.get("step", bool(state)))  # PyTorch's SGD does not count its steps.
        update = self._update(group, step)
        tensors = {"param": param.detach()}
        for name, each in update.states.items():
            tensors[name] = each.made_from(state.get(each.key), param, group)
        states = {each.key: tensors[name] for name, each in update.states.items()}
        tensors |= _gradient(param.grad, group["coalesce"])
        if "indices" not in tensors and not param.is_contiguous():
            tensors = _in_memory_order(tensors)
        args = update.args | {
            "weight_decay": float(group["weight_decay"]),
            "loss_scale": float(group["loss_scale"]) * (-1 if group["maximize"] else 1),
            "stochastic_rounding": bool(group["stochastic_rounding"]),
        }
        if group["stochastic_rounding"]:
            self._runner.seed(hash((torch.initial_seed(), number, step)))
        op_type = update.sparse if "indices" in tensors else update.dense
        self._runner.run(op_type, tensors, float(update.lr), step, args)
        state.update(states, step=step + 1)
        # Autograd must notice if it saved the old values.
        torch.autograd.graph.increment_version(param)


def _check_parameter(param: Any) -> None:
    if param.is_cuda and (why := devices.why_no_device(param.device.index)):
        raise Error(f"a parameter is on {param.device}, but {why}")
    if not (param.is_cpu or param.is_cuda) or param.dtype not in _DTYPES:
        raise Error(
            "a parameter must be float32, float16 or bfloat16 and on the CPU or CUDA, "
            f"got {param.dtype} on {param.device}"
        )


def _gradient(grad: Any, coalesce: bool) -> dict[str, Any]:
    if grad.is_sparse and grad.sparse_dim() == 1:
        grad = grad.coalesce() if coalesce else grad
        return {"indices": grad._indices()[0], "grad": grad._values().detach()}
    return {"grad": grad.detach().to_dense().resolve_neg()}


def _in_memory_order(tensors: dict[str, Any]) -> dict[str, Any]:
    """Permute all axes but the first as the parameter is laid out, so channels-last is no copy."""
    param = tensors["param"]
    order = [0, *sorted(range(1, param.ndim), key=param.stride, reverse=True)]
    return {
        name: x.permute(*order, *range(param.ndim, x.ndim)) if x.ndim >= param.ndim else x
        for name, x in tensors.items()
    }
