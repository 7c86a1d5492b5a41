"""Constants, ranges and random numbers."""

from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import array_to_proto, data_type_of
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, Results, lowering, rename
from opreg.onnx.tensors import dtype_of

rename("Range")

_LITERALS = {"float": np.float32, "int": np.int64, "string": object}


@lowering("Constant")
def constant(g: Builder, n: Node) -> Value:
    if len(n.attributes) != 1:
        raise Error(f"it must have one attribute, got {len(n.attributes)}")
    ((name, value),) = n.attributes.items()
    return g.constant(value, _LITERALS.get(name.removeprefix("value_").removesuffix("s")))


@lowering("ConstantOfShape")
def constant_of_shape(g: Builder, n: Node) -> Value:
    value = np.zeros(1, np.float32) if n["value"] is None else n["value"]
    return g.ConstantFill(n.inputs[0], input_as_shape=1, value=array_to_proto(value))


@lowering("EyeLike")
def eye_like(g: Builder, n: Node) -> Value:
    (x,) = n.inputs
    ones = g.EQ(g.arange(g.dim(x, 1)), g.arange(g.dim(x, 0), trailing=1) + n["k"])
    return g.cast(ones, dtype_of(n["dtype"])) if n["dtype"] else g.cast_like(ones, x)


@lowering("OneHot")
def one_hot(g: Builder, n: Node) -> Value:
    indices, depth = (g.cast(x, np.int64) for x in n.inputs[:2])
    axis, depth = n["axis"], g.Reshape(depth, shape=[])
    positions = g.ExpandDims(g.Where(indices < 0, indices + depth, indices), dims=[axis])
    classes = g.arange(depth, trailing=n.axes_after(axis) + (axis >= 0))
    off, on = (g.Gather(n.inputs[2], i) for i in range(2))
    return g.Where(g.EQ(positions, classes), on, off)


def _seed(n: Node) -> dict[str, Any]:
    """ONNX's seeds are floats, mostly."""
    seed = n["seed"]
    return {"random_seed": None if seed is None else int(np.float32(seed).view(np.uint32))}


@lowering("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(g: Builder, n: Node) -> Value:
    dtype = data_type_of(dtype_of(n["dtype"]) if n["dtype"] else n.dtype())
    common = {"shape": n["shape"], "dtype": dtype, **_seed(n)}
    if "Normal" in n.type:
        return g.GaussianFill(*n.inputs, mean=n["mean"], std=n["scale"], **common)
    return g.UniformFill(*n.inputs, min=n["low"], max=n["high"], **common)


@lowering("Bernoulli")
def bernoulli(g: Builder, n: Node) -> Value:
    """ONNX's own function body gives 1 with probability 1 - p."""
    (p,) = n.inputs
    drawn = g.UniformFill(p, dtype="double", **_seed(n)) < g.cast(p, np.float64)
    return g.cast(drawn, dtype_of(n["dtype"])) if n["dtype"] else g.cast_like(drawn, p)


@lowering("Multinomial")
def multinomial(g: Builder, n: Node) -> Value:
    """The largest logit after adding Gumbel noise is a sample."""
    (logits,) = n.inputs
    shape = g.vector(g.dim(logits, 0), n["sample_size"], g.dim(logits, 1))
    uniform = g.UniformFill(shape, input_as_shape=1, dtype="double", **_seed(n))
    noisy = g.ExpandDims(g.cast(logits, np.float64), dims=[1]) - g.Log(g.Negative(g.Log(uniform)))
    return g.cast(g.ArgMax(noisy, keepdims=0), dtype_of(n["dtype"]))


@lowering("Dropout", since=7)
def dropout(g: Builder, n: Node) -> Results:
    x, training = n.inputs[0], n.operand("training_mode")
    if training is None or (training.known is not None and not training.known.any()):
        if not n.wants(1):
            return x
        mask = g.ConstantFill(x, value=1, dtype="bool")
        return x, mask if n.schema.since_version >= 10 else g.cast_like(mask, x)
    ratio = n.inputs[1] or g.constant(0.5, np.float32)
    ratio = g.cast(ratio, np.float32) * g.cast(training, np.float32)
    mask = g.UniformFill(x, **_seed(n)) >= ratio
    return g.Where(mask, x / g.cast_like(1 - ratio, x), g.scalar(0, x)), mask
