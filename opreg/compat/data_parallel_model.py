"""Caffe2's `data_parallel_model`: a copy of a model for each device, all in one net.

A copy's blobs are in the name scope `gpu_N/` or `cpu_N/`. The copies run one after another, and
each operator uses all the threads, so more CPU devices give no more speed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from opreg.compat import memonger
from opreg.errors import Error
from opreg.graph import devices as hardware
from opreg.graph.blobs import Blob, BlobReference, Blobs, GradientSlice, blob_names
from opreg.graph.dataflow import all_operators, written_blobs
from opreg.graph.net import Net
from opreg.graph.operators import DeviceOption, IsGPUDeviceType
from opreg.graph.schema import Effect, schema_of
from opreg.graph.scope import CurrentDeviceScope, DeviceScope, NameScope
from opreg.proto import caffe2_pb2
from opreg.runtime.current import created_net, current_workspace
from opreg.train import model_helper
from opreg.train.model_helper import ModelHelper

__all__ = [
    "AddBlobSync",
    "AddDistributedBlobSync",
    "ConvertNetForDevice",
    "CreateNet",
    "ExtractPredictorNet",
    "FinalizeAfterCheckpoint",
    "GetCheckpointParams",
    "GetLearningRateBlobNames",
    "OptimizeGradientMemory",
    "Parallelize",
    "Parallelize_CPU",
    "Parallelize_GPU",
    "RunInitNet",
    "RunNet",
    "Synchronize",
]

Build = Callable[[ModelHelper], Any]


class _Copy(NamedTuple):
    """One device's copy of the model."""

    device: caffe2_pb2.DeviceOption

    @property
    def name(self) -> str:
        kind = "gpu" if IsGPUDeviceType(self.device.device_type) else "cpu"
        return f"{kind}_{self.device.device_id}"

    def blob(self, name: str) -> BlobReference:
        return BlobReference(f"{self.name}/{name}")

    def own(self, blobs: Iterable[Blob]) -> list[str]:
        """Return those of the blobs that are in its name scope, without that."""
        prefix = f"{self.name}/"
        return [x.removeprefix(prefix) for x in blob_names(blobs) if x.startswith(prefix)]

    @contextmanager
    def entered(self) -> Iterator[None]:
        with DeviceScope(self.device), NameScope(self.name):
            yield


def _copies(model: ModelHelper) -> list[_Copy]:
    if not model.net.get_attributes("copies"):
        raise Error(f"the model '{model.name}' has not been through Parallelize")
    return model.net.get_attributes("copies")


