"""Fourier transforms and filter banks. The windows have function bodies."""

import numpy as np

from opreg.graph.ir import Value
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, lowering
from opreg.onnx.tensors import dtype_of


def _count(g: Builder, x: Value | int) -> Value:
    """Return an integer scalar as an int64 vector."""
    return g.cast(g.FlattenToVec(x), np.int64)


def _complex_signals(g: Builder, x: Value, length: Value) -> Value:
    """Cut or pad [..., samples, 1 or 2] with zeros to [..., length, 2]."""
    return g.Pad(x, g.vector(0, 0, length - g.dim(x, -2), 2 - g.dim(x, -1)), [-2, -1])


def _spectra(g: Builder, n: Node, x: Value, length: Value) -> Value:
    y = g.FFT(_complex_signals(g, x, length))
    return g.slice(y, 0, length / 2 + 1, axis=-2) if n["onesided"] else y


def _signals(g: Builder, n: Node, x: Value, length: Value) -> Value:
    if n["onesided"]:
        # A bin and the mirror image that was left out add the same to a real signal.
        bins = g.arange(g.dim(x, -2), trailing=1)
        used, mirrored = bins * 2 <= length, g.And(bins > 0, bins * 2 < length)
        x = x * (g.cast_like(used, x) + g.cast_like(mirrored, x))
    y = g.FFT(_complex_signals(g, x, length), inverse=1) / g.cast_like(length, x)
    return g.slice(y, 0, 1, axis=-1) if n["onesided"] else y


@lowering("DFT")
def dft(g: Builder, n: Node) -> Value:
    (x, length), axis = n.inputs[:2], n.operand("axis")
    axis = g.Mod(_count(g, -2 if axis is None else axis), g.Size(g.Shape(x)), sign_follow_divisor=1)
    before, size, after = g.dims(x, 0, axis), g.dims(x, axis, axis + 1), g.dims(x, axis + 1, -1)
    if length:
        length = _count(g, length)
    else:
        length = (size - 1) * 2 if n["inverse"] and n["onesided"] else size
    # The axis may not be known until the net runs, so the others are merged around it.
    merged = g.reshape(x, g.ReduceProd(before), size, g.ReduceProd(after), g.dim(x, -1))
    rows = g.Transpose(merged, axes=[0, 2, 1, 3])
    rows.dtype = x.dtype
    y = g.Transpose((_signals if n["inverse"] else _spectra)(g, n, rows, length), axes=[0, 2, 1, 3])
    return g.reshape(y, before, g.dim(y, 1), after, g.dim(y, -1))


@lowering("STFT")
def stft(g: Builder, n: Node) -> Value:
    signal, step, window, length = n.inputs
    if signal.rank != 3:  # PyTorch leaves out the last axis of a real signal.
        signal = g.reshape(signal, g.dims(signal, 0, 2), g.ReduceProd(g.dims(signal, 2)))
    length = _count(g, length) if length else g.dim(window, 0) if window else g.dim(signal, 1)
    starts = g.Range([0], g.dim(signal, 1) - length + 1, _count(g, step))
    frames = g.Gather(signal, g.ExpandDims(starts, dims=[1]) + g.arange(length), axis=1)
    return _spectra(g, n, frames * g.ExpandDims(window, dims=[1]) if window else frames, length)


@lowering("MelWeightMatrix")
def mel_weight_matrix(g: Builder, n: Node) -> Value:
    filters, length, rate, lowest, highest = (g.cast(x, np.float64) for x in n.inputs)
    # Mels are proportional to these logarithms, and so are evenly spaced when they are.
    low, high = g.Log1p(lowest / 700), g.Log1p(highest / 700)
    pitches = low + g.Range(filters + 2) * ((high - low) / (filters + 2))
    corners = g.Floor((length + 1) * g.Expm1(pitches) * 700 / rate)
    left, peak, right = g.slice(corners, 0, -2), g.slice(corners, 1, -1), g.slice(corners, 2)
    bins = g.ExpandDims(g.Range(g.Floor(length / 2) + 1), dims=[1])
    # A side of no width gives an infinite slope, which is zero once clipped.
    slopes = g.Where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = g.Where(g.EQ(bins, peak), 1.0, g.Max(slopes, 0.0))
    return g.cast(weights, dtype_of(n["output_datatype"]))
