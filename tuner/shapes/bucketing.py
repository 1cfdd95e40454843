"""Chooses the sizes to tune, so that every size that a server runs will find a tuned row.

A log may show one layer at M = 33, 40 and 57. A lookup that rounds M up to a power of two uses the
row at M = 64 for all three, so only 64 needs tuning. Such a size is a bucket. Each consumer (the
reader of a table: AITER, TunableOp, or tune's own dispatch) rounds differently. A series is one
layer's shape at any size. A route is the op that a server calls for the layer, with the consumer
whose table that op reads. `sources.py` uses this module while it loads shapes.
"""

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
    """Rounds sizes to buckets.

    The first of these cases that applies decides a shape's buckets:

    1. The shape has a route, and `--for` names its server or its consumer. That consumer decides.
    2. `lookup` is given, and its consumer is not dispatch. That consumer decides.
    3. The buckets are powers of two.

    Detecting this machine's GPU is slow, so it is put off until a lookup needs the device.
    """

    def __init__(self, options: Options, lookup: Lookup | None) -> None:
        self._options = options
        self._lookup = lookup
        self._sizes_without_bucket = 0

    def covering(self, series: Shape, sizes: Collection[int]) -> set[int]:
        """Returns the buckets that must be tuned for these sizes of a series to find rows."""
        lookup, problem = self._lookup_of(series), series.problem
        bucket_by_size = lookup.buckets(problem, sizes) if lookup else buckets_of(sizes)
        buckets = list(bucket_by_size.values())
        self._sizes_without_bucket += buckets.count(None)
        if sizes and not lookup and self._has_aiter:
            # The table may be exported to the installed AITER, which tries finer buckets first. A
            # row that AITER ships at M = 48 would hide a tuned row at 64, so 48 is tuned as well.
            aiter_buckets = self._lookup_in_empty_tables.buckets(problem, sizes).values()
            buckets += [size for size in aiter_buckets if size and size != next_power_of_two(size)]
        return {bucket for bucket in buckets if bucket}

    def takes_nearest(self, series: Shape) -> bool:
        """Returns whether the series' consumer uses the nearest row, even of a smaller size."""
        route = series.route
        if route is None or not self._options.tunes(route):
            return False
        return route.consumer not in (AITER, TUNABLEOP)  # that leaves the servers' Triton MoE

    def reachable(self, series: Shape, size: int) -> Shape:
        """Returns the series' shape at `size`, or at its bucket if lookups never try `size`.

        For example, dispatch looks for a GEMM's row at M = 48, so that size stays. It looks up a
        MoE call of 48 tokens only at 64, so that size becomes 64.
        """
        shape = series.resized(size)
        if self._options.buckets is Buckets.NONE:
            return shape
        if lookup := self._lookup_of(series):
            return shape.resized(lookup.consumer.as_tuned(shape.problem, lookup.device).size)
        return replace(shape, problem=in_bucket(shape.problem))

    def take_unreachable(self) -> int:
        """Returns how many sizes `covering` found no bucket for, and resets that count."""
        count, self._sizes_without_bucket = self._sizes_without_bucket, 0
        return count

    def _lookup_of(self, series: Shape) -> Lookup | None:
        """Returns the lookup that decides the series' buckets, or None for powers of two."""
        if self._options.tunes(series.route):
            return lookup_for(self._lookup or self._lookup_in_empty_tables, series.route)
        if self._lookup and self._lookup.last_step is Step.EXPORTED:  # any consumer but dispatch
            return self._lookup
        return None

    @property
    def _has_aiter(self) -> bool:
        return bool(self._lookup_in_empty_tables.exporter.install)

    @functools.cached_property
    def _lookup_in_empty_tables(self) -> Lookup:
        """A lookup that sees no tuned rows, but only the rows that an installed AITER ships."""
        aiter = Aiter()
        needs_device = aiter.install or self._options.server
        device = self._options.device() if needs_device else DEFAULT_TARGET
        lookup = Lookup(aiter if aiter.install else Dispatch(), None, device, aiter)
        lookup.tables = Tables(Path(), loose={})  # no rows
        return lookup
