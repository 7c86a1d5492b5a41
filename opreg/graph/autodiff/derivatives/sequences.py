"""Gradients of the operators that pad, mask and choose from sequences."""

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, gradient


def _new_lengths(g: Builder, op: Op) -> Value | None:
    """Return the lengths after AddPadding or RemovePadding, which need not have been asked for."""
    if op.node.input(1) is None:
        return None
    given = op.outputs[1] if len(op.outputs) > 1 else None
    return given or g.call(op.type, *op.inputs[:2], outputs=2, **op.args)[1]


@gradient("AddPadding")
def add_padding(g: Builder, op: Op) -> Gradients:
    operands, start, end = (op.grad(), _new_lengths(g, op)), op.node.input(2), op.node.input(3)
    sums = g.GatherPadding(*operands, outputs=2 if end else 1, **op.args)
    pads = [
        pad and g.ResizeLike(total, pad) for pad, total in zip((start, end), sums, strict=False)
    ]
    return [g.RemovePadding(*operands, **op.args), None, *pads]


@gradient("RemovePadding")
def remove_padding(g: Builder, op: Op) -> Gradients:
    return [g.AddPadding(op.grad(), _new_lengths(g, op), **op.args)]


@gradient("GatherPadding")
def gather_padding(g: Builder, op: Op) -> Gradients:
    inner, lengths = g.RemovePadding(*op.inputs, outputs=2, **op.args)
    pads = [op.grad(j) for j, output in enumerate(op.outputs) if output]
    return [g.AddPadding(g.fill(inner, 0), lengths, *pads, **op.args)]


@gradient("SequenceMask")
def sequence_mask(g: Builder, op: Op) -> Gradients:
    return [g.SequenceMask(op.grad(), *op.inputs[1:], **op.args | {"grad": 1})]


@gradient("CopyRowsToTensor")
def copy_rows(g: Builder, op: Op) -> Gradients:
    _, indices, row = op.inputs
    others = g.CopyRowsToTensor(op.grad(), indices, g.fill(row, 0))
    return [others, None, g.ReduceFrontSum(op.grad() - others)]


@gradient("LengthsTopKGradient")
def lengths_top_k_gradient(g: Builder, op: Op) -> Gradients:
    return [None, None, g.LengthsTopK(op.grad(), *op.inputs[:2], **op.args)]


@gradient("FlexibleTopKGradient")
def flexible_top_k_gradient(g: Builder, op: Op) -> Gradients:
    _, counts, _, positions = op.inputs
    return [None, None, g.FlexibleTopK(op.grad(), counts, positions)]
