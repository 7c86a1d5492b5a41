"""Reading and writing NetDefs."""

import os
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from opreg.errors import Error
from opreg.graph.net import Net
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime import predictor

NetSource = Net | NetDef | bytes | str | os.PathLike[str]


def load_net(source: NetSource) -> NetDef:
    """Return the NetDef in a file, in bytes, or in a Net."""
    if isinstance(source, (Net, NetDef)):
        return source.Proto() if isinstance(source, Net) else source
    try:
        return NetDef.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
    except DecodeError:
        raise Error("the NetDef is truncated or damaged") from None


def save_net(net: Net | NetDef, path: str | os.PathLike[str]) -> None:
    Path(path).write_bytes(load_net(net).SerializeToString())


class Predictor(predictor.Predictor):
    """A model ready to run. Each net is a path, serialized bytes, a NetDef or a Net."""

    def __init__(self, init_net: NetSource, predict_net: NetSource, **options: Any) -> None:
        super().__init__(load_net(init_net), load_net(predict_net), **options)
