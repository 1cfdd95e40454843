"""Defines `Answer`, in which every consumer's lookup says which kernel serves a shape."""

from collections.abc import Iterable
from dataclasses import dataclass

from tuner.errors import Reason
from tuner.kernels.candidate import Candidate
from tuner.tables.row import Row
from tuner.tables.series import Series
from tuner.values import StrEnum

REFUTED = "refuted"
"""This `Reason.code` means that the kernel gave a wrong result."""
SLOWER_THAN_DEFAULT = "slower than the default"
"""This `Reason.code` means that a borrowed row would work, but may not beat the default."""


class Tier(StrEnum):
    """How a kernel came to serve a shape."""

    EXACT = "exact"
    PADDED = "padded"
    SHIPPED = "shipped"
    BORROWED = "borrowed"
    PREDICTED = "predicted"
    DEFAULT = "default"

    @property
    def is_measured(self) -> bool:
        """Whether a row was timed for this size or its bucket. Any other tier is a miss."""
        return self in (Tier.EXACT, Tier.PADDED, Tier.SHIPPED)

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Tier.EXACT: "a measured row for this size",
    Tier.PADDED: "the measured row of the next tuned size",
    Tier.SHIPPED: "a row that the library ships",
    Tier.BORROWED: "a neighbouring row that should beat the default; this size is still a miss",
    Tier.PREDICTED: "a row that was never timed; dispatch checks it before use",
    Tier.DEFAULT: "no row serves this shape",
}


@dataclass(frozen=True)
class Answer:
    """One kernel that a lookup considers. The first answer without a `reason` serves the call."""

    tier: Tier
    candidate: Candidate
    row: Row | None = None
    reason: Reason | None = None
    """Why the lookup passes over this kernel."""
    is_settled: bool = False
    """Whether the row is skipped, and tuning the shape again would not give a usable one."""


def first_usable(answers: Iterable[Answer]) -> tuple[Answer | None, list[Answer]]:
    """Returns the answer that serves the call, if any, and the answers that came before it."""
    passed_over: list[Answer] = []
    for answer in answers:
        if not answer.reason:
            return answer, passed_over
        passed_over.append(answer)
    return None, passed_over


def why_refuted(series: Series, row: Row, size: int) -> Reason | None:
    """Returns the reason for passing over a row whose kernel was wrong at this size."""
    if wrong := series.refutation(row, size):
        return Reason(REFUTED, f"its kernel gave a wrong result, as {wrong.place} records")
    return None
