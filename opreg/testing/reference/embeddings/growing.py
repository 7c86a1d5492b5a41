"""References for growing tables and mapped ones."""

import os
import tempfile
from collections import Counter
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array, data_type_of
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario
from opreg.testing.reference.embeddings.indexing import wide_ids


class Index:
    """What the operators on a growing index should do."""

    def __init__(self, admit_after: int, max_rows: int) -> None:
        self.admit_after, self.max_rows, self.steps = admit_after, max_rows, 0
        self.rows: dict[int, int] = {}
        self.last_read: dict[int, int] = {}
        self.seen: Counter[int] = Counter()

    def step(self, ids: list[int]) -> list[list[int]] | None:
        """Return the fresh (row, id) pairs, or None if the step needs too many rows."""
        self.last_read |= dict.fromkeys(self.rows.keys() & ids, self.steps)
        seen, admitted = self.seen.copy(), []
        for key in ids:
            if key not in self.rows and key not in admitted:
                seen[key] += 1
                if seen[key] == self.admit_after:
                    admitted.append(key)
                    del seen[key]
        idle = sorted(self.rows.keys() - ids, key=lambda key: (self.last_read[key], self.rows[key]))
        excess = max(len(self.rows) + len(admitted) - self.max_rows, 0)
        if excess > len(idle):
            return None
        self.rows = {key: row for key, row in self.rows.items() if key not in idle[:excess]}
        for key in admitted:
            self.rows[key] = min({*range(1, len(self.rows) + 2)} - {*self.rows.values()})
            self.last_read[key] = self.steps
        self.seen, self.steps = seen, self.steps + 1
        return [[self.rows[key], key] for key in admitted]

    def evict(self, idle_steps: int) -> int:
        before, oldest = len(self.rows), self.steps - idle_steps
        self.rows = {key: row for key, row in self.rows.items() if self.last_read[key] >= oldest}
        return before - len(self.rows)


@scenario(
    ["GrowingIndexCreate", "GrowingIndexGet", "GrowingIndexEvict", "GrowingIndexIds"],
    dtypes=[np.int32, np.int64],
)
def index_follows_its_rules(d: Draw, workspace: Workspace) -> None:
    def run(name: str, inputs: list[str], *outputs: str, **args: Any) -> list[Any]:
        workspace.run(CreateOperator(f"GrowingIndex{name}", inputs, outputs, **args))
        return [workspace[output].tolist() for output in outputs if output != "index"]

    limits = {"admit_after": d.integer(1, 3), "max_rows": d.integer(2, 9)}
    run("Create", [], "index", **limits)
    expected = Index(**limits)
    for ids in wide_ids(d, (8, 3)):
        workspace["ids"], fresh = ids, expected.step(ids.tolist())
        if fresh is None:
            np.testing.assert_raises(Error, run, "Get", ["index", "ids"], "rows", "fresh")
            break
        rows = [expected.rows.get(key, 0) for key in ids.tolist()]
        assert run("Get", ["index", "ids"], "rows", "fresh") == [rows, fresh]
    steps = d.integer(0, 3)
    if fresh is not None:
        assert run("Evict", ["index"], "count", idle_steps=steps) == [expected.evict(steps)]
    rows = [expected.rows.get(key, 0) for key in ids.tolist()]
    assert run("Get", ["index", "ids"], "rows", is_test=1) == [rows]
    assert run("Ids", ["index"], "held") == [sorted(expected.rows, key=expected.rows.__getitem__)]


def mix(x: Array) -> Array:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def draw(key: Array, counter: Array) -> Array:
    return mix(key + (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))


def growth_case(d: Draw) -> Case:
    had, count, row = d.size(low=1), d.size(), d.shape(max_rank=2)
    rows = 1 + d.rng.permutation(had + count - 1)[:count]
    fresh = np.stack([rows, d.tensor(count, -(2**63), 2**63 - 1, dtype=np.int64)], 1)
    sample = d.maybe(d.tensor((d.size(low=1), *row), dtype=np.float32))
    return Case(d.tensor((had, *row)), fresh, sample, seed=d.integer(0, 9), wrt=())


@record("GrowRows", growth_case, dtypes=[np.float32, np.float64, np.float16])
def grow_rows(x: Array, fresh: Array, sample: Array | None = None, seed: int = 0) -> Array:
    rows, ids = fresh.T
    y = np.zeros((max(len(x), rows.max(initial=0) + 1), *x.shape[1:]), x.dtype)
    y[1 : len(x)], y[rows] = x[1:], 0
    if sample is not None:
        columns = np.arange(x[0].size)
        keys = mix(~draw(mix(np.array([seed], np.uint64)), ids))
        picks = (draw(keys[:, None], columns) >> np.uint64(32)) * np.uint64(len(sample))
        flat = sample.reshape(len(sample), len(columns))
        y[rows] = flat[(picks >> np.uint64(32)).astype(int), columns].reshape(y[rows].shape)
    return y


@scenario("MappedZeros", dtypes=[np.float32, np.float16, np.int64])
def zeros_last_as_long_as_their_blob(d: Draw, workspace: Workspace) -> None:
    workspace["like"], extra = np.ones(d.shape(max_rank=2)), d.shape(max_rank=1)
    with tempfile.TemporaryDirectory() as folder:
        args: dict[str, Any] = {
            "folder": folder,
            "extra_shape": list(extra) or None,
            "dtype": data_type_of(d.dtype),
        }
        workspace.run(CreateOperator("MappedZeros", "like", "zeros", **args))
        expected = np.zeros((*workspace["like"].shape, *extra), d.dtype)
        assert workspace["zeros"].dtype == d.dtype
        assert np.array_equal(workspace["zeros"], expected) and len(os.listdir(folder)) == 1
        del workspace["zeros"]
        assert not os.listdir(folder)
