"""Decides which shapes a nightly run times.

A shape is timed if its row is missing or stale, or came from a narrower or an interrupted search.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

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
from tuner.search.ruling import Held
from tuner.tables.layout import DISPATCH
from tuner.tables.store import Tables
from tuner.tabletools.sections import Record, Section

# Even the smallest kernel takes about this long. It only orders shapes that have no time yet.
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
    """How many shapes are left alone."""
    refused: list[Outcome] = field(default_factory=list)
    """The shapes that this card cannot run."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many shapes the night's consumer has no table for, by cause."""

    @property
    def tasks(self) -> list[Task]:
        tasks = []
        for searches in self.shapes:
            retimed = [s.consumer.name for s in searches if not self._need(s).needs_search]
            tasks.append(plan.task_of(searches, retimed))
        return tasks

    @property
    def sentence(self) -> str:
        needs = Counter(self._need(searches[0]) for searches in self.shapes)
        causes = "; ".join(f"{count:,}: {need}" for need, count in needs.items())
        to_time = f"{len(self.shapes):,} to time ({causes})" if needs else "nothing to time"
        left_out = (f" Left out {count:,}: {why}." for why, count in self.left_out.items())
        return f"{self.current:,} current, {to_time}.{''.join(left_out)}"

    @property
    def needs_attention(self) -> bool:
        return bool(self.refused)

    def section(self) -> Section:
        records: list[Record] = [
            {"step": "fails", "shape": str(outcome.problem), "table": "", "why": outcome.reason}
            for outcome in self.refused
        ]
        for search in (search for searches in self.shapes for search in searches):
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


def plan_night(
    calls: Mapping[Problem, int], card: Card, request: Request, tables: Tables, *, retime_all: bool
) -> NightPlan:
    """Returns the plan for one card, with missing rows before stale ones.

    Within each group, the shapes that take most of the models' time come first.

    Args:
        calls: How often the models call each shape.
        card: The GPU. If it has no driver, it stands for a GPU that is not present.
    """
    device, planned = card.device, NightPlan(card.device)
    by_shape: dict[tuple[str, ...], dict[str, Search]] = {}
    counts: Counter[tuple[str, ...]] = Counter()
    for given, count in calls.items():
        try:
            searches = plan.searches_for(given, device, request)
        except TuneError as error:
            if error.reason.code == NO_TABLE:
                planned.left_out[
                    str(request.consumers_of(given)[0].why_no_table(given, device))
                ] += 1
            else:
                planned.refused.append(Outcome(given, device, Change.FAILED, reason=str(error)))
            continue
        for search in searches:
            key = search.problem.op, *search.problem.key
            by_shape.setdefault(key, {}).setdefault(search.consumer.name, search)
            counts[key] += count
    wanted = []
    for key, by_consumer in by_shape.items():
        searches = list(by_consumer.values())
        problem = searches[0].problem
        held = [
            Held.read(tables, s.consumer.table(problem, device), problem, device) for s in searches
        ]
        needs = [_need(*each, card, request) for each in zip(searches, held, strict=True)]
        if not any(needs) and not any(each.own for each in held):
            needs[0] = Need.MISSING  # no consumer has a kernel, and the race will say why
        if retime_all:
            needs = [need or Need.ASKED for need in needs]
        due = [(s._replace(problem=problem), n) for s, n in zip(searches, needs, strict=True) if n]
        if not due:
            planned.current += 1
            continue
        planned.needs |= {(problem, search.consumer.name): need for search, need in due}
        rows = (row for each in held for row in (each.own, *each.borrowed) if row)
        time_us = next((row.time_us for row in rows), None) or LAUNCH_US + problem.roofline_us(
            device
        )
        is_due = any(need is not Need.ASKED for _, need in due)
        # Missing rows go first, then stale ones. Within each, the most total time goes first.
        urgency = Need.MISSING in needs, is_due, counts[key] / len(searches) * time_us
        wanted.append((urgency, [search for search, _ in due]))
    wanted.sort(key=lambda item: item[0], reverse=True)
    planned.shapes = [searches for _, searches in wanted]
    return planned


def _need(search: Search, held: Held, card: Card, request: Request) -> Need | None:
    """Returns why one consumer's row has to be timed, if it has to."""
    consumer, problem, families, space = search
    row = held.own
    if row is None:
        if any(
            not consumer.why_cannot_run(problem, card.device, r.candidate) for r in held.borrowed
        ):
            return Need.BORROWED
        return Need.MISSING if has_candidate(families, problem, card.device, space) else None
    if space.deterministic and row["deterministic"] != "1":
        return Need.MISSING
    try:
        need = why_stale(row, consumer, card)
    except TuneError:
        if card.driver:
            raise
        need = None  # a dry run may have no toolchain to compare the row's with
    if need and need.needs_search:
        return need
    # A deterministic kernel that won the whole search would also win the deterministic one.
    searched = row.scope | {
        word.replace(":exhaustive", "") + ":deterministic" for word in row.scope
    }
    return need if scope_of(consumer, problem, families, request) <= searched else Need.NARROW
