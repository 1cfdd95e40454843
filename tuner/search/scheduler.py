"""Assigns shapes to GPUs, and drops the GPUs that keep failing.

The tuning of one shape is a race, and each GPU runs a few races at once. The scheduler only keeps
the queue and the counts; `driver.Driver` sends the shapes and reports back how each race ended.
"""

import collections
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tuner.ops.problem import Problem
from tuner.search.settings import DEFAULTS, SearchSettings

# If the head of the queue is not ready, any ready shape among the first this many may start.
LOOK_AHEAD = 64


@dataclass(eq=False)
class GpuState:
    """The shapes that one GPU is tuning, and the counts that decide when the GPU is dropped."""

    label: str
    racing: list[Problem] = field(default_factory=list)
    faults: int = 0
    """How many shapes crashed on this GPU and then worked on another."""
    pauses_in_a_row: int = 0
    """How often the GPU was paused, because another process used it, since its last race ended."""
    paused_until: float = 0


class Scheduler:
    """Assigns distinct shapes, in their order, to the GPUs that can take another race.

    Each shape that `deal` yields comes back through `finish`, `put_back` or its GPU's `drop`.

    Args:
        note: Shows the user a message when a GPU is paused or dropped.
        abandon: Is called with each shape that is left without a GPU, and the reason.
        is_ready: Says whether a shape may start, because the shapes that it learns from are done.
    """

    def __init__(
        self,
        gpus: Sequence[GpuState],
        problems: Sequence[Problem],
        note: Callable[[str], None],
        abandon: Callable[[Problem, str], None],
        is_ready: Callable[[Problem], bool] = lambda _: True,
        settings: SearchSettings = DEFAULTS,
    ) -> None:
        self._is_ready, self._settings = is_ready, settings
        self.live = list(gpus)
        """The GPUs that have not been dropped."""
        self._waiting = collections.deque(problems)
        self._crashed_on: dict[Problem, list[GpuState]] = {}
        self._note, self._abandon = note, abandon
        self._last_drop_cause = ""

    @property
    def is_done(self) -> bool:
        return not self._waiting and not any(gpu.racing for gpu in self.live)

    def deal(self) -> Iterator[tuple[GpuState, Problem]]:
        """Yields every shape that can start now, each with its GPU."""
        while assignment := self._next_assignment():
            gpu, problem = assignment
            self._waiting.remove(problem)
            gpu.racing.append(problem)
            yield assignment

    def finish(self, gpu: GpuState, problem: Problem, *, has_winner: bool) -> None:
        """Ends a shape's race.

        If the shape has a winner here after it crashed on another GPU, that GPU is charged a fault.
        """
        gpu.racing.remove(problem)
        gpu.pauses_in_a_row = 0
        for suspect in self._crashed_on.pop(problem, ()):
            if has_winner and suspect is not gpu:
                suspect.faults += 1
            if suspect.faults >= self._settings.max_gpu_faults:
                self.drop(suspect, f"{suspect.faults} shapes crashed there and ran elsewhere")

    def put_back(self, gpu: GpuState, problem: Problem) -> None:
        """Takes an unfinished shape from its GPU, and returns it to the head of the queue."""
        gpu.racing.remove(problem)
        self.add([problem])

    def add(self, problems: Sequence[Problem]) -> None:
        """Puts shapes at the head of the queue, or abandons them if no GPU is left."""
        self._waiting.extendleft(reversed(problems))
        while self._waiting and not self.live:
            self._abandon(self._waiting.popleft(), f"no GPU is left: {self._last_drop_cause}")

    def should_retry_elsewhere(self, gpu: GpuState, problem: Problem) -> bool:
        """Records that a shape's kernels crashed on `gpu`, and returns whether to retry elsewhere.

        A shape gets one retry, if another GPU is left.
        """
        crashed_on = self._crashed_on.setdefault(problem, [])
        crashed_on.append(gpu)
        return len(crashed_on) == 1 and len(self.live) > 1

    def pause(self, gpu: GpuState, cause: str) -> None:
        """Pauses a GPU that another process uses, or drops it after too many pauses in a row."""
        if gpu.paused_until > time.monotonic():
            return
        gpu.pauses_in_a_row += 1
        gpu.paused_until = time.monotonic() + self._settings.shared_pause_s
        if gpu.pauses_in_a_row > self._settings.max_pauses:
            self.drop(gpu, cause)
        elif gpu.pauses_in_a_row == 1:
            self._note(f"Discarded timings on {gpu.label}, and waiting: {cause}.")

    def drop(self, gpu: GpuState, cause: str) -> None:
        """Stops using a GPU, and puts its running shapes back in the queue."""
        if gpu in self.live:
            self.live.remove(gpu)
            self._last_drop_cause = cause
            self._note(f"Dropped {gpu.label}: {cause}.")
            racing, gpu.racing = gpu.racing, []
            self.add(racing)

    def _next_assignment(self) -> tuple[GpuState, Problem] | None:
        """Returns the least busy GPU that can start a shape, with that shape.

        Once there are fewer waiting shapes than GPUs, a shape starts only on an idle GPU, which
        spreads the last shapes out. A shape does not return to a GPU on which it crashed, unless
        that is the only GPU.
        """
        now = time.monotonic()
        is_only_gpu = len(self.live) == 1
        max_races = self._settings.races_per_gpu if len(self._waiting) >= len(self.live) else 1
        free = [gpu for gpu in self.live if len(gpu.racing) < max_races and gpu.paused_until <= now]
        for gpu in sorted(free, key=lambda gpu: len(gpu.racing)):
            for problem in itertools.islice(self._waiting, LOOK_AHEAD):
                has_crashed_there = gpu in self._crashed_on.get(problem, ())
                if (is_only_gpu or not has_crashed_there) and self._is_ready(problem):
                    return gpu, problem
        return None
