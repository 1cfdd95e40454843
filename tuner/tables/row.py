"""One row of a table. Cells stay text, so that unknown columns and foreign kernels survive."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.ops import OPS
from tuner.ops.problem import Problem

DEVICE_COLUMNS = ("gfx", "cu_num")
RESULT_COLUMNS = (
    *("backend", "kernelName", "split_k", "us", "tflops", "bw", "error", "noise"),
    *("baseline_us", "baseline", "deterministic", "card", "date", "toolchain", "driver", "build"),
)
# What AITER's tables say of a row's kernel. They go when the kernel is replaced.
IMPORTED_COLUMNS = (
    *("kernelId", "errRatio", "us1", "err1", "us2", "err2", "block_m", "run_1stage", "xbf16"),
    *("flat", "kernelName2", "aiter_splitK", "aiter_fp8"),
)
RESOURCE_COLUMNS = ("registers", "spills", "lds_bytes", "occupancy")
TAG = "_tag"
"""Marks a spare row, which stands beside the main row of its shape."""
SPARE = "dispatch"
"""The tag of our winner where it stands beside a row that dispatch cannot run."""
ORIGIN = "_origin"
"""`tune` for a row that we timed or predicted, or the product whose table it was imported from."""
OWN = "tune"
REPLACES = "_replaces"
"""Short hashes of the kernels that this row, or those before it, displaced in a race."""
RIVAL_COLUMNS = ("aiter_us", "vendor_us")
OPTIONAL_COLUMNS = (
    *(*IMPORTED_COLUMNS, *RESOURCE_COLUMNS, *RIVAL_COLUMNS),
    *(TAG, ORIGIN, REPLACES, "libraries", "aiter_version", "predicted_us"),
)
"""A table has each of these only if one of its rows does."""
_FRACTIONS = {"tflops", "bw", "error", "noise", "errRatio", "err_ratio", "err1", "err2"}

Identity = tuple[str, int, str, tuple[Any, ...], int, str]


@functools.cache
def is_note(column: str) -> bool:
    """Whether a column is the user's own."""
    return column not in (*RESULT_COLUMNS, *OPTIONAL_COLUMNS)


def holds_fractions(column: str) -> bool:
    return column in _FRACTIONS or column in ("us", "us1", "us2") or column.endswith("_us")


@functools.cache
def _series_getter(kind: type[Problem]) -> Callable[[Problem], tuple[Any, ...]]:
    get = operator.attrgetter(*(name for name in kind.key_columns() if name != kind.axis))
    if all(column.default is not None for column in kind.columns()):
        return get
    # An empty cell sorts before any number.
    return lambda problem: tuple([0 if value is None else value for value in get(problem)])


def series_of(problem: Problem) -> tuple[Any, ...]:
    """`Problem.series` as values instead of text: it is quicker, and sorts by number."""
    return _series_getter(type(problem))(problem)


def table_columns(op: str) -> list[str]:
    return [*DEVICE_COLUMNS, *(column.name for column in OPS[op].columns()), *RESULT_COLUMNS]


@dataclass(frozen=True, slots=True)
class Row:
    """Readers normalise the device, the problem's columns and `split_k`; the rest is as found."""

    gfx: str
    cu_num: int
    problem: Problem
    cells: Mapping[str, str]
    """Every column but the device's and the problem's."""
    place: str = ""
    """File and line, for messages."""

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
    def device_key(self) -> tuple[str, int]:
        return self.gfx, self.cu_num

    @property
    def identity(self) -> Identity:
        """Device, op, series, size and tag. A table holds each once, and in this order."""
        problem = self.problem
        series, size = _series_getter(type(problem))(problem), getattr(problem, problem.axis)
        return self.gfx, self.cu_num, problem.op, series, size, self.cells.get(TAG, "")

    @property
    def candidate(self) -> Candidate:
        return Candidate(self["backend"], self["kernelName"], int(self["split_k"] or 1))

    @property
    def is_imported(self) -> bool:
        """Whether it comes from another product's table."""
        if origin := self[ORIGIN]:
            return origin.lower() != OWN
        # Older tables have no origin. There only our rows have a driver or an estimate.
        mark = "block_m" if self.problem.op == "moe" else "kernelId"
        return bool(self[mark]) and not (self["driver"] or self["predicted_us"])

    @property
    def is_spare(self) -> bool:
        """Whether it is our winner beside a row that dispatch cannot run."""
        return self[TAG] == SPARE

    @property
    def time_us(self) -> float | None:
        """None for a prediction, and for a placeholder such as 0, -1 or inf."""
        try:
            value = float(self.cells["us"])
        except (KeyError, ValueError):
            return None
        return value if 0 < value < math.inf else None

    def number(self, column: str) -> float | None:
        try:
            return float(self[column])
        except ValueError:
            return None

    def record(self) -> dict[str, str]:
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.problem.cells(), **self.cells}

    def with_cells(self, cells: Mapping[str, str]) -> "Row":
        return Row(self.gfx, self.cu_num, self.problem, {**self.cells, **cells}, self.place)

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")
