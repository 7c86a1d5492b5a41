"""What a model knows about each of its parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opreg.graph.blobs import BlobReference, GradientSlice

Gradient = BlobReference | GradientSlice


def fresh_rows_key(table: BlobReference) -> str:
    """Name the attribute in which a net has the blob of a growing table's fresh rows."""
    return f"fresh rows of {table}"


class ParameterTags:
    """The tags that `create_param` takes. Weight decay goes to each WEIGHT."""

    BIAS = "BIAS"
    WEIGHT = "WEIGHT"
    COMPUTED_PARAM = "COMPUTED_PARAM"  # Saved with the model but not trained: a running mean, say.


@dataclass(eq=False)
class ParameterInfo:
    """A parameter's blob, and its shape and gradient once they are known.

    `blob_copy` maps a DataType to a blob that holds the same values in that type. `optimizer`, if
    set, updates this parameter in place of the optimizer that is built for the whole model.
    `loss_scale` is what `grad` has been multiplied by.
    """

    param_id: int | None
    param: BlobReference
    key: Any = None
    shape: Sequence[int] | None = None
    length: int | None = None
    grad: Gradient | None = None
    blob_copy: dict[int, BlobReference] | None = None
    optimizer: Callable[..., None] | None = None
    loss_scale: float = 1.0

    @property
    def blob(self) -> BlobReference:
        return self.param

    parameter = blob

    @property
    def name(self) -> str:
        return str(self.param)

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    def __str__(self) -> str:
        return self.name
