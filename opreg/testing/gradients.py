"""Checking gradients against finite differences."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opreg.graph.autodiff import differentiate
from opreg.graph.blobs import BlobReference, GradientSlice
from opreg.graph.tensors import Array, is_float
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime.workspace import RandomState, Workspace
from opreg.testing.tolerances import (
    FINITE_DIFFERENCES,
    CheckFailure,
    FiniteDifference,
    assert_close,
    coarsest,
)

PROBES = 12  # Elements of each input that are perturbed one at a time.


@dataclass
class Function:
    """Operators, with the values of their inputs and the names of their results."""

    ops: Sequence[OperatorDef]
    inputs: dict[str, Array]
    outputs: Sequence[str]

    def run(self) -> Workspace:
        workspace = Workspace(self.inputs, seed=0)
        workspace.create_net(self.ops).run()
        return workspace


@dataclass
class Pullback:
    """A function with its backward pass, seeded by `seeds`."""

    forward: Function
    seeds: dict[str, Array]
    wrt: Sequence[str]

    def __post_init__(self) -> None:
        ops = self.forward.ops
        self.seed_names = {y: f"d{len(ops)}_{y}" for y in self.seeds}
        backward = differentiate(ops, self.seed_names, self.wrt, self.forward.inputs)
        self._blobs = {x: backward.gradients.get(x) for x in self.wrt}
        parts = [
            each.values if isinstance(each, GradientSlice) else each
            for each in self._blobs.values()
        ]
        self.function = Function(
            [*backward.forward(ops), *backward.ops],
            self.forward.inputs | {self.seed_names[y]: seed for y, seed in self.seeds.items()},
            list(dict.fromkeys(str(part) for part in parts if part is not None)),
        )

    @classmethod
    def seeded_at_random(cls, forward: Function, wrt: Sequence[str]) -> "Pullback":
        results, rng = forward.run(), np.random.default_rng(0)
        seeds = {}
        for name in forward.outputs:
            if is_float((y := results[name]).dtype):
                weights = rng.uniform(0.5, 1.5, y.shape) * rng.choice([-1, 1], y.shape)
                seeds[name] = np.asarray(weights).astype(y.dtype)
        return cls(forward, seeds, wrt)

    def gradients(self) -> dict[str, Array]:
        """Return each input's gradient as a dense array; a missing one is zero."""
        results = self.function.run()
        return {
            x: _dense(results, blob, self.forward.inputs[x], x) for x, blob in self._blobs.items()
        }

    @property
    def has_plain_gradients(self) -> bool:
        """Whether each input has a dense gradient of its own."""
        return [str(blob) for blob in self._blobs.values()] == list(self.function.outputs)

    def second_order(self) -> "Pullback":
        """Differentiate the gradients, with respect to the inputs and to the seeds."""
        return Pullback.seeded_at_random(self.function, [*self.wrt, *self.seed_names.values()])


def _dense(
    results: Workspace, blob: BlobReference | GradientSlice | None, like: Array, name: str
) -> Array:
    if isinstance(blob, BlobReference):
        gradient = results[blob]
        if gradient.shape != like.shape:
            raise CheckFailure(
                f"the gradient of {name} has shape {gradient.shape}, expected {like.shape}"
            )
        return gradient
    total = np.zeros(like.shape, np.float64)
    if blob is not None:
        np.add.at(total, results[blob.indices], results[blob.values].astype(np.float64))
    return total.astype(like.dtype)


