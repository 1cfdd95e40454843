"""Screens candidates: builds each one, checks its result, and takes a few samples of its time.

Screening is the first phase of a race, which is the tuning of one shape; the fastest candidates
then go to a longer run-off. A shape can need several winners, such as one for dispatch and one for
AITER, which can run fewer kernels. The search for one winner is a `Contest`. One `Screening` runs
all of a shape's contests, so that no kernel is timed twice.
"""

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
    """The state that all races on one GPU share.

    Several races run at once, so that the GPU stays busy while some of them wait for compiles.
    """

    bench: IsolatedBench
    """Checks and times kernels in the GPU's worker process."""
    builds: BuildQueue
    request: Request
    """The run's options, search settings and deadlines."""
    tell: Callable[[str], None]
    """Sends the driver a note for the user."""
    preparing: threading.Lock = field(default_factory=threading.Lock)
    """A lock that is held while a library, such as AITER, compiles its own modules."""
    failed_builds: dict[object, str] = field(default_factory=dict)
    """The error of each library compile that failed slowly, so that no shape waits for it again."""


@dataclass
class Contest:
    """The candidates from which one winner is chosen.

    A strategy proposes batches of them to time, and learns from the times of its earlier batches.
    """

    pools: strategy.Pools
    """Maps each family to its pool: the candidates to choose from, best estimate first."""
    max_timed: int
    """How many candidates may be timed for each pool."""
    seeds: list[Candidate] = field(default_factory=list)
    """The candidates that are always timed, whatever the strategy proposes."""


