"""Which GPU takes which shape, and when a GPU is given up. All its methods are thread-safe."""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from tuner.measure.trial import Bench, GpuLostError, SharedGpuError
from tuner.ops.problem import Problem

# While one race waits for its compiles, the others keep the GPU busy.
RACES_PER_GPU = 4
# Shapes that crashed on a GPU and then worked on another, before the GPU is blamed.
MAX_FAULTS = 3
SHARED_PAUSE_S = 5.0
MAX_PAUSES = 24

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(eq=False)
class Slot:
    """One GPU's standing."""

    bench: Bench
    races: int = 0
    faults: int = 0
    upsets: int = 0
    """Counts its pauses and its loss. A race during which this changes is void."""
    pauses_in_a_row: int = 0
    paused_until: float = 0


@dataclass(eq=False)
class Job:
    place: int
    problem: Problem
    crashed_on: list[Slot] = field(default_factory=list)


class Schedule:
    """A GPU takes the next shape when it has room. Each job taken is settled exactly once."""

    def __init__(
        self,
        benches: Sequence[Bench],
        problems: Sequence[Problem],
        note: Callable[[str], None],
        abandon: Callable[[Problem, str], None],
    ) -> None:
        self.slots = [Slot(bench) for bench in benches]
        self._live = set(self.slots)
        self._waiting = collections.deque(Job(*placed) for placed in enumerate(problems))
        self._open = len(problems)
        self._note, self._abandon = note, abandon
        self._last_loss = ""
        self._changed = threading.Condition()

    def take(self, slot: Slot) -> Job | None:
        """Waits for this GPU's next job. None once it will get no more."""
        with self._changed:
            while slot in self._live and self._open:
                pause_s = slot.paused_until - time.monotonic()
                if pause_s <= 0 and (job := self.take_now(slot)):
                    return job
                self._changed.wait(pause_s if pause_s > 0 else None)
        return None

    def take_now(self, slot: Slot) -> Job | None:
        """None if the GPU has to wait."""
        with self._changed:
            job = self._next_for(slot) if slot in self._live and self._has_room(slot) else None
            if job:
                self._waiting.remove(job)
                slot.races += 1
                self._changed.notify_all()
            return job

    def finish(self, slot: Slot, job: Job, *, has_winner: bool) -> None:
        with self._changed:
            slot.races -= 1
            slot.pauses_in_a_row = 0
            self._open -= 1
            for suspect in job.crashed_on if has_winner else ():
                suspect.faults += suspect is not slot
                if suspect.faults >= MAX_FAULTS:
                    self.drop(suspect, f"{suspect.faults} shapes crashed there and ran elsewhere")
            self._changed.notify_all()

    def put_back(self, slot: Slot, job: Job) -> None:
        with self._changed:
            slot.races -= 1
            self._waiting.appendleft(job)
            self._abandon_if_no_gpu()
            self._changed.notify_all()

    def grants_second_opinion(self, slot: Slot, job: Job) -> bool:
        """For a shape whose kernels crashed: whether another GPU should try it."""
        with self._changed:
            job.crashed_on.append(slot)
            return len(job.crashed_on) == 1 and bool(self._live - {slot})

    def pause(self, slot: Slot, cause: str) -> None:
        with self._changed:
            slot.upsets += 1
            if slot.paused_until > time.monotonic():
                return
            slot.pauses_in_a_row += 1
            slot.paused_until = time.monotonic() + SHARED_PAUSE_S
            if slot.pauses_in_a_row > MAX_PAUSES:
                self.drop(slot, cause)
            elif slot.pauses_in_a_row == 1:
                self._note(f"Discarded timings on {slot.bench.card.label}, and waiting: {cause}.")

    def drop(self, slot: Slot, cause: str) -> None:
        with self._changed:
            if slot in self._live:
                self._live.remove(slot)
                slot.upsets += 1
                self._last_loss = cause
                self._note(f"Dropped {slot.bench.card.label}: {cause}.")
                self._abandon_if_no_gpu()
                self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._live.clear()
            self._changed.notify_all()

    def _has_room(self, slot: Slot) -> bool:
        """The least busy GPU goes first, and the last shapes wait for GPUs that are free."""
        if not slot.races:
            return True
        if slot.races >= RACES_PER_GPU or len(self._waiting) < len(self._live):
            return False
        now = time.monotonic()
        return all(slot.races <= other.races for other in self._live if other.paused_until <= now)

    def _next_for(self, slot: Slot) -> Job | None:
        is_alone = len(self._live) == 1
        return next((job for job in self._waiting if is_alone or slot not in job.crashed_on), None)

    def _abandon_if_no_gpu(self) -> None:
        while self._waiting and not self._live:
            self._abandon(self._waiting.popleft().problem, f"no GPU is left: {self._last_loss}")


class WatchedBench:
    """Tells the schedule of a GPU's trouble at once, before another race can end on it."""

    def __init__(self, schedule: Schedule, slot: Slot) -> None:
        self._schedule, self._slot = schedule, slot
        self.card = slot.bench.card
        self.check = self._watched(slot.bench.check)
        self.sample = self._watched(slot.bench.sample)
        self.discover = self._watched(slot.bench.discover)
        self.release = self._watched(slot.bench.release)

    def _watched(self, method: Callable[P, T]) -> Callable[P, T]:
        def call(*arguments: P.args, **named: P.kwargs) -> T:
            try:
                return method(*arguments, **named)
            except GpuLostError as loss:
                self._schedule.drop(self._slot, str(loss))
                raise
            except SharedGpuError as sharing:
                self._schedule.pause(self._slot, str(sharing))
                raise

        return call
