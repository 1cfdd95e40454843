"""What a night has to time on one card, the most valuable first."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.devices import Card, Device
from tuner.nightly.config import Source
from tuner.ops.problem import Problem
from tuner.search.plan import racing_families, refusals
from tuner.search.request import Outcome, Request
from tuner.search.results import DeviceTables
from tuner.shapes.shape import Shape
from tuner.tables.policy import DISPATCHED, Change, Need, need_of
from tuner.tables.row import Row
from tuner.tables.store import Kind

# What even the smallest kernel takes. It only orders shapes that have no time yet.
LAUNCH_US = 4

Loaded = Sequence[tuple[Source, Sequence[Shape]]]


@dataclass(frozen=True)
class Plan:
    device: Device
    needs: Mapping[Problem, Need | None]
    """In the order of the work. None for a current row that is timed again on request."""
    current: int
    """Rows that are left alone."""
    refused: Sequence[Outcome]
    """Shapes that this device cannot run."""


def plan(loaded: Loaded, card: Card, request: Request, *, retime_all: bool) -> Plan:
    """Missing rows, then stale ones; each group by the time that its shapes cost the models."""
    device, calls = card.device, _calls(loaded, card.device)
    tables = DeviceTables(request.results, device)
    reasons = refusals(calls, device, request)
    wanted, refused, current = [], [], 0
    for problem, count in calls.items():
        if reason := reasons.get(problem) or tables.refusal(problem):
            refused.append(Outcome(problem, device, Change.FAILED, reason=reason))
            continue
        row = _row_to_keep_current(problem, tables, request)
        is_allowed = not request.space.deterministic or (row and row["deterministic"] == "1")
        need = need_of(row if is_allowed else None, card)
        if need or retime_all:
            time_us = (row and row.time_us) or LAUNCH_US + problem.roofline_us(device)
            urgency = need is Need.MISSING, need is not None, count * time_us
            wanted.append((urgency, problem, need))
        else:
            current += 1
    wanted.sort(key=lambda item: item[0], reverse=True)
    return Plan(device, {problem: need for _, problem, need in wanted}, current, refused)


def _row_to_keep_current(problem: Problem, tables: DeviceTables, request: Request) -> Row | None:
    """The row that dispatch runs, or the exportable one where no other is asked for or possible."""
    exportable = tables.incumbents(problem, Kind.EXPORTABLE).main
    if request.space.exportable:
        return exportable
    if (served := tables.incumbents(problem, Kind.MEASURED).served) or not exportable:
        return served
    families = (f for f in racing_families(problem, tables.device, request) if f.role in DISPATCHED)
    can_be_served = any(f.rank(problem, tables.device, request.space, 1).entries for f in families)
    return None if can_be_served else exportable


def _calls(loaded: Loaded, device: Device) -> dict[Problem, int]:
    """Summed over the sources. Shapes that share a row count as the first of them."""
    first: dict[tuple[str, ...], Problem] = {}
    calls: dict[Problem, int] = defaultdict(int)
    for source, shapes in loaded:
        if not source.targets or device.key in {target.key for target in source.targets}:
            for shape in shapes:
                tuned = shape.problem.as_tuned(device)
                calls[first.setdefault((tuned.op, *tuned.key), tuned)] += (
                    source.weight * shape.calls
                )
    return calls
