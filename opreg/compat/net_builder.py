"""Caffe2's `net_builder`: `ops.X(...)` adds an operator to the innermost `with` block.

    with NetBuilder() as builder:
        total = ops.Const(0)
        with ops.loop(5) as loop:
            ops.Add([total, loop.iter()], [total])
    workspace.RunPlan(core.to_execution_step(builder))

`loop`, `If` and `stop_guard` become steps of a plan. `IfNet`, `Else` and `WhileNet` become
operators of one net, which has gradients.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, blob_name, scoped_names
from opreg.graph.dataflow import access_of, in_order
from opreg.graph.net import Net
from opreg.graph.operators import CreateOperator
from opreg.graph.plans import ExecutionStep, StepBuilder, execution_step
from opreg.proto.caffe2_pb2 import NetDef

__all__ = ["NetBuilder", "Operations", "ops"]

B = TypeVar("B", bound="NetBuilder")
Child = TypeVar("Child", bound="Net | NetBuilder | ExecutionStep")

_open: ContextVar[tuple[NetBuilder, ...]] = ContextVar("net_builders", default=())


class NetBuilder(StepBuilder):
    """Collects nets and blocks in order. It can be given wherever a step is expected.

    `initial_scope` lists blobs that exist already, so that `IfNet` and `WhileNet` may write them.
    With `_use_control_ops`, it holds one net, and refuses the blocks that become steps.
    """

    _runs_once = False  # If not, a block with a stop blob repeats until that is true.

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Iterable[Blob] | None = None,
        *,
        _use_control_ops: bool = False,
    ) -> None:
        self._outer = outer = _open.get()[-1] if _open.get() else None
        self.name: str = "/".join(filter(None, [outer.name if outer else None, name]))
        self._one_net = _use_control_ops
        self._given = set(map(blob_name, initial_scope or ()))
        self._children: list[Any] = []
        self._net: Net | None = None
        self._stop_blob: BlobReference | None = None
        self._is_closed = False

    def __str__(self) -> str:
        return self.name or "builder"

    def __enter__(self: B) -> B:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _open.set(_open.get()[:-1])
        if kind is None:
            self._finish()
        self._is_closed = True

    def _finish(self) -> None:
        """Called at the end of the block, if nothing in it failed."""

    @classmethod
    def current(cls, required: bool = True) -> Any:
        if required and not _open.get():
            raise Error("`ops` can be used only inside `with NetBuilder():`")
        return _open.get()[-1] if _open.get() else None

    def add(self, child: Child) -> Child:
        """Append a net, a step or a block. Operators that follow a net go into it."""
        if self._is_closed:
            raise Error(f"'{self}' is finished, and takes nothing more")
        if self._one_net and (self._children or not isinstance(child, Net)):
            raise Error(f"'{self}' makes one net, so use IfNet and WhileNet in place of steps")
        self._children.append(child)
        self._net = child if isinstance(child, Net) else None
        return child

    def current_net(self, name: str | None = None) -> Net:
        """Return the net that takes operators. Given a name, start a new one."""
        if self._net is None or self._is_closed or (name and not self._one_net):
            return self.add(Net("/".join(filter(None, [self.name, name])) or "net"))
        return self._net

    def get(self) -> list[Any]:
        """Return the nets and blocks."""
        return list(self._children)

    def stop_blob(self) -> BlobReference:
        """Return the bool that ends this block. It is false each time that the block starts."""
        if self._one_net:
            raise Error(f"'{self}' makes one net, which cannot stop early")
        if self._stop_blob is None:
            start = Net(f"{self}/start")
            self._stop_blob = start.Const(False)
            self._children.insert(0, start)
        return self._stop_blob

    def stop_if(self, blob: Blob) -> None:
        self.current_net().Or([self.stop_blob(), blob], self.stop_blob())
        self._net = None  # A step looks at its stop blob between nets.

    def to_step(self) -> ExecutionStep:
        once = self._runs_once or None
        return execution_step(
            str(self), self._children, should_stop_blob=self._stop_blob, only_once=once
        )

    def _defines(self, name: str) -> bool:
        """Whether this block or one around it has a blob of that name so far."""
        nets = (child for child in self._children if isinstance(child, Net))
        if name in self._given or any(net.BlobIsDefined(name) for net in nets):
            return True
        return self._outer is not None and self._outer._defines(name)


class _Loop(NetBuilder):
    def __init__(self, iters: int | Blob | None, name: str | None) -> None:
        super().__init__(name)
        self._count: BlobReference | None = None
        if iters is not None:
            net = ops.net()
            limit = iters if isinstance(iters, (str, BlobReference)) else net.Const(iters)
            self._count, one = net.Const(-1), net.Const(1)
            self.current_net().Add([self._count, one], self._count)
            wide = self.current_net().CastLike([limit, self._count])
            self.stop_if(self.current_net().GE([self._count, wide]))

    def iter(self) -> BlobReference:
        """Return the number of passes before this one."""
        if self._count is None:
            raise Error("only a loop that was given its number of passes counts them")
        return self._count

    def _finish(self) -> None:
        if self._stop_blob is None:
            raise Error("the loop would never end: give it a count, or call ops.stop_if in it")


class _StopGuard(NetBuilder):
    _runs_once = True

    def __init__(self, has_stopped_blob: Blob | None, name: str | None) -> None:
        super().__init__(name)
        self._stopped = self.current_net().Const(True, has_stopped_blob)

    def _finish(self) -> None:
        self.current_net().Const(False, self._stopped)

    def has_stopped(self) -> BlobReference:
        """Return the bool that says whether the block ended early."""
        return self._stopped


class _If(NetBuilder):
    _runs_once = True

    def __init__(self, cond: Blob | None, name: str | None, earlier: _If | None = None) -> None:
        super().__init__(name)
        self._is_last = cond is None
        # Whether a branch of this chain has run.
        self._taken: BlobReference = earlier._taken if earlier else self.current_net().Const(False)
        if earlier:
            if earlier._is_last:
                raise Error("nothing can follow an Else")
            self.stop_if(self._taken)
        if cond is not None:
            self.stop_if(self.current_net().Not(cond))
        self.current_net().Const(True, self._taken)

    def Elif(self, cond: Blob, name: str | None = None) -> _If:
        return NetBuilder.current().add(_If(cond, name, self))

    def Else(self, name: str | None = None) -> _If:
        return NetBuilder.current().add(_If(None, name, self))


class _Nested(NetBuilder):
    """A block that becomes an operator's net. The blobs that it introduces get private names."""

    def __init__(self, name: str) -> None:
        self._host: Net = ops.net()
        super().__init__(name, _use_control_ops=True)

    def _body(self) -> NetDef:
        net, outer = self.current_net(), self._outer
        assert outer is not None
        access = in_order(map(access_of, net.Proto().op))
        private = [y for y in access.writes if y not in access.reads and not outer._defines(y)]
        renamed = {y: f"{net}/{y}" for y in private if not y.startswith(f"{net}/")}
        return net.Clone(f"{net}/body", renamed).Proto()

    def _add(self, op_type: str, condition: Blob, **nets: Any) -> None:
        op = CreateOperator(op_type, BlobReference(condition), [], **nets)
        access = access_of(op)
        op.input[:], op.output[:] = access.reads, access.writes
        self._host.extend([op])


