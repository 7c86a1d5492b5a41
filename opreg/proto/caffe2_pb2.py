"""The messages of proto/caffe2.proto, and the short names of the device types."""

from opreg.proto._descriptors import definitions

_names = definitions("caffe2.proto", __name__)
_names.update((name.removeprefix("PROTO_"), n) for name, n in _names["DeviceTypeProto"].items())
globals().update(_names)
__all__ = sorted(_names)