class Screening:
    """Screens the candidates of one shape or stage, and keeps their verdicts.

    Args:
        phase: The label of this screening's trials in the log, such as `screen`. A trial is one
            check and timing of one candidate, and its verdict holds the status and the samples.
        entries: The race's log of trials, to which the screening appends. Any entries that already
            have this `phase` come from an interrupted run, and are not screened again.
        priority: The priority of the compiles. The lowest number is compiled first.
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
        """Each candidate's verdict from screening, or its failure in a later phase."""
        self.trials: dict[Candidate, Trial] = {}
        """The runnable form of each candidate that was built in this process."""
        self.entries = entries
        self._gpu, self._phase, self._priority = gpu, phase, priority
        self._times: dict[Candidate, float | None] = {}
        """Each screened candidate's median time in microseconds, or None if it failed."""
        self._running: list[_RunningContest] = []
        for entry in entries:
            if entry.phase == phase:
                self._store_verdict(entry.candidate, entry.verdict)
        self._from_earlier_run = set(self._times)

    def of_stage(self, stage: Problem) -> "Screening":
        """Returns a new screening for one of a MoE layer's two GEMM stages, with the same log."""
        phase = f"stage {stage}"
        return Screening(self._gpu, stage, phase, self.entries, self._priority, self._lessons)

    def search(self, *contests: Contest) -> None:
        """Screens each contest's seeds, and then its strategy's proposals until there are none.

        The contests advance together, so that their compiles overlap.
        """
        self._running = [self._start(contest) for contest in contests]
        batch = [seed for contest in contests for seed in contest.seeds]
        while True:
            for running_contest in self._running:
                batch += running_contest.propose(self._times)
            if not batch:
                return
            self.screen(batch)
            batch = []

    def screen(self, candidates: Iterable[Candidate], *, again: bool = False) -> None:
        """Builds, checks and times the candidates that have no verdict yet, or all if `again`.

        If a candidate fails through the machine's fault, as when a worker is killed, its verdict is
        not `lasting`. This method then calls itself with `again`, and the second verdict is final.

        Raises:
            OutOfTimeError: The budget ended first.
        """
        gpu = self._gpu
        unscreened = [c for c in dict.fromkeys(candidates) if again or c not in self.verdicts]
        if not unscreened:
            return
        # No new candidate starts after `search_deadline`. A repeat may use the later `deadline`.
        deadline = gpu.request.deadline if again else gpu.request.search_deadline
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        pairs = [(self.problem, candidate) for candidate in unscreened]
        pending = order_builds(gpu.builds, gpu.bench.card.device, pairs, self._priority)
        second_tries = []
        # `as_built` yields each candidate as soon as its compiles end, and stops at the deadline.
        for order, built in as_built(pending, deadline):
            candidate = order.candidate
            unscreened.remove(candidate)
            if isinstance(built, Failure):
                verdict = Verdict(Status.NOT_BUILT, detail=built.message, lasting=built.lasting)
            else:
                verdict = gpu.bench.screen(built, self._hopeless_us(candidate))
                self.trials[candidate] = built
            if not verdict.lasting and not again:
                second_tries.append(candidate)
                continue
            self.entries.append(TrialRecord(self._phase, candidate, verdict))
            self._store_verdict(candidate, verdict)
        if unscreened:
            raise OutOfTimeError
        self.screen(second_tries, again=True)

    def record(self, phase: str, candidate: Candidate, verdict: Verdict) -> None:
        """Logs a trial of another phase, such as the run-off. A failure rules the candidate out."""
        self.entries.append(TrialRecord(phase, candidate, verdict))
        if not verdict.passed:
            self._store_verdict(candidate, verdict)

    def has_passed(self, candidate: Candidate) -> bool:
        return bool(self._times.get(candidate))

    def timings(self) -> dict[Candidate, float]:
        """Returns the screening times of the candidates that still pass, fastest first."""
        passed = [(time_us, candidate) for candidate, time_us in self._times.items() if time_us]
        return {candidate: time_us for time_us, candidate in sorted(passed)}

    def release(self) -> None:
        """Frees the shape's tensors on the GPU."""
        self._gpu.bench.release(self.problem)

    def _start(self, contest: Contest) -> "_RunningContest":
        """Gives the contest a strategy: exhaustive, or guided by estimates and earlier times."""
        in_pools = (entry.candidate for pool in contest.pools.values() for entry in pool)
        already_screened = self._from_earlier_run.intersection(in_pools)
        contenders = {*contest.seeds, *already_screened}
        device, settings = self._gpu.bench.card.device, self._gpu.request.settings
        if self._gpu.request.is_exhaustive:
            exhaustive = strategy.Exhaustive(contest.pools, settings)
            return _RunningContest(exhaustive, unguided=[], contenders=contenders)
        # The guided strategy compares kernels by their tile sizes. If a family reports no tiles,
        # its best-ranked kernels are simply timed in order.
        guided_pools, unguided = {}, []
        for family, pool in contest.pools.items():
            if pool and not pool[0].tile:
                unguided += [entry.candidate for entry in pool[: contest.max_timed]]
            else:
                guided_pools[family] = pool
        guided = strategy.Guided(
            self.problem, device, guided_pools, self._lessons, settings, contest.max_timed
        )
        return _RunningContest(guided, unguided, contenders)

    def _hopeless_us(self, candidate: Candidate) -> float:
        """Returns the time above which the candidate is too slow to deserve a second sample.

        The limit is a multiple of the leader's time, which is the best time so far in a contest. A
        candidate may be in several contests, with leaders of 10 and 14 us, say. Winning any one of
        them is enough, so the slowest leader, 14 us, sets the limit.
        """
        leader_times_us = []
        for contest in self._running:
            if candidate in contest.contenders:
                times_us = (self._times.get(contender) for contender in contest.contenders)
                passed_us = (time_us for time_us in times_us if time_us)
                leader_times_us.append(min(passed_us, default=math.inf))
        return self._gpu.request.settings.hopeless_ratio * max(leader_times_us, default=math.inf)

    def _store_verdict(self, candidate: Candidate, verdict: Verdict) -> None:
        self.verdicts[candidate] = verdict
        self._times[candidate] = statistics.median(verdict.samples_us) if verdict.passed else None


@dataclass
class _RunningContest:
    """A contest under way. Its strategy sees and counts only the contest's own candidates."""

    proposer: strategy.Strategy
    unguided: list[Candidate]
    """Candidates that are proposed once, beside the strategy's first batch."""
    contenders: set[Candidate]
    """The seeds, the candidates that an earlier run screened, and all proposals so far."""

    def propose(self, times: strategy.Tried) -> list[Candidate]:
        """Returns the next batch to screen, given the times so far in all of the contests."""
        tried = {c: time_us for c, time_us in times.items() if c in self.contenders}
        proposed = self.unguided + self.proposer.propose(tried)
        self.unguided = []
        self.contenders.update(proposed)
        return proposed
