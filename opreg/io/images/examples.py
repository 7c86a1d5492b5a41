"""The image and the labels in a record, which is a TensorProtos or Caffe's Datum."""

import io
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.io.files import require
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import TensorProto, TensorProtos

# Pillow knows more, among them PostScript, for which it would start another program.
_FORMATS = "JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF"
_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _ENCODED = 1, 2, 3, 4, 5, 7  # The fields of a Datum.


class Example(NamedTuple):
    image: Any  # Pillow's, in RGB or grey.
    numbers: list[Array]  # The vectors that follow it, each int32, int64 or float32.


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "reading images", "images")


def _decoded(data: bytes) -> Any:
    module, upright = pillow(), pillow("ImageOps").exif_transpose
    try:
        image = module.open(io.BytesIO(data), formats=_FORMATS)
        upright(image, in_place=True)
        image.load()
    except module.UnidentifiedImageError:
        raise Error(f"its image is not in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise Error(f"its image cannot be decoded: {error}") from None
    if image.mode == "F":
        raise Error("its image has floating-point pixels, whose range is unknown")
    if image.mode.startswith("I"):  # Converting would clip its 16 bits to 255.
        return module.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _raw(data: bytes, height: int, width: int, channels: int, planar: bool) -> Any:
    if channels not in (1, 3) or min(height, width) < 1 or len(data) != height * width * channels:
        raise Error(
            f"its image must have 1 or 3 channels and a byte for each value, but has {len(data)} "
            f"bytes for {height} by {width} pixels of {channels} channels"
        )
    flat = np.frombuffer(data, np.uint8)
    pixels = (
        np.moveaxis(flat.reshape(-1, height, width), 0, -1)
        if planar
        else flat.reshape(height, width, -1)
    )
    return pillow().fromarray(pixels[..., 0] if channels == 1 else pixels[..., ::-1])  # From BGR.


def _numbers(position: int, proto: TensorProto) -> Array:
    """As in Caffe2, the dimensions are not read, since writers often leave them out."""
    if proto.data_type == TensorProto.FLOAT:
        return np.array(proto.float_data, np.float32)
    if proto.data_type == TensorProto.INT64:
        return np.array(proto.int64_data, np.int64)
    if proto.data_type in (TensorProto.INT32, TensorProto.UINT8):
        return np.array(proto.int32_data, np.int32)
    raise Error(f"tensor {position} must be float32, int32 or int64")


def from_tensor_protos(value: bytes) -> Example:
    message = wire.decode(TensorProtos, value)
    if message is None or len(message.protos) < 2:
        raise Error(
            "it is not a TensorProtos of an image and a label; a Datum needs use_caffe_datum"
        )
    first, *others = message.protos
    if first.data_type == TensorProto.STRING and len(first.string_data) == 1:
        image = _decoded(first.string_data[0])
    elif first.data_type == TensorProto.BYTE and len(first.dims) in (2, 3):
        height, width, channels = [*first.dims, 1][:3]
        image = _raw(first.byte_data, height, width, channels, planar=False)
    else:
        raise Error("its first tensor must be one encoded STRING, or BYTEs of [H, W] or [H, W, C]")
    return Example(image, [_numbers(*each) for each in enumerate(others, 1)])


def from_datum(value: bytes) -> Example:
    fields = {field.number: field for field in wire.fields(value)}
    if _DATA not in fields or max(field.end for field in fields.values()) != len(value):
        raise Error("it is damaged, or not a Datum with an image in `data`")

    def number(field: int) -> int:
        return wire.int32(fields[field].payload) if field in fields else 0

    data, sizes = bytes(fields[_DATA].payload), (number(_HEIGHT), number(_WIDTH), number(_CHANNELS))
    image = _decoded(data) if number(_ENCODED) else _raw(data, *sizes, planar=True)
    return Example(image, [np.array([number(_LABEL)], np.int32)])
