"""Gradients of the convolution family."""

from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.derivatives._multilinear import Multilinear, over_channels
from opreg.graph.autodiff.table import Gradients, Op, gradient

_PLAIN = ("X", "filter"), ("filter", "bias", "X")
_DEFORMED = ("X", "position", "filter"), ("position", "filter", "bias", "X")
_FORMS = {
    form.forward: form
    for form in (
        Multilinear("Conv", "ConvGradient", *_PLAIN),
        Multilinear("Conv1D", "Conv1DGradient", *_PLAIN),
        Multilinear("Conv2D", "Conv2DGradient", *_PLAIN),
        Multilinear("Conv3D", "Conv3DGradient", *_PLAIN),
        Multilinear("ConvTranspose", "ConvTransposeGradient", *_PLAIN),
        Multilinear("DeformConv", "DeformConvGradient", *_DEFORMED, "DeformConvDerivative"),
    )
}


@gradient(*_FORMS)
def convolution(g: Builder, op: Op) -> Gradients:
    """Caffe2's order is the inputs after X, then X. Without a bias, X moves up."""
    count = len(_FORMS[op.type].operands)
    has_bias = len(op.inputs) > count and op.inputs[count] is not None
    wanted = [op.needs(i) for i in range(1, count + has_bias)]
    wanted.append(op.needs(0) and not op.arg("no_gradient_to_input"))
    args = op.args if has_bias else op.args | {"no_bias": 1}
    *others, dx = g.call(
        _FORMS[op.type].backward, *op.inputs[:count], op.grad(), outputs=wanted, **args
    )
    return [dx, *others]


@gradient(**{form.backward: name for name, form in _FORMS.items()})
def convolution_gradient(g: Builder, op: Op) -> Gradients:
    return _FORMS[op.partner].through_gradient(g, op)


@gradient("ConvFilterGradient")
def filter_gradient(g: Builder, op: Op) -> Gradients:
    return _FORMS["Conv"].through_gradient(g, op, ["filter"])


@gradient("ConvDataGradient")
def data_gradient(g: Builder, op: Op) -> Gradients:
    return _FORMS["Conv"].through_gradient(g, op, ["X"])


@gradient("ConvBiasGradient")
def bias_gradient(g: Builder, op: Op) -> Gradients:
    return [over_channels(g, op, op.grad(), op.inputs[0])]


@gradient("DeformConvDerivative")
def deformable_derivative(g: Builder, op: Op) -> Gradients:
    return _FORMS["DeformConv"].through_derivative(g, op)
