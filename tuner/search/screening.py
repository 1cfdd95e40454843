"""Builds, checks and briefly times one problem's candidates, and remembers how each fared."""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tuner.build.builder import Builder
from tuner.build.recipe import Failure
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Bench, Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.search import strategy
from tuner.search.building import as_built, order_builds
from tuner.search.experience import Experience
from tuner.search.journal import Entry

SAMPLES = 3
# A first sample this much slower than the best so far is the last.
HOPELESS = 1.2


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


class Screening:
    def __init__(self, track: Track, problem: Problem, priority: float) -> None:
        self.problem = problem
        self.entries: list[Entry] = []
        self.tried: dict[Candidate, float | None] = {}
        self.passed: dict[Candidate, tuple[Trial, float]] = {}
        """Each with its error."""
        self._track = track
        self._priority = priority

    def search(
        self, pools: strategy.Pools, max_timed: int, seeds: Sequence[Candidate] = ()
    ) -> None:
        """Screens the seeds, and what the strategy proposes until it is content."""
        track = self._track
        proposer: strategy.Strategy = (
            strategy.Exhaustive(pools)
            if track.exhaustive
            else strategy.Guided(self.problem, pools, track.experience, max_timed)
        )
        batch = [*seeds, *proposer.propose(self.tried)]
        while batch:
            self.screen(batch)
            track.experience.learn(self.problem, {c: t for c, t in self.tried.items() if t})
            batch = proposer.propose(self.tried)

    def screen(self, candidates: Iterable[Candidate]) -> None:
        track = self._track
        wanted = [(self.problem, c) for c in dict.fromkeys(candidates) if c not in self.tried]
        if wanted and time.monotonic() >= track.deadline:
            raise OutOfTimeError
        orders = order_builds(track.builder, track.bench.card.device, wanted, self._priority)
        for order, built in as_built(orders, track.deadline):
            if isinstance(built, Failure):
                verdict = Verdict(Status.NOT_BUILT, detail=built.message)
            else:
                with track.turn:
                    verdict = self._check_and_time(built)
            self.note("screen", order.candidate, verdict)
            time_us = statistics.median(verdict.samples_us) if verdict.passed else None
            self.tried[order.candidate] = time_us
        if any(candidate not in self.tried for _, candidate in wanted):
            raise OutOfTimeError

    def note(self, phase: str, candidate: Candidate, verdict: Verdict) -> None:
        self.entries.append(Entry(phase, candidate, verdict))
        if not verdict.passed:
            self.passed.pop(candidate, None)

    def ranked(self) -> list[tuple[float, Candidate]]:
        """Those that still pass, fastest first."""
        return sorted(
            (time_us, c) for c, time_us in self.tried.items() if time_us and c in self.passed
        )

    def release(self) -> None:
        with self._track.turn:
            self._track.bench.release(self.problem)

    def _check_and_time(self, trial: Trial) -> Verdict:
        bench = self._track.bench
        if not (checked := bench.check(trial)).passed:
            return checked
        if not (first := bench.sample(trial, 1)).passed:
            return first
        samples = first.samples_us
        if samples[0] < HOPELESS * min(filter(None, self.tried.values()), default=samples[0]):
            if not (more := bench.sample(trial, SAMPLES - 1)).passed:
                return more
            samples += more.samples_us
        self.passed[trial.candidate] = trial, checked.error or 0
        return replace(checked, samples_us=samples)


def count_faults(entries: Iterable[Entry]) -> Counter[str]:
    return Counter(entry.verdict.status.value for entry in entries if not entry.verdict.passed)
