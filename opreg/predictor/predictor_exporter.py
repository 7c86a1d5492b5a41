"""A model and its weights in one database."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partialmethod
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, blob_name
from opreg.graph.dataflow import blobs_needed
from opreg.graph.net import Net
from opreg.graph.operators import CreateOperator
from opreg.graph.scope import CurrentDeviceScope, EmptyDeviceScope
from opreg.io.checkpoint.format import read_checkpoint, write_checkpoint
from opreg.io.checkpoint.restoring import install
from opreg.io.db.readers import DBReader
from opreg.io.exported import Keys, exported_nets, read_meta_net
from opreg.io.files import FilePath, about
from opreg.io.messages import check_names, load_net
from opreg.io.models import Parts
from opreg.predictor.predictor_py_utils import AddBlobs, AddNet, get_comp_name
from opreg.proto.caffe2_pb2 import DeviceOption, NetDef
from opreg.proto.metanet_pb2 import MetaNetDef
from opreg.runtime.current import current_workspace

__all__ = [
    "PredictorExportMeta",
    "get_meta_net_def",
    "load_from_db",
    "prepare_prediction_net",
    "save_to_db",
]


class PredictorExportMeta:
    """What to export.

    `shapes` are those of the inputs and outputs, where the workspace lacks them. `global_init_net`
    and `extra_init_net` run, in that order, after the weights are loaded.
    """

    def __init__(
        self,
        predict_net: Net | NetDef,
        parameters: Iterable[Blob],
        inputs: Iterable[Blob],
        outputs: Iterable[Blob],
        shapes: Mapping[Any, Sequence[int]] | None = None,
        name: str = "",
        extra_init_net: Net | NetDef | None = None,
        global_init_net: Net | NetDef | None = None,
        net_type: str | None = None,
        num_workers: int | None = None,
    ) -> None:
        self.predict_net = load_net(predict_net)
        self.parameters = list(dict.fromkeys(map(blob_name, parameters)))
        self.inputs, self.outputs = list(map(blob_name, inputs)), list(map(blob_name, outputs))
        if both := set(self.parameters).intersection([*self.inputs, *self.outputs]):
            raise Error(f"'{min(both)}' cannot be a parameter as well as an input or an output")
        self.shapes = {blob_name(blob): shape for blob, shape in (shapes or {}).items()}
        self.name, self.net_type, self.num_workers = name, net_type, num_workers
        self.extra_init_net = load_net(extra_init_net or NetDef())
        self.global_init_net = load_net(global_init_net or NetDef())

    def _key(self, base: str) -> str:
        return get_comp_name(base, self.name)

    inputs_name = partialmethod(_key, Keys.INPUTS_BLOB_TYPE)
    outputs_name = partialmethod(_key, Keys.OUTPUTS_BLOB_TYPE)
    parameters_name = partialmethod(_key, Keys.PARAMETERS_BLOB_TYPE)
    global_init_name = partialmethod(_key, Keys.GLOBAL_INIT_NET_TYPE)
    predict_init_name = partialmethod(_key, Keys.PREDICT_INIT_NET_TYPE)
    predict_net_name = partialmethod(_key, Keys.PREDICT_NET_TYPE)


def _weights(export: PredictorExportMeta) -> list[str]:
    """Return the parameters, and whatever else the net reads, such as batch-norm statistics."""
    ops = [*export.global_init_net.op, *export.extra_init_net.op, *export.predict_net.op]
    provided = {*export.inputs, Keys.PREDICTOR_DBREADER}
    unlisted = [x for x in blobs_needed(ops) if x not in provided and x in current_workspace()]
    return list(dict.fromkeys(export.parameters + unlisted))


def _placeholders(export: PredictorExportMeta) -> NetDef:
    workspace, net = current_workspace(), NetDef(name="predict-init")
    for name in dict.fromkeys(export.inputs + export.outputs):
        known = workspace.tensor(name).shape if name in workspace else [1]
        shape = export.shapes.get(name, known)
        net.op.append(
            CreateOperator("ConstantFill", [], BlobReference(name), shape=shape, value=0.0)
        )
    net.op.extend(export.extra_init_net.op)
    return net


def get_meta_net_def(predictor_export_meta: PredictorExportMeta) -> MetaNetDef:
    """Return the description that `save_to_db` stores beside the weights."""
    export, meta = predictor_export_meta, MetaNetDef()
    weights = _weights(export)
    with EmptyDeviceScope():
        reader = BlobReference(Keys.PREDICTOR_DBREADER)
        load = CreateOperator("Load", reader, map(BlobReference, weights))
        AddNet(meta, export.predict_init_name(), _placeholders(export))
    global_init = NetDef(name="global-init", op=[load, *export.global_init_net.op])
    AddNet(meta, export.global_init_name(), global_init)

    source = export.predict_net
    net = NetDef(name=source.name or "predict", op=source.op, arg=source.arg)
    net.MergeFrom(NetDef(type=export.net_type, num_workers=export.num_workers))
    net.external_input.extend(dict.fromkeys(export.inputs + weights + blobs_needed(source.op)))
    net.external_output.extend(export.outputs)
    AddNet(meta, export.predict_net_name(), net)
    AddBlobs(meta, export.parameters_name(), weights)
    AddBlobs(meta, export.inputs_name(), export.inputs)
    AddBlobs(meta, export.outputs_name(), export.outputs)
    return meta


def save_to_db(
    db_type: str, db_destination: FilePath, predictor_export_meta: PredictorExportMeta
) -> None:
    """Write the model, with its weights from the current workspace."""
    meta = get_meta_net_def(predictor_export_meta)
    for entry in meta.nets:
        check_names(entry.value)
    blobs = {Keys.META_NET_DEF: meta.SerializeToString()}
    blobs |= {name: current_workspace().view(name) for name in _weights(predictor_export_meta)}
    write_checkpoint(db_destination, db_type, blobs)


def _open(
    filename: FilePath, db_type: str, with_weights: bool
) -> tuple[MetaNetDef, dict[str, Any]]:
    def choose(name: str) -> str | None:
        return name if with_weights or name == Keys.META_NET_DEF else None

    with about(filename):
        blobs = read_checkpoint(filename, db_type, choose).blobs
        blobs[Keys.PREDICTOR_DBREADER] = DBReader(str(filename), db_type)
        return read_meta_net(blobs), blobs


def _place(nets: Iterable[NetDef], device_option: DeviceOption | None) -> None:
    """Replace the saved devices with the given one, or else with the current scope's."""
    device = CurrentDeviceScope() if device_option is None else device_option
    if device is not None:
        for op in (op for net in nets for op in net.op):
            op.device_option.CopyFrom(device)


def load_from_db(
    filename: FilePath, db_type: str, device_option: DeviceOption | None = None
) -> MetaNetDef:
    """Return the description, and leave in the workspace the reader that its global init needs."""
    meta, blobs = _open(filename, db_type, with_weights=False)
    install(current_workspace(), blobs)
    _place((entry.value for entry in meta.nets), device_option)
    return meta


def prepare_prediction_net(
    filename: FilePath,
    db_type: str,
    device_option: DeviceOption | None = None,
    *,
    allow_external: bool = False,
) -> Net:
    """Load the weights into the current workspace, and return the predict net, ready for RunNet.

    Operators that touch files or run Python are refused without `allow_external`.
    """
    meta, blobs = _open(filename, db_type, with_weights=True)
    with about(filename):
        model = Parts(*exported_nets(meta))
    model.check(allow_external)
    workspace, net = current_workspace(), Net(model.predict_net)
    _place([model.init_net, net.Proto()], device_option)
    install(workspace, blobs)
    workspace.run(model.init_net)
    workspace.create_net(net, overwrite=True)
    return net
