"""Which rank holds which rows of a table."""

from typing import NamedTuple


class Table(NamedTuple):
    """Row i is on rank (first + i) % N.

    Tables start on different ranks because ids are often numbered by frequency, and one rank would
    otherwise own the commonest id of every table.
    """

    rows: int
    first: int = 0

    def share(self, rank: int, ranks: int) -> range:
        return range((rank - self.first) % ranks, self.rows, ranks)

    def as_slice(self, rank: int, ranks: int) -> slice:
        return slice(self.share(rank, ranks).start, None, ranks)
