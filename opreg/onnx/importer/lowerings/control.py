"""If, Loop and Scan, as If and While operators over variables that their nets overwrite."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from opreg.errors import Error
from opreg.onnx.importer.builder import Builder, Shape, TensorList, Value
from opreg.onnx.importer.table import Node, Results, lowering
from opreg.onnx.importer.tensors import Unsupported
from opreg.onnx.importer.value_types import learn, read_shape


def _blobs(values: Sequence[Value]) -> list[Value]:
    return [part for x in values for part in (x.parts if isinstance(x, TensorList) else [x])]


def _declared(g: Builder, like: Value, hint: str) -> Value:
    if isinstance(like, TensorList):
        return TensorList(g, parts=tuple(_declared(g, part, hint) for part in like.parts))
    variable = g.variable(hint)
    variable.dtype = like.dtype
    return variable


def _variable(g: Builder, first: Value, shape: Shape | None = None) -> Value:
    variable = _declared(g, first, "state")
    variable.shape = shape
    _assign(g, [variable], [first])
    return variable


def _counted(values: Sequence[Value], count: int) -> Sequence[Value]:
    if len(values) != count:
        raise Error(f"the graph must give {count} outputs here, got {len(values)}")
    return values


def _assign(g: Builder, variables: Sequence[Value], values: Sequence[Value]) -> None:
    """Assign all at once, for a body may swap its states."""
    for variable, value in zip(variables, _counted(values, len(variables)), strict=True):
        if isinstance(variable, TensorList) != isinstance(value, TensorList):
            raise Unsupported("a sequence in turn with a tensor, or with a value of unknown type")
    variables = _blobs(variables)
    pairs = [(v, x) for v, x in zip(variables, _blobs(values), strict=True) if v is not x]
    for variable, value in [(v, g.Copy(x) if x in variables else x) for v, x in pairs]:
        g.Copy(value, outputs=[variable])


def _branch(
    g: Builder,
    condition: Value,
    writes: Sequence[Value],
    then: Callable[[], object],
    otherwise: Callable[[], object],
) -> None:
    with g.nested() as then_net:
        then()
    with g.nested() as else_net:
        otherwise()
    reads = dict.fromkeys(then_net.reads() + else_net.reads())
    g.If(condition, *reads, outputs=_blobs(writes), then_net=then_net, else_net=else_net)


@lowering("If")
def if_(g: Builder, n: Node) -> Results:
    (condition,) = n.inputs
    if condition.known is not None and condition.known.size == 1:
        return n["then_branch" if condition.known.item() else "else_branch"]()
    results: list[Value] = []
    branches: list[list[Value]] = []

    def lower(name: str) -> None:
        branches.append(n[name]())
        if not results:  # The first branch tells which are sequences.
            results.extend(_declared(g, x, "result") for x in _counted(branches[0], len(n.outputs)))
        _assign(g, results, branches[-1])

    _branch(g, condition, results, lambda: lower("then_branch"), lambda: lower("else_branch"))
    for result, a, b in zip(results, *branches, strict=True):
        result.dtype = b.dtype if a.dtype is None else a.dtype
        if a.shape is not None and b.shape is not None and a.rank == b.rank:
            pairs = zip(a.shape, b.shape, strict=True)
            result.shape = tuple(i if i == j else None for i, j in pairs)
    return results


class _Loop:
    """A counted loop that carries states, and stacks the other results of its steps."""

    def __init__(self, g: Builder, states: Sequence[Value], graph: onnx.GraphProto | None) -> None:
        self.g, self.states = g, states
        self._declared = graph.output[len(states) :] if graph else []
        self.step = _variable(g, g.constant(0), ())

    def run(self, test: Callable[[], Value], body: Callable[[], list[Value]]) -> list[Value]:
        """Return the stacks. `body` returns the next states, then the rows to stack."""
        g, going = self.g, self.g.variable("going")
        with g.nested() as loop_net:
            results = body()
            rows = results[len(self.states) :]
            stacks = [g.variable("stack") for _ in rows]
            for stack, row in zip(stacks, rows, strict=True):
                self._push(stack, row)
            _assign(g, [*self.states, self.step], [*results[: len(self.states)], self.step + 1])
            g.Copy(test(), outputs=[going])
        for j, (stack, row) in enumerate(zip(stacks, rows, strict=True)):  # For a loop of no steps.
            empty = Value(g, shape=row.shape)
            learn(empty, None, read_shape(self._declared[j].type) if self._declared else None)
            shape = [0, *(size or 0 for size in empty.shape or ())]
            g.Copy(np.empty(shape, np.float32 if row.dtype is None else row.dtype), outputs=[stack])
        g.Copy(test(), outputs=[going])
        writes = [*_blobs(self.states), *stacks, self.step]
        g.While(going, *loop_net.reads(), outputs=writes, loop_net=loop_net)
        filled = [g.slice(stack, 0, g.FlattenToVec(self.step)) for stack in stacks]
        for result, row in zip(filled, rows, strict=True):
            result.dtype = row.dtype
            result.shape = None if row.shape is None else (None, *row.shape)
        return filled

    def _push(self, stack: Value, row: Value) -> None:
        """The stack doubles when it is full, so that a loop takes time linear in its steps."""
        g = self.g
        row = g.ExpandDims(row, dims=[0])

        def grow() -> None:
            _branch(
                g,
                self.step > 0,
                [stack],
                lambda: g.Copy(g.Concat(stack, stack, axis=0), outputs=[stack]),
                lambda: g.Copy(row, outputs=[stack]),
            )

        _branch(g, g.EQ(g.dim(stack, 0), self.step), [stack], grow, lambda: None)
        g.ScatterAssign(stack, g.FlattenToVec(self.step), row, outputs=[stack])


@lowering("Loop")
def loop(g: Builder, n: Node) -> Results:
    count, condition, *initial = n.inputs
    going = _variable(g, condition or g.constant(True))
    states = [_variable(g, x) for x in initial]
    steps = _Loop(g, [going, *states], n["body"].graph)

    def test() -> Value:
        # ONNX's text ignores the body's condition if there is no first one. ONNX Runtime obeys it,
        # and ONNX Script's `for` with `break` depends on that.
        return g.And(going, steps.step < count) if count else going

    stacks = steps.run(test, lambda: n["body"](steps.step, going, *states))
    for state in states:
        state.shape = None  # What the body declares holds for its inputs, not for its results.
    return [*states, *stacks]


def _options(n: Node, name: str, count: int) -> list[int]:
    values = n[name] or [0] * count
    if len(values) != count:
        raise Error(f"{name} must have {count} values, got {len(values)}")
    return values


def _scan(g: Builder, n: Node, inputs: Sequence[Value], directions: str) -> list[Value]:
    count = n["num_scan_inputs"]
    if not 1 <= count <= len(inputs):
        raise Error(f"num_scan_inputs must be from 1 to {len(inputs)}, got {count}")
    states, sequences = [_variable(g, x, x.shape) for x in inputs[:-count]], inputs[-count:]
    axes, backward = _options(n, "scan_input_axes", count), _options(n, directions, count)
    length, *others = map(g.dim, sequences, axes)
    for other in others:
        g.Assert(g.EQ(length, other), outputs=0, error_msg="Scan: its inputs differ in length")
    steps = _Loop(g, states, n["body"].graph)

    def element(x: Value, axis: int, reverse: int) -> Value:
        y = g.Gather(x, -1 - steps.step if reverse else steps.step, axis=axis, wrap_indices=1)
        y.dtype = x.dtype
        if x.shape:
            y.shape = tuple(size for i, size in enumerate(x.shape) if i != axis % len(x.shape))
        return y

    def body() -> list[Value]:
        return n["body"](*states, *map(element, sequences, axes, backward))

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

    stacks = steps.run(lambda: steps.step < length, body)
    where = (_options(n, f"scan_output_{name}", len(stacks)) for name in ("axes", "directions"))
    return [*states, *map(placed, stacks, *where)]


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
