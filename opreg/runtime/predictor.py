"""Serving a model: an init net that makes the weights, and a predict net that uses them."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import blob_name
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import CreatedNet, Workspace


def net_inputs(net: NetDef) -> list[str]:
    """Return the declared inputs, then any other blob that is read before it is written."""
    inputs, written = dict.fromkeys(net.external_input), {""}
    for op in net.op:
        inputs.update(dict.fromkeys(name for name in op.input if name not in written))
        written.update(op.output)
    return list(inputs)


def net_outputs(net: NetDef) -> list[str]:
    """Return the declared outputs, or else the blobs that nothing consumes."""
    unread: dict[str, None] = {}
    for op in net.op:
        for name in op.input:
            unread.pop(name, None)
        unread.update(dict.fromkeys(filter(None, op.output)))
    return list(net.external_output or unread)


class Predictor:
    """Runs the init net once, and the predict net on each call.

    Threads may call `run` at the same time, and share one copy of the weights.
    """

    def __init__(
        self, init_net: NetDef, predict_net: NetDef, *, outputs: Sequence[str] | None = None
    ) -> None:
        if not predict_net.op:
            raise Error("the predict net is empty: it has no operators")
        self._net = predict_net
        self._weights = Workspace()
        self._weights.run(init_net)
        self._readable = net_inputs(predict_net)
        self.inputs = [name for name in self._readable if name not in self._weights]
        self.outputs = list(outputs or net_outputs(predict_net))
        self._sessions = threading.local()
        self._session()

    def _session(self) -> tuple[Workspace, CreatedNet]:
        if not hasattr(self._sessions, "mine"):
            workspace = Workspace()
            written = {name for op in self._net.op for name in op.output}
            for name in self._readable:
                if name in self._weights:
                    tensor = self._weights.tensor(name)
                    workspace.share(name, tensor.clone() if name in written else tensor)
                else:
                    workspace._native.create(name)
            self._sessions.mine = workspace, workspace.create_net(self._net)
        return self._sessions.mine

    def _name_inputs(self, values: Sequence[Any]) -> dict[str, Any]:
        # An init net may fill placeholders for the real inputs, which then come first.
        names = self.inputs if len(values) == len(self.inputs) else self._readable
        if not len(self.inputs) <= len(values) <= len(names):
            raise Error(f"the model takes the inputs {self.inputs}, got {len(values)} values")
        return dict(zip(names, values, strict=False))

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """Return the outputs, for inputs given in order or by name."""
        named = inputs if isinstance(inputs, Mapping) else self._name_inputs(inputs)
        for name in map(blob_name, named):
            if name not in self._readable:
                raise Error(f"the model has no input '{name}'; it takes {self.inputs}")
        workspace, net = self._session()
        workspace.update(named)
        net.run()
        return [workspace[name] for name in self.outputs]
