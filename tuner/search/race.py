"""One shape on one GPU: screen the candidates, then run off the finalists against the incumbents.

A race holds two contests at once. One is for the row that dispatch runs, and the other for the row
that can be exported. Their finalists, the default and the rivals all meet in one run-off.
"""

import datetime
import functools
import itertools
import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.executors.isolated import DISCOVERY_DEADLINE_S
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked, Role
from tuner.kernels.space import Space
from tuner.measure import runoff
from tuner.measure.trial import NoRoomError, Status, Verdict
from tuner.ops.problem import Problem
from tuner.search import plan, strategy
from tuner.search.building import build_cells
from tuner.search.journal import TrialRecord
from tuner.search.request import Mode
from tuner.search.screening import Contest, GpuContext, OutOfTimeError, Screening
from tuner.search.strategy import Timings
from tuner.tables.policy import DISPATCHED, Challenge, Incumbents, is_dispatchable
from tuner.tables.row import Row
from tuner.tables.store import Kind

RACED_KINDS = (Kind.MEASURED, Kind.EXPORTABLE)

FINALISTS = 4
# A finalist was screened within this of the best.
FINALIST_MARGIN = 1.06
# Shared by the families, where exportable candidates have a search of their own.
MAX_EXPORTS_TIMED = 32
# For each family, where they have none.
EXPORTABLE_TRIES = 3

# The model barely tells the best ways to cut a problem into stages apart, so a glance at each picks
# the one to search. The counts are for each stage.
STAGE_PLANS = 2
TIMED_AT_A_GLANCE = 2
TIMED_IN_A_STAGE = 6

_WRONG = (Status.WRONG, Status.OUT_OF_BOUNDS)

Samples = dict[Candidate, Sequence[float]]


# A library that takes longer than this to prepare is compiling.
SLOW_PREPARATION_S = 15
# A library's own search for one shape may take this much of a budget.
DISCOVERY_BUDGET_SHARE = 0.25


@dataclass(frozen=True)
class Job:
    """What the driver sends a runner for one shape."""

    problem: Problem
    priority: int
    """Of its compiles. The lowest goes first."""
    incumbents: Mapping[Kind, Incumbents]
    neighbours_winners: Sequence[Candidate] = ()
    neighbours_timings: Mapping[Problem, Timings] = field(default_factory=dict)
    """Those that this runner has not seen yet."""
    earlier: Sequence[TrialRecord] = ()
    """The trials of an earlier race for this shape that did not end in a row."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a runner sends back. The driver decides what it changes in the tables."""

    problem: Problem
    entries: Sequence[TrialRecord]
    is_finished: bool = True
    challenges: Mapping[Kind, Challenge] = field(default_factory=dict)
    incumbents_us: Mapping[Candidate, float] = field(default_factory=dict)
    faults: Mapping[Candidate, str] = field(default_factory=dict)
    """Why an incumbent has no time."""
    rival_faults: Mapping[str, str] = field(default_factory=dict)
    timings: Mapping[Problem, Timings] = field(default_factory=dict)
    """The screening times of the shape and of its stages."""
    valid: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    reason: str = ""
    """Why the shape has no winner."""

    @property
    def has_winner(self) -> bool:
        return any(challenge.winner for challenge in self.challenges.values())


