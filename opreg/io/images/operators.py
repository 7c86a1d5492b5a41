"""The operator that reads, decodes and augments a batch of images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import OBJECT, Array
from opreg.io.db.operators import MAX_BATCH, reader_in
from opreg.io.db.readers import DBReader
from opreg.io.images.augmentation import Augmentation
from opreg.io.images.examples import from_datum, from_tensor_protos
from opreg.proto.caffe2_pb2 import TensorProto
from opreg.runtime.procedures import Call, procedure
from opreg.runtime.settings import get_num_threads

_SINGLE, _SPARSE, _DENSE, _WEIGHTED_SPARSE, _SINGLE_WEIGHTED, _EMBEDDING = _LABEL_TYPES = range(6)
_BOUNDS = "bounding_ymin", "bounding_xmin", "bounding_height", "bounding_width"

_PARAMETERS = [
    Parameter("batch_size", "Records to a batch.", "int", required=True),
    Parameter("is_test", "Whether to crop the centre, and neither mirror nor recolour.", "int", 0),
    Parameter("color", "Whether images get three channels, in BGR order, or one.", "int", 1),
    Parameter("scale", "The size to scale the shorter side to.", "int", -1),
    Parameter("minsize", "The same, in its place, for images that are smaller only.", "int", -1),
    Parameter("random_scale", "The range to draw that size from, for each image.", "ints"),
    Parameter("warp", "Whether both sides get that size.", "int", 0),
    Parameter("crop", "The side of the square that is then cut out.", "int", required=True),
    Parameter("scale_jitter_type", "1 crops any 8% to 100% of the area, and scales it.", "int", 0),
    Parameter("mirror", "Whether to flip half of the images from left to right.", "int", 0),
    Parameter("color_jitter", "Whether to vary saturation, brightness and contrast.", "int", 0),
    *(
        Parameter(f"img_{name}", f"The most that {name} changes by, as a share.", "float", 0.4)
        for name in ("saturation", "brightness", "contrast")
    ),
    Parameter("color_lighting", "Whether to shift colours, as AlexNet's training did.", "int", 0),
    Parameter("color_lighting_std", "The deviation of that shift.", "float", 0.1),
    Parameter("mean", "Subtracted from the pixels, which are from 0 to 255.", "float", 0.0),
    Parameter("std", "What they are then divided by.", "float", 1.0),
    Parameter("mean_per_channel", "In place of `mean`, in BGR order.", "floats"),
    Parameter("std_per_channel", "In place of `std`, in BGR order.", "floats"),
    *(
        Parameter(name, "Of the part to use, unless a record ends with these four.", "int", -1)
        for name in _BOUNDS
    ),
    Parameter(
        "label_type",
        "A record holds: 0 or 4, one label; 1, the classes that apply; 3, those and then their "
        "weights; 2 or 5, a vector.",
        "int",
        0,
    ),
    Parameter("num_labels", "The number of classes, or the length of that vector.", "int", 0),
    Parameter("output_sizes", "The length of each further tensor; by default 1.", "ints"),
    Parameter("use_caffe_datum", "Whether records are Caffe's Datum messages.", "int", 0),
    Parameter(
        "use_gpu_transform", "Whether images are [N, C, H, W], as on Caffe2's GPUs.", "int", 0
    ),
    Parameter("output_type", "With that, `float` or `float16`.", "any"),
    Parameter("decode_threads", "The most threads to decode on.", "int", 4),
]


def _sized(values: Array, size: int, what: str) -> Array:
    if len(values) != size:
        raise Error(f"{what} must have {size} values, but has {len(values)}")
    return values


class _Batches:
    def __init__(self, args: dict[str, Any], outputs: int) -> None:
        self._args, self._augment = args, Augmentation(args)
        self._label_type, self._classes = args["label_type"], args["num_labels"]
        self._sizes = (
            [1] * (outputs - 2) if args["output_sizes"] is None else list(args["output_sizes"])
        )
        if not 1 <= args["batch_size"] <= MAX_BATCH:
            raise Error(f"batch_size must be from 1 to {MAX_BATCH}, got {args['batch_size']}")
        if self._label_type not in _LABEL_TYPES:
            raise Error(f"label_type must be from 0 to 5, got {self._label_type}")
        if (
            self._label_type not in (_SINGLE, _SINGLE_WEIGHTED)
            and not 1 <= self._classes <= MAX_BATCH
        ):
            raise Error(
                f"this label_type needs num_labels from 1 to {MAX_BATCH}, got {self._classes}"
            )
        if len(self._sizes) != outputs - 2:
            raise Error(f"output_sizes must have {outputs - 2} values, got {len(self._sizes)}")

    def read(self, reader: DBReader, key: int) -> list[Array]:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        args, crop, channels = self._args, self._augment.crop, self._augment.channels
        count, planar = args["batch_size"], args["use_gpu_transform"]
        half = planar and args["output_type"] in ("float16", "FLOAT16", TensorProto.FLOAT16)
        shape = (count, channels, crop, crop) if planar else (count, crop, crop, channels)
        images = np.empty(shape, np.float16 if half else np.float32)
        records = [reader.read() for _ in range(count)]

        def prepare(row: int) -> list[Array]:
            name, value = records[row]
            try:
                pixels, numbers = self._example(value, np.random.default_rng([key, row]))
            except Error as error:
                raise Error(f"record {name[:80]!r} of {reader.source!r}: {error}") from None
            images[row] = np.moveaxis(pixels, -1, 0) if planar else pixels
            return numbers

        # Pillow and NumPy work without the GIL.
        with ThreadPoolExecutor(max(min(args["decode_threads"], get_num_threads()), 1)) as pool:
            rows = list(pool.map(prepare, range(count)))
        return [images, *(np.stack(column) for column in zip(*rows, strict=True))]

    def _example(self, value: bytes, rng: np.random.Generator) -> tuple[Array, list[Array]]:
        image, numbers = (from_datum if self._args["use_caffe_datum"] else from_tensor_protos)(
            value
        )
        first = 2 if self._label_type == _WEIGHTED_SPARSE else 1
        end = first + len(self._sizes)
        if len(numbers) < end:
            raise Error(f"it holds {len(numbers) + 1} tensors, and the operator needs {end + 1}")
        further = [
            _sized(numbers[i], n, f"tensor {i + 1}") for i, n in enumerate(self._sizes, first)
        ]
        bounds: Any = [self._args[name] for name in _BOUNDS]
        if len(numbers) == end + 1:
            bounds = _sized(numbers[end], 4, "its last tensor, which is taken for the bounds,")
        return self._augment(image, bounds, rng), [self._label(numbers), *further]

    def _label(self, numbers: Sequence[Array]) -> Array:
        given = numbers[0]
        if self._label_type in (_SINGLE, _SINGLE_WEIGHTED):
            return _sized(given, 1, "its label").reshape(())
        if self._label_type in (_DENSE, _EMBEDDING):
            return _sized(given, self._classes, "its label")
        if not ((given >= 0) & (given < self._classes)).all():
            raise Error(
                f"its classes must be from 0 to {self._classes - 1}, got {given[:20].tolist()}"
            )
        weights = np.ones_like(given)
        if self._label_type == _WEIGHTED_SPARSE:
            weights = _sized(numbers[1], len(given), "the tensor of weights")
        label = np.zeros(self._classes, given.dtype)
        label[given.astype(np.int64)] = weights
        if (label[given.astype(np.int64)] != weights).any():
            raise Error(f"its weights do not fit in {given.dtype}, the type of its classes")
        return label


@procedure(
    "ImageInput",
    family="io",
    inputs=[Port("reader", "From CreateDB.", data_types=(OBJECT,))],
    outputs=[
        Port("images", "float32 [batch_size, crop, crop, channels]."),
        Port("labels", "[batch_size] or [batch_size, num_labels], of the type that is stored."),
        Port("further", "A matrix for each tensor that follows the label.", "many", 0),
    ],
    parameters=_PARAMETERS,
    ignored_args=["no_prefetch", "max_decode_error_ratio"],
    effects=Effect.EXTERNAL | Effect.STATEFUL | Effect.RANDOM,
    gradient="zero",
)
def image_input(call: Call) -> Callable[[int], None]:
    """Reads the next batch of images and labels, and scales, crops and normalizes each image.

    An image is stored encoded, as one STRING, or as BYTEs of [H, W] or [H, W, C] in BGR order.
    """
    batches = _Batches(call.args, len(call.outputs))

    def run(key: int) -> None:
        reader = reader_in(call, call.inputs[0])
        with reader.batch():
            try:
                batch = batches.read(reader, key)
            except MemoryError:
                raise Error("a batch of such images is too large to allocate") from None
            call.workspace.update(zip(call.outputs, batch, strict=True))

    return run
