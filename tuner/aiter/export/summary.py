"""Writes the Markdown description of a pull request to AITER, for `tune export --patch`.

It gives the mean speed-up on each GPU, and then a table for each changed file, with each row's time
before and after. `patch.py` makes the patch itself, and calls `render`.
"""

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
        """The time before, divided by the time after. It is None if either time is missing."""
        before_us, after_us = self.row.baseline_us, self.row.time_us
        return before_us / after_us if before_us and after_us else None


def render(rows: Sequence[ProposedRow], new_kernels: Mapping[str, int], install: Install) -> str:
    """Returns Markdown. `new_kernels` maps a file that lists CK kernels to the count added."""
    replacing = len([row for row in rows if row.replaced])
    adding = len(rows) - replacing
    paragraphs = [
        TITLE,
        f"This patch adds {_count_of_rows(adding)} and replaces {_count_of_rows(replacing)}. "
        f"It was made against AITER ({_safe_text(install.version)}).",
        *_speed_up_sentences(rows),
        _METHOD,
    ]
    for file, count in new_kernels.items():
        kernels = "one CK kernel" if count == 1 else f"{count:,} CK kernels"
        paragraphs.append(f"`{file}` gains {kernels}, so the module built from it must be rebuilt.")
    for file, members in grouped(rows, lambda row: row.file).items():
        paragraphs += [f"## `{file}`", "\n".join(_table_lines(members))]
    return "\n\n".join(paragraphs) + "\n"


def _speed_up_sentences(rows: Sequence[ProposedRow]) -> Iterator[str]:
    """Yields a sentence for each GPU and driver."""
    by_gpu = grouped(rows, lambda proposed: (_gpu_name(proposed.row), proposed.row["driver"]))
    for (gpu, driver), members in by_gpu.items():
        where = f"{gpu} with {_safe_text(driver)}" if driver else gpu
        speed_ups = [row.speed_up for row in members if row.speed_up]
        if speed_ups:
            yield (
                f"On {where}, the speed-up of {_count_of_rows(len(speed_ups))} is "
                f"{statistics.geometric_mean(speed_ups):.2f}x in the geometric mean, from "
                f"{min(speed_ups):.2f}x to {max(speed_ups):.2f}x."
            )
        without_baseline = len(members) - len(speed_ups)
        if without_baseline:
            yield f"On {where}, AITER's op was not timed for {_count_of_rows(without_baseline)}."


def _table_lines(rows: Sequence[ProposedRow]) -> Iterator[str]:
    """Yields the lines of a Markdown table of the rows that go into one file."""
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
    yield _table_line(headings)
    yield _table_line(["---"] * len(headings))
    for proposed in rows:
        row, speed_up = proposed.row, proposed.speed_up
        # Shorten cells such as `torch.bfloat16` and `QuantType.No` to the part after the dot.
        shape = [proposed.record[name].rpartition(".")[2] for name in shape_columns]
        times = [f"{us:.2f}" if us else "not timed" for us in (row.baseline_us, row.time_us)]
        yield _table_line(
            [
                _gpu_name(row),
                *shape,
                *times,
                f"{speed_up:.2f}x" if speed_up else "",
                _kernel_names(proposed.record),
                _kernel_names(proposed.replaced) if proposed.replaced else "no row",
            ]
        )


def _table_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _kernel_names(record: Record) -> str:
    names = (record.get(column, "") for column in ("kernelName", "kernelName1", "kernelName2"))
    return " and ".join(f"`{_safe_text(name)}`" for name in names if name not in ("", "Null"))


def _gpu_name(row: Row) -> str:
    device = f"{row.gfx}, {row.cu_num} CUs"
    return f"{_safe_text(row['card'])} ({device})" if row["card"] else device


def _count_of_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _safe_text(cell: str) -> str:
    """Keeps a cell of a user's table from adding links, HTML or columns to the Markdown."""
    return re.sub(r"[^\w .,:+/-]", " ", cell)
