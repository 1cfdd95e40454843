"""Writes the description of a pull request to AITER: each row's time before and after."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tuner.aiter import formats
from tuner.aiter.deploy.tables import Record
from tuner.aiter.install import Install
from tuner.grouping import grouped
from tuner.tables.row import Row

TITLE = "# Tuned rows for AITER"
_METHOD = (
    '"Before" is the time of AITER\'s public op without this patch. Where a row has that time, its '
    "kernel was checked against a higher-precision reference, and the two were timed in "
    "interleaved rounds. A 0 in `errRatio`, `err_ratio`, `us1`, `us2`, `err1` or `err2` means that "
    "the figure was not taken."
)


class ProposedRow(NamedTuple):
    """One row of a patch."""

    row: Row
    record: Record
    """The row in AITER's columns."""
    file: str
    """The table that gains the row, as a path in a checkout of AITER."""
    replaced: Record | None
    """The shipped row with the same key, which the patch removes."""

    @property
    def speed_up(self) -> float | None:
        """The time before, divided by the time after. It is None if only one of them was taken."""
        before_us, after_us = self.row.baseline_us, self.row.time_us
        return before_us / after_us if before_us and after_us else None


def render(rows: Sequence[ProposedRow], new_kernels: Mapping[str, int], install: Install) -> str:
    """Returns Markdown. `new_kernels` has the count of lines that each kernel list gains."""
    replacing = sum(bool(row.replaced) for row in rows)
    paragraphs = [
        TITLE,
        f"This patch adds {_rows(len(rows) - replacing)} and replaces {_rows(replacing)}. "
        f"It was made against AITER ({_text(install.version)}).",
        *_speed_ups(rows),
        _METHOD,
    ]
    for file, count in new_kernels.items():
        kernels = "one CK kernel" if count == 1 else f"{count:,} CK kernels"
        paragraphs.append(f"`{file}` gains {kernels}, so the module built from it must be rebuilt.")
    for file, members in grouped(rows, lambda row: row.file).items():
        paragraphs += [f"## `{file}`", "\n".join(_table(members))]
    return "\n\n".join(paragraphs) + "\n"


def _speed_ups(rows: Sequence[ProposedRow]) -> Iterator[str]:
    """Yields a sentence for each GPU and driver."""
    for (gpu, driver), members in grouped(rows, lambda r: (_gpu(r.row), r.row["driver"])).items():
        where = f"{gpu} with {_text(driver)}" if driver else gpu
        if speed_ups := [row.speed_up for row in members if row.speed_up]:
            yield (
                f"On {where}, the speed-up of {_rows(len(speed_ups))} is "
                f"{statistics.geometric_mean(speed_ups):.2f}x in the geometric mean, from "
                f"{min(speed_ups):.2f}x to {max(speed_ups):.2f}x."
            )
        if unraced := len(members) - len(speed_ups):
            yield f"On {where}, AITER's op was not timed for {_rows(unraced)}."


def _table(rows: Sequence[ProposedRow]) -> Iterator[str]:
    format = formats.format_for(rows[0].file)
    assert format
    shape_columns = [name for name in format.shape_columns if name in rows[0].record]
    headings = [
        "GPU",
        *shape_columns,
        "Before (us)",
        "After (us)",
        "Speed-up",
        "Kernel",
        "Replaces",
    ]
    yield _line(headings)
    yield _line(["---"] * len(headings))
    for proposed in rows:
        row, speed_up = proposed.row, proposed.speed_up
        times = [f"{us:.2f}" if us else "not timed" for us in (row.baseline_us, row.time_us)]
        yield _line(
            [
                _gpu(row),
                *(proposed.record[name].rpartition(".")[2] for name in shape_columns),
                *times,
                f"{speed_up:.2f}x" if speed_up else "",
                _kernels(proposed.record),
                _kernels(proposed.replaced) if proposed.replaced else "no row",
            ]
        )


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _kernels(record: Record) -> str:
    names = (record.get(column, "") for column in ("kernelName", "kernelName1", "kernelName2"))
    return " and ".join(f"`{_text(name)}`" for name in names if name not in ("", "Null"))


def _gpu(row: Row) -> str:
    device = f"{row.gfx}, {row.cu_num} CUs"
    return f"{_text(row['card'])} ({device})" if row["card"] else device


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _text(cell: str) -> str:
    """Keeps a cell of a user's table from adding links, HTML or columns to the Markdown."""
    return re.sub(r"[^\w .,:+/-]", " ", cell)
