"""Summarises what a tuning run did on one device, for `tune nightly` and the HTML report.

`Summary.section` gives a titled table for printing. It counts the shapes by result, and has a line
for each shape that a person should look at, such as one that failed or got slower.
"""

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

# A row counts as slower if its time grew by over 5%, which exceeds the noise between two runs.
DEFAULT_SLOWDOWN = 0.05


@dataclass(frozen=True)
class Summary:
    """Holds what a run did on one device, and picks out the results that need attention."""

    device: Device
    outcomes: Sequence[Outcome]
    """The result for each shape and table. `row` is the new winner, and `previous` the old row."""
    slowdown: float = DEFAULT_SLOWDOWN
    """The share by which a row's time must grow to count as slower."""
    current: int = 0
    """How many shapes were not timed, because their rows were up to date."""
    needs: Mapping[tuple[Problem, str], Need] = field(default_factory=dict)
    """Why each shape was timed, by the shape and the name of its table."""

    @functools.cached_property
    def slower(self) -> list[Outcome]:
        """The outcomes whose winner is now slower than the time that the table had recorded."""
        from tuner.tabletools.diff import diff  # imported late, because it loads pandas

        slower = []
        comparable = (outcome for outcome in self.outcomes if outcome.row and outcome.previous)
        for outcomes in grouped(comparable, lambda outcome: outcome.table).values():
            old_rows = [outcome.previous for outcome in outcomes if outcome.previous]
            new_rows = [outcome.row for outcome in outcomes if outcome.row]
            comparison = diff(old_rows, new_rows, self.slowdown)  # a DataFrame, by shape
            slower_shapes = set(comparison.new_problem[comparison.regressed])
            for outcome in outcomes:
                if outcome.row and outcome.row.problem in slower_shapes:
                    slower.append(outcome)
        return slower

    @property
    def needs_attention(self) -> bool:
        return bool(self.slower or self._cut_short or self._outcomes_with(Change.FAILED))

    @property
    def _cut_short(self) -> list[Outcome]:
        """The outcomes in which a fault, such as a broken compiler, left candidates untimed."""
        return [outcome for outcome in self.outcomes if outcome.is_cut_short]

    def section(self) -> Section:
        """Counts the outcomes, and lists the shapes to look at, with the slower ones first."""
        slower = self.slower
        changes = Counter(outcome.change.value for outcome in self.outcomes)
        counts = {"current": self.current, **changes, "slower": len(slower)}
        if self._cut_short:
            counts["cut short"] = len(self._cut_short)
        sentence = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        lines = [self._line("slower", outcome) for outcome in slower]
        lines += [self._line("cut short", outcome) for outcome in self._cut_short]
        for outcome in self.outcomes:
            for wrong in outcome.refutations:  # the kernels that gave a wrong result
                wrong_kernel = {"kernel": str(wrong.candidate), "why": wrong["cause"]}
                lines.append(self._line("wrong", outcome) | wrong_kernel)
        # With `UNTIMED`, the old row or its baseline was not timed. With `LEFT`, time ran out.
        for change in (Change.FAILED, Change.UNTIMED, Change.REPLACED, Change.LEFT):
            lines += [self._line(change.value, outcome) for outcome in self._outcomes_with(change)]
        title = f"{self.device.card} ({self.device.folder})"
        return Section(title, dict(counts), f"{sentence or 'no shapes'}.", lines)

    def _outcomes_with(self, change: Change) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.change is change]

    def _line(self, verdict: str, outcome: Outcome) -> Record:
        """Returns one line of the section. `verdict` is its label, such as `slower`."""
        old, new = outcome.previous, outcome.row
        old_us = old.time_us if old else None
        new_us = new.time_us if new else None
        if verdict == Change.REPLACED:
            # Prefer the old kernel's time from this run, which is the time that the winner beat.
            old_us = outcome.previous_us or old_us
        why_cut_short = new["cut_short"] if new else ""
        need = self.needs.get((outcome.problem, outcome.table))
        why_timed = need.value if need else ""
        return {
            "verdict": verdict,
            "shape": str(outcome.problem),
            "table": "" if outcome.table == DISPATCH else outcome.table,
            "old_us": old_us,
            "new_us": new_us,
            "change": round(new_us / old_us - 1, 4) if old_us and new_us else None,
            "kernel": str(new.candidate) if new else "",
            "why": outcome.reason or why_cut_short or why_timed,
        }
