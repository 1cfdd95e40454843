"""Defines `Row`, one line of a table or of its history, and lists the columns of a table.

A line names a device, a problem, a kernel and the kernel's time. The table has the chosen kernel
for each problem, and its history keeps the other kernels' results. Result cells stay text, so that
columns and kernels that `tune` does not know are written back unchanged.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.devices import CARDS, Device
from tuner.kernels.candidate import Candidate
from tuner.ops import OPS
from tuner.ops.problem import Problem
from tuner.tables import migration
from tuner.values import StrEnum

DEVICE_COLUMNS = ("gfx", "cu_num")
RESULT_COLUMNS = (
    *("backend", "kernelName", "split_k", "us", "tflops", "bw", "error", "noise"),
    *("baseline_us", "baseline", "deterministic", "card", "date", "toolchain", "driver", "build"),
)
RESOURCE_COLUMNS = ("registers", "spills", "lds_bytes", "occupancy")
BASELINE_COLUMNS = ("baseline", "baseline_us", "baseline_version")
TAG = "_tag"
"""AITER's column that tells apart imported rows of one shape. Lookups ignore tagged rows."""
ORIGIN = "_origin"
"""The column that names a row's source: `OWN`, or the product that the row was imported from."""
OWN = "tune"
"""The `ORIGIN` of a row that `tune` timed or predicted."""
OPTIONAL_COLUMNS = (
    *("scope", "cut_short", "status", "cause", "baseline_version", "vendor_us"),
    *(TAG, ORIGIN, "libraries", "predicted_us", *RESOURCE_COLUMNS),
    *migration.IMPORTED_COLUMNS,
    *migration.RETIRED_COLUMNS,
)
"""A table has an optional column only while some row has a value in that column."""
MAX_MESSAGE_LENGTH = 200
_FRACTION_COLUMNS = {"tflops", "bw", "error", "noise", "errRatio", "err_ratio", "err1", "err2"}

DeviceKey = tuple[str, int]
"""The `gfx` and `cu_num` that name a device's folder."""


class RowStatus(StrEnum):
    """Says what became of a record (one kernel's result for a shape) after it was timed.

    The order matters. If two records of one kernel have the same date, `policy.settle` keeps the
    record whose status is listed later here.
    """

    TIMED = ""
    VERIFIED = "verified"
    """The exported kernel ran in its consumer, and was right and no slower than the baseline."""
    SLOW = "slow"
    """The exported kernel lost to the baseline. Exports skip the row until it is timed again."""
    REPLACED = "replaced"
    """Another kernel was faster when the shape was tuned again, and became the row."""
    WRONG = "wrong"
    """The kernel gave a wrong result, so this build must not run the shape on this card."""


_STATUSES = {status.value: status for status in RowStatus}


class Identity(NamedTuple):
    """The key of a row. A table has at most one row for each key, and is sorted by key."""

    gfx: str
    cu_num: int
    op: str
    series: tuple[Any, ...]
    """The problem's key columns other than its axis (the size that varies, such as M)."""
    size: int
    """The problem's size along the axis."""
    tag: str
    card: str
    """The GPU model, such as `MI300X`. It is empty for an imported or predicted row."""


@functools.cache
def is_note(column: str) -> bool:
    """Returns whether a key of `Row.cells` is a column that the user added, such as `owner`."""
    return column not in (*RESULT_COLUMNS, *OPTIONAL_COLUMNS)


def as_cell(message: str) -> str:
    """Shortens a compiler's or a driver's message to one plain line, which needs no quotes."""
    return " ".join(re.sub(r'[",;]', " ", message).split())[:MAX_MESSAGE_LENGTH]


def holds_fractions(column: str) -> bool:
    """Returns whether a column holds numbers that a spreadsheet may give a decimal comma."""
    return column in _FRACTION_COLUMNS or column in ("us", "us1", "us2") or column.endswith("_us")


@functools.cache
def card_model(name: str) -> str:
    """Returns `MI300X` for `AMD Instinct MI300X`. An unknown name is only put in upper case."""
    name = name.strip().upper()
    for device in CARDS.values():
        if device.card in name:
            return device.card
    return name


@functools.cache
def _series_getter(problem_type: type[Problem]) -> Callable[[Problem], tuple[Any, ...]]:
    """Returns a function that gives a problem's key columns other than the axis, as a tuple."""
    names = [name for name in problem_type.key_columns() if name != problem_type.axis]
    get_values = operator.attrgetter(*names)
    if all(column.default is not None for column in problem_type.columns()):
        return get_values

    def get_sortable_values(problem: Problem) -> tuple[Any, ...]:
        # An empty cell is None, which cannot be compared with a number. As 0, it sorts first.
        return tuple([0 if value is None else value for value in get_values(problem)])

    return get_sortable_values


