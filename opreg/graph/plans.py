"""Building and checking a PlanDef: nets, and steps that say how often and in what order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob, ScopedName, blob_name
from opreg.graph.net import Net
from opreg.graph.schema import is_operator
from opreg.proto import caffe2_pb2

MAX_CONCURRENCY = 1024
MAX_DEPTH = 96  # Protobuf copies and parses messages only to a depth of 100.
_TOO_DEEP = f"steps are nested more than {MAX_DEPTH} deep, which is the limit"


class _NetHolder:
    def __init__(self) -> None:
        self._nets: dict[str, Net] = {}

    def _hold(self, nets: Iterable[Net]) -> None:
        for net in nets:
            known = self._nets.setdefault(net.Name(), net)
            if known is not net and known.Proto() != net.Proto():
                raise Error(f"two different nets of '{self}' are named '{net.Name()}'")

    def Nets(self) -> list[Net]:
        """Return every net that it uses, through its substeps too."""
        return list(self._nets.values())

    def get_all_attributes(self, name: str) -> list[Any]:
        return [value for net in self.Nets() for value in net.get_attributes(name)]


class ExecutionStep(_NetHolder):
    """Either nets or other steps, run in turn `num_iter` times, or until a blob says to stop."""

    def __init__(
        self, name: str, nets: Net | Iterable[Net] | None = None, num_iter: int | None = None
    ) -> None:
        super().__init__()
        self._step = caffe2_pb2.ExecutionStep(name=name or "step", num_iter=num_iter)
        self._substeps: list[ExecutionStep] = []
        self._is_used, self._depth = False, 1
        listed: Any = [nets] if isinstance(nets, Net) else nets
        for net in listed or ():
            self.AddNet(net)

    def __str__(self) -> str:
        return self._step.name

    def Name(self) -> str:
        return self._step.name

    def Proto(self) -> caffe2_pb2.ExecutionStep:
        return self._step

    def HasNets(self) -> bool:
        return bool(self._step.network)

    def HasSubsteps(self) -> bool:
        return bool(self._step.substep)

    def get_net(self, name: str) -> Net:
        return self._nets[name]

    def Substeps(self) -> list[ExecutionStep]:
        return self._substeps

    def _changing(self) -> caffe2_pb2.ExecutionStep:
        if self._is_used:
            raise Error(f"step '{self}' was copied into a plan or a step, and cannot change now")
        return self._step

    def AddNet(self, net: Net) -> ExecutionStep:
        if self.HasSubsteps():
            raise Error(f"step '{self}' has substeps, so it cannot have nets")
        step = self._changing()
        self._hold([net])
        step.network.append(net.Name())
        return self

    def AddSubstep(self, substep: ExecutionStep) -> ExecutionStep:
        if self.HasNets():
            raise Error(f"step '{self}' has nets, so it cannot have substeps")
        if substep._depth >= MAX_DEPTH:
            raise Error(_TOO_DEEP)
        step = self._changing()
        self._hold(substep.Nets())
        step.substep.append(substep.Proto())
        substep._is_used, self._depth = True, max(self._depth, substep._depth + 1)
        self._substeps.append(substep)
        return self

    def SetIter(self, num_iter: int) -> None:
        self._changing().num_iter = num_iter

    def SetShouldStopBlob(self, should_stop_blob: Blob) -> None:
        """Stop once this bool is true. It is read after each net or substep."""
        self._changing().should_stop_blob = blob_name(should_stop_blob)

    def SetOnlyOnce(self, only_once: bool) -> None:
        self._changing().only_once = only_once

    def SetConcurrentSubsteps(self, concurrent_substeps: bool) -> None:
        self._changing().concurrent_substeps = concurrent_substeps

    def SetNumConcurrentInstances(self, num_concurrent_instances: int) -> None:
        self._changing().num_concurrent_instances = num_concurrent_instances

    def SetCreateWorkspace(self, create_workspace: bool) -> None:
        """Give each run of each instance a child workspace, whose new blobs end with it."""
        self._changing().create_workspace = create_workspace

    def RunEveryMillis(self, interval: int) -> None:
        """Run on a timer while the enclosing step runs, and once more at its end."""
        self._changing().run_every_ms = interval

    def SetReportNet(self, report_net: Net, report_interval: int) -> None:
        """Run a net every `report_interval` seconds while this step runs, and at its end."""
        self._changing().report_net = report_net.Name()
        self._step.report_interval = report_interval
        self._hold([report_net])


class StepBuilder(ABC):
    """Something that may be given in place of a step."""

    @abstractmethod
    def to_step(self) -> ExecutionStep: ...


Steps = ExecutionStep | Net | StepBuilder | Iterable["Steps"]


class Plan(_NetHolder):
    """Steps to run in order with `workspace.RunPlan`. Nets are copied as their steps are added."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        super().__init__()
        self._plan = caffe2_pb2.PlanDef(name=str(name_or_step))
        self._steps: list[ExecutionStep] = []
        if isinstance(name_or_step, ExecutionStep):
            self.AddStep(name_or_step)

    def __str__(self) -> str:
        return self._plan.name

    def Proto(self) -> caffe2_pb2.PlanDef:
        return self._plan

    def Steps(self) -> list[ExecutionStep]:
        return self._steps

    def AddNets(self, nets: Iterable[Net]) -> None:
        for net in nets:
            if net.Name() not in self._nets:
                self._plan.network.append(net.Proto())
            self._hold([net])

    def AddStep(self, step: ExecutionStep) -> None:
        self.AddNets(step.Nets())
        step._is_used = True
        self._steps.append(step)
        self._plan.execution_step.append(step.Proto())