class _IfNet(_Nested):
    def __init__(self, cond: Blob, name: str | None) -> None:
        super().__init__(name or "if")
        self._condition = scoped_names(cond)[0]

    def _finish(self) -> None:
        self._add("If", self._condition, then_net=self._body())


class _ElseNet(_Nested):
    def __init__(self, name: str | None) -> None:
        super().__init__(name or "else")
        last = self._host.Proto().op[-1:]
        if [(op.type, len(op.arg)) for op in last] != [("If", 1)]:
            raise Error("ops.Else must come straight after an ops.IfNet block")

    def _finish(self) -> None:
        op = self._host.Proto().op.pop()
        self._add("If", op.input[0], then_net=op.arg[0].n, else_net=self._body())


class _WhileNet(_Nested):
    def __init__(self, name: str | None) -> None:
        super().__init__(name or "while")
        self.test: NetDef | None = None

    def _finish(self) -> None:
        if self.test is None:
            raise Error("ops.WhileNet needs an ops.Condition block at its start")
        condition = self._host.Const(False, BlobReference(self.test.op[-1].output[0]))
        self._add("While", condition, cond_net=self.test, loop_net=self._body())


class _Condition(_Nested):
    def __init__(self, name: str | None) -> None:
        loop = NetBuilder.current()
        if not isinstance(loop, _WhileNet) or loop.test or loop.current_net().Proto().op:
            raise Error("ops.Condition must be the first thing in an ops.WhileNet block")
        super().__init__(name or "condition")
        self._loop = loop

    def _finish(self) -> None:
        net = self.current_net()
        if not net.Proto().op or len(net.Proto().op[-1].output) != 1:
            raise Error("ops.Condition must end with an operator whose one output is the bool")
        # Its own blob, since the loop sets that before the first test.
        net.Copy(BlobReference(net.Proto().op[-1].output[0]))
        self._loop.test = self._body()


class Operations:
    """The type of `ops`. Every operator is a method, as it is of a Net."""

    def net(self, net: Net | None = None, name: str | None = None) -> Net:
        """Return the current net, after appending `net` or starting one of that name."""
        builder: NetBuilder = NetBuilder.current()
        return builder.current_net(name) if net is None else builder.add(net)

    def __getattr__(self, op_type: str) -> Any:
        if op_type.startswith(("task_", "local_")):
            raise AttributeError(f"ops.{op_type} belongs to Caffe2's tasks, which opreg lacks")
        if not op_type[:1].isupper():
            raise AttributeError(f"ops has no attribute '{op_type}'")
        return getattr(self.net(), op_type)

    def stop(self) -> None:
        """End the innermost block."""
        self.stop_if(self.net().Const(True))

    def stop_if(self, blob: Blob) -> None:
        """End the innermost block if the bool is true."""
        NetBuilder.current().stop_if(blob)

    def loop(self, iters: int | Blob | None = None, name: str | None = None) -> _Loop:
        """Repeat a block that many times, or until it stops itself."""
        return NetBuilder.current().add(_Loop(iters, name))

    def stop_guard(
        self, has_stopped_blob: Blob | None = None, name: str | None = None
    ) -> _StopGuard:
        """Run a block once, so that `stop_if` in it skips only the rest of that block."""
        return NetBuilder.current().add(_StopGuard(has_stopped_blob, name))

    def If(self, cond: Blob, name: str | None = None) -> _If:
        """Run a block if the bool is true. The block's `Elif` and `Else` continue the chain."""
        return NetBuilder.current().add(_If(cond, name))

    def IfNet(self, cond: Blob, name: str | None = None) -> NetBuilder:
        """Make a block the body of an If operator."""
        return _IfNet(cond, name)

    def Else(self, name: str | None = None) -> NetBuilder:
        """Make a block the other branch of the `IfNet` before it."""
        return _ElseNet(name)

    def WhileNet(self, name: str | None = None) -> NetBuilder:
        """Make a block the body of a While operator. It starts with a `Condition` block."""
        return _WhileNet(name)

    def Condition(self, name: str | None = None) -> NetBuilder:
        """Make a block the test of its `WhileNet`. Its last operator computes the bool."""
        return _Condition(name)


ops = Operations()
