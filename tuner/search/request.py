"""Defines `Request`, which says what a run should tune and within which limits.

The commands build a request from their flags. `plan.validate` turns it into a `Task` for each
shape. A consumer is a reader of the tuned tables, such as tune's own dispatch or AITER.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tuner.consumers.base import Consumer
from tuner.consumers.dispatch import Dispatch
from tuner.devices import Device
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search import settings
from tuner.search.outcome import Outcome
from tuner.search.settings import SearchSettings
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
    """The shapes, in the order in which they are tuned."""
    results: Path
    targets: Sequence[Device] = ()
    """The GPU models to tune for. Empty means all the models that the executor has."""
    mode: Mode | None = None
    """None means guided where the target GPU is present, and a prediction elsewhere."""
    backends: tuple[str, ...] | None = None
    space: Space = field(default_factory=Space)
    """The kernels that the search may try."""
    consumers: Sequence[Consumer] = (Dispatch(),)
    """The consumers to tune for. A consumer skips each shape for which it has no table."""
    routes: Mapping[Problem, Sequence[Consumer]] = field(default_factory=dict)
    """The consumers of particular shapes, which replace `consumers` for those shapes."""
    budget_s: float | None = None
    lenient: bool = False
    """Whether a shape that no kernel can run fails alone, instead of stopping the whole run."""
    started: float = field(default_factory=time.monotonic)
    """The time on the monotonic clock from which the budget runs."""
    settings: SearchSettings = field(default_factory=lambda: settings.DEFAULTS)

    @property
    def search_deadline(self) -> float:
        """The moment after which no new candidate is tried. Finalists may still be timed."""
        return self._before_the_end(share=0.1, max_s=10)

    @property
    def deadline(self) -> float:
        """The moment at which unfinished shapes are given up, in time to stop the workers."""
        return self._before_the_end(share=0.05, max_s=3)

    @property
    def is_exhaustive(self) -> bool:
        """Whether every candidate is timed. That is the default if `--kernel` names kernels."""
        return self.mode is Mode.EXHAUSTIVE or (not self.mode and self.space.has_kernels_from_flag)

    def consumers_of(self, problem: Problem) -> Sequence[Consumer]:
        return self.routes.get(problem, self.consumers)

    def _before_the_end(self, share: float, max_s: float) -> float:
        """Returns the budget's end less a margin: `share` of the budget, but at most `max_s`."""
        budget_s = self.budget_s or math.inf
        return self.started + budget_s - min(share * budget_s, max_s)


@dataclass(frozen=True)
class Task:
    """One shape, and the consumers for which the shape is tuned."""

    problem: Problem
    consumers: tuple[Consumer, ...]
    retimed: frozenset[str] = frozenset()
    """The names of the consumers that skip the search. For these consumers, only the existing row's
    kernel and the default kernel are timed again."""


class Progress(Protocol):
    """Receives a run's notes and progress, to show them to the user."""

    def note(self, text: str) -> None: ...

    def start(self, shapes: int) -> None: ...

    def compiled(self, done: int, total: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...
