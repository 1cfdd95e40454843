"""What a run is asked to do, and what comes of each shape."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tuner.devices import Device
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.tables.row import Row
from tuner.values import StrEnum


class Mode(StrEnum):
    PREDICT = "predict"
    GUIDED = "guided"
    EXHAUSTIVE = "exhaustive"


@dataclass(frozen=True)
class Request:
    problems: Sequence[Problem]
    """In the order in which they are taken."""
    results: Path
    targets: Sequence[Device] = ()
    """None means every GPU model that the executor has."""
    mode: Mode | None = None
    backends: tuple[str, ...] | None = None
    space: Space = field(default_factory=Space)
    budget_s: float | None = None
    lenient: bool = False
    """A shape that no kernel can run fails alone, instead of stopping the run before it starts."""
    started: float = field(default_factory=time.monotonic)
    """The budget runs from here."""

    @property
    def search_deadline(self) -> float:
        """No more candidates are screened; finalists may still meet."""
        return self._before_the_end(share=0.1, most_s=10)

    @property
    def deadline(self) -> float:
        """Unfinished shapes are given up, which leaves time to stop the workers."""
        return self._before_the_end(share=0.05, most_s=3)

    def _before_the_end(self, share: float, most_s: float) -> float:
        budget_s = self.budget_s or math.inf
        return self.started + budget_s - min(share * budget_s, most_s)


class Change(StrEnum):
    ADDED = "added"
    REPLACED = "replaced"
    REFRESHED = "refreshed"
    """The same kernel, timed again under a new toolchain."""
    KEPT = "kept"
    PREDICTED = "predicted"
    RESUMED = "resumed"
    """Finished by an interrupted run of the same command."""
    FAILED = "failed"
    LEFT = "left"
    """The budget ran out first."""


@dataclass(frozen=True)
class Outcome:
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
    """Why there is no row."""


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def start(self, shapes: int) -> None: ...

    def compiled(self, done: int, total: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...