def execution_step(
    default_name: str,
    steps_or_nets: Steps,
    num_iter: int | None = None,
    report_net: Net | None = None,
    report_interval: int | None = None,
    concurrent_substeps: bool | None = None,
    should_stop_blob: Blob | None = None,
    only_once: bool | None = None,
    num_concurrent_instances: int | None = None,
    create_workspace: bool = False,
    run_every_ms: int | None = None,
) -> ExecutionStep:
    """Return a step of a net, a step, or a list of either. By default it runs once."""
    step = ExecutionStep(default_name)
    step.Proto().MergeFrom(
        caffe2_pb2.ExecutionStep(
            num_iter=1 if num_iter is None and should_stop_blob is None else num_iter,
            concurrent_substeps=concurrent_substeps,
            should_stop_blob=None if should_stop_blob is None else blob_name(should_stop_blob),
            only_once=only_once,
            num_concurrent_instances=num_concurrent_instances,
            create_workspace=create_workspace or None,
            run_every_ms=run_every_ms,
        )
    )
    if (report_net is None) != (report_interval is None):
        raise Error("a report_net and a report_interval, in seconds, each need the other")
    if report_net is not None and report_interval is not None:
        step.SetReportNet(report_net, report_interval)
    if isinstance(steps_or_nets, (ExecutionStep, Net, StepBuilder)):
        steps_or_nets = [steps_or_nets]
    elif isinstance(steps_or_nets, str) or not isinstance(steps_or_nets, Iterable):
        raise Error(f"a step is made of Nets or steps, got {type(steps_or_nets).__name__}")
    parts: list[Any] = list(steps_or_nets)
    only_nets = all(isinstance(part, Net) for part in parts)
    for part in parts:
        if only_nets:
            step.AddNet(part)
        else:
            step.AddSubstep(to_execution_step(part))
    return step


def scoped_execution_step(name: str, *args: Any, **kwargs: Any) -> ExecutionStep:
    """Do what `execution_step` does, with the name in the current name scope."""
    return execution_step(name and ScopedName(name), *args, **kwargs)


def to_execution_step(step_or_nets: Steps, default_name: str | None = None) -> ExecutionStep:
    """Return a step as it is, or one named `default_name` that runs the given nets or steps."""
    if isinstance(step_or_nets, ExecutionStep):
        return step_or_nets
    if isinstance(step_or_nets, StepBuilder):
        return step_or_nets.to_step()
    return execution_step(default_name or "step", step_or_nets)


def check_plan(plan: caffe2_pb2.PlanDef) -> None:
    """Refuse a plan for all that can be known before any of it runs."""
    nets = {net.name for net in plan.network}
    if len(nets) < len(plan.network):
        raise Error(f"two nets of plan '{plan.name}' have the same name")
    types = {op.type for net in plan.network for op in net.op}
    if missing := sorted(name for name in types if not is_operator(name)):
        raise Error(f"the plan uses operators that opreg lacks: {', '.join(missing)}")
    steps = list(plan.execution_step)
    for _ in range(MAX_DEPTH):
        for step in steps:
            _check_step(step, nets)
        steps = [substep for step in steps for substep in step.substep]
    if steps:
        raise Error(_TOO_DEEP)


def _check_step(step: caffe2_pb2.ExecutionStep, nets: set[str]) -> None:
    def expect(holds: object, problem: str) -> None:
        if not holds:
            raise Error(f"step '{step.name}' {problem}")

    expect(not (step.network and step.substep), "has both nets and substeps")
    expect(not step.criteria_network, "has a criteria_network; use should_stop_blob")
    for name in [*step.network, *filter(None, [step.report_net])]:
        expect(name in nets, f"runs the net '{name}', which the plan lacks")
    expect(step.num_iter >= 0, f"has a negative num_iter, {step.num_iter}")
    expect(not step.only_once or step.num_iter <= 1, f"has only_once and num_iter {step.num_iter}")
    expect(not step.report_net or step.report_interval > 0, "needs a positive report_interval")
    timed = step.HasField("run_every_ms")
    expect(not timed or step.run_every_ms > 0, "needs a positive run_every_ms")
    threads = max(step.num_concurrent_instances, step.concurrent_substeps * len(step.substep))
    expect(threads <= MAX_CONCURRENCY, f"needs {threads} threads; the limit is {MAX_CONCURRENCY}")
