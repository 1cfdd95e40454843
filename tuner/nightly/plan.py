"""Decides which shapes are timed in a nightly run, and in what order.

A shape is timed if its row is missing, or is stale (as after a driver upgrade). It is also timed if
the row's search was interrupted, or covered fewer kernels than tonight's would. The enum `Need`
names these reasons.

Each consumer, such as dispatch or AITER, has its own row for a shape, so the decision is made for
each consumer separately. A `Search` is the work on one shape for one consumer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.consumers.base import NO_TABLE
from tuner.devices import Card, Device
from tuner.errors import TuneError
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.families import has_candidate, scope_of
from tuner.search.freshness import Need, why_stale
from tuner.search.outcome import Change, Outcome
from tuner.search.plan import Search
from tuner.search.request import Request, Task
from tuner.search.ruling import ExistingRows
from tuner.tables.layout import DISPATCH
from tuner.tables.row import Row
from tuner.tables.store import Tables
from tuner.tabletools.sections import Record, Section

# Even the smallest kernel takes about this long. A shape that was never timed is assumed to take
# this plus its roofline time, which only decides its place in the order of work.
LAUNCH_US = 4


@dataclass
class NightPlan:
    """Lists the shapes that a nightly run must time on one card, and why."""

    device: Device
    shapes: list[list[Search]] = field(default_factory=list)
    """The searches of each shape to time, in the order of the work."""
    needs: dict[tuple[Problem, str], Need] = field(default_factory=dict)
    """Why each row is timed, by its shape and its consumer's name."""
    current: int = 0
    """How many shapes are up to date, and so are not timed."""
    refused: list[Outcome] = field(default_factory=list)
    """The shapes that this card cannot run."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many shapes are skipped because their consumer has no table for them, by cause."""

    @property
    def tasks(self) -> list[Task]:
        """The plan in the form that a tuning run takes, with one task for each shape."""
        tasks = []
        for searches in self.shapes:
            # Some needs, such as a changed baseline, call for no new search. For those consumers,
            # only the row's kernel and the default kernel are timed again.
            retimed = [
                search.consumer.name for search in searches if not self._need(search).needs_search
            ]
            tasks.append(plan.task_of(searches, retimed))
        return tasks

    @property
    def sentence(self) -> str:
        """A summary such as `40 current, 3 to time (no usable row: 2; the driver changed: 1).`"""
        needs = Counter(self._need(searches[0]) for searches in self.shapes)
        causes = "; ".join(f"{need}: {count:,}" for need, count in needs.items())
        to_time = f"{len(self.shapes):,} to time ({causes})" if needs else "nothing to time"
        left_out = (f" Left out {count:,}: {why}." for why, count in self.left_out.items())
        return f"{self.current:,} current, {to_time}.{''.join(left_out)}"

    @property
    def needs_attention(self) -> bool:
        return bool(self.refused)

    def section(self) -> Section:
        """Returns the plan as a table to print, with a line for each refusal and each search."""
        records: list[Record] = [
            {"step": "fails", "shape": str(outcome.problem), "table": "", "why": outcome.reason}
            for outcome in self.refused
        ]
        for searches in self.shapes:
            for search in searches:
                table = "" if search.consumer.name == DISPATCH else search.consumer.name
                why = self._need(search).value
                records.append(
                    {"step": "time", "shape": str(search.problem), "table": table, "why": why}
                )
        counts: Record = {
            "current": self.current,
            "to_time": len(self.shapes),
            "failed": len(self.refused),
            "left_out": self.left_out.total(),
        }
        return Section(f"{self.device.card} ({self.device.folder})", counts, self.sentence, records)

    def _need(self, search: Search) -> Need:
        return self.needs[search.problem, search.consumer.name]


class _Urgency(NamedTuple):
    """The sort key of a shape. The greatest is timed first."""

    lacks_row: bool
    is_out_of_date: bool
    """False if the shape is timed only because of `--all`."""
    total_us: float
    """The time that the models spend in the shape."""


