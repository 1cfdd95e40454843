"""Ranks the candidates that were tried for a shape, for the CLI's listings and the HTML report.

Each candidate gets a `Standing`. Its time comes from screening (the brief timing of every
candidate), from the run-off (the long timing of the finalists), or from the cost model if there was
no GPU. The two GEMM stages of a MoE layer are also timed alone, and each has its own ranking. An
`Outcome` is the result of tuning one shape: its table row, and either its trials or its estimates.
"""

import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Failure, Recipe, Resources
from tuner.executors import Executor
from tuner.explore.names import generated_kernels
from tuner.grouping import grouped
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status
from tuner.search import building
from tuner.search.outcome import Outcome, TrialRecord
from tuner.search.request import Progress
from tuner.search.settings import SearchSettings
from tuner.values import StrEnum


class TimeSource(StrEnum):
    """Where a candidate's time comes from."""

    RUN_OFF = "run-off"
    """Many samples, taken in turn with the other finalists."""
    SCREENING = "screening"
    """A few samples, or only one if the candidate was far behind."""
    ESTIMATE = "estimate"


@dataclass(frozen=True)
class Standing:
    """One candidate's result for a shape, or for one stage of it."""

    candidate: Candidate
    stage: int = 0
    """The stage of a MoE layer that was timed alone, or 0 for the whole shape."""
    status: Status = Status.PASSED
    cause: str = ""
    """What the checker, the launch or the compiler said of a candidate that failed."""
    error: float | None = None
    time_us: float | None = None
    source: TimeSource | None = None
    gap: float | None = None
    """0.05 means 5% slower than the winner, whose time from the same phase is compared."""
    is_winner: bool = False
    resources: Resources | None = None

    @property
    def is_wrong(self) -> bool:
        return self.status in (Status.WRONG, Status.OUT_OF_BOUNDS)


def standings(outcome: Outcome) -> list[Standing]:
    """Returns every candidate that was tried, by stage: the winner first, and failures last."""
    if outcome.estimates:
        estimated = [
            Standing(candidate, time_us=time_us, source=TimeSource.ESTIMATE)
            for candidate, time_us in outcome.estimates.items()
        ]
        return _by_estimate(estimated, outcome)
    # A "discover" trial only notes that a library's own search found a kernel, and has no time.
    trials = (trial for trial in outcome.trials if trial.phase != "discover")
    by_stage = grouped(trials, lambda trial: _stage_of(trial.phase))
    ordered = []
    for stage in sorted(by_stage):
        # The row names the winner of the whole shape, which is stage 0.
        winner = outcome.row.candidate if outcome.row and stage == 0 else None
        ordered += _by_time(by_stage[stage], stage, winner)
    return ordered


def first_places(ordered: Sequence[Standing], count: int) -> list[Standing]:
    """Returns the first `count` candidates that passed, of the whole shape and of each stage."""
    passed = (standing for standing in ordered if standing.time_us)
    by_stage = grouped(passed, lambda standing: standing.stage)
    return [standing for of_stage in by_stage.values() for standing in of_stage[:count]]


def best_splits(ordered: Sequence[Standing]) -> list[Standing]:
    """Returns each kernel once, at its best split of K, and all the candidates that failed."""
    passed = (standing for standing in ordered if standing.time_us)
    by_kernel = grouped(passed, lambda standing: standing.candidate.kernel)
    failed = [standing for standing in ordered if not standing.time_us]
    return [of_kernel[0] for of_kernel in by_kernel.values()] + failed


def with_resources(
    outcome: Outcome,
    ordered: Sequence[Standing],
    count: int,
    executor: Executor,
    progress: Progress,
    settings: SearchSettings,
) -> list[Standing]:
    """Compiles each stage's first `count` candidates, and fills in their `Standing.resources`.

    The resources are what the compiler reports, such as registers and spills. Estimated times are
    raised by a penalty for each spilled register, as in a predicted row.
    """
    recipes = {
        leader: _recipes(outcome, leader.candidate) for leader in first_places(ordered, count)
    }
    building.build(itertools.chain.from_iterable(recipes.values()), executor, progress)
    built = [_with_builds(standing, recipes.get(standing, []), settings) for standing in ordered]
    if not outcome.estimates:
        return built
    # The candidates that were not compiled are left out, since their spills are unknown.
    return _by_estimate(built[:count], outcome)


