"""Tests that are compared with a recording of an earlier run.

With OPREG_RECORD=1, or `-G` under `testWithArgs`, each test that uses this module's `given` writes
what `assertReferenceChecks` saw on a few fixed examples. Later runs replay the recording.

A recording is an .npz file. `version` is 1, and call N has `N/op` (an OperatorDef) and
`N/gradient` (a NetDef) as bytes, and `N/in/I` and `N/out/J`, each a TensorProto as bytes.
"""

import argparse
import functools
import inspect
import os
import sys
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hypothesis
import numpy as np

from opreg.compat.testing.device_checker import named_inputs
from opreg.compat.testing.hypothesis_test_util import (
    Device,
    HypothesisTestCase,
    cpu_do,
    runOpOnInput,
)
from opreg.errors import Error
from opreg.graph.autodiff.backward import differentiate
from opreg.graph.schema import Effect, schema_of
from opreg.graph.tensors import Array, array_to_proto, proto_to_array
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef, TensorProto
from opreg.testing.tolerances import CheckFailure, assert_close

__all__ = ["SerializedTestCase", "given", "testWithArgs"]

_VERSION = 1


class _Call(NamedTuple):
    op: OperatorDef
    gradient: NetDef
    inputs: list[Array]
    outputs: list[Array]

    @classmethod
    def make(cls, op: OperatorDef, inputs: Sequence[Any]) -> "_Call":
        feeds = named_inputs(op, inputs)
        try:
            gradient = NetDef(op=differentiate([op], {op.output[0]: f"{op.output[0]}_grad"}).ops)
        except (Error, IndexError):
            gradient = NetDef()
        values = [feeds.get(name, np.zeros(0)).copy() for name in op.input]
        return cls(
            OperatorDef.FromString(op.SerializeToString()),
            gradient,
            values,
            runOpOnInput(cpu_do, op, values),
        )

    def assert_matches(self, recorded: "_Call") -> None:
        if self.op != recorded.op:
            raise CheckFailure(f"the operator is\n{self.op}but the recording has\n{recorded.op}")
        for op in (*self.gradient.op, *recorded.gradient.op):
            op.ClearField("name")  # It changes no result, and older recordings have none.
        if self.gradient != recorded.gradient:
            raise CheckFailure(
                f"the gradient is\n{self.gradient}but the recording has\n{recorded.gradient}"
            )
        repeatable = (
            self.op.device_option.HasField("random_seed")
            or Effect.RANDOM not in schema_of(self.op.type).effects
        )
        for name, actual, expected in zip(
            self.op.output, self.outputs, recorded.outputs, strict=True
        ):
            if actual.dtype != expected.dtype:
                raise CheckFailure(
                    f"{name} is {actual.dtype}, but the recording has {expected.dtype}"
                )
            if repeatable:
                assert_close(actual, expected, f"{name}, against the recording")


