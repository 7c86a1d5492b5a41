"""Softmax and the normalizations."""

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, Results, lowering, rename, same
from opreg.onnx.tensors import Unsupported

rename("Softmax", "LogSoftmax", args=same("axis"))
rename("Softmax", "LogSoftmax", since=13, args=same("axis"), single_axis=1)
rename("InstanceNormalization", to="InstanceNorm", args=same("epsilon"))
rename("LRN", args=same("size", "alpha", "beta", "bias"))


@lowering("BatchNormalization", since=7)
def batch_normalization(g: Builder, n: Node) -> Results:
    if n["spatial"] == 0:
        raise Unsupported("spatial=0")
    if not (n["training_mode"] or n.wants(1)):
        return g.SpatialBN(*n.inputs, epsilon=n["epsilon"], is_test=1)
    options = {"epsilon": n["epsilon"], "momentum": n["momentum"], "unbiased": 0}
    return g.SpatialBN(*n.inputs, outputs=5, **options)[:3]


@lowering("GroupNormalization", since=21)
def group_normalization(g: Builder, n: Node) -> Value:
    return g.GroupNorm(*n.inputs, group=n["num_groups"], epsilon=n["epsilon"])


def _spans_rows(n: Node) -> bool:
    """Whether the scale and the bias are known to have one value for each normalized element."""
    (x, *weights), axis = n.inputs, n["axis"]
    shape, *others = {each.shape for each in weights if each}
    if others or shape is None or None in shape or x.dtype != weights[0].dtype:
        return False
    if x.shape is not None and x.shape[axis:] == shape:
        return True
    return 1 not in shape and len(shape) == (-axis if axis < 0 else (x.rank or 0) - axis)


@lowering("LayerNormalization", since=17)
def layer_normalization(g: Builder, n: Node) -> Results:
    """ONNX's own function body flattens the scale and the bias, and so cannot broadcast them."""
    (x, scale, bias), args = n.inputs, {"axis": n["axis"], "epsilon": n["epsilon"]}
    if len(n.outputs) == 1 and _spans_rows(n):
        return g.LayerNorm(x, scale, bias or g.fill(scale, 0), elementwise_affine=1, **args)
    y, mean, deviation = g.LayerNorm(x, outputs=3, **args)
    y = y * scale + bias if bias else y * scale
    if len(n.outputs) == 1:
        return y
    kept = g.vector(g.dims(x, 0, n["axis"]), g.fill(g.dims(x, n["axis"]), 1))
    return y, *(g.reshape(g.cast(s, np.float32), kept) for s in (mean, g.Reciprocal(deviation)))


@lowering("RMSNormalization")
def rms_normalization(g: Builder, n: Node) -> Value | None:
    return g.RMSNorm(*n.inputs, axis=n["axis"], eps=n["epsilon"]) if _spans_rows(n) else None


@lowering("LpNormalization")
def lp_normalization(g: Builder, n: Node) -> Value:
    if n["p"] not in (1, 2):
        raise Error(f"p must be 1 or 2, got {n['p']}")
    return g.call("Normalize" if n["p"] == 2 else "NormalizeL1", n.inputs[0], axis=n["axis"])
