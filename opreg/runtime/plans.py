"""Running a PlanDef.

Concurrent steps get a thread each, and their nets take turns on the workspace.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from opreg.errors import Error
from opreg.graph.plans import check_plan
from opreg.proto.caffe2_pb2 import ExecutionStep, PlanDef
from opreg.runtime.workspace import CreatedNet, Workspace

Action = Callable[[], object]


def run_plan(workspace: Workspace, plan: PlanDef) -> None:
    """Check a plan, then run its steps in order. The first error in any thread stops them all."""
    check_plan(plan)
    run = _PlanRun(workspace, plan)
    for step in plan.execution_step:
        run.guard(partial(run.step, step))
    if run.errors:
        raise run.errors[0]


class BackgroundPlan:
    """A plan that runs on a thread of its own. Python prints the error that ends it, if any."""

    def __init__(self, workspace: Workspace, plan: PlanDef) -> None:
        check_plan(plan)
        self._done, self._succeeded = threading.Event(), False
        threading.Thread(target=self._run, args=[workspace, plan]).start()

    def _run(self, workspace: Workspace, plan: PlanDef) -> None:
        try:
            run_plan(workspace, plan)
            self._succeeded = True
        finally:
            self._done.set()

    def is_done(self) -> bool:
        return self._done.is_set()

    def is_succeeded(self) -> bool:
        """Wait for the plan to end, and return whether it did so without an error."""
        self._done.wait()
        return self._succeeded


class _Stopped(BaseException):
    """Unwinds a thread once another has failed."""


class _PlanRun:
    def __init__(self, workspace: Workspace, plan: PlanDef) -> None:
        self.errors: list[BaseException] = []
        self._workspace = workspace
        self._definitions = {net.name: net for net in plan.network}
        self._nets: dict[str, CreatedNet] = {}
        self._creating = threading.Lock()

    def guard(self, action: Action) -> None:
        try:
            action()
        except BaseException as error:  # Ctrl-C too, which only the main thread sees.
            self.errors.append(error)

    def _stop_if_failed(self) -> None:
        if self.errors:
            raise _Stopped

    def step(self, step: ExecutionStep) -> None:
        self._stop_if_failed()
        if step.num_concurrent_instances > 1:
            self._together([partial(self._start, step)] * step.num_concurrent_instances)
        else:
            self._start(step)

    def _start(self, step: ExecutionStep) -> None:
        run = self
        if step.create_workspace:
            run = copy.copy(self)  # With the same list of errors.
            run._workspace, run._nets = self._workspace.child(), {}
        run._instance(step)
        self._workspace.warned_of_fallback |= run._workspace.warned_of_fallback

    def _net(self, name: str) -> None:
        self._stop_if_failed()
        with self._creating:  # Created late, because earlier nets make its inputs.
            if name not in self._nets:
                self._nets[name] = self._workspace.create_net(self._definitions[name], True)
        self._nets[name].run(check=self._stop_if_failed)

    def _instance(self, step: ExecutionStep) -> None:
        def repeat(seconds: float, action: Action) -> None:
            while not finished.wait(min(seconds, threading.TIMEOUT_MAX)):
                action()
            action()

        timers = [
            partial(repeat, each.run_every_ms / 1000, partial(self.step, each))
            for each in step.substep
            if each.run_every_ms
        ]
        if step.report_net:
            timers.append(
                partial(repeat, step.report_interval, partial(self._net, step.report_net))
            )
        finished = threading.Event()
        self._together(timers, partial(self._iterate, step), finished.set)

    def _iterate(self, step: ExecutionStep) -> None:
        actions: list[Action] = [partial(self._net, name) for name in step.network]
        actions += [partial(self.step, each) for each in step.substep if not each.run_every_ms]
        if step.concurrent_substeps and step.substep and actions:
            actions = [partial(self._together, actions)]
        stop_blob = step.should_stop_blob
        rounds: Iterable[int] = range(step.num_iter if step.HasField("num_iter") else 1)
        if stop_blob and not step.HasField("num_iter") and not step.only_once:
            rounds = itertools.count()
        for _ in rounds if actions else ():
            for action in actions:
                action()
                if stop_blob and self._is_true(stop_blob):
                    return

    def _is_true(self, blob: str) -> bool:
        if not self._workspace.is_declared(blob):
            raise Error(f"the should_stop_blob '{blob}' is not in the workspace")
        value = np.asarray(self._workspace.get(blob, False))
        if value.dtype != bool or value.size != 1:
            raise Error(
                f"the should_stop_blob '{blob}' must be one bool, "
                f"got {value.dtype}{list(value.shape)}"
            )
        return bool(value.item())

    def _together(self, actions: Iterable[Action], *meanwhile: Action) -> None:
        """Give each action a thread, do `meanwhile` on this one, and wait for them all."""
        # Events, since before Python 3.13 Ctrl-C in `join` makes a live thread look finished.
        ends: dict[threading.Thread, threading.Event] = {}

        def work(action: Action) -> None:
            self.guard(action)
            ends[threading.current_thread()].set()

        def start(action: Action) -> None:
            self._stop_if_failed()
            thread = threading.Thread(target=work, args=[action], daemon=True)
            ends[thread] = threading.Event()
            try:
                thread.start()
            except RuntimeError as error:
                raise Error(f"the system refused the plan a thread: {error}") from None

        starts: list[Action] = [partial(start, each) for each in actions]
        for action in [*starts, *meanwhile]:
            self.guard(action)
        for thread, end in ends.items():
            while thread.ident and not end.is_set():
                self.guard(end.wait)
        self._stop_if_failed()
