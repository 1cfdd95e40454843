"""What a run did on one device, as sections that can be printed in any format."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tuner.devices import Device
from tuner.ops.problem import Problem
from tuner.search.request import Outcome
from tuner.tables.policy import Change, Need
from tuner.tables.row import TAG
from tuner.tabletools.sections import Record, Section

# Above the few percent by which two nights differ anyway.
DEFAULT_SLOWDOWN = 0.05


@dataclass(frozen=True)
class Summary:
    """One device's outcomes, beside the rows that the run left alone."""

    device: Device
    outcomes: Sequence[Outcome]
    slowdown: float = DEFAULT_SLOWDOWN
    current: int = 0
    """Rows that were left alone."""
    needs: Mapping[Problem, Need] = field(default_factory=dict)

    @functools.cached_property
    def slower(self) -> list[Outcome]:
        """Shapes whose best kernel now misses the time that the table had."""
        from tuner.tabletools.diff import diff  # pandas, which a run does without

        # A spare row may stand where the main one did.
        untagged = (
            [row.with_cells({TAG: ""}) for row in (o.previous, o.row)]
            for o in self.outcomes
            if o.row and o.previous
        )
        pairs = list(untagged)
        frame = diff([old for old, _ in pairs], [new for _, new in pairs], self.slowdown)
        slower = {row.problem for row in frame.new_row[frame.regressed]}
        return [o for o in self.outcomes if o.row and o.row.problem in slower]

    @property
    def needs_attention(self) -> bool:
        return bool(self.slower or self._with(Change.FAILED))

    def section(self) -> Section:
        """Lists what a reviewer has to know: slower, failed and replaced rows, and what is left."""
        slower = self.slower
        changes = Counter(outcome.change.value for outcome in self.outcomes)
        counts = {"current": self.current, **changes, "slower": len(slower)}
        sentence = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        records = [self._record("slower", outcome) for outcome in slower] + [
            self._record(change.value, outcome)
            for change in (Change.FAILED, Change.UNTIMED, Change.REPLACED, Change.LEFT)
            for outcome in self._with(change)
        ]
        title = f"{self.device.card} ({self.device.folder})"
        return Section(title, dict(counts), f"{sentence or 'no shapes'}.", records)

    def _with(self, change: Change) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.change is change]

    def _record(self, verdict: str, outcome: Outcome) -> Record:
        old, new = outcome.previous, outcome.row
        old_us, new_us = (row.time_us if row else None for row in (old, new))
        if verdict == Change.REPLACED:  # it beat the old kernel in the run-off
            old_us = outcome.previous_us or old_us
        need = self.needs.get(outcome.problem)
        return {
            "verdict": verdict,
            "shape": str(outcome.problem),
            "old_us": old_us,
            "new_us": new_us,
            "change": old_us and new_us and round(new_us / old_us - 1, 4),
            "kernel": str(new.candidate) if new else "",
            "why": outcome.reason or (need.value if need else ""),
        }
