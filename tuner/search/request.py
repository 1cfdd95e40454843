"""What a run is asked to do, and what comes of each shape."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tuner.devices import Device
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.paths import aiter_root
from tuner.tables.policy import Change
from tuner.tables.row import Row
from tuner.tables.store import Kind
from tuner.values import StrEnum

PROGRESS_INTERVAL_S = 0.2


class Mode(StrEnum):
    """How many candidates are timed: none, the promising ones, or all."""

    PREDICT = "predict"
    GUIDED = "guided"
    EXHAUSTIVE = "exhaustive"


@dataclass(frozen=True)
class Request:
    """The shapes to tune, the folder for their tables, and the limits of the search."""

    problems: Sequence[Problem]
    """In the order in which they are taken."""
    results: Path
    targets: Sequence[Device] = ()
    """Empty means every GPU model that the executor has."""
    mode: Mode | None = None
    """None means guided where the target GPU is present, and a prediction elsewhere."""
    backends: tuple[str, ...] | None = None
    space: Space = field(default_factory=Space)
    """With `space.exportable`, the whole search is for the exportable table."""
    searches_exports: bool = field(default_factory=lambda: aiter_root() is not None)
    """Exportable candidates get a full search of their own, and not only a few tries."""
    budget_s: float | None = None
    lenient: bool = False
    """A shape that no kernel can run fails alone, instead of stopping the run before it starts."""
    started: float = field(default_factory=time.monotonic)
    """The budget runs from here."""

    @property
    def search_deadline(self) -> float:
        """No more candidates are screened; finalists may still meet."""
        return self._before_the_end(share=0.1, max_s=10)

    @property
    def deadline(self) -> float:
        """Unfinished shapes are given up, which leaves time to stop the workers."""
        return self._before_the_end(share=0.05, max_s=3)

    def _before_the_end(self, share: float, max_s: float) -> float:
        budget_s = self.budget_s or math.inf
        return self.started + budget_s - min(share * budget_s, max_s)


@dataclass(frozen=True)
class Outcome:
    """What came of one shape on one device."""

    problem: Problem
    device: Device
    change: Change
    row: Row | None = None
    """The winner, with this run's figures even where the table keeps its own."""
    previous: Row | None = None
    previous_us: float | None = None
    """What the previous row's kernel took in this run."""
    valid: int = 0
    timed: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    reason: str = ""
    """Why there is no row, or why the table's row could not be timed."""
    kind: Kind = Kind.MEASURED
    """The table that `row` and `previous` belong to."""
    exportable: Row | None = None
    """The winner among the exportable candidates."""
    rival_faults: Mapping[str, str] = field(default_factory=dict)
    """By backend: why a rival that was in the race has no time."""


class Progress(Protocol):
    """Where a run tells the user how it is going."""

    def note(self, text: str) -> None: ...

    def start(self, shapes: int) -> None: ...

    def compiled(self, done: int, total: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...
