"""Looks shapes up in the tables as a consumer would, for `tune shapes`, `coverage` and `estimate`.

`Lookup` says which row a consumer uses for a shape, and at which sizes to tune a shape that has no
row. It also finds each `Obstacle`: a reason why tuning cannot help a layer at any size.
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
from tuner.tables.row import Row, card_model
from tuner.tables.series import Series
from tuner.tables.store import Tables, log_fault
from tuner.tabletools.sources import open_tables
from tuner.values import StrEnum

MAX_NAMES_SHOWN = 4
MAX_CAUSES_SHOWN = 10


class Step(StrEnum):
    """A step that must succeed before a tuned kernel runs a shape.

    A shape must be reached, then tuned, and then either dispatched or exported. The values complete
    the words "cannot be" in messages.
    """

    REACHED = "reached"
    """The server's call reads a table that tune can write."""
    TUNED = "tuned"
    """Some kernel supports the shape on the device."""
    DISPATCHED = "dispatched"
    """Dispatch can run such a kernel. This is the last step if the consumer is dispatch."""
    EXPORTED = "exported"
    """The row can be exported to another library. This is the last step for other consumers."""


@dataclass(frozen=True)
class Obstacle:
    """Says why a whole series fails at one step. An obstacle is known before any tuning."""

    step: Step
    cause: str

    def __str__(self) -> str:
        return f"cannot be {self.step}: {self.cause}"


@dataclass(frozen=True, slots=True)
class ShapeAnswer:
    """What a lookup does with one shape."""

    shape: Shape
    tier: Tier
    """How the kernel was found: in a row of the exact size, in a larger row, as a default, etc."""
    row: Row | None = None
    remark: str = ""
    """A note for the user, such as why a better row was skipped."""
    is_settled: bool = False
    """Whether tuning again is pointless, as when the shape's row did not beat AITER's kernel."""

    @property
    def is_covered(self) -> bool:
        """Whether the lookup found a row that was timed for this size or its bucket."""
        return self.tier.is_measured


