"""Finding the commands, and turning whatever goes wrong into one line and an exit status."""

import argparse
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import opreg
from opreg.io.files import printable

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message} (see '{self.prog} --help')\n")


def _command_names() -> list[str]:
    modules = pkgutil.iter_modules([os.path.dirname(__file__)])
    return [module.name for module in modules if not module.name.startswith("_")]


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="opreg", description=opreg.__doc__)
    parser.add_argument("--version", action="version", version=f"opreg {opreg.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"opreg.cli.{name}")
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(_run=module.run)
    return parser


def _report(kind: str, message: object) -> None:
    lines = (printable(line.strip()) for line in str(message).split("\n"))
    print(f"opreg: {kind}: {'; '.join(filter(None, lines))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments, names = list(sys.argv[1:] if argv is None else argv), _command_names()
    # Only the chosen command is imported, so that none pays for another's dependencies.
    args = _parser([name for name in arguments[:1] if name in names] or names).parse_args(arguments)
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
        if issubclass(category, opreg.OpregWarning):
            _report("warning", message)
        else:
            show_others(message, category, *rest, **options)

    warnings.showwarning = show
    try:
        status = args._run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        # Or the interpreter fails again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except MemoryError:
        _report("error", "out of memory")
    except OSError as error:
        _report("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except opreg.Error as error:
        _report("error", error)
    finally:
        warnings.showwarning = show_others
    return _FAILED
