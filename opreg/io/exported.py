"""The database that `predictor_exporter` writes: a MetaNetDef and the weights, as a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.io.messages import check_names
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import NetDef
from opreg.proto.metanet_pb2 import MetaNetDef


class Keys:
    """The names of its two special blobs, and the keys in a MetaNetDef."""

    META_NET_DEF = "!!META_NET_DEF"
    PREDICTOR_DBREADER = "!!PREDICTOR_DBREADER"
    PARAMETERS_BLOB_TYPE = "PARAMETERS_BLOB_TYPE"
    INPUTS_BLOB_TYPE = "INPUTS_BLOB_TYPE"
    OUTPUTS_BLOB_TYPE = "OUTPUTS_BLOB_TYPE"
    GLOBAL_INIT_NET_TYPE = "GLOBAL_INIT_NET_TYPE"
    PREDICT_INIT_NET_TYPE = "PREDICT_INIT_NET_TYPE"
    PREDICT_NET_TYPE = "PREDICT_NET_TYPE"
    SINGLE_PREDICTOR = "SINGLE_PREDICTOR"
    MULTI_PREDICTOR = "MULTI_PREDICTOR"
    TRAIN_INIT_PLAN_TYPE = "TRAIN_INIT_PLAN_TYPE"
    TRAIN_PLAN_TYPE = "TRAIN_PLAN_TYPE"


def read_meta_net(blobs: Mapping[str, Any]) -> MetaNetDef:
    stored = blobs.get(Keys.META_NET_DEF)
    if not isinstance(stored, np.ndarray) or stored.dtype != object or stored.size != 1:
        raise Error("it is a checkpoint, not an exported predictor: it holds no net")
    data = stored.item()
    if (meta := wire.decode(MetaNetDef, data.encode() if isinstance(data, str) else data)) is None:
        raise Error("its MetaNetDef is damaged")
    return meta


def lookup(entries: Iterable[Any], key: str) -> Any:
    """Return the first value under a key in one of a MetaNetDef's lists, or None."""
    return next((entry.value for entry in entries if entry.key == key), None)


def exported_nets(meta: MetaNetDef) -> tuple[NetDef, NetDef]:
    """Return what is to run once the weights are in place, and the predict net."""
    marker = Keys.PREDICT_NET_TYPE
    keys = [entry.key for entry in meta.nets if str(entry.key).startswith(marker)]
    if not keys:
        raise Error("its MetaNetDef has no predict net")
    suffix = "" if marker in keys else keys[0].removeprefix(marker)  # A named model has one.
    predict: NetDef = lookup(meta.nets, marker + suffix)
    inputs = list(lookup(meta.blobs, Keys.INPUTS_BLOB_TYPE + suffix) or ())
    outputs = list(lookup(meta.blobs, Keys.OUTPUTS_BLOB_TYPE + suffix) or predict.external_output)
    if not all(isinstance(name, str) for name in [*inputs, *outputs, *predict.external_input]):
        raise Error("its MetaNetDef is damaged: a name is not UTF-8")
    predict.external_input[:] = list(dict.fromkeys([*inputs, *predict.external_input]))
    predict.external_output[:] = outputs

    setup = NetDef(external_input=inputs)
    only_written = set(outputs).difference(predict.external_input)
    for key in Keys.GLOBAL_INIT_NET_TYPE, Keys.PREDICT_INIT_NET_TYPE:
        for op in (lookup(meta.nets, key + suffix) or NetDef()).op:
            loads_weights = op.input[:] == [Keys.PREDICTOR_DBREADER]
            reserves_output = op.output and not op.input and only_written.issuperset(op.output)
            if not loads_weights and not reserves_output:
                setup.op.append(op)
    check_names(setup)
    check_names(predict)
    return setup, predict
