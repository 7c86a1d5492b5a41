"""What can be done to a model's gradients between the backward pass and the update."""

from collections import Counter
from collections.abc import Callable, Sequence

from opreg.errors import Error, warn
from opreg.graph.blobs import BlobReference, Blobs, GradientSlice
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.graph.scope import CurrentNameScope
from opreg.train.model_helper import ModelHelper
from opreg.train.parameters import Gradient, ParameterInfo


def values_of(grad: Gradient) -> BlobReference:
    return BlobReference(grad.values if isinstance(grad, GradientSlice) else grad)


def _with_values(grad: Gradient, values: BlobReference) -> Gradient:
    return GradientSlice(grad.indices, values) if isinstance(grad, GradientSlice) else values


def _summed(net: Net, grad: Gradient) -> Gradient:
    """Return a gradient in which no row is repeated."""
    return net.DeduplicateGradientSlices(grad) if isinstance(grad, GradientSlice) else grad


def global_norm(net: Net, grads: Sequence[Gradient], name: str) -> BlobReference:
    """Return the float32 norm of all the gradients together, with repeated rows summed first."""
    return _norm(net, [_summed(net, grad) for grad in grads], name)


def _norm(net: Net, grads: Sequence[Gradient], name: str) -> BlobReference:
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
    return _with_values(grad, result)


def _set_gradient(model: ModelHelper, info: ParameterInfo, grad: Gradient) -> None:
    info.grad = model.param_to_grad[info.blob] = model.grad_map[info.blob] = grad


def _rewrite(
    model: ModelHelper,
    infos: Sequence[ParameterInfo],
    role: str,
    write: Callable[[ParameterInfo, BlobReference, BlobReference], object],
) -> None:
    """Call `write(info, values, result)` on each gradient: in place, unless others share it."""
    users = Counter(map(values_of, model.param_to_grad.values()))
    for info in infos:
        grad = model.param_to_grad[info.blob]
        values = result = values_of(grad)
        users[values] -= 1
        if users[values] or model.net.is_external_input(values):
            result = model.net.NextBlob(f"{info.blob}_grad_{role}")
        write(info, values, result)
        _set_gradient(model, info, _with_values(grad, result))


def _awaiting_update(model: ModelHelper, parameters: Blobs, caller: str) -> list[ParameterInfo]:
    """Return the parameters whose gradients can still matter, with their repeated rows summed."""
    infos, written = model.GetOptimizationParamInfo(parameters), model.net.written_after_gradients()
    if late := [info.name for info in infos if info.name in written]:
        warn(f"{caller} has no effect on {late}: call it before their optimizer is built")
    infos = [info for info in infos if info.name not in written]
    for info in infos:
        _set_gradient(model, info, _summed(model.net, model.param_to_grad[info.blob]))
    return infos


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
    if max_value is not None:
        bound = float(max_value * model.loss_scale)
        _rewrite(model, infos, "clipped", lambda _, x, y: net.Clip(x, y, min=-bound, max=bound))
    if max_norm is None or not infos:
        return None
    norm = _norm(net, [model.param_to_grad[info.blob] for info in infos], "gradient_norm")
    limit = float(max_norm * model.loss_scale)

    def scale(info: ParameterInfo, values: BlobReference, result: BlobReference) -> None:
        net.ClipTensorByScaling([values, norm], result, threshold=limit)

    _rewrite(model, infos, "clipped", scale)
    return norm


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay` times each weight to its gradient; biases are left alone.

    It takes the weights in the current name scope. A sparse gradient gets the rows that it names,
    each of them once.
    """
    net, init = model.net, model.param_init_net
    one, factor = (
        init.ConstantFill([], init.NextBlob(name), shape=[1], value=float(value))
        for name, value in (
            ("weight_decay_one", 1),
            ("weight_decay", weight_decay * model.loss_scale),
        )
    )

    def decay(info: ParameterInfo, values: BlobReference, result: BlobReference) -> None:
        weights = info.blob
        if isinstance(info.grad, GradientSlice):
            # A half table's summed gradient is float32, and a sum takes one type.
            rows = net.Gather([weights, info.grad.indices], net.NextBlob(f"{weights}_rows"))
            weights = net.CastLike([rows, values], rows)
        net.WeightedSum([values, one, weights, factor], result)

    scoped = {w: None for w in model.weights if str(w).startswith(CurrentNameScope())}
    infos = _awaiting_update(model, scoped, "add_weight_decay")
    _rewrite(model, infos, "decayed", decay)
