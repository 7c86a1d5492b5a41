"""The workloads that the manual quotes, and its table and chart of them."""

from __future__ import annotations

import math
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
PEERS = {"caffe2": "Caffe2", "torch": "PyTorch", "fbgemm": "FBGEMM", "onnxruntime": "ONNX Runtime"}
HEADLINE = {
    "retrieval": "PyTorch step: one table, Adam",
    "bags": "PyTorch step: 8 tables, bags of 32",
    "bags_growing": "The same with growing tables, once grown",
    "one_id_a_table": "PyTorch step: 26 tables, single ids",
    "small_parameters": "Adam on 300 small tensors",
    "default_adam_float32": "Lookup and build_adam",
    "default_adam_float16": "The same in float16",
    "default_adadelta_float16": "The same with build_adadelta",
    "dlrm_step": "DLRM step",
    "dlrm_step_without_zeros": "The same, no zeros to skip",
    "lookup": "Pooled lookup",
    "lookup_in_8_bits": "The same in 8 bits",
    "lookup_in_4_bits": "The same in 4 bits",
    "resnet50": "ResNet-50, one image",
    "resnet50_int8": "The same in 8 bits",
    "mobilenet_v2": "MobileNetV2, one image",
    "rnn_cell_lstm": "LSTM training step",
    "cnn_step": "Small CNN training step",
    "grid_sample": "GridSample",
    "add": "Add, large tensors",
    "tiny_ops": "1,000 tiny operators",
}


class Result(NamedTuple):
    name: str
    seconds: float
    peer: str  # The fastest.
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


def table(results: list[Result]) -> str:
    rows = [
        f"| {HEADLINE[x.name]} | `{x.name}` | {x.seconds * 1e3:.3g} | {PEERS[x.peer]}, "
        f"{x.peer_seconds * 1e3:.3g} | {x.ratio:.1f} |"
        for x in results
    ]
    head = "| Job | Workload | opreg, ms | Fastest peer, ms | Ratio |", "|---|---|---|---|---|"
    return "\n".join([*head, *rows, ""])


def chart(results: list[Result]) -> str:
    """Return an SVG with a bar for each ratio, from 1, on a logarithmic scale."""
    level, doubling, pitch = 340, 60, 22
    height = pitch * len(results) + 8
    parts = []
    for number, result in enumerate(results):
        y, length = pitch * number + 6, doubling * math.log2(result.ratio)
        colour = "#2a6fb0" if length >= 0 else "#c8553d"
        parts += [
            f'<text x="8" y="{y + 13}">{escape(HEADLINE[result.name])}</text>',
            f'<rect x="{level + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}" height="17" '
            f'fill="{colour}"/>',
            f'<text x="{level + max(length, 0) + 6:.0f}" y="{y + 13}">{result.ratio:.1f}× '
            f"{PEERS[result.peer]}</text>",
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            f'<path d="M{level} 0V{height}" stroke="#444"/>',
            "</svg>\n",
        ]
    )


def publish(results: list[Result]) -> None:
    if missing := HEADLINE.keys() - {result.name for result in results}:
        raise SystemExit(f"no peer ran {', '.join(sorted(missing))}, so nothing was written")
    page = DOCS / "performance.md"
    text = re.sub(
        r"(^\|.*\n)+", lambda _: table(results), page.read_text("utf-8"), count=1, flags=re.M
    )
    page.write_text(text, "utf-8")
    (DOCS / "performance.svg").write_text(chart(results), "utf-8")
