"""Runs one consumer's part in tuning a shape: its search, its choice of a winner, and its outcome.

A consumer is a reader of the tuned table, such as dispatch or AITER. `race.Race` makes an `Entrant`
for each, screens (briefly times) their candidates, and times the finalists in a run-off. A winner
is compared with three kinds of reference kernel: the incumbent, which is the kernel of the table's
current row; the default, which the consumer runs without a row and whose time is the row's
baseline; and rivals, which are timed only for comparison and never become the row.

A record is one kernel's stored result for the shape, and the row is the record that the table uses.
A kernel is refuted if a record says that it gave a wrong result.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Discovering, Family, Ranked, Role, Staged
from tuner.measure import runoff
from tuner.measure.trial import Status, Verdict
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
    """One consumer's search. All entrants share one `Screening`, so no kernel is timed twice.

    Args:
        lineup: Says which kernels are eligible. A kernel `competes` if it may become the row.
        held: The shape's existing rows and records in the consumer's table.
        retime_only: True to skip the search, and only time the row against its baseline again.
    """

    def __init__(
        self,
        gpu: GpuContext,
        lineup: Lineup,
        held: Held,
        screening: Screening,
        *,
        retime_only: bool,
    ) -> None:
        self._gpu, self._lineup, self._held, self._screening = gpu, lineup, held, screening
        self._problem, self._card = lineup.problem, gpu.bench.card
        self._consumer, self._device = lineup.consumer, gpu.bench.card.device
        self._retime_only = retime_only
        self._valid_count = 0
        self._pruned: Counter[str] = Counter()
        self._baseline_fault = ""
        borrowed = (row for row in held.borrowed if lineup.runnable([row.candidate]))
        self._incumbent = held.own or next(borrowed, None)
        """The shape's current row. If this card (GPU model) has none, it is the first row of a
        similar card, or an imported row, whose kernel can run here."""
        self.incumbents = lineup.runnable([self._incumbent.candidate] if self._incumbent else [])
        """The kernel of that row, or an empty list if there is no row or its kernel cannot run."""
        self.rivals = lineup.rivals()
        self._defaults = self._runnable_defaults()
        self.default = next(self._defaults, None)
        """The baseline. After `settle_default` it is None if no default works."""

    @property
    def references(self) -> list[Candidate]:
        """The default, the incumbent and the rivals, whose times are compared with the winner's."""
        defaults = [self.default] if self.default else []
        return defaults + self.incumbents + self.rivals

    # Screening

    def contest(self, stages: Stages, nearby_winners: Sequence[Candidate]) -> Contest:
        """Returns the candidates to screen for this consumer. A MoE's stages are tuned here first.

        The contest has a pool of candidates to search for each family, and seeds, which are the
        candidates that are always timed.
        """
        lineup, settings = self._lineup, self._gpu.request.settings
        seeds = [candidate for candidate in self.references if lineup.competes(candidate)]
        if self._retime_only:
            return Contest(pools={}, max_timed=0, seeds=seeds)
        if any(isinstance(lineup.owner(c), Discovering) for c in self.incumbents):
            # PyTorch's TunableOp keeps the first kernel that it sees for a call, so the incumbent
            # has to run before `discover` starts TunableOp's search.
            self._screening.screen(self.incumbents)
        seeds += lineup.discover(self._screening.entries)
        if not lineup.space.is_narrowed:
            nearby = [c for c in nearby_winners if lineup.owner(c) in lineup.families]
            seeds += lineup.runnable(nearby)
        pools = {}
        for family in lineup.families:
            pool = self._pool(family, self._problem)
            if family.role is Role.DEFAULT:  # a library's own choice, so there is nothing to search
                seeds += [entry.candidate for entry in pool]
            elif isinstance(family, Staged):
                joined = stages.join(family, lineup.space, self._pool)
                seeds += filter(lineup.competes, joined)
            elif pool:
                pools[family] = pool
        if not lineup.space.consumer_rule:
            return Contest(pools, settings.max_timed, seeds)
        # A consumer that can run only some kernels has one budget, which its pools share equally.
        timed_per_pool = settings.max_timed_narrowed // max(1, len(pools))
        return Contest(pools, max(2, timed_per_pool), seeds)

    def settle_default(self) -> None:
        """Replaces a default that failed with the next one that works, as the consumer would."""
        while self.default and not self._screening.has_passed(self.default):
            self._baseline_fault = self._fault(self.default)
            # After a temporary fault, such as a lack of memory, the consumer would still run this
            # default, so the next default would be the wrong baseline.
            is_lasting = self._screening.verdicts[self.default].lasting
            self.default = next(self._defaults, None) if is_lasting else None
            if self.default:
                self._screening.screen([self.default])

    def _runnable_defaults(self) -> Iterator[Candidate]:
        """Yields the consumer's defaults that can run here, in the consumer's order."""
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
        request = self._gpu.request
        is_whole_shape = problem is self._problem
        limit = None if request.is_exhaustive else request.settings.pool
        ranking = family.rank(problem, self._device, self._lineup.space, limit)
        if is_whole_shape:
            self._valid_count += ranking.valid
            self._pruned += ranking.rejected
        pool = []
        for entry in ranking.entries:
            if self._consumer.why_refuses(family, problem, self._device, entry.candidate):
                continue
            if is_whole_shape and self._lineup.is_refuted(entry.candidate):
                continue
            pool.append(entry)
        return pool

    # The run-off

    def leaders(self) -> list[Candidate]:
        """Returns the consumer's finalists, with the fastest in screening first."""
        settings, timings = self._gpu.request.settings, self._screening.timings()
        eligible = (candidate for candidate in timings if self._lineup.competes(candidate))
        fastest = list(itertools.islice(eligible, settings.finalists))
        if not fastest:
            return []
        limit_us = settings.finalist_margin * timings[fastest[0]]
        return [candidate for candidate in fastest if timings[candidate] <= limit_us]

    def contenders(self, samples: Samples) -> Samples:
        """Returns the samples of the finalists that could be this consumer's row."""
        return {c: times for c, times in samples.items() if self._lineup.competes(c)}

    def choose(self, samples: Samples) -> Candidate | None:
        """Returns the winner, or None if no finalist could be this consumer's row."""
        contenders = self.contenders(samples)
        if not contenders:
            return None
        incumbent = self.incumbents[0] if self.incumbents else None
        return runoff.choose(contenders, self.default, incumbent)

    # The outcome

    @property
    def has_taken_part(self) -> bool:
        """Whether the consumer had a row, a kernel to try, or a family that failed to start."""
        tried = self._screening.verdicts
        has_fault = len(self._lineup.families) < len(self._lineup.requested_families)
        return bool(self._held.own) or has_fault or any(map(self._lineup.competes, tried))

    def outcome(self, samples: Samples, stages: Stages) -> Outcome:
        """Returns what the race changes in the consumer's table."""
        incumbent, winner = self._incumbent, self.choose(samples)
        date = dates.date_after(self._held.records)
        # If no kernel works at all, suspect the machine, and record nothing against any kernel.
        records = self._refutations(date) if samples else []
        flaw = self._flaw(incumbent) if incumbent and samples else None
        row, reason = None, ""
        # A sound row may be replaced only if it was timed beside the winner.
        if winner and incumbent and not flaw:
            reason = self._why_untimed(incumbent, samples)
        if winner is None:
            change, reason = Change.FAILED, self._why_no_winner()
            if flaw and self._held.own:  # a faulty row leaves the table even without a successor
                records.append(ruling.replaced(self._held.own, date, as_cell(flaw)))
        elif reason:  # a timing is missing, so the current row stays
            change, row = Change.UNTIMED, incumbent
        else:
            row = self._row(winner, samples, date, stages)
            change, new_records = ruling.rule(self._held, row)
            records += new_records
        entries = self._screening.entries
        # The run-off (phase `final`) only repeats candidates, so it does not add to this count.
        timed = {
            (entry.phase, entry.candidate)
            for entry in entries
            if entry.phase != "final" and entry.verdict.samples_us
        }
        failures = Counter(e.verdict.status.value for e in entries if not e.verdict.passed)
        incumbent_samples = samples.get(incumbent.candidate) if incumbent else None
        return Outcome(
            self._problem,
            self._device,
            change,
            row,
            previous=self._held.own,
            previous_us=statistics.median(incumbent_samples) if incumbent_samples else None,
            valid=self._valid_count,
            timed=len(timed),
            rejected=self._pruned + failures,
            reason=reason,
            table=self._consumer.name,
            baseline_fault="" if self.default in samples else self._why_no_baseline(),
            records=records,
            trials=entries,
        )

    def _flaw(self, row: Row) -> str | None:
        """Returns why a row is faulty, or None. A faulty row is replaced without being beaten."""
        if error := row_error(row):
            return error.text
        if cause := self._lineup.why_disqualified(row.candidate):
            return cause
        verdict = self._screening.verdicts.get(row.candidate)
        if verdict is None or verdict.passed or not verdict.lasting:
            return None
        if verdict.status in (Status.NOT_BUILT, Status.REFUSED):
            # If no kernel of this backend passed, its compiler or library is at fault, not the row.
            passed = self._screening.timings()
            if all(candidate.backend != row.candidate.backend for candidate in passed):
                return None
        return self._fault(row.candidate)

    def _why_untimed(self, incumbent: Row, samples: Samples) -> str:
        """Returns why a valid row must stay because a timing is missing, or an empty string."""
        if incumbent.candidate not in samples:
            return f"{incumbent.candidate}: {self._fault(incumbent.candidate)}"
        # An export needs the baseline, so a row without one must not replace a row that has one.
        if incumbent.baseline_us and self.default not in samples:
            return f"its baseline did not run: {self._why_no_baseline()}"
        return ""

    def _refutations(self, date: str) -> list[Row]:
        """Returns a record for each kernel that gave a wrong result."""
        records = []
        for candidate, verdict in _sorted_verdicts(self._screening):
            if verdict.status in WRONG and self._lineup.competes(candidate):
                cause = as_cell(self._fault(candidate))
                records.append(
                    self._record(candidate, date, status=RowStatus.WRONG.value, cause=cause)
                )
        return records

    def _record(self, candidate: Candidate, date: str, **cells: str) -> Row:
        """Returns a kernel's record, with `cells` added to this card's name, driver and build."""
        origin = {
            "card": self._device.card,
            "date": date,
            "driver": self._card.driver,
            "build": current_build(self._consumer, self._problem, self._card, candidate),
        }
        return Row.of(self._device, self._problem, candidate, **(origin | cells))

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
        if isinstance(family, Discovering):
            # A kernel that a library's search found is valid only for that library's version.
            cells["libraries"] = self._card.libraries
        default = self.default
        if default and default in samples:
            cells["baseline"] = f"{default.backend} {default.kernel}"
            cells["baseline_us"] = f"{times_us[default]:.3f}"
            cells["baseline_version"] = self._consumer.baseline_version(problem, self._device)
        for rival in self.rivals:
            if rival in samples and rival != self.default:
                cells[f"{rival.backend}_us"] = f"{times_us[rival]:.3f}"
        # A row's scope lists the searches that its kernel has won. `ck triton` means that it beat
        # the best kernels that were found in CK and in Triton.
        searched = set()
        if not self._retime_only:
            families = self._lineup.requested_families
            searched = scope_of(self._consumer, problem, families, self._gpu.request)
        inherited = self._inherited_scope(samples)
        cells["scope"] = " ".join(sorted(searched | inherited))
        # `cut_short` names the first fault of the machine that left this search incomplete. It is
        # not set if the old row had already won all of the same searches.
        if not searched <= inherited:
            cells["cut_short"] = as_cell(next(self._interruptions(stages), ""))
        return self._record(winner, date, **cells)

    def _inherited_scope(self, samples: Samples) -> set[str]:
        """Returns the scope of the old row, if that row is still valid and was in the run-off.

        The old row's searches count for the new winner too, because the two were timed together.
        """
        old = self._held.own
        if old is None or old.candidate not in samples or old["cut_short"] or row_error(old):
            return set()
        return set() if why_environment_changed(old, self._card) else old.scope

    def _interruptions(self, stages: Stages) -> Iterator[str]:
        """Yields each fault of the machine that kept a kernel of this search from being timed."""
        lineup = self._lineup
        for family in lineup.requested_families:
            if fault := lineup.fault(family):
                yield f"{family.title} did not run: {fault}"
        tried = _sorted_verdicts(self._screening)
        for stage_screening in stages.screenings:
            tried += _sorted_verdicts(stage_screening)
        for backend in dict.fromkeys(family.backend for family in lineup.families):
            verdicts = [verdict for candidate, verdict in tried if candidate.backend == backend]
            is_toolchain_broken = all(verdict.status is Status.NOT_BUILT for verdict in verdicts)
            for verdict in verdicts:
                if not verdict.lasting or is_toolchain_broken:
                    yield f"a {backend} kernel {_failure_text(verdict)}"

    def _fault(self, candidate: Candidate) -> str:
        """Returns why a kernel has no time: its own failure, or else its family's."""
        if verdict := self._screening.verdicts.get(candidate):
            return _failure_text(verdict)
        family = registry.family_of(self._problem, self._device, candidate)
        return self._lineup.fault(family) or "it was not timed"

    def _why_no_baseline(self) -> str:
        return self._fault(self.default) if self.default else self._baseline_fault

    def _why_no_winner(self) -> str:
        lineup = self._lineup
        for phase, candidate, verdict in self._screening.entries:
            if not verdict.passed and (phase.startswith("stage") or lineup.competes(candidate)):
                first = f"{candidate}: {_failure_text(verdict)}"
                return f"every candidate failed; the first was {first}"
        for family in lineup.requested_families:
            if fault := lineup.fault(family):
                return f"{family.title} did not run: {fault}"
        if refuted := self._held.refutations:
            return f"its kernels gave wrong results before, as {refuted[0].place} records"
        return why_no_kernel(lineup.families, self._problem, self._device, lineup.space)


def _sorted_verdicts(screening: Screening) -> list[tuple[Candidate, Verdict]]:
    """Returns the verdicts sorted by candidate, so that compile order cannot affect the table."""
    return [(candidate, screening.verdicts[candidate]) for candidate in sorted(screening.verdicts)]


def _failure_text(verdict: Verdict) -> str:
    return f"{verdict.status}: {verdict.detail}".removesuffix(": ")
