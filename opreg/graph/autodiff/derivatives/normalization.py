"""Gradients of the normalizations.

Second-order gradients work the statistics out again from X. Through the saved ones, the terms that
they contribute would vanish unseen.
"""

from collections.abc import Callable
from typing import Any

from opreg.errors import Error
from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient

LEAST_NORM = 1e-12


def _all_outputs(g: Builder, op: Op, count: int) -> list[Value]:
    """Return the first `count` outputs, running the operator again if any were left out."""
    saved = op.outputs[:count]
    if len(saved) == count and None not in saved:
        return saved
    return list(g.call(op.type, *op.inputs, outputs=count, **op.args))


def _channel_args(op: Op) -> dict[str, Any]:
    return op.args_for("AffineChannelGradient")


def _parameter_count(op: Op) -> int:
    return sum(each is not None for each in op.inputs[1:3])


@gradient("AffineChannel")
def affine_channel(g: Builder, op: Op) -> Gradients:
    x, scale = op.inputs[:2]
    if not op.arg("is_learnable"):
        return [g.AffineChannelGradient(op.grad(), scale, **op.args)]
    count = 1 + _parameter_count(op)
    return list(g.AffineChannelGradient(op.grad(), x, scale, outputs=count, **op.args))


@gradient(AffineChannelGradient="AffineChannel", ElementwiseLinearGradient="ElementwiseLinear")
def affine_gradient(g: Builder, op: Op) -> Gradients:
    dy, *data, scale = (each for each in op.inputs if each is not None)
    learnable = {"is_learnable": 1} if op.type == "AffineChannelGradient" else {}

    def affine(*inputs: Value) -> Value:
        return g.call(op.partner, *inputs, **op.args, **learnable)

    d_dy = affine(op.grad(0), scale)
    _, d_scale = g.call(op.type, dy, op.grad(0), scale, outputs=2, **op.args)
    if not data:
        return [d_dy, d_scale]
    slope, offset = (op.grad(j) if op.has_grad(j) else g.fill(scale, 0) for j in (1, 2))
    return [d_dy + affine(data[0], slope, offset), affine(dy, slope), d_scale]


def _normalization_gradient(
    g: Builder,
    x: Value,
    affine_gradient: Callable[[Value], list[Value]],
    epsilon: float,
    centred: bool = True,
    **grouping: Any,
) -> list[Value]:
    """Return (dX, dscale, dbias). `affine_gradient` gives the same from the normalized X."""

    def mean(values: Value) -> Value:
        return g.GroupSum(values, average=1, **grouping)

    def centre(values: Value) -> Value:
        return values - mean(values) if centred else values

    deviation = centre(x)
    rstd = g.Rsqrt(mean(deviation * deviation) + epsilon)
    unit = deviation * rstd
    dunit, *dparameters = affine_gradient(unit)
    return [rstd * (centre(dunit) - unit * mean(dunit * unit)), *dparameters]


def _by_channel(g: Builder, op: Op, dy: Value, scale: Value) -> Callable[[Value], list[Value]]:
    return lambda unit: g.AffineChannelGradient(dy, unit, scale, outputs=3, **_channel_args(op))


def _by_column(g: Builder, op: Op, dy: Value, scale: Value) -> Callable[[Value], list[Value]]:
    return lambda unit: g.ElementwiseLinearGradient(dy, unit, scale, outputs=3, axis=op.arg("axis"))


@gradient("SpatialBN")
def spatial_bn(g: Builder, op: Op) -> Gradients:
    x, scale = op.inputs[:2]
    if op.arg("is_test"):
        statistics = op.inputs[3:5]
    elif op.arg("num_batches") > 1:
        raise Error(
            "SpatialBN with num_batches > 1 has no automatic gradient, since that takes sums over "
            "the other batches; give them to SpatialBNGradient yourself"
        )
    else:
        statistics = _all_outputs(g, op, 5)[3:]
    args = op.args_for("SpatialBNGradient")
    return list(g.SpatialBNGradient(x, scale, op.grad(), *statistics, outputs=3, **args))


