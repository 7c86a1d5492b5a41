"""A step of a parameter on a GPU, as an operator on shared tensors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from opreg.errors import Error
from opreg.graph import devices
from opreg.graph.blobs import BlobReference
from opreg.graph.operators import CreateOperator, DeviceOption
from opreg.graph.schema import schema_of
from opreg.optim.rules import rule_of
from opreg.proto.caffe2_pb2 import PROTO_CUDA
from opreg.runtime.workspace import Workspace


def prepare(
    operator: str,
    args: Mapping[str, Any],
    lr: float,
    step: int,
    noise: int,
    number: int,
    param: Any,
    states: list[Any],
    grad: Any,
    ids: Any,
) -> Callable[[], None]:
    """Check that the parameter's device has kernels, and return the step."""
    if not param.is_cuda:
        raise Error(f"a parameter must be on the CPU or on CUDA, got {param.device}")
    if why := devices.why_no_device(param.device.index):
        raise Error(f"a parameter is on {param.device}, but {why}")
    rule = rule_of(operator)
    tensors = {"param": param, "grad": grad} | ({} if ids is None else {"indices": ids[0]})
    for port, state in zip(rule.states, states, strict=True):
        tensors[port] = torch.zeros_like(param) if state is None else state
    numbers = {
        rule.rate_port: np.array([lr], np.float32),
        "iter": np.array([step]),
        "seed": np.array([hash((noise, number))]),
    }
    return functools.partial(run, operator, args, tensors, numbers, param.device.index)


def run(
    operator: str,
    args: Mapping[str, Any],
    tensors: Mapping[str, Any],
    numbers: Mapping[str, Any],
    gpu: int,
) -> None:
    workspace, schema = Workspace(numbers), schema_of(operator)
    # PyTorch exports only from its current device.
    with torch.cuda.device(gpu):
        for name, tensor in tensors.items():
            workspace.share(name, tensor.detach())
    inputs = [port.name * (port.name in workspace) for port in schema.inputs]
    outputs = [port.name.removeprefix("output_") for port in schema.outputs[: schema.min_outputs]]
    outputs = ["step" if name == "grad" else name for name in outputs]
    blobs = ([BlobReference(name) for name in names] for names in (inputs, outputs))
    device = DeviceOption(PROTO_CUDA, gpu)
    workspace.run(CreateOperator(operator, next(blobs), next(blobs), device_option=device, **args))
