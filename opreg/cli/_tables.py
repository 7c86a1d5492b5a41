"""Aligned columns that are never wrapped or cut, so that they can be searched."""

from collections.abc import Iterable, Sequence

from opreg.io.files import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` aligns its column right. Integers get separators."""
    cells = [[heading.lstrip(">") for heading in header]]
    cells += [[f"{x:,}" if isinstance(x, int) else printable(str(x)) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.rjust if heading.startswith(">") else str.ljust for heading in header]
    for row in cells:
        padded = (align(x, width) for align, x, width in zip(aligners, row, widths, strict=True))
        print("  ".join(padded).rstrip())
