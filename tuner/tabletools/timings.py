"""Turns rows into flat DataFrames of their times, which diff and the report join and group."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.tables.policy import best_of
from tuner.tables.row import Row
from tuner.tables.trust import trusted_us

SHAPE = ["series", "size", "tag"]
"""The columns that identify a shape, and sort as a table does."""
KERNEL = ["backend", "kernelName", "split_k"]


def rows_of_card(rows: Sequence[Row], card: str) -> list[Row]:
    """Returns one row for each shape: the card's own, or else the one that names no card."""
    eligible = (row for row in rows if row.card in (card, ""))
    chosen = []
    for same in grouped(eligible, lambda row: row.identity[:-1]).values():
        if len(same) > 1:
            same = [row for row in same if row.card] or same
        chosen.append(best_of(same))
    return chosen


def timings(*sides: Sequence[Row]) -> list[pd.DataFrame]:
    """Returns a frame for each list of rows. A list must hold distinct shapes of one device.

    A series has the same number on every side. `us` is missing where a row cannot be believed,
    while `stated_us` is the row's cell whatever it holds.
    """
    identities = [[row.identity for row in rows] for rows in sides]
    series = sorted({identity[2:4] for side in identities for identity in side})
    numbers = {key: number for number, key in enumerate(series)}
    frames = []
    for rows, side in zip(sides, identities, strict=True):
        columns = {
            "series": np.array([numbers[identity[2:4]] for identity in side], dtype=int),
            "size": np.array([identity.size for identity in side], dtype=int),
            "tag": _objects([identity.tag for identity in side]),
            "problem": _objects([row.problem for row in rows]),
            **{name: _cells(rows, name) for name in KERNEL},
            "stated_us": _cells(rows, "us"),
            "us": np.array([*map(trusted_us, rows)], dtype=float),
            "noise": positive(_cells(rows, "noise")),
            "baseline_us": positive(_cells(rows, "baseline_us")),
        }
        frames.append(pd.DataFrame(columns))
    return frames


def joined(old: Sequence[Row], new: Sequence[Row]) -> pd.DataFrame:
    """Returns a line for every shape of either side, with columns such as `old_us` and `new_us`."""
    before, after = (
        frame.set_index(SHAPE).add_prefix(f"{side}_").reset_index()
        for side, frame in zip(("old", "new"), timings(old, new), strict=True)
    )
    return before.merge(after, on=SHAPE, how="outer", sort=True)


def kernel_names(frame: pd.DataFrame, prefix: str = "") -> "pd.Series[str]":
    """Returns each line's kernel as a `Candidate` prints it, or a missing value."""
    backend, name, split_k = (frame[prefix + column].astype("string") for column in KERNEL)
    return backend + " " + name + (" split_k=" + split_k).mask(split_k.isin(["", "1"]), "")


def positive(cells: "pd.Series[str]") -> "pd.Series[float]":
    """Returns the cells as numbers, with a missing value for any that is not positive."""
    if not cells.any():  # a column that the table lacks, which would be slow to parse
        return pd.Series(np.nan, index=cells.index)
    found = pd.to_numeric(cells, errors="coerce").astype(float)
    return found.where((found > 0) & np.isfinite(found))


def roofline_us(problems: Iterable[Problem], device: Device | None) -> np.ndarray:
    """Returns the least times at datasheet rates. An unknown GPU or type gives a missing value."""
    types = device.architecture.flops_per_clock if device else ()
    times = [p.roofline_us(device) if device and p.dtype in types else None for p in problems]
    return np.array(times, dtype=float)


def geomean(ratios: "pd.Series[float]") -> float | None:
    """Returns the geometric mean of the ratios that are not missing."""
    return float(np.exp(np.log(ratios).mean())) if ratios.count() else None


def shape_names(frame: pd.DataFrame, problems: Iterable[Problem]) -> list[str]:
    """Returns each line's problem and tag in words. Each series is formatted only once."""
    halves: dict[int, tuple[str, str]] = {}
    names = []
    shapes = (frame[name].tolist() for name in SHAPE)
    for series, size, tag, problem in zip(*shapes, problems, strict=True):
        marker = f" {problem.axis}="
        if series not in halves:
            head, _, tail = str(problem).partition(f"{marker}{size}")
            halves[series] = head, tail
        head, tail = halves[series]
        names.append(f"{head}{marker}{size}{tail} {tag}".rstrip())
    return names


def _cells(rows: Sequence[Row], column: str) -> "pd.Series[str]":
    return _objects([row.cells.get(column, "") for row in rows])


def _objects(values: Sequence[object]) -> "pd.Series[str]":
    return pd.Series(np.fromiter(values, dtype=object, count=len(values)), dtype=object)
