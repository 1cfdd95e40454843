"""One shape on one GPU: build, check and screen candidates, then run off the finalists."""

import itertools
import statistics
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.backends import registry
from tuner.backends.candidate import Candidate
from tuner.backends.default import default_candidates
from tuner.backends.family import Family, Role
from tuner.backends.space import Space
from tuner.build.builder import Builder
from tuner.build.recipe import Failure
from tuner.measure.trial import Bench, Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.search import runoff, strategy
from tuner.search.building import as_built, order_builds
from tuner.search.experience import Experience
from tuner.search.journal import Entry

SCREEN_SAMPLES = 3
# Against the best so far: one sample this slow ends a screening; a finalist is within the other.
HOPELESS = 1.2
IN_REACH = 1.06
FINALISTS = 4
STAGE_PLANS = 2
EXPORTABLE_TRIES = 3


class OutOfTimeError(Exception):
    """The budget ended before the shape had a winner."""


@dataclass(frozen=True, eq=False)
class Track:
    """A GPU and what races on it need. Several share one, so that it works during compiles."""

    bench: Bench
    builder: Builder
    experience: Experience
    exhaustive: bool
    deadline: float
    turn: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Finish:
    """A finalist's fresh samples."""

    trial: Trial
    error: float
    samples_us: Sequence[float]

    @property
    def time_us(self) -> float:
        return statistics.median(self.samples_us)


@dataclass(frozen=True)
class Result:
    winner: Finish | None
    default: Finish | None = None
    incumbent: Finish | None = None
    exportable: Finish | None = None
    rivals: Sequence[Finish] = ()


