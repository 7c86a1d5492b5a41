"""Scaling, cropping and recolouring one image, as ImageInput's arguments say."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.io.images.examples import pillow

MAX_SIDE = 2**14

Box = tuple[float, float, float, float]  # Left, top, right and bottom.

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # Of red, green and blue.

# The principal components of ImageNet's colours, in columns, and how far each is followed.
_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
_STRENGTHS = 255 * np.array([0.2175, 0.0188, 0.0045])


def _per_channel(args: Mapping[str, Any], name: str, channels: int) -> Array:
    given = args[f"{name}_per_channel"]
    values = np.array([args[name]] if given is None else given, np.float32)
    if len(values) not in (1, channels) or (name == "std" and not (values > 0).all()):
        kind = "positive numbers" if name == "std" else "numbers"
        raise Error(f"{name} must be 1 or {channels} {kind}, got {values.tolist()}")
    return values


class Augmentation:
    def __init__(self, args: Mapping[str, Any]) -> None:
        self._args, self._trains = args, not args["is_test"]
        self.crop, self.channels = args["crop"], 3 if args["color"] else 1
        self._mean, self._std = (
            _per_channel(args, name, self.channels) for name in ("mean", "std")
        )
        self._only_enlarges = args["scale"] <= 0
        sides = [] if args["random_scale"] is None else list(args["random_scale"])
        if sides and -1 not in sides:
            if len(sides) != 2 or sides[0] > sides[1]:
                raise Error(f"random_scale must be a least and a greatest size, got {sides}")
        elif (args["scale"] > 0) == (args["minsize"] > 0):
            raise Error("give exactly one of scale and minsize")
        else:
            sides = [max(args["scale"], args["minsize"])] * 2
        if not 1 <= self.crop <= sides[0] <= sides[1] <= MAX_SIDE:
            raise Error(
                f"crop must be from 1 to the scaled size, and that at most {MAX_SIDE}; "
                f"got {self.crop} and {sides[self.crop <= sides[0]]}"
            )
        self._sides = sides[0], sides[1]
        if args["scale_jitter_type"] not in (0, 1):
            raise Error(f"scale_jitter_type must be 0 or 1, got {args['scale_jitter_type']}")

    def __call__(self, image: Any, bounds: Sequence[int], rng: np.random.Generator) -> Array:
        """Return [crop, crop, channels] in BGR. `bounds` is top, left, height and width."""
        top, left, height, width = map(int, bounds)
        is_inside = top + height <= image.height and left + width <= image.width
        if min(top, left, height - 1, width - 1) >= 0 and is_inside:  # Caffe2 ignores any other.
            image = image.crop((left, top, left + width, top + height))
        if image.mode != (mode := "RGB" if self.channels == 3 else "L"):
            image = image.convert(mode)
        jitters = self._trains and self._args["scale_jitter_type"]
        size: tuple[int, int] = image.size
        box = (jitters and self._any_part(*size, rng)) or self._scaled_part(*size, rng)
        # Only the part that is kept is scaled. At a scale of 1 this copies pixels.
        image = image.resize((self.crop, self.crop), pillow().Resampling.BILINEAR, box)
        pixels = np.asarray(image, np.float32).reshape(self.crop, self.crop, -1)
        if self._trains and self._args["mirror"] and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
        if self._trains and self.channels == 3:
            pixels = self._recolored(pixels, rng)
        # Along whole rows, since NumPy is slow along an axis of three.
        mean, std = (np.resize(each, self.crop * self.channels) for each in (self._mean, self._std))
        bgr = np.stack([pixels[..., k] for k in reversed(range(self.channels))], -1)
        return ((bgr.reshape(self.crop, -1) - mean) / std).reshape(bgr.shape)

    def _scaled_part(self, width: int, height: int, rng: np.random.Generator) -> Box:
        """Return where in the image a crop of the scaled image lies."""
        side = int(rng.integers(*self._sides, endpoint=True))
        sizes = [
            side if self._args["warp"] else size * side // min(width, height)
            for size in (width, height)
        ]
        if self._only_enlarges and sizes[0] <= width and sizes[1] <= height:
            sizes = [width, height]
        spare = [size - self.crop for size in sizes]
        x, y = (int(rng.integers(n + 1)) if self._trains else n // 2 for n in spare)
        return (
            x * width / sizes[0],
            y * height / sizes[1],
            (x + self.crop) * width / sizes[0],
            (y + self.crop) * height / sizes[1],
        )

    @staticmethod
    def _any_part(width: int, height: int, rng: np.random.Generator) -> Box | None:
        """Inception's crop (Szegedy et al. 2015), which may find none in a very long image."""
        for _ in range(10):
            area, aspect = rng.uniform(0.08, 1) * width * height, rng.uniform(3 / 4, 4 / 3)
            across, down = int(math.sqrt(area * aspect)), int(math.sqrt(area / aspect))
            if 1 <= across <= width and 1 <= down <= height:
                x, y = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
                return x, y, x + across, y + down
        return None

    def _recolored(self, rgb: Array, rng: np.random.Generator) -> Array:
        kinds = ["saturation", "brightness", "contrast"] if self._args["color_jitter"] else []
        for kind in rng.permutation(kinds):
            keep = np.float32(1 + (2 * rng.random() - 1) * self._args[f"img_{kind}"])
            grey = (rgb @ _LUMA)[..., None]
            other = grey if kind == "saturation" else grey.mean() if kind == "contrast" else 0
            rgb = keep * rgb + (1 - keep) * other
        if self._args["color_lighting"]:
            amounts = rng.standard_normal(3) * self._args["color_lighting_std"]
            rgb = rgb + (_COMPONENTS @ (amounts * _STRENGTHS)).astype(np.float32)
        return rgb
