"""The first phase of a race: build, check and briefly time the candidates that look best."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.build.recipe import Failure
from tuner.executors.isolated import IsolatedBench
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.search import plan, strategy
from tuner.search.building import BuildQueue, as_built, order_builds
from tuner.search.journal import TrialRecord
from tuner.search.request import Mode, Request
from tuner.search.strategy import TimingHistory

# A first sample this much slower than the best of its contest is the last.
HOPELESS = 1.2
_FAULTS_OF_A_BUILD = (Status.NOT_BUILT, Status.WRONG, Status.OUT_OF_BOUNDS)


class OutOfTimeError(Exception):
    """The budget ended before the shape had a winner."""


class Compiling(NamedTuple):
    """News for the other runners, whose searches prefer kernels that are built anyway."""

    kernels: Sequence[str]


@dataclass(eq=False)
class GpuContext:
    """State shared by the races on one GPU. Several run at once, so it works during compiles."""

    bench: IsolatedBench
    builds: BuildQueue
    history: TimingHistory
    request: Request
    tell: Callable[[str | Compiling], None]
    """Sends the driver a note for the user, or news."""
    aiter_version: str = field(default_factory=plan.aiter_version)
    preparing: threading.Lock = field(default_factory=threading.Lock)
    """Held while a library builds its modules."""
    failed_builds: dict[object, str] = field(default_factory=dict)
    """The errors of such builds that took too long to try again."""


@dataclass
class Contest:
    """Candidates that are searched for one winner."""

    pools: strategy.Pools
    """What a strategy chooses from."""
    max_timed: int
    """For each pool."""
    seeds: list[Candidate] = field(default_factory=list)
    """What is timed in any case."""


class Screening:
    """What is known about the candidates of one problem: a shape, or one of its stages.

    Args:
        phase: What the journal calls these trials.
        entries: The race's log, which this adds to. Those of its phase that are already there come
            from a run that was cut short, and are not screened again.
        priority: Of its compiles. The lowest goes first.
    """

    def __init__(
        self,
        gpu: GpuContext,
        problem: Problem,
        phase: str,
        entries: list[TrialRecord],
        priority: float,
    ) -> None:
        self.problem = problem
        self.verdicts: dict[Candidate, Verdict] = {}
        """Each candidate's screening, or the failure that came later."""
        self.trials: dict[Candidate, Trial] = {}
        """Of the candidates that have passed in this process."""
        self.drafts: set[Candidate] = set()
        """Those whose trial is of a draft, which no row may report."""
        self._gpu, self._phase, self._entries, self._priority = gpu, phase, entries, priority
        self._times: dict[Candidate, float | None] = {}
        self._contenders: list[set[Candidate]] = []
        for entry in entries:
            if entry.phase == phase:
                self._learn(entry.candidate, entry.verdict)
        self._inherited = set(self._times)

    def search(self, *contests: Contest) -> None:
        """Screens each contest's seeds, and what its strategy proposes until it is content.

        The contests advance together, so that their compiles overlap.
        """
        searches = list(map(self._start, contests))
        self._contenders = [search.contenders for search in searches]
        batch = [seed for contest in contests for seed in contest.seeds]
        while batch := batch + [c for search in searches for c in search.propose(self._times)]:
            self.screen(batch)
            self._gpu.history.learn(self.problem, self.timings())
            batch = []

    def screen(self, candidates: Iterable[Candidate], *, again: bool = False) -> None:
        """Passes over the candidates that have been screened, unless they are wanted `again`.

        A first screening may use a draft. A second never does, and follows if a draft was faulty.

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
        pending = order_builds(
            gpu.builds, gpu.bench.card.device, pairs, self._priority, drafts=not again
        )
        if cold := [p for p in pending if not all(build.done() for build in p.builds)]:
            gpu.tell(Compiling([each.candidate.kernel for each in cold]))
        faulty_drafts = []
        for each, built in as_built(pending, deadline):
            wanted.remove(each.candidate)
            if isinstance(built, Failure):
                verdict = Verdict(Status.NOT_BUILT, detail=built.message, lasting=built.lasting)
            else:
                verdict = gpu.bench.screen(built, self._hopeless_us(each.candidate))
                self.trials[each.candidate] = built
                (self.drafts.add if each.is_draft else self.drafts.discard)(each.candidate)
            if each.is_draft and verdict.status in _FAULTS_OF_A_BUILD and verdict.lasting:
                faulty_drafts.append(each.candidate)
                continue
            self._entries.append(TrialRecord(self._phase, each.candidate, verdict))
            self._learn(each.candidate, verdict)
        if wanted:
            raise OutOfTimeError
        self.screen(faulty_drafts, again=True)

    def record(self, phase: str, candidate: Candidate, verdict: Verdict) -> None:
        """Logs a later trial. A failure takes the candidate out of the race."""
        self._entries.append(TrialRecord(phase, candidate, verdict))
        if not verdict.passed:
            self._learn(candidate, verdict)

    def has_passed(self, candidate: Candidate) -> bool:
        return bool(self._times.get(candidate))

    def timings(self) -> dict[Candidate, float]:
        """The screening times of the candidates that still pass, fastest first."""
        passed = ((c, time_us) for c, time_us in self._times.items() if time_us)
        return dict(sorted(passed, key=lambda timing: timing[::-1]))

    def release(self) -> None:
        self._gpu.bench.release(self.problem)

    def _start(self, contest: Contest) -> "_Search":
        listed = (entry.candidate for pool in contest.pools.values() for entry in pool)
        contenders = {*contest.seeds, *self._inherited.intersection(listed)}
        if self._gpu.request.mode is Mode.EXHAUSTIVE:
            return _Search(strategy.Exhaustive(contest.pools), [], contenders)
        # Where entries do not describe their kernels, one's time says nothing about the next.
        opaque = {f: pool for f, pool in contest.pools.items() if pool and not pool[0].tile}
        leaders = [e.candidate for pool in opaque.values() for e in pool[: contest.max_timed]]
        pools = {f: pool for f, pool in contest.pools.items() if f not in opaque}
        guided = strategy.Guided(self.problem, pools, self._gpu.history, contest.max_timed)
        return _Search(guided, leaders, contenders)

    def _hopeless_us(self, candidate: Candidate) -> float:
        contests = (own for own in self._contenders if candidate in own)
        bests = (min(filter(None, map(self._times.get, own)), default=math.inf) for own in contests)
        return HOPELESS * max(bests, default=math.inf)

    def _learn(self, candidate: Candidate, verdict: Verdict) -> None:
        self.verdicts[candidate] = verdict
        self._times[candidate] = statistics.median(verdict.samples_us) if verdict.passed else None


@dataclass
class _Search:
    """A contest under way. Its strategy sees and counts only its own candidates."""

    proposer: strategy.Strategy
    leaders: list[Candidate]
    """Proposed once, beside the strategy's first batch."""
    contenders: set[Candidate]

    def propose(self, times: strategy.Tried) -> list[Candidate]:
        tried = {c: time_us for c, time_us in times.items() if c in self.contenders}
        proposed, self.leaders = [*self.leaders, *self.proposer.propose(tried)], []
        self.contenders.update(proposed)
        return proposed
