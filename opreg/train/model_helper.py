"""A model: a net, the net that initializes its parameters, and a record of those parameters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.autodiff.registry import GradientMap, Losses, seeds_of
from opreg.graph.blobs import Blob, BlobReference, Blobs, as_list, blob_name, scoped_names
from opreg.graph.dataflow import access_of, all_operators, drop_nested, in_order, needed
from opreg.graph.net import Net
from opreg.graph.schema import operator_names, schema_of
from opreg.graph.scope import CurrentNameScope
from opreg.graph.tensors import data_type_of
from opreg.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from opreg.train.initializers import CreatesParameters, ExternalInitializer, Shape
from opreg.train.optimizer_context import optimizer_for
from opreg.train.parameters import Gradient, ParameterInfo, ParameterTags

Tags = str | Iterable[str] | None


def _tag_list(tags: Tags) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags or ())


def _in_scope(blobs: list[BlobReference], namescope: str | None) -> list[BlobReference]:
    prefix = CurrentNameScope() if namescope is None else namescope
    prefix = prefix and prefix.removesuffix("/") + "/"
    return [blob for blob in blobs if str(blob).startswith(prefix)]


class ModelHelper:
    """Builds `net` and `param_init_net` together. Operators are methods, as they are of a Net.

    With `param_model`, the two models share their parameters and `param_init_net`. With
    `init_params=False`, layers expect their parameters to exist, as a test model's do. With
    `skip_sparse_optim`, optimizers leave alone the parameters that have sparse gradients.
    `arg_scope` gives default arguments to brew's layers. With `dtype`, trained parameters are
    converted to that type once they are filled.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
        arg_scope: Mapping[str, Any] | None = None,
        *,
        dtype: npt.DTypeLike | None = None,
    ) -> None:
        self.name = name or "model"
        self.net = Net(self.name)
        self.init_params = init_params
        self.data_type = None if dtype is None else data_type_of(dtype)
        self.allow_not_known_ops = allow_not_known_ops
        self.skip_sparse_optim = skip_sparse_optim
        self.gradient_ops_added = False
        self.grad_map: GradientMap = {}
        self.loss_scale = 1.0
        self.weights: list[BlobReference] = []
        self.biases: list[BlobReference] = []
        self._devices: list[Any] = []
        self._arg_scope = {"order": "NCHW", **(arg_scope or {})}

        shared = param_model
        self.param_init_net: Net = shared.param_init_net if shared else Net(self.name + "_init")
        self.params: list[BlobReference] = shared.params if shared else []
        self.param_to_grad: dict[Any, Gradient] = shared.param_to_grad if shared else {}
        self._computed_params: list[BlobReference] = shared._computed_params if shared else []
        self._parameters_info: dict[Any, ParameterInfo] = shared._parameters_info if shared else {}

    @property
    def arg_scope(self) -> dict[str, Any]:
        return self._arg_scope

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> NetDef:
        return self.net.Proto()

    def InitProto(self) -> NetDef:
        return self.param_init_net.Proto()

    def __getattr__(self, op_type: str) -> Any:
        if not op_type[:1].isupper():
            raise AttributeError(f"a ModelHelper has no attribute '{op_type}'")
        return getattr(self.net, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *operator_names()})

    # Parameters

    def create_param(
        self, param_name: Blob, shape: Shape, initializer: CreatesParameters, tags: Tags = None
    ) -> BlobReference:
        """Add a parameter, or return the one of that name, which is how layers share weights."""
        (name,) = scoped_names(param_name)
        if (known := self._parameters_info.get(name)) is not None:
            if shape is not None and known.shape is not None and list(shape) != list(known.shape):
                raise Error(
                    f"the parameter '{name}' has shape {list(known.shape)}, "
                    f"and cannot be shared as one of shape {list(shape)}"
                )
            return BlobReference(name, self.net)
        info = initializer.create_param(BlobReference(name), self.param_init_net, shape)
        tags = _tag_list(tags)
        info.optimizer = optimizer_for(tags) or info.optimizer
        self._parameters_info[name] = info
        param = BlobReference(info.blob, self.net)
        self.AddParameter(param, tags)
        has_own_type = info.blob_copy or isinstance(initializer, ExternalInitializer)
        is_trained = self._computed_params[-1:] != [param]
        if self.data_type is not None and is_trained and not has_own_type:
            self.param_init_net.Cast(param, param, to=self.data_type)
        return param

    def AddParameter(self, param: Blob, tags: Tags = None) -> None:
        """Record a blob that was created in some other way as a parameter."""
        blob = param if isinstance(param, BlobReference) else BlobReference(param, self.net)
        given = _tag_list(tags)
        computed = ParameterTags.COMPUTED_PARAM in given
        (self._computed_params if computed else self.params).append(blob)
        if ParameterTags.WEIGHT in given:
            self.weights.append(blob)
        if ParameterTags.BIAS in given:
            self.biases.append(blob)

    def get_param_info(self, param: Blob) -> ParameterInfo:
        name = blob_name(param)
        if name not in self._parameters_info:
            for blob in map(BlobReference, (*self.params, *self._computed_params)):
                self._parameters_info.setdefault(str(blob), ParameterInfo(None, blob))
        if name not in self._parameters_info:
            raise Error(f"'{name}' is not a parameter of the model '{self.name}'")
        return self._parameters_info[name]

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[Any]:
        """Return the trained parameters within a name scope, by default the current one."""
        return _in_scope(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[Any]:
        """Return the parameters under `namescope` that are saved but not trained."""
        return _in_scope(self._computed_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[Any]:
        """Return the trained and the computed parameters under `namescope`."""
        return _in_scope([*self.params, *self._computed_params], namescope)

    def Validate(self) -> None:
        """Refuse a model that lists a parameter twice."""
        repeated = [name for name, count in Counter(map(str, self.params)).items() if count > 1]
        if repeated:
            raise Error(f"the model lists these parameters more than once: {repeated}")

    # Gradients

    def AddGradientOperators(
        self, ys: Losses, skip: int = 0, *, loss_scale: float = 1.0
    ) -> GradientMap:
        """Append the backward pass, as Net's method does, and note each parameter's gradient.

        `loss_scale` multiplies every gradient, which keeps small ones from vanishing in half
        precision. The optimizer builders divide it out again.
        """
        if self.gradient_ops_added:
            raise Error(
                f"the model '{self.name}' already has its gradient operators; "
                "for gradients of gradients, call model.net.AddGradientOperators first"
            )
        if not 0 < loss_scale < math.inf:
            raise Error(f"loss_scale must be a positive number, got {loss_scale}")
        self.Validate()
        if loss_scale != 1:
            ys = {
                self.net.Scale(
                    BlobReference(y), self.net.NextBlob(f"{y}_scaled"), scale=float(loss_scale)
                ): seed
                for y, seed in seeds_of(ys).items()
            }
        self.grad_map = self.net.AddGradientOperators(ys, skip)
        self.gradient_ops_added, self.loss_scale = True, loss_scale
        self.param_to_grad = self.get_param_to_grad(self.params)
        for param, grad in self.param_to_grad.items():
            info = self.get_param_info(param)
            info.grad, info.loss_scale = grad, loss_scale
        return self.grad_map

    def get_param_to_grad(self, params: Iterable[Blob]) -> dict[Any, Gradient]:
        """Return the gradient of each of `params` that has one."""
        self._expect_gradients()
        return {param: self.grad_map[param] for param in params if param in self.grad_map}

    def GetOptimizationParamInfo(self, params: Blobs = None) -> list[ParameterInfo]:
        """Return those of `params` that an optimizer should update, each with its gradient."""
        self._expect_gradients()
        infos = []
        for param in self.params if params is None else as_list(params):
            info = self.get_param_info(param)
            info.grad, info.loss_scale = self.param_to_grad.get(info.blob), self.loss_scale
            if info.grad and not (self.skip_sparse_optim and isinstance(info.grad, tuple)):
                infos.append(info)
        return infos

    def _expect_gradients(self) -> None:
        if not self.gradient_ops_added:
            raise Error(
                f"the model '{self.name}' has no gradients: call AddGradientOperators first"
            )

    # Data and devices

    def CreateDB(self, blob_out: Blob, db: str, db_type: str, **kwargs: Any) -> BlobReference:
        """Return a reader, which `param_init_net` opens."""
        return self.param_init_net.CreateDB([], blob_out, db=db, db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self,
        unused_blob_in: Any,
        blob_out: Blobs,
        batch_size: int,
        db: str,
        db_type: str,
        **kwargs: Any,
    ) -> Any:
        """Read a batch from a database on each run."""
        reader = self.CreateDB(f"dbreader_{db}", db, db_type, **kwargs)
        return self.net.TensorProtosDBInput(reader, blob_out, batch_size=batch_size)

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        self.param_init_net.RunAllOnGPU(*args, **kwargs)
        self.net.RunAllOnGPU(*args, **kwargs)

    def GetDevices(self) -> list[Any]:
        return self._devices


def ExtractPredictorNet(
    net_proto: NetDef,
    input_blobs: Blobs,
    output_blobs: Blobs,
    device: DeviceOption | None = None,
    renames: Mapping[Any, Any] | None = None,
    disabled_inputs: Blobs = None,
) -> tuple[Net, list[str]]:
    """Return the part of a training net that computes the outputs from the inputs, in test mode.

    Also returns the other blobs that it reads, which are the parameters to export with it.
    """
    inputs, outputs, disabled = (
        [blob_name(blob) for blob in as_list(blobs)]
        for blobs in (input_blobs, output_blobs, disabled_inputs)
    )
    forward = next((i for i, op in enumerate(net_proto.op) if op.is_gradient_op), len(net_proto.op))
    net_proto = NetDef(name=net_proto.name, op=net_proto.op[:forward])
    for op in net_proto.op:  # Branches and loops record values for their gradients.
        drop_nested(op, lambda each: each.is_gradient_op)
    steps, given = list(map(access_of, net_proto.op)), set(inputs)
    for step in steps:
        # What writes an input is the reader that the caller replaces, unless it works in place.
        step.writes = {y: None for y in step.writes if y not in given or y in step.reads}
    kept = needed(steps, outputs)
    access = in_order(steps[position] for position in kept)
    for name in {*access.reads, *(outputs - access.writes.keys())}.intersection(disabled):
        raise Error(f"the outputs depend on the disabled input '{name}'")

    renamed = {blob_name(old): blob_name(new) for old, new in (renames or {}).items()}
    whole = Net(net_proto).Clone("forward", renamed, kept).Proto()
    net = Net(f"{net_proto.name}_predict")
    net.AddExternalInput(*(renamed.get(name, name) for name in inputs))
    for op in all_operators(whole.op):
        if "is_test" in schema_of(op.type).parameters:
            _enter_test_mode(op)
        if device is not None:
            op.device_option.CopyFrom(device)
    net.AddExternalInput(*in_order(map(access_of, whole.op)).reads)
    net.extend(whole.op)
    net.AddExternalOutput(*(renamed.get(name, name) for name in outputs))
    return net, net.Proto().external_input[len(inputs) :]


def _enter_test_mode(op: OperatorDef) -> None:
    flag = next((arg for arg in op.arg if arg.name == "is_test"), None) or op.arg.add(
        name="is_test"
    )
    flag.i = 1
    # Masks and batch statistics exist in training only.
    del op.output[schema_of(op.type).min_outputs :]
