"""Making OperatorDefs and DeviceOptions."""

import enum
from collections.abc import Iterable
from typing import Any

from opreg.graph.arguments import fill_argument
from opreg.graph.blobs import Blobs, scoped_names
from opreg.graph.schema import is_operator, schema_of
from opreg.graph.scope import CurrentDeviceScope
from opreg.proto import caffe2_pb2


class DataType(enum.IntEnum):
    """TensorProto.DataType."""

    UNDEFINED = 0
    FLOAT = 1
    INT32 = 2
    BYTE = 3
    STRING = 4
    BOOL = 5
    UINT8 = 6
    INT8 = 7
    UINT16 = 8
    INT16 = 9
    INT64 = 10
    FLOAT16 = 12
    DOUBLE = 13
    ZERO_COLLISION_HASH = 14
    REBATCHING_BUFFER = 15
    BFLOAT16 = 16
    UINT32 = 17
    UINT64 = 18


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
    cuda_gpu_id: int | None = None,  # What `device_id` was called until late 2018.
) -> caffe2_pb2.DeviceOption:
    """Return where operators run: a type such as `caffe2_pb2.CPU`, and that device's number."""
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id if cuda_gpu_id is None else cuda_gpu_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def IsGPUDeviceType(device_type: int) -> bool:
    """Whether `device_type` is CUDA or HIP."""
    return device_type in (caffe2_pb2.PROTO_CUDA, caffe2_pb2.PROTO_HIP)


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Whether the operator exists, and has a kernel for `engine`."""
    if not is_operator(op_type):
        return False
    return engine in ("", "DEFAULT", *(each for _, each in schema_of(op_type).kernels))


def CreateOperator(
    operator_type: str,
    inputs: Blobs,
    outputs: Blobs,
    name: str = "",
    control_input: Blobs = None,
    device_option: caffe2_pb2.DeviceOption | None = None,
    arg: Iterable[caffe2_pb2.Argument] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> caffe2_pb2.OperatorDef:
    """Return an OperatorDef. Keywords become its arguments, except those that are None.

    `random_seed` goes in the device option. Nothing is checked until a workspace creates the
    operator.
    """
    op = caffe2_pb2.OperatorDef(
        type=operator_type,
        name=name,
        input=scoped_names(inputs),
        output=scoped_names(outputs),
        control_input=scoped_names(control_input),
        device_option=CurrentDeviceScope() if device_option is None else device_option,
        arg=arg,
        engine=engine,
        debug_info=debug_info,
    )
    if (seed := kwargs.pop("random_seed", None)) is not None:
        op.device_option.random_seed = seed
    for key, value in kwargs.items():
        if value is not None:
            fill_argument(op.arg.add(), key, value)
    return op
