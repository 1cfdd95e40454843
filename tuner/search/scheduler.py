"""Which GPU takes which shape, and when a GPU is given up. It only keeps the books."""

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tuner.ops.problem import Problem

# While one race waits for its compiles, the others keep the GPU busy.
RACES_PER_GPU = 4
# Shapes that crashed on a GPU and then worked on another, before the GPU is blamed.
MAX_FAULTS = 3
SHARED_PAUSE_S = 5.0
MAX_PAUSES = 24


@dataclass(eq=False)
class GpuState:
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
        abandon: Hears of each shape that is left without a GPU, and why.
    """

    def __init__(
        self,
        gpus: Sequence[GpuState],
        problems: Sequence[Problem],
        note: Callable[[str], None],
        abandon: Callable[[Problem, str], None],
    ) -> None:
        self.live = list(gpus)
        self._waiting = collections.deque(problems)
        self._crashed_on: dict[Problem, list[GpuState]] = {}
        self._note, self._abandon = note, abandon
        self._last_loss = ""

    @property
    def is_done(self) -> bool:
        return not self._waiting and not any(gpu.racing for gpu in self.live)

    def deal(self) -> Iterator[tuple[GpuState, Problem]]:
        """Every shape that can start now, each with its GPU."""
        while dealt := self._next():
            gpu, problem = dealt
            self._waiting.remove(problem)
            gpu.racing.append(problem)
            yield dealt

    def finish(self, gpu: GpuState, problem: Problem, *, has_winner: bool) -> None:
        gpu.racing.remove(problem)
        gpu.pauses_in_a_row = 0
        for suspect in self._crashed_on.pop(problem, ()):
            if has_winner and suspect is not gpu:
                suspect.faults += 1
            if suspect.faults >= MAX_FAULTS:
                self.drop(suspect, f"{suspect.faults} shapes crashed there and ran elsewhere")

    def put_back(self, gpu: GpuState, problem: Problem) -> None:
        gpu.racing.remove(problem)
        self.add([problem])

    def add(self, problems: Sequence[Problem]) -> None:
        """They go first."""
        self._waiting.extendleft(reversed(problems))
        while self._waiting and not self.live:
            self._abandon(self._waiting.popleft(), f"no GPU is left: {self._last_loss}")

    def grants_second_opinion(self, gpu: GpuState, problem: Problem) -> bool:
        """For a shape whose kernels crashed: whether another GPU should try it."""
        crashed_on = self._crashed_on.setdefault(problem, [])
        crashed_on.append(gpu)
        return len(crashed_on) == 1 and len(self.live) > 1

    def pause(self, gpu: GpuState, cause: str) -> None:
        if gpu.paused_until > time.monotonic():
            return
        gpu.pauses_in_a_row += 1
        gpu.paused_until = time.monotonic() + SHARED_PAUSE_S
        if gpu.pauses_in_a_row > MAX_PAUSES:
            self.drop(gpu, cause)
        elif gpu.pauses_in_a_row == 1:
            self._note(f"Discarded timings on {gpu.label}, and waiting: {cause}.")

    def drop(self, gpu: GpuState, cause: str) -> None:
        if gpu in self.live:
            self.live.remove(gpu)
            self._last_loss = cause
            self._note(f"Dropped {gpu.label}: {cause}.")
            racing, gpu.racing = gpu.racing, []
            self.add(racing)

    def _next(self) -> tuple[GpuState, Problem] | None:
        """The least busy GPU goes first, and the last shapes wait for GPUs that are free."""
        now, is_alone = time.monotonic(), len(self.live) == 1
        room = RACES_PER_GPU if len(self._waiting) >= len(self.live) else 1
        ready = (gpu for gpu in self.live if len(gpu.racing) < room and gpu.paused_until <= now)
        for gpu in sorted(ready, key=lambda gpu: len(gpu.racing)):
            for problem in self._waiting:
                if is_alone or gpu not in self._crashed_on.get(problem, ()):
                    return gpu, problem
        return None
