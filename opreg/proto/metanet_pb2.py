"""The messages of proto/metanet.proto."""

from opreg.proto._descriptors import definitions

_names = definitions("metanet.proto", __name__)
globals().update(_names)
__all__ = sorted(_names)
