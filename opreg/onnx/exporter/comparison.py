"""Checking an exported file by running it in ONNX Runtime."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.io.models import Parts
from opreg.onnx.exporter.trace import default_outputs, needed_operators
from opreg.proto.caffe2_pb2 import NetDef


class Difference(NamedTuple):
    """How far one output is from opreg's, and the largest magnitude in opreg's."""

    output: str
    largest: float
    scale: float


def compare(
    path: str, net: NetDef, weights: Mapping[str, Any], inputs: Mapping[str, Array]
) -> list[Difference]:
    """Run the file in ONNX Runtime and the net here. The net may change `weights` in place."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # What matters is raised.
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        theirs = session.run(None, {name: _as_text(x) for name, x in inputs.items()})
    except Exception as error:  # Its exceptions have no base of their own.
        raise Error(f"ONNX Runtime cannot run the model: {error}") from None
    del session

    outputs = default_outputs(net)
    needed, read = needed_operators(net, outputs)
    workspace = Parts(weights={x: weights[x] for x in read - inputs.keys()}).initialize()
    workspace.update(inputs)
    workspace.run([net.op[position] for position in needed])
    return [_difference(y, got, workspace[y]) for y, got in zip(outputs, theirs, strict=True)]


def _as_text(x: Array) -> Array:
    if x.dtype.kind not in "OSU":
        return x
    words = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in x.flat]
    return np.array(words, object).reshape(x.shape)


def _difference(name: str, got: Array, expected: Array) -> Difference:
    if got.shape != expected.shape or expected.dtype.hasobject:
        return Difference(name, 0 if np.array_equal(got, _as_text(expected)) else np.inf, 0)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    differ = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    errors = np.nan_to_num(np.abs(got[differ] - expected[differ]), nan=np.inf, posinf=np.inf)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return Difference(name, float(errors.max(initial=0)), float(scale))
