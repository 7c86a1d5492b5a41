"""Pooled gradients in a net that is being built, until an optimizer or another reader wants one."""

from typing import NamedTuple

from opreg.graph.blobs import BlobReference, GradientSlice
from opreg.graph.dataflow import Access
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef


class PooledGradient(NamedTuple):
    """A lookup's gradient before it is spread over the indices: a row for each bag."""

    pooling: str  # The lookup's trait of that name.
    ports: dict[str, BlobReference]  # By the names of a fused update's inputs.
    spread: OperatorDef  # What would write a row for each index.


class Unspread:
    """The pooled gradients of the backward pass that `net` now ends with, by their values' blobs.

    One that is spread later still goes at the end of that pass, before anything can overwrite what
    it reads.
    """

    def __init__(self, net: NetDef, pooled: dict[str, PooledGradient]) -> None:
        self._net, self._end, self._pooled = net, len(net.op), pooled
        self._taken: set[str] = set()
        self._overwritten: set[str] = set()

    def spread(self, values: str) -> None:
        if (pooled := self._pooled.pop(values, None)) is not None:
            self._net.op.insert(self._end, pooled.spread)
            self._end += 1

    def spread_rest(self) -> None:
        """Spread those that no optimizer took, since whoever runs the net may fetch them."""
        for values in [values for values in self._pooled if values not in self._taken]:
            self.spread(values)
        self._pooled.clear()

    def before_adding(self, access: Access[str]) -> None:
        if self._pooled:
            for name in access.reads | access.writes:
                self.spread(name)
            self._overwritten.update(access.writes)

    def take(self, grad: GradientSlice) -> PooledGradient | None:
        values = str(grad.values)
        pooled = self._pooled.get(values)
        if pooled is None or pooled.ports["indices"] != grad.indices:
            return None
        if not self._overwritten.isdisjoint(pooled.spread.input):
            return None
        self._taken.add(values)
        return pooled
