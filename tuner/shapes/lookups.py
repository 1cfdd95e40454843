"""Wraps one consumer's lookup on one card, for `tune shapes`, `coverage` and `estimate`.

It says what serves a shape, at which sizes to tune it, and why tuning it would be in vain.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter.consumer import Aiter
from tuner.aiter.install import Install, installed
from tuner.consumers.base import Consumer
from tuner.consumers.dispatch import Dispatch
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.families import has_candidate, why_no_kernel
from tuner.shapes.shape import Shape, series_title
from tuner.tables.answer import Tier, first_usable
from tuner.tables.reading import OnFault
from tuner.tables.row import Row
from tuner.tables.series import Series
from tuner.tables.store import Tables, log_fault
from tuner.tabletools.sources import open_tables
from tuner.values import StrEnum

MAX_NAMES_SHOWN = 4
MAX_CAUSES_SHOWN = 10


class Step(StrEnum):
    """A step on a shape's way to a server."""

    REACHED = "reached"
    TUNED = "tuned"
    DISPATCHED = "dispatched"
    EXPORTED = "exported"


@dataclass(frozen=True)
class Obstacle:
    """Says why a whole series cannot get past one step. It is known before any tuning."""

    step: Step
    cause: str

    def __str__(self) -> str:
        return f"cannot be {self.step}: {self.cause}"


@dataclass(frozen=True, slots=True)
class ShapeAnswer:
    """What a lookup does with one shape."""

    shape: Shape
    tier: Tier
    row: Row | None = None
    remark: str = ""
    is_settled: bool = False
    """Whether the shape was tuned, and tuning it again would not get it a row."""

    @property
    def is_covered(self) -> bool:
        """Whether a row that was timed serves the shape."""
        return self.tier.is_measured


class Lookup:
    """A consumer, with the tables and the card that it looks shapes up for.

    Args:
        exporter: AITER, whose obstacles are reported too, because the user may export to it later.
    """

    def __init__(
        self,
        consumer: Consumer,
        results: Path | None,
        device: Device,
        exporter: Aiter,
        on_fault: OnFault = log_fault,
    ) -> None:
        self.consumer, self.device = consumer, device
        self.last_step = Step.DISPATCHED if isinstance(consumer, Dispatch) else Step.EXPORTED
        self._results, self.exporter, self._on_fault = results, exporter, on_fault

    @functools.cached_property
    def tables(self) -> Tables:
        """The tables. They are opened late, since a shape list is often made before they exist."""
        return open_tables(self._results, self._on_fault)

    def series(self, problem: Problem) -> Series:
        tuned = self.consumer.as_tuned(problem, self.device)
        return self.tables.series(tuned, self.device, self.consumer.name)

    def find(self, shape: Shape) -> ShapeAnswer:
        answers = self.consumer.lookup(self.tables, shape.problem, self.device)
        answer, passed_over = first_usable(answers)
        remarks = (
            f"passed over {other.row.place}: {other.reason}" for other in passed_over if other.row
        )
        remark = next(remarks, "")
        if answer:
            return ShapeAnswer(shape, answer.tier, answer.row, remark)
        is_settled = any(other.is_settled for other in passed_over)
        return ShapeAnswer(shape, Tier.DEFAULT, None, remark, is_settled)

    def buckets(self, problem: Problem, sizes: Collection[int]) -> Mapping[int, int | None]:
        """Maps each size to the size at which a new row would serve it, or to None if none can."""
        return self.consumer.sizes_to_tune(self.tables, problem, self.device, sizes)

    def other_devices(self, problem: Problem) -> list[str]:
        """Returns the folders of the other devices that have rows of the problem's series."""
        return self.consumer.other_devices(self.tables, problem, self.device)

    def stops_at(self, obstacle: Obstacle) -> bool:
        return obstacle.step in (Step.REACHED, Step.TUNED, self.last_step)

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Returns why the problem's series cannot be tuned, dispatched or exported, or None.

        Pass the series' smallest size, because a larger one may not fit in memory.
        """
        device, problem = self.device, problem.as_tuned(self.device)
        try:
            problem.require_fit(device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        ours = self._why_no_kernel(Dispatch(), problem)
        if ours is None and not (device.is_amd or self.last_step is Step.EXPORTED):
            return None
        reason = self.exporter.why_no_table(problem, device)
        theirs = reason.text if reason else None
        # AITER's GEMMs pad any size, and listing its kernels takes long.
        if not theirs and (ours or (self.last_step is Step.EXPORTED and problem.op == "moe")):
            theirs = self.exporter.why_no_kernel(problem, device)
        if ours is None:
            return Obstacle(Step.EXPORTED, theirs) if theirs else None
        if theirs:
            return Obstacle(Step.TUNED, f"{ours}; {theirs}" if device.is_amd else ours)
        if self.last_step is Step.EXPORTED:
            return None
        remedy = "may: install it, or name it with --aiter"
        remedy = "do, with --aiter" if self.exporter.install else remedy
        return Obstacle(Step.DISPATCHED, f"{ours}; AITER's own kernels {remedy}")

    def _why_no_kernel(self, consumer: Consumer, problem: Problem) -> str | None:
        # A library has no space to search, so it answers at once and goes first.
        families = consumer.families(problem, self.device)
        families = sorted(families, key=lambda family: family.role is not Role.DEFAULT)
        if has_candidate(families, problem, self.device, Space()):
            return None
        if not families:
            return f"no kernel of ours runs these types on {self.device.gfx}"
        return why_no_kernel(families, problem, self.device, Space())


def open_lookup(
    results: Path | None,
    device: Device,
    aiter: Path | None,
    *,
    prefers_aiter: bool = False,
    on_fault: OnFault = log_fault,
) -> Lookup:
    """Returns the lookup of the AITER in a folder, or else dispatch's.

    With `prefers_aiter`, it returns what a server would use. On an AMD GPU that is the named or
    installed AITER, if there is one. On any other GPU it is always dispatch.
    """
    exporter = Aiter(Install.at(aiter) if aiter else installed())
    is_wanted = device.is_amd if prefers_aiter else aiter
    consumer = exporter if exporter.install and is_wanted else Dispatch()
    return Lookup(consumer, results, device, exporter, on_fault)


def sentences(stopped: dict[Obstacle, list[Shape]], device: Device) -> Iterator[str]:
    """Yields a sentence for each obstacle, with the names of the layers that it stops."""
    for obstacle, shapes in list(stopped.items())[:MAX_CAUSES_SHOWN]:
        names = list(dict.fromkeys(s.layer or series_title(s.problem) for s in shapes))
        subject = ", ".join(names[:MAX_NAMES_SHOWN])
        if len(names) > MAX_NAMES_SHOWN:
            subject += f" and {len(names) - MAX_NAMES_SHOWN:,} more"
        if obstacle.step is Step.REACHED:
            sizes = [shape.problem.size for shape in shapes]
            subject += f" at {shapes[0].problem.axis}={_span(min(sizes), max(sizes))}"
        yield f"On {device.card}, {subject} {obstacle}."
    if count := sum(map(len, list(stopped.values())[MAX_CAUSES_SHOWN:])):
        yield f"{count:,} more shapes have other obstacles, which `tune coverage` lists."


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"
