"""What stands in the way of tuning a shape, or of exporting its winner, known before tuning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tuner.aiter import formats
from tuner.aiter.install import Install
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Role, explain_rejections, merged
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.shapes.shape import Shape, series_title

MAX_NAMES_SHOWN = 4
MAX_CAUSES_SHOWN = 10


@dataclass(frozen=True)
class Obstacle:
    cause: str
    stops_tuning: bool
    """Otherwise the shape can be tuned for dispatch, and not exported."""

    def __str__(self) -> str:
        return f"cannot be {'tuned' if self.stops_tuning else 'exported'}: {self.cause}"


def obstacle_to(problem: Problem, device: Device, install: Install | None) -> Obstacle | None:
    """One for a whole series. Ask at its smallest size, since larger ones may not fit in memory."""
    tuned = problem.as_tuned(device)
    if cause := _why_not_tunable(tuned, device):
        return Obstacle(cause, stops_tuning=True)
    if device.architecture.vendor == "amd" and not formats.format_of(tuned):
        return Obstacle("AITER has no table for this op, type or layout", stops_tuning=False)
    return None


def sift(
    shapes: Sequence[Shape], device: Device, install: Install | None
) -> dict[Obstacle | None, list[Shape]]:
    """The shapes by what stands in their way."""
    by_series = grouped(shapes, lambda shape: (shape.problem.op, shape.problem.series))
    found = {
        series: obstacle_to(min((s.problem for s in same), key=lambda p: p.size), device, install)
        for series, same in by_series.items()
    }
    return grouped(shapes, lambda shape: found[shape.problem.op, shape.problem.series])


def sentences(sifted: dict[Obstacle | None, list[Shape]], device: Device) -> Iterator[str]:
    blocked = [(obstacle, shapes) for obstacle, shapes in sifted.items() if obstacle]
    for obstacle, shapes in blocked[:MAX_CAUSES_SHOWN]:
        names = list(dict.fromkeys(s.layer or series_title(s.problem) for s in shapes))
        more = f" and {len(names) - MAX_NAMES_SHOWN:,} more" * (len(names) > MAX_NAMES_SHOWN)
        yield f"On {device.card}, {', '.join(names[:MAX_NAMES_SHOWN])}{more} {obstacle}."
    if rest := blocked[MAX_CAUSES_SHOWN:]:
        count = sum(len(shapes) for _, shapes in rest)
        yield f"{count:,} more shapes have other obstacles, which `tune coverage` lists."


def _why_not_tunable(problem: Problem, device: Device) -> str | None:
    try:
        problem.require_fit(device)
    except TuneError as error:
        return str(error).removeprefix(f"{problem}: ")
    families = [f for f in registry.families_for(problem, device) if f.role is not Role.RIVAL]
    if not families:
        return f"no kernel runs these types on {device.gfx}"
    rankings = []
    # A library has no space to search, so it answers at once.
    for family in sorted(families, key=lambda family: family.role is not Role.DEFAULT):
        rankings.append(family.rank(problem, device, Space(), 1))
        if rankings[-1].entries:
            return None
    return explain_rejections(merged(rankings).rejected)
