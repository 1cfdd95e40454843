"""Defines `Series`: a table's rows that differ only along the axis, as one card sees them."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tuner.tables import migration, policy
from tuner.tables.row import BASELINE_COLUMNS, Row, RowStatus
from tuner.values import next_power_of_two


@dataclass(frozen=True)
class Series:
    """Holds the rows of one series, and the wrong results that forbid some of their kernels."""

    rows: Sequence[Row] = ()
    """The rows by size. At each size, the card's own row comes first, then a sibling card's row,
    and then a row that names no card, such as an imported one."""
    refutations: Sequence[Row] = ()
    """The records of kernels that gave a wrong result on this card."""

    @classmethod
    def of(cls, rows: Iterable[Row], history: Iterable[Row], card: str) -> "Series":
        """Makes the series from a table's rows and its history's, for a card such as `MI300X`."""
        rows = list(rows)
        wrong = (record for record in (*history, *rows) if record.status is RowStatus.WRONG)
        standing = [row for row in rows if row.status is not RowStatus.WRONG]
        if len(set(map(_size, standing))) < len(standing):
            standing = list(policy.best_rows(standing).values())
        return cls(
            sorted(standing, key=lambda row: (_size(row), *preference(row, card))),
            [record for record in wrong if record.card in (card, "")],
        )

    def with_fallback(self, other: "Series", name: str) -> "Series":
        """Returns this series, of the table `name`, with dispatch's rows `other` as fallbacks.

        The fallbacks lose their baselines, which are dispatch's and not this consumer's.
        """
        borrowed = []
        for row in other.rows:
            if not other.refutation(row, _size(row)):
                cells = {n: text for n, text in row.cells.items() if n not in BASELINE_COLUMNS}
                migration.upgrade_cells(cells, name)
                borrowed.append(Row(row.gfx, row.cu_num, row.problem, cells, row.place))
        return Series(sorted([*self.rows, *borrowed], key=_size), self.refutations)

    def at(self, size: int) -> Sequence[Row]:
        """Returns the rows of exactly this size, with the preferred one first."""
        start = bisect.bisect_left(self.rows, size, key=_size)
        return self.rows[start : bisect.bisect_right(self.rows, size, start, key=_size)]

    def refutation(self, row: Row, size: int) -> Row | None:
        """Returns the record that forbids running the row's kernel at this size, if there is one.

        A wrong result at one size also forbids the smaller sizes in its bucket: one at M = 64
        forbids M = 40. The exception is a row that was itself checked at `size`, which only a wrong
        result at that very size forbids.
        """
        if not self.refutations:
            return None
        largest = size if _size(row) == size else next_power_of_two(size)
        covering = (wrong for wrong in self.refutations if size <= _size(wrong) <= largest)
        return policy.refutation_of(row, covering)


def preference(row: Row, card: str) -> tuple[bool, bool, str]:
    """Returns a sort key that puts a card's own row first, then siblings', then cardless rows."""
    return row.card != card, not row.card, row.card


def _size(row: Row) -> int:
    return row.problem.size