class Lookup:
    """Makes one consumer's lookups, in one folder of tables and for one GPU.

    Args:
        results: The folder of tables.
        aiter_consumer: AITER's consumer. Its obstacles are reported whatever `consumer` is,
            because the user may export to it later. Its `install` is None if no AITER was found.
        on_fault: Is called with the error for each faulty line or file of the tables.
    """

    def __init__(
        self,
        consumer: Consumer,
        results: Path | None,
        device: Device,
        aiter_consumer: Aiter,
        on_fault: OnFault = log_fault,
    ) -> None:
        self.consumer, self.device = consumer, device
        self.last_step = Step.DISPATCHED if isinstance(consumer, Dispatch) else Step.EXPORTED
        self._results, self.aiter_consumer, self._on_fault = results, aiter_consumer, on_fault

    @functools.cached_property
    def tables(self) -> Tables:
        """The tables. They are opened late, since a shape list is often made before they exist."""
        return open_tables(self._results, self._on_fault)

    def series(self, problem: Problem) -> Series:
        """Returns the consumer's rows for the problem, at all sizes."""
        tuned = self.consumer.lookup_shape(problem, self.device)
        return self.tables.series(tuned, self.device, self.consumer.name)

    def find(self, shape: Shape) -> ShapeAnswer:
        """Returns the row that the consumer uses for a shape, or else the tier `DEFAULT`.

        The answer has a remark if a row was skipped, or if its row was timed on another card.
        """
        answers = self.consumer.lookup(self.tables, shape.problem, self.device)
        answer, passed_over = first_usable(answers)
        remark = ""
        for skipped in passed_over:
            if skipped.row:
                remark = f"skipped {skipped.row.place}: {skipped.reason}"
                break
        if answer:
            timed_on = answer.row.card if answer.row else ""
            if not remark and timed_on not in ("", card_model(self.device.card)):
                remark = f"the row was timed on {timed_on}"
            return ShapeAnswer(shape, answer.tier, answer.row, remark)
        is_settled = any(skipped.is_settled for skipped in passed_over)
        return ShapeAnswer(shape, Tier.DEFAULT, None, remark, is_settled)

    def buckets(self, problem: Problem, sizes: Collection[int]) -> Mapping[int, int | None]:
        """Maps each size to the size to tune for it, or to None if no row could ever be found."""
        return self.consumer.sizes_to_tune(self.tables, problem, self.device, sizes)

    def other_devices(self, problem: Problem) -> list[str]:
        """Returns the folders of the other devices that have rows of the problem's series."""
        return self.consumer.other_devices(self.tables, problem, self.device)

    def is_blocked_by(self, obstacle: Obstacle) -> bool:
        """Returns whether the obstacle affects this consumer.

        For example, a shape that cannot be exported is no obstacle to dispatch.
        """
        return obstacle.step in (Step.REACHED, Step.TUNED, self.last_step)

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Returns why the problem's series cannot be tuned, dispatched or exported, or None.

        The failing step depends on who has a kernel for the problem:

        - Neither dispatch nor AITER: the series cannot be tuned.
        - Only dispatch: the series cannot be exported.
        - Only AITER: the series cannot be dispatched, which matters only if this is dispatch.

        Pass the series' smallest size, because a larger one may not fit in memory.
        """
        device, problem = self.device, problem.lookup_shape(self.device)
        try:
            problem.require_fit(device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        why_not_dispatch = self._why_no_dispatch_kernel(problem)
        is_for_export = self.last_step is Step.EXPORTED
        if why_not_dispatch is None:  # the shape can be tuned, so only its export can fail
            if not device.is_amd and not is_for_export:
                return None  # AITER runs only on AMD GPUs, so its obstacles do not matter here
            # Listing AITER's kernels is slow, and its GEMMs pad any size. So the kernels are listed
            # only for a MoE layer that is to be exported.
            is_exported_moe = is_for_export and problem.op == "moe"
            why_not_aiter = self._why_not_aiter(problem, lists_kernels=is_exported_moe)
            return Obstacle(Step.EXPORTED, why_not_aiter) if why_not_aiter else None

        if why_not_aiter := self._why_not_aiter(problem, lists_kernels=True):
            cause = f"{why_not_dispatch}; {why_not_aiter}" if device.is_amd else why_not_dispatch
            return Obstacle(Step.TUNED, cause)
        # Only AITER may have a kernel, which is no obstacle if the row is to be exported.
        if is_for_export:
            return None
        if self.aiter_consumer.install:
            remedy = "AITER has a kernel for it, so pass --aiter"
        else:
            remedy = "AITER may have a kernel for it, so install AITER or pass --aiter"
        return Obstacle(Step.DISPATCHED, f"{why_not_dispatch}; {remedy}")

    def _why_not_aiter(self, problem: Problem, *, lists_kernels: bool) -> str | None:
        """Returns why AITER has no table for the problem or, with `lists_kernels`, no kernel."""
        if no_table := self.aiter_consumer.why_no_table(problem, self.device):
            return no_table.text
        return self.aiter_consumer.why_no_kernel(problem, self.device) if lists_kernels else None

    def _why_no_dispatch_kernel(self, problem: Problem) -> str | None:
        families = Dispatch().families(problem, self.device)
        # A family with the role `DEFAULT` is a library with no parameters to search. It is the
        # quickest to check, so it is sorted first.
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
    """Returns AITER's lookup if `aiter` names the folder of an AITER, and otherwise dispatch's.

    With `prefers_aiter`, the GPU decides instead, as it would for a server. An AMD GPU gets AITER's
    lookup if `aiter` is given or AITER is installed. Any other GPU always gets dispatch's lookup.
    """
    aiter_consumer = Aiter(Install.at(aiter) if aiter else installed())
    wants_aiter = device.is_amd if prefers_aiter else aiter is not None
    consumer = aiter_consumer if aiter_consumer.install and wants_aiter else Dispatch()
    return Lookup(consumer, results, device, aiter_consumer, on_fault)


def sentences(stopped: dict[Obstacle, list[Shape]], device: Device) -> Iterator[str]:
    """Yields a sentence for each obstacle, with the names of the layers that it stops."""
    for obstacle, shapes in list(stopped.items())[:MAX_CAUSES_SHOWN]:
        names = list(dict.fromkeys(s.layer or series_title(s.problem) for s in shapes))
        subject = ", ".join(names[:MAX_NAMES_SHOWN])
        if len(names) > MAX_NAMES_SHOWN:
            subject += f" and {len(names) - MAX_NAMES_SHOWN:,} more"
        if obstacle.step is Step.REACHED:  # a server may reach the same layer at other sizes
            sizes = [shape.problem.size for shape in shapes]
            subject += f" at {shapes[0].problem.axis}={_span(min(sizes), max(sizes))}"
        yield f"On {device.card}, {subject} {obstacle}."
    not_shown = list(stopped.values())[MAX_CAUSES_SHOWN:]
    count = sum(len(shapes) for shapes in not_shown)
    if count == 1:
        yield "1 more shape has another obstacle, which `tune coverage` lists."
    elif count:
        yield f"{count:,} more shapes have other obstacles, which `tune coverage` lists."


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"
