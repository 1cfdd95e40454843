"""Rows of tables as a DataFrame of their times, for diff and the report to join and group."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from tuner.devices import ARCHITECTURES, describe
from tuner.tables.policy import best_of, trusted_us
from tuner.tables.row import Row
from tuner.tables.store import Kind
from tuner.tabletools.sources import Sources

SHAPE = ["series", "size", "tag"]
"""The columns that identify a shape, and sort as a table does."""


def timed_rows(sources: Sources) -> list[Row]:
    """The measured rows, and the exportable ones of shapes that only AITER's own kernels run."""
    measured, exportable = sources.rows(Kind.MEASURED), sources.rows(Kind.EXPORTABLE)
    shapes = {row.identity for row in measured} if exportable else ()
    return measured + [row for row in exportable if row.identity not in shapes]


def timings(*sides: Sequence[Row]) -> list[pd.DataFrame]:
    """A frame for each side, which holds the rows of one device.

    Its columns are `SHAPE`, with the same numbers for a series on every side, `row`, and `us`,
    which is missing where the row cannot be believed. Of several rows for a shape, it has the one
    that merge keeps.
    """
    identities = [[row.identity for row in rows] for rows in sides]
    series = sorted({identity[2:4] for side in identities for identity in side})
    numbers = {key: number for number, key in enumerate(series)}
    frames = []
    for rows, side in zip(sides, identities, strict=True):
        frame = pd.DataFrame(
            {
                "series": np.array([numbers[identity[2:4]] for identity in side], dtype=int),
                "size": np.array([identity[4] for identity in side], dtype=int),
                "tag": pd.Series([identity[5] for identity in side], dtype=object),
                "row": np.fromiter(rows, dtype=object, count=len(rows)),
            }
        )
        frame = _without_repeats(frame)
        frames.append(
            frame.assign(us=np.array([*map(trusted_us, frame.row.tolist())], dtype=float))
        )
    return frames


def joined(old: Sequence[Row], new: Sequence[Row]) -> pd.DataFrame:
    """A line for every shape of either side, with `old_row`, `new_row`, `old_us` and `new_us`."""
    before, after = (
        frame.rename(columns={"row": f"{side}_row", "us": f"{side}_us"})
        for side, frame in zip(("old", "new"), timings(old, new), strict=True)
    )
    return before.merge(after, on=SHAPE, how="outer", sort=True)


def numbers(rows: Iterable[Row], column: str) -> np.ndarray:
    """A column's cells, missing where they hold no positive number."""
    found = np.array([row.number(column) for row in rows], dtype=float)
    return np.where((found > 0) & np.isfinite(found), found, np.nan)


def roofline_us(rows: Iterable[Row]) -> np.ndarray:
    """The least times at datasheet rates, missing for a GPU or a type that we do not know."""
    return np.array([*map(_roofline_us, rows)], dtype=float)


def geomean(ratios: "pd.Series[float]") -> float | None:
    """Of those that are there."""
    return float(np.exp(np.log(ratios).mean())) if ratios.count() else None


def shape_names(frame: pd.DataFrame, rows: Iterable[Row]) -> list[str]:
    """`str(row.problem)` and the tag for each line, spelt once for each series."""
    halves: dict[int, tuple[str, str]] = {}
    names = []
    for series, size, tag, row in zip(*(frame[name].tolist() for name in SHAPE), rows, strict=True):
        marker = f" {row.problem.axis}="
        if series not in halves:
            head, _, tail = str(row.problem).partition(f"{marker}{size}")
            halves[series] = head, tail
        head, tail = halves[series]
        names.append(f"{head}{marker}{size}{tail} {tag}".rstrip())
    return names


def _without_repeats(frame: pd.DataFrame) -> pd.DataFrame:
    is_repeated = frame.duplicated(SHAPE, keep=False)
    if not is_repeated.any():
        return frame
    best = frame[is_repeated].groupby(SHAPE).row.agg(list).map(best_of)
    return pd.concat([frame[~is_repeated], best.reset_index()], ignore_index=True)


def _roofline_us(row: Row) -> float | None:
    known = row.gfx in ARCHITECTURES and row.problem.dtype in ARCHITECTURES[row.gfx].flops_per_clock
    return row.problem.roofline_us(describe(row.gfx, row.cu_num, row["card"])) if known else None
