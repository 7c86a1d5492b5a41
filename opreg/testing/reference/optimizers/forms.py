"""Makes the records of all the forms of an update rule from its reference for one row."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg.graph.schema import operator_names, schema_of
from opreg.graph.tensors import Array, is_float
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record

Arrays = dict[str, Any]
# An argument is drawn from a (low, high) range, or from a list.
Ranges = Mapping[str, tuple[float, float] | list[Any]]


class Values:
    """What a rule's reference reads and writes, by name and in float64.

    These are the arguments, and one row of the parameter, the gradient and each state. `t` is the
    step's number, and `norms` holds the whole step's sums of squares.
    """

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value


@dataclass(frozen=True)
class Rule:
    update: Callable[[Values], None]
    states: Mapping[str, str]  # "signed", "squares", "pairs", "row", "steps" or "scalar".
    ranges: Ranges
    decoupled: bool  # Whether `update` applies the weight decay itself.


def _draw_state(d: Draw, kind: str, shape: tuple[int, ...], dtype: Any) -> Array:
    if kind == "steps":
        return d.tensor(shape[:1], 0, 4, np.int64)
    if kind == "pairs":
        return np.stack([_draw_state(d, each, shape, dtype) for each in ("squares", "signed")], -1)
    dims = {"row": shape[:1], "scalar": (1,)}.get(kind, shape)
    return d.tensor(dims, -1 if kind == "signed" else 0.25, 2, dtype)


def _draw_case(name: str, rule: Rule, d: Draw) -> Case:
    schema = schema_of(name)
    ports = [port.name for port in schema.inputs]
    by_row = "indices" in ports or {"row", "steps"} & set(rule.states.values())
    shape = d.shape(min_rank=1 if by_row else 0, max_rank=3)
    # A half that rounds the other way would be too far off for a float32 computed from it, so mixed
    # types come without duplicates, unless those are summed.
    mixed = d.flag()
    summed = "indices" in ports and d.flag()

    def dtype() -> Any:
        return d.choice(np.float32, d.dtype, np.float16) if mixed else d.dtype

    x: Arrays = {"param": d.tensor(shape, -2, 2), "iter": np.array([d.choice(4, 0, 9, 700)])}
    x |= {state: _draw_state(d, kind, shape, dtype()) for state, kind in rule.states.items()}
    x["lr"] = np.array([d.real(-0.3, 0.2)], np.float32)
    x["seed"] = None
    x["alpha"] = d.maybe(np.array(0.25, np.float32))
    if "indices" in ports:
        x["lengths"] = d.lengths(high=3 if shape[0] else 0)
        x["indices"] = d.indices(x["lengths"].sum(), shape[0])
        if mixed and not summed:
            x["lengths"] = np.diff(np.minimum(np.cumsum([0, *x["lengths"]]), shape[0]))
            x["indices"] = d.rng.permutation(shape[0])[: x["lengths"].sum()]
        x["weights"] = d.tensor(x["indices"].shape, -1, 1, dtype())
        x["counter"] = d.maybe(d.tensor(shape[0], -1, 9, np.float64).round())
        shape = (len(x["lengths" if "lengths" in ports else "indices"]), *shape[1:])
    x["grad"] = d.tensor(shape, -2, 2, dtype())
    ranges: Ranges = {"weight_decay": (0, 0.5), "loss_scale": [8.0, -3.0], **rule.ranges}
    args: dict[str, Any] = {
        arg: d.maybe(d.real(*values) if isinstance(values, tuple) else d.choice(*values))
        for arg, values in ranges.items()
        if arg in schema.parameters
    }
    args |= {"sum_duplicates": 1} if summed else {}
    outputs = d.integer(schema.min_outputs, len(schema.outputs))
    return Case(*(x[port] for port in ports), outputs=outputs, **args)


def _visits(name: str, rule: Rule, x: Arrays) -> Iterator[tuple[Any, Any, float]]:
    """Yield each row, its row of the gradient, and the factor that the lookup gave it."""
    if "lengths" in x:
        bags = np.repeat(np.arange(len(x["lengths"])), x["lengths"])
        mean = schema_of(name).traits["pooling"] == "mean"
        factors = 1 / x["lengths"][bags] if mean else x.get("weights", np.ones(len(bags)))
        yield from zip(x["indices"], bags, factors.astype(np.float64), strict=True)
    elif "indices" in x:
        yield from ((row, i, 1) for i, row in enumerate(x["indices"]))
    elif {"row", "steps"} & set(rule.states.values()):
        yield from ((row, row, 1) for row in range(len(x["param"])))
    elif x["grad"].size:
        yield ..., ..., 1


def _gradients(name: str, rule: Rule, x: Arrays, summed: bool) -> list[tuple[Any, Any, Any]]:
    """Return each update's row, the row of the reports that it writes, and its gradient."""
    updates: dict[Any, tuple[Any, Any, Any]] = {}
    for position, (row, source, factor) in enumerate(_visits(name, rule, x)):
        key = row if summed else position
        _, first, total = updates.get(key, (row, source, 0))
        updates[key] = row, first, total + _wide(x["grad"][source]) * factor
    return list(updates.values())