def _stage_of(phase: str) -> int:
    """Returns the MoE stage that a trial timed alone, or 0 if the trial ran the whole shape.

    A stage's phase is the word `stage` and the stage's shape, as in `stage moe ... stage=2`.
    """
    stage = re.match(r"stage .* stage=(\d)", phase)
    return int(stage[1]) if stage else 0


def _by_time(trials: Sequence[TrialRecord], stage: int, winner: Candidate | None) -> list[Standing]:
    """Orders one stage's candidates. Without a `winner`, the fastest in screening wins."""
    screening_us = _median_times(trials, from_run_off=False)
    run_off_us = _median_times(trials, from_run_off=True)
    # A candidate's last trial decides: one that passed its screening may have failed later.
    verdicts = {trial.candidate: trial.verdict for trial in trials}
    # A row also serves smaller sizes, so the "unaligned" trial checks the winner at one of those.
    # Its verdict counts, but its error is not this shape's.
    errors = {t.candidate: t.verdict.error for t in trials if t.phase != "unaligned"}
    passed = [c for c, verdict in verdicts.items() if verdict.passed and c in screening_us]
    if winner not in passed:
        winner = min(passed, key=screening_us.__getitem__, default=None)

    timed = []
    for candidate in passed:
        assert winner is not None
        # The gap to the winner must compare two times from the same phase.
        both_in_run_off = candidate in run_off_us and winner in run_off_us
        times = run_off_us if both_in_run_off else screening_us
        standing = Standing(
            candidate,
            stage,
            error=errors[candidate],
            time_us=times[candidate],
            source=TimeSource.RUN_OFF if both_in_run_off else TimeSource.SCREENING,
            gap=times[candidate] / times[winner] - 1,
            is_winner=candidate == winner,
        )
        timed.append(standing)
    failed = [
        Standing(candidate, stage, verdict.status, verdict.detail, verdict.error)
        for candidate, verdict in verdicts.items()
        if not verdict.passed
    ]
    return sorted(timed, key=lambda standing: (not standing.is_winner, standing.gap)) + failed


def _median_times(
    trials: Sequence[TrialRecord], *, from_run_off: bool
) -> Mapping[Candidate, float]:
    """Returns each candidate's median time, either in the run-off or in screening."""
    times_us = {}
    for trial in trials:
        is_run_off = trial.phase == "final"
        if trial.verdict.samples_us and is_run_off == from_run_off:
            times_us[trial.candidate] = statistics.median(trial.verdict.samples_us)
    return times_us


def _by_estimate(estimated: Sequence[Standing], outcome: Outcome) -> list[Standing]:
    """Puts the predicted row's kernel first and the others by estimate, and fills in the gaps."""
    winner = outcome.row.candidate if outcome.row else None
    ordered = sorted(estimated, key=lambda s: (s.candidate != winner, s.time_us or math.inf))
    best_us = ordered[0].time_us
    return [
        replace(
            standing,
            gap=standing.time_us / best_us - 1 if standing.time_us and best_us else None,
            is_winner=standing.candidate == winner,
        )
        for standing in ordered
    ]


def _recipes(outcome: Outcome, candidate: Candidate) -> list[Recipe]:
    """Returns the recipe of each generated kernel of the candidate. A library call has none."""
    device = outcome.device
    kernels = generated_kernels(outcome.problem, device, candidate.kernel, candidate.split_k)
    return [kernel.recipe(device) for kernel in kernels]


def _with_builds(
    standing: Standing, recipes: Sequence[Recipe], settings: SearchSettings
) -> Standing:
    """Returns the standing with the resources of its cached builds.

    An estimated standing also gets the spill penalty, or becomes a failure if a build is missing.
    """
    cache = KernelCache()
    cached = [cache.get(recipe.digest, recipe.toolchain()) for recipe in recipes]
    builds = [result for result in cached if isinstance(result, Build)]
    is_estimate = standing.source is TimeSource.ESTIMATE
    if len(builds) < len(recipes) and is_estimate:
        failures = [result for result in cached if isinstance(result, Failure)]
        cause = failures[0].message if failures else ""
        return Standing(standing.candidate, status=Status.NOT_BUILT, cause=cause)
    if not builds:
        return standing
    resources = [build.resources for build in builds]
    heaviest = max(resources, key=lambda used: (used.spills, used.registers))
    if is_estimate and standing.time_us:
        penalty = settings.spill_penalty * sum(used.spills for used in resources)
        standing = replace(standing, time_us=standing.time_us * (1 + penalty))
    return replace(standing, resources=heaviest)