def _write(path: Path, calls: list[_Call]) -> None:
    messages: dict[str, Any] = {}
    for n, call in enumerate(calls):
        messages |= {f"{n}/op": call.op, f"{n}/gradient": call.gradient}
        messages |= {f"{n}/in/{i}": array_to_proto(x) for i, x in enumerate(call.inputs)}
        messages |= {f"{n}/out/{j}": array_to_proto(y) for j, y in enumerate(call.outputs)}
    arrays: dict[str, Any] = {
        key: np.frombuffer(m.SerializeToString(), np.uint8) for key, m in messages.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial.npz")
    np.savez_compressed(partial, version=_VERSION, **arrays)
    partial.replace(path)


def _read(path: Path) -> list[_Call]:
    with np.load(path) as data:
        if data["version"] > _VERSION:
            raise CheckFailure(f"{path} was recorded by a later opreg, in format {data['version']}")

        def tensors(prefix: str, count: int) -> list[Array]:
            return [
                proto_to_array(TensorProto.FromString(data[f"{prefix}/{i}"].tobytes()))
                for i in range(count)
            ]

        calls = []
        for n in range(sum(key.endswith("/op") for key in data.files)):
            op = OperatorDef.FromString(data[f"{n}/op"].tobytes())
            gradient = NetDef.FromString(data[f"{n}/gradient"].tobytes())
            calls.append(
                _Call(
                    op,
                    gradient,
                    tensors(f"{n}/in", len(op.input)),
                    tensors(f"{n}/out", len(op.output)),
                )
            )
    return calls


def given(*args: Any, **kwargs: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """`hypothesis.given`, for a method of SerializedTestCase that may be recorded."""

    def decorate(method: Callable[..., None]) -> Callable[..., None]:
        def on_fixed_examples(case: unittest.TestCase) -> None:
            @functools.wraps(method, updated=())  # Leaves behind the method's own settings.
            def copy(*values: Any, **named: Any) -> None:
                method(*values, **named)

            settings = hypothesis.settings(
                max_examples=3,
                deadline=None,
                database=None,
                derandomize=False,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            hypothesis.seed(0)(settings(hypothesis.given(*args, **kwargs)(copy)))(case)

        test: Any = hypothesis.given(*args, **kwargs)(method)
        test.on_fixed_examples = on_fixed_examples
        return test

    return decorate


class SerializedTestCase(HypothesisTestCase):
    _calls: list[_Call] | None = None  # A list while the fixed examples run.
    _disabled = False

    def get_output_dir(self) -> str:
        """Return OPREG_RECORDINGS, or else `recordings` beside the test's file."""
        return os.environ.get("OPREG_RECORDINGS") or str(
            Path(inspect.getfile(type(self))).parent / "recordings"
        )

    def get_output_filename(self) -> str:
        return (
            f"{Path(inspect.getfile(type(self))).stem}.{type(self).__name__}.{self._testMethodName}"
        )

    def set_disable_serialized_check(self, val: bool) -> Any:
        """Return a context manager, inside which calls are not recorded."""
        from unittest import mock

        return mock.patch.object(self, "_disabled", val)

    def assertReferenceChecks(
        self,
        device_option: Device,
        op: OperatorDef,
        inputs: Sequence[Any],
        *args: Any,
        **kwargs: Any,
    ) -> list[Any]:
        if self._calls is not None and not self._disabled:
            self._calls.append(_Call.make(op, inputs))  # First, since a reference may alter inputs.
        return super().assertReferenceChecks(device_option, op, inputs, *args, **kwargs)

    def _callTestMethod(self, method: Callable[[], None]) -> None:
        method()
        if not hasattr(method, "on_fixed_examples"):
            return
        path = Path(self.get_output_dir(), f"{self.get_output_filename()}.npz")
        recording = os.environ.get("OPREG_RECORD", "0") not in ("", "0")
        if recording or path.exists():
            self._calls = []
            method.on_fixed_examples(self)
            (_write if recording else _compare)(path, self._calls)


def _compare(path: Path, calls: list[_Call]) -> None:
    recorded = _read(path)
    for old in recorded:
        _Call.make(old.op, old.inputs).assert_matches(old)
    # Another version of hypothesis draws other examples, which say nothing of the recording.
    if len(calls) == len(recorded) and all(
        list(map(array_to_proto, new.inputs)) == list(map(array_to_proto, old.inputs))
        for new, old in zip(calls, recorded, strict=True)
    ):
        for new, old in zip(calls, recorded, strict=True):
            new.assert_matches(old)


def testWithArgs() -> None:
    """`unittest.main`, with options to record."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-G", "--generate-serialized", action="store_true")
    parser.add_argument("-o", "--output")
    options, rest = parser.parse_known_args()
    if options.generate_serialized:
        os.environ["OPREG_RECORD"] = "1"
    if options.output:
        os.environ["OPREG_RECORDINGS"] = options.output
    unittest.main(argv=[sys.argv[0], *rest])


vars(testWithArgs)["__test__"] = False
