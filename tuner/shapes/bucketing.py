"""Chooses the sizes to tune, so that a lookup finds a row of ours for each size that is served."""

import functools
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tuner.aiter.consumer import Aiter
from tuner.consumers.dispatch import Dispatch
from tuner.devices import DEFAULT_TARGET
from tuner.servers.route import AITER, TUNABLEOP
from tuner.shapes.lookups import Lookup, Step
from tuner.shapes.routed_lookups import lookup_for
from tuner.shapes.shape import Buckets, Options, Shape, buckets_of, in_bucket
from tuner.tables.store import Tables
from tuner.values import next_power_of_two


class Bucketing:
    """Rounds served sizes to buckets, which are the sizes at which a lookup finds rows.

    It uses the lookup of the shape's own consumer, or else the given lookup, or else dispatch's.

    For dispatch's buckets, it detects this machine's GPU only if it has to.
    """

    def __init__(self, options: Options, lookup: Lookup | None) -> None:
        self._options = options
        self._lookup = lookup
        self._unreachable = 0

    def covering(self, series: Shape, sizes: Collection[int]) -> set[int]:
        """Returns the buckets that serve these sizes of a series."""
        lookup, problem = self._lookup_of(series), series.problem
        by_size = lookup.buckets(problem, sizes) if lookup else buckets_of(sizes)
        buckets = list(by_size.values())
        self._unreachable += buckets.count(None)
        if sizes and not lookup and self._without_our_rows.exporter.install:
            # AITER tries finer sizes first, so its own row at M = 48 would win over ours at 64.
            theirs = self._without_our_rows.buckets(problem, sizes).values()
            buckets += [size for size in theirs if size and size != next_power_of_two(size)]
        return set(filter(None, buckets))

    def takes_nearest(self, series: Shape) -> bool:
        """Returns whether the series' consumer takes the nearest row, even a smaller one."""
        route = series.route if self._options.tunes(series.route) else None
        return route is not None and route.consumer not in (AITER, TUNABLEOP)

    def reachable(self, series: Shape, size: int) -> Shape:
        """Returns the series' shape at `size`, or at its bucket if lookups never try `size`."""
        shape = series.resized(size)
        if self._options.buckets is Buckets.NONE:
            return shape
        if lookup := self._lookup_of(series):
            return shape.resized(lookup.consumer.as_tuned(shape.problem, lookup.device).size)
        return replace(shape, problem=in_bucket(shape.problem))

    def take_unreachable(self) -> int:
        """Returns how many sizes had no bucket since this was last asked."""
        count, self._unreachable = self._unreachable, 0
        return count

    def _lookup_of(self, series: Shape) -> Lookup | None:
        if self._options.tunes(series.route):
            return lookup_for(self._lookup or self._without_our_rows, series.route)
        return self._lookup if self._lookup and self._lookup.last_step is Step.EXPORTED else None

    @functools.cached_property
    def _without_our_rows(self) -> Lookup:
        """The installed AITER's lookup over the rows that it ships."""
        aiter = Aiter()
        device = self._options.device() if aiter.install or self._options.server else DEFAULT_TARGET
        lookup = Lookup(aiter if aiter.install else Dispatch(), None, device, aiter)
        lookup.tables = Tables(Path(), loose={})
        return lookup
