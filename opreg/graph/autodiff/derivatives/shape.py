"""Gradients of the shape family. Each is another movement, so higher orders come for free."""

from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.table import Gradients, Op, gradient

gradient("ExpandDims")(lambda g, op: [g.Squeeze(op.grad(), *op.inputs[1:], **op.args)])
gradient("Slice")(lambda g, op: [g.SliceGradient(*op.inputs, op.grad(), **op.args)])


@gradient("Reshape")
def reshape(g: Builder, op: Op) -> Gradients:
    if len(op.outputs) < 2 or op.outputs[1] is None:
        return [g.ResizeLike(op.grad(), op.inputs[0])]
    # Unlike X, the old shape survives a Reshape in place. Caffe2 needs both outputs.
    return g.Reshape(op.grad(), op.outputs[1], outputs=2)[:1]


@gradient("Squeeze")
def squeeze(g: Builder, op: Op) -> Gradients:
    if len(op.inputs) == 1 and "dims" not in op.args:
        return [g.ResizeLike(op.grad(), op.inputs[0])]
    return [g.ExpandDims(op.grad(), *op.inputs[1:], **op.args)]


@gradient("Concat", "DepthConcat")
def concat(g: Builder, op: Op) -> Gradients:
    if op.arg("add_axis"):
        sizes = []
    elif len(op.outputs) > 1 and op.outputs[1] is not None:
        sizes = [op.outputs[1]]
    else:
        axis = op.args.get("axis", 3 if op.node.is_channels_last else 1)
        sizes = [g.Concat(*(g.Shape(part, axes=[axis]) for part in op.inputs), axis=0)]
    pieces = g.Split(op.grad(), *sizes, outputs=len(op.inputs), **op.args_for("Split"))
    return list(map(g.CastLike, pieces, op.inputs)) if op.arg("widen") else pieces


@gradient("Split", "DepthSplit", "SplitByLengths")
def split(g: Builder, op: Op) -> Gradients:
    parts = map(op.grad, range(len(op.outputs)))
    return g.Concat(*parts, outputs=2, **op.args_for("Concat"))[:1]


@gradient("SliceGradient")
def slice_gradient(g: Builder, op: Op) -> Gradients:
    bounds = op.inputs[1:-1]
    return [None] * (1 + len(bounds)) + [g.Slice(op.grad(), *bounds, **op.args)]


@gradient("SliceAdd")
def slice_add(g: Builder, op: Op) -> Gradients:
    return [op.grad(), *slice_gradient(g, op)[1:]]


@gradient("StridedSliceAdd")
def strided_slice_add(g: Builder, op: Op) -> Gradients:
    return [op.grad(), g.StridedSlice(op.grad(), *op.inputs[2:], **op.args)]


@gradient("Transpose")
def transpose(g: Builder, op: Op) -> Gradients:
    given = op.args.get("axes", [])
    axes = [given] if isinstance(given, int) else given
    inverse = sorted(range(len(axes)), key=lambda i: axes[i] % len(axes))
    return [g.Transpose(op.grad(), axes=inverse or None)]


@gradient("Pad")
def pad(g: Builder, op: Op) -> Gradients:
    x, *where = op.inputs[:3]
    dx = g.PadGradient(op.grad(), *where, **op.args)
    if not op.needs(3):
        return [dx]
    border = g.Pad(g.fill(x, 0), *where, **op.args | {"value": 1.0})
    return [dx, None, None, g.ResizeLike(g.SumElements(op.grad() * border), op.inputs[3])]


@gradient(PadGradient="Pad", PadImageGradient="PadImage")
def pad_gradient(g: Builder, op: Op) -> Gradients:
    args = op.args
    args["value"] = 0.0
    return [g.call(op.partner, op.grad(), *op.inputs[1:], **args)]
