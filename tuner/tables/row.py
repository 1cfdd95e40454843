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
"""Marks one of AITER's spare rows, which stands beside the main row of its shape."""
OPTIONAL_COLUMNS = (
    *(*IMPORTED_COLUMNS, *RESOURCE_COLUMNS, TAG),
    *("aiter_us", "vendor_us", "predicted_us"),
)
"""A table has each of these only if one of its rows does."""
_FRACTIONS = {"tflops", "bw", "error", "noise", "errRatio", "err_ratio", "err1", "err2"}

Identity = tuple[str, int, str, tuple[Any, ...], int, str]


@functools.cache
def is_note(column: str) -> bool:
    """Whether a column is the user's own, and so belongs to the shape and not to its kernel."""
    return column not in (*RESULT_COLUMNS, *OPTIONAL_COLUMNS) and not column.endswith("_us")


def holds_fractions(column: str) -> bool:
    return column in _FRACTIONS or column in ("us", "us1", "us2") or column.endswith("_us")


@functools.cache
def _series_getter(kind: type[Problem]) -> Callable[[Problem], tuple[Any, ...]]:
    get = operator.attrgetter(*(name for name in kind.key_columns() if name != kind.axis))
    if all(column.default is not None for column in kind.columns()):
        return get
    # An empty cell sorts before any number.
    return lambda problem: tuple([0 if value is None else value for value in get(problem)])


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
        """Whether it comes from one of AITER's tables."""
        return bool(self["kernelId"] or self["block_m"])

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

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")
