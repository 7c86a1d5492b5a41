"""Operators that only move elements."""

from opreg.graph.ir import Value
from opreg.onnx.importer.builder import END, MAX_RANK, Builder
from opreg.onnx.importer.table import Node, Results, as_stored, lowering, rename, same

rename("Expand")
rename("Flatten", args=same("axis"))
rename("Concat", since=4, args=same("axis"))
rename("Transpose", args={"perm": "axes"})
lowering("Identity", "OptionalGetElement")(lambda g, n: n.inputs[0])
lowering("Squeeze")(lambda g, n: g.call_with("Squeeze", n.inputs[0], {"dims": n.operand("axes")}))

as_stored("Identity", "Shape", "Size", "Reshape", "Transpose", "Slice")


@lowering("OptionalHasElement")
def optional_has_element(g: Builder, n: Node) -> Value:
    """Only tensors come this far: there are no optional values."""
    return g.constant(n.inputs[0] is not None)


@lowering("Shape")
def shape(g: Builder, n: Node) -> Value:
    return g.dims(n.inputs[0], n["start"] or 0, END if n["end"] is None else n["end"])


@lowering("Size")
def size(g: Builder, n: Node) -> Value:
    (x,) = n.inputs
    # Function bodies branch on ranks, which are fixed even where sizes are not.
    if x in g.shapes and x.shape and x.shape[0] is not None:
        return g.constant(x.shape[0])
    return g.Size(x)


@lowering("Reshape", since=5)
def reshape(g: Builder, n: Node) -> Value:
    x, new = n.inputs
    y = g.call_with("Reshape", x, {"shape": new}, allow_zero=bool(n["allowzero"]))
    if y.shape is None and new.rank == 1 and new.shape[0] in range(MAX_RANK + 1):
        y.shape = (None,) * new.shape[0]
    return y


@lowering("Unsqueeze")
def unsqueeze(g: Builder, n: Node) -> Value:
    return g.call_with("ExpandDims", n.inputs[0], {"dims": n.operand("axes")})


@lowering("Tile", since=6)
def tile(g: Builder, n: Node) -> Value:
    return g.call_with("NumpyTile", n.inputs[0], {"repeats": n.inputs[1]})


def _at_least(x: Value | None, least: int) -> bool:
    return x is None or (x.known is not None and bool((x.known >= least).all()))


@lowering("Slice")
def slice_(g: Builder, n: Node) -> Value:
    bounds = {name: n.operand(name) for name in ("starts", "ends", "axes", "steps")}
    x, starts, axes = n.inputs[0], bounds["starts"], bounds["axes"]
    if not (_at_least(bounds["steps"], 1) or _at_least(starts, -1)):
        # Backward from before the first element, ONNX takes that element, and NumPy nothing.
        sizes = g.Gather(g.dims(x), axes or g.arange(g.dim(starts, 0)), wrap_indices=1)
        bounds["starts"] = g.Max(starts, g.cast_like(g.Negative(sizes), starts))
    return g.call_with("StridedSlice", x, bounds)


@lowering("Split", since=2)
def split(g: Builder, n: Node) -> Results:
    uneven = 1 if n["num_outputs"] else None
    sizes = {"split": n.operand("split")}
    return g.call_with(
        "Split", n.inputs[0], sizes, axis=n["axis"], uneven=uneven, outputs=len(n.outputs)
    )


@lowering("Pad", since=2)
def pad(g: Builder, n: Node) -> Value:
    x, pads, axes = n.inputs[0], n.operand("pads"), n.operand("axes")
    if n["mode"] == "constant" and (constant := n.operand("constant_value")):
        return g.Pad(x, pads, axes, constant)
    if n["mode"] != "constant" and isinstance(pads, Value):
        # ONNX crops first, and so never copies from what it crops.
        crops, pads = g.Min(pads, 0), g.Max(pads, 0)
        if crops.known is None or crops.known.any():
            x = g.Pad(x, crops, axes)
    return g.call_with("Pad", x, {"pads": pads, "axes": axes}, mode=n["mode"], value=n["value"])


@lowering("DepthToSpace")
def depth_to_space(g: Builder, n: Node) -> Value:
    (x,), block = n.inputs, n["blocksize"]
    batch, channels, height, width = g.Split(g.dims(x), axis=0, outputs=4)
    depth = channels / block**2
    if n["mode"] == "CRD":
        parts, order = (depth, block, block), [0, 1, 4, 2, 5, 3]
    else:
        parts, order = (block, block, depth), [0, 3, 4, 1, 5, 2]
    moved = g.Transpose(g.reshape(x, batch, *parts, height, width), axes=order)
    return g.reshape(moved, batch, depth, height * block, width * block)


@lowering("SpaceToDepth")
def space_to_depth(g: Builder, n: Node) -> Value:
    (x,), block = n.inputs, n["blocksize"]
    batch, channels, height, width = g.Split(g.dims(x), axis=0, outputs=4)
    rows, columns = height / block, width / block
    blocks = g.reshape(x, batch, channels, rows, block, columns, block)
    order = [0, 1, 3, 5, 2, 4] if n["mode"] == "CRD" else [0, 3, 5, 1, 2, 4]
    return g.reshape(g.Transpose(blocks, axes=order), batch, channels * block**2, rows, columns)
