"""Gives each shape's search the timings of nearby shapes, whatever order the races end in.

The shapes that a search learns from are its teachers. Races overlap, so the teachers are fixed
before the run: they are the nearest shapes among those of earlier runs, and those at least `lag`
places earlier in this run. A shape waits for its teachers. `lag` is the number of races that run at
once, so most teachers have finished by then.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.kernels.candidate import Candidate
from tuner.ops.problem import Problem
from tuner.search.settings import SearchSettings
from tuner.tables.layout import PREDICTED, TableId
from tuner.tables.row import Row
from tuner.tables.store import Tables

Timings = Mapping[Candidate, float]
"""Screening times in microseconds, with the fastest first."""
Lessons = Mapping[Problem, Timings]
"""The timings of some shapes and of their stages."""


class NearestShapes:
    """Finds the shapes of the same kind whose sizes are nearest, by distance in log2."""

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

    def nearest(
        self, problem: Problem, count: int, max_distance: float = math.inf
    ) -> list[Problem]:
        """Returns up to `count` shapes, with the nearest first."""
        if not (shapes := self._shapes.get(kind := problem.kind)):
            return []
        offsets = self._logs[kind] - np.log2(problem.sizes())
        squares = np.einsum("ij,ij->i", offsets, offsets)
        last = min(count, len(shapes)) - 1
        near = np.flatnonzero(squares <= min(np.partition(squares, last)[last], max_distance**2))
        return [shapes[at] for at in sorted(near.tolist(), key=squares.__getitem__)[:count]]


class History:
    """The timings of one card's shapes, from earlier runs and from this one.

    Args:
        problems: This run's shapes, in the order in which they are dealt.
        lag: How many races can run at once.
        past: For each shape of an earlier run, a function that reads its timings.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        lag: int,
        past: Mapping[Problem, Callable[[], Timings]],
        settings: SearchSettings,
    ) -> None:
        self._problems, self._lag, self._past = problems, lag, past
        self._count = settings.nearest_shapes
        self._places = {problem: place for place, problem in enumerate(problems)}
        self._known = NearestShapes(past)
        self._teachers: list[list[Problem]] = []
        self._lessons: dict[Problem, Lessons] = {}
        self._past_lessons: dict[Problem, Lessons] = {}

    def learn(self, problem: Problem, lessons: Lessons) -> None:
        """Takes the timings of a finished shape. A shape that failed has none."""
        self._lessons.setdefault(problem, lessons)

    def is_ready(self, problem: Problem) -> bool:
        """Returns whether all of the shape's teachers in this run have finished."""
        teachers = self._teachers_of(problem)
        return all(t in self._lessons for t in teachers if self._is_earlier(t, problem))

    def lessons(self, problem: Problem) -> Lessons:
        """Returns the timings of the shape's teachers. A shape is never its own teacher."""
        lessons: dict[Problem, Timings] = {}
        for teacher in self._teachers_of(problem):
            if self._is_earlier(teacher, problem):
                lessons |= self._lessons.get(teacher, {})
            else:
                if teacher not in self._past_lessons:
                    self._past_lessons[teacher] = {teacher: self._past[teacher]()}
                lessons |= self._past_lessons[teacher]
        return lessons

    def _is_earlier(self, teacher: Problem, problem: Problem) -> bool:
        return self._places.get(teacher, math.inf) <= self._places[problem] - self._lag

    def _teachers_of(self, problem: Problem) -> list[Problem]:
        while (place := len(self._teachers)) <= self._places[problem]:
            if place >= self._lag and self._problems[place - self._lag] not in self._past:
                self._known.add([self._problems[place - self._lag]])
            pupil = self._problems[place]
            nearest = self._known.nearest(pupil, 1 + self._count)
            self._teachers.append([other for other in nearest if other != pupil][: self._count])
        return self._teachers[self._places[problem]]


class NearbyWinners:
    """The kernels of the rows that the tables had near each shape when the run began."""

    def __init__(
        self, tables: Tables, device: Device, problems: Sequence[Problem], settings: SearchSettings
    ) -> None:
        self._settings = settings
        self._rows = grouped(self._rows_near(tables, device, problems), lambda row: row.problem)
        self._shapes = NearestShapes(self._rows)

    def of(self, problem: Problem) -> list[Candidate]:
        """Returns the kernels that won the shapes nearest to `problem`."""
        count = self._settings.nearest_winners
        near = self._shapes.nearest(problem, count, self._settings.max_winner_distance)
        return [row.candidate for other in near for row in self._rows[other]][:count]

    def _rows_near(
        self, tables: Tables, device: Device, problems: Sequence[Problem]
    ) -> Iterable[Row]:
        """Yields nearby dispatch rows of this architecture's GPUs, and this GPU's predictions."""
        kin = [key for key in tables.devices if key[0] == device.gfx]
        for op, of_op in grouped(problems, lambda problem: problem.op).items():
            for table in (*(TableId(key, op) for key in kin), TableId(device.key, op, PREDICTED)):
                file = tables.file(table)
                if not (file and (held := file.sizes())):
                    continue
                logs, wanted = np.log2(held), set()
                for sizes in set(map(file.sizes_of, of_op)):
                    distances = np.linalg.norm(logs - np.log2(sizes), axis=1)
                    nearest = np.argsort(distances)[: self._settings.nearest_weight_shapes]
                    is_near = distances[nearest] <= self._settings.max_winner_distance
                    wanted.update(nearest[is_near].tolist())
                yield from (row for place in sorted(wanted) for row in file.rows_with(held[place]))
