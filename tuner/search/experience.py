"""The timing history of one GPU's runner: what neighbouring shapes say about a shape."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family
from tuner.ops.problem import Problem
from tuner.search.surrogate import Observation

NEAREST_SHAPES = 8
SAMPLES_PER_SHAPE = 24

Timings = Mapping[Candidate, float]


class Experience:
    """The screening times of one card's shapes, and the kernels that the run has built.

    A runner learns from its own races, and from the nearest shapes that the driver sends it.
    """

    def __init__(self, device: Device, past: Mapping[Problem, Callable[[], Timings]]) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._timings = dict(past)
        self._described: dict[Problem, dict[Family[Any], list[Observation]]] = defaultdict(dict)
        self._timed = NearestShapes(self._timings)
        self._built: set[str] = set()

    def learn(self, problem: Problem, timings: Timings) -> None:
        with self._lock:
            if problem not in self._timings:
                self._timed.add([problem])
            self._timings[problem] = dict(timings).copy
            self._described.pop(problem, None)

    def note_built(self, candidates: Iterable[Candidate]) -> None:
        self._built.update(candidate.kernel for candidate in candidates)

    def is_built(self, candidate: Candidate) -> bool:
        return candidate.kernel in self._built

    def observations(self, problem: Problem, family: Family[Any]) -> list[Observation]:
        """Of other shapes. This shape's own old times are never taken as current."""
        with self._lock:
            near = self._timed.nearest(problem, 1 + NEAREST_SHAPES)
            others = [other for other in near if other != problem][:NEAREST_SHAPES]
            return [found for other in others for found in self._describe(other, family)]

    def _describe(self, problem: Problem, family: Family[Any]) -> list[Observation]:
        described = self._described[problem]
        if family not in described:
            timings = self._timings[problem]()
            own = [
                c for c in timings if c.backend == family.backend and family.owns(problem, c.kernel)
            ]
            own = sorted(own, key=timings.__getitem__)[:SAMPLES_PER_SHAPE]
            entries = family.describe(problem, self._device, own) if own else []
            described[family] = [Observation(problem, e, timings[e.candidate]) for e in entries]
        return described[family]


class NearestShapes:
    """Finds the shapes that differ from one only in their sizes, by log2 distance."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._shapes: dict[object, list[Problem]] = defaultdict(list)
        self._logs: dict[object, Any] = {}
        self.add(problems)

    def add(self, problems: Iterable[Problem]) -> None:
        new = defaultdict(list)
        for problem in problems:
            self._shapes[problem.kind].append(problem)
            new[problem.kind].append(problem.sizes())
        for kind, sizes in new.items():
            logs = np.log2(sizes)
            self._logs[kind] = np.vstack([self._logs.get(kind, logs[:0]), logs])

    def nearest(self, problem: Problem, count: int, reach: float = math.inf) -> list[Problem]:
        if problem.kind not in self._logs:
            return []
        distances = np.linalg.norm(self._logs[problem.kind] - np.log2(problem.sizes()), axis=1)
        places = np.argsort(distances, kind="stable")[:count]
        return [self._shapes[problem.kind][at] for at in places if distances[at] <= reach]
