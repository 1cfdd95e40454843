"""Defines `Answer`, the result type of every table lookup.

A consumer (a program that reads tables, such as dispatch or AITER) looks a shape up by yielding one
`Answer` for each kernel that it would try, best first. An answer with a `reason` is skipped, and
the first answer without a `reason` is the kernel that runs. Dispatch launches that kernel, and
`tune lookup` also prints the skipped answers.
"""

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
"""This `Reason.code` means that another size's kernel is not expected to beat the default."""


class Tier(StrEnum):
    """Says where an answer's kernel comes from. `_MEANINGS` below describes each value."""

    EXACT = "exact"
    PADDED = "padded"
    SHIPPED = "shipped"
    BORROWED = "borrowed"
    PREDICTED = "predicted"
    DEFAULT = "default"

    @property
    def is_measured(self) -> bool:
        """Whether a row was timed at this size, or at the size to which the consumer pads it.

        Any other tier is a miss, which means that the shape still needs tuning.
        """
        return self in (Tier.EXACT, Tier.PADDED, Tier.SHIPPED)

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Tier.EXACT: "a measured row for this size",
    Tier.PADDED: "the measured row that this size rounds to",
    Tier.SHIPPED: "a row that the library ships",
    Tier.BORROWED: "a neighbouring row that should beat the default; this size is still a miss",
    Tier.PREDICTED: "a row that was never timed; dispatch checks it before use",
    Tier.DEFAULT: "no row serves this shape",
}


@dataclass(frozen=True)
class Answer:
    """One kernel that a lookup considers, with the table row that names the kernel, if any."""

    tier: Tier
    candidate: Candidate
    row: Row | None = None
    reason: Reason | None = None
    """Why the lookup skips this kernel. It is None if the kernel is usable."""
    is_settled: bool = False
    """True for a skipped row that tuning again cannot fix.

    An example is a row that is not exported because it was timed and did not beat AITER's kernel.
    """


def first_usable(answers: Iterable[Answer]) -> tuple[Answer | None, list[Answer]]:
    """Returns the first answer without a `reason`, or None, and the answers skipped before it."""
    passed_over: list[Answer] = []
    for answer in answers:
        if not answer.reason:
            return answer, passed_over
        passed_over.append(answer)
    return None, passed_over


def why_refuted(series: Series, row: Row, size: int) -> Reason | None:
    """Returns the reason to skip `row` if its kernel is on record as wrong at this size."""
    if refutation := series.refutation(row, size):
        return Reason(REFUTED, f"its kernel gave a wrong result, as {refutation.place} records")
    return None
