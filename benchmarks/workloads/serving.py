"""ONNX models of the kinds that services run, through either library's InferenceSession."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import Step, uniform, workload

Arrays = dict[str, np.ndarray]
Model = tuple[str, Arrays, Arrays]  # Its text, its weights and its inputs.

SHAPES = {"split": np.int64([0, 0, -1, 64]), "join": np.int64([0, 0, -1])}
HEADS = """{0}1 = MatMul (x, w{0})  {0}2 = Reshape ({0}1, split)
    {0} = Transpose <perm = [0, 2, 1, 3]> ({0}2)"""


def attention(tokens: int, cached: int, width: int = 768) -> Model:
    text = f"""net (float[b, n, {width}] x, float[b, h, p, 64] old_k, float[b, h, p, 64] old_v)
        => (y, keys, values) {{ {" ".join(map(HEADS.format, "qkv"))}
        keys = Concat <axis = 2> (old_k, k)  values = Concat <axis = 2> (old_v, v)
        columns = Transpose <perm = [0, 1, 3, 2]> (keys)
        products = MatMul (q, columns)  scores = Div (products, root)
        weights = Softmax (scores)  mixed = MatMul (weights, values)
        rows = Transpose <perm = [0, 2, 1, 3]> (mixed)  y = Reshape (rows, join) }}"""
    weights = {f"w{name}": uniform(width, width, seed=i) / 8 for i, name in enumerate("qkv")}
    cache = uniform(1, width // 64, cached, 64)
    inputs = {"x": uniform(1, tokens, width), "old_k": cache, "old_v": -cache}
    return text, weights | SHAPES | {"root": np.array(8, np.float32)}, inputs


def one_row(dtype: str) -> Model:
    kind = dtype.removesuffix("32")
    text = f"net ({kind}[1, 2048] x) => ({kind}[1, 8192] y) {{ y = MatMul (x, w) }}"
    return text, {"w": uniform(2048, 8192).astype(dtype)}, {"x": uniform(1, 2048).astype(dtype)}


def embedding_bag(bags: int = 2048, length: int = 20, rows: int = 100_000) -> Model:
    """As PyTorch exports it."""
    text = """net (int64[n] ids, int64[m] offsets) => (float[b, 64] y) {
        ends = Slice (offsets, one, far)  count = Size (ends)
        y = Loop (count, "") <body = step (int64 i, bool on) => (bool more, float[64] bag) {
            a = Gather (offsets, i)  start = Unsqueeze (a, zero)
            z = Gather (ends, i)  end = Unsqueeze (z, zero)
            mine = Slice (ids, start, end)  picked = Gather (table, mine)
            bag = ReduceSum <keepdims = 0> (picked, zero)  more = Identity (on) }> }"""
    bounds = {"zero": np.int64([0]), "one": np.int64([1]), "far": np.int64([2**62])}
    ids = np.random.default_rng(0).integers(0, rows, bags * length)
    inputs = {"ids": ids, "offsets": np.arange(bags + 1) * length}
    return text, bounds | {"table": uniform(rows, 64)}, inputs


def step(library: str, make: Callable[[], Model]) -> Step:
    import onnx

    text, weights, inputs = make()
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    if library == "opreg":
        from opreg.onnx import InferenceSession

        return partial(InferenceSession(model).run, None, inputs)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, inputs)


for name, make in {
    "attention_256_tokens": partial(attention, 256, 0),
    "attention_1000_cached": partial(attention, 1, 1000),
    "one_row_float32": partial(one_row, "float32"),
    "one_row_float16": partial(one_row, "float16"),
    "exported_embedding_bag": partial(embedding_bag),
}.items():
    for library in "opreg", "onnxruntime":
        workload(name, library)(partial(step, library, make))
