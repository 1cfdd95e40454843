"""Summarises what a run did on one device, as a section that can be printed in any format."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.search.freshness import Need
from tuner.search.outcome import Change, Outcome
from tuner.tables.layout import DISPATCH
from tuner.tabletools.sections import Record, Section

# A row counts as slower above this share, which exceeds the usual noise between two nights.
DEFAULT_SLOWDOWN = 0.05


@dataclass(frozen=True)
class Summary:
    """One device's outcomes, beside the rows that the run left alone."""

    device: Device
    outcomes: Sequence[Outcome]
    slowdown: float = DEFAULT_SLOWDOWN
    current: int = 0
    """How many shapes were left alone."""
    needs: Mapping[tuple[Problem, str], Need] = field(default_factory=dict)

    @functools.cached_property
    def slower(self) -> list[Outcome]:
        """The outcomes whose winner is now slower than the time that the table had recorded."""
        from tuner.tabletools.diff import diff  # imported late, because it loads pandas

        slower = []
        both = (outcome for outcome in self.outcomes if outcome.row and outcome.previous)
        for outcomes in grouped(both, lambda outcome: outcome.table).values():
            old = [outcome.previous for outcome in outcomes if outcome.previous]
            frame = diff(old, [outcome.row for outcome in outcomes if outcome.row], self.slowdown)
            regressed = set(frame.new_problem[frame.regressed])
            slower += [o for o in outcomes if o.row and o.row.problem in regressed]
        return slower

    @property
    def needs_attention(self) -> bool:
        return bool(self.slower or self._cut_short or self._with(Change.FAILED))

    @property
    def _cut_short(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.is_cut_short]

    def section(self) -> Section:
        """Lists what a reviewer has to know: slower, failed and replaced rows, and what is left."""
        slower = self.slower
        changes = Counter(outcome.change.value for outcome in self.outcomes)
        counts = {"current": self.current, **changes, "slower": len(slower)}
        if self._cut_short:
            counts["cut short"] = len(self._cut_short)
        sentence = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        records = [self._record("slower", outcome) for outcome in slower]
        records += [self._record("cut short", outcome) for outcome in self._cut_short]
        records += [
            self._record("wrong", outcome) | {"kernel": str(wrong.candidate), "why": wrong["cause"]}
            for outcome in self.outcomes
            for wrong in outcome.refutations
        ]
        records += [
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
        need = self.needs.get((outcome.problem, outcome.table))
        return {
            "verdict": verdict,
            "shape": str(outcome.problem),
            "table": "" if outcome.table == DISPATCH else outcome.table,
            "old_us": old_us,
            "new_us": new_us,
            "change": old_us and new_us and round(new_us / old_us - 1, 4),
            "kernel": str(new.candidate) if new else "",
            "why": outcome.reason or (new and new["cut_short"]) or (need.value if need else ""),
        }
