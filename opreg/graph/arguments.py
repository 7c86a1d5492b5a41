"""Operator arguments: Python values to and from Argument messages."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array, is_float, packed_field
from opreg.proto.caffe2_pb2 import Argument, NetDef, TensorProto

FLOATS_FIELD = 5
TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])  # How Caffe2 stores each of them.


def make_argument(name: str, value: Any) -> Argument:
    """Return an Argument whose field is chosen by the type of `value`."""
    argument = Argument()
    fill_argument(argument, name, value)
    return argument


def fill_argument(argument: Argument, name: str, value: Any) -> None:
    argument.name = name
    if isinstance(value, np.ndarray) and is_float(value.dtype):
        floats = value.astype(np.float32, copy=False).ravel()
        argument.MergeFromString(packed_field(FLOATS_FIELD, floats))
        return
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    elif isinstance(value, np.generic):
        value = value.item()
    try:
        _set_value(argument, value)
    except (TypeError, ValueError) as error:
        raise Error(f"argument '{name}' cannot hold its value: {error}") from None


def _set_value(argument: Argument, value: Any) -> None:
    if isinstance(value, (int, Integral)):
        argument.i = int(value)
    elif isinstance(value, (float, Real)):
        argument.f = float(value)
    elif isinstance(value, (str, bytes)):
        argument.s = _encode(value)
    elif isinstance(value, NetDef):
        argument.n.CopyFrom(value)
    elif isinstance(value, TensorProto):
        argument.t.CopyFrom(value)
    elif hasattr(type(value), "Proto"):
        _set_value(argument, value.Proto())
    elif hasattr(type(value), "SerializeToString"):
        argument.s = value.SerializeToString()
    elif isinstance(value, Iterable) and not isinstance(value, dict):
        _set_list(argument, [v.item() if isinstance(v, np.generic) else v for v in value])
    else:
        raise TypeError(f"{type(value).__name__} is not a number, string, tensor, net or list")


def _set_list(argument: Argument, items: list[Any]) -> None:
    kinds = set(map(type, items))

    def all_are(*bases: type) -> bool:
        return all(issubclass(kind, bases) for kind in kinds)

    if all_are(Integral):
        argument.ints.extend(map(int, items))
    elif all_are(Real):
        argument.floats.extend(map(float, items))
    elif all_are(str, bytes):
        argument.strings.extend(map(_encode, items))
    elif all_are(NetDef):
        argument.nets.extend(items)
    elif all_are(TensorProto):
        argument.tensors.extend(items)
    elif all(hasattr(kind, "SerializeToString") for kind in kinds):
        argument.strings.extend(item.SerializeToString() for item in items)
    else:
        raise TypeError(f"it is a list of {' and '.join(sorted(k.__name__ for k in kinds))}")


def _encode(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def decode(value: Any) -> Any:
    """Turn bytes, alone or in a list, into text that `make_argument` turns back."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list) and value and isinstance(value[0], bytes):
        return [decode(item) for item in value]
    return value


def _read_floats(argument: Argument) -> Array:
    """Read long lists from their encoding, where each is a tag and four bytes."""
    count = len(argument.floats)
    if count > 256 and hasattr(argument.floats, "__array__"):  # From protobuf 7.
        return np.asarray(argument.floats, np.float32)
    if count > 256:
        data, start = argument.SerializeToString(), Argument(name=argument.name).ByteSize()
        if len(data) == start + count * TAGGED_FLOAT.itemsize:
            return np.frombuffer(data, TAGGED_FLOAT, offset=start)["value"].astype(np.float32)
    return np.array(list(argument.floats), np.float32)


def raw_value(argument: Argument) -> Any:
    """Return the value with strings as bytes, and floats as a float32 array."""
    for field in ("i", "f", "s", "n", "t"):
        if argument.HasField(field):
            return getattr(argument, field)
    if argument.floats:
        return _read_floats(argument)
    return list(argument.ints or argument.strings or argument.nets or argument.tensors)


def argument_values(arguments: Iterable[Argument]) -> dict[str, Any]:
    """Return the arguments as keywords for `CreateOperator`."""
    return {argument.name: decode(raw_value(argument)) for argument in arguments}
