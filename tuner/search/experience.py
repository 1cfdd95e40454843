"""What earlier shapes, earlier runs and other GPU models say about a shape."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tuner.backends.candidate import Candidate
from tuner.backends.family import Family
from tuner.devices import Device
from tuner.ops.problem import Problem
from tuner.search.surrogate import Observation

NEAREST_SHAPES = 8
SAMPLES_PER_SHAPE = 24
NEAREST_WINNERS = 2
WINNER_REACH = 1.5  # octaves

Timings = Mapping[Candidate, float]


class Experience:
    """For one card. Shapes are kin when they differ only in their sizes."""

    def __init__(
        self,
        device: Device,
        past: Mapping[Problem, Callable[[], Timings]],
        winners: Iterable[tuple[Problem, Candidate]] = (),
    ) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._timings: dict[object, dict[Problem, Callable[[], Timings]]] = defaultdict(dict)
        self._described: dict[tuple[Problem, Family[Any]], list[Observation]] = {}
        self._winners: dict[object, list[tuple[Problem, Candidate]]] = defaultdict(list)
        self._built: set[str] = set()
        for problem, read in past.items():
            self._timings[problem.kind][problem] = read
        for problem, candidate in winners:
            self._winners[problem.kind].append((problem, candidate))

    def learn(self, problem: Problem, timings: Timings) -> None:
        with self._lock:
            self._timings[problem.kind][problem] = dict(timings).copy
            self._described = {k: v for k, v in self._described.items() if k[0] != problem}

    def note_built(self, candidates: Iterable[Candidate]) -> None:
        self._built.update(candidate.kernel for candidate in candidates)

    def is_built(self, candidate: Candidate) -> bool:
        return candidate.kernel in self._built

    def observations(self, problem: Problem, family: Family[Any]) -> list[Observation]:
        """Of other shapes. This shape's own old times are never taken as current."""
        with self._lock:
            kin = [other for other in self._timings[problem.kind] if other != problem]
            nearest = sorted(kin, key=lambda other: _distance(problem, other))[:NEAREST_SHAPES]
            return [found for other in nearest for found in self._describe(other, family)]

    def neighbours_winners(self, problem: Problem) -> list[Candidate]:
        rows = [(_distance(problem, other), c) for other, c in self._winners[problem.kind]]
        return [c for distance, c in sorted(rows)[:NEAREST_WINNERS] if distance <= WINNER_REACH]

    def _describe(self, problem: Problem, family: Family[Any]) -> list[Observation]:
        if (problem, family) not in self._described:
            timings = self._timings[problem.kind][problem]()
            own = [
                c for c in timings if c.backend == family.backend and family.owns(problem, c.kernel)
            ]
            own = sorted(own, key=timings.__getitem__)[:SAMPLES_PER_SHAPE]
            entries = family.describe(problem, self._device, own) if own else []
            found = [Observation(problem, entry, timings[entry.candidate]) for entry in entries]
            self._described[problem, family] = found
        return self._described[problem, family]


def _distance(one: Problem, other: Problem) -> float:
    return math.hypot(*(math.log2(a / b) for a, b in zip(one.sizes(), other.sizes(), strict=True)))
