"""Runs an operator's records under hypothesis, and reports the smallest failure."""

import sys
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from opreg.errors import Error
from opreg.graph.schema import schema_of
from opreg.graph.tensors import Array, DType, is_float
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Draw, Mode
from opreg.testing.checks import Trial, check_inference
from opreg.testing.records import Record, records_of
from opreg.testing.tolerances import CheckFailure


def check_operator(name: str, examples: int = 8, seed: int = 0) -> int:
    """Run every check on an operator, and return how many cases passed.

    Each float type gets `examples` ordinary cases. The same seed draws the same cases.
    """
    schema_of(name)
    if not records_of(name):
        raise CheckFailure(f"{name} has no record")
    return sum(_check_record(record, examples, seed) for record in records_of(name))


def _check_record(record: Record, examples: int, seed: int) -> int:
    dtypes, few = record.dtypes, max(examples // 3, 2)
    runs = [([dtype], Mode.ORDINARY, examples if is_float(dtype) else few) for dtype in dtypes]
    runs += [(dtypes, Mode.EMPTY, max(examples // 2, 2)), (dtypes, Mode.LOWEST_RANK, few)]
    runs += [([dtype], Mode.LARGE_VALUES, few) for dtype in dtypes if dtype == np.float16]
    return sum(
        _Search(record, mode).run(kinds, count, seed * 1000 + i)
        for i, (kinds, mode, count) in enumerate(runs)
    )


class _Search:
    def __init__(self, record: Record, mode: Mode) -> None:
        self._record, self._mode = record, mode
        self._passed = 0
        self._trial: Trial | None = None

    def run(self, dtypes: list[DType], examples: int, seed: int) -> int:
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            derandomize=False,
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.data())
        def test(data: st.DataObject) -> None:
            self._check(Draw(data.draw, data.draw(st.sampled_from(dtypes)), self._mode))

        try:
            test()
        except (AssertionError, Error) as error:
            # Hypothesis runs the smallest failure last.
            steps = "" if self._trial is None else f"\n\n{_reproduction(self._trial)}"
            raise CheckFailure(f"{self._record.name}: {error}{steps}") from error
        return self._passed

    def _check(self, d: Draw) -> None:
        record, self._trial = self._record, None
        if record.cases is None:
            record.function(d, Workspace(seed=d.integer(0, 2**16)))
        else:
            case = (
                d(record.cases) if isinstance(record.cases, st.SearchStrategy) else record.cases(d)
            )
            self._trial = trial = Trial(record, case, d.dtype)
            outputs = trial.run()
            trial.check_values(outputs)
            check_inference(trial.op, case.inputs, outputs)
            trial.check_in_place(outputs)
            trial.check_backends(outputs)
            if self._mode is not Mode.LARGE_VALUES:
                trial.check_gradients()
            if d.dtype == record.dtypes[0]:
                trial.check_rerun(outputs)
                trial.check_misuse()
        self._passed += 1


def _literal(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    array: Array = value.astype(np.float32) if value.dtype.name == "bfloat16" else value
    dtype = "ml_dtypes.bfloat16" if value.dtype.name == "bfloat16" else repr(value.dtype.name)
    if array.size == 0:
        return f"np.zeros({array.shape}, {dtype})"
    text = np.array2string(
        array, sys.maxsize, separator=", ", threshold=sys.maxsize, floatmode="unique"
    )
    return f"np.array({' '.join(text.split())}, {dtype})"


def _reproduction(trial: Trial) -> str:
    """Return a script that makes the failing call."""
    op = trial.op
    args = "".join(f", {name}={_literal(value)}" for name, value in trial.case.args.items())
    return "\n".join(
        [
            "import ml_dtypes, numpy as np, opreg.core",
            "from numpy import inf, nan",
            "ws = opreg.Workspace()",
            *(f"ws[{name!r}] = {_literal(x)}" for name, x in trial.feeds.items()),
            f"ws.run(opreg.core.CreateOperator({op.type!r}, {op.input[:]}, {op.output[:]}{args}))",
        ]
    )
