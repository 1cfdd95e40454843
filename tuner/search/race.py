"""Tunes one shape on one GPU, for a list of consumers.

Each consumer runs its own search, as an `Entrant`, and all searches share their timings. Then every
consumer's finalists, current row and default are timed together in one run-off.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import NoRoomError
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.entrant import WRONG, Entrant, Samples
from tuner.search.history import Lessons
from tuner.search.lineup import Lineup
from tuner.search.outcome import Change, Outcome, TrialRecord
from tuner.search.request import Task
from tuner.search.ruling import Held
from tuner.search.screening import GpuContext, OutOfTimeError, Screening
from tuner.search.stages import Stages


@dataclass(frozen=True)
class Job:
    """What the driver sends a runner for one shape."""

    task: Task
    priority: int
    """The place of its compiles in the queue. The lowest goes first."""
    held: Mapping[str, Held]
    """What each consumer's table holds for the shape, by the consumer's name."""
    nearby_winners: Sequence[Candidate] = ()
    lessons: Lessons = field(default_factory=dict)
    earlier: Sequence[TrialRecord] = ()
    """The trials of an earlier race for this shape that did not end in a row."""


@dataclass(frozen=True)
class RaceResult:
    """Holds the outcomes and trials that a runner sends back for a job."""

    outcomes: Sequence[Outcome]
    entries: Sequence[TrialRecord]
    lessons: Lessons = field(default_factory=dict)
    """The screening times of the shape and of its stages."""

    @property
    def problem(self) -> Problem:
        return self.outcomes[0].problem

    @property
    def has_winner(self) -> bool:
        return any(outcome.row for outcome in self.outcomes)


class Race:
    """Runs one `Job`, in a thread of the GPU's runner."""

    def __init__(self, gpu: GpuContext, job: Job) -> None:
        self._gpu, self._job = gpu, job
        self._problem, self._device = job.task.problem, gpu.bench.card.device
        self._entries = list(job.earlier)
        self._screening = Screening(
            gpu, self._problem, "screen", self._entries, job.priority, job.lessons
        )
        self._stages = Stages(gpu, self._screening)

    def run(self) -> RaceResult:
        """Returns the result. Raises `SharedGpuError` or `GpuLostError` if the GPU spoils it."""
        try:
            entrants = self._entrants()
            self._screen(entrants)
            samples = self._finals(entrants)
            # A consumer that has no kernel for the shape is dropped, unless none has any.
            active = [entrant for entrant in entrants if entrant.has_taken_part] or entrants[:1]
            outcomes = [entrant.outcome(samples, self._stages) for entrant in active]
            screenings = (self._screening, *self._stages.screenings)
            return RaceResult(outcomes, self._entries, {s.problem: s.timings() for s in screenings})
        except OutOfTimeError:
            return self.unfinished()
        except NoRoomError as refusal:
            return RaceResult([self._without_row(Change.FAILED, str(refusal))], [])
        finally:
            self._screening.release()

    def unfinished(self) -> RaceResult:
        """Returns the trials so far, for a later run to go on from. Any thread may call this."""
        return RaceResult([self._without_row(Change.LEFT)], self._entries.copy())

    def _without_row(self, change: Change, reason: str = "") -> Outcome:
        table, trials = self._job.task.consumers[0].name, self._entries.copy()
        return Outcome(
            self._problem, self._device, change, reason=reason, table=table, trials=trials
        )

    def _entrants(self) -> list[Entrant]:
        gpu, task, entrants = self._gpu, self._job.task, []
        for search in plan.searches_of(task, self._device, gpu.request):
            name = search.consumer.name
            held = self._job.held[name]
            lineup = Lineup(gpu, search._replace(problem=self._problem), held.refutations)
            searches = name not in task.retimed
            entrants.append(Entrant(gpu, lineup, held, self._screening, searches=searches))
        return entrants

    def _screen(self, entrants: Sequence[Entrant]) -> None:
        contests = [each.contest(self._stages, self._job.nearby_winners) for each in entrants]
        self._screening.search(*contests)
        self._screening.screen(candidate for each in entrants for candidate in each.reported)
        for entrant in entrants:
            entrant.settle_default()

    def _finals(self, entrants: Sequence[Entrant]) -> Samples:
        """Returns the samples of the run-off. If a finalist fails, the run-off starts again."""
        screening = self._screening
        not_retried = {candidate for entrant in entrants for candidate in entrant.incumbents}
        while True:
            # If the current row's kernel failed, the table could lose that row. So the kernel gets
            # one retry, unless it gave a wrong result.
            failed = sorted(c for c in not_retried if not screening.has_passed(c))
            retried = [c for c in failed if screening.verdicts[c].status not in WRONG]
            not_retried.difference_update(retried)
            screening.screen(retried, again=True)
            leaders = [entrant.leaders() for entrant in entrants]
            named = [candidate for entrant in entrants for candidate in entrant.reported]
            reported = [*filter(screening.has_passed, named), *(own[0] for own in leaders if own)]
            finalists = list(dict.fromkeys([*(c for own in leaders for c in own), *reported]))
            if not finalists:
                return {}
            # Kernels that an earlier run screened are built and checked in this one.
            if unloaded := [c for c in finalists if c not in screening.trials]:
                screening.screen(unloaded, again=True)
                continue
            samples = self._run_off(finalists, reported)
            if len(samples) < len(finalists):
                continue
            winners = sorted({c for entrant in entrants if (c := entrant.choose(samples))})
            if all(map(self._holds_unaligned, winners)):
                return samples

    def _run_off(self, finalists: list[Candidate], reported: list[Candidate]) -> Samples:
        screening = self._screening
        verdicts = self._gpu.bench.run_off([screening.trials[c] for c in finalists], reported)
        for candidate, verdict in verdicts.items():
            error = screening.verdicts[candidate].error if verdict.passed else verdict.error
            screening.record("final", candidate, replace(verdict, error=error))
        return {c: verdict.samples_us for c, verdict in verdicts.items() if verdict.passed}

    def _holds_unaligned(self, candidate: Candidate) -> bool:
        """Returns whether a winner is also correct at a size that is smaller by one.

        Its row will serve such sizes too, and they end in a partial tile.
        """
        size = self._problem.size
        ragged = self._problem.resized(size - 1) if size > 2 and size % 2 == 0 else None
        if ragged is None or registry.objection(ragged, self._device, candidate):
            return True
        verdict = self._gpu.bench.check(replace(self._screening.trials[candidate], problem=ragged))
        self._gpu.bench.release(ragged)
        self._screening.record("unaligned", candidate, verdict)
        return verdict.passed
