"""Check operators against their NumPy references."""

import argparse
import importlib
import time

from opreg.cli._tables import print_table
from opreg.errors import Error
from opreg.graph.schema import import_entry_points, operator_names, schema_of

_ORDERS = ("not checked", "first order", "second order")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="OP", help="operators or families (default: all)"
    )
    parser.add_argument(
        "--examples", type=int, default=8, help="cases for each float type (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="another seed draws other cases")
    parser.add_argument(
        "--records", action="append", default=[], metavar="MODULE", help="import more records"
    )


def _chosen(names: list[str]) -> list[str]:
    from opreg.testing.records import covering_operator, recorded_operators, unrecorded_operators

    everything = [*recorded_operators(), *unrecorded_operators()]
    families = {schema_of(name).family for name in operator_names()}
    chosen = [name for name in everything if not names or schema_of(name).family in names]
    named = [schema_of(name).name for name in names if name not in families]
    return list(dict.fromkeys([*chosen, *(covering_operator(name) or name for name in named)]))


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import track

    if args.examples < 1:
        raise Error(f"--examples must be at least 1, got {args.examples}")
    try:
        from opreg.testing import CheckFailure
        from opreg.testing.runner import examine

        import_entry_points("opreg.records")
        for module in args.records:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = "; install opreg's `testing` extra" if error.name == "hypothesis" else ""
        raise Error(f"{error}{hint}") from None

    names, rows, failures, notes = _chosen(args.names), [], [], []
    for name in track(names, "Checking", console=Console(stderr=True), transient=True):
        start = time.perf_counter()
        try:
            cases, order, skipped = examine(name, args.examples, args.seed)
            result = "ok", "SKIPPED" if skipped else _ORDERS[order]
            notes += [f"The gradient of {name} was not checked: {skipped}."] * bool(skipped)
        except CheckFailure as failure:
            cases, result = 0, ("FAILED", "")
            failures.append(failure)
        seconds = f"{time.perf_counter() - start:.1f}"
        rows.append((name, schema_of(name).family, str(cases or ""), seconds, *result))
    print_table(["Operator", "Family", ">Cases", ">Seconds", "Result", "Gradient"], rows)
    for each in (*notes, *failures):
        print(f"\n{each}")
    print(f"\n{len(names) - len(failures)} passed, {len(failures)} failed")
    return int(bool(failures))
