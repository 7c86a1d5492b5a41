"""Caffe2's hypothesis strategies for tensors, segments and lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from hypothesis import strategies as st
from hypothesis.extra import numpy as stnp

from opreg.graph.tensors import Array

Strategy = st.SearchStrategy[Any]
Segments = Callable[..., Strategy]


def floats(*args: Any, **kwargs: Any) -> Strategy:
    """Like `st.floats`, but float32 by default, with keyword bounds rounded to that width."""
    width = kwargs.setdefault("width", 32)
    for bound in ("min_value", "max_value"):
        if kwargs.get(bound) is not None:
            kwargs[bound] = float(np.dtype(f"float{width}").type(kwargs[bound]))
    return st.floats(*args, **kwargs)


def dims(min_value: int = 1, max_value: int = 5) -> Strategy:
    return st.integers(min_value, max_value)


def elements_of_type(
    dtype: npt.DTypeLike = np.float32, filter_: Callable[[Any], bool] | None = None
) -> Strategy:
    """Floats from -1 to 1, integers that are not negative, or booleans."""
    kind = np.dtype(dtype)
    if kind.kind == "f":
        elements = floats(min_value=-1, max_value=1, width=kind.itemsize * 8)
    elif kind.kind in "iu":
        elements = st.integers(0, np.iinfo(kind.name).max)
    elif kind.kind == "b":
        elements = st.booleans()
    else:
        raise ValueError(f"there are no default elements for {kind}; pass elements=")
    return elements if filter_ is None else elements.filter(filter_)


def arrays(
    dims: int | Sequence[int],
    dtype: npt.DTypeLike = np.float32,
    elements: Strategy | None = None,
    unique: bool = False,
) -> Strategy:
    shape = tuple(map(int, np.atleast_1d(dims)))
    chosen = elements_of_type(dtype) if elements is None else elements
    return stnp.arrays(np.dtype(dtype), shape, elements=chosen, unique=unique)


def _shapes(min_dim: int, max_dim: int, **bounds: int) -> Strategy:
    return st.lists(dims(**bounds), min_size=min_dim, max_size=max_dim)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: npt.DTypeLike = np.float32,
    elements: Strategy | None = None,
    unique: bool = False,
    **kwargs: int,
) -> Strategy:
    """An array of rank `min_dim` to `max_dim`; `min_value` and `max_value` bound its dimensions."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(
        lambda shape: arrays(shape, dtype, elements, unique)
    )


def tensor1d(
    min_len: int = 1,
    max_len: int = 64,
    dtype: npt.DTypeLike = np.float32,
    elements: Strategy | None = None,
) -> Strategy:
    return dims(min_len, max_len).flatmap(lambda size: arrays(size, dtype, elements))


def tensors(
    n: int,
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: npt.DTypeLike = np.float32,
    elements: Strategy | None = None,
    **kwargs: int,
) -> Strategy:
    """A list of `n` arrays of one shape."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(
        lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n)
    )


def tensors1d(
    n: int,
    min_len: int = 1,
    max_len: int = 64,
    dtype: npt.DTypeLike = np.float32,
    elements: Strategy | None = None,
) -> Strategy:
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def segment_ids(size: int, is_sorted: bool) -> Strategy:
    """int32 ids. Sorted ones start at 0 and skip none."""
    if not is_sorted:
        return arrays([size], np.int32, st.integers(0, 2 * size))
    return arrays([size], np.int32, st.booleans()).map(
        lambda steps: (np.cumsum(steps) - steps[:1]).astype(np.int32)
    )


def lengths(
    size: int, min_segments: int | None = None, max_segments: int | None = None, **kwargs: Any
) -> Strategy:
    """int32 lengths that add up to `size`."""
    least = min_segments or 0
    most = size if max_segments is None else max_segments
    if size == 0 and least == 0:
        return st.builds(lambda: np.zeros(0, np.int32))
    cuts = st.lists(st.integers(0, size), min_size=max(least - 1, 0), max_size=most - 1)
    return cuts.map(lambda inner: np.diff([0, *sorted(inner), size]).astype(np.int32))


def segmented_tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: npt.DTypeLike = np.float32,
    is_sorted: bool = True,
    elements: Strategy | None = None,
    segment_generator: Segments = segment_ids,
    allow_empty: bool = False,
    **kwargs: int,
) -> Strategy:
    """`(data, segments)`, with the segments covering the rows of the data."""

    @st.composite
    def build(draw: st.DrawFn) -> tuple[Array, Array]:
        shape = draw(_shapes(min_dim, max_dim, **kwargs))
        if allow_empty and draw(st.booleans()):
            shape = [0, *shape]
        return draw(arrays(shape, dtype, elements)), draw(
            segment_generator(shape[0], is_sorted=is_sorted)
        )

    return build()


def lengths_tensor(
    min_segments: int | None = None, max_segments: int | None = None, *args: Any, **kwargs: Any
) -> Strategy:
    kwargs["segment_generator"] = lambda size, **_: lengths(size, min_segments, max_segments)
    return segmented_tensor(*args, **kwargs)


def sparse_segmented_tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: npt.DTypeLike = np.float32,
    is_sorted: bool = True,
    elements: Strategy | None = None,
    allow_empty: bool = False,
    segment_generator: Segments = segment_ids,
    itype: npt.DTypeLike = np.int64,
    **kwargs: int,
) -> Strategy:
    """`(data, indices, segments)`, with the segments covering the indices."""

    @st.composite
    def build(draw: st.DrawFn) -> tuple[Array, Array, Array]:
        data = draw(tensor(min_dim, max_dim, dtype, elements, False, **kwargs))
        count = 0 if allow_empty and draw(st.booleans()) else draw(st.integers(1, len(data)))
        indices = draw(arrays([count], itype, st.integers(0, len(data) - 1)))
        return data, indices, draw(segment_generator(count, is_sorted=is_sorted))

    return build()


def sparse_lengths_tensor(**kwargs: Any) -> Strategy:
    """`(data, indices, lengths)`, with the lengths adding up to the number of indices."""
    return sparse_segmented_tensor(**kwargs, segment_generator=lengths)
