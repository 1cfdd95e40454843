"""Assigns shapes to GPUs, and drops the GPUs that keep failing."""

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
    """One GPU's shapes and its record of trouble."""

    label: str
    racing: list[Problem] = field(default_factory=list)
    faults: int = 0
    pauses_in_a_row: int = 0
    paused_until: float = 0


class Scheduler:
    """Deals distinct shapes, in their order, to the GPUs that have room.

    Each shape that is dealt comes back through `finish`, `put_back` or its GPU's `drop`.

    Args:
        note: Tells the user of a GPU's trouble.
        abandon: Is called with each shape that is left without a GPU, and the reason.
        is_ready: Says whether the shapes that this one waits for have finished.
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
        self._waiting = collections.deque(problems)
        self._crashed_on: dict[Problem, list[GpuState]] = {}
        self._note, self._abandon = note, abandon
        self._last_loss = ""

    @property
    def is_done(self) -> bool:
        return not self._waiting and not any(gpu.racing for gpu in self.live)

    def deal(self) -> Iterator[tuple[GpuState, Problem]]:
        """Yields every shape that can start now, each with its GPU."""
        while dealt := self._next():
            gpu, problem = dealt
            self._waiting.remove(problem)
            gpu.racing.append(problem)
            yield dealt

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
        gpu.racing.remove(problem)
        self.add([problem])

    def add(self, problems: Sequence[Problem]) -> None:
        """Puts shapes at the head of the queue."""
        self._waiting.extendleft(reversed(problems))
        while self._waiting and not self.live:
            self._abandon(self._waiting.popleft(), f"no GPU is left: {self._last_loss}")

    def grants_second_opinion(self, gpu: GpuState, problem: Problem) -> bool:
        """Returns whether another GPU should try a shape whose kernels crashed on this one."""
        crashed_on = self._crashed_on.setdefault(problem, [])
        crashed_on.append(gpu)
        return len(crashed_on) == 1 and len(self.live) > 1

    def pause(self, gpu: GpuState, cause: str) -> None:
        """Leaves a GPU alone for a while, or drops it after too many pauses in a row."""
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
            self._last_loss = cause
            self._note(f"Dropped {gpu.label}: {cause}.")
            racing, gpu.racing = gpu.racing, []
            self.add(racing)

    def _next(self) -> tuple[GpuState, Problem] | None:
        """Returns the least busy GPU and a shape for it.

        Once there are fewer waiting shapes than GPUs, a shape starts only on an idle GPU.
        """
        now, is_alone = time.monotonic(), len(self.live) == 1
        room = self._settings.races_per_gpu if len(self._waiting) >= len(self.live) else 1
        ready = (gpu for gpu in self.live if len(gpu.racing) < room and gpu.paused_until <= now)
        for gpu in sorted(ready, key=lambda gpu: len(gpu.racing)):
            for problem in itertools.islice(self._waiting, LOOK_AHEAD):
                has_crashed_there = gpu in self._crashed_on.get(problem, ())
                if (is_alone or not has_crashed_there) and self._is_ready(problem):
                    return gpu, problem
        return None
