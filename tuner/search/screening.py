"""Runs the first phase of a race, which builds, checks and briefly times the best candidates."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tuner.build.recipe import Failure
from tuner.executors.isolated import IsolatedBench
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.search import strategy
from tuner.search.building import BuildQueue, as_built, order_builds
from tuner.search.history import Lessons
from tuner.search.outcome import TrialRecord
from tuner.search.request import Request


class OutOfTimeError(Exception):
    """The budget ended before the shape had a winner."""


@dataclass(eq=False)
class GpuContext:
    """Holds the state that one GPU's races share.

    Several races run at once, so that the GPU stays busy while some of them wait for compiles.
    """

    bench: IsolatedBench
    builds: BuildQueue
    request: Request
    tell: Callable[[str], None]
    """Sends the driver a note for the user."""
    preparing: threading.Lock = field(default_factory=threading.Lock)
    """A lock that is held while a library builds its modules."""
    failed_builds: dict[object, str] = field(default_factory=dict)
    """The errors of library builds that failed slowly, and are therefore not tried again."""


@dataclass
class Contest:
    """Candidates that are searched for one winner."""

    pools: strategy.Pools
    """The candidates that a strategy chooses from."""
    max_timed: int
    """How many candidates may be timed for each pool."""
    seeds: list[Candidate] = field(default_factory=list)
    """The candidates that are timed in any case."""


class Screening:
    """Screens the candidates of one shape or stage, and keeps their verdicts.

    Args:
        phase: What the journal calls these trials.
        entries: The race's log, which this adds to. Any entries of `phase` that it already has
            come from an interrupted run, and their candidates are not screened again.
        priority: The place of its compiles in the queue. The lowest goes first.
        lessons: The timings of the other shapes that the search learns from.
    """

    def __init__(
        self,
        gpu: GpuContext,
        problem: Problem,
        phase: str,
        entries: list[TrialRecord],
        priority: float,
        lessons: Lessons,
    ) -> None:
        self.problem, self._lessons = problem, lessons
        self.verdicts: dict[Candidate, Verdict] = {}
        """Each candidate's screening, or the failure that came later."""
        self.trials: dict[Candidate, Trial] = {}
        """The trials of the candidates that were built in this process."""
        self.entries = entries
        self._gpu, self._phase, self._priority = gpu, phase, priority
        self._times: dict[Candidate, float | None] = {}
        self._contenders: list[set[Candidate]] = []
        for entry in entries:
            if entry.phase == phase:
                self._learn(entry.candidate, entry.verdict)
        self._inherited = set(self._times)

    def of_stage(self, stage: Problem) -> "Screening":
        """Returns a new screening for one of this shape's stages, with the same log."""
        phase = f"stage {stage}"
        return Screening(self._gpu, stage, phase, self.entries, self._priority, self._lessons)

    def search(self, *contests: Contest) -> None:
        """Screens each contest's seeds, and then its strategy's proposals until there are none.

        The contests advance together, so that their compiles overlap.
        """
        searches = list(map(self._start, contests))
        self._contenders = [search.contenders for search in searches]
        batch = [seed for contest in contests for seed in contest.seeds]
        while batch := batch + [c for search in searches for c in search.propose(self._times)]:
            self.screen(batch)
            batch = []

    def screen(self, candidates: Iterable[Candidate], *, again: bool = False) -> None:
        """Builds, checks and times the candidates that are new, or all if they are wanted `again`.

        A second screening follows if the machine was at fault, as when a worker is killed.

        Raises:
            OutOfTimeError: The budget ended first.
        """
        gpu = self._gpu
        wanted = [c for c in dict.fromkeys(candidates) if again or c not in self.verdicts]
        if not wanted:
            return
        deadline = gpu.request.deadline if again else gpu.request.search_deadline
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        pairs = [(self.problem, candidate) for candidate in wanted]
        pending = order_builds(gpu.builds, gpu.bench.card.device, pairs, self._priority)
        second_tries = []
        for each, built in as_built(pending, deadline):
            wanted.remove(each.candidate)
            if isinstance(built, Failure):
                verdict = Verdict(Status.NOT_BUILT, detail=built.message, lasting=built.lasting)
            else:
                verdict = gpu.bench.screen(built, self._hopeless_us(each.candidate))
                self.trials[each.candidate] = built
            if not (verdict.lasting or again):
                second_tries.append(each.candidate)
                continue
            self.entries.append(TrialRecord(self._phase, each.candidate, verdict))
            self._learn(each.candidate, verdict)
        if wanted:
            raise OutOfTimeError
        self.screen(second_tries, again=True)

    def record(self, phase: str, candidate: Candidate, verdict: Verdict) -> None:
        """Logs a later trial. A failure takes the candidate out of the race."""
        self.entries.append(TrialRecord(phase, candidate, verdict))
        if not verdict.passed:
            self._learn(candidate, verdict)

    def has_passed(self, candidate: Candidate) -> bool:
        return bool(self._times.get(candidate))

    def timings(self) -> dict[Candidate, float]:
        """Returns the screening times of the candidates that still pass, fastest first."""
        passed = ((c, time_us) for c, time_us in self._times.items() if time_us)
        return dict(sorted(passed, key=lambda timing: timing[::-1]))

    def release(self) -> None:
        self._gpu.bench.release(self.problem)

    def _start(self, contest: Contest) -> "_RunningContest":
        listed = (entry.candidate for pool in contest.pools.values() for entry in pool)
        contenders = {*contest.seeds, *self._inherited.intersection(listed)}
        device, settings = self._gpu.bench.card.device, self._gpu.request.settings
        if self._gpu.request.is_exhaustive:
            return _RunningContest(strategy.Exhaustive(contest.pools, settings), [], contenders)
        # A family without tile features cannot be modelled, so its best-ranked kernels are simply
        # timed in order.
        opaque = {f: pool for f, pool in contest.pools.items() if pool and not pool[0].tile}
        leaders = [e.candidate for pool in opaque.values() for e in pool[: contest.max_timed]]
        pools = {f: pool for f, pool in contest.pools.items() if f not in opaque}
        guided = strategy.Guided(
            self.problem, device, pools, self._lessons, settings, contest.max_timed
        )
        return _RunningContest(guided, leaders, contenders)

    def _hopeless_us(self, candidate: Candidate) -> float:
        """Returns the time above which a first sample is too slow to win any of its contests."""
        contests = (own for own in self._contenders if candidate in own)
        bests = (min(filter(None, map(self._times.get, own)), default=math.inf) for own in contests)
        return self._gpu.request.settings.hopeless * max(bests, default=math.inf)

    def _learn(self, candidate: Candidate, verdict: Verdict) -> None:
        self.verdicts[candidate] = verdict
        self._times[candidate] = statistics.median(verdict.samples_us) if verdict.passed else None


@dataclass
class _RunningContest:
    """A contest under way. Its strategy sees and counts only its own candidates."""

    proposer: strategy.Strategy
    leaders: list[Candidate]
    """Candidates that are proposed once, beside the strategy's first batch."""
    contenders: set[Candidate]

    def propose(self, times: strategy.Tried) -> list[Candidate]:
        tried = {c: time_us for c, time_us in times.items() if c in self.contenders}
        proposed, self.leaders = [*self.leaders, *self.proposer.propose(tried)], []
        self.contenders.update(proposed)
        return proposed
