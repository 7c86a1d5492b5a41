"""Gradients of the convolution family."""

from opreg.graph.autodiff.derivatives._multilinear import Multilinear, over_channels
from opreg.graph.autodiff.table import gradient

_PLAIN = ("X", "filter"), ("filter", "bias", "X")
_DEFORMED = ("X", "position", "filter"), ("position", "filter", "bias", "X")
_CONV = Multilinear("Conv", "ConvGradient", *_PLAIN)

_CONV.register()
Multilinear("Conv1D", "Conv1DGradient", *_PLAIN).register()
Multilinear("Conv2D", "Conv2DGradient", *_PLAIN).register()
Multilinear("Conv3D", "Conv3DGradient", *_PLAIN).register()
Multilinear("ConvTranspose", "ConvTransposeGradient", *_PLAIN).register()
for _name in ("LC", "LC1D", "LC2D", "LC3D"):
    Multilinear(_name, f"{_name}Gradient", *_PLAIN, local=True).register()
Multilinear("DeformConv", "DeformConvGradient", *_DEFORMED, "DeformConvDerivative").register()

gradient("ConvFilterGradient")(lambda g, op: _CONV.through_gradient(g, op, ["filter"]))
gradient("ConvDataGradient")(lambda g, op: _CONV.through_gradient(g, op, ["X"]))
gradient("ConvBiasGradient")(lambda g, op: [over_channels(g, op, op.grad(), op.inputs[0])])
