"""References for pooled lookups, segment reductions and quantized tables."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opreg.graph.schema import schema_of
from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import Typed, record, typed

REDUCERS: dict[str, Any] = {"Sum": np.sum, "Mean": np.mean, "WeightedSum": np.sum}
# The reductions share one kernel, so a few of them are tried on every float type.
ALL_TYPES = ("SparseLengthsSum", "SparseLengthsWeightedSum", "UnsortedSegmentMean", "LengthsMax")


def port_names(name: str) -> list[str]:
    return [port.name for port in schema_of(name).inputs]


def segments_case(name: str, d: Draw, positional: bool = False, bits: int = 0) -> Case:
    """Draw matching values for whichever of the family's inputs and arguments an operator has."""
    lengths, rows, row = d.lengths(), d.size(low=1), d.shape(max_rank=2)
    ids = np.repeat(np.arange(lengths.size), lengths).astype(d.index_dtype())
    wanted, parameters = port_names(name), schema_of(name).parameters
    unsorted, height = "num_segments" in parameters, rows if "INDICES" in wanted else ids.size
    ports = {
        "DATA": quantized_rows(bits, d, height) if bits else d.tensor((height, *row)),
        "WEIGHTS": d.tensor(4 if positional else ids.size, -2, 2, np.float32 if bits else None),
        "INDICES": d.indices(ids.size, rows),
        "LENGTHS": lengths.astype(d.index_dtype()),
        "SEGMENT_IDS": d.rng.permutation(ids) if unsorted else ids,
        "dY": d.tensor((lengths.size, *row)),
    }
    return Case(
        *(ports[port] for port in wanted),
        grad_on_weights=1 if "grad_on_weights" in parameters else None,
        num_segments=d.maybe(lengths.size + 1) if unsorted else None,
    )


def segment_ids(ports: dict[str, Array]) -> Array:
    if "LENGTHS" in ports:
        return np.repeat(np.arange(ports["LENGTHS"].size), ports["LENGTHS"])
    return ports["SEGMENT_IDS"]


def scale_rows(rows: Array, factors: Array) -> Array:
    return (rows.T * factors).T


def record_reduction(name: str, reducer: Any, positional: bool = False, bits: int = 0) -> None:
    case = partial(segments_case, name, positional=positional, bits=bits)

    @record(name, case, dtypes=None if bits or name in ALL_TYPES else [np.float64], widen=False)
    def reference(data: Array, *rest: Array, num_segments: int = -1, **_: Any) -> Typed:
        ports = dict(zip(port_names(name)[1:], rest, strict=True))
        ids, dtype = segment_ids(ports), data.dtype
        entries = dequantize(bits, data) if bits else data.astype(np.float64)
        if "INDICES" in ports:
            entries, dtype = entries[ports["INDICES"]], np.promote_types(dtype, np.float32)
        if "WEIGHTS" in ports:
            places = np.arange(ids.size) - (np.searchsorted(ids, ids) if positional else 0)
            entries = scale_rows(entries, ports["WEIGHTS"][places].astype(np.float64))
        if num_segments < 0:
            num_segments = ports["LENGTHS"].size if "LENGTHS" in ports else ids.max(initial=-1) + 1
        result = np.zeros((num_segments, *entries.shape[1:]))
        for segment in np.unique(ids):
            result[segment] = reducer(entries[ids == segment], axis=0)
        return typed(result, dtype)


for *form, kind in product(
    ("", "Sparse"), ("Lengths", "SortedSegment", "UnsortedSegment"), REDUCERS
):
    record_reduction("".join([*form, kind]), REDUCERS[kind])
record_reduction("SparseLengthsPositionalWeightedSum", np.sum, positional=True)
record_reduction("LengthsMax", np.max)


def spread(name: str, mean: bool, *inputs: Array) -> tuple[Array, ...]:
    ports = dict(zip(port_names(name), inputs, strict=True))
    ids = segment_ids(ports)
    rows = ports["dY"][ids]
    factors = 1 / np.bincount(ids)[ids] if mean else ports.get("WEIGHTS", np.ones(()))
    if "DATA" not in ports:
        return (scale_rows(rows, factors),)
    entries = ports["DATA"][ports["INDICES"]] if "INDICES" in ports else ports["DATA"]
    return scale_rows(rows, factors), (rows * entries).sum(tuple(range(1, rows.ndim)))


for name, mean in {
    "LengthsIndicesInGradientSumGradient": False,
    "LengthsIndicesInGradientMeanGradient": True,
    "LengthsWeightedSumWithMainInputGradient": False,
    "SparseLengthsSumGradient": False,
    "SparseLengthsIndicesInGradientSumGradient": False,
    "SparseLengthsIndicesInGradientMeanGradient": True,
    "SparseLengthsIndicesInGradientWeightedSumGradient": False,
    "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient": False,
}.items():
    record(name, partial(segments_case, name), dtypes=[np.float64], gradient_outputs=(0, 1))(
        partial(spread, name, mean)
    )