def _wide(x: Any) -> Any:
    return np.array(x, np.float64 if is_float(x.dtype) else x.dtype)


def _reference(name: str, rule: Rule, *inputs: Array, **given: Any) -> list[Array | None]:
    schema = schema_of(name)
    x: Arrays = dict(zip((port.name for port in schema.inputs), inputs, strict=False))
    x = {port: value for port, value in x.items() if value is not None}
    x.setdefault("param", np.zeros_like(x["grad"]))
    defaults = {arg: each.default for arg, each in schema.parameters.items()}
    args = {"weight_decay": 0} | {
        arg: float(np.float32(value)) for arg, value in (defaults | given).items()
    }
    step = args | {key: _wide(x[key]).item() for key in ("lr", "alpha") if key in x}
    step |= {"t": x["iter"].item() + 1 if "iter" in x else 1, "sparse": "indices" in x}
    scalars = [state for state, kind in rule.states.items() if kind == "scalar"]
    step |= {state: _wide(x[state]).item() for state in scalars}
    tables = ["param", *(state for state in rule.states if state not in scalars)]
    visits = _gradients(name, rule, x, bool(args.get("sum_duplicates")))

    def gradient(row: Any, source: Any, grad: Any, decay: float) -> Any:
        if args.get("counter_halflife", 0) > 0 and "counter" in x and x["counter"][row] > 0:
            decay *= args["counter_halflife"] / x["counter"][row]
        return grad / args["loss_scale"] + decay * _wide(x["param"][row])

    decay = 0 if rule.decoupled else args["weight_decay"]
    step["norms"] = Values(
        param=np.sum([np.sum(_wide(x["param"][row]) ** 2) for row, _, _ in visits]),
        grad=np.sum([np.sum(gradient(*visit, 0) ** 2) for visit in visits]),
        decayed_grad=np.sum([np.sum(gradient(*visit, decay) ** 2) for visit in visits]),
    )
    names = [port.name.removeprefix("output_") for port in schema.outputs]
    results: Arrays = {key: np.zeros_like(x["grad"]) for key in names}
    results |= {key: x[key] for key in ("param", *rule.states)}
    if "weights" in x:
        entries = _visits(name, rule, x)
        dots = [np.sum(_wide(x["param"][row]) * _wide(x["grad"][bag])) for row, bag, _ in entries]
        results["weights_grad"] = np.array(dots).astype(x["weights"].dtype)
    if scalars and "effective_lr" in results:
        results["effective_lr"] = None
    for row, source, grad in visits if math.prod(x["param"].shape[1:]) else []:
        v = Values(**step, **{key: _wide(x[key][row]) for key in tables})
        v.grad = gradient(row, source, grad, decay)
        rule.update(v)
        for key in tables:
            x[key][row] = getattr(v, key)
        for key in scalars:
            x[key][0] = getattr(v, key)
        for key in set(names) & {"grad", "effective_lr", "update"}:
            value = v.step if key == "grad" else getattr(v, key)
            if scalars and key == "effective_lr":
                results[key] = np.full_like(x["lr"], value)
            else:
                results[key][source] = value
    return [results[key] for key in names]


@functools.cache
def _forms() -> dict[str | None, list[str]]:
    forms = defaultdict(list)
    for name in operator_names():
        forms[schema_of(name).traits.get("update_rule")].append(name)
    return forms


def update_rule(
    name: str,
    states: Mapping[str, str],
    ranges: Ranges,
    decoupled: bool = False,
    without_param: tuple[str, ...] = (),
) -> Callable[[Callable[[Values], None]], Callable[[Values], None]]:
    """Record every form of the rule of that name."""

    def register(update: Callable[[Values], None]) -> Callable[[Values], None]:
        rule = Rule(update, states, ranges, decoupled)
        for form in _forms()[name] + list(without_param):
            cases = functools.partial(_draw_case, form, rule)
            record(form, cases, widen=False)(functools.partial(_reference, form, rule))
        return update

    return register
