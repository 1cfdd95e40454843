"""Defines `Entrant`, which finds one shape's best kernel for one consumer, such as AITER.

`race.Race` tunes a shape with one `Entrant` for each consumer, and calls it in four steps:

1. `contest` lists the candidates, which the race then screens (builds, checks and briefly times).
2. `settle_default` finds a default that works. The default is what the consumer runs without a row.
3. `leaders` picks the finalists, which the race times at length in a run-off, beside `references`.
4. `outcome` turns the run-off's samples into the winner's row, and says how the table changes.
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
from tuner.search.outcome import Change, Outcome, TrialRecord
from tuner.search.ruling import ExistingRows
from tuner.search.screening import Contest, GpuContext, Screening
from tuner.search.stages import Stages
from tuner.tables import dates
from tuner.tables.row import Row, RowStatus, as_cell
from tuner.tables.trust import row_error

Samples = Mapping[Candidate, Sequence[float]]
"""The run-off's samples of each finalist, in microseconds."""

WRONG = (Status.WRONG, Status.OUT_OF_BOUNDS)
"""The statuses that refute a kernel: the table records the failure, and bars that build."""


class Entrant:
    """Runs one consumer's search for one shape.

    Args:
        gpu: The GPU that times the kernels, and the user's request.
        lineup: The kernel families that the consumer searches. `lineup.competes(c)` says whether
            a candidate may become the row, and `lineup.why_unusable(family)` why a family cannot
            run here.
        existing_rows: What the consumer's table already holds for the shape. Its `own` is the row
            of this card, and its `borrowed` has the rows of similar cards and any imported row.
        screening: The verdict (pass or failure) and the brief time of each kernel tried so far. All
            entrants of a shape share one `Screening`, so that no kernel is timed twice.
        retime_only: True to skip the search, and only time the row against the default again.
    """

    def __init__(
        self,
        gpu: GpuContext,
        lineup: Lineup,
        existing_rows: ExistingRows,
        screening: Screening,
        *,
        retime_only: bool,
    ) -> None:
        self._gpu, self._lineup, self._existing_rows, self._screening = (
            gpu,
            lineup,
            existing_rows,
            screening,
        )
        self._problem, self._card = lineup.problem, gpu.bench.card
        self._consumer, self._device = lineup.consumer, gpu.bench.card.device
        self._retime_only = retime_only
        self._valid_count = 0
        self._pruned: Counter[str] = Counter()
        self._default_fault = ""
        borrowed = (row for row in existing_rows.borrowed if lineup.runnable([row.candidate]))
        self._current_row = existing_rows.own or next(borrowed, None)
        """The card's own row, or else the first borrowed row whose kernel can run here."""
        row_kernels = [self._current_row.candidate] if self._current_row else []
        self.incumbents = lineup.runnable(row_kernels)
        """A list of the current row's kernel. It is empty if there is none, or it cannot run."""
        self.rivals = lineup.rivals()
        """The kernels that are timed only for comparison, and never become the row."""
        self._untried_defaults = self._runnable_defaults()
        self.default = next(self._untried_defaults, None)
        """The kernel whose time becomes the row's baseline, or None if no default works."""

    @property
    def references(self) -> list[Candidate]:
        """The default, the incumbent and the rivals, whose times are compared with the winner's."""
        defaults = [self.default] if self.default else []
        return defaults + self.incumbents + self.rivals

    # Screening

    def contest(self, stages: Stages, nearby_winners: Sequence[Candidate]) -> Contest:
        """Returns the candidates to screen for this consumer.

        A contest has seeds, which are always timed, and a pool of candidates for each family, from
        which the search times at most `max_timed`.

        Args:
            stages: Tunes the two GEMMs of a MoE layer separately, which happens during this call.
            nearby_winners: The kernels that the tables have for similar shapes.
        """
        lineup, settings = self._lineup, self._gpu.request.settings
        seeds = [candidate for candidate in self.references if lineup.competes(candidate)]
        if self._retime_only:
            return Contest(pools={}, max_timed=0, seeds=seeds)
        seeds += self._library_search_winners()
        # Other shapes' winners may lie outside the tiles or kernels that the user has asked for.
        if not lineup.space.is_narrowed:
            in_searched_families = [
                c for c in nearby_winners if lineup.family_of(c) in lineup.families
            ]
            seeds += lineup.runnable(in_searched_families)
        pools = {}
        for family in lineup.families:
            pool = self._pool(family, self._problem)
            if family.role is Role.DEFAULT:  # a library's own choice, so there is nothing to search
                seeds += [entry.candidate for entry in pool]
            elif isinstance(family, Staged):
                # Each of these MoE candidates joins the fastest kernels of the layer's two GEMMs.
                whole_layers = stages.join(family, lineup.space, self._pool)
                seeds += filter(lineup.competes, whole_layers)
            elif pool:
                pools[family] = pool
        can_run_every_kernel = not lineup.space.consumer_rule
        if can_run_every_kernel:
            return Contest(pools, max_timed=settings.max_timed, seeds=seeds)
        # A consumer that can run only some kernels has one budget, which its pools share equally.
        timed_per_pool = settings.max_timed_narrowed // max(1, len(pools))
        return Contest(pools, max_timed=max(2, timed_per_pool), seeds=seeds)

    def settle_default(self) -> None:
        """Replaces a default that failed with the next one that works, as the consumer would."""
        while self.default and not self._screening.has_passed(self.default):
            self._default_fault = self._why_untimed(self.default)
            if not self._screening.verdicts[self.default].lasting:
                # The machine was at fault, as when memory runs out. The consumer would still run
                # this default, so the next default would be the wrong baseline.
                self.default = None
                return
            self.default = next(self._untried_defaults, None)
            if self.default:
                self._screening.screen([self.default])

    def _library_search_winners(self) -> list[Candidate]:
        """Has libraries such as hipBLASLt run their own search, and returns what they find."""
        incumbent_families = map(self._lineup.family_of, self.incumbents)
        if any(isinstance(family, Discovering) for family in incumbent_families):
            # The incumbent was itself found by a library's search. PyTorch's TunableOp keeps the
            # first kernel that it sees for a call, so the incumbent must run before a new search.
            self._screening.screen(self.incumbents)
        return self._lineup.discover(self._screening.entries)

    def _runnable_defaults(self) -> Iterator[Candidate]:
        """Yields the consumer's defaults that can run here, in the consumer's order."""
        lineup, is_deterministic = self._lineup, self._lineup.space.deterministic
        defaults = self._consumer.defaults(
            self._problem, self._device, deterministic=is_deterministic
        )
        for candidate in defaults:
            family = registry.family_of(self._problem, self._device, candidate)
            if fault := lineup.why_unusable(family):
                self._default_fault = self._default_fault or fault
            elif not lineup.is_refuted(candidate):
                yield candidate

    def _pool(self, family: Family[Any], problem: Problem) -> list[Ranked]:
        """Returns the family's best candidates by estimated time, of those the consumer accepts.

        `problem` is the whole shape, or one GEMM of a MoE layer. For the whole shape, this also
        counts the valid and the pruned candidates, which the outcome reports.
        """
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
        """Whether the consumer had a row, a family that could not run, or a kernel to try."""
        lineup = self._lineup
        has_failed_family = len(lineup.families) < len(lineup.requested_families)
        if self._existing_rows.own or has_failed_family:
            return True
        return any(lineup.competes(candidate) for candidate in self._screening.verdicts)

    def outcome(self, samples: Samples, stages: Stages) -> Outcome:
        """Returns how the consumer's table changes, the records to add, and the search's counts.

        The result is one of three: no kernel won, the current row stays because a time is missing,
        or the winner gets a row.
        """
        current_row, winner = self._current_row, self.choose(samples)
        date = dates.date_after(self._existing_rows.records)
        # If no kernel works at all, suspect the machine, and record nothing against any kernel.
        records = self._wrong_result_records(date) if samples else []
        row_fault = self._why_faulty(current_row) if current_row and samples else None
        row, reason = None, ""
        if winner and current_row and not row_fault:
            reason = self._why_row_must_stay(current_row, samples)
        if winner is None:
            change, reason = Change.FAILED, self._why_no_winner()
            if (
                row_fault and self._existing_rows.own
            ):  # a faulty row leaves even without a successor
                records.append(ruling.replaced(self._existing_rows.own, date, as_cell(row_fault)))
        elif reason:
            change, row = Change.UNTIMED, current_row
        else:
            row = self._winning_row(winner, samples, date, stages)
            # `ruling.records_for_winner` compares the new row with the old: added, replaced,
            # refreshed or kept.
            change, new_records = ruling.records_for_winner(self._existing_rows, row)
            records += new_records
        trials = self._screening.entries
        failures = Counter(t.verdict.status.value for t in trials if not t.verdict.passed)
        current_samples = samples.get(current_row.candidate) if current_row else None
        return Outcome(
            self._problem,
            self._device,
            change,
            row,
            previous=self._existing_rows.own,
            previous_us=statistics.median(current_samples) if current_samples else None,
            valid=self._valid_count,
            timed=_count_timed(trials),
            rejected=self._pruned + failures,
            reason=reason,
            table=self._consumer.name,
            baseline_fault="" if self.default in samples else self._why_no_baseline(),
            records=records,
            trials=trials,
        )

    def _why_faulty(self, row: Row) -> str | None:
        """Returns why a row is faulty, or None. A faulty row is replaced without being beaten."""
        if error := row_error(row):  # its stored time is implausible, or its error is too large
            return error.text
        if cause := self._lineup.why_disqualified(row.candidate):
            return cause
        verdict = self._screening.verdicts.get(row.candidate)
        # A failure counts against the row only if it is `lasting`: a retry would fail again.
        if verdict is None or verdict.passed or not verdict.lasting:
            return None
        if verdict.status in (Status.NOT_BUILT, Status.REFUSED):
            # If no kernel of this backend passed, its compiler or library is at fault, not the row.
            working_backends = {candidate.backend for candidate in self._screening.timings()}
            if row.candidate.backend not in working_backends:
                return None
        return self._why_untimed(row.candidate)

    def _why_row_must_stay(self, row: Row, samples: Samples) -> str:
        """Returns which missing time keeps the winner from replacing a sound row, or "" if none."""
        # The winner has not beaten the row unless both were timed in the same run-off.
        if row.candidate not in samples:
            return f"{row.candidate}: {self._why_untimed(row.candidate)}"
        # An export needs the baseline, so a row without one must not replace a row that has one.
        if row.baseline_us and self.default not in samples:
            return f"its baseline did not run: {self._why_no_baseline()}"
        return ""

    def _wrong_result_records(self, date: str) -> list[Row]:
        """Returns a record for each of the consumer's kernels that gave a wrong result."""
        records = []
        for candidate, verdict in _sorted_verdicts(self._screening):
            if verdict.status in WRONG and self._lineup.competes(candidate):
                cause = as_cell(self._why_untimed(candidate))
                records.append(
                    self._record(candidate, date, status=RowStatus.WRONG.value, cause=cause)
                )
        return records

    def _record(self, candidate: Candidate, date: str, **cells: str) -> Row:
        """Returns a kernel's record, with `cells` and the card, date, driver and build."""
        origin = {
            "card": self._device.card,
            "date": date,
            "driver": self._card.driver,
            "build": current_build(self._consumer, self._problem, self._card, candidate),
        }
        return Row.of(self._device, self._problem, candidate, **(origin | cells))

    def _winning_row(self, winner: Candidate, samples: Samples, date: str, stages: Stages) -> Row:
        """Returns the winner's row, with its time, the references' times and the search's scope."""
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
        cells |= self._scope_cells(samples, stages)
        return self._record(winner, date, **cells)

    def _scope_cells(self, samples: Samples, stages: Stages) -> dict[str, str]:
        """Returns the cells that say how thorough the search behind the winner's row was.

        `scope` lists the searches that the kernel has won: `ck triton` means that it beat the best
        kernels found in CK and in Triton. `cut_short` names the first fault of the machine that
        left this search incomplete.
        """
        searched = set()
        if not self._retime_only:
            families = self._lineup.requested_families
            searched = scope_of(self._consumer, self._problem, families, self._gpu.request)
        inherited = self._inherited_scope(samples)
        cells = {"scope": " ".join(sorted(searched | inherited))}
        # A fault does not matter if the old row had already won all of the same searches.
        if not searched <= inherited:
            cells["cut_short"] = as_cell(next(self._machine_faults(stages), ""))
        return cells

    def _inherited_scope(self, samples: Samples) -> set[str]:
        """Returns the scope of the old row, if that row is still valid and was in the run-off.

        The old row's searches count for the new winner too, because the two were timed together.
        """
        old = self._existing_rows.own
        if old is None or old.candidate not in samples or old["cut_short"] or row_error(old):
            return set()
        return set() if why_environment_changed(old, self._card) else old.scope

    def _machine_faults(self, stages: Stages) -> Iterator[str]:
        """Yields each fault of the machine that kept a kernel of this search from being timed.

        These are a family that cannot run, a failure that a retry might not repeat, and a backend
        of which no kernel compiled.
        """
        lineup = self._lineup
        for family in lineup.requested_families:
            if fault := lineup.why_unusable(family):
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

    def _why_untimed(self, candidate: Candidate) -> str:
        """Returns why a kernel has no time: its own failure, or else its family's."""
        if verdict := self._screening.verdicts.get(candidate):
            return _failure_text(verdict)
        family = registry.family_of(self._problem, self._device, candidate)
        return self._lineup.why_unusable(family) or "it was not timed"

    def _why_no_baseline(self) -> str:
        """Returns why the consumer's default has no time."""
        return self._why_untimed(self.default) if self.default else self._default_fault

    def _why_no_winner(self) -> str:
        """Returns the most specific known reason why the shape gets no row."""
        lineup = self._lineup
        for phase, candidate, verdict in self._screening.entries:
            is_moe_stage = phase.startswith("stage")
            if not verdict.passed and (is_moe_stage or lineup.competes(candidate)):
                first = f"{candidate}: {_failure_text(verdict)}"
                return f"every candidate failed; the first was {first}"
        for family in lineup.requested_families:
            if fault := lineup.why_unusable(family):
                return f"{family.title} did not run: {fault}"
        if refuted := self._existing_rows.refutations:
            return f"its kernels gave wrong results before, as {refuted[0].place} records"
        return why_no_kernel(lineup.families, self._problem, self._device, lineup.space)


def _count_timed(trials: Sequence[TrialRecord]) -> int:
    """Counts the timed candidates. The run-off (phase `final`) only repeats some, and adds none."""
    timed = {(t.phase, t.candidate) for t in trials if t.phase != "final" and t.verdict.samples_us}
    return len(timed)


def _sorted_verdicts(screening: Screening) -> list[tuple[Candidate, Verdict]]:
    """Returns the verdicts sorted by candidate, so that compile order cannot affect the table."""
    return [(candidate, screening.verdicts[candidate]) for candidate in sorted(screening.verdicts)]


def _failure_text(verdict: Verdict) -> str:
    return f"{verdict.status}: {verdict.detail}".removesuffix(": ")