def tail_type(bits: int, half_tail: bool) -> type[np.floating[Any]]:
    return np.float32 if bits == 8 and not half_tail else np.float16


def quantize(bits: int, x: Array, half_tail: bool = False) -> Array:
    """Each step rounds to float32, as the byte layout depends on it."""
    x, top, stored = x.astype(np.float32), np.float32(2**bits - 1), tail_type(bits, half_tail)
    bias = x.min(-1, keepdims=True).astype(stored).astype(np.float32)
    span = x.max(-1, keepdims=True) - bias
    scale = (span / top).astype(stored).astype(np.float32)
    if stored is np.float32:
        gain = top / (span + np.float32(1e-8))
    else:
        scale[scale == 0] = 1
        gain = np.float32(1) / scale
    codes = np.clip(np.rint((x - bias) * gain), 0, top).astype(np.uint8)
    packed = sum(codes[..., j :: 8 // bits] << np.uint8(j * bits) for j in range(8 // bits))
    tail = np.concatenate([scale, bias], -1).astype(stored).view(np.uint8)
    return np.concatenate([packed, tail], -1).astype(np.uint8)


def dequantize(bits: int, rows: Array, half_tail: bool = False) -> Array:
    stored = tail_type(bits, half_tail)
    size = 2 * np.dtype(stored).itemsize
    tail = np.ascontiguousarray(rows[..., -size:]).view(stored).astype(np.float64)
    codes = rows[..., :-size, None] >> np.arange(0, 8, bits) & 2**bits - 1
    codes = codes.reshape(*rows.shape[:-1], codes.shape[-2] * codes.shape[-1])
    return codes * tail[..., :1] + tail[..., 1:]


def real_rows(bits: int, d: Draw) -> Case:
    return Case(d.tensor((*d.shape(max_rank=2, high=3)[:2], d.width(low=1) * (8 // bits))))


def quantized_rows(bits: int, d: Draw, *leading: int) -> Array:
    return quantize(bits, d.tensor((*leading, d.width(low=1) * (8 // bits)), dtype=np.float32))


def quantized_case(bits: int, d: Draw) -> Case:
    return Case(quantized_rows(bits, d, *d.shape(max_rank=1)))


def restored(bits: int, dtype: type, rows: Array) -> Typed:
    return typed(dequantize(bits, rows), dtype)


for bits in (8, 4, 2):
    fused = f"Fused{bits}BitRowwise"
    for real, dtype in (("Float", np.float32), ("HalfFloat" if bits == 8 else "Half", np.float16)):
        record(f"{real}To{fused}Quantized", partial(real_rows, bits), dtypes=[dtype])(
            partial(quantize, bits)
        )
        record(f"{fused}QuantizedTo{real}", partial(quantized_case, bits))(
            partial(restored, bits, dtype)
        )
    for kind, reducer in REDUCERS.items():
        record_reduction(f"SparseLengths{kind}{fused}", reducer, bits=bits)


def half_tail_case(d: Draw) -> Case:
    return Case(quantize(8, d.tensor((d.size(), d.width(low=1)), dtype=np.float32), True))


for real, dtype in (("Float", np.float32), ("HalfFloat", np.float16)):
    compact = "Fused8BitRowwiseQuantizedHalfScaleBias"
    record(f"{real}To{compact}", partial(real_rows, 8), dtypes=[dtype])(
        lambda x: quantize(8, x, half_tail=True)
    )
    record(f"{compact}To{real}", half_tail_case)(
        lambda rows, dtype=dtype: typed(dequantize(8, rows, half_tail=True), dtype)
    )


@record(
    "GatherFused8BitRowwise",
    lambda d: Case(quantized_rows(8, d, 5), d.indices(d.shape(max_rank=1), 5)),
)
def gather_quantized(table: Array, indices: Array) -> Array:
    return dequantize(8, table)[indices]


def ranges_case(d: Draw) -> Case:
    ids = np.sort(d.indices(d.size(), 4))
    return Case(d.tensor((ids.size, *d.shape(max_rank=1))), ids)


def over_ranges(reduce: Callable[[Array], Array], data: Array, ids: Array) -> Array:
    result = np.zeros((ids.max(initial=-1) + 1, *data.shape[1:]))
    for segment in np.unique(ids):
        result[segment] = reduce(data[ids == segment])
    return result


RANGE_REDUCERS: dict[str, Callable[[Array], Array]] = {
    "Sum": lambda rows: rows.sum(0),
    "Mean": lambda rows: rows.mean(0),
    "Max": lambda rows: rows.max(0),
    "LogSumExp": lambda rows: np.logaddexp.reduce(rows),
    "LogMeanExp": lambda rows: np.logaddexp.reduce(rows) - np.log(len(rows)),
}
for kind, reduce_rows in RANGE_REDUCERS.items():
    record(f"SortedSegmentRange{kind}", ranges_case, dtypes=[np.float64])(
        partial(over_ranges, reduce_rows)
    )
