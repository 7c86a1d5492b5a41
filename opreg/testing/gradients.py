"""Checking gradients against finite differences."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opreg.graph.autodiff.backward import differentiate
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
            [*backward.forward, *backward.ops],
            self.forward.inputs | {self.seed_names[y]: seed for y, seed in self.seeds.items()},
            list(dict.fromkeys(str(part) for part in parts if part is not None)),
        )

    @classmethod
    def seeded_at_random(cls, forward: Function, wrt: Sequence[str]) -> "Pullback":
        results, rng = forward.run(), np.random.default_rng(0)
        seeds = {}
        for name in forward.outputs:
            if isinstance(y := results[name], np.ndarray) and is_float(y.dtype):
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
    """How one input changes the outputs' sum: weighted by the seeds, or of half their squares.

    It sums the changes of the outputs, most of which are zero, so float32 loses nothing.
    """

    def __init__(
        self, forward: Function, seeds: Mapping[str, Array], name: str, squared: bool = False
    ) -> None:
        self._inputs, self._name, self._squared, self._seeds = forward.inputs, name, squared, seeds
        self._workspace = Workspace(forward.inputs)
        self._net = self._workspace.create_net(forward.ops)
        self._overwritten = {y for op in forward.ops for y in op.output} & set(forward.inputs)
        self._centres = [y.copy() for y in self._outputs(forward.inputs[name])]
        self._weights = self._centres if squared else [_flat_floats(s) for s in seeds.values()]

    def _outputs(self, value: Array) -> list[Array]:
        workspace = self._workspace
        for each in self._overwritten:
            workspace[each] = self._inputs[each]
        workspace[self._name] = value
        workspace.random_state = RandomState(0, {})
        self._net.run()
        return [_flat_floats(workspace.view(y)) for y in self._seeds]

    def _change(self, value: Array) -> float:
        total = 0.0
        with np.errstate(invalid="ignore", over="ignore"):
            for y, centre, weight in zip(
                self._outputs(value), self._centres, self._weights, strict=True
            ):
                moved = y - centre
                total += float(moved @ weight) + (float(moved @ moved) / 2 if self._squared else 0)
        return total

    def along(self, direction: Array) -> Callable[[float], float]:
        x = self._inputs[self._name]
        return lambda step: self._change(np.asarray(x + step * direction).astype(x.dtype))

    def at(self, position: int) -> Callable[[float], float]:
        def change(step: float) -> float:
            x = self._inputs[self._name].copy()
            x.flat[position] = float(x.flat[position]) + step
            return self._change(x)

        return change


def _flat_floats(array: Array) -> Array:
    return array.astype(np.float64 if array.itemsize > 4 else np.float32, copy=False).ravel()


class _Slope(NamedTuple):
    """What finite differences allow a derivative to be."""

    low: float
    high: float
    at_kink: bool = False

    def nearest(self, claimed: float) -> float:
        if np.isnan(claimed):  # A kink has no derivative to insist on.
            return claimed if self.at_kink else self.low
        return min(max(claimed, self.low), self.high)


def _slope(change: Callable[[float], float], method: FiniteDifference) -> _Slope:
    """Return the central difference, or a range where the one-sided ones disagree.

    Curvature and rounding part them too, so passing over such points could pass any gradient.
    """

    def one_sided(step: float) -> float:
        return change(step) / step

    step, tolerance = method
    ahead, behind = one_sided(step), one_sided(-step)
    slope, gap = (ahead + behind) / 2, ahead - behind
    if not np.isfinite(slope):
        return _Slope(-np.inf, np.inf, at_kink=True)
    if abs(gap) <= 2 * (tolerance.floor + tolerance.relative * abs(slope)):
        return _Slope(slope, slope)
    near_ahead, near_behind = one_sided(step / 2), one_sided(-step / 2)
    if abs(2 * (near_ahead - near_behind) - gap) < 0.05 * abs(gap):
        # Curvature, since the gap halves with the step. The error shrinks faster than that.
        beyond = near_ahead + near_behind - slope
        return _Slope(min(slope, beyond), max(slope, beyond))
    sides = ahead, behind, near_ahead, near_behind
    margin = (max(sides) - min(sides)) / 2
    return _Slope(min(sides) - margin, max(sides) + margin, at_kink=True)


def finite_differences(
    forward: Function,
    seeds: Mapping[str, Array],
    name: str,
    method: FiniteDifference,
    claimed: Array,
    positions: Iterable[int] | None = None,
    squared: bool = False,
) -> Array:
    """Estimate the gradient of one input at `positions`, by default all.

    Where differences leave a range, as at a kink, the estimate is the value in it that is nearest
    to `claimed`, which also supplies the other elements. With `squared`, the loss is half the sum
    of the squares of the seeded outputs.
    """
    objective, estimate = _Objective(forward, seeds, name, squared), claimed.astype(np.float64)
    for position in range(estimate.size) if positions is None else positions:
        slope = _slope(objective.at(position), method)
        estimate.flat[position] = slope.nearest(estimate.flat[position])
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
            direction = rng.normal(size=x.shape) / np.sqrt(x.size)
            slope = _slope(_Objective(forward, seeds, name).along(direction), chosen)
            if not slope.at_kink:  # Choices made at several kinks need not add up.
                along = f"the {what} of {name} along a random direction"
                claimed = (gradient * direction).sum()
                assert_close(claimed, slope.nearest(claimed), along, chosen.tolerance.times(4))
