"""References for counting iterations, and for the learning rates that follow from them."""

import itertools
import math
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario

WARM_UP = {
    "start_warmup_multiplier": 0.25,
    "constant_warmup_num_iter": 3,
    "linear_warmup_num_iter": 6,
}
COSINE = {"min_lr": 0.25, "max_lr": 2.0, "period": 4, "t_mult": 1.5, "lr_shrink": 0.75}
POLICIES: dict[str, dict[str, Any]] = {
    "fixed": {},
    "step": {"stepsize": 7, "gamma": 0.5},
    "exp": {"gamma": 0.9},
    "inv": {"gamma": 0.5, "power": 0.75},
    "poly": {"max_iter": 30, "power": 1.5},
    "alter": {"active_period": 3, "inactive_period": 5, "active_first": 0},
    "gate": {"num_iter": 10, "multiplier_1": 0.5, "multiplier_2": 2.0},
    "slope": {"num_iter_1": 5, "num_iter_2": 20, "multiplier_1": 2.0, "multiplier_2": 0.5},
    "hill": {
        "num_iter": 8,
        "start_multiplier": 0.1,
        "gamma": 1.0,
        "power": 0.5,
        "end_multiplier": 0.3,
    },
    "linearWarmup": {"num_iter": 12, "start_multiplier": 0.25},
    "constantWarmup": {"num_iter": 12, "multiplier": 0.25},
    "pieceWarmup": {"n1": 5, "n2": 15, "m1": 0.1, "m2": 0.2, "m3": 0.3},
    "cyclical": {"stepsize": 4, "max_lr": 3.0, "decay": 0.5},
    "cosine": COSINE,
    "constantThenLinearWarmup": WARM_UP,
    "compositeCyclical": {
        **WARM_UP,
        "cyclical_max_lr": 3.0,
        "cyclical_step_size": 4,
        "cyclical_decay": 0.5,
    },
    "compositeCosine": WARM_UP | {f"cosine_{name}": value for name, value in COSINE.items()},
    "composite": {
        "sub_policy_num_iters": [10, 10],
        "sub_policy_0_policy": "exp",
        "sub_policy_0_gamma": 0.9,
        "sub_policy_0_lr_scale": 2.0,
        "sub_policy_1_policy": "step",
        "sub_policy_1_stepsize": 7,
        "sub_policy_1_gamma": 0.5,
    },
}


def _under(prefix: str, args: dict[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: value for name, value in args.items() if name.startswith(prefix)}


def factor(i: int, base: float, policy: str, **a: Any) -> float:
    match policy:
        case "fixed":
            return 1
        case "step" | "exp":
            return a["gamma"] ** (i // a.get("stepsize", 1))
        case "inv":
            return (1 + a["gamma"] * i) ** -a["power"]
        case "poly":
            return max(1 - i / a["max_iter"], 0) ** a["power"]
        case "alter":
            phases = [[1] * a["active_period"], [0] * a["inactive_period"]]
            period = list(itertools.chain(*phases[:: 1 if a["active_first"] else -1]))
            return period[i % len(period)]
        case "gate":
            return a["multiplier_1" if i < a["num_iter"] else "multiplier_2"]
        case "slope":
            ends = [a["multiplier_1"], a["multiplier_2"]]
            return float(np.interp(i, [a["num_iter_1"], a["num_iter_2"]], ends))
        case "hill" if i >= a["num_iter"]:
            return max(factor(i - a["num_iter"], base, "inv", **a), a["end_multiplier"])
        case "hill" | "linearWarmup":
            return float(np.interp(i, [0, a["num_iter"]], [a["start_multiplier"], 1]))
        case "constantWarmup":
            return a["multiplier"] if i < a["num_iter"] else 1
        case "pieceWarmup":
            return a["m1" if i < a["n1"] else "m2" if i < a["n2"] else "m3"]
        case "cyclical":
            cycle, at = divmod(i / a["stepsize"], 2)
            return 1 + (abs(a["max_lr"] / base) - 1) * min(at, 2 - at) * a["decay"] ** cycle
        case "cosine":
            left, period, height = i, a["period"], 1
            while left >= period:
                left, period, height = left - period, period * a["t_mult"], height * a["lr_shrink"]
            wave = math.cos(math.pi / 2 * left / period) ** 2
            return height * (a["min_lr"] + (a["max_lr"] - a["min_lr"]) * wave)
        case "composite":
            part = sum(i > end for end in itertools.accumulate(a["sub_policy_num_iters"][:-1]))
            own = _under(f"sub_policy_{part}_", a)
            return own.get("lr_scale", 1) * factor(i, base, **own)
    start = a["constant_warmup_num_iter"]
    end = start + a["linear_warmup_num_iter"]
    if i < end or policy == "constantThenLinearWarmup":
        return float(np.interp(i, [start, end], [a["start_warmup_multiplier"], 1]))
    if policy == "compositeCosine":
        return factor(i - end, base, "cosine", **_under("cosine_", a))
    own = _under("cyclical_", a)
    return factor(i - end, base, "cyclical", stepsize=own["step_size"], **own)


def schedule(d: Draw) -> Case:
    policy = d.choice(*POLICIES)
    count = np.array([d.integer(0, 40)], d.dtype)
    return Case(count, base_lr=d.real(-2, -0.1), policy=policy, **POLICIES[policy])


@record("LearningRate", schedule)
def learning_rate(count: Array, base_lr: float, **args: Any) -> Array:
    return np.array(base_lr * factor(count.item(), base_lr, **args), np.float32)


@record("Iter", lambda d: Case(d.tensor(1, 0, np.iinfo(d.dtype.name).max - 1)))
def iterate(count: Array) -> Array:
    return count + 1


@scenario(["CreateMutex", "AtomicIter"])
def atomic_iter(d: Draw, workspace: Workspace) -> None:
    start, steps = d.integer(0, 2**40), d.integer(1, 5)
    workspace["count"] = np.array([start])
    workspace.run(CreateOperator("CreateMutex", [], "mutex"))
    workspace.run([CreateOperator("AtomicIter", ["mutex", "count"], "count")] * steps)
    assert workspace["count"].tolist() == [start + steps]


def counts(d: Draw) -> Case:
    rows = d.size(1)
    state = d.tensor(rows, 0, 9), d.tensor(rows, 0, 9, np.float64)
    now = np.array([d.integer(9, 20)])
    return Case(*state, d.indices(d.size(), rows), now, counter_halflife=d.choice(3, None))


@record("RowWiseCounter", counts, widen=False)
def row_wise_counter(
    seen: Array, count: Array, indices: Array, now: Array, counter_halflife: int = -1
) -> tuple[Array, Array]:
    for row in indices if counter_halflife > 0 else []:
        count[row] = 1 + count[row] * 0.5 ** ((now[0] - seen[row]) / counter_halflife)
        seen[row] = now[0]
    return seen, count
