"""What a night has to time on one card, the most valuable first."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.devices import Card, Device
from tuner.errors import TuneError
from tuner.nightly.config import Source
from tuner.ops.problem import Problem
from tuner.search import field
from tuner.search.request import Change, Outcome, Request
from tuner.search.staleness import Need, need_of
from tuner.shapes.shape import Shape
from tuner.tables.lookup import Tables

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
    device = card.device
    tables = Tables(request.results, device)
    wanted, refused, current = [], [], 0
    for problem, calls in _calls(loaded, device).items():
        try:
            problem.require_fit(device)
            field.racing_families(problem, device, request)
        except TuneError as refusal:
            refused.append(Outcome(problem, device, Change.FAILED, reason=str(refusal)))
            continue
        row = tables.row(problem)
        is_allowed = not request.space.deterministic or (row and row["deterministic"] == "1")
        need = need_of(row if is_allowed else None, card)
        if need or retime_all:
            time_us = (row and row.time_us) or LAUNCH_US + problem.roofline_us(device)
            urgency = need is Need.MISSING, need is not None, calls * time_us
            wanted.append((urgency, problem, need))
        else:
            current += 1
    wanted.sort(key=lambda item: item[0], reverse=True)
    return Plan(device, {problem: need for _, problem, need in wanted}, current, refused)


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
