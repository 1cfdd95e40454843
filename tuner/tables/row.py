"""Defines `Row`. Its cells stay text, so that unknown columns and foreign kernels survive."""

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
"""Part of the key of an imported row. No lookup of ours reads a row that has a tag."""
ORIGIN = "_origin"
"""`tune` for a row that we timed or predicted, or else the product that it was imported from."""
OWN = "tune"
OPTIONAL_COLUMNS = (
    *("scope", "cut_short", "status", "cause", "baseline_version", "vendor_us"),
    *(TAG, ORIGIN, "libraries", "predicted_us", *RESOURCE_COLUMNS),
    *migration.IMPORTED_COLUMNS,
    *migration.RETIRED_COLUMNS,
)
"""A table has each of these columns only if one of its rows fills it."""
MAX_MESSAGE_LENGTH = 200
_FRACTIONS = {"tflops", "bw", "error", "noise", "errRatio", "err_ratio", "err1", "err2"}

DeviceKey = tuple[str, int]
"""The `gfx` and `cu_num` that name a device's folder."""


class RowStatus(StrEnum):
    """Says what became of a record after it was timed.

    Of two records with the same date, the one whose status is listed later counts.
    """

    TIMED = ""
    VERIFIED = "verified"
    """The export ran this kernel, and it was right and no slower than the baseline."""
    SLOW = "slow"
    """The export was slower than the baseline. Exports skip the row until it is timed again."""
    REPLACED = "replaced"
    """Another kernel beat this one in a race, and became the row."""
    WRONG = "wrong"
    """The kernel gave a wrong result, which refutes this build for the shape and card."""


_STATUSES = {status.value: status for status in RowStatus}


class Identity(NamedTuple):
    """The key for which a table has at most one row. Tables are sorted by it."""

    gfx: str
    cu_num: int
    op: str
    series: tuple[Any, ...]
    size: int
    tag: str
    card: str


@functools.cache
def is_note(column: str) -> bool:
    """Returns whether a column is the user's own."""
    return column not in (*RESULT_COLUMNS, *OPTIONAL_COLUMNS)


def as_cell(message: str) -> str:
    """Shortens a compiler's or a driver's message to one plain line, which needs no quotes."""
    return " ".join(re.sub(r'[",;]', " ", message).split())[:MAX_MESSAGE_LENGTH]


def holds_fractions(column: str) -> bool:
    """Returns whether a column holds numbers that a spreadsheet may give a decimal comma."""
    return column in _FRACTIONS or column in ("us", "us1", "us2") or column.endswith("_us")


@functools.cache
def card_model(name: str) -> str:
    """Returns `MI300X` for `AMD Instinct MI300X`. An unknown name is only put in upper case."""
    name = name.strip().upper()
    return next((device.card for device in CARDS.values() if device.card in name), name)


@functools.cache
def _series_getter(kind: type[Problem]) -> Callable[[Problem], tuple[Any, ...]]:
    get = operator.attrgetter(*(name for name in kind.key_columns() if name != kind.axis))
    if all(column.default is not None for column in kind.columns()):
        return get
    # An empty cell sorts before any number.
    return lambda problem: tuple([0 if value is None else value for value in get(problem)])


def series_of(problem: Problem) -> tuple[Any, ...]:
    """Returns `Problem.series` as values instead of text, which is quicker and sorts by number."""
    return _series_getter(type(problem))(problem)


def table_columns(op: str) -> list[str]:
    """Returns the columns that every table of this op has."""
    return [*DEVICE_COLUMNS, *(column.name for column in OPS[op].columns()), *RESULT_COLUMNS]


@dataclass(frozen=True, slots=True)
class Row:
    """One line of a table or of its history.

    The reader normalises the device, the problem and `split_k`. Other cells are as they were found.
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
        series, size = _series_getter(type(problem))(problem), getattr(problem, problem.axis)
        tag, card = cells.get(TAG, ""), card_model(cells.get("card", ""))
        # This runs for every row of a merge, and `Identity(...)` would take twice as long.
        return tuple.__new__(Identity, (self.gfx, self.cu_num, problem.op, series, size, tag, card))

    @property
    def candidate(self) -> Candidate:
        return Candidate(self["backend"], self["kernelName"], int(self["split_k"] or 1))

    @property
    def status(self) -> RowStatus:
        return _STATUSES.get(self.cells.get("status", "").lower(), RowStatus.TIMED)

    @property
    def scope(self) -> set[str]:
        """The searches that the row's kernel has won, such as `ck` or `ck:space-1a2b3c`."""
        return set(self["scope"].split())

    @property
    def is_imported(self) -> bool:
        """Whether the row comes from another product's table."""
        if origin := self[ORIGIN]:
            return origin.lower() != OWN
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
