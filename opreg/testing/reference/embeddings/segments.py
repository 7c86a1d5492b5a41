"""References for pooled lookups, segment reductions and quantized tables."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opreg.graph.schema import schema_of
from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import Typed, record, typed

# The reductions share one kernel, so a few of them are tried on every float type.
ALL_TYPES = ("SparseLengthsSum", "SparseLengthsWeightedSum", "UnsortedSegmentMean", "LengthsMax")


def port_names(name: str) -> list[str]:
    return [port.name for port in schema_of(name).inputs]


def draw_ports(name: str, d: Draw) -> dict[str, Array]:
    """Draw matching values for every input that an operator of the family can have."""
    lengths, rows, row = d.lengths(), d.size(low=1), d.shape(max_rank=2)
    ids = np.repeat(np.arange(lengths.size), lengths).astype(d.index_dtype())
    sparse = "Sparse" in name
    return {
        "DATA": d.tensor((rows if sparse else ids.size, *row)),
        "WEIGHTS": d.tensor(4 if "Positional" in name else ids.size, -2, 2),
        "INDICES": d.indices(ids.size, rows),
        "LENGTHS": lengths.astype(d.index_dtype()),
        "SEGMENT_IDS": d.rng.permutation(ids) if "Unsorted" in name else ids,
        "dY": d.tensor((lengths.size, *row)),
    }


def reduction_case(name: str, d: Draw) -> Case:
    ports = draw_ports(name, d)
    return Case(
        *(ports[port] for port in port_names(name)),
        grad_on_weights=1 if "Weighted" in name else None,
        num_segments=d.maybe(ports["LENGTHS"].size + 1) if "Unsorted" in name else None,
    )


def segment_ids(ports: dict[str, Array]) -> Array:
    if "LENGTHS" in ports:
        return np.repeat(np.arange(ports["LENGTHS"].size), ports["LENGTHS"])
    return ports["SEGMENT_IDS"]


def scale_rows(rows: Array, factors: Array) -> Array:
    return (rows.T * factors).T


def reduce_segments(name: str, ports: dict[str, Array], count: int = -1) -> Array:
    ids, entries = segment_ids(ports), ports["DATA"].astype(np.float64)
    if "INDICES" in ports:
        entries = entries[ports["INDICES"]]
    if "WEIGHTS" in ports:
        weights = ports["WEIGHTS"].astype(np.float64)
        if "Positional" in name:
            weights = weights[np.arange(ids.size) - np.searchsorted(ids, ids)]
        entries = scale_rows(entries, weights)
    if count < 0:
        count = ports["LENGTHS"].size if "LENGTHS" in ports else ids.max(initial=-1) + 1
    reducer: Any = np.max if "Max" in name else np.mean if "Mean" in name else np.sum
    result = np.zeros((count, *entries.shape[1:]))
    for segment in np.unique(ids):
        result[segment] = reducer(entries[ids == segment], axis=0)
    return result


def reduction(name: str, *inputs: Array, num_segments: int = -1, **_: Any) -> Typed:
    ports = dict(zip(port_names(name), inputs, strict=True))
    dtype = ports["DATA"].dtype
    widens = "Sparse" in name and dtype != np.float64
    return typed(reduce_segments(name, ports, num_segments), np.float32 if widens else dtype)


for name in [
    *map(
        "".join,
        product(
            ("", "Sparse"),
            ("Lengths", "SortedSegment", "UnsortedSegment"),
            ("Sum", "Mean", "WeightedSum"),
        ),
    ),
    "SparseLengthsPositionalWeightedSum",
    "LengthsMax",
]:
    dtypes = None if name in ALL_TYPES else [np.float64]
    record(name, partial(reduction_case, name), dtypes=dtypes, widen=False)(
        partial(reduction, name)
    )


def spread_case(name: str, d: Draw) -> Case:
    ports = draw_ports(name, d)
    return Case(*(ports[port] for port in port_names(name)))


def spread(name: str, *inputs: Array) -> tuple[Array, ...]:
    ports = dict(zip(port_names(name), inputs, strict=True))
    ids = segment_ids(ports)
    rows = ports["dY"][ids]
    factors = 1 / np.bincount(ids)[ids] if "Mean" in name else ports.get("WEIGHTS", np.ones(()))
    if "DATA" not in ports:
        return (scale_rows(rows, factors),)
    entries = ports["DATA"][ports["INDICES"]] if "INDICES" in ports else ports["DATA"]
    return scale_rows(rows, factors), (rows * entries).sum(tuple(range(1, rows.ndim)))


for name in (
    "LengthsIndicesInGradientSumGradient",
    "LengthsIndicesInGradientMeanGradient",
    "LengthsWeightedSumWithMainInputGradient",
    "SparseLengthsSumGradient",
    "SparseLengthsIndicesInGradientSumGradient",
    "SparseLengthsIndicesInGradientMeanGradient",
    "SparseLengthsIndicesInGradientWeightedSumGradient",
    "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient",
):
    record(name, partial(spread_case, name), dtypes=[np.float64], gradient_outputs=(0, 1))(
        partial(spread, name)
    )


def tail_type(bits: int) -> type[np.floating[Any]]:
    return np.float32 if bits == 8 else np.float16


def quantize(bits: int, x: Array) -> Array:
    """Each step rounds to float32, as the byte layout depends on it."""
    x, top, stored = x.astype(np.float32), np.float32(2**bits - 1), tail_type(bits)
    bias = x.min(-1, keepdims=True).astype(stored).astype(np.float32)
    span = x.max(-1, keepdims=True) - bias
    scale = (span / top).astype(stored).astype(np.float32)
    if bits == 8:
        gain = top / (span + np.float32(1e-8))
    else:
        scale[scale == 0] = 1
        gain = np.float32(1) / scale
    codes = np.clip(np.rint((x - bias) * gain), 0, top).astype(np.uint8)
    packed = sum(codes[..., j :: 8 // bits] << np.uint8(j * bits) for j in range(8 // bits))
    tail = np.concatenate([scale, bias], -1).astype(stored).view(np.uint8)
    return np.concatenate([packed, tail], -1).astype(np.uint8)


def dequantize(bits: int, rows: Array) -> Array:
    size = 2 * np.dtype(tail_type(bits)).itemsize
    tail = np.ascontiguousarray(rows[..., -size:]).view(tail_type(bits)).astype(np.float64)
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


def lookup_case(name: str, bits: int, d: Draw) -> Case:
    lengths, rows = d.lengths(), d.size(low=1)
    ports = {
        "DATA": quantized_rows(bits, d, rows),
        "WEIGHTS": d.tensor(lengths.sum(), dtype=np.float32),
        "INDICES": d.indices(lengths.sum(), rows),
        "LENGTHS": lengths,
    }
    return Case(*(ports[port] for port in port_names(name)))


def lookup(name: str, bits: int, table: Array, *rest: Array) -> Array:
    inputs = (dequantize(bits, table), *rest)
    return reduce_segments(name, dict(zip(port_names(name), inputs, strict=True)))


for bits in (8, 4, 2):
    fused = f"Fused{bits}BitRowwise"
    for real, dtype in (("Float", np.float32), ("HalfFloat" if bits == 8 else "Half", np.float16)):
        record(f"{real}To{fused}Quantized", partial(real_rows, bits), dtypes=[dtype])(
            partial(quantize, bits)
        )
        record(f"{fused}QuantizedTo{real}", partial(quantized_case, bits))(
            partial(restored, bits, dtype)
        )
    for name in (f"SparseLengths{reducer}{fused}" for reducer in ("Sum", "Mean", "WeightedSum")):
        record(name, partial(lookup_case, name, bits))(partial(lookup, name, bits))


@record(
    "GatherFused8BitRowwise",
    lambda d: Case(quantized_rows(8, d, 5), d.indices(d.shape(max_rank=1), 5)),
)
def gather_quantized(table: Array, indices: Array) -> Array:
    return dequantize(8, table)[indices]
