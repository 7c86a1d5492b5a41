"""The messages of proto/hsm.proto."""

from opreg.proto._descriptors import definitions

_names = definitions("hsm.proto", __name__)
globals().update(_names)
__all__ = sorted(_names)
