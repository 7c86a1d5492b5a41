"""Losses over a sample of the classes."""

from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.graph.blobs import Blob, BlobReference
from opreg.train.layers.common import Init, add, hidden, output, parameter
from opreg.train.model_helper import ModelHelper
from opreg.train.parameters import ParameterTags


def negative_sampling(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    labels: Blob,
    dim_in: int,
    counts: npt.ArrayLike,
    sample_size: int = 5,
    power: float = 0.75,
    weight_init: Init = None,
    **kwargs: Any,
) -> BlobReference:
    """Add each example's loss at telling its label from random classes (Mikolov et al. 2013).

    `sample_size` classes are drawn in proportion to `counts ** power`. The parameter `OUT_w` has
    a row for each class, starts at zero and gets a sparse gradient.
    """
    frequencies = np.asarray(counts, np.float64)
    if frequencies.ndim != 1 or not (frequencies >= 0).all() or not frequencies.any():
        raise ValueError("counts must have one non-negative number for each class, not all zero")
    net, out, classes = model.net, output(model, blob_out), len(frequencies)
    w = parameter(model, out + "_w", [classes, dim_in], weight_init)
    weights = np.where(frequencies > 0, frequencies, 1) ** power * (frequencies > 0)
    fill = "GivenTensorDoubleFill", {"values": np.cumsum(weights)}
    cumulative = parameter(model, out + "_cdf", [classes], fill, tag=ParameterTags.COMPUTED_PARAM)
    samples = add(
        model,
        "SampleNegatives",
        [labels, cumulative],
        out + "_samples",
        count=sample_size,
        **kwargs,
    )
    rows = net.Gather([w, samples], hidden(out, "rows"))
    column = net.ExpandDims(blob_in, hidden(out, "column"), dims=[2])
    scores = net.Flatten(
        net.BatchMatMul([rows, column], hidden(out, "dots")), hidden(out, "scores")
    )
    signs = [-1.0] + [1.0] * sample_size
    flips = net.GivenTensorFill([], hidden(out, "signs"), shape=[len(signs)], values=signs)
    errors = net.Mul([scores, net.CastLike([flips, scores], flips)], hidden(out, "errors"))
    return net.ReduceBackSum(net.Softplus(errors, hidden(out, "losses")), out)
