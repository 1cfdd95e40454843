"""Gives each shape's search the timings and the winners of similar shapes.

The shapes that a search learns from are its teachers, and their timings are its lessons.

Shapes are tuned concurrently, and the order in which they finish must not change the result. So a
shape's teachers are fixed in advance. Say that four shapes are tuned at once (`lag` = 4). The
eligible teachers of the run's shape 10 are then its shapes 0 to 6, and all shapes of past runs. The
eligible shapes that are nearest in size become its teachers, and shape 10 waits until they are
finished. They started at least `lag` places before it, so the wait is mostly short.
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
from tuner.tables.file import TableFile
from tuner.tables.layout import PREDICTED, TableId
from tuner.tables.row import Row
from tuner.tables.store import Tables

Timings = Mapping[Candidate, float]
"""Screening times in microseconds, with the fastest first."""
Lessons = Mapping[Problem, Timings]
"""The timings of each shape. A MoE layer also has an entry for each of its two GEMM stages."""


class NearestShapes:
    """Finds the nearest shapes with the same types and layouts, by distance in log2 of sizes."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._shapes: dict[object, list[Problem]] = defaultdict(list)
        self._log_sizes: dict[object, Any] = {}
        self.add(problems)

    def add(self, problems: Iterable[Problem]) -> None:
        new_sizes = defaultdict(list)
        for problem in problems:
            self._shapes[problem.kind].append(problem)
            new_sizes[problem.kind].append(problem.sizes())
        for kind, sizes in new_sizes.items():
            log_sizes = np.log2(sizes)
            if kind in self._log_sizes:
                log_sizes = np.vstack([self._log_sizes[kind], log_sizes])
            self._log_sizes[kind] = log_sizes

    def nearest(
        self, problem: Problem, count: int, max_distance: float = math.inf
    ) -> list[Problem]:
        """Returns up to `count` shapes, with the nearest first."""
        kind = problem.kind
        shapes = self._shapes.get(kind)
        if not shapes:
            return []
        # `offsets` has a row for each known shape, and `einsum` sums the squares of each row.
        offsets = self._log_sizes[kind] - np.log2(problem.sizes())
        squared_distances = np.einsum("ij,ij->i", offsets, offsets)
        # A partition finds the distance of the `count`-th nearest shape without a full sort.
        last = min(count, len(shapes)) - 1
        cutoff = min(np.partition(squared_distances, last)[last], max_distance**2)
        indices = np.flatnonzero(squared_distances <= cutoff).tolist()
        indices.sort(key=lambda index: squared_distances[index])
        return [shapes[index] for index in indices[:count]]


class History:
    """The timings of one card's shapes, from earlier runs and from this one.

    Args:
        problems: This run's shapes, in the order in which they are sent to the GPUs.
        lag: How many shapes can be tuned at once.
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
        self._max_teachers = settings.nearest_shapes
        self._places = {problem: place for place, problem in enumerate(problems)}
        self._eligible_teachers = NearestShapes(past)
        self._teachers: list[list[Problem]] = []
        self._lessons: dict[Problem, Lessons] = {}
        self._past_lessons: dict[Problem, Lessons] = {}

    def learn(self, problem: Problem, lessons: Lessons) -> None:
        """Stores the timings of a finished shape. A shape that failed has empty `lessons`."""
        self._lessons.setdefault(problem, lessons)

    def is_ready(self, problem: Problem) -> bool:
        """Returns whether all of the shape's teachers in this run have finished."""
        teachers = self._teachers_of(problem)
        of_this_run = [t for t in teachers if self._precedes_in_this_run(t, problem)]
        return all(teacher in self._lessons for teacher in of_this_run)

    def lessons(self, problem: Problem) -> Lessons:
        """Returns the timings of the shape's teachers. A shape is never its own teacher."""
        lessons: dict[Problem, Timings] = {}
        for teacher in self._teachers_of(problem):
            if self._precedes_in_this_run(teacher, problem):
                lessons |= self._lessons.get(teacher, {})
            else:  # the teacher is from a past run, whose timings are read on first use
                if teacher not in self._past_lessons:
                    self._past_lessons[teacher] = {teacher: self._past[teacher]()}
                lessons |= self._past_lessons[teacher]
        return lessons

    def _precedes_in_this_run(self, teacher: Problem, problem: Problem) -> bool:
        """Returns whether `teacher` is in this run, at least `lag` places before `problem`."""
        return self._places.get(teacher, math.inf) <= self._places[problem] - self._lag

    def _teachers_of(self, problem: Problem) -> list[Problem]:
        """Returns the shape's teachers, after choosing those of every shape before it.

        Teachers are chosen in the run's order, because each step makes one more shape eligible: the
        shape that lies `lag` places back.
        """
        while len(self._teachers) <= self._places[problem]:
            place = len(self._teachers)
            if place >= self._lag:
                newly_eligible = self._problems[place - self._lag]
                if newly_eligible not in self._past:
                    self._eligible_teachers.add([newly_eligible])
            shape = self._problems[place]
            # Ask for one more, because an earlier run may have tuned the shape itself.
            nearest = self._eligible_teachers.nearest(shape, 1 + self._max_teachers)
            others = [other for other in nearest if other != shape]
            self._teachers.append(others[: self._max_teachers])
        return self._teachers[self._places[problem]]


class NearbyWinners:
    """Suggests the kernels that won nearby shapes, from the tables as they were at the start."""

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
        """Yields the rows near `problems`, from two kinds of table.

        These are dispatch's tables for all GPUs with this gfx, and this GPU's predictions.
        """
        same_architecture = [(gfx, cu_num) for gfx, cu_num in tables.devices if gfx == device.gfx]
        for op, op_problems in grouped(problems, lambda problem: problem.op).items():
            table_ids = [TableId(key, op) for key in same_architecture]
            table_ids.append(TableId(device.key, op, PREDICTED))
            for table in table_ids:
                file = tables.file(table)
                if file:
                    yield from self._rows_of_near_weight_shapes(file, op_problems)

    def _rows_of_near_weight_shapes(
        self, file: TableFile, problems: Sequence[Problem]
    ) -> Iterable[Row]:
        """Yields the rows whose weight shape, such as (N, K), is near that of any problem."""
        weight_shapes = file.sizes()
        if not weight_shapes:
            return
        log_shapes = np.log2(weight_shapes)
        near_indices = set()
        for sizes in {file.sizes_of(problem) for problem in problems}:
            distances = np.linalg.norm(log_shapes - np.log2(sizes), axis=1)
            nearest = np.argsort(distances)[: self._settings.nearest_weight_shapes]
            is_near = distances[nearest] <= self._settings.max_winner_distance
            near_indices.update(nearest[is_near].tolist())
        for index in sorted(near_indices):
            yield from file.rows_with(weight_shapes[index])