class Race:
    """Runs one `Job`, in a thread of the GPU's runner."""

    def __init__(self, gpu: GpuContext, job: Job) -> None:
        self._gpu, self._job = gpu, job
        self._problem, self._device = job.problem, gpu.bench.card.device
        self._space = gpu.request.space
        self._is_exhaustive = gpu.request.mode is Mode.EXHAUSTIVE
        self._entries = list(job.earlier)
        self._screening = Screening(gpu, job.problem, "screen", self._entries, job.priority)
        self._stages: dict[Problem, Screening] = {}
        self._valid: dict[Family[Any], int] = {}
        self._pruned: Counter[str] = Counter()

    def run(self) -> Result:
        """Raises `SharedGpuError` or `GpuLostError` if the GPU spoils the race."""
        try:
            self._selection = selection = FamilySelection(self._gpu, self._problem)
            self._incumbents = selection.eligible(self._held(*RACED_KINDS), from_table=True)
            self._rivals = selection.rivals()
            self._default = self._screen()
            return self._result(*self._finals())
        except OutOfTimeError:
            return self.unfinished()
        except NoRoomError as refusal:
            return Result(problem=self._problem, entries=[], reason=str(refusal))
        finally:
            self._screening.release()

    def unfinished(self) -> Result:
        """The trials so far, for a later run to go on from. Any thread may ask."""
        return Result(problem=self._problem, entries=self._entries.copy(), is_finished=False)

    # Screening

    def _screen(self) -> Candidate | None:
        """Returns the default: the first kernel that works, of those that run without a table."""
        space, screening, selection = self._space, self._screening, self._selection
        exportable = replace(space, exportable=True)
        tuned, export_only = selection.with_role(Role.TUNED), selection.with_role(Role.EXPORT_ONLY)
        contests = {}
        if not space.exportable:
            contests[Kind.MEASURED] = self._contest(selection.with_role(*DISPATCHED), space)
        if space.exportable or export_only or self._gpu.request.searches_exports:
            contests[Kind.EXPORTABLE] = self._contest(tuned + export_only, exportable)
        fallbacks = selection.with_role(Role.DEFAULT) if space.exportable else selection.families
        defaults = registry.default_candidates(self._problem, self._device, fallbacks, space)
        likely_default = list(itertools.islice(defaults, 1))
        seeds = [*likely_default, *self._incumbents, *selection.discover(self._entries)]
        if not space.axes and space.kernels is None:
            seeds += selection.eligible(self._job.neighbours_winners)
        for kind, contest in contests.items():
            contest.seeds[:0] = (seed for seed in seeds if selection.competes(seed, kind))
        screening.search(*contests.values())
        screening.screen([*likely_default, *self._incumbents, *self._rivals])
        if Kind.EXPORTABLE not in contests and not self._ranked(Kind.EXPORTABLE):
            pools = (self._pool(f, self._problem, exportable, EXPORTABLE_TRIES) for f in tuned)
            screening.screen(entry.candidate for pool in pools for entry in pool)
        for candidate in itertools.chain(likely_default, defaults):
            screening.screen([candidate])
            if screening.has_passed(candidate):
                return candidate
        return None

    def _contest(self, families: Sequence[Family[Any]], space: Space) -> Contest:
        pools, seeds = {}, []
        for family in families:
            pool = self._pool(family, self._problem, space)
            if family.role is Role.DEFAULT:
                seeds += [entry.candidate for entry in pool]
            elif plans := family.stage_plans(self._problem, self._device, space):
                seeds += self._join_stages(family, plans, space)
            elif pool:
                pools[family] = pool
        share = max(2, MAX_EXPORTS_TIMED // max(1, len(pools)))
        return Contest(pools, share if space.exportable else strategy.MAX_TIMED, seeds)

    def _pool(
        self, family: Family[Any], problem: Problem, space: Space, limit: int | None = None
    ) -> list[Ranked]:
        """The family's best candidates by estimate, for the shape or one of its stages."""
        limit = limit or (None if self._is_exhaustive else strategy.POOL)
        ranking = family.rank(problem, self._device, space, limit)
        if problem is self._problem and family not in self._valid:
            self._valid[family] = ranking.valid
            self._pruned += ranking.rejected
        return [
            entry
            for entry in ranking.entries
            if not space.exportable
            or plan.is_exportable(family, problem, self._device, entry.candidate)
        ]

    def _join_stages(
        self, family: Family[Any], plans: Sequence[Sequence[Problem]], space: Space
    ) -> list[Candidate]:
        """Tunes each stage alone, so that the search costs a sum and not a product."""

        def search(stage: Problem, max_timed: int) -> tuple[float, Candidate | None]:
            if stage not in self._stages:
                phase, priority = f"stage {stage}", self._job.priority
                self._stages[stage] = Screening(self._gpu, stage, phase, self._entries, priority)
            screening = self._stages[stage]
            serving = registry.families_for(stage, self._device, [family.backend])
            pools = {f: self._pool(f, stage, space) for f in serving if f.role is family.role}
            listed = {entry.candidate for pool in pools.values() for entry in pool}
            known = [candidate for candidate in screening.verdicts if candidate in listed]
            try:
                screening.search(Contest(pools, max_timed, known))
            finally:
                screening.release()
            timings = ((time_us, c) for c, time_us in screening.timings().items() if c in listed)
            return next(timings, (math.inf, None))

        plans = plans if self._is_exhaustive else plans[:STAGE_PLANS]
        times_us = {
            tuple(p): sum(search(stage, TIMED_AT_A_GLANCE)[0] for stage in p) for p in plans
        }
        working = sorted((p for p in times_us if times_us[p] < math.inf), key=times_us.__getitem__)
        joined = []
        for stages in working if self._is_exhaustive else working[:1]:
            winners = [c for _, c in (search(stage, TIMED_IN_A_STAGE) for stage in stages) if c]
            joined.append(family.join(self._problem, stages, winners))
        return joined

    # The finals

    def _finals(self) -> tuple[dict[Kind, Candidate], Samples]:
        """Each contest's winner, and the finalists' samples. A late failure starts them again."""
        screening = self._screening
        not_retried = set(self._incumbents)
        while True:
            # A row is at stake, so its kernel gets a second chance after a fault that may pass.
            failed = (c for c in not_retried if not screening.has_passed(c))
            retried = [c for c in failed if screening.verdicts[c].status not in _WRONG]
            not_retried.difference_update(retried)
            screening.screen(retried, again=True)
            leaders = {kind: found for kind in RACED_KINDS if (found := self._leaders(kind))}
            if not leaders:
                return {}, {}
            firsts = (found[0] for found in leaders.values())
            named = [self._default, *self._incumbents, *self._rivals, *firsts]
            reported = [c for c in named if c and screening.has_passed(c)]
            finalists = list(dict.fromkeys(itertools.chain(*leaders.values(), reported)))
            # Those that an earlier run screened are built and checked in this one.
            if unloaded := [c for c in finalists if c not in screening.trials]:
                screening.screen(unloaded, again=True)
                continue
            samples = self._run_off(finalists, reported)
            if len(samples) == len(finalists):
                winners = {kind: self._choose(kind, samples) for kind in leaders}
                named = [*winners.values(), *(c for c in self._incumbents if c in samples)]
                if drafts := [c for c in named if c in screening.drafts]:
                    screening.screen(drafts, again=True)
                elif all(map(self._holds_unaligned, set(winners.values()))):
                    return winners, samples

    def _leaders(self, kind: Kind) -> list[Candidate]:
        ranked = list(self._ranked(kind).items())[:FINALISTS]
        return [c for c, time_us in ranked if time_us <= FINALIST_MARGIN * ranked[0][1]]

    def _run_off(self, finalists: list[Candidate], reported: list[Candidate]) -> Samples:
        screening = self._screening
        verdicts = self._gpu.bench.run_off([screening.trials[c] for c in finalists], reported)
        for candidate, verdict in verdicts.items():
            error = screening.verdicts[candidate].error if verdict.passed else verdict.error
            screening.record("final", candidate, replace(verdict, error=error))
        return {c: verdict.samples_us for c, verdict in verdicts.items() if verdict.passed}

    def _choose(self, kind: Kind, samples: Samples) -> Candidate:
        own = {c: times for c, times in samples.items() if self._selection.competes(c, kind)}
        # A draft that only ties with a real build is not worth another compile.
        if real := {c: times for c, times in own.items() if c not in self._screening.drafts}:
            best = real[runoff.fastest(real)]
            own = real | {c: t for c, t in own.items() if runoff.beats(t, best, runoff.TIE)}
        holders = (c for c in self._held(kind, Kind.MEASURED) if c in own)
        default = self._default if kind is Kind.MEASURED else None
        return runoff.choose(own, default, next(holders, None))

    def _holds_unaligned(self, candidate: Candidate) -> bool:
        """A row also serves smaller sizes, where its tiles are ragged."""
        size = self._problem.size
        ragged = self._problem.resized(size - 1) if size > 2 and size % 2 == 0 else None
        if ragged is None or registry.objection(ragged, self._device, candidate):
            return True
        verdict = self._gpu.bench.check(replace(self._screening.trials[candidate], problem=ragged))
        self._gpu.bench.release(ragged)
        self._screening.record("unaligned", candidate, verdict)
        return verdict.passed

    # The result

    def _result(self, winners: dict[Kind, Candidate], samples: Samples) -> Result:
        served = self._job.incumbents[Kind.MEASURED].served
        if self._space.exportable and not served and winners.get(Kind.MEASURED) == self._default:
            # Nothing was searched for dispatch, so a row would only hide that the shape lacks one.
            winners.pop(Kind.MEASURED, None)
        incumbents = self._held(*RACED_KINDS)
        failures = [entry for entry in self._entries if not entry.verdict.passed]
        is_won = Kind.EXPORTABLE in winners if self._space.exportable else bool(winners)
        unready = self._selection.faults.items()
        rival_faults = {f.backend: fault for f, fault in unready if f.role is Role.RIVAL}
        rival_faults |= {c.backend: self._fault(c) for c in self._rivals if c not in samples}
        return Result(
            problem=self._problem,
            entries=self._entries,
            # Where no kernel at all works, the machine is the suspect and every row stays.
            challenges={
                kind: self._challenge(kind, winners.get(kind), samples)
                for kind in (RACED_KINDS if samples else ())
            },
            incumbents_us={c: statistics.median(samples[c]) for c in incumbents if c in samples},
            faults={c: self._fault(c) for c in incumbents if c not in samples},
            rival_faults=rival_faults,
            timings={s.problem: s.timings() for s in (self._screening, *self._stages.values())},
            valid=sum(self._valid.values()),
            rejected=self._pruned + Counter(entry.verdict.status.value for entry in failures),
            reason="" if is_won else self._why_no_winner(failures),
        )

    def _challenge(self, kind: Kind, winner: Candidate | None, samples: Samples) -> Challenge:
        rows = list(filter(None, self._job.incumbents[kind]))
        displaced = {row.candidate for row in rows if self._has_failed_by_itself(row.candidate)}
        if winner is None:
            return Challenge(None, frozenset(displaced))
        foreign = set()
        for row in rows:
            candidate = row.candidate
            if self._selection.is_disqualified(row, kind) or (
                candidate in samples
                and runoff.beats(samples[winner], samples[candidate], runoff.REPLACEMENT_GAIN)
            ):
                displaced.add(candidate)
            elif kind is Kind.MEASURED and not is_dispatchable(row):
                foreign.add(candidate)
        return Challenge(self._row(winner, samples), frozenset(displaced), frozenset(foreign))

    def _has_failed_by_itself(self, candidate: Candidate) -> bool:
        """Whether an incumbent was wrong, or failed twice through no fault of the machine."""
        verdict = self._screening.verdicts.get(candidate)
        if verdict is None or verdict.passed or not verdict.lasting:
            return False
        if verdict.status in (Status.NOT_BUILT, Status.REFUSED):
            # A broken compiler or library takes every kernel of its backend with it.
            return any(c.backend == candidate.backend for c in self._screening.timings())
        return True

    def _row(self, winner: Candidate, samples: Samples) -> Row:
        problem, card = self._problem, self._gpu.bench.card
        times_us = {candidate: statistics.median(times) for candidate, times in samples.items()}
        time_us, family = times_us[winner], registry.family_of(problem, card.device, winner)
        cells = {
            "us": f"{time_us:.3f}",
            "tflops": f"{problem.flops / time_us / 1e6:.2f}",
            "bw": f"{problem.traffic_bytes / time_us / 1e3:.2f}",
            "error": f"{self._screening.verdicts[winner].error or 0:.2g}",
            "noise": f"{runoff.noise(samples[winner]):.4f}",
            "deterministic": str(int(family.is_deterministic(problem, winner))),
            "card": card.device.card,
            "date": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "driver": card.driver,
            **build_cells(self._screening.trials[winner].builds),
        }
        if family.discovers and card.libraries:  # what it finds holds only for these versions
            cells["libraries"] = card.libraries
        if (default := self._default) and default in samples:
            cells["baseline"] = f"{default.backend} {default.kernel}"
            cells["baseline_us"] = f"{times_us[default]:.3f}"
        for rival in filter(samples.__contains__, self._rivals):
            cells[f"{rival.backend}_us"] = f"{times_us[rival]:.3f}"
        if "aiter_us" in cells:
            cells["aiter_version"] = self._gpu.aiter_version
        return Row.of(card.device, problem, winner, **cells)

    def _fault(self, candidate: Candidate) -> str:
        if verdict := self._screening.verdicts.get(candidate):
            return f"{verdict.status}: {verdict.detail}".removesuffix(": ")
        family = self._selection.owner(candidate)
        unprepared = self._selection.faults.get(family) if family else None
        return unprepared or f"this run has no {candidate.backend} family that can run it"

    def _why_no_winner(self, failures: Sequence[TrialRecord]) -> str:
        for _, candidate, verdict in failures:
            if candidate not in self._rivals:
                first = f"{candidate}: {verdict.status}: {verdict.detail}".removesuffix(": ")
                return f"every candidate failed; the first was {first}"
        for family, fault in self._selection.faults.items():
            if family.role is not Role.RIVAL:
                return f"{family.title} did not run: {fault}"
        contenders = self._selection.with_role(*DISPATCHED, Role.EXPORT_ONLY)
        if self._space.exportable:
            contenders = [family for family in contenders if family.role is not Role.DEFAULT]
        return plan.why_no_kernel(contenders, self._problem, self._device, self._space)

    def _ranked(self, kind: Kind) -> dict[Candidate, float]:
        timings = self._screening.timings().items()
        return {c: time_us for c, time_us in timings if self._selection.competes(c, kind)}

    def _held(self, *kinds: Kind) -> list[Candidate]:
        """The kernels of the tables' rows."""
        return [c for kind in kinds for c in self._job.incumbents[kind].candidates]


class FamilySelection:
    """The families of one race. Making this prepares those that need it, on the GPU.

    Raises:
        OutOfTimeError: The budget ended before they were prepared.
    """

    def __init__(self, gpu: GpuContext, problem: Problem) -> None:
        self._gpu, self._problem, self._device = gpu, problem, gpu.bench.card.device
        self._space = gpu.request.space
        self.owner = functools.cache(functools.partial(registry.find_family, problem, self._device))
        """A candidate's family, or None if it has none on this machine."""
        racing = plan.racing_families(problem, self._device, gpu.request)
        self.faults = {family: fault for family in racing if (fault := self._prepare(family))}
        """Why a family does not run."""
        self.families = [family for family in racing if family not in self.faults]
        for family, fault in self.faults.items():
            if not family.why_unavailable():  # the plan has said that
                gpu.tell(f"{family.title} did not run: {fault}")

    def with_role(self, *roles: Role) -> list[Family[Any]]:
        return [family for family in self.families if family.role in roles]

    def rivals(self) -> list[Candidate]:
        """Each rival's own choice."""
        rivals, space = [], Space(deterministic=self._space.deterministic)
        for family in self.with_role(Role.RIVAL):
            ranking = family.rank(self._problem, self._device, space, 1)
            rivals += [entry.candidate for entry in ranking.entries]
            if not ranking.entries:
                self.faults[family] = next(iter(ranking.rejected), "it has no kernel")
        return rivals

    def discover(self, entries: list[TrialRecord]) -> list[Candidate]:
        """What libraries find by their own search on the device, unless `entries` has it."""
        done = {entry.candidate.backend for entry in entries if entry.phase == "discover"}
        for backend in dict.fromkeys(f.backend for f in self.families if self._discovers(f)):
            if backend not in done:
                # The nameless entry marks the search as done, even if it found nothing.
                found = [Candidate(backend, ""), *self._search_on_device(backend)]
                entries += (TrialRecord("discover", each, Verdict(Status.PASSED)) for each in found)
        discovered = (entry.candidate for entry in entries if entry.phase == "discover")
        return self.eligible(candidate for candidate in discovered if candidate.kernel)

    def eligible(
        self, candidates: Iterable[Candidate], *, from_table: bool = False
    ) -> list[Candidate]:
        """Those that may race, of kernels that no ranking has listed.

        A table's own kernel may race even if the request leaves its backend out, unless it is
        another product's, which would have to be prepared.
        """
        return [
            candidate
            for candidate in candidates
            if (family := self.owner(candidate)) and family not in self.faults
            if family in self.families
            or (from_table and family.role in DISPATCHED and not family.why_unavailable())
            if not family.objection(self._problem, self._device, candidate)
            if self._is_deterministic_enough(family, candidate)
        ]

    def competes(self, candidate: Candidate, kind: Kind) -> bool:
        """Whether the candidate could be that table's row."""
        if (family := self.owner(candidate)) is None:
            return False
        if kind is Kind.MEASURED:
            return family.role in DISPATCHED
        return plan.is_exportable(family, self._problem, self._device, candidate)

    def is_disqualified(self, row: Row, kind: Kind) -> bool:
        """Whether the row's kernel is known not to suit its table, without a timing."""
        candidate, family = row.candidate, self.owner(row.candidate)
        if family is None:
            # If its backend is not installed here, the kernel may well be sound.
            is_installed = registry.families_for(self._problem, self._device, [candidate.backend])
            return bool(is_installed) and not row.is_imported
        if family.objection(self._problem, self._device, candidate):
            return not row.is_imported
        if not self.competes(candidate, kind):
            return kind is Kind.EXPORTABLE
        return not self._is_deterministic_enough(family, candidate)

    def _is_deterministic_enough(self, family: Family[Any], candidate: Candidate) -> bool:
        return not self._space.deterministic or family.is_deterministic(self._problem, candidate)

    def _prepare(self, family: Family[Any]) -> str | None:
        if family.role is Role.RIVAL and (fault := family.why_unavailable()):
            return fault
        if type(family).prepare is Family.prepare:
            return None
        gpu, problem = self._gpu, self._problem
        place = registry.families_for(problem, self._device, [family.backend]).index(family)
        note = f"{family.title} is building its modules, which can take many minutes."
        timer = threading.Timer(SLOW_PREPARATION_S, gpu.tell, [note])
        with gpu.bench.reserved(), gpu.preparing:
            if fault := gpu.failed_builds.get((family, problem.kind)):
                return fault
            if (started := time.monotonic()) >= gpu.request.search_deadline:
                raise OutOfTimeError
            timer.start()
            try:
                fault = gpu.bench.prepare(problem, family.backend, place)
            finally:
                timer.cancel()
            if fault and time.monotonic() - started > SLOW_PREPARATION_S:
                gpu.failed_builds[family, problem.kind] = fault
        return fault

    def _discovers(self, family: Family[Any]) -> bool:
        if not family.discovers or family.role is not Role.DEFAULT:
            return family.discovers
        # A library's other solutions are of no use where its first cannot run, or cannot win.
        space = self._space
        return not space.exportable and bool(
            family.rank(self._problem, self._device, space, 1).valid
        )

    def _search_on_device(self, backend: str) -> list[Candidate]:
        request = self._gpu.request
        limit_s = min(DISCOVERY_DEADLINE_S, DISCOVERY_BUDGET_SHARE * (request.budget_s or math.inf))
        with self._gpu.bench.reserved():
            started = time.monotonic()
            if (left_s := request.search_deadline - started) <= 0:
                raise OutOfTimeError
            found = self._gpu.bench.discover(self._problem, backend, min(limit_s, left_s))
        if not found and time.monotonic() - started >= min(limit_s, left_s):
            if left_s < limit_s:
                raise OutOfTimeError
            self._gpu.tell(f"Stopped the {backend} library's own search after {limit_s:.0f} s.")
        return found