class Race:
    def __init__(
        self,
        track: Track,
        problem: Problem,
        families: Sequence[Family[Any]],
        space: Space,
        priority: float,
    ) -> None:
        self.entries: list[Entry] = []
        self.rejected: Counter[str] = Counter()
        self.valid = 0
        self._track = track
        self._device = track.bench.card.device
        self._problem = problem
        self._families = families
        self._space = space
        self._priority = priority
        self._tried: dict[Candidate, float | None] = {}
        self._passed: dict[Candidate, tuple[Trial, float]] = {}
        self._rivals: list[Candidate] = []

    def run(self, incumbents: Sequence[Candidate | None] = (None, None)) -> Result:
        """`incumbents` are the kernels of the table's row and of the exportable one."""
        try:
            holders = [c if c and self._is_allowed(c) else None for c in incumbents]
            default = self._search([candidate for candidate in holders if candidate])
            return self._finals(default, *holders)
        finally:
            with self._track.turn:
                self._track.bench.release(self._problem)

    def best_stage(self) -> tuple[float, Candidate] | None:
        """For a stage: a close second would do as well, so there is no run-off."""
        try:
            self._search([], with_default=False)
        finally:
            with self._track.turn:
                self._track.bench.release(self._problem)
        return min(((t, c) for c, t in self._tried.items() if t), default=None)

    def first_fault(self) -> str:
        faults = (entry for entry in self.entries if not entry.verdict.passed)
        return next((f". First: {e.candidate}: {e.verdict.detail}" for e in faults), "")

    def _search(self, seeds: list[Candidate], *, with_default: bool = True) -> Candidate | None:
        """Screens until the strategy is content, and returns the default that works."""
        track, problem = self._track, self._problem
        most_timed = strategy.MOST_TIMED if with_default else strategy.MOST_TIMED_FOR_A_STAGE
        pools: dict[Family[Any], Any] = {}
        for family in self._families:
            limit = None if track.exhaustive else strategy.POOL
            ranking = family.rank(problem, self._device, self._space, limit)
            self.valid += ranking.valid
            self.rejected += ranking.rejected
            if plans := family.stage_plans(problem, self._device, self._space):
                seeds += self._tune_stages(family, plans)
            elif family.role is Role.TUNED:
                pools[family] = ranking.entries
            else:
                listed = [entry.candidate for entry in ranking.entries]
                seeds += listed + (self._discover(family) if listed else [])
                self._rivals += listed if family.role is Role.RIVAL else []
        if self._space == Space(deterministic=self._space.deterministic):
            seeds += filter(self._is_in_race, track.experience.neighbours_winners(problem))
        defaults = default_candidates(
            problem, self._device, self._families if with_default else [], self._space
        )
        first_default = list(itertools.islice(defaults, 1))
        search = (
            strategy.Exhaustive(pools)
            if track.exhaustive
            else strategy.Guided(problem, pools, track.experience, most_timed)
        )
        batch = first_default + seeds + search.propose({})
        while batch and time.monotonic() < track.deadline:
            self._screen(batch)
            track.experience.learn(problem, {c: t for c, t in self._tried.items() if t})
            batch = search.propose(self._tried)
        self._screen(self._exportable_leaders())
        if time.monotonic() >= track.deadline:
            raise OutOfTimeError
        for candidate in itertools.chain(first_default, defaults):
            self._screen([candidate])
            if candidate in self._passed:
                return candidate
        return None

    def _tune_stages(
        self, family: Family[Any], plans: list[tuple[Problem, ...]]
    ) -> list[Candidate]:
        joined = []
        for plan in plans if self._track.exhaustive else plans[:STAGE_PLANS]:
            winners = []
            for stage in plan:
                families = registry.families_for(stage, self._device, [family.backend])
                race = Race(self._track, stage, families, self._space, self._priority)
                winners.append(race.best_stage())
                self.entries += [e._replace(phase=f"stage {stage}") for e in race.entries]
                self.rejected += Counter(
                    e.verdict.status.value for e in race.entries if not e.verdict.passed
                )
            if all(winners):
                joined.append(family.join(self._problem, plan, [w[1] for w in winners if w]))
        return joined

    def _discover(self, family: Family[Any]) -> list[Candidate]:
        if not family.discovers:
            return []
        with self._track.turn:
            return self._track.bench.discover(self._problem, family.backend)

    def _exportable_leaders(self) -> list[Candidate]:
        """So that there is always a kernel to export, whichever backend wins."""
        if any(map(self._is_exportable, self._passed)):
            return []
        space = replace(self._space, exportable=True)
        tuned = (family for family in self._families if family.role is Role.TUNED)
        rankings = (f.rank(self._problem, self._device, space, EXPORTABLE_TRIES) for f in tuned)
        return [entry.candidate for ranking in rankings for entry in ranking.entries]

    def _screen(self, candidates: Sequence[Candidate]) -> None:
        wanted = [(self._problem, c) for c in dict.fromkeys(candidates) if c not in self._tried]
        orders = order_builds(self._track.builder, self._device, wanted, self._priority)
        for order, built in as_built(orders, self._track.deadline):
            if isinstance(built, Failure):
                verdict = Verdict(Status.NOT_BUILT, detail=built.message)
            else:
                with self._track.turn:
                    verdict = self._check_and_time(built)
            self._note("screen", order.candidate, verdict)
            self._tried[order.candidate] = (
                statistics.median(verdict.samples_us) if verdict.passed else None
            )

    def _check_and_time(self, trial: Trial) -> Verdict:
        bench = self._track.bench
        if not (checked := bench.check(trial)).passed:
            return checked
        if not (first := bench.sample(trial, 1)).passed:
            return first
        samples = first.samples_us
        if samples[0] < HOPELESS * min(filter(None, self._tried.values()), default=samples[0]):
            if not (more := bench.sample(trial, SCREEN_SAMPLES - 1)).passed:
                return more
            samples += more.samples_us
        self._passed[trial.candidate] = trial, checked.error or 0
        return replace(checked, samples_us=samples)

    def _finals(
        self, default: Candidate | None, incumbent: Candidate | None, exported: Candidate | None
    ) -> Result:
        while ranked := sorted(self._passed.keys() - self._rivals, key=self._screened_us):
            reach = IN_REACH * self._screened_us(ranked[0])
            exportable = list(filter(self._is_exportable, ranked))
            reported = [default, incumbent, exported, *self._rivals, *exportable[:1]]
            leaders = [c for c in ranked[:FINALISTS] if self._screened_us(c) <= reach]
            samples = self._run_off(leaders, [c for c in reported if c in self._passed])
            ours = {c: times for c, times in samples.items() if c not in self._rivals}
            for_export = {c: times for c, times in ours.items() if c in exportable}
            if not ours:
                continue
            winner = runoff.choose(ours, default, incumbent)
            export = runoff.choose(for_export, None, exported) if for_export else None
            if all(self._holds_unaligned(c) for c in {winner, export} if c):
                finishes: dict[Candidate | None, Finish] = {
                    c: Finish(*self._passed[c], times) for c, times in samples.items()
                }
                return Result(
                    winner=finishes[winner],
                    default=finishes.get(default),
                    incumbent=finishes.get(incumbent),
                    exportable=finishes.get(export),
                    rivals=[finishes[c] for c in self._rivals if c in finishes],
                )
        return Result(None)

    def _run_off(
        self, leaders: list[Candidate], reported: list[Candidate]
    ) -> dict[Candidate, list[float]]:
        def sample(candidate: Candidate) -> float | None:
            verdict = self._track.bench.sample(self._passed[candidate][0], 1)
            if not verdict.passed:
                self._note("final", candidate, verdict)
            return verdict.samples_us[0] if verdict.passed else None

        with self._track.turn:
            samples = runoff.run_off(list(dict.fromkeys(leaders + reported)), sample, reported)
        for candidate, times in samples.items():
            error = self._passed[candidate][1]
            self._note("final", candidate, Verdict(Status.PASSED, error, samples_us=tuple(times)))
        return samples

    def _holds_unaligned(self, candidate: Candidate) -> bool:
        """A row also serves smaller sizes, where its tiles are ragged."""
        size = self._problem.size
        ragged = self._problem.resized(size - 1) if size > 2 and size % 2 == 0 else None
        if ragged is None or registry.objection(ragged, self._device, candidate):
            return True
        with self._track.turn:
            verdict = self._track.bench.check(replace(self._passed[candidate][0], problem=ragged))
            self._track.bench.release(ragged)
        self._note("unaligned", candidate, verdict)
        return verdict.passed

    def _note(self, phase: str, candidate: Candidate, verdict: Verdict) -> None:
        self.entries.append(Entry(phase, candidate, verdict))
        if not verdict.passed:
            self.rejected[verdict.status.value] += 1
            self._passed.pop(candidate, None)

    def _screened_us(self, candidate: Candidate) -> float:
        return self._tried[candidate] or float("inf")

    def _family(self, candidate: Candidate) -> Family[Any]:
        return registry.family_of(self._problem, self._device, candidate)

    def _is_exportable(self, candidate: Candidate) -> bool:
        return self._family(candidate).is_exportable(self._problem, candidate)

    def _is_allowed(self, candidate: Candidate) -> bool:
        return not registry.objection(self._problem, self._device, candidate) and (
            not self._space.deterministic
            or self._family(candidate).is_deterministic(self._problem, candidate)
        )

    def _is_in_race(self, candidate: Candidate) -> bool:
        return self._is_allowed(candidate) and self._family(candidate) in self._families
