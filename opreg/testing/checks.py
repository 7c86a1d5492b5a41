"""The checks that one case of one record goes through."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opreg import _native
from opreg.errors import Error
from opreg.graph.autodiff.table import is_differentiable
from opreg.graph.blobs import BlobReference
from opreg.graph.operators import CreateOperator
from opreg.graph.schema import Effect, positions, schema_of
from opreg.graph.shapes import TensorType, infer_operator
from opreg.graph.tensors import (
    DTYPE_NAMES,
    Array,
    DType,
    as_tensor_array,
    data_type_of,
    is_float,
    numpy_dtype,
)
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime.workspace import RandomState, Workspace
from opreg.testing import backends
from opreg.testing.cases import Case
from opreg.testing.gradients import Function, Pullback, check_pullback
from opreg.testing.records import Record, Typed, built_in_families
from opreg.testing.tolerances import (
    GRADIENTS,
    VALUES,
    CheckFailure,
    assert_close,
    assert_same,
    coarsest,
)


def _as_stored(value: Any) -> Any:
    """Round floats as an Argument does, so that the reference sees what the operator sees."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_as_stored, value))
    return float(np.float32(value)) if isinstance(value, float) else value


def _passes_gradients(op_type: str) -> bool:
    return is_differentiable(op_type) or schema_of(op_type).gradient.kind == "zero"


def _widened(x: Array | None) -> Array | None:
    return None if x is None else x.astype(np.float64 if is_float(x.dtype) else x.dtype)


def check_inference(
    op: OperatorDef, inputs: Sequence[Array | None], outputs: Sequence[Any], required: bool = False
) -> None:
    """Whatever can be inferred, from types alone or from values, must be what running gave."""
    types = [x if x is None else TensorType(data_type_of(x.dtype), x.shape) for x in inputs]
    tensors = [x if x is None else _native.Tensor.from_array(x) for x in inputs]
    for known in (types, tensors):
        for j, (inferred, y) in enumerate(zip(infer_operator(op, known), outputs, strict=True)):
            if inferred is None and required and known is tensors:
                raise CheckFailure(f"the shape of output {j} is not inferred")
            if (
                inferred
                and isinstance(y, np.ndarray)
                and inferred != (data_type_of(y.dtype), y.shape)
            ):
                raise CheckFailure(
                    f"output {j} is inferred as {numpy_dtype(inferred.data_type)}"
                    f"{list(inferred.shape)}, but is {y.dtype}{list(y.shape)}"
                )


