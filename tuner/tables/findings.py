"""Defines the faults that `tune check` reports in tables.

A `Fault` is a category, and a `Finding` is one fault on one line. `tabletools/check.py` and
`aiter/checks.py` make the findings, and docs/guide/merge.md explains the errors.
"""

from dataclasses import dataclass

from tuner.values import StrEnum


class Fault(StrEnum):
    """The categories of finding. Members above `SLOW` are errors, and all others are warnings."""

    UNREADABLE = "unreadable"
    DUPLICATE = "duplicate"
    BAD_TIME = "bad time"
    IMPOSSIBLE_TIME = "impossible time"
    LARGE_ERROR = "large error"
    INVALID_KERNEL = "invalid kernel"
    WRONG_ID = "wrong id"
    UNREACHABLE = "unreachable"

    SLOW = "slower than a larger size"
    DOUBTFUL_ERROR = "doubtful error"
    LARGE_TENSOR = "large tensor"
    NOT_DISPATCHED = "dispatch cannot build it"
    REFUTED = "refuted"
    SHARED_SLOT = "shared slot"
    IGNORED_SPLIT = "ignored split"
    SHORT_LINE = "short line"
    UNTIDY = "untidy"

    @property
    def is_error(self) -> bool:
        """Whether the fault is an error. A table with warnings works, but perhaps not as meant."""
        return self in _ERRORS


_FIRST_WARNING = list(Fault).index(Fault.SLOW)
_ERRORS = frozenset(list(Fault)[:_FIRST_WARNING])


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault that `tune check` found, with its file and line."""

    place: str
    """The file and line, as in `gemm.csv:12`."""
    fault: Fault
    message: str

    @property
    def file(self) -> str:
        return self.place.rpartition(":")[0]

    @property
    def line(self) -> int:
        return int(self.place.rpartition(":")[2])

    @property
    def severity(self) -> str:
        return "error" if self.fault.is_error else "warning"

    def __str__(self) -> str:
        return f"{self.place}: {self.severity}: {self.fault}: {self.message}"
