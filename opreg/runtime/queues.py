"""Bounded queues of blobs, through which one thread feeds the nets of another."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from opreg import _native
from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import OBJECT
from opreg.runtime.procedures import Call, Run, procedure
from opreg.runtime.workspace import Workspace

Record = list[_native.Tensor]

_POLL_SECONDS = 0.05  # How soon a waiting operator hears that its plan has failed.


class BlobsQueue:
    """Records move only while their workspace is locked, so an interrupted wait loses none."""

    type_name = "BlobsQueue"

    def __init__(self, capacity: int, num_blobs: int) -> None:
        self.capacity, self.num_blobs = capacity, num_blobs
        self._records: deque[Record] = deque()
        self._is_closed = False
        self._changed = threading.Condition(new_lock())

    def __repr__(self) -> str:
        return f"<BlobsQueue with {len(self._records)} of {self.capacity} records>"

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def put(self, workspace: Workspace, record: Record) -> bool:
        """Return False if the queue is closed and full. As in Caffe2, closing only ends waits."""
        return self._once(
            workspace,
            lambda: len(self._records) < self.capacity,
            lambda: self._records.append(record),
        )

    def take(self, workspace: Workspace, taken: list[Record], timeout: float = math.inf) -> bool:
        """Add the oldest record to `taken`, or return False if the queue is closed and empty."""
        return self._once(
            workspace,
            lambda: bool(self._records),
            lambda: taken.append(self._records.popleft()),
            timeout,
        )

    def put_back(self, taken: list[Record]) -> None:
        with self._changed:
            self._records.extendleft(reversed(taken))
            self._changed.notify_all()

    def _once(
        self,
        workspace: Workspace,
        is_ready: Callable[[], bool],
        action: Callable[[], None],
        timeout: float = math.inf,
    ) -> bool:
        deadline = time.monotonic() + timeout

        def wait() -> bool:
            if (left := deadline - time.monotonic()) <= 0:
                raise Error(f"the queue is still empty after {timeout:.7g} seconds")
            with self._changed:
                return self._changed.wait_for(
                    lambda: is_ready() or self._is_closed, min(left, _POLL_SECONDS)
                )

        while True:
            with self._changed:
                if is_ready():
                    action()
                    self._changed.notify_all()
                    return True
                if self._is_closed:
                    return False
            workspace.wait_until(wait)


def _queue_in(call: Call, blobs: Sequence[str] | None = None) -> BlobsQueue:
    queue = call.workspace.view(name := call.inputs[0])
    if not isinstance(queue, BlobsQueue):
        raise Error(f"'{name}' must hold a queue, which CreateBlobsQueue makes")
    if blobs is not None and len(blobs) != queue.num_blobs:
        raise Error(f"a record of '{name}' has {queue.num_blobs} blobs, got {len(blobs)}")
    return queue


_QUEUE = Port("queue", "From CreateBlobsQueue.", data_types=(OBJECT,))
_GIVEN = Port("blobs", "One record, which is copied.", "many")
_KEPT = Port("kept", "The same blobs, which keep their values.", "many")
_TAKEN = Port("blobs", "The blobs of the record.", "many")
_STATUS = Port("status", "A bool scalar, true if nothing moved. It suits `should_stop_blob`.")
_EFFECTS = Effect.EXTERNAL | Effect.STATEFUL


@procedure(
    "CreateBlobsQueue",
    family="io",
    outputs=[Port("queue", "An empty queue.")],
    parameters=[
        Parameter("capacity", "How many records it holds before a producer waits.", "int", 1),
        Parameter("num_blobs", "How many blobs make a record.", "int", 1),
    ],
    ignored_args=["enforce_unique_name", "field_names"],
    effects=_EFFECTS,
    gradient="zero",
)
def create_blobs_queue(call: Call) -> Run:
    """Makes a first-in, first-out queue for threads to share."""
    for name in "capacity", "num_blobs":
        if call.args[name] < 1:
            raise Error(f"{name} must be at least 1, got {call.args[name]}")
    sizes = call.args["capacity"], call.args["num_blobs"]
    return lambda: call.workspace.set_object(call.outputs[0], BlobsQueue(*sizes))


@procedure("CloseBlobsQueue", family="io", inputs=[_QUEUE], effects=_EFFECTS, gradient="zero")
def close_blobs_queue(call: Call) -> Run:
    """Ends every wait on a queue, now and later. The records in it can still be taken."""
    return lambda: _queue_in(call).close()


def _enqueuing(call: Call, outputs: list[str]) -> Callable[[], bool]:
    blobs, workspace = call.inputs[1:], call.workspace
    if outputs != blobs:
        raise Error(f"the outputs must begin with the enqueued blobs, {blobs}, got {outputs}")
    return lambda: _queue_in(call, blobs).put(
        workspace, [workspace.tensor(name).clone() for name in blobs]
    )


@procedure(
    "EnqueueBlobs",
    family="io",
    inputs=[_QUEUE, _GIVEN],
    outputs=[_KEPT],
    effects=_EFFECTS,
    gradient="zero",
)
def enqueue_blobs(call: Call) -> Run:
    """Adds a record to a queue, once there is room. It fails if the queue is closed and full."""
    enqueue = _enqueuing(call, call.outputs)

    def run() -> None:
        if not enqueue():
            raise Error(f"the queue '{call.inputs[0]}' is closed and full")

    return run


@procedure(
    "SafeEnqueueBlobs",
    family="io",
    inputs=[_QUEUE, _GIVEN],
    outputs=[_KEPT, _STATUS],
    effects=_EFFECTS,
    gradient="zero",
)
def safe_enqueue_blobs(call: Call) -> Run:
    """EnqueueBlobs, which reports a closed queue instead of failing."""
    enqueue = _enqueuing(call, call.outputs[:-1])
    return lambda: call.workspace.feed(call.outputs[-1], not enqueue())


def _joined(name: str, parts: Sequence[_native.Tensor]) -> _native.Tensor:
    kinds = [(part.data_type, part.shape[1:]) if part.shape else None for part in parts]
    for part, kind in zip(parts, kinds, strict=True):
        if kind is None or kind != kinds[0]:
            raise Error(
                f"cannot join {parts[0].type_name} and {part.type_name} along a first axis, "
                f"for '{name}'"
            )
    return _native.Tensor.from_array(np.concatenate([part.view() for part in parts]))


def _dequeue(call: Call, blobs: list[str], count: int = 1, timeout: float = math.inf) -> bool:
    queue = _queue_in(call, blobs)
    taken: list[Record] = []
    try:
        while len(taken) < count and queue.take(call.workspace, taken, timeout):
            pass
        values = (
            taken[0] if len(taken) == 1 else list(map(_joined, blobs, zip(*taken, strict=True)))
        )
        for name, value in zip(blobs, values, strict=False):
            call.workspace.share(name, value)
    except BaseException:
        queue.put_back(taken)
        raise
    return bool(taken)


@procedure(
    "DequeueBlobs",
    family="io",
    inputs=[_QUEUE],
    outputs=[_TAKEN],
    parameters=[Parameter("timeout_secs", "How long to wait; for ever if 0.", "float", 0.0)],
    effects=_EFFECTS,
    gradient="zero",
)
def dequeue_blobs(call: Call) -> Run:
    """Takes a queue's oldest record, once there is one. It fails on a closed, empty queue."""
    timeout = call.args["timeout_secs"] if call.args["timeout_secs"] > 0 else math.inf

    def run() -> None:
        if not _dequeue(call, call.outputs, timeout=timeout):
            raise Error(f"the queue '{call.inputs[0]}' is closed and empty")

    return run


@procedure(
    "SafeDequeueBlobs",
    family="io",
    inputs=[_QUEUE],
    outputs=[_TAKEN, _STATUS],
    parameters=[
        Parameter(
            "num_records",
            "How many to join along their first axis. A closed queue may give fewer.",
            "int",
            1,
        )
    ],
    effects=_EFFECTS,
    gradient="zero",
)
def safe_dequeue_blobs(call: Call) -> Run:
    """DequeueBlobs, which reports a closed queue instead of failing, and leaves the blobs alone."""
    *blobs, status = call.outputs
    if (count := call.args["num_records"]) < 1:
        raise Error(f"num_records must be at least 1, got {count}")
    return lambda: call.workspace.feed(status, not _dequeue(call, blobs, count))
