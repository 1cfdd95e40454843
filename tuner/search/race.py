"""One shape on one GPU: gather and screen the field, then run off the finalists."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked, Role
from tuner.kernels.registry import default_candidates
from tuner.kernels.space import Space
from tuner.measure import runoff
from tuner.measure.trial import Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.search import strategy
from tuner.search.journal import Entry
from tuner.search.screening import Screening, Track, count_faults
from tuner.search.stages import tune_stages

FINALISTS = 4
# A finalist was screened within this of the best.
IN_REACH = 1.06
EXPORTABLE_TRIES = 3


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
        self.valid = 0
        self._pruned: Counter[str] = Counter()
        self._track = track
        self._device = track.bench.card.device
        self._problem = problem
        self._families = families
        self._space = space
        self._priority = priority
        self._screening = Screening(track, problem, priority)
        self._rivals: list[Candidate] = []

    @property
    def entries(self) -> list[Entry]:
        return self._screening.entries

    @property
    def rejected(self) -> Counter[str]:
        return self._pruned + count_faults(self.entries)

    def first_fault(self) -> str:
        faults = (entry for entry in self.entries if not entry.verdict.passed)
        return next((f". First: {e.candidate}: {e.verdict.detail}" for e in faults), "")

    def run(self, incumbents: Sequence[Candidate | None] = (None, None)) -> Result:
        """`incumbents` are the kernels of the table's row and of the exportable one."""
        holders = [c if c and self._is_allowed(c) else None for c in incumbents]
        defaults = default_candidates(self._problem, self._device, self._families, self._space)
        likely_default = list(itertools.islice(defaults, 1))
        try:
            pools, seeds = self._gather()
            seeds = [*likely_default, *filter(None, holders), *seeds]
            self._screening.search(pools, strategy.MAX_TIMED, seeds)
            self._screening.screen(self._exportable_leaders())
            default = next(filter(self._works, itertools.chain(likely_default, defaults)), None)
            return self._finals(default, *holders)
        finally:
            self._screening.release()

    def _gather(self) -> tuple[strategy.Pools, list[Candidate]]:
        """What the strategy may choose from, and what is timed in any case."""
        track, problem, space = self._track, self._problem, self._space
        pools: dict[Family[Any], list[Ranked]] = {}
        seeds: list[Candidate] = []
        for family in self._families:
            ranking = family.rank(
                problem, self._device, space, None if track.exhaustive else strategy.POOL
            )
            self.valid += ranking.valid
            self._pruned += ranking.rejected
            if family.role is not Role.TUNED:
                listed = [entry.candidate for entry in ranking.entries]
                seeds += listed + (self._discover(family) if listed else [])
                self._rivals += listed if family.role is Role.RIVAL else []
            elif plans := family.stage_plans(problem, self._device, space):
                joined, entries = tune_stages(track, problem, family, plans, space, self._priority)
                seeds += joined
                self.entries.extend(entries)
            else:
                pools[family] = ranking.entries
        if not space.axes and space.kernels is None:
            seeds += filter(self._is_in_race, track.experience.neighbours_winners(problem))
        return pools, seeds

    def _discover(self, family: Family[Any]) -> list[Candidate]:
        if not family.discovers:
            return []
        with self._track.turn:
            found = self._track.bench.discover(self._problem, family.backend)
        return list(filter(self._is_allowed, found))

    def _exportable_leaders(self) -> list[Candidate]:
        """So that there is always a kernel to export, whichever backend wins."""
        if any(map(self._is_exportable, self._screening.passed)):
            return []
        space = replace(self._space, exportable=True)
        tuned = (family for family in self._families if family.role is Role.TUNED)
        rankings = (f.rank(self._problem, self._device, space, EXPORTABLE_TRIES) for f in tuned)
        return [entry.candidate for ranking in rankings for entry in ranking.entries]

    def _works(self, candidate: Candidate) -> bool:
        self._screening.screen([candidate])
        return candidate in self._screening.passed

    def _finals(
        self, default: Candidate | None, incumbent: Candidate | None, exported: Candidate | None
    ) -> Result:
        """Runs again without a winner that fails late."""
        while ranked := [(t, c) for t, c in self._screening.ranked() if c not in self._rivals]:
            leaders = [c for time_us, c in ranked[:FINALISTS] if time_us <= IN_REACH * ranked[0][0]]
            best_export = next((c for _, c in ranked if self._is_exportable(c)), None)
            reported = [default, incumbent, exported, best_export, *self._rivals]
            finishes = self._run_off(leaders, [c for c in reported if c in self._screening.passed])
            ours = {c: f.samples_us for c, f in finishes.items() if c and c not in self._rivals}
            if not ours:
                continue
            winner = runoff.choose(ours, default, incumbent)
            for_export = {c: samples for c, samples in ours.items() if self._is_exportable(c)}
            export = runoff.choose(for_export, None, exported) if for_export else None
            if all(self._holds_unaligned(c) for c in {winner, export} if c):
                rivals = [finishes[c] for c in self._rivals if c in finishes]
                held = finishes.get(default), finishes.get(incumbent)
                return Result(finishes[winner], *held, finishes.get(export), rivals)
        return Result(None)

    def _run_off(
        self, leaders: list[Candidate], reported: list[Candidate]
    ) -> dict[Candidate | None, Finish]:
        passed, note = self._screening.passed, self._screening.note

        def sample(candidate: Candidate) -> float | None:
            verdict = self._track.bench.sample(passed[candidate][0], 1)
            if not verdict.passed:
                note("final", candidate, verdict)
            return verdict.samples_us[0] if verdict.passed else None

        with self._track.turn:
            samples = runoff.run_off(list(dict.fromkeys(leaders + reported)), sample, reported)
        for candidate, times in samples.items():
            note("final", candidate, Verdict(Status.PASSED, passed[candidate][1], "", tuple(times)))
        return {
            candidate: Finish(*passed[candidate], times) for candidate, times in samples.items()
        }

    def _holds_unaligned(self, candidate: Candidate) -> bool:
        """A row also serves smaller sizes, where its tiles are ragged."""
        size = self._problem.size
        ragged = self._problem.resized(size - 1) if size > 2 and size % 2 == 0 else None
        if ragged is None or registry.objection(ragged, self._device, candidate):
            return True
        trial, _ = self._screening.passed[candidate]
        with self._track.turn:
            verdict = self._track.bench.check(replace(trial, problem=ragged))
            self._track.bench.release(ragged)
        self._screening.note("unaligned", candidate, verdict)
        return verdict.passed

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