def plan_night(
    calls: Mapping[Problem, int], card: Card, request: Request, tables: Tables, *, retime_all: bool
) -> NightPlan:
    """Returns the plan for one card, with missing rows before stale ones.

    Within each group, the shapes that take most of the models' time come first.

    Args:
        calls: How often the models call each shape.
        card: The GPU. In a dry run its `driver` is empty, because the GPU need not be present.
        retime_all: Whether to time the rows that are up to date too, after all the others.
    """
    device, planned = card.device, NightPlan(card.device)
    # Several of the models' shapes can round to one tuned shape, which is then timed once. Both
    # dicts are keyed by the tuned shape.
    searches_by_shape: dict[tuple[str, ...], dict[str, Search]] = {}
    call_counts: Counter[tuple[str, ...]] = Counter()
    for model_shape, count in calls.items():
        for search in _searches_for(model_shape, request, planned):
            key = search.problem.op, *search.problem.key
            by_consumer = searches_by_shape.setdefault(key, {})
            by_consumer.setdefault(search.consumer.name, search)
            call_counts[key] += count

    queue: list[tuple[_Urgency, list[Search]]] = []
    for key, by_consumer in searches_by_shape.items():
        # For each consumer, there is a search, the rows that its table holds, and a need or None.
        searches = list(by_consumer.values())
        problem = searches[0].problem
        stored = [
            ExistingRows.read(tables, search.consumer.table(problem, device), problem, device)
            for search in searches
        ]
        needs = _needs(searches, stored, card, request)
        if retime_all:
            needs = [need or Need.ASKED for need in needs]

        to_time = []
        for search, need in zip(searches, needs, strict=True):
            if need:
                to_time.append(search._replace(problem=problem))
                planned.needs[problem, search.consumer.name] = need
        if not to_time:
            planned.current += 1
            continue
        shape_calls = call_counts[key] / len(searches)  # each call was counted for each consumer
        urgency = _Urgency(
            lacks_row=Need.MISSING in needs,
            is_out_of_date=any(need not in (None, Need.ASKED) for need in needs),
            total_us=shape_calls * _expected_us(problem, stored, device),
        )
        queue.append((urgency, to_time))
    queue.sort(key=lambda entry: entry[0], reverse=True)
    planned.shapes = [searches for _, searches in queue]
    return planned


def _searches_for(given: Problem, request: Request, planned: NightPlan) -> list[Search]:
    """Returns a shape's searches. If it has none, the cause is recorded in `planned`."""
    device = planned.device
    try:
        return plan.searches_for(given, device, request)
    except TuneError as error:
        if error.reason.code == NO_TABLE:
            consumer = request.consumers_of(given)[0]
            planned.left_out[str(consumer.why_no_table(given, device))] += 1
        else:
            planned.refused.append(Outcome(given, device, Change.FAILED, reason=str(error)))
        return []


def _expected_us(problem: Problem, stored: Sequence[ExistingRows], device: Device) -> float:
    """Returns the time of one call of the shape, from a stored row or else from the roofline."""
    rows = []
    for existing in stored:
        if existing.own:
            rows.append(existing.own)
        rows += existing.borrowed
    if rows and rows[0].time_us:
        return rows[0].time_us
    return LAUNCH_US + problem.roofline_us(device)


def _needs(
    searches: Sequence[Search], stored: Sequence[ExistingRows], card: Card, request: Request
) -> list[Need | None]:
    """Returns why each consumer's row of one shape must be timed, or None where it is current."""
    needs = [
        _why_time(search, existing, card, request)
        for search, existing in zip(searches, stored, strict=True)
    ]
    # If no consumer has a row or a kernel for the shape, queue it anyway, so that the run reports
    # why it cannot be tuned.
    if not any(needs) and not any(existing.own for existing in stored):
        needs[0] = Need.MISSING
    return needs


def _why_time(search: Search, existing: ExistingRows, card: Card, request: Request) -> Need | None:
    """Returns why one consumer's row has to be timed, or None if it need not be.

    `existing.own` is the row that was tuned on this card. `existing.borrowed` has the rows that
    were imported, or tuned on another card that shares the table.
    """
    consumer, problem, families, space = search
    row = existing.own
    if row is None:
        for borrowed in existing.borrowed:
            if not consumer.why_cannot_run(problem, card.device, borrowed.candidate):
                return Need.BORROWED
        return Need.MISSING if has_candidate(families, problem, card.device, space) else None
    if space.deterministic and row["deterministic"] != "1":  # tonight needs another kernel
        return Need.MISSING
    try:
        need = why_stale(row, consumer, card)
    except TuneError:
        is_dry_run = not card.driver
        if not is_dry_run:
            raise
        need = None  # a dry run may have no toolchain to compare the row's with
    if need and need.needs_search:
        return need
    # If tonight's search is wider than the row's was, timing the row again is not enough.
    wanted_scope = scope_of(consumer, problem, families, request)
    return need if wanted_scope <= _scope_won(row) else Need.NARROW


def _scope_won(row: Row) -> set[str]:
    """Returns the searches that the row's kernel has won, in the words of the column `scope`.

    A word is a backend with optional suffixes, such as `ck` or `ck:exhaustive`.

    A deterministic kernel that won `ck` would also win
    `ck:deterministic`, which searches fewer kernels, so that word is added. It matters only to a
    deterministic run, for which the caller has already made sure that the kernel is deterministic.
    """
    implied = {word.replace(":exhaustive", "") + ":deterministic" for word in row.scope}
    return row.scope | implied
