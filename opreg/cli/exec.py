"""Run a Python script with `caffe2.*` pointing at opreg."""

import argparse
import os
import runpy
import sys
import traceback

from opreg import compat
from opreg.compat import inherited
from opreg.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # One argument, since argparse would drop a "--" that followed the script's name.
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its arguments"
    )


def run(args: argparse.Namespace) -> int:
    script, *arguments = args.command[1:] if args.command[0] == "--" else args.command
    if not os.path.isfile(script):
        raise Error(f"there is no script '{script}'")
    compat.install()
    sys.argv = [script, *arguments]
    sys.path[:0] = os.path.dirname(os.path.realpath(script)), *inherited.__path__
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # The script's own failure: show where, as Python would, without the frames above it.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
