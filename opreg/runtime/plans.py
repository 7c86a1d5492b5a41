"""Running a PlanDef.

Concurrent steps get a thread each, and their nets take turns on the workspace.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.schema import is_operator
from opreg.proto.caffe2_pb2 import ExecutionStep, PlanDef
from opreg.runtime.workspace import CreatedNet, Workspace

MAX_CONCURRENCY = 1024

Action = Callable[[], None]


def run_plan(workspace: Workspace, plan: PlanDef) -> None:
    """Check a plan, then run its steps in order. The first error in any thread stops them all."""
    _PlanRun(workspace, plan).run()


class _PlanRun:
    def __init__(self, workspace: Workspace, plan: PlanDef) -> None:
        self._workspace, self._plan = workspace, plan
        self._definitions = {net.name: net for net in plan.network}
        self._nets: dict[str, CreatedNet] = {}
        self._creating = new_lock()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        if len(self._definitions) < len(self._plan.network):
            raise Error(f"two nets of plan '{self._plan.name}' have the same name")
        types = {op.type for net in self._plan.network for op in net.op}
        if missing := sorted(name for name in types if not is_operator(name)):
            raise Error(f"the plan uses operators that opreg lacks: {', '.join(missing)}")
        for step in self._plan.execution_step:
            self._check(step)
        for step in self._plan.execution_step:
            self._run_step(step)
            if self._errors:
                raise self._errors[0]

    def _check(self, step: ExecutionStep) -> None:
        def expect(holds: object, problem: str) -> None:
            if not holds:
                raise Error(f"step '{step.name}' {problem}")

        expect(not (step.network and step.substep), "has both nets and substeps")
        expect(not step.criteria_network, "has a criteria_network; use should_stop_blob")
        expect(not step.create_workspace, "asks for a child workspace, which opreg does not have")
        for name in [*step.network, *filter(None, [step.report_net])]:
            expect(name in self._definitions, f"runs the net '{name}', which the plan lacks")
        expect(step.num_iter >= 0, f"has a negative num_iter, {step.num_iter}")
        expect(not step.report_net or step.report_interval > 0, "needs a positive report_interval")
        timed = step.HasField("run_every_ms")
        expect(not timed or step.run_every_ms > 0, "needs a positive run_every_ms")
        threads = max(step.num_concurrent_instances, step.concurrent_substeps * len(step.substep))
        expect(
            threads <= MAX_CONCURRENCY, f"needs {threads} threads; the limit is {MAX_CONCURRENCY}"
        )
        for substep in step.substep:
            self._check(substep)

    def _run_net(self, name: str) -> None:
        if name not in self._nets:  # Created late, because earlier nets make its inputs.
            with self._creating:
                if name not in self._nets:
                    net = self._definitions[name]
                    self._nets[name] = self._workspace.create_net(net, overwrite=True)
        self._nets[name].run()

    def _run_step(self, step: ExecutionStep) -> None:
        if step.num_concurrent_instances > 1:
            self._together([partial(self._run_instance, step)] * step.num_concurrent_instances)
        else:
            self._run_instance(step)

    def _run_instance(self, step: ExecutionStep) -> None:
        timers = [
            (substep.run_every_ms / 1000, partial(self._run_step, substep))
            for substep in step.substep
            if substep.run_every_ms
        ]
        if step.report_net:
            timers.append((step.report_interval, partial(self._run_net, step.report_net)))
        finished = threading.Event()

        def repeat(seconds: float, action: Action) -> None:
            is_last = False
            while not is_last:
                is_last = finished.wait(min(seconds, threading.TIMEOUT_MAX))
                if not self._errors:
                    action()

        threads = [self._start(partial(repeat, *timer)) for timer in timers]
        self._guard(partial(self._iterate, step))
        finished.set()
        self._join(threads)

    def _iterate(self, step: ExecutionStep) -> None:
        actions: list[Action] = [partial(self._run_net, name) for name in step.network]
        actions += [partial(self._run_step, each) for each in step.substep if not each.run_every_ms]
        if step.concurrent_substeps and step.substep:
            actions = [partial(self._together, actions)]
        stop_blob = step.should_stop_blob
        rounds: Iterable[int] = range(step.num_iter if step.HasField("num_iter") else 1)
        if stop_blob and not step.HasField("num_iter") and not step.only_once:
            rounds = itertools.count()
        for _ in rounds if actions else ():
            for action in actions:
                action()
                if self._errors or (stop_blob and self._is_true(stop_blob)):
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

    def _guard(self, action: Action) -> None:
        try:
            action()
        except BaseException as error:  # Ctrl-C too, which only the main thread sees.
            self._errors.append(error)

    def _start(self, action: Action) -> threading.Thread:
        thread = threading.Thread(target=self._guard, args=[action], daemon=True)
        thread.start()
        return thread

    def _join(self, threads: Sequence[threading.Thread]) -> None:
        for thread in threads:
            while thread.is_alive():
                self._guard(thread.join)

    def _together(self, actions: Sequence[Action]) -> None:
        self._join([self._start(action) for action in actions])
