"""Time a model, and each of its operators.

The operators are those of the optimized net, unless --no-optimize is given. An input that has
only a shape is filled with random numbers, or with zeros if it is not of floats.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from opreg.cli import _models
from opreg.cli._tables import print_table
from opreg.errors import Error
from opreg.graph.shapes import TensorType
from opreg.graph.tensors import Array, is_float, numpy_dtype
from opreg.inference.labels import Label
from opreg.io.files import atomic_write
from opreg.io.models import Parts
from opreg.runtime.settings import get_instruction_set, get_num_threads

T = TypeVar("T")

_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.5, 5, 1000
_TRACED_RUNS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _models.add_model(parser)
    _models.add_inputs(parser)
    parser.add_argument("--runs", type=int, metavar="N", help="by default, a second's worth")
    parser.add_argument("--trace", metavar="OUT.json", help="write a Chrome trace")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    _models.add_running(parser)


def run(args: argparse.Namespace) -> None:
    if args.runs is not None and args.runs < 1:
        raise Error(f"--runs must be at least 1, got {args.runs}")
    model = _models.open_model(args)
    model.check(args.allow_external)
    inputs = _inputs(model, args)
    predictor = _models.open_predictor(model, args, inputs)

    def time_whole() -> float:
        start = time.perf_counter()
        predictor.run(inputs)
        return time.perf_counter() - start

    time_whole()  # The first run plans and allocates.
    wholes = _repeat(time_whole, args.runs)
    profiles = _repeat(lambda: predictor.profile(inputs), args.runs)
    ops = predictor.labels
    report = {
        "runs": len(wholes),
        "threads": get_num_threads(),
        "instruction_set": get_instruction_set(),
        "median_ms": float(np.median(wholes)) * 1e3,
        "min_ms": min(wholes) * 1e3,
        "operators": [
            {"type": op.type, "name": op.name, "outputs": op.outputs, "median_ms": float(ms)}
            for op, ms in zip(ops, np.median(profiles, axis=0) * 1e3, strict=True)
        ],
    }
    if args.trace is not None:
        with atomic_write(args.trace) as stream:
            stream.write(json.dumps(_trace(ops, profiles[:_TRACED_RUNS])).encode())
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


def _inputs(model: Parts, args: argparse.Namespace) -> dict[str, Array]:
    inputs = _models.input_arrays(model, args)
    types = _models.complete_types(
        model, _models.input_types(model, args), inputs, "--shape {}=DIMS"
    )
    return inputs | {name: _made_up(name, known) for name, known in types.items()}


def _made_up(name: str, known: TensorType) -> Array:
    dtype = numpy_dtype(known.data_type)
    try:
        if is_float(dtype):
            return np.random.default_rng(0).random(known.shape, np.float32).astype(dtype)
        return np.full(known.shape, b"" if dtype.hasobject else 0, dtype)
    except (MemoryError, ValueError):
        raise Error(f"input '{name}' is too large to allocate: {list(known.shape)}") from None


def _repeat(measure: Callable[[], T], runs: int | None) -> list[T]:
    results: list[T] = []
    deadline = time.perf_counter() + _SECONDS
    while len(results) < (runs or (_MOST_RUNS if time.perf_counter() < deadline else _LEAST_RUNS)):
        results.append(measure())
    return results


def _trace(ops: Sequence[Label], profiles: list[list[float]]) -> dict[str, Any]:
    """Only durations are measured, so the operators are laid end to end."""
    events: list[dict[str, Any]] = []
    now = 0.0

    def add(name: str, category: str, seconds: float, **details: Any) -> None:
        span = {"ph": "X", "ts": now * 1e6, "dur": seconds * 1e6, "pid": 0, "tid": 0}
        events.append({"name": name, "cat": category, **span, "args": details})

    for number, profile in enumerate(profiles):
        add(f"run {number}", "run", sum(profile))
        for op, seconds in zip(ops, profile, strict=True):
            add(op.type, "operator", seconds, node=op.name, inputs=op.inputs, outputs=op.outputs)
            now += seconds
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _print(report: dict[str, Any]) -> None:
    operators = report["operators"]
    total = sum(each["median_ms"] for each in operators) or 1

    def cost(milliseconds: float) -> tuple[str, str]:
        return f"{milliseconds:.4f}", f"{milliseconds / total:.1%}"

    rows = [
        (position, each["type"], ", ".join(each["outputs"][:1]), *cost(each["median_ms"]))
        for position, each in enumerate(operators)
    ]
    headings = [">#", "Operator", "Writes", ">ms", ">Share"]
    if any(each["name"] for each in operators):
        named = [(*row, each["name"]) for row, each in zip(rows, operators, strict=True)]
        print_table([*headings, "Node"], named)
    else:
        print_table(headings, rows)
    by_type = defaultdict(list)
    for each in operators:
        by_type[each["type"]].append(each["median_ms"])
    ranked = sorted(by_type.items(), key=lambda item: -sum(item[1]))
    print()
    print_table(
        ["Operator", ">Count", ">ms", ">Share"],
        [(name, len(times), *cost(sum(times))) for name, times in ranked],
    )
    print(
        "\nOne call: median {median_ms:.4f} ms, least {min_ms:.4f} ms "
        "(runs: {runs}, threads: {threads}, {instruction_set})".format_map(report)
    )
