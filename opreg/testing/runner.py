"""Runs an operator's records under hypothesis, and reports the smallest failure."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from opreg.errors import Error, warn
from opreg.graph.autodiff.table import is_differentiable
from opreg.graph.schema import schema_of
from opreg.graph.tensors import Array, DType, is_float
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Draw, Mode
from opreg.testing.checks import Trial, check_inference
from opreg.testing.records import Record, built_in_families, records_of
from opreg.testing.tolerances import CheckFailure


class Report(NamedTuple):
    cases: int  # That passed.
    order: int  # The highest of the gradients that were checked.
    skipped: str  # Why no gradient was checked, unless the operator or its records say it has none.


def check_operator(name: str, examples: int = 8, seed: int = 0) -> int:
    """Run every check on an operator, and return how many cases passed.

    Each float type gets `examples` ordinary cases. The same seed draws the same cases, given the
    same release of hypothesis and the same imported source, from which it picks constants. It
    warns if it could not check the gradient, unless the record has `wrt=[]`.
    """
    report = examine(name, examples, seed)
    if report.skipped:
        warn(f"the gradient of {name} was not checked: {report.skipped}")
    return report.cases


def examine(name: str, examples: int, seed: int) -> Report:
    schema, records = schema_of(name), records_of(name)
    if examples < 1:
        raise Error(f"examples must be at least 1, got {examples}")
    if not records:
        raise CheckFailure(f"{name} has no record")
    searches = [each for record in records for each in _check_record(record, examples, seed)]
    order, skipped = max(search.order for search in searches), ""
    is_wanted = any(r.cases is not None and (r.wrt is None or r.wrt) for r in records)
    if not order and is_wanted and schema.gradient.kind in ("rule", "recipe"):
        if not is_differentiable(name):
            skipped = "none is registered; if it needs none, give its record wrt=[]"
        elif schema.family not in built_in_families():
            skipped = "no case has both a float input in `wrt` and a float output"
    return Report(sum(search.passed for search in searches), order, skipped)


def _check_record(record: Record, examples: int, seed: int) -> "list[_Search]":
    dtypes, few = record.dtypes, max(examples // 3, 2)
    runs = [([dtype], Mode.ORDINARY, examples if is_float(dtype) else few) for dtype in dtypes]
    runs += [(dtypes, Mode.EMPTY, max(examples // 2, 2)), (dtypes, Mode.LOWEST_RANK, few)]
    runs += [([dtype], Mode.LARGE_VALUES, few) for dtype in dtypes if dtype == np.float16]
    return [
        _Search(record, mode).run(kinds, count, seed * 1000 + i)
        for i, (kinds, mode, count) in enumerate(runs)
    ]


def draw_examples(
    test: Callable[[st.DataObject], None], count: int, seed: int, shrink: bool = True
) -> None:
    """Call `test` on `count` sources of draws. After a failure, the last call is the smallest."""
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(seed)(settings(hypothesis.given(st.data())(lambda data: test(data))))()


class _Search:
    def __init__(self, record: Record, mode: Mode) -> None:
        self._record, self._mode = record, mode
        self.passed = self.order = 0
        self._trial: Trial | None = None

    def run(self, dtypes: list[DType], examples: int, seed: int) -> "_Search":
        def test(data: st.DataObject) -> None:
            self._check(Draw(data.draw, data.draw(st.sampled_from(dtypes)), self._mode))

        try:
            draw_examples(test, examples, seed)
        except Exception as error:
            is_finding = isinstance(error, (AssertionError, Error))
            cause = error if is_finding else f"the record raised {type(error).__name__}: {error}"
            steps = "" if self._trial is None else f"\n\n{_reproduction(self._trial)}"
            raise CheckFailure(f"{self._record.name}: {cause}{steps}") from error
        return self

    def _check(self, d: Draw) -> None:
        record, self._trial = self._record, None
        if record.cases is None:
            record.function(d, Workspace(seed=d.integer(0, 2**16)))
        else:
            self._trial = trial = Trial(record, record.draw_case(d), d.dtype)
            outputs = trial.run()
            trial.check_values(outputs)
            check_inference(trial.op, trial.case.inputs, outputs)
            trial.check_in_place(outputs)
            trial.check_backends(outputs)
            if self._mode is not Mode.LARGE_VALUES:
                trial.check_gradients()
                self.order = max(self.order, trial.checked_order)
            if d.dtype == record.dtypes[0]:
                trial.check_rerun(outputs)
                trial.check_misuse()
        self.passed += 1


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


def _arguments(trial: Trial) -> str:
    return "".join(f", {name}={_literal(value)}" for name, value in trial.case.args.items())


def _reproduction(trial: Trial) -> str:
    """Return a script that makes the failing call."""
    op, args = trial.op, _arguments(trial)
    return "\n".join(
        [
            "import ml_dtypes, numpy as np, opreg.core",
            "from numpy import inf, nan",
            *(f"{name} = {_literal(x)}" for name, x in trial.feeds.items()),
            f"ws = opreg.Workspace(dict({', '.join(f'{x}={x}' for x in trial.feeds)}))",
            f"ws.run(opreg.core.CreateOperator({op.type!r}, {op.input[:]}, {op.output[:]}{args}))",
            *(_gradient_reproduction(trial) if trial.order else ()),
        ]
    )


def _gradient_reproduction(trial: Trial) -> list[str]:
    """Return further lines, which check that call's gradient of the order that failed."""
    op, wrt = trial.op, ", ".join(trial.wrt)
    inputs = ", ".join(name or "None" for name in trial.names)
    call = f"opreg.ops.{op.type}({inputs}{_arguments(trial)}"
    if len(op.output) > 1:
        chosen = [j for j in range(len(op.output)) if j in trial.record.gradient_outputs]
        call = f"[y for j, y in enumerate({call}, outputs={len(op.output)})) if j in {chosen}]"
    else:
        call += ")"
    check = "check_backward" if trial.order == 1 else "check_double_backward"
    return ["import opreg.testing", f"opreg.testing.{check}(lambda {wrt}: {call}, [{wrt}])"]
