"""ImageInput: formats, geometry, labels and augmentation."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import opreg
from opreg import brew, model_helper
from opreg.core import CreateOperator
from opreg.graph.tensors import array_to_proto
from opreg.io.db.records import write_records
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import TensorProto, TensorProtos

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
BGR = RGB[..., ::-1]


def encoded(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def record(image=RGB, *numbers):
    data = image if isinstance(image, bytes) else encoded(image)
    first = TensorProto(data_type=TensorProto.STRING, string_data=[data])
    return TensorProtos(
        protos=[first, *map(array_to_proto, numbers or [np.int32(3)])]
    ).SerializeToString()


def opened(*values):
    write_records("data", "minidb", [(b"key", [value]) for value in values])
    ws = opreg.Workspace(seed=1)
    ws.run(CreateOperator("CreateDB", [], "db", db="data"))
    return ws


def read(value, outputs=2, **args):
    ws = value if isinstance(value, opreg.Workspace) else opened(value)
    args = {"batch_size": 1, "crop": 6, "minsize": 6, "is_test": 1} | args
    ws.run(CreateOperator("ImageInput", "db", names := [f"y{j}" for j in range(outputs)], **args))
    return [ws[name] for name in names]


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM"])
def test_the_centre_comes_normalized_in_bgr(format):
    args = {"mean_per_channel": [1.0, 2.0, 3.0], "std_per_channel": [1.0, 2.0, 4.0]}
    images, labels = read(record(encoded(RGB, format)), **args)
    assert_array_equal(images, [(BGR[:, 1:7] - [1, 2, 3]) / [1, 2, 4]])
    assert (images.dtype, labels.dtype, labels.tolist()) == (np.float32, np.int32, [3])


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "CMYK", "1", "I;16"])
@pytest.mark.parametrize("color", [0, 1])
def test_every_mode_gives_the_same_grey(mode, color):
    grey = {"1": 255, "P": 102}.get(mode, 100)
    image = Image.new("RGB", (6, 6), (grey,) * 3).convert(mode.replace("I;16", "L"))
    image = np.uint16(image) << 8 if mode == "I;16" else image
    images, _ = read(record(encoded(image, "JPEG" if mode == "CMYK" else "PNG")), color=color)
    assert_array_equal(images, np.full((1, 6, 6, 1 + 2 * color), grey))


def test_a_photo_is_turned_upright():
    (exif := Image.Exif())[274] = 3
    assert_array_equal(read(record(encoded(RGB, exif=exif)))[0], [BGR[::-1, ::-1][:, 1:7]])


@pytest.mark.parametrize("is_encoded", [0, 1])
def test_caffes_datum(is_encoded):
    data = encoded(RGB) if is_encoded else np.moveaxis(BGR, 2, 0).tobytes()
    numbers = {1: 3, 2: 6, 3: 8, 5: 2**64 - 1, 7: is_encoded}
    fields = [wire.tag(n, wire.VARINT) + wire.varint(value) for n, value in numbers.items()]
    images, labels = read(b"".join(fields + wire.delimited(4, data)), use_caffe_datum=1)
    assert_array_equal(images, [BGR[:, 1:7]])
    assert labels.tolist() == [-1]


@pytest.mark.parametrize(
    ("args", "columns"),
    [
        ({"minsize": 20}, [42, 43, 44]),
        ({"minsize": 80}, [42.75, 43.25, 43.75]),
        ({"minsize": -1, "scale": 20}, [40.5, 42.5, 44.5]),
        ({"minsize": -1, "scale": 11, "warp": 1}, [35.5, 43.5, 51.5]),
    ],
)
def test_scaling_finds_the_middle_of_a_ramp(args, columns):
    ramp = np.tile(np.arange(88, dtype=np.uint8), (40, 1))
    assert_allclose(read(record(ramp), crop=3, color=0, **args)[0][0, 1, :, 0], columns, atol=0.5)


def test_bounds_come_from_the_record_or_else_the_arguments():
    ws = opened(record(), record(RGB, np.int32(0), np.int32([3, 1, 2, 2])))
    bounds = {"bounding_ymin": 0, "bounding_xmin": 5, "bounding_height": 2, "bounding_width": 2}
    images, _ = read(ws, batch_size=2, crop=2, minsize=2, **bounds)
    assert_array_equal(images, [BGR[:2, 5:7], BGR[3:5, 1:3]])


@pytest.mark.parametrize(
    ("label_type", "stored", "expected"),
    [
        (1, [np.int32([2, 0])], [1, 0, 1]),
        (2, [np.float32([0.5, 0, 2])], [0.5, 0, 2]),
        (3, [np.float32([2, 0]), np.float32([0.5, 4])], [4, 0, 0.5]),
    ],
)
def test_several_labels_and_further_outputs(label_type, stored, expected):
    value = record(RGB, *stored, np.int64([7, 2**40]))
    _, labels, further = read(value, 3, label_type=label_type, num_labels=3, output_sizes=[2])
    assert (labels.tolist(), further.tolist()) == ([expected], [[7, 2**40]])


def test_training_takes_every_crop_and_its_mirror_image():
    images, _ = read(record(), batch_size=60, is_test=0, mirror=1)
    crops = [BGR[:, x : x + 6][:, ::step] for x in range(3) for step in (1, -1)]
    assert {each.tobytes() for each in images} == {np.float32(each).tobytes() for each in crops}


@pytest.mark.parametrize(
    "args",
    [
        {"scale_jitter_type": 1},
        {"color_jitter": 1},
        {"color_lighting": 1},
        {"random_scale": [6, 30]},
    ],
)
def test_augmentation_follows_the_random_state_and_is_for_training(args, threads):
    ws, args = opened(record(RGB[:, :6])), {"batch_size": 8, "is_test": 0} | args
    threads(1)
    state, (first, _), (second, _) = ws.random_state, read(ws, **args), read(ws, **args)
    assert len({each.tobytes() for each in first}) > 4 and not np.array_equal(first, second)
    assert first.mean() == pytest.approx(RGB.mean(), rel=0.25)
    threads(3)
    ws.random_state = state
    assert_array_equal(read(ws, **args)[0], first)
    if "random_scale" not in args:
        assert_array_equal(read(ws, **args | {"is_test": 1})[0], [BGR[:, :6]] * 8)


@pytest.mark.parametrize("use_gpu_transform", [False, True])
def test_brew_gives_channels_first(use_gpu_transform):
    ws, model = opened(record()), model_helper.ModelHelper("reading")
    args = {"batch_size": 1, "scale": 6, "crop": 6, "is_test": True}
    data, _ = brew.image_input(
        model, "db", ["data", "label"], use_gpu_transform=use_gpu_transform, **args
    )
    ws.run(model.net)
    assert_array_equal(ws[data], [np.moveaxis(BGR[:, 1:7], 2, 0)])


@pytest.mark.parametrize(
    ("value", "args", "message"),
    [
        (record(b"<html>"), {}, "record b'key' of 'data': its image is not in one of the formats"),
        (record(encoded(RGB)[:90]), {}, "cannot be decoded"),
        (b"\x08\x03", {}, "a Datum needs use_caffe_datum"),
        (record(), {"use_caffe_datum": 1}, "not a Datum"),
        (record(), {"label_type": 1, "num_labels": 3}, "classes must be from 0 to 2"),
        (record(), {"outputs": 3}, "holds 2 tensors, and the operator needs 3"),
        (record(), {"scale": 8}, "exactly one of scale and minsize"),
        (record(), {"crop": 7}, "crop must be from 1 to the scaled size"),
        (record(), {"std": 0.0}, "positive"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(value, args, message):
    with pytest.raises(opreg.Error, match=message):
        read(value, **args)
