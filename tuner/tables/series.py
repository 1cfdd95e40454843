"""Defines `Series`, the rows that a lookup on one GPU model chooses between.

A series is the set of shapes that differ only along the axis, such as a GEMM's M, and a row's size
is its value of that axis. A card is a GPU model. Sibling cards, such as MI300X and MI325X, have the
same `gfx` and CU count, so they share a table and may use each other's rows. A refutation is the
record of a kernel that gave a wrong result. `store.Tables.series` makes these objects.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tuner.tables import migration, policy
from tuner.tables.row import BASELINE_COLUMNS, Row, RowStatus
from tuner.values import next_power_of_two


@dataclass(frozen=True)
class Series:
    """Holds the rows of one series, and the refutations that forbid some of the rows' kernels."""

    rows: Sequence[Row] = ()
    """The rows by size. At each size, the card's own row comes first, then a sibling card's row,
    and then a row that names no card, such as an imported one."""
    refutations: Sequence[Row] = ()
    """The records of kernels that gave a wrong result on this card."""

    @classmethod
    def of(cls, rows: Iterable[Row], history: Iterable[Row], card: str) -> "Series":
        """Makes the series from the rows of a table and its history, for a card like `MI300X`."""
        rows = list(rows)
        refutations = [record for record in (*history, *rows) if record.status is RowStatus.WRONG]
        usable = [row for row in rows if row.status is not RowStatus.WRONG]
        has_repeated_size = len(set(map(_size, usable))) < len(usable)
        # Tables that were joined with `cat` can have two rows for one shape and card. Only the
        # better row of such a pair is kept.
        if has_repeated_size:
            usable = list(policy.best_rows(usable).values())
        return cls(
            sorted(usable, key=lambda row: (_size(row), *preference(row, card))),
            [record for record in refutations if record.card in (card, "")],
        )

    def with_fallback(self, other: "Series", name: str) -> "Series":
        """Returns this series of the consumer `name`, with dispatch's series `other` added.

        A consumer is a reader of tables, such as `aiter`, and dispatch is tune's own consumer. At
        each size, the rows of `name` come before dispatch's. Dispatch's rows lose their baseline
        cells, which describe dispatch's default kernel and not the default kernel of `name`.
        """
        fallbacks = []
        for row in other.rows:
            if other.refutation(row, _size(row)):
                continue
            cells = {
                column: text for column, text in row.cells.items() if column not in BASELINE_COLUMNS
            }
            migration.upgrade_cells(cells, name)  # an old row may have a baseline for `name` too
            fallbacks.append(Row(row.gfx, row.cu_num, row.problem, cells, row.place))
        return Series(sorted([*self.rows, *fallbacks], key=_size), self.refutations)

    def at(self, size: int) -> Sequence[Row]:
        """Returns the rows of exactly this size, with the preferred one first."""
        start = bisect.bisect_left(self.rows, size, key=_size)
        return self.rows[start : bisect.bisect_right(self.rows, size, start, key=_size)]

    def refutation(self, row: Row, size: int) -> Row | None:
        """Returns the record that forbids running the row's kernel at `size`, or None.

        A wrong result at M = 64 also forbids the kernel at M = 40: a refutation counts if its size
        is between `size` and the next power of two. But if `row` is itself the row of M = 40, its
        kernel passed a check there, and only a wrong result at exactly M = 40 forbids it.
        """
        if not self.refutations:
            return None
        largest = size if _size(row) == size else next_power_of_two(size)
        covering = (wrong for wrong in self.refutations if size <= _size(wrong) <= largest)
        return policy.refutation_of(row, covering)


def preference(row: Row, card: str) -> tuple[bool, bool, str]:
    """Returns a sort key: first the row of `card`, then siblings' rows, then rows with no card."""
    return row.card != card, not row.card, row.card


def _size(row: Row) -> int:
    return row.problem.size
