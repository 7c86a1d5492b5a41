"""Reading and filling a MetaNetDef."""

from collections.abc import Iterable

from opreg.graph.blobs import Blob
from opreg.graph.blobs import blob_name as _name_of
from opreg.graph.net import Net
from opreg.io.exported import lookup
from opreg.io.messages import load_net
from opreg.proto.caffe2_pb2 import NetDef, PlanDef
from opreg.proto.metanet_pb2 import MetaNetDef

__all__ = [
    "AddBlobs",
    "AddNet",
    "AddPlan",
    "GetApplicationSpecificInfo",
    "GetBlobs",
    "GetNet",
    "GetPlan",
    "get_comp_name",
]


def get_comp_name(string: str, name: str) -> str:
    """Return a key as it is in a model with that name."""
    return f"{string}_{name}" if name else string


def GetBlobs(meta_net_def: MetaNetDef, key: str) -> list[str]:
    return list(lookup(meta_net_def.blobs, key) or ())


def GetNet(meta_net_def: MetaNetDef, key: str) -> NetDef | None:
    return lookup(meta_net_def.nets, key)


def GetPlan(meta_net_def: MetaNetDef, key: str) -> PlanDef | None:
    return lookup(meta_net_def.plans, key)


def GetApplicationSpecificInfo(meta_net_def: MetaNetDef, key: str) -> str | None:
    return lookup(meta_net_def.applicationSpecificInfo, key)


def AddBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[Blob]) -> None:
    """Add blobs to the list under the key `blob_name`."""
    names = lookup(meta_net_def.blobs, blob_name)
    if names is None:
        names = meta_net_def.blobs.add(key=blob_name).value
    names.extend(map(_name_of, blob_def))


def AddNet(meta_net_def: MetaNetDef, net_name: str, net_def: Net | NetDef) -> None:
    meta_net_def.nets.add(key=net_name, value=load_net(net_def))


def AddPlan(meta_net_def: MetaNetDef, plan_name: str, plan_def: PlanDef) -> None:
    meta_net_def.plans.add(key=plan_name, value=plan_def)
