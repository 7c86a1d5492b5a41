"""`caffe2.python.onnx.backend`: opreg's backend, with the nets and the workspace on show."""

import functools
import importlib
import uuid
import weakref
from typing import Any

import numpy as np
import onnx

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.io.models import Model
from opreg.onnx.backend import Backend, BackendRep
from opreg.onnx.importer.models import ModelSource, import_model
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime import current
from opreg.runtime.workspace import CreatedNet, Workspace

__all__ = [
    "Caffe2Backend",
    "Caffe2Rep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BoundWorkspace:
    """The functions of the `workspace` module, which here act on one workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._name = f"onnx_{uuid.uuid4().hex}"
        current.workspaces[self._name] = workspace
        weakref.finalize(self, current.workspaces.pop, self._name, None)

    def __getattr__(self, name: str) -> Any:
        function = getattr(importlib.import_module("opreg.workspace"), name)
        if not callable(function):
            raise AttributeError(f"a model's workspace has only functions, and '{name}' is none")
        return current.using(self._name)(function)


class Caffe2Rep(BackendRep):
    """It runs the optimized model until a script asks for `workspace`.

    From then on it runs `predict_net` there, so that every blob can be fetched and fed.
    """

    def __init__(self, model: ModelSource, **options: Any) -> None:
        super().__init__(model, **options)
        self._source, self._lock = model, new_lock()
        self._last_inputs: dict[str, Array] = {}
        self._shown: tuple[Workspace, CreatedNet] | None = None

    @functools.cached_property
    def _nets(self) -> Model:
        return import_model(self._source)

    @property
    def init_net(self) -> NetDef:
        return self._nets.init_net

    @property
    def predict_net(self) -> NetDef:
        return self._nets.predict_net

    @functools.cached_property
    def workspace(self) -> BoundWorkspace:
        """The blobs as the last run left them. Before any run, the inputs are zeros."""
        workspace = Workspace()
        for name, (dtype, shape, _) in self._declared.items():
            sizes = [1 if size is None else size for size in shape or ()]
            workspace[name] = np.full(sizes, b"" if dtype.hasobject else 0, dtype)
        workspace.run(self.init_net)
        self._shown = workspace, workspace.create_net(self.predict_net)
        if self._last_inputs:
            self._compute(self._last_inputs)
        return BoundWorkspace(workspace)

    def _compute(self, fed: dict[str, Array]) -> list[Array]:
        if self._shown is None:
            outputs = super()._compute(fed)
            self._last_inputs = {name: array.copy() for name, array in fed.items()}
            return outputs
        workspace, net = self._shown
        if not self._declared.keys() - self.defaults <= fed.keys() <= self._declared.keys():
            raise Error(f"the model takes the inputs {self.predictor.inputs}, got {list(fed)}")
        with self._lock:
            workspace.update(fed)
            net.run()
            return [workspace[name] for name in self.predictor.outputs]


class Caffe2Backend(Backend):
    rep_class = Caffe2Rep

    @classmethod
    def onnx_graph_to_caffe2_net(
        cls, model: ModelSource | onnx.GraphProto, device: str = "CPU", opset_version: int = 9
    ) -> Model:
        """Return the init net and the predict net. Only a bare graph needs `opset_version`."""
        cls._check_device(device)
        if isinstance(model, onnx.GraphProto):
            opset = onnx.helper.make_opsetid("", opset_version)
            model = onnx.helper.make_model_gen_version(model, opset_imports=[opset])
        return import_model(model)


is_compatible = Caffe2Backend.is_compatible
prepare = Caffe2Backend.prepare
run_model = Caffe2Backend.run_model
run_node = Caffe2Backend.run_node
supports_device = Caffe2Backend.supports_device