def series_of(problem: Problem) -> tuple[Any, ...]:
    """Returns the key of the problem's series, such as N, K and the types of a GEMM.

    `Problem.series` gives the same columns as text. This key keeps the values themselves, so it is
    quicker to make, and sorts 64 before 128.
    """
    return _series_getter(type(problem))(problem)


def table_columns(op: str) -> list[str]:
    """Returns the columns that every table of this op has."""
    return [*DEVICE_COLUMNS, *(column.name for column in OPS[op].columns()), *RESULT_COLUMNS]


@dataclass(frozen=True, slots=True)
class Row:
    """One line of a table or of its history.

    The reader normalises the device, the problem and `split_k`. Other cells keep the file's text.
    `row["us"]` returns a cell, or the empty string if the row lacks that column.
    """

    gfx: str
    cu_num: int
    problem: Problem
    cells: Mapping[str, str]
    """Every column except those of the device and the problem."""
    place: str = ""
    """The file and line, for messages."""

    @classmethod
    def of(cls, device: Device, problem: Problem, candidate: Candidate, **cells: str) -> "Row":
        """Returns a row of `tune`'s own that names the candidate, with any further `cells`."""
        kernel = {
            "backend": candidate.backend,
            "kernelName": candidate.kernel,
            "split_k": str(candidate.split_k),
            ORIGIN: OWN,
        }
        return cls(device.gfx, device.cu_num, problem, kernel | cells)

    @property
    def device_key(self) -> DeviceKey:
        return self.gfx, self.cu_num

    @property
    def card(self) -> str:
        """The model of card that timed the row. An imported or predicted row has none."""
        return card_model(self.cells.get("card", ""))

    @property
    def identity(self) -> Identity:
        problem, cells = self.problem, self.cells
        series = _series_getter(type(problem))(problem)
        size = getattr(problem, problem.axis)
        tag = cells.get(TAG, "")
        card = card_model(cells.get("card", ""))
        # A merge reads every row's identity, and `Identity(...)` takes twice as long as this call.
        return tuple.__new__(Identity, (self.gfx, self.cu_num, problem.op, series, size, tag, card))

    @property
    def candidate(self) -> Candidate:
        return Candidate(self["backend"], self["kernelName"], int(self["split_k"] or 1))

    @property
    def status(self) -> RowStatus:
        return _STATUSES.get(self.cells.get("status", "").lower(), RowStatus.TIMED)

    @property
    def scope(self) -> set[str]:
        """A word for each search that the row's kernel has won.

        For example, `ck` means a search of CK's default kernels, and `ck:space-1a2b3c` a search of
        CK kernels that the user chose.
        """
        return set(self["scope"].split())

    @property
    def is_imported(self) -> bool:
        """Whether the row comes from another product's table."""
        if origin := self[ORIGIN]:
            return origin.lower() != OWN
        # Release 0.1.0 wrote no `ORIGIN`, so such a row is judged by its other cells.
        return migration.looks_imported(self.problem.op, self.cells)

    @property
    def time_us(self) -> float | None:
        """The measured time. It is None for a prediction, and for a placeholder such as -1."""
        try:
            value = float(self.cells["us"])
        except (KeyError, ValueError):
            return None
        return value if 0 < value < math.inf else None

    @property
    def baseline_us(self) -> float | None:
        """The time of the kernel that the consumer runs without this row, if it was timed too."""
        value = self.number("baseline_us") or 0
        return value if 0 < value < math.inf else None

    @property
    def gain(self) -> float | None:
        """The baseline's time divided by the row's time, if both are known."""
        baseline_us, time_us = self.baseline_us, self.time_us
        return baseline_us / time_us if baseline_us and time_us else None

    def number(self, column: str) -> float | None:
        """Returns a cell as a number, or None if the cell is empty or is not a number."""
        try:
            return float(self[column])
        except ValueError:
            return None

    def record(self) -> dict[str, str]:
        """Returns every cell of the row's line, by column."""
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.problem.cells(), **self.cells}

    def with_cells(self, cells: Mapping[str, str]) -> "Row":
        return Row(self.gfx, self.cu_num, self.problem, {**self.cells, **cells}, self.place)

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")
