"""The command line.

Each module here whose name has no leading underscore is a command. Its docstring is the help,
`add_arguments(parser)` declares the options, and `run(args)` returns the exit status, or None.
"""

from opreg.cli._main import main

__all__ = ["main"]