def Parallelize(
    model_helper_obj: ModelHelper,
    input_builder_fun: Build,
    forward_pass_builder_fun: Callable[[ModelHelper, float], Any],
    param_update_builder_fun: Build | None = None,
    optimizer_builder_fun: Build | None = None,
    post_sync_builder_fun: Build | None = None,
    pre_grad_net_transformer_fun: Build | None = None,
    net_transformer_fun: Callable[[ModelHelper, int, str, int], Any] | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: dict[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Blobs = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """Build a copy of the model on each device, and give every copy the sum of their gradients.

    `forward_pass_builder_fun(model, scale)` returns the losses, which it should multiply by
    `scale`. The update comes from `param_update_builder_fun`, which is called in each copy's
    scope, or from `optimizer_builder_fun`, which is called once. With neither, the net only runs
    forward. With `shared_model` the copies use the first one's parameters. The options that chose
    Caffe2's scheduler and its transport are ignored.
    """
    model, on_cpu = model_helper_obj, cpu_device or ideep
    if devices is None:
        devices = range(1 if on_cpu else max(hardware.cuda().device_count, 1))
    numbers = list(devices)
    if not numbers or len(set(numbers)) < len(numbers):
        raise Error(f"devices must be one or more different numbers, got {numbers}")
    if param_update_builder_fun and optimizer_builder_fun:
        raise Error("give param_update_builder_fun or optimizer_builder_fun, and not both")
    if rendezvous and rendezvous.get("num_shards") != 1:
        raise Error("a rendezvous is not supported; opreg.distributed trains on several machines")
    if combine_spatial_bn and len(numbers) > 1:
        raise Error("combine_spatial_bn is not supported; give one device the whole batch")
    if model.net.get_attributes("copies"):
        raise Error(f"the model '{model.name}' has been through Parallelize already")

    kind = caffe2_pb2.PROTO_CPU if on_cpu else caffe2_pb2.PROTO_CUDA
    copies, prefix = [_Copy(DeviceOption(kind, n)) for n in numbers], "cpu" if on_cpu else "gpu"
    # Scripts read these, underscores and all.
    vars(model).update(_devices=numbers, _device_prefix=prefix, _device_type=kind)
    trains = bool(param_update_builder_fun or optimizer_builder_fun)
    seeds: list[tuple[_Copy, BlobReference]] = []
    for copy in copies:
        model.net.add_attribute("copies", copy)
        with copy.entered():
            input_builder_fun(model)
            returned = forward_pass_builder_fun(model, 1 / len(copies))
        if trains:
            if not returned:
                raise Error("forward_pass_builder_fun must return the list of losses")
            seeds += [(copy, BlobReference(name)) for name in blob_names(returned)]
    losses = [loss for _, loss in seeds]
    _check_alike(model, copies)
    if shared_model:
        _share_parameters(model, copies)
    if pre_grad_net_transformer_fun:
        pre_grad_net_transformer_fun(model)
    if trains:
        _add_gradients(model, seeds)
    if net_transformer_fun:
        net_transformer_fun(model, len(copies), prefix, kind)
    if not trains:
        return

    if broadcast_computed_params:
        _broadcast(model.net, copies, copies[0].own(model.GetComputedParams("")))
    owners = copies[:1] if shared_model else copies
    _sum_gradients(model, owners)
    if optimizer_builder_fun:
        vars(model).update(_optimizer=optimizer_builder_fun(model))
    _build_each(model, owners, param_update_builder_fun)
    _broadcast(model.param_init_net, copies, _initialized(model))
    _build_each(model, copies, post_sync_builder_fun)
    if optimize_gradient_memory:
        OptimizeGradientMemory(model, {}, losses, False)
    if dynamic_memory_management:
        kept = blob_names(
            [*losses, *(c.blob(x) for c in copies for x in blob_names(blobs_to_keep))]
        )
        kept += [x for grad in model.param_to_grad.values() for x in blob_names(grad)]
        model.Proto().CopyFrom(memonger.release_blobs_when_used(model.net, kept))


def Parallelize_CPU(*args: Any, **kwargs: Any) -> None:
    kwargs["cpu_device"] = True
    Parallelize(*args, **kwargs)


def Parallelize_GPU(*args: Any, **kwargs: Any) -> None:
    kwargs["cpu_device"] = False
    Parallelize(*args, **kwargs)


def _build_each(model: ModelHelper, copies: Sequence[_Copy], build: Build | None) -> None:
    if build:
        for copy in copies:
            with copy.entered():
                build(model)


def _check_alike(model: ModelHelper, copies: Sequence[_Copy]) -> None:
    model.Validate()
    first, *others = (set(copy.own(model.GetAllParams(""))) for copy in copies)
    if odd := {name for other in others for name in first ^ other}:
        raise Error(f"only some of the devices have the parameters {sorted(odd)}")


def _share_parameters(model: ModelHelper, copies: Sequence[_Copy]) -> None:
    first, *others = copies
    moved = {str(c.blob(x)): first.blob(x) for c in others for x in c.own(model.params)}
    fills = [i for i, op in enumerate(model.InitProto().op) if moved.keys().isdisjoint(op.output)]
    for net, kept in ((model.net, None), (model.param_init_net, fills)):
        name, proto = net.Name(), net.Clone("shared", moved, kept).Proto()
        proto.name = name
        proto.external_input[:] = dict.fromkeys(proto.external_input)
        net.Proto().CopyFrom(proto)
    for listed in (model.params, model.weights, model.biases):
        listed[:] = [param for param in listed if param not in moved]


def _add_gradients(model: ModelHelper, losses: Sequence[tuple[_Copy, BlobReference]]) -> None:
    fill = {"value": 1.0, "like_input": 1}
    model.AddGradientOperators(
        {
            loss: model.net.ConstantFill(loss, loss + "_grad", device_option=copy.device, **fill)
            for copy, loss in losses
        }
    )


def _broadcast(net: Net, copies: Sequence[_Copy], names: Iterable[str]) -> None:
    for name in names:
        for copy in copies[1:]:
            net.Copy(copies[0].blob(name), copy.blob(name), device_option=copy.device)


def _sum_gradients(model: ModelHelper, copies: Sequence[_Copy]) -> None:
    net, first = model.net, copies[0]
    dense: dict[tuple[BlobReference, ...], None] = {}  # Parameters may have one gradient.
    for name in first.own(model.params) if len(copies) > 1 else ():
        grads: list[Any] = [model.param_to_grad.get(copy.blob(name)) for copy in copies]
        if len(set(map(type, grads))) > 1:
            raise Error(f"the devices do not all have the same kind of gradient for '{name}'")
        if isinstance(grads[0], GradientSlice):
            indices, values = zip(*grads, strict=True)
            for copy in copies:
                param, args = copy.blob(name), {"axis": 0, "device_option": copy.device}
                model.param_to_grad[param] = model.grad_map[param] = GradientSlice(
                    net.Concat(indices, param + "_grad_index_concat", **args),
                    net.Concat(values, param + "_grad_val_concat", **args),
                )
        elif grads[0] is not None:
            dense[tuple(grads)] = None
    # These come last because they work in place, on blobs that may also be a slice's values.
    for parts in dense:
        net.Sum(parts, parts[0], device_option=first.device)
        for copy, part in zip(copies[1:], parts[1:], strict=True):
            net.Copy(parts[0], part, device_option=copy.device)


def _initialized(model: ModelHelper, everywhere: bool = True) -> list[str]:
    """Return the tensors that the init net fills for the first copy, and perhaps for the rest."""
    copies, filled = _copies(model), dict[str, None]()
    for op in model.InitProto().op:
        schema = schema_of(op.type)
        if schema.kernels and not schema.effects & Effect.EXTERNAL:  # Each has its own readers.
            filled.update(dict.fromkeys(op.output))
    needed = copies if everywhere else []
    return [x for x in copies[0].own(filled) if all(c.blob(x) in filled for c in needed)]


def GetCheckpointParams(model: ModelHelper) -> set[BlobReference]:
    """Return the blobs to save: those of the first copy, and the state that all copies share."""
    copies = _copies(model)
    state = written_blobs(model.InitProto()) & written_blobs(model.Proto())
    common = state.union(blob_names(model.GetAllParams("")))
    common -= {copy.blob(name) for copy in copies for name in copy.own(common)}
    return {*map(copies[0].blob, _initialized(model, False)), *map(BlobReference, common)}


def FinalizeAfterCheckpoint(
    model: ModelHelper, blobs: Blobs = None, cpu_mode: bool = False
) -> None:
    """Copy what was loaded into the first copy to the others."""
    copies, net = _copies(model), Net("after_checkpoint")
    names = _initialized(model)
    if blobs is not None:
        names = [x for x in copies[0].own(blob_names(blobs)) if x in names or not model.init_params]
    _broadcast(net, copies, names)
    current_workspace().run(net)


def GetLearningRateBlobNames(model: ModelHelper) -> list[str]:
    return [op.output[0] for op in model.Proto().op if op.type == "LearningRate"]


def AddBlobSync(model: ModelHelper, blobs: Blobs, net: Net | None = None) -> None:
    """Copy these blobs, named without their scope, from the first copy to the others."""
    _broadcast(net or model.net, _copies(model), blob_names(blobs))


def AddDistributedBlobSync(model: ModelHelper, blobs: Blobs) -> None:
    """Do nothing, since there is one machine."""


def Synchronize(model: ModelHelper, timeout_sec: float = 30) -> None:
    """Do nothing, since there is one machine."""


def CreateNet(model: ModelHelper, overwrite: bool = False) -> None:
    current_workspace().create_net(model.net, overwrite)


def RunInitNet(model: ModelHelper) -> None:
    """Initialize the parameters, and create the net."""
    current_workspace().run(model.param_init_net)
    CreateNet(model)


def RunNet(model: ModelHelper, num_iterations: int) -> None:
    created_net(model.net.Name()).run(num_iterations)


def OptimizeGradientMemory(
    model: ModelHelper, input_shapes: Any, excluded_blobs: Blobs, recycle_activations: bool
) -> None:
    """Apply `memonger.share_grad_blobs` to each copy. Excluded names may leave out the scope."""
    excluded = blob_names(excluded_blobs)
    for copy in _copies(model):
        kept = excluded + blob_names(map(copy.blob, excluded))
        grads = model.param_to_grad.values()
        shared = memonger.share_grad_blobs(
            model.net, kept, grads, copy.name, (), recycle_activations
        )
        model.Proto().CopyFrom(shared)


def ConvertNetForDevice(net: Net, device: caffe2_pb2.DeviceOption | None = None) -> Net:
    """Return a copy of a net on a device, by default the scope's, with that device's blobs."""
    copy = _Copy(device or CurrentDeviceScope() or DeviceOption(caffe2_pb2.PROTO_CPU))
    converted = net.Clone(net.Name(), {x: copy.blob(x) for x in net.UsedBlobNames() if x})
    for op in all_operators(converted.Proto().op):
        op.device_option.CopyFrom(copy.device)
    return converted


def ExtractPredictorNet(
    model: ModelHelper, inputs: Blobs, outputs: Blobs, device: caffe2_pb2.DeviceOption
) -> tuple[Net, list[str]]:
    """Return the first copy's forward net and its parameters. The ends lose their name scope."""
    first = _copies(model)[0]
    xs, ys = ({first.blob(name): name for name in blob_names(each)} for each in (inputs, outputs))
    return model_helper.ExtractPredictorNet(model.Proto(), xs, ys, device, xs | ys)
