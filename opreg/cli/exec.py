"""Run a Python script with `caffe2.*` pointing at opreg."""

import argparse
import os
import runpy
import sys
import traceback

from opreg import compat
from opreg.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script"
    )


def run(args: argparse.Namespace) -> int:
    if not os.path.exists(args.script):
        raise Error(f"there is no script '{args.script}'")
    compat.install()
    sys.argv = [args.script, *args.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(args.script)))
    try:
        runpy.run_path(args.script, run_name="__main__")
    except Exception as error:
        # The script's own failure: show where, as Python would, without the frames above it.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != args.script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
