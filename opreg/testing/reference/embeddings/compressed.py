"""References for lookups in pruned tables, and in those whose scales are kept apart."""

from functools import partial

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record
from opreg.testing.reference.embeddings.ragged import to_segment_ids
from opreg.testing.reference.embeddings.segments import dequantize, quantize, quantized_rows


def pooled(kind: str, table: Array, *operands: Array) -> Array:
    *weights, indices, lengths = operands
    sums = np.zeros((lengths.size, table.shape[1]))
    rows = table[indices] * (weights[0][:, None] if weights else 1)
    np.add.at(sums, to_segment_ids(lengths), rows)
    return sums / np.maximum(lengths, 1)[:, None] if "Mean" in kind else sums


def bags(d: Draw, kind: str, ids: int) -> list[Array]:
    lengths = d.lengths()
    weights = [d.tensor(lengths.sum(), dtype=np.float32)] * ("Weighted" in kind)
    return [*weights, d.indices(lengths.sum(), ids), lengths]


def mapping(d: Draw) -> Array:
    """Return the rows of five ids in a table of five, or the mark of one that is whole."""
    return d.choice(d.indices(5, 6) - np.int32(1), np.zeros(1, np.int32))


def pruned_case(kind: str, bits: int, d: Draw) -> Case:
    return Case(quantized_rows(bits, d, 5), *bags(d, kind, 5), mapping(d))


def pruned(kind: str, bits: int, table: Array, *operands: Array) -> Array:
    rows, places = dequantize(bits, table), operands[-1]
    whole = rows if places.size == 1 else rows[places] * (places >= 0)[:, None]
    return pooled(kind, whole, *operands[:-1])


def remap_case(d: Draw) -> Case:
    weights, indices, lengths = bags(d, "Weighted", 5)
    return Case(indices, lengths, mapping(d), d.maybe(weights))


@record("SparseLengthsSumSparseLookup", remap_case, dtypes=[np.int32], widen=False)
def remap(indices: Array, lengths: Array, places: Array, *weights: Array) -> list[Array]:
    rows = indices if places.size == 1 else places[indices].astype(indices.dtype)
    counts = np.bincount(to_segment_ids(lengths)[rows >= 0], minlength=lengths.size)
    return [rows[rows >= 0], counts.astype(lengths.dtype), *(w[rows >= 0] for w in weights)]


def unfused_table(d: Draw, rows: int) -> tuple[Array, Array]:
    return d.tensor((rows, d.width()), 0, 255, np.uint8), d.tensor((rows, 2), dtype=np.float32)


@record("Rowwise8BitQuantizedToFloat", lambda d: Case(*unfused_table(d, d.size())))
def restore(codes: Array, scale_bias: Array) -> Array:
    return codes * scale_bias[:, :1] + scale_bias[:, 1:]


@record(
    "FloatToRowwiseQuantized8Bits",
    lambda d: Case(d.tensor((d.size(), d.width(low=1)))),
    dtypes=[np.float32],
    widen=False,
)
def quantize_apart(x: Array) -> tuple[Array, Array]:
    bias = x.min(1, keepdims=True)
    span = x.max(1, keepdims=True) - bias
    scale = np.where(span < 1e-10, np.float32(1), span / np.float32(255))
    return np.rint((x - bias) * (np.float32(1) / scale)).astype(np.uint8), np.hstack([scale, bias])


def unfused_case(kind: str, d: Draw) -> Case:
    codes, scale_bias = unfused_table(d, 5)
    return Case(codes, *bags(d, kind, 5), scale_bias)


def unfused(kind: str, codes: Array, *operands: Array) -> Array:
    return pooled(kind, restore(codes, operands[-1]), *operands[:-1])


def fake_quantize(bits: int, x: Array) -> Array:
    """Repeating a row changes neither its range nor its codes, and makes them fill whole bytes."""
    packed, width = quantize(bits, np.tile(x, 4)), x.shape[1]
    codes = packed[:, :-4, None] >> np.arange(0, 8, bits) & 2**bits - 1
    tail = packed[:, -4:].copy().view(np.float16).astype(np.float32).view(np.uint8)
    return np.hstack([codes.reshape(len(x), 4 * width)[:, :width], tail]).astype(np.uint8)


for kind in ("Sum", "Mean", "WeightedSum", "WeightedMean"):
    record(f"SparseLengths{kind}8BitsRowwise", partial(unfused_case, kind))(partial(unfused, kind))
for bits in (8, 4, 2):
    for kind in ("Sum", "Mean", "WeightedSum"):
        record(f"SparseLengths{kind}{bits}BitRowwiseSparse", partial(pruned_case, kind, bits))(
            partial(pruned, kind, bits)
        )
for bits in (4, 2):
    for real, dtype in (("Float", np.float32), ("Half", np.float16)):
        record(
            f"{real}ToFused{bits}BitFakeRowwiseQuantized",
            lambda d: Case(d.tensor((d.size(), d.width(low=1)))),
            dtypes=[dtype],
        )(partial(fake_quantize, bits))
