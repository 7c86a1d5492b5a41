"""Records: what each operator should compute, and on which inputs to try it."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy.typing as npt
from hypothesis import strategies as st

from opreg._threads import imports_once
from opreg.graph.schema import operator_names, schema_of
from opreg.graph.tensors import DTYPE_NAMES, DType, data_type_of, numpy_dtype
from opreg.testing import reference
from opreg.testing.cases import Case, Draw
from opreg.testing.tolerances import CheckFailure

Cases = Callable[[Draw], Case] | st.SearchStrategy[Case]
Names = str | Sequence[str]
F = TypeVar("F", bound=Callable[..., Any])


class Typed(NamedTuple):
    values: Any
    dtype: npt.DTypeLike


def typed(values: Any, dtype: npt.DTypeLike) -> Typed:
    """Mark a reference's result with the dtype that the operator must give it."""
    return Typed(values, dtype)


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the arguments that can be given by position, if it has a signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@dataclass(frozen=True)
class Record:
    name: str
    kind: Literal["reference", "invariant", "scenario"]
    function: Callable[..., Any]
    cases: Cases | None = None
    only_dtypes: Sequence[npt.DTypeLike] | None = None
    wrt: Sequence[int] | None = None
    only_gradient_outputs: Sequence[int] | None = None
    widen: bool = True

    @property
    def dtypes(self) -> list[DType]:
        """The dtypes to test: those that the first input takes, unless the record lists them."""
        if self.only_dtypes is not None:
            return [numpy_dtype(data_type_of(dtype)) for dtype in self.only_dtypes]
        ports = schema_of(self.name).inputs if self.kind != "scenario" else ()
        declared = [t for port in ports[:1] for t in port.data_types if t in DTYPE_NAMES]
        return [numpy_dtype(t) for t in declared or [data_type_of("float32")]]

    @property
    def gradient_outputs(self) -> Sequence[int]:
        if self.only_gradient_outputs is not None:
            return self.only_gradient_outputs
        # The further outputs of a compiled operator are mostly saved for its gradient.
        schema = schema_of(self.name)
        return range(len(schema.outputs) if schema.family == "user" else 1)

    def input_names(self, count: int) -> list[str]:
        """Name the inputs as the operator's function does, or else as the record's does."""
        schema = schema_of(self.name)
        if schema.family == "user":
            names = [port.name for port in schema.inputs if port.arity != "many"]
        else:
            names = parameter_names(self.function)[self.kind == "invariant" :]
        # Some would clash with the outputs, or with the names in a failure's script.
        if any(re.fullmatch(r"[xy]\d+|np|ws|inf|nan|opreg", name) for name in names):
            names = []
        return [*names, *(f"x{i}" for i in range(len(names), count))][:count]

    def draw_case(self, d: Draw) -> Case:
        assert self.cases is not None
        case = d(self.cases) if isinstance(self.cases, st.SearchStrategy) else self.cases(d)
        if not isinstance(case, Case):
            raise CheckFailure(f"a record must draw a Case, got {type(case).__name__}")
        return case


_records: dict[str, list[Record]] = {}


def _redefines(new: Any, old: Any) -> bool:
    """Whether a function comes of running the old one's definition again, as a notebook does."""
    if not all(inspect.isfunction(f) and f.__module__ == "__main__" for f in (new, old)):
        return False
    now, then = new.__code__, old.__code__
    is_another = now.co_filename == then.co_filename and now.co_firstlineno != then.co_firstlineno
    has_name = new.__qualname__ == old.__qualname__ and new.__name__.isidentifier()
    return has_name and now is not then and not is_another


def _registrar(names: Names, kind: Any, **fields: Any) -> Callable[[F], F]:
    if callable(names):
        raise TypeError("a record needs its operator's name, as in @record('Relu')")

    def register(function: F) -> F:
        for name in [names] if isinstance(names, str) else names:
            kept = [r for r in _records.get(name, []) if not _redefines(function, r.function)]
            _records[name] = [*kept, Record(name, kind, function, **fields)]
        return function

    return register


def record(
    names: Names,
    cases: Cases = lambda d: Case(d.tensor()),
    *,
    dtypes: Sequence[npt.DTypeLike] | None = None,
    wrt: Sequence[int] | None = None,
    gradient_outputs: Sequence[int] | None = None,
    widen: bool = True,
) -> Callable[[F], F]:
    """Register `reference(*inputs, **args)`, which returns an array or a tuple of them.

    `cases` is a function of a `Draw`, or a strategy, that gives a `Case`.

    The reference gets floats as float64, unless `widen` is false. A float64 result then means
    "the dtype under test", or for an in-place output its input's dtype; use `typed` to say
    otherwise. Any other dtype is expected as it is. None in a tuple leaves that output unchecked.

    Gradients are checked for the inputs in `wrt`, by default all floats, and of `gradient_outputs`,
    by default the first output, or all of them if the operator is a NumPy function.
    """
    return _registrar(
        names,
        "reference",
        cases=cases,
        only_dtypes=dtypes,
        wrt=wrt,
        only_gradient_outputs=gradient_outputs,
        widen=widen,
    )


def invariant(
    names: Names,
    cases: Cases,
    *,
    dtypes: Sequence[npt.DTypeLike] | None = None,
    wrt: Sequence[int] | None = None,
) -> Callable[[F], F]:
    """Register `check(outputs, *inputs, **args)`, which asserts what must hold of the outputs.

    For an operator that no reference can predict, such as a random one. All other checks apply.
    """
    return _registrar(names, "invariant", cases=cases, only_dtypes=dtypes, wrt=wrt, widen=False)


def scenario(names: Names, *, dtypes: Sequence[npt.DTypeLike] | None = None) -> Callable[[F], F]:
    """Register `check(draw, workspace)`, which runs the operator itself and asserts.

    For an operator that works on objects, files or nested nets.
    """
    return _registrar(names, "scenario", only_dtypes=dtypes)


@imports_once
def _load_builtin_records() -> None:
    for module in pkgutil.walk_packages(reference.__path__, reference.__name__ + "."):
        importlib.import_module(module.name)


@functools.cache
def built_in_families() -> set[str]:
    return {module.name for module in pkgutil.iter_modules(reference.__path__)}


def records_of(name: str) -> list[Record]:
    _load_builtin_records()
    return _records.get(name, [])


def recorded_operators() -> list[str]:
    return [name for name in operator_names() if records_of(name)]


def gradient_operators() -> dict[str, str]:
    """Return, for each operator that is declared to be a gradient, the one that it is that of."""
    schemas = list(map(schema_of, operator_names()))
    declared = {s.name: s.traits["gradient_of"] for s in schemas if "gradient_of" in s.traits}
    # Of several operators that share a gradient, one that has a record comes last, and stays.
    schemas.sort(key=lambda s: bool(records_of(s.name)))
    return {s.gradient.type: s.name for s in schemas if s.gradient.type} | declared


def covering_operator(name: str) -> str | None:
    """Return the operator whose record checks this one: itself, or one that it is a gradient of."""
    forwards = {} if records_of(name) else gradient_operators()
    while not records_of(name) and name in forwards:
        name = forwards.pop(name)
    return name if records_of(name) else None


def unrecorded_operators() -> list[str]:
    return [name for name in operator_names() if covering_operator(name) is None]
