"""Runs a race, which tunes one shape on one GPU for a list of consumers (readers of the tables).

Each consumer has an `Entrant`, which runs that consumer's search. A race has three steps:

1. Screening checks each candidate and times it briefly. The searches share these timings.
2. One run-off times the finalists in interleaved rounds. The finalists are the fastest candidates,
   and what they must beat: each consumer's default, and the kernel of its current row.
3. Each entrant chooses its winner from the run-off's samples.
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
from tuner.search.ruling import ExistingRows
from tuner.search.screening import GpuContext, OutOfTimeError, Screening
from tuner.search.stages import Stages


@dataclass(frozen=True)
class Job:
    """What the driver sends a runner for one shape."""

    task: Task
    priority: int
    """The priority of this shape's compiles. The lowest number is compiled first."""
    existing_rows: Mapping[str, ExistingRows]
    """The shape's existing rows and records in each consumer's table, by the consumer's name."""
    nearby_winners: Sequence[Candidate] = ()
    """The kernels that the tables have for similar shapes."""
    lessons: Lessons = field(default_factory=dict)
    """The screening times of similar shapes, which guide the search."""
    earlier: Sequence[TrialRecord] = ()
    """The trials of an earlier race for this shape that did not end in a row."""


@dataclass(frozen=True)
class RaceResult:
    """Holds the outcomes and trials that a runner sends back for a job."""

    outcomes: Sequence[Outcome]
    entries: Sequence[TrialRecord]
    """Every trial of the race, for the journal."""
    lessons: Lessons = field(default_factory=dict)
    """The screening times of the shape and, for a MoE layer, of each of its GEMM stages."""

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
        self._trial_log = list(job.earlier)
        self._screening = Screening(
            gpu, self._problem, "screen", self._trial_log, job.priority, job.lessons
        )
        self._stages = Stages(gpu, self._screening)

    def run(self) -> RaceResult:
        """Screens the candidates, runs the run-off, and returns each consumer's outcome.

        Raises:
            SharedGpuError: Another process used the GPU.
            GpuLostError: The GPU stopped working.
        """
        try:
            entrants = self._entrants()
            self._screen(entrants)
            samples = self._finals(entrants)
            # A consumer that has no kernel for the shape gets no outcome. If none has a kernel, the
            # first is kept, so that the shape still has an outcome.
            active = [entrant for entrant in entrants if entrant.has_taken_part] or entrants[:1]
            outcomes = [entrant.outcome(samples, self._stages) for entrant in active]
            screenings = (self._screening, *self._stages.screenings)
            lessons = {screening.problem: screening.timings() for screening in screenings}
            return RaceResult(outcomes, self._trial_log, lessons)
        except OutOfTimeError:
            return self.unfinished()
        except NoRoomError as refusal:
            return RaceResult([self._without_row(Change.FAILED, str(refusal))], [])
        finally:
            self._screening.release()

    def unfinished(self) -> RaceResult:
        """Returns the trials so far, from which a later run resumes. Any thread may call this."""
        return RaceResult([self._without_row(Change.LEFT)], self._trial_log.copy())

    def _without_row(self, change: Change, reason: str = "") -> Outcome:
        """Returns the outcome of a race that ended without a winner."""
        table, trials = self._job.task.consumers[0].name, self._trial_log.copy()
        return Outcome(
            self._problem, self._device, change, reason=reason, table=table, trials=trials
        )

    def _entrants(self) -> list[Entrant]:
        """Returns an entrant for each consumer. Its `Lineup` says which kernels may compete."""
        gpu, task, entrants = self._gpu, self._job.task, []
        for search in plan.searches_of(task, self._device, gpu.request):
            name = search.consumer.name
            existing_rows = self._job.existing_rows[name]
            known_wrong = existing_rows.refutations
            lineup = Lineup(gpu, search._replace(problem=self._problem), known_wrong)
            retime_only = name in task.retimed
            entrants.append(
                Entrant(gpu, lineup, existing_rows, self._screening, retime_only=retime_only)
            )
        return entrants

    def _screen(self, entrants: Sequence[Entrant]) -> None:
        """Runs every entrant's search, and times the kernels that a winner is compared with."""
        # An entrant's contest lists its candidates. `_stages` searches a MoE layer's two GEMMs.
        contests = [entrant.contest(self._stages, self._job.nearby_winners) for entrant in entrants]
        self._screening.search(*contests)
        self._screening.screen(c for entrant in entrants for c in entrant.references)
        for entrant in entrants:
            entrant.settle_default()  # if the default failed, take the consumer's next choice

    def _finals(self, entrants: Sequence[Entrant]) -> Samples:
        """Runs the run-off, and returns each finalist's samples.

        If a finalist fails, or a winner fails its last check, the loop chooses the finalists again
        and repeats the run-off.
        """
        screening = self._screening
        not_yet_retried = {candidate for entrant in entrants for candidate in entrant.incumbents}
        while True:
            not_yet_retried -= self._retry_failed(not_yet_retried)
            finalists, always_timed = self._finalists(entrants)
            if not finalists:
                return {}
            # A finalist that an earlier run screened must be built and checked in this run too.
            unbuilt = [c for c in finalists if c not in screening.trials]
            if unbuilt:
                screening.screen(unbuilt, again=True)
                continue
            samples = self._run_off(finalists, always_timed)
            if len(samples) < len(finalists):  # a finalist failed during the run-off
                continue
            choices = {entrant.choose(samples) for entrant in entrants}
            winners = sorted(choice for choice in choices if choice)
            if all(self._is_correct_unaligned(winner) for winner in winners):
                return samples

    def _retry_failed(self, incumbents: set[Candidate]) -> set[Candidate]:
        """Screens the failed kernels of current rows once more, and returns those kernels.

        The retry keeps a passing fault from costing the table its row. A wrong result is final.
        """
        screening = self._screening
        failed = sorted(c for c in incumbents if not screening.has_passed(c))
        retried = [c for c in failed if screening.verdicts[c].status not in WRONG]
        screening.screen(retried, again=True)
        return set(retried)

    def _finalists(self, entrants: Sequence[Entrant]) -> tuple[list[Candidate], list[Candidate]]:
        """Returns all finalists, and the finalists that are timed in every round even if slow.

        The second list has each entrant's default, its row's kernel and its fastest candidate.
        """
        leaders, fastest, references = [], [], []
        for entrant in entrants:
            entrant_leaders = entrant.leaders()
            leaders += entrant_leaders
            fastest += entrant_leaders[:1]
            references += [c for c in entrant.references if self._screening.has_passed(c)]
        always_timed = references + fastest
        return list(dict.fromkeys(leaders + always_timed)), always_timed

    def _run_off(self, finalists: list[Candidate], always_timed: list[Candidate]) -> Samples:
        """Runs and logs one run-off, and returns the samples of the finalists that passed."""
        screening = self._screening
        verdicts = self._gpu.bench.run_off([screening.trials[c] for c in finalists], always_timed)
        for candidate, verdict in verdicts.items():
            # The run-off does not measure numerical error, so the error from screening is logged.
            error = screening.verdicts[candidate].error if verdict.passed else verdict.error
            screening.record("final", candidate, replace(verdict, error=error))
        return {c: verdict.samples_us for c, verdict in verdicts.items() if verdict.passed}

    def _is_correct_unaligned(self, candidate: Candidate) -> bool:
        """Returns whether a winner is also correct at a size that is smaller by one.

        The row for M = 128 is also used for M = 127, whose last tile is partial. An odd size is
        unaligned already, so only even sizes over 2 need this check.
        """
        size = self._problem.size
        if size <= 2 or size % 2 == 1:
            return True
        unaligned = self._problem.resized(size - 1)
        if registry.why_invalid(unaligned, self._device, candidate):
            return True  # the kernel's rules exclude that size, so it never runs there
        trial = replace(self._screening.trials[candidate], problem=unaligned)
        verdict = self._gpu.bench.check(trial)
        self._gpu.bench.release(unaligned)
        self._screening.record("unaligned", candidate, verdict)
        return verdict.passed
