"""Predicts rows without a GPU, by compiling the best-ranked kernels and penalising spills."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tuner.build.builder import Builder
from tuner.build.recipe import Failure
from tuner.devices import Device
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Ranked, merged
from tuner.measure.trial import Status, Trial
from tuner.search import plan
from tuner.search.building import PendingBuild, as_built, build_cells, order_builds
from tuner.search.families import why_no_kernel
from tuner.search.outcome import Change, Outcome
from tuner.search.request import Request, Task
from tuner.tables import policy
from tuner.tables.layout import PREDICTED, TableId
from tuner.tables.row import Row
from tuner.tables.store import Tables, noting

SHAPES_AT_A_TIME = 64


def predict(
    tasks: Sequence[Task],
    device: Device,
    request: Request,
    builder: Builder,
    note: Callable[[str], None],
) -> Iterator[Outcome]:
    """Writes the predicted table, and yields each shape's outcome once its row is there."""
    tables = Tables(request.results, noting(note))
    deadline = request.search_deadline
    built: set[str] = set()
    for start in range(0, len(tasks), SHAPES_AT_A_TIME):
        shapes = [
            _Shape(t, device, request, built) for t in tasks[start : start + SHAPES_AT_A_TIME]
        ]
        while shapes:
            wanted = [(s.problem, entry.candidate) for s in shapes for entry in s.next_leaders()]
            by_problem = {shape.problem: shape for shape in shapes}
            for order, outcome in as_built(order_builds(builder, device, wanted, 0), deadline):
                by_problem[order.problem].take(order, outcome)
            is_late = time.monotonic() >= deadline
            outcomes = [shape.conclude(tables) for shape in shapes if is_late or shape.is_decided]
            shapes = [shape for shape in shapes if not (is_late or shape.is_decided)]
            _save([outcome for outcome in outcomes if outcome.row], tables)
            yield from outcomes


def _save(outcomes: Sequence[Outcome], tables: Tables) -> None:
    """Replaces the shapes' predictions. A prediction has no history, so the old ones just go."""
    for table, of_table in grouped(outcomes, lambda outcome: outcome.table_id).items():
        with tables.locked([table]):
            held, settled = [], {}
            for row in filter(None, (outcome.row for outcome in of_table)):
                old = tables.shape_rows(table, row.problem)
                if [(r.candidate, r["build"]) for r in old] != [(row.candidate, row["build"])]:
                    held += old
                    settled[row.identity] = policy.Settled(policy.with_notes(row, old))
            tables.save(table, settled, held)


class _Shape:
    """Holds one shape's prediction. Its search ends when a kernel builds without spills."""

    def __init__(self, task: Task, device: Device, request: Request, built: set[str]) -> None:
        _, problem, families, space = plan.searches_of(task, device, request, plan.Action.PREDICT)[
            0
        ]
        self.problem, self._families, self._space = problem, families, space
        self._device, self._settings = device, request.settings
        self._first_failure = ""
        self._ranking = merged(
            [f.rank(problem, device, space, self._settings.max_compiled) for f in families]
        )
        self._rejected = Counter(self._ranking.rejected)
        # A kernel that an earlier shape chose gets a bonus, because its build may be reused.
        self._waiting = sorted(
            self._ranking.entries,
            key=lambda e: (
                e.estimate_us * (self._settings.shared_bonus if e.candidate.kernel in built else 1)
            ),
        )
        built.update(entry.candidate.kernel for entry in self._waiting[:1])
        self._estimates = {entry.candidate: entry.estimate_us for entry in self._waiting}
        self._best: tuple[float, Trial] | None = None
        self._pending = 0

    def next_leaders(self) -> list[Ranked]:
        """Returns the candidates to compile next: one at first, and then three at a time."""
        count = 1 if len(self._waiting) == len(self._estimates) else 3
        leaders, self._waiting = self._waiting[:count], self._waiting[count:]
        self._pending = len(leaders)
        return leaders

    def take(self, order: PendingBuild, outcome: Trial | Failure) -> None:
        """Records one compile's result, and drops the waiting candidates that can no longer win."""
        self._pending -= 1
        if isinstance(outcome, Failure):
            self._rejected[f"{Status.NOT_BUILT}: {outcome.message}"] += 1
            first = f"no candidate compiles; the first was {order.candidate}: {outcome.message}"
            self._first_failure = self._first_failure or first
            return
        spills = sum(build.resources.spills for build in outcome.builds)
        estimate_us = self._estimates[order.candidate] * (1 + self._settings.spill_penalty * spills)
        if self._best is None or estimate_us < self._best[0]:
            self._best = estimate_us, outcome
        # A kernel without spills ends the search. Otherwise keep those that could still win.
        self._waiting = [e for e in self._waiting if spills and e.estimate_us < self._best[0]]

    @property
    def is_decided(self) -> bool:
        return not self._waiting and not self._pending

    def conclude(self, tables: Tables) -> Outcome:
        """Returns the shape's outcome: its predicted row, or the reason why it has none."""
        problem, device = self.problem, self._device
        valid, rejected = self._ranking.valid, self._rejected
        if self._best is None and not self.is_decided:
            return Outcome(problem, device, Change.LEFT)
        if self._best is None:
            reason = self._first_failure or why_no_kernel(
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
        previous = next(
            iter(tables.shape_rows(TableId(device.key, problem.op, PREDICTED), problem)), None
        )
        return Outcome(
            problem,
            device,
            Change.PREDICTED,
            row,
            previous,
            valid=valid,
            rejected=rejected,
            table=PREDICTED,
            estimates=self._estimates,
        )
