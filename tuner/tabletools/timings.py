"""Turns table rows into pandas DataFrames of times, for `tune diff` and the HTML report.

A frame has one line for each shape. A shape is identified by its series (the problem without the
size that varies, such as M), by that size, and by its tag, which is empty except in AITER's special
rows, such as `flydsl_fallback`. A side is one of the sets of rows that are compared, such as the
old table or the new table.
"""

import operator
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

# These pick fields of a row's `Identity`.
_without_card = operator.attrgetter("gfx", "cu_num", "op", "series", "size", "tag")
_series_key = operator.attrgetter("op", "series")


def rows_of_card(rows: Sequence[Row], card: str) -> list[Row]:
    """Returns each shape's row for `card`, such as MI300X, or else its row that names no card."""
    eligible = (row for row in rows if row.card in (card, ""))
    chosen = []
    for shape_rows in grouped(eligible, lambda row: _without_card(row.identity)).values():
        if len(shape_rows) > 1:
            shape_rows = [row for row in shape_rows if row.card] or shape_rows
        chosen.append(best_of(shape_rows))
    return chosen


def timings(*sides: Sequence[Row]) -> list[pd.DataFrame]:
    """Returns a frame for each list of rows. A list must hold distinct shapes of one device.

    The column `series` numbers the series in table order, with the same numbers in every frame.
    `us` is missing where the row's time is implausible or its error is too large. `stated_us` is
    the text of the row's `us` cell, valid or not.
    """
    identities_by_side = [[row.identity for row in rows] for rows in sides]
    all_series: set[tuple[str, tuple[object, ...]]] = set()
    for identities in identities_by_side:
        all_series.update(map(_series_key, identities))
    series_numbers = {key: number for number, key in enumerate(sorted(all_series))}
    frames = []
    for rows, identities in zip(sides, identities_by_side, strict=True):
        series = [series_numbers[_series_key(identity)] for identity in identities]
        columns = {
            "series": np.array(series, dtype=int),
            "size": np.array([identity.size for identity in identities], dtype=int),
            "tag": _object_column([identity.tag for identity in identities]),
            "problem": _object_column([row.problem for row in rows]),
            **{name: _text_column(rows, name) for name in KERNEL},
            "stated_us": _text_column(rows, "us"),
            "us": np.array([*map(trusted_us, rows)], dtype=float),
            "noise": positive(_text_column(rows, "noise")),
            "baseline_us": positive(_text_column(rows, "baseline_us")),
        }
        frames.append(pd.DataFrame(columns))
    return frames


def joined(old: Sequence[Row], new: Sequence[Row]) -> pd.DataFrame:
    """Returns a line for every shape of either side, with columns such as `old_us` and `new_us`."""
    old_frame, new_frame = timings(old, new)
    # The `SHAPE` columns are made the index for a moment, so that they get no prefix.
    before = old_frame.set_index(SHAPE).add_prefix("old_").reset_index()
    after = new_frame.set_index(SHAPE).add_prefix("new_").reset_index()
    return before.merge(after, on=SHAPE, how="outer", sort=True)


def kernel_names(frame: pd.DataFrame, prefix: str = "") -> "pd.Series[str]":
    """Returns each line's kernel, as in `ck NAME split_k=2`, or a missing value if it has none."""
    backend, name, split_k = (frame[prefix + column].astype("string") for column in KERNEL)
    is_unsplit = split_k.isin(["", "1"])
    split_suffix = (" split_k=" + split_k).mask(is_unsplit, "")
    return backend + " " + name + split_suffix


def positive(cells: "pd.Series[str]") -> "pd.Series[float]":
    """Returns the cells as numbers, with a missing value for any that is not positive."""
    if not cells.any():  # the table lacks this column, and parsing empty cells would be slow
        return pd.Series(np.nan, index=cells.index)
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    return numbers.where((numbers > 0) & np.isfinite(numbers))


def roofline_us(problems: Iterable[Problem], device: Device | None) -> np.ndarray:
    """Returns each problem's time at datasheet rates, or NaN for an unknown GPU or type."""
    known_dtypes = device.architecture.flops_per_clock if device else ()
    times = [
        problem.roofline_us(device) if device and problem.dtype in known_dtypes else None
        for problem in problems
    ]
    return np.array(times, dtype=float)


def geomean(ratios: "pd.Series[float]") -> float | None:
    """Returns the geometric mean of the ratios that are not missing."""
    return float(np.exp(np.log(ratios).mean())) if ratios.count() else None


def shape_names(frame: pd.DataFrame, problems: Iterable[Problem]) -> list[str]:
    """Returns each line's problem and tag in words.

    Formatting a problem is slow, so only the first problem of a series is formatted. Its text is
    cut around the size, such as ` M=16`, and the other problems reuse the two halves.
    """
    halves_by_series: dict[int, tuple[str, str]] = {}
    names = []
    shape_columns = [frame[name].tolist() for name in SHAPE]
    for series, size, tag, problem in zip(*shape_columns, problems, strict=True):
        size_text = f" {problem.axis}={size}"
        if series not in halves_by_series:
            head, _, tail = str(problem).partition(size_text)
            halves_by_series[series] = head, tail
        head, tail = halves_by_series[series]
        names.append(f"{head}{size_text}{tail} {tag}".rstrip())
    return names


def _text_column(rows: Sequence[Row], column: str) -> "pd.Series[str]":
    return _object_column([row.cells.get(column, "") for row in rows])


def _object_column(values: Sequence[object]) -> "pd.Series[str]":
    """Returns the values as a column of Python objects, without pandas inferring a type."""
    return pd.Series(np.fromiter(values, dtype=object, count=len(values)), dtype=object)
