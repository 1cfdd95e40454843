"""Defines `Series`, the rows that a lookup on one card chooses between.

A series is the shapes that differ only along the axis, such as one GEMM at every M. A row's size is
its value on that axis. Sibling cards, such as MI300X and MI325X, have the same `gfx` and CU count,
so they share a table and may use each other's rows. `Tables.series` makes these objects.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tuner.tables import migration, policy
from tuner.tables.row import BASELINE_COLUMNS, Row, RowStatus
from tuner.values import next_power_of_two


@dataclass(frozen=True)
class Series:
    """Holds the rows of one series, and the wrong results that forbid some kernels."""

    rows: Sequence[Row] = ()
    """The rows by size. At each size, the card's own row comes first, then a sibling card's row,
    and then a row that names no card, such as an imported one."""
    refutations: Sequence[Row] = ()
    """The records of kernels that gave a wrong result on this card."""

    @classmethod
    def of(cls, rows: Iterable[Row], history: Iterable[Row], card: str) -> "Series":
        """Makes the series for a card such as `MI300X`.

        `rows` come from the table, and `history` from its file of replaced and wrong kernels.
        """
        rows = list(rows)
        refutations = [record for record in (*history, *rows) if record.status is RowStatus.WRONG]
        usable = [row for row in rows if row.status is not RowStatus.WRONG]
        # Tables that were joined with `cat` can have two rows for one shape and card. Only the
        # better row of such a pair is kept.
        has_repeated_size = len(set(map(_size, usable))) < len(usable)
        if has_repeated_size:
            usable = list(policy.best_rows(usable).values())
        return cls(
            sorted(usable, key=lambda row: (_size(row), *preference(row, card))),
            [record for record in refutations if record.card in (card, "")],
        )

    def with_fallback(self, dispatch_series: "Series", consumer: str) -> "Series":
        """Returns this series with the rows of dispatch's table added as a fallback.

        This series belongs to another `consumer`, such as `aiter`, whose own rows stay first at
        each size. The added rows lose their baseline cells, because those cells compare a row with
        dispatch's default kernel, and the consumer has a different default.
        """
        fallbacks = []
        for row in dispatch_series.rows:
            if dispatch_series.refutation(row, _size(row)):
                continue
            cells = {
                column: text for column, text in row.cells.items() if column not in BASELINE_COLUMNS
            }
            # A row from an old release may also hold AITER's time, which becomes AITER's baseline.
            migration.upgrade_cells(cells, consumer)
            fallbacks.append(Row(row.gfx, row.cu_num, row.problem, cells, row.place))
        return Series(sorted([*self.rows, *fallbacks], key=_size), self.refutations)

    def at(self, size: int) -> Sequence[Row]:
        """Returns the rows of exactly this size, with the preferred one first."""
        start = bisect.bisect_left(self.rows, size, key=_size)
        return self.rows[start : bisect.bisect_right(self.rows, size, start, key=_size)]

    def refutation(self, row: Row, size: int) -> Row | None:
        """Returns the record that forbids running the row's kernel at `size`, or None.

        Suppose that a call has M = 40. If `row` was tuned at another M, its kernel is forbidden by
        a wrong result at any M from 40 to 64, the next power of two. If `row` was tuned at M = 40,
        its kernel passed a check there, so only a wrong result at exactly M = 40 forbids it.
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
