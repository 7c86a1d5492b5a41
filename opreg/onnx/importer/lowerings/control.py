"""If, Loop and Scan, as If and While operators over variables that their nets overwrite."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.onnx.importer.builder import Builder, TensorList
from opreg.onnx.importer.lowerings.bags import embedding_bag
from opreg.onnx.importer.table import Node, Results, lowering
from opreg.onnx.importer.value_types import learn, read_shape
from opreg.onnx.tensors import Unsupported


def _blobs(values: Iterable[Value]) -> list[Value]:
    return [
        y for x in values for y in ([*x.buffers, x.count] if isinstance(x, TensorList) else [x])
    ]


def _rebuilt(like: Value, blob_for: Callable[[Value], Value]) -> Value:
    """Return a tensor or a sequence that has another blob in place of each of its own."""
    *buffers, last = map(blob_for, _blobs([like]))
    return TensorList(like.g, buffers=buffers, count=last) if buffers else last


def _variable(like: Value) -> Value:
    variable = like.g.variable("state")
    variable.dtype = like.dtype
    return variable


def _counted(values: Sequence[Value], count: int) -> Sequence[Value]:
    if len(values) != count:
        raise Error(f"the graph must give {count} outputs here, got {len(values)}")
    return values


def _pairs(these: Sequence[Value], those: Sequence[Value]) -> list[tuple[Value, Value]]:
    for a, b in zip(these, _counted(those, len(these)), strict=True):
        if isinstance(a, TensorList) != isinstance(b, TensorList):
            raise Unsupported("a sequence in turn with a tensor, or with a value of unknown type")
    return list(zip(_blobs(these), _blobs(those), strict=True))


def _assign(g: Builder, variables: Sequence[Value], values: Sequence[Value]) -> None:
    """Assign all at once, for a body may swap its states."""
    changes = {variable: x for variable, x in _pairs(variables, values) if variable is not x}
    for variable, x in [(v, g.Copy(x) if x in changes else x) for v, x in changes.items()]:
        g.Copy(x, outputs=[variable])


def _either(a: Value, b: Value) -> Value:
    result = _variable(b if a.dtype is None else a)
    if a.shape is not None and b.shape is not None and a.rank == b.rank:
        result.shape = tuple(i if i == j else None for i, j in zip(a.shape, b.shape, strict=True))
    return result


@lowering("If")
def if_(g: Builder, n: Node) -> Results:
    (condition,) = n.inputs
    if condition.known is not None and condition.known.size == 1:
        return n["then_branch" if condition.known.item() else "else_branch"]()
    before, nets, branches, tails = g.tails, {}, [], []
    for side in "then", "else":
        g.tails = dict(before)
        with g.nested() as nets[f"{side}_net"]:
            branches.append(_counted(n[f"{side}_branch"](), len(n.outputs)))
        tails.append(g.tails)
    pairs = _pairs(*branches)
    chosen = {(a, b): _either(a, b) for a, b in pairs if a is not b}
    blobs = (chosen.get(pair, pair[0]) for pair in pairs)
    results = [_rebuilt(x, lambda _: next(blobs)) for x in branches[0]]
    for net, values in zip(nets.values(), branches, strict=True):
        with g.nested(net):
            _assign(g, results, values)
    reads = {x: None for net in nets.values() for x in net.access.reads}
    g.If(condition, *reads, outputs=list(chosen.values()), **nets)
    ends = {buffer: (a, tails[1].get(buffer)) for buffer, a in tails[0].items()}
    g.tails = {
        buffer: a if a is b else chosen[a, b]
        for buffer, (a, b) in ends.items()
        if b and (a is b or (a, b) in chosen)
    }
    return results


class _Loop:
    """A counted loop that carries states, and stacks the other results of its steps."""

    def __init__(self, g: Builder, initial: Sequence[Value], graph: onnx.GraphProto | None) -> None:
        self.g, self._initial = g, [g.constant(0), *initial]
        self.step, *self.states = (_rebuilt(x, _variable) for x in self._initial)
        self.step.shape = ()
        self._declared = graph.output[len(initial) :] if graph else []

    def run(self, test: Callable[[], Value], body: Callable[[], list[Value]]) -> list[Value]:
        """Return the last states and the stacks. `body` returns the next states and the rows."""
        g, going, outer = self.g, self.g.variable("going"), self.g.tails
        g.tails = {x.buffers[0]: x.count for x in self.states if isinstance(x, TensorList)}
        with g.nested() as loop_net:
            results = body()
            nexts, rows = results[: len(self.states)], results[len(self.states) :]
            stacks = list(map(self._push, rows))
            _assign(g, [self.step, *self.states], [self.step + 1, *nexts])
            g.Copy(test(), outputs=[going])
        g.tails = outer
        states = list(map(self._in_place, self.states, self._initial[1:], nexts))
        _assign(g, [self.step, *states], self._initial)
        for j, (stack, row) in enumerate(zip(stacks, rows, strict=True)):  # For a loop of no steps.
            empty = Value(g, shape=row.shape)
            learn(empty, None, read_shape(self._declared[j].type) if self._declared else None)
            shape = [0, *(size or 0 for size in empty.shape or ())]
            g.Copy(np.empty(shape, np.float32 if row.dtype is None else row.dtype), outputs=[stack])
        g.Copy(test(), outputs=[going])
        writes = [*_blobs(states), *stacks, self.step]
        g.While(going, *loop_net.access.reads, outputs=writes, loop_net=loop_net)
        filled = [g.slice(stack, 0, g.FlattenToVec(self.step)) for stack in stacks]
        for result, row in zip(filled, rows, strict=True):
            learn(result, row.dtype, None if row.shape is None else (None, *row.shape))
        return states + filled

    def _push(self, row: Value) -> Value:
        g = self.g
        stack, row = g.variable("stack"), g.ExpandDims(row, dims=[0])
        with g.nested() as start:
            g.Copy(row, outputs=[stack])
        g.If(g.EQ(self.step, 0), row, stack, outputs=[stack], then_net=start)
        g.append(stack, g.FlattenToVec(self.step), row)
        return stack

    def _in_place(self, state: Value, first: Value, last: Value) -> Value:
        """If the body only appends to an outer loop's sequence, give it that one's buffers."""
        if not self.g.is_tail(first):
            return state
        assert isinstance(state, TensorList) and isinstance(first, TensorList)
        if _blobs([last])[0] is not state.buffers[0]:
            return state
        for own, outer in zip(state.buffers, first.buffers, strict=True):
            own.previous = outer
        self.g.tails[first.buffers[0]] = state.count
        return TensorList(self.g, buffers=first.buffers, count=state.count)


@lowering("Loop")
def loop(g: Builder, n: Node) -> Results:
    if pooled := embedding_bag(g, n):
        return pooled
    count, condition, *initial = n.inputs
    steps = _Loop(g, [condition or g.constant(True), *initial], n["body"].graph)
    going, *states = steps.states

    def test() -> Value:
        # ONNX's text ignores the body's condition if there is no first one. ONNX Runtime obeys it,
        # and ONNX Script's `for` with `break` depends on that.
        return g.And(going, steps.step < count) if count else going

    results = steps.run(test, lambda: n["body"](steps.step, going, *states))
    for state in states:
        state.shape = None  # What the body declares holds for its inputs, not for its results.
    return results[1:]


def _scan(g: Builder, n: Node, inputs: Sequence[Value], directions: str) -> list[Value]:
    count = n["num_scan_inputs"]
    if not 1 <= count <= len(inputs):
        raise Error(f"num_scan_inputs must be from 1 to {len(inputs)}, got {count}")
    initial, sequences = inputs[:-count], inputs[-count:]
    axes, backward = n.ints("scan_input_axes", count), n.ints(directions, count)
    length, *others = map(g.dim, sequences, axes)
    for other in others:
        g.require(g.EQ(length, other), "Scan: its inputs differ in length")
    steps = _Loop(g, initial, n["body"].graph)
    for state, first in zip(steps.states, initial, strict=True):
        state.shape = first.shape

    def element(x: Value, axis: int, reverse: int) -> Value:
        y = g.Gather(x, -1 - steps.step if reverse else steps.step, axis=axis, wrap_indices=1)
        y.dtype = x.dtype
        y.shape = x.shape and x.shape[:axis] + x.shape[axis:][1:]
        return y

    def body() -> list[Value]:
        return n["body"](*steps.states, *map(element, sequences, axes, backward))

    def placed(stack: Value, axis: int, reverse: int) -> Value:
        y = g.StridedSlice(stack, starts=[-1], ends=[-(2**63)], steps=[-1]) if reverse else stack
        y.dtype, y.shape = stack.dtype, stack.shape
        if not axis:
            return y
        if stack.shape is None:
            raise Unsupported("scan_output_axes, for an output of unknown rank")
        order = list(range(1, len(stack.shape)))
        order.insert(axis % len(stack.shape), 0)
        y = g.Transpose(y, axes=order)
        y.dtype, y.shape = stack.dtype, tuple(stack.shape[i] for i in order)
        return y

    stacks = steps.run(lambda: steps.step < length, body)[len(initial) :]
    where = (n.ints(f"scan_output_{name}", len(stacks)) for name in ("axes", "directions"))
    return [*steps.states, *map(placed, stacks, *where)]


@lowering("Scan", since=9)
def scan(g: Builder, n: Node) -> Results:
    return _scan(g, n, n.inputs, "scan_input_directions")


@lowering("Scan", since=8)
def batched_scan(g: Builder, n: Node) -> Results:
    """In opset 8 every input and output has a batch axis first."""
    lengths, *inputs = n.inputs
    if lengths:
        raise Unsupported("sequence_lens")
    batch, size = _Loop(g, [], None), g.dim(inputs[0], 0)

    def body() -> list[Value]:
        examples = [g.Gather(x, batch.step) for x in inputs]
        for example, x in zip(examples, inputs, strict=True):
            example.dtype, example.shape = x.dtype, x.shape and x.shape[1:]
        return _scan(g, n, examples, "directions")

    return batch.run(lambda: batch.step < size, body)
