"""What changed between two sets of rows on the same device."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.tables.policy import best_rows, card_name, trusted_us
from tuner.tables.row import Row
from tuner.values import StrEnum

MIN_NOISE = 0.02
"""Two runs of one kernel differ by about this much, however steady each was."""


class Verdict(StrEnum):
    SLOWER = "slower"
    BROKEN = "broken"
    """The old row could be believed; the new one has a bad time or a large error."""
    FASTER = "faster"
    REMOVED = "removed"
    ADDED = "added"
    WITHIN_NOISE = "within noise"
    NOT_COMPARED = "not compared"
    """One side has no usable time, or the two were timed on different cards."""


@dataclass(frozen=True, slots=True)
class Difference:
    verdict: Verdict
    old: Row | None
    new: Row | None
    speedup: float | None = None
    """Old time over new time."""

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row
        return row

    @property
    def kernel_changed(self) -> bool:
        return bool(self.old and self.new and self.old.candidate != self.new.candidate)


@dataclass(frozen=True)
class Diff:
    differences: list[Difference]
    """One for every device and shape of either side, in the tables' order."""

    @property
    def counts(self) -> dict[Verdict, int]:
        found = Counter(difference.verdict for difference in self.differences)
        return {verdict: found[verdict] for verdict in Verdict}

    @property
    def geomean_speedup(self) -> float | None:
        return geomean(d.speedup for d in self.differences if d.speedup)

    def regressions(self, share: float) -> list[Difference]:
        """Broken rows, and those slower by more than `share` (0.03 for 3%) and their own noise."""
        return [difference for difference in self.differences if _regressed(difference, share)]


def diff(old: Iterable[Row], new: Iterable[Row]) -> Diff:
    """Rows meet only within one device. Of several rows for a shape, the one that merge keeps."""
    before, after = best_rows(old), best_rows(new)
    return Diff([_compare(before.get(key), after.get(key)) for key in sorted(before | after)])


def geomean(ratios: Iterable[float]) -> float | None:
    logs = list(map(math.log, ratios))
    return math.exp(math.fsum(logs) / len(logs)) if logs else None


def _compare(old: Row | None, new: Row | None) -> Difference:
    if old is None or new is None:
        return Difference(Verdict.REMOVED if old else Verdict.ADDED, old, new)
    old_us, new_us = trusted_us(old), trusted_us(new)
    if old_us and not new_us and new["us"]:
        return Difference(Verdict.BROKEN, old, new)
    cards = old["card"], new["card"]
    if old_us is None or new_us is None or (all(cards) and len({*map(card_name, cards)}) > 1):
        return Difference(Verdict.NOT_COMPARED, old, new)
    speedup = old_us / new_us
    change = round(max(speedup, 1 / speedup) - 1, 9)
    if change <= MIN_NOISE or change <= _noise(old, new):
        return Difference(Verdict.WITHIN_NOISE, old, new, speedup)
    return Difference(Verdict.FASTER if speedup > 1 else Verdict.SLOWER, old, new, speedup)


def _regressed(difference: Difference, share: float) -> bool:
    old, new, speedup = difference.old, difference.new, difference.speedup
    if old and new and speedup:
        loss = round(1 / speedup - 1, 9)
        return loss > share and loss > _noise(old, new)
    return difference.verdict is Verdict.BROKEN


def _noise(old: Row, new: Row) -> float:
    recorded = (row.number("noise") or 0 for row in (old, new))
    return math.hypot(*(share for share in recorded if 0 < share < 1))