@decomposition("SpatialBNGradient")
def spatial_bn_gradient(g: Builder, op: Op) -> Outputs:
    x, scale, dy, mean, spread, *sums = op.inputs
    channels, batches = _channel_args(op), op.arg("num_batches")
    affine_gradient = _by_channel(g, op, dy, scale)
    if not op.arg("is_test") and batches == 1:
        return _normalization_gradient(
            g, x, affine_gradient, op.arg("epsilon"), over="channel", **channels
        )

    def affine(*inputs: Value) -> Value:
        return g.AffineChannel(*inputs, is_learnable=1, **channels)

    rstd = g.Rsqrt(spread + op.arg("epsilon")) if op.arg("is_test") else spread
    unit = affine(x, rstd, -(mean * rstd))
    if op.arg("is_test"):
        dunit, dscale, dbias = affine_gradient(unit)
    else:
        dscale, dbias = (total / batches for total in sums)
        count = g.GroupSum(g.fill(x, 1), over="channel", **channels)
        dunit = affine(dy - affine(unit, dscale, dbias) / count, scale)
    return [affine(dunit, rstd), dscale, dbias]


@gradient("BatchRenorm")
def batch_renorm(g: Builder, op: Op) -> Gradients:
    if op.arg("is_test"):
        return spatial_bn(g, op)
    x, scale = op.inputs[:2]
    mean, rstd, *corrections = _all_outputs(g, op, 7)[3:]
    r, d = (g.StopGradient(each) for each in corrections)
    args = op.args_for("SpatialBNGradient")
    dx, dscale, dbias = g.SpatialBNGradient(x, scale * r, op.grad(), mean, rstd, outputs=3, **args)
    return [dx, dscale * r + dbias * d, dbias]


@decomposition("InstanceNormGradient", "GroupNormGradient")
def group_norm_gradient(g: Builder, op: Op) -> Outputs:
    if op.type == "GroupNormGradient":
        (dy, x, scale), group = op.inputs[:3], op.arg("group")
    else:
        (x, scale, _, dy), group = op.inputs[:4], 0
    affine_gradient = _by_channel(g, op, dy, scale)
    return _normalization_gradient(
        g, x, affine_gradient, op.arg("epsilon"), over="group", group=group, **_channel_args(op)
    )


@gradient("LayerNorm")
def layer_norm(g: Builder, op: Op) -> Gradients:
    affine = op.arg("elementwise_affine")
    inputs = [op.grad(), *_all_outputs(g, op, 3), *op.inputs[: 2 if affine else 1]]
    count = 1 + _parameter_count(op) if affine else 1
    return list(g.LayerNormGradient(*inputs, outputs=count, **op.args))


@decomposition("LayerNormGradient")
def layer_norm_gradient(g: Builder, op: Op) -> Outputs:
    dy, x, affine = op.inputs[0], op.inputs[4], op.arg("elementwise_affine")
    affine_gradient = _by_column(g, op, dy, op.inputs[5]) if affine else lambda _: [dy]
    return _normalization_gradient(
        g, x, affine_gradient, op.arg("epsilon"), over="row", axis=op.arg("axis")
    )


@gradient("RMSNorm")
def rms_norm(g: Builder, op: Op) -> Gradients:
    inputs = [op.grad(), *op.inputs[:2], _all_outputs(g, op, 2)[1]]
    return list(g.RMSNormGradient(*inputs, outputs=1 + _parameter_count(op), **op.args))


@decomposition("RMSNormGradient")
def rms_norm_gradient(g: Builder, op: Op) -> Outputs:
    dy, x, scale, _ = op.inputs
    affine_gradient = _by_column(g, op, dy, scale)
    return _normalization_gradient(
        g, x, affine_gradient, op.arg("eps"), centred=False, over="row", axis=op.arg("axis")
    )


@decomposition("NormalizeGradient")
def normalize_gradient(g: Builder, op: Op) -> Outputs:
    x, dy = op.inputs
    inverse = g.Rsqrt(g.Clip(g.GroupSum(x * x, **op.args), min=LEAST_NORM**2))
    y = x * inverse
    return [inverse * (dy - y * g.GroupSum(dy * y, **op.args))]


@gradient("NormalizeL1")
def normalize_l1(g: Builder, op: Op) -> Gradients:
    x, y, dy = op.inputs[0], op.outputs[0], op.grad()
    norm = g.GroupSum(g.Abs(x), **op.args)
    nonzero = g.Sign(norm)
    dx = dy - g.Sign(x) * g.GroupSum(dy * y, **op.args)
    return [dx * nonzero / (norm + (1 - nonzero))]


@gradient("BatchMomentsGradient")
def batch_moments_gradient(g: Builder, op: Op) -> Gradients:
    dmean, dsquare, x = op.inputs
    means = (g.BatchMoments(terms, **op.args) for terms in (op.grad(), 2 * op.grad() * x))
    return [*means, g.call(op.type, g.fill(dmean, 0), dsquare, op.grad(), **op.args)]
