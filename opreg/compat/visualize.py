"""Showing images and filters as a sheet of tiles, which Caffe2's tutorials do. Needs matplotlib."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.tensors import Array

__all__ = ["NCHW", "NHWC", "ChannelFirst", "ChannelLast", "PatchVisualizer"]

Background = Callable[[Array], Any]


def ChannelFirst(arr: npt.ArrayLike) -> Array:
    return np.moveaxis(np.asarray(arr), -1, -3)


def ChannelLast(arr: npt.ArrayLike) -> Array:
    return np.moveaxis(np.asarray(arr), -3, -1)


class PatchVisualizer:
    """Draws on pyplot's current axes, with `gap` pixels between tiles. Channels come last."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def _with_channels_last(self, images: npt.ArrayLike, rank: int) -> Array:
        array = np.asarray(images, np.float32)
        return array[..., None] if array.ndim < rank else array

    def _show(self, tiles: Array, ncols: int | None, cmap: Any, bg_func: Background) -> None:
        if tiles.ndim != 4 or tiles.shape[3] not in (1, 3, 4) or not tiles.size:
            raise Error(f"expected images of 1, 3 or 4 channels, got shape {list(tiles.shape)}")
        count, height, width, channels = tiles.shape
        ncols = ncols or math.ceil(math.sqrt(count))
        down, across = height + self.gap, width + self.gap
        size = math.ceil(count / ncols) * down - self.gap, ncols * across - self.gap, channels
        sheet = np.full(size, bg_func(tiles), np.float32)
        for k, tile in enumerate(tiles):
            sheet[k // ncols * down :, k % ncols * across :][:height, :width] = tile
        sheet = (sheet - sheet.min()) / (np.ptp(sheet) or 1)
        pyplot = importlib.import_module("matplotlib.pyplot")
        shown = sheet[..., 0] if channels == 1 else sheet
        pyplot.imshow(shown, cmap=cmap or "gray", interpolation="nearest")
        pyplot.axis("off")

    def ShowSingle(self, patch: npt.ArrayLike, cmap: Any = None) -> None:
        self._show(self._with_channels_last(patch, 3)[None], 1, cmap, np.mean)

    def ShowMultiple(
        self,
        patches: npt.ArrayLike,
        ncols: int | None = None,
        cmap: Any = None,
        bg_func: Background = np.mean,
    ) -> None:
        self._show(self._with_channels_last(patches, 4), ncols, cmap, bg_func)

    ShowImages = ShowMultiple

    def ShowChannels(
        self, patch: npt.ArrayLike, cmap: Any = None, bg_func: Background = np.mean
    ) -> None:
        """Show each channel of one image as a tile."""
        channels = ChannelFirst(self._with_channels_last(patch, 3))
        self._show(channels[..., None], None, cmap, bg_func)


class _ChannelsFirst(PatchVisualizer):
    def _with_channels_last(self, images: npt.ArrayLike, rank: int) -> Array:
        array = np.asarray(images)
        return super()._with_channels_last(array if array.ndim < rank else ChannelLast(array), rank)


NHWC, NCHW = PatchVisualizer(), _ChannelsFirst()