class _Objective:
    """The sum of the outputs weighted by the seeds, or of half their squares, given one input."""

    def __init__(
        self, forward: Function, seeds: Mapping[str, Array], squared: bool = False
    ) -> None:
        self._inputs, self._squared = forward.inputs, squared
        self._seeds = {y: seed.astype(np.float64).ravel() for y, seed in seeds.items()}
        self._workspace = Workspace(forward.inputs)
        self._net = self._workspace.create_net(forward.ops)
        self._stale = self._overwritten = {y for op in forward.ops for y in op.output} & set(
            forward.inputs
        )

    def __call__(self, name: str, value: Array) -> float:
        workspace = self._workspace
        for each in self._stale - {name}:
            workspace[each] = self._inputs[each]
        workspace[name] = value
        self._stale = self._overwritten | {name}
        workspace.random_state = RandomState(0, {})
        self._net.run()
        ys = {k: workspace[k].astype(np.float64).ravel() for k in self._seeds}
        return float(sum(y @ (y / 2 if self._squared else self._seeds[k]) for k, y in ys.items()))


def _slope(
    objective: _Objective,
    name: str,
    x: Array,
    centre: float,
    direction: Array,
    method: FiniteDifference,
) -> float | None:
    """Return the central difference, or None at a kink, where the one-sided ones disagree."""
    step, tolerance = method
    ahead = (objective(name, (x + step * direction).astype(x.dtype)) - centre) / step
    behind = (centre - objective(name, (x - step * direction).astype(x.dtype))) / step
    slope = (ahead + behind) / 2
    # Curvature alone parts them in proportion to the step; the tolerance must cover a lesser kink.
    smooth = abs(ahead - behind) <= 2 * (tolerance.floor + tolerance.relative * abs(slope))
    if not smooth and np.isfinite(slope):
        closer = (objective(name, (x + step / 2 * direction).astype(x.dtype)) - centre) / (step / 2)
        nearer = (centre - objective(name, (x - step / 2 * direction).astype(x.dtype))) / (step / 2)
        halved = abs(2 * (closer - nearer) - (ahead - behind)) < 0.05 * abs(ahead - behind)
        smooth = halved and abs((closer + nearer) / 2 - slope) <= tolerance.floor
    return slope if smooth and np.isfinite(slope) else None


def finite_differences(
    forward: Function,
    seeds: Mapping[str, Array],
    name: str,
    method: FiniteDifference,
    fallback: Array,
    positions: Iterable[int] | None = None,
    squared: bool = False,
) -> Array:
    """Estimate the gradient of one input at `positions`, by default all.

    Other elements, and those at a kink, are taken from `fallback`. With `squared`, the loss is
    half the sum of the squares of the seeded outputs.
    """
    objective, x = _Objective(forward, seeds, squared), forward.inputs[name]
    centre, estimate, unit = objective(name, x), fallback.astype(np.float64), np.zeros(x.shape)
    for position in range(x.size) if positions is None else positions:
        unit.flat[position] = 1
        if (slope := _slope(objective, name, x, centre, unit, method)) is not None:
            estimate.flat[position] = slope
        unit.flat[position] = 0
    return estimate


def check_pullback(
    pullback: Pullback, what: str = "gradient", method: FiniteDifference | None = None
) -> None:
    """Compare with finite differences at some elements, and along one random direction."""
    forward, seeds, rng = pullback.forward, pullback.seeds, np.random.default_rng(0)
    for name, gradient in pullback.gradients().items():
        x, gradient = forward.inputs[name], gradient.astype(np.float64)
        precision = coarsest(x.dtype, *(seed.dtype for seed in seeds.values()))
        chosen = method or FINITE_DIFFERENCES.get(precision)
        if x.size == 0 or chosen is None:
            continue
        positions = {0, x.size - 1, *rng.permutation(x.size)[:PROBES]}
        expected = finite_differences(forward, seeds, name, chosen, gradient, positions)
        assert_close(gradient, expected, f"the {what} of {name}", chosen.tolerance)
        if x.size > PROBES and precision == "float64":
            objective, direction = (
                _Objective(forward, seeds),
                rng.normal(size=x.shape) / np.sqrt(x.size),
            )
            slope = _slope(objective, name, x, objective(name, x), direction, chosen)
            if slope is not None:
                along = f"the {what} of {name} along a random direction"
                assert_close((gradient * direction).sum(), slope, along, chosen.tolerance.times(4))
