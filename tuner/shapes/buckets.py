"""The sizes to tune, so that lookup finds a row of ours for every size that is served."""

import functools
from collections.abc import Collection
from pathlib import Path

from tuner.aiter.install import installed
from tuner.aiter.lookup import AiterTables
from tuner.ops.problem import Problem
from tuner.shapes.shape import GRAPH_SIZES, Buckets, Options, Shape, buckets_of, in_bucket
from tuner.tables.lookup import Tables
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.values import next_power_of_two


def served_between(sizes: Collection[int]) -> set[int]:
    """The servers' graph sizes that lie between two neighbouring powers of two among `sizes`."""
    served = {size for graphs in GRAPH_SIZES.values() for size in graphs}
    return {s for s in served if {next_power_of_two(s), next_power_of_two(s) // 2} <= {*sizes}}


class _NoTables(Tables):
    def rows(self, op: str, kind: Kind, device: DeviceKey) -> list[Row]:
        return []


class Bucketing:
    """Follows the lookup of the AITER that is named, or else that of dispatch."""

    def __init__(self, options: Options, aiter: AiterTables | None) -> None:
        self._options = options
        self._aiter = aiter
        self._unreachable = 0

    def covering(self, problem: Problem, sizes: Collection[int]) -> set[int]:
        """The buckets that serve these sizes of the problem's series."""
        by_size = self._aiter.buckets(problem, sizes) if self._aiter else buckets_of(sizes)
        buckets = list(by_size.values())
        self._unreachable += buckets.count(None)
        if sizes and not self._aiter and self._installed:
            # AITER tries finer sizes first, where a row that it ships would hide our power of two.
            theirs = self._installed.buckets(problem, sizes).values()
            buckets += [size for size in theirs if size and size != next_power_of_two(size)]
        return set(filter(None, buckets))

    def reachable(self, series: Shape, size: int) -> Shape:
        """The series at this size, or at its bucket if lookup would never ask for the size."""
        problem = series.problem.resized(size)
        if self._options.buckets is not Buckets.NONE:
            problem = in_bucket(problem)
            problem = self._aiter.reachable(problem) if self._aiter else problem
        return Shape(problem, series.calls, series.layer)

    def take_unreachable(self) -> int:
        """How many sizes had no bucket since this was last asked."""
        count, self._unreachable = self._unreachable, 0
        return count

    @functools.cached_property
    def _installed(self) -> AiterTables | None:
        install = installed()
        if not install:
            return None
        return AiterTables(install, _NoTables(Path(), self._options.device()))
