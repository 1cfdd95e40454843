"""Runs one consumer's part of a race: its search, its choice of a winner, and its outcome."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Discovering, Family, Ranked, Role, Staged
from tuner.measure import runoff
from tuner.measure.trial import Status
from tuner.ops.problem import Problem
from tuner.search import ruling
from tuner.search.building import build_cells
from tuner.search.families import scope_of, why_no_kernel
from tuner.search.freshness import current_build, why_environment_changed
from tuner.search.lineup import Lineup
from tuner.search.outcome import Change, Outcome
from tuner.search.ruling import Held
from tuner.search.screening import Contest, GpuContext, Screening
from tuner.search.stages import Stages
from tuner.tables import dates
from tuner.tables.row import Row, RowStatus, as_cell
from tuner.tables.trust import row_error

Samples = Mapping[Candidate, Sequence[float]]
"""The run-off's samples of each finalist, in microseconds."""

WRONG = (Status.WRONG, Status.OUT_OF_BOUNDS)


class Entrant:
    """A consumer in a race. All entrants share one `Screening`, so no kernel is timed twice.

    Args:
        searches: False to skip the search, and only time the row against its baseline again.
    """

    def __init__(
        self, gpu: GpuContext, lineup: Lineup, held: Held, screening: Screening, *, searches: bool
    ) -> None:
        self._gpu, self._lineup, self._held, self._screening = gpu, lineup, held, screening
        self._problem, self._card = lineup.problem, gpu.bench.card
        self._consumer, self._device = lineup.consumer, gpu.bench.card.device
        self._searches = searches
        self._valid = 0
        self._pruned: Counter[str] = Counter()
        self._baseline_fault = ""
        borrowed = (row for row in held.borrowed if lineup.runnable([row.candidate]))
        self._incumbent = held.own or next(borrowed, None)
        """The row that serves the shape today."""
        self.incumbents = lineup.runnable([self._incumbent.candidate] if self._incumbent else [])
        """That row's kernel, if it can race."""
        self.rivals = lineup.rivals()
        self._defaults = self._runnable_defaults()
        self.default = next(self._defaults, None)
        """The baseline. After `settle_default` it is None if no default works."""

    @property
    def reported(self) -> list[Candidate]:
        """The kernels whose times are needed beside the winner's."""
        return [*filter(None, [self.default]), *self.incumbents, *self.rivals]

    # Screening

    def contest(self, stages: Stages, nearby_winners: Sequence[Candidate]) -> Contest:
        """Returns what screening should do for this consumer, after tuning any stages.

        The pools are the candidates to search among, and the seeds are timed in any case.
        """
        lineup, settings = self._lineup, self._gpu.request.settings
        seeds = [candidate for candidate in self.reported if lineup.competes(candidate)]
        if not self._searches:
            return Contest({}, 0, seeds)
        if any(isinstance(self._lineup.owner(c), Discovering) for c in self.incumbents):
            # TunableOp keeps the first solution that it sees for a call, so the current row's
            # solution has to run before the search.
            self._screening.screen(self.incumbents)
        seeds += lineup.discover(self._screening.entries)
        if not lineup.space.is_narrowed:
            nearby = lineup.runnable(
                c for c in nearby_winners if lineup.owner(c) in lineup.families
            )
            seeds += nearby
        pools = {}
        for family in lineup.families:
            pool = self._pool(family, self._problem)
            if family.role is Role.DEFAULT:
                seeds += [entry.candidate for entry in pool]
            elif isinstance(family, Staged):
                joined = stages.join(family, lineup.space, self._pool)
                seeds += filter(lineup.competes, joined)
            elif pool:
                pools[family] = pool
        if not lineup.space.consumer_rule:
            return Contest(pools, settings.max_timed, seeds)
        return Contest(pools, max(2, settings.max_timed_narrowed // max(1, len(pools))), seeds)

    def settle_default(self) -> None:
        """Moves on to the first default that works, as the consumer itself would."""
        while self.default and not self._screening.has_passed(self.default):
            self._baseline_fault = self._fault(self.default)
            # After a fault of the machine, the next default would be the wrong baseline.
            is_lasting = self._screening.verdicts[self.default].lasting
            self.default = next(self._defaults, None) if is_lasting else None
            self._screening.screen(filter(None, [self.default]))

    def _runnable_defaults(self) -> Iterator[Candidate]:
        lineup, is_deterministic = self._lineup, self._lineup.space.deterministic
        defaults = self._consumer.defaults(
            self._problem, self._device, deterministic=is_deterministic
        )
        for candidate in defaults:
            if fault := lineup.fault(registry.family_of(self._problem, self._device, candidate)):
                self._baseline_fault = self._baseline_fault or fault
            elif not lineup.is_refuted(candidate):
                yield candidate

    def _pool(self, family: Family[Any], problem: Problem) -> list[Ranked]:
        """Returns the family's best candidates by estimate, for the shape or one of its stages."""
        request, is_whole = self._gpu.request, problem is self._problem
        limit = None if request.is_exhaustive else request.settings.pool
        ranking = family.rank(problem, self._device, self._lineup.space, limit)
        if is_whole:
            self._valid += ranking.valid
            self._pruned += ranking.rejected
        return [
            entry
            for entry in ranking.entries
            if not self._consumer.why_refuses(family, problem, self._device, entry.candidate)
            if not (is_whole and self._lineup.is_refuted(entry.candidate))
        ]

    # The run-off

    def leaders(self) -> list[Candidate]:
        """Returns the consumer's finalists, with the fastest in screening first."""
        settings, timings = self._gpu.request.settings, self._screening.timings()
        ranked = list(itertools.islice(filter(self._lineup.competes, timings), settings.finalists))
        return [c for c in ranked if timings[c] <= settings.finalist_margin * timings[ranked[0]]]

    def contenders(self, samples: Samples) -> Samples:
        """Returns the samples of the finalists that could be this consumer's row."""
        return {c: times for c, times in samples.items() if self._lineup.competes(c)}

    def choose(self, samples: Samples) -> Candidate | None:
        """Returns the winner, if any finalist could be this consumer's row."""
        if not (contenders := self.contenders(samples)):
            return None
        return runoff.choose(contenders, self.default, next(iter(self.incumbents), None))

    # The outcome

    @property
    def has_taken_part(self) -> bool:
        """Whether the consumer had a row, a kernel to try, or a family that failed to start."""
        tried = self._screening.verdicts
        has_fault = len(self._lineup.families) < len(self._lineup.asked)
        return bool(self._held.own) or has_fault or any(map(self._lineup.competes, tried))

    def outcome(self, samples: Samples, stages: Stages) -> Outcome:
        """Returns what the race changes in the consumer's table."""
        incumbent, winner = self._incumbent, self.choose(samples)
        date = dates.date_after(self._held.records)
        # If no kernel works at all, suspect the machine, and record nothing against any kernel.
        records = self._refutations(date) if samples else []
        flaw = self._flaw(incumbent) if incumbent and samples else None
        row, reason = None, ""
        if winner is None:
            change, reason = Change.FAILED, self._why_no_winner()
            if flaw and self._held.own:
                records.append(ruling.replaced(self._held.own, date, as_cell(flaw)))
        elif incumbent and not flaw and (reason := self._why_untimed(incumbent, samples)):
            change, row = Change.UNTIMED, incumbent
        else:
            row = self._row(winner, samples, date, stages)
            change, changes = ruling.rule(self._held, row)
            records += changes
        entries = self._screening.entries
        timed = {e[:2] for e in entries if e.phase != "final" and e.verdict.samples_us}
        failures = Counter(e.verdict.status.value for e in entries if not e.verdict.passed)
        previous = samples.get(incumbent.candidate) if incumbent else None
        return Outcome(
            self._problem,
            self._device,
            change,
            row,
            previous=self._held.own,
            previous_us=statistics.median(previous) if previous else None,
            valid=self._valid,
            timed=len(timed),
            rejected=self._pruned + failures,
            reason=reason,
            table=self._consumer.name,
            baseline_fault="" if self.default in samples else self._why_no_baseline(),
            records=records,
            trials=entries,
        )

    def _flaw(self, row: Row) -> str | None:
        """Returns why a row is faulty, if it is. Such a row is replaced without being beaten."""
        if error := row_error(row):
            return error.text
        if cause := self._lineup.why_disqualified(row.candidate):
            return cause
        verdict = self._screening.verdicts.get(row.candidate)
        if verdict is None or verdict.passed or not verdict.lasting:
            return None
        if verdict.status in (Status.NOT_BUILT, Status.REFUSED):
            # If the backend's other kernels failed too, blame its compiler or library.
            passed = self._screening.timings()
            if all(candidate.backend != row.candidate.backend for candidate in passed):
                return None
        return self._fault(row.candidate)

    def _why_untimed(self, incumbent: Row, samples: Samples) -> str:
        """Returns why the winner cannot take the place of a sound row, or an empty string."""
        if incumbent.candidate not in samples:
            return f"{incumbent.candidate}: {self._fault(incumbent.candidate)}"
        # An export needs the baseline, so a row without one must not replace a row that has one.
        if incumbent.baseline_us and self.default not in samples:
            return f"its baseline did not run: {self._why_no_baseline()}"
        return ""

    def _refutations(self, date: str) -> list[Row]:
        """Returns a record for each kernel that gave a wrong result."""
        return [
            self._record(
                candidate, date, status=RowStatus.WRONG.value, cause=as_cell(self._fault(candidate))
            )
            for candidate, verdict in sorted(self._screening.verdicts.items(), key=lambda v: v[0])
            if verdict.status in WRONG
            if self._lineup.competes(candidate)
        ]

    def _record(self, candidate: Candidate, date: str, **cells: str) -> Row:
        build = current_build(self._consumer, self._problem, self._card, candidate)
        origin = {"card": self._device.card, "date": date, "driver": self._card.driver}
        return Row.of(self._device, self._problem, candidate, **origin | {"build": build} | cells)

    def _row(self, winner: Candidate, samples: Samples, date: str, stages: Stages) -> Row:
        """Returns the winner's row, with its times and the conditions of this race."""
        problem, screening = self._problem, self._screening
        times_us = {candidate: statistics.median(times) for candidate, times in samples.items()}
        time_us, family = times_us[winner], registry.family_of(problem, self._device, winner)
        cells = {
            "us": f"{time_us:.3f}",
            "tflops": f"{problem.flops / time_us / 1e6:.2f}",
            "bw": f"{problem.traffic_bytes / time_us / 1e3:.2f}",
            "error": f"{screening.verdicts[winner].error or 0:.2g}",
            "noise": f"{runoff.noise(samples[winner]):.4f}",
            "deterministic": str(int(family.is_deterministic(problem, winner))),
            **build_cells(screening.trials[winner].builds),
        }
        if isinstance(family, Discovering):  # what a library finds holds only for its versions
            cells["libraries"] = self._card.libraries
        if (default := self.default) and default in samples:
            cells["baseline"] = f"{default.backend} {default.kernel}"
            cells["baseline_us"] = f"{times_us[default]:.3f}"
            cells["baseline_version"] = self._consumer.baseline_version(problem, self._device)
        for rival in self.rivals:
            if rival in samples and rival != self.default:
                cells[f"{rival.backend}_us"] = f"{times_us[rival]:.3f}"
        searched = set()
        if self._searches:
            searched = scope_of(self._consumer, problem, self._lineup.asked, self._gpu.request)
        inherited = self._inherited_scope(samples)
        cells["scope"] = " ".join(sorted(searched | inherited))
        if not searched <= inherited:
            cells["cut_short"] = as_cell(next(self._interruptions(stages), ""))
        return self._record(winner, date, **cells)

    def _inherited_scope(self, samples: Samples) -> set[str]:
        """Returns the searches that the old row had won.

        They count for the new winner too, because it was timed against the old row.
        """
        own = self._held.own
        if own is None or own.candidate not in samples or own["cut_short"] or row_error(own):
            return set()
        return set() if why_environment_changed(own, self._card) else own.scope

    def _interruptions(self, stages: Stages) -> Iterator[str]:
        """Yields each fault of the machine that kept a kernel of this search from being timed."""
        lineup = self._lineup
        for family in lineup.asked:
            if fault := lineup.fault(family):
                yield f"{family.title} did not run: {fault}"
        for backend in dict.fromkeys(family.backend for family in lineup.families):
            verdicts = [
                verdict
                for screening in (self._screening, *stages.screenings)
                for candidate, verdict in sorted(screening.verdicts.items(), key=lambda v: v[0])
                if candidate.backend == backend
            ]
            is_toolchain_broken = all(verdict.status is Status.NOT_BUILT for verdict in verdicts)
            for verdict in verdicts:
                if not verdict.lasting or is_toolchain_broken:
                    yield f"a {backend} kernel {verdict.status}: {verdict.detail}".removesuffix(
                        ": "
                    )

    def _fault(self, candidate: Candidate) -> str:
        if verdict := self._screening.verdicts.get(candidate):
            return f"{verdict.status}: {verdict.detail}".removesuffix(": ")
        family = registry.family_of(self._problem, self._device, candidate)
        return self._lineup.fault(family) or "it was not timed"

    def _why_no_baseline(self) -> str:
        return self._fault(self.default) if self.default else self._baseline_fault

    def _why_no_winner(self) -> str:
        lineup = self._lineup
        for phase, candidate, verdict in self._screening.entries:
            if not verdict.passed and (phase.startswith("stage") or lineup.competes(candidate)):
                first = f"{candidate}: {verdict.status}: {verdict.detail}".removesuffix(": ")
                return f"every candidate failed; the first was {first}"
        for family in lineup.asked:
            if fault := lineup.fault(family):
                return f"{family.title} did not run: {fault}"
        if refuted := self._held.refutations:
            return f"its kernels gave wrong results before, as {refuted[0].place} records"
        return why_no_kernel(lineup.families, self._problem, self._device, lineup.space)
