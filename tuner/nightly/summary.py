"""What a night did on one device, as sections that can be printed in any format."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.nightly.plan import Plan
from tuner.search.request import Change, Outcome
from tuner.tables.comparison import Record, Section
from tuner.tables.diff import diff


@dataclass(frozen=True)
class Summary:
    plan: Plan
    outcomes: Sequence[Outcome]
    slowdown: float

    @property
    def slower(self) -> list[Outcome]:
        """Shapes whose best kernel tonight misses the time that the table had."""
        return [
            o
            for o in self.outcomes
            if o.row and o.previous and diff([o.previous], [o.row]).regressions(self.slowdown)
        ]

    @property
    def needs_attention(self) -> bool:
        return bool(self.slower or self._with(Change.FAILED))

    def section(self) -> Section:
        """Lists what a reviewer has to know: slower, failed and replaced rows, and what is left."""
        slower, device = self.slower, self.plan.device
        changes = Counter(outcome.change.value for outcome in self.outcomes)
        counts = {"current": self.plan.current, **changes, "slower": len(slower)}
        sentence = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        records = [self._record("slower", outcome) for outcome in slower] + [
            self._record(change.value, outcome)
            for change in (Change.FAILED, Change.REPLACED, Change.LEFT)
            for outcome in self._with(change)
        ]
        title = f"{device.card} ({device.folder})"
        return Section(title, dict(counts), f"{sentence or 'no shapes'}.", records)

    def _with(self, change: Change) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.change is change]

    def _record(self, verdict: str, outcome: Outcome) -> Record:
        old, new = outcome.previous, outcome.row
        old_us, new_us = (row.time_us if row else None for row in (old, new))
        if verdict == Change.REPLACED:  # it beat the old kernel in tonight's run-off
            old_us = outcome.previous_us or old_us
        need = self.plan.needs.get(outcome.problem)
        return {
            "verdict": verdict,
            "shape": str(outcome.problem),
            "old_us": old_us,
            "new_us": new_us,
            "change": old_us and new_us and round(new_us / old_us - 1, 4),
            "kernel": str(new.candidate) if new else "",
            "why": outcome.reason or (need.value if need else ""),
        }
