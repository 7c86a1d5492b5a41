"""What can be done to a model's gradients between the backward pass and the update."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from opreg.errors import Error, warn
from opreg.graph.blobs import BlobReference, Blobs, GradientSlice
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.train.model_helper import ModelHelper
from opreg.train.parameters import Gradient, ParameterInfo


def values_of(grad: Gradient) -> BlobReference:
    return BlobReference(grad.values if isinstance(grad, GradientSlice) else grad)


class PooledGradient(NamedTuple):
    """A lookup's gradient before it is spread over the indices: a row for each bag."""

    reducer: str  # Sum, Mean or WeightedSum.
    ports: dict[str, BlobReference]  # By the names of a fused update's inputs.


_SPREAD_PORTS = {
    "Sum": ("grad", "lengths", "indices"),
    "Mean": ("grad", "lengths", "indices"),
    "WeightedSum": ("weights", "grad", "lengths", "indices"),
}
_REDUCERS = {f"SparseLengthsIndicesInGradient{name}Gradient": name for name in _SPREAD_PORTS}


def take_pooled_gradient(net: Net, grad: GradientSlice) -> PooledGradient | None:
    """Remove the operator that spreads a lookup's gradient, and return what it read.

    Returns None, and changes nothing, if `grad` has another source, if anything else uses its
    values, or if what the operator read has since been overwritten.
    """
    proto, values = net.Proto(), str(grad.values)
    overwritten: set[str] = set()
    for position in reversed(range(len(proto.op))):
        op = proto.op[position]
        if values in op.input or values in proto.external_output:
            return None
        if values in op.output:
            reducer = _REDUCERS.get(op.type)
            if not reducer or op.input[-1] != grad.indices or not overwritten.isdisjoint(op.input):
                return None
            ports = dict(zip(_SPREAD_PORTS[reducer], map(BlobReference, op.input), strict=True))
            del proto.op[position]
            return PooledGradient(reducer, ports)
        overwritten.update(op.output)
    return None


def global_norm(net: Net, grads: Sequence[Gradient], name: str) -> BlobReference:
    """Return the float32 norm of all the gradients together. Repeated rows count separately."""
    wide = net.NextBlob(f"{name}_term")
    squares = [
        # The sum of squares of halves would overflow.
        net.SumSqrElements(
            net.Cast(values_of(grad), wide, to=DataType.FLOAT), net.NextBlob(f"{name}_square")
        )
        for grad in grads
    ]
    total = net.Sum(squares, net.NextBlob(name))
    return net.Sqrt(total, total)


def unscaled(net: Net, grad: Gradient, loss_scale: float) -> Gradient:
    """Return a copy of a gradient with the loss scale divided out."""
    values = values_of(grad)
    result = net.Scale(values, net.NextBlob(f"{values}_unscaled"), scale=1 / loss_scale)
    return GradientSlice(grad.indices, result) if isinstance(grad, GradientSlice) else result


def _set_gradient(model: ModelHelper, info: ParameterInfo, grad: Gradient) -> None:
    info.grad = model.param_to_grad[info.blob] = model.grad_map[info.blob] = grad


def _rewrite(
    model: ModelHelper,
    info: ParameterInfo,
    role: str,
    write: Callable[[BlobReference, BlobReference], object],
) -> None:
    """Call `write(values, result)` on a gradient: in place, unless its blob serves others too."""
    grad = model.param_to_grad[info.blob]
    values = result = values_of(grad)
    users = sum(values_of(each) == values for each in model.param_to_grad.values())
    if users > 1 or model.net.is_external_input(values):
        result = model.net.NextBlob(f"{info.blob}_grad_{role}")
    write(values, result)
    rewritten = GradientSlice(grad.indices, result) if isinstance(grad, GradientSlice) else result
    _set_gradient(model, info, rewritten)


def _awaiting_update(model: ModelHelper, parameters: Blobs, caller: str) -> list[ParameterInfo]:
    """Return the parameters whose gradients can still matter, and warn of the others."""
    ops = reversed(model.Proto().op)
    written = {y for op in takewhile(lambda op: not op.is_gradient_op, ops) for y in op.output}
    infos = model.GetOptimizationParamInfo(parameters)
    if late := [info.name for info in infos if info.name in written]:
        warn(f"{caller} has no effect on {late}: call it before their optimizer is built")
    return [info for info in infos if info.name not in written]


def clip_gradients(
    model: ModelHelper,
    max_norm: float | None = None,
    max_value: float | None = None,
    parameters: Blobs = None,
) -> BlobReference | None:
    """Limit each element to ±`max_value`, then scale so that the joint norm is at most `max_norm`.

    Sparse gradients have their duplicates summed first, so they are clipped as dense ones would
    be. With `max_norm`, returns the blob of the norm before scaling, times the loss scale.
    """
    limits = [limit for limit in (max_norm, max_value) if limit is not None]
    if not limits or not all(limit > 0 for limit in limits):
        raise Error(f"give a positive max_norm or max_value, got {max_norm} and {max_value}")
    net, infos = model.net, _awaiting_update(model, parameters, "clip_gradients")
    for info in infos:
        if isinstance(info.grad, GradientSlice):
            _set_gradient(model, info, net.DeduplicateGradientSlices(info.grad))
    if max_value is not None:
        bound = float(max_value * model.loss_scale)
        for info in infos:
            _rewrite(model, info, "clipped", lambda x, y: net.Clip(x, y, min=-bound, max=bound))
    if max_norm is None or not infos:
        return None
    norm = global_norm(net, [model.param_to_grad[info.blob] for info in infos], "gradient_norm")
    limit = float(max_norm * model.loss_scale)
    for info in infos:
        _rewrite(
            model,
            info,
            "clipped",
            lambda x, y: net.ClipTensorByScaling([x, norm], y, threshold=limit),
        )
    return norm


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay` times each weight to its gradient; biases are left alone.

    A sparse gradient gets the rows that it names, once for each occurrence.
    """
    net, init = model.net, model.param_init_net
    one, factor = (
        init.ConstantFill([], init.NextBlob(name), shape=[1], value=float(value))
        for name, value in (
            ("weight_decay_one", 1),
            ("weight_decay", weight_decay * model.loss_scale),
        )
    )

    def decay(info: ParameterInfo) -> None:
        def write(values: BlobReference, result: BlobReference) -> None:
            weights = info.blob
            if isinstance(info.grad, GradientSlice):
                # A half table's sparse gradient may be float32, and a sum takes one type.
                rows = net.Gather([weights, info.grad.indices], net.NextBlob(f"{weights}_rows"))
                weights = net.Cast(rows, rows, to=DataType.FLOAT)
                values = net.Cast(values, result, to=DataType.FLOAT)
            net.WeightedSum([values, one, weights, factor], result)

        _rewrite(model, info, "decayed", write)

    for info in _awaiting_update(model, dict.fromkeys(model.weights), "add_weight_decay"):
        decay(info)
