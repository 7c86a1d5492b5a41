"""A model as a Graphviz graph."""

import html
import subprocess
from collections.abc import Iterator

import pydot

from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.schema import is_operator, schema_of
from opreg.io.files import printable
from opreg.io.summary import BlobSummary, OperatorSummary, Summary

MAX_DRAWN_OPERATORS = 3000  # Graphviz takes minutes beyond this.

_MAX_LABEL = 60
_MAX_DETAILS = 6
_GREY = "#57606a"
_PLAIN, _MISSING = "#f3f4f6", "#fecaca"
_FAMILY_COLOURS = {
    "convolution": "#dbeafe",
    "linear": "#dbeafe",
    "pooling": "#dcfce7",
    "embeddings": "#fae8ff",
    "normalization": "#ede9fe",
    "elementwise": "#fef3c7",
    "softmax": "#fef3c7",
}
_GRAPH = {"bgcolor": "white", "pad": 0.2, "nodesep": 0.35, "ranksep": 0.3}
_NODE = {"shape": "box", "style": "rounded,filled", "color": "#8c959f", "margin": "0.14,0.07"}
_EDGE = {"color": _GREY, "arrowsize": 0.7, "fontsize": 10, "fontcolor": _GREY}


def _text(text: str) -> str:
    """Escape for an HTML-like label, in which Graphviz also expands \\N and the like."""
    short = text if len(text) <= _MAX_LABEL else f"{text[:20]}...{text[23 - _MAX_LABEL :]}"
    return html.escape(printable(short)).replace("\\", "\\\\") or " "


def _node(name: str, title: str, details: list[str], colour: str) -> pydot.Node:
    if len(details) > _MAX_DETAILS:
        details = [*details[: _MAX_DETAILS - 1], f"and {len(details) - _MAX_DETAILS + 1} more"]
    small = [f'<font point-size="10" color="{_GREY}">{_text(line)}</font>' for line in details]
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in [f"<b>{_text(title)}</b>", *small])
    table = f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'
    return pydot.Node(name, label=f"<{table}>", fillcolor=colour)


def _dimensions(blob: BlobSummary) -> str:
    return "" if blob.shape is None else "×".join(map(str, blob.shape)) or "scalar"


def _operator_node(name: str, each: OperatorSummary, weights: list[BlobSummary]) -> pydot.Node:
    details = [f"{weight.name} {_dimensions(weight)}" for weight in weights]
    if not is_operator(each.op.type):
        return _node(name, each.op.type, ["not in opreg", *details], _MISSING)
    schema = schema_of(each.op.type)
    settings = [
        f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in argument_values(each.op.arg).items()
        if key in schema.parameters and _is_short(value) and value != schema.parameters[key].default
    ]
    lines = [" ".join(settings[i : i + 2]) for i in range(0, len(settings), 2)]
    return _node(name, each.op.type, lines + details, _FAMILY_COLOURS.get(schema.family, _PLAIN))


def _is_short(value: object) -> bool:
    if isinstance(value, list):
        return len(value) <= 8 and all(isinstance(item, int) for item in value)
    return isinstance(value, (int, float)) or (isinstance(value, str) and len(value) <= 20)


def _elements(summary: Summary, direction: str) -> Iterator[pydot.Node | pydot.Edge]:
    """Nodes have names of our own, so a model's names appear only as escaped text."""
    writers: dict[str, str] = {}

    def edge(blob: BlobSummary, reader: str, labelled: bool = True) -> pydot.Edge:
        gap = "  <br/>  " if direction == "LR" else "  "
        label = gap.join(map(_text, filter(None, [blob.name, _dimensions(blob)])))
        shown = labelled and writers[blob.name].startswith("op")
        return pydot.Edge(writers[blob.name], reader, label=f"<  {label}  >" if shown else "")

    def end(name: str, blob: BlobSummary) -> pydot.Node:
        details = [f"{blob.dtype} {_dimensions(blob)}"] if blob.dtype else []
        return _node(name, blob.name, details, "white")

    for i, blob in enumerate(summary.inputs):
        writers[blob.name] = f"input{i}"
        yield end(f"input{i}", blob)
    for i, each in enumerate(summary.operators):
        read = [blob for blob in dict.fromkeys(each.inputs) if blob.name]
        yield _operator_node(f"op{i}", each, [blob for blob in read if blob.name not in writers])
        yield from (edge(blob, f"op{i}") for blob in read if blob.name in writers)
        writers.update((blob.name, f"op{i}") for blob in each.outputs)
    for i, blob in enumerate(summary.outputs):
        yield end(f"output{i}", blob)
        if blob.name in writers:
            yield edge(blob, f"output{i}", labelled=False)


def draw(summary: Summary, format: str = "svg", direction: str = "TB") -> bytes:
    """Return the picture as "svg", "png" or "pdf", or its source as "dot"."""
    graph = pydot.Dot("model", rankdir=direction, **_GRAPH)
    graph.set_node_defaults(fontname="Helvetica", fontsize=12, height=0.3, **_NODE)
    graph.set_edge_defaults(fontname="Helvetica", **_EDGE)
    for each in _elements(summary, direction):
        graph.add_node(each) if isinstance(each, pydot.Node) else graph.add_edge(each)
    source = graph.to_string().encode()
    if format == "dot":
        return source
    if len(summary.operators) > MAX_DRAWN_OPERATORS:
        raise Error(
            f"the net has {len(summary.operators)} operators, and a picture is limited to "
            f"{MAX_DRAWN_OPERATORS}; a .dot file is not"
        )
    try:
        done = subprocess.run(["dot", f"-T{format}"], input=source, capture_output=True)
    except FileNotFoundError:
        raise Error(
            "drawing needs Graphviz's `dot`: install graphviz, or write a .dot file"
        ) from None
    if done.returncode:
        raise Error(f"Graphviz failed: {done.stderr.decode(errors='replace')[:300]}")
    return done.stdout