class Trial:
    """One case of one operator."""

    def __init__(self, record: Record, case: Case, dtype: DType) -> None:
        self.record, self.case, self.dtype = record, case, dtype
        self.schema = schema_of(record.name)
        self.order = 0  # Of the gradient that is being checked.
        self.checked_order = 0
        names = record.input_names(len(case.inputs))
        self.names = ["" if x is None else name for name, x in zip(names, case.inputs, strict=True)]
        self.feeds = {name: x for name, x in zip(self.names, case.inputs, strict=True) if name}
        self.args = {name: _as_stored(value) for name, value in case.args.items()}
        self.expected = self._call_reference() if record.kind == "reference" else []
        count = case.outputs
        if count is None:
            count = len(self.expected) if record.kind == "reference" else self.schema.min_outputs
        self.pairs = [
            pair
            for pair in self.schema.in_place_pairs(len(self.names), count)
            if self.names[pair.input]
        ]
        required = {j: self.names[i] for i, j, must in self.pairs if must}
        self.op = self.operator(self.names, [required.get(j, f"y{j}") for j in range(count)])

    def _call_reference(self) -> list[Any]:
        inputs = [
            _widened(x) if self.record.widen else x if x is None else x.copy()
            for x in self.case.inputs
        ]
        with np.errstate(all="ignore"):
            result = self.record.function(*inputs, **self.args)
        if result is None:
            raise CheckFailure("the reference returned nothing")
        several = isinstance(result, (tuple, list)) and not isinstance(result, Typed)
        return list(result) if several else [result]

    def operator(self, inputs: Sequence[str], outputs: Sequence[str]) -> OperatorDef:
        blobs = ([BlobReference(name) for name in names] for names in (inputs, outputs))
        op = CreateOperator(self.record.name, next(blobs), next(blobs), **self.case.args)
        if Effect.RANDOM in self.schema.effects and not op.device_option.HasField("random_seed"):
            op.device_option.random_seed = 1
        return op

    def run(
        self, op: OperatorDef | None = None, feeds: dict[str, Array] | None = None
    ) -> list[Array]:
        """Return the outputs, having checked that the other inputs are as they were."""
        op, feeds = self.op if op is None else op, self.feeds if feeds is None else feeds
        workspace = Workspace(feeds, seed=0)
        workspace.create_net(op).run()
        for name in feeds.keys() - set(op.output):
            assert_same(workspace[name], feeds[name], f"input {name} after the run")
        return [workspace[name] for name in op.output]

    def _expected_dtype(self, j: int, values: Array) -> DType:
        if values.dtype != np.float64 or not self.record.widen:
            return values.dtype
        for i, output, _ in self.pairs:
            if output == j and is_float(self.case.inputs[i].dtype):
                return self.case.inputs[i].dtype
        return self.dtype if is_float(self.dtype) else np.dtype(np.float32)

    def check_values(self, outputs: list[Array], where: str = "") -> None:
        if self.record.kind == "invariant":
            verdict = self.record.function(outputs, *self.case.inputs, **self.args)
            if verdict is not None and not np.all(verdict):
                raise CheckFailure(f"the invariant does not hold{where}")
        for j, (actual, expected) in enumerate(zip(outputs, self.expected, strict=False)):
            if expected is None:
                continue
            values = as_tensor_array(expected.values if isinstance(expected, Typed) else expected)
            dtype = (
                expected.dtype if isinstance(expected, Typed) else self._expected_dtype(j, values)
            )
            if data_type_of(actual.dtype) != data_type_of(dtype):
                raise CheckFailure(f"output {j}{where} is {actual.dtype}, expected {dtype}")
            # A float64 result of float32 inputs may have been computed in float32.
            floats = [
                actual.dtype,
                *(x.dtype for x in self.feeds.values() if x.dtype == np.float32),
            ]
            assert_close(actual, values, f"output {j}{where}", VALUES[coarsest(*floats)])

    def _compare(self, actual: list[Array], expected: list[Array], where: str) -> None:
        for j, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"output {j} {where}")

    def check_in_place(self, outputs: list[Array]) -> None:
        for i, j, required in self.pairs:
            if not required and self.names[i] not in self.op.output:
                names = [self.names[i] if k == j else y for k, y in enumerate(self.op.output)]
                self._compare(
                    self.run(self.operator(self.names, names)), outputs, f"in place of input {i}"
                )

    def check_backends(self, outputs: list[Array]) -> None:
        for backend in (backends.ONE_THREAD, backends.SEVERAL_THREADS):
            with backend.active():
                self._compare(self.run(), outputs, f"on {backend.threads} threads")
        for backend in backends.other_instruction_sets():
            with backend.active():
                self.check_values(self.run(), f" on {backend.instruction_set}")
        if backends.has_cuda():
            self.check_cuda()

    def check_cuda(self) -> None:
        """The same values on a GPU, in place or not."""
        with backends.CUDA.active():
            outputs = self.run()
            self.check_values(outputs, " on CUDA")
            self.check_in_place(outputs)

    def check_rerun(self, outputs: list[Array]) -> None:
        """Run one created operator on a doubled batch and back, over stale outputs."""
        batch = next((x.shape[:1] for x in self.feeds.values() if x.ndim), None)
        doubled = {
            name: np.concatenate([x, x]) if x.shape[:1] == batch else x
            for name, x in self.feeds.items()
        }
        runs = [(self.feeds, outputs)] * 2
        with contextlib.suppress(Error):
            runs.insert(1, (doubled, self.run(feeds=doubled)))
        workspace = Workspace(self.feeds)
        net = workspace.create_net(self.op)
        for feeds, expected in [*runs, runs[0]]:
            for name, stale in zip(self.op.output, expected, strict=True):
                workspace[name] = np.full_like(stale, 77) if stale.dtype != object else stale
            workspace.update(feeds)
            workspace.random_state = RandomState(0, {})
            net.run()
            self._compare([workspace[name] for name in self.op.output], expected, "on a rerun")

    @property
    def gradient_outputs(self) -> list[str]:
        return [y for j, y in enumerate(self.op.output) if j in self.record.gradient_outputs]

    @property
    def wrt(self) -> list[str]:
        chosen = self.record.wrt if self.case.wrt is None else self.case.wrt
        floats = [name for name, x in self.feeds.items() if is_float(x.dtype)]
        return [name for name in floats if chosen is None or self.names.index(name) in chosen]

    @property
    def has_gradients(self) -> bool:
        return bool(self.wrt) and is_differentiable(self.record.name)

    def pullback(self) -> Pullback:
        forward = Function([self.op], self.feeds, self.gradient_outputs)
        return Pullback.seeded_at_random(forward, self.wrt)

    def check_gradients(self) -> None:
        """Check the widest dtype by finite differences, and the others against the widest."""
        if not self.has_gradients:
            return
        self.order = 1
        pullback = self.pullback()
        if pullback.seeds:
            self._check_gradients(pullback)
            self.checked_order = self.order
        self.order = 0

    def _check_gradients(self, pullback: Pullback) -> None:
        gradients = pullback.gradients()
        for name, gradient in gradients.items():
            if gradient.dtype != (dtype := self.feeds[name].dtype):
                raise CheckFailure(f"the gradient of {name} is {gradient.dtype}, expected {dtype}")
        if backends.has_cuda():
            types = [self.dtype, *(x.dtype for x in (*self.feeds.values(), *gradients.values()))]
            with backends.CUDA.active():
                for name, gradient in pullback.gradients().items():
                    what = f"the gradient of {name} on CUDA"
                    assert_close(gradient, gradients[name], what, GRADIENTS[coarsest(*types)])
        with backends.SEVERAL_THREADS.active():
            for name, gradient in pullback.gradients().items():
                assert_same(gradient, gradients[name], f"the gradient of {name} on several threads")
        widest = np.dtype(np.float64 if np.dtype(np.float64) in self.record.dtypes else np.float32)
        if self.dtype == widest or not is_float(self.dtype):
            check_pullback(pullback)
            backward = [op.type for op in pullback.function.ops]
            # An operator from outside may stop at the first order; opreg's own may not.
            if self.schema.family in built_in_families() or all(map(_passes_gradients, backward)):
                self.order = 2
                check_pullback(pullback.second_order(), "second-order gradient")
        else:
            self._check_against_wider(pullback, widest)

    def _check_against_wider(self, pullback: Pullback, widest: DType) -> None:
        def widen(arrays: dict[str, Array]) -> dict[str, Array]:
            return {
                name: x.astype(widest) if x.dtype == self.dtype else x for name, x in arrays.items()
            }

        wide = Function([self.op], widen(self.feeds), pullback.forward.outputs)
        results = wide.run()
        seeds = {y: seed.astype(results[y].dtype) for y, seed in pullback.seeds.items()}
        wide_pullback = Pullback(wide, seeds, pullback.wrt)
        if widest not in self.record.dtypes:  # No other run will check what this one relies on.
            check_pullback(wide_pullback)
        expected = wide_pullback.gradients()
        tolerance = GRADIENTS[
            coarsest(self.dtype, *(seed.dtype for seed in pullback.seeds.values()))
        ]
        for backend in [backends.Backend(), *backends.other_instruction_sets()]:
            with backend.active():
                for name, gradient in pullback.gradients().items():
                    assert_close(
                        gradient, expected[name], f"the {self.dtype} gradient of {name}", tolerance
                    )

    def _misuses(self) -> Iterator[tuple[str, OperatorDef, dict[str, Array]]]:
        ports, outputs = self.schema.inputs, self.op.output
        if self.schema.min_inputs:
            yield (
                "too few inputs",
                self.operator(self.names[: self.schema.min_inputs - 1], outputs),
                self.feeds,
            )
        if all(port.arity != "many" for port in ports):
            names = [*self.names, *["extra"] * (len(ports) + 1 - len(self.names))]
            yield (
                "too many inputs",
                self.operator(names, outputs),
                self.feeds | {"extra": np.zeros(1)},
            )
        for index, port in enumerate(ports):
            refused = [numpy_dtype(t) for t in DTYPE_NAMES if t not in port.data_types]
            for i, dtype in itertools.product(
                positions(ports, index, len(self.names)), refused[:1]
            ):
                if name := self.names[i]:
                    wrong = np.full(self.feeds[name].shape, b"" if dtype.kind == "O" else 0, dtype)
                    yield f"{dtype} for input {i}", self.op, self.feeds | {name: wrong}

    def check_misuse(self) -> None:
        """A wrong count or dtype must raise. Another rank may be valid, but must not crash."""
        for mistake, op, feeds in self._misuses():
            try:
                self.run(op, feeds)
            except Error:
                continue
            raise CheckFailure(f"the operator accepts {mistake}")
        for name, x in self.feeds.items():
            for other in (
                x[None],
                x[..., None],
                x.reshape(-1),
                x.reshape(-1)[:1].reshape(() if x.size else 0),
            ):
                workspace = Workspace(self.feeds | {name: other})
                try:
                    workspace.run(self.op)
                except Error:
                    for each, before in (self.feeds | {name: other}).items():
                        assert_same(workspace[each], before, f"input {each} after a refusal")
