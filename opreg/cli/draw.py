"""Draw a model's graph, with shapes, as SVG, PNG or PDF.

These need Graphviz's `dot`. A .dot file, which is the picture's source, does not.
"""

import argparse
import os
import sys

from opreg.cli import _models
from opreg.errors import Error
from opreg.io.drawing import draw
from opreg.io.files import atomic_write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _models.add_model(parser)
    _models.add_inputs(parser)
    parser.add_argument("-o", dest="target", metavar="OUT.svg", help="by default, SVG is printed")
    parser.add_argument("--horizontal", action="store_true", help="draw from left to right")


def run(args: argparse.Namespace) -> None:
    suffix = "svg" if args.target is None else os.path.splitext(args.target)[1][1:].lower()
    if suffix not in ("svg", "png", "pdf", "dot"):
        raise Error(f"the picture's name must end in .svg, .png, .pdf or .dot, got {args.target!r}")
    summary = _models.open_summary(_models.open_model(args), args)
    picture = draw(summary, suffix, "LR" if args.horizontal else "TB")
    if args.target is None:
        sys.stdout.buffer.write(picture)
        return
    with atomic_write(args.target) as stream:
        stream.write(picture)
