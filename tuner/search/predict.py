"""Without a GPU: compile the leaders of the ranking, and keep the best that builds well."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from tuner.build.builder import Builder
from tuner.build.recipe import Failure
from tuner.devices import Device
from tuner.kernels import registry
from tuner.kernels.family import Ranked, merged
from tuner.measure.trial import Status, Trial
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.building import PendingBuild, as_built, build_cells, order_builds
from tuner.search.request import Outcome, Request
from tuner.search.results import DeviceTables
from tuner.tables.policy import Change
from tuner.tables.row import Row
from tuner.tables.store import Kind, put_rows

MAX_COMPILED = 12
# Each spilled register costs about this share of the time: a guess, since nothing is timed.
SPILL_PENALTY = 0.005
# The model cannot tell estimates this close apart, so a kernel that is built anyway goes first.
SHARED_BONUS = 0.97
SHAPES_AT_A_TIME = 64


def predict(
    problems: Sequence[Problem], device: Device, request: Request, builder: Builder, deadline: float
) -> Iterator[Outcome]:
    """Writes the predicted table, and yields each shape's outcome once its row is there."""
    tables = DeviceTables(request.results, device)
    built: set[str] = set()
    for start in range(0, len(problems), SHAPES_AT_A_TIME):
        shapes = [_Shape(p, device, request, built) for p in problems[start:][:SHAPES_AT_A_TIME]]
        while shapes:
            wanted = [(s.problem, entry.candidate) for s in shapes for entry in s.next_leaders()]
            by_problem = {shape.problem: shape for shape in shapes}
            for order, outcome in as_built(order_builds(builder, device, wanted, 0), deadline):
                by_problem[order.problem].take(order, outcome)
            is_late = time.monotonic() >= deadline
            outcomes = [shape.conclude(tables) for shape in shapes if is_late or shape.is_decided]
            shapes = [shape for shape in shapes if not (is_late or shape.is_decided)]
            changed = (o.row for o in outcomes if o.row and _is_news(o.row, o.previous))
            put_rows(request.results, Kind.PREDICTED, *changed)
            yield from outcomes


def _is_news(row: Row, previous: Row | None) -> bool:
    return not previous or (previous.candidate, previous["build"]) != (row.candidate, row["build"])


class _Shape:
    """A kernel that builds without spills ends the search: no later one has a better estimate."""

    def __init__(self, problem: Problem, device: Device, request: Request, built: set[str]) -> None:
        self.problem = problem
        self._device = device
        self._families = families = plan.families_for(plan.Action.PREDICT, problem, device, request)
        self._space = space = request.space
        self._first_failure = ""
        self._ranking = merged([f.rank(problem, device, space, MAX_COMPILED) for f in families])
        self._rejected = Counter(self._ranking.rejected)
        self._waiting = sorted(
            self._ranking.entries,
            key=lambda e: e.estimate_us * (SHARED_BONUS if e.candidate.kernel in built else 1),
        )
        built.update(entry.candidate.kernel for entry in self._waiting[:1])
        self._estimates = {entry.candidate: entry.estimate_us for entry in self._waiting}
        self._best: tuple[float, Trial] | None = None
        self._pending = 0

    def next_leaders(self) -> list[Ranked]:
        count = 1 if len(self._waiting) == len(self._estimates) else 3
        leaders, self._waiting = self._waiting[:count], self._waiting[count:]
        self._pending = len(leaders)
        return leaders

    def take(self, order: PendingBuild, outcome: Trial | Failure) -> None:
        self._pending -= 1
        if isinstance(outcome, Failure):
            self._rejected[f"{Status.NOT_BUILT}: {outcome.message}"] += 1
            first = f"no candidate compiles; the first was {order.candidate}: {outcome.message}"
            self._first_failure = self._first_failure or first
            return
        spills = sum(build.resources.spills for build in outcome.builds)
        estimate_us = self._estimates[order.candidate] * (1 + SPILL_PENALTY * spills)
        if self._best is None or estimate_us < self._best[0]:
            self._best = estimate_us, outcome
        self._waiting = [e for e in self._waiting if spills and e.estimate_us < self._best[0]]

    @property
    def is_decided(self) -> bool:
        return not self._waiting and not self._pending

    def conclude(self, tables: DeviceTables) -> Outcome:
        problem, device = self.problem, self._device
        valid, rejected = self._ranking.valid, self._rejected
        if self._best is None and not self.is_decided:
            return Outcome(problem, device, Change.LEFT)
        if self._best is None:
            reason = self._first_failure or plan.why_no_kernel(
                self._families, problem, device, self._space
            )
            return Outcome(problem, device, Change.FAILED, rejected=rejected, reason=reason)
        estimate_us, trial = self._best
        family = registry.family_of(problem, device, trial.candidate)
        row = Row.of(
            device,
            problem,
            trial.candidate,
            predicted_us=f"{estimate_us:.1f}",
            deterministic=str(int(family.is_deterministic(problem, trial.candidate))),
            **build_cells(trial.builds),
        )
        previous = tables.incumbents(problem, Kind.PREDICTED).main
        return Outcome(
            problem,
            device,
            Change.PREDICTED,
            row,
            previous,
            valid=valid,
            rejected=rejected,
            kind=Kind.PREDICTED,
        )
