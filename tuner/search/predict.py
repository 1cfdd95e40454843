"""Chooses a kernel for each shape without a GPU, and writes it to the table of predicted rows.

The cost model ranks the candidates, but cannot know whether a kernel compiles or spills registers.
So the best-ranked kernels are compiled until one does not spill. Each spilled register adds a
penalty to a kernel's estimate, and the lowest estimate wins.
"""

import math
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
    """Writes the predicted table, and yields each shape's outcome once its row is saved."""
    tables = Tables(request.results, noting(note))
    deadline = request.search_deadline
    first_choices: set[str] = set()
    for start in range(0, len(tasks), SHAPES_AT_A_TIME):
        chunk = tasks[start : start + SHAPES_AT_A_TIME]
        shapes = [_Prediction(task, device, request, first_choices) for task in chunk]
        # Each round compiles the next candidates of the shapes that are still undecided.
        while shapes:
            wanted = []
            for shape in shapes:
                wanted += [(shape.problem, entry.candidate) for entry in shape.next_to_compile()]
            by_problem = {shape.problem: shape for shape in shapes}
            orders = order_builds(builder, device, wanted, priority=0)
            for order, result in as_built(orders, deadline):
                by_problem[order.problem].record_compile(order, result)
            is_late = time.monotonic() >= deadline
            outcomes = [shape.conclude(tables) for shape in shapes if is_late or shape.is_decided]
            shapes = [shape for shape in shapes if not (is_late or shape.is_decided)]
            _save([outcome for outcome in outcomes if outcome.row], tables)
            yield from outcomes


def _save(outcomes: Sequence[Outcome], tables: Tables) -> None:
    """Replaces the shapes' predicted rows. Predictions have no history, so old rows are deleted."""
    for table, table_outcomes in grouped(outcomes, lambda outcome: outcome.table_id).items():
        rows = [outcome.row for outcome in table_outcomes if outcome.row]
        with tables.locked([table]):
            replaced_rows, new_rows = [], {}
            for row in rows:
                old_rows = tables.shape_rows(table, row.problem)
                # A row is rewritten only if its kernel or its build has changed.
                old_kernels = [(old.candidate, old["build"]) for old in old_rows]
                if old_kernels != [(row.candidate, row["build"])]:
                    replaced_rows += old_rows
                    # Notes are the cells in any columns that the user added to the table.
                    with_users_notes = policy.with_notes(row, old_rows)
                    new_rows[row.identity] = policy.Settled(with_users_notes, history=())
            tables.save(table, new_rows, replaced_rows)


class _Prediction:
    """The state of one shape's prediction, which ends when a kernel builds without spills.

    Args:
        first_choices: The names of the kernels that earlier shapes ranked first. The constructor
            adds this shape's first choice.
    """

    def __init__(
        self, task: Task, device: Device, request: Request, first_choices: set[str]
    ) -> None:
        # A task has a search for each consumer. There is one predicted row, so the first decides.
        search = plan.searches_of(task, device, request, plan.Action.PREDICT)[0]
        self.problem, self._families, self._space = search.problem, search.families, search.space
        self._device, self._settings = device, request.settings
        self._first_failure = ""
        limit = self._settings.max_compiled
        self._ranking = merged(
            [family.rank(self.problem, device, self._space, limit) for family in self._families]
        )
        self._rejected = Counter(self._ranking.rejected)

        def discounted_us(entry: Ranked) -> float:
            """Favours a kernel that an earlier shape chose, because its build may be reused."""
            if entry.candidate.kernel in first_choices:
                return entry.estimate_us * self._settings.reuse_discount
            return entry.estimate_us

        self._waiting = sorted(self._ranking.entries, key=discounted_us)
        """The candidates that have yet to be compiled, best first."""
        if self._waiting:
            first_choices.add(self._waiting[0].candidate.kernel)
        self._estimates = {entry.candidate: entry.estimate_us for entry in self._waiting}
        self._best_us = math.inf
        """The lowest estimate of a compiled candidate, including its spill penalty."""
        self._best_trial: Trial | None = None
        self._compiles_pending = 0

    def next_to_compile(self) -> list[Ranked]:
        """Returns the candidates to compile next: one at first, and then three at a time."""
        is_first_round = len(self._waiting) == len(self._estimates)
        count = 1 if is_first_round else 3
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        self._compiles_pending = len(batch)
        return batch

    def record_compile(self, order: PendingBuild, outcome: Trial | Failure) -> None:
        """Records one compile's result, and drops the waiting candidates that can no longer win."""
        self._compiles_pending -= 1
        if isinstance(outcome, Failure):
            self._rejected[f"{Status.NOT_BUILT}: {outcome.message}"] += 1
            first = f"no candidate compiles; the first was {order.candidate}: {outcome.message}"
            self._first_failure = self._first_failure or first
            return
        spills = sum(build.resources.spills for build in outcome.builds)
        estimate_us = self._estimates[order.candidate] * (1 + self._settings.spill_penalty * spills)
        if self._best_trial is None or estimate_us < self._best_us:
            self._best_us, self._best_trial = estimate_us, outcome
        if spills:
            self._waiting = [entry for entry in self._waiting if entry.estimate_us < self._best_us]
        else:  # a kernel without spills ends the search
            self._waiting = []

    @property
    def is_decided(self) -> bool:
        return not self._waiting and not self._compiles_pending

    def conclude(self, tables: Tables) -> Outcome:
        """Returns the shape's outcome: its predicted row, or the reason why it has none."""
        problem, device = self.problem, self._device
        valid, rejected = self._ranking.valid, self._rejected
        estimate_us, trial = self._best_us, self._best_trial
        if trial is None and not self.is_decided:  # the budget ended first
            return Outcome(problem, device, Change.LEFT)
        if trial is None:
            reason = self._first_failure or why_no_kernel(
                self._families, problem, device, self._space
            )
            return Outcome(problem, device, Change.FAILED, rejected=rejected, reason=reason)
        family = registry.family_of(problem, device, trial.candidate)
        row = Row.of(
            device,
            problem,
            trial.candidate,
            predicted_us=f"{estimate_us:.1f}",
            deterministic=str(int(family.is_deterministic(problem, trial.candidate))),
            **build_cells(trial.builds),
        )
        old_rows = tables.shape_rows(TableId(device.key, problem.op, PREDICTED), problem)
        previous = old_rows[0] if old_rows else None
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
