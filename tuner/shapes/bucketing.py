"""Chooses the sizes to tune, so that every size that a server runs will find a tuned row.

A log may show one layer at M = 33, 40 and 57. A lookup that rounds M up to a power of two uses the
row at M = 64 for all three, so only 64 needs tuning. We call 64 the *bucket* of those sizes.

Each consumer rounds differently, so the buckets depend on which consumer will read the rows.
`sources.py` uses this module while it loads shapes.
"""

import functools
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tuner.aiter.consumer import Aiter
from tuner.consumers.dispatch import Dispatch
from tuner.devices import DEFAULT_TARGET
from tuner.servers.route import AITER, TUNABLEOP
from tuner.shapes.lookups import Lookup
from tuner.shapes.routed_lookups import lookup_for
from tuner.shapes.shape import Buckets, Options, Shape, buckets_of, in_bucket
from tuner.tables.store import Tables
from tuner.values import next_power_of_two


class Bucketing:
    """Rounds sizes to buckets, by asking the `Lookup` that imitates a shape's consumer.

    The first of these cases that applies decides a shape's buckets:

    1. The shape has a route through a server, and `--for` names that server or the route's
       consumer. The route's consumer decides.
    2. The command passes a `lookup` whose consumer is not dispatch, as with `--aiter`. That
       consumer decides.
    3. The buckets are powers of two.

    In each method, `series` is a layer's shape at any one size, and stands for all its sizes.
    """

    def __init__(self, options: Options, lookup: Lookup | None) -> None:
        self._options = options
        self._command_lookup = lookup
        self._sizes_without_bucket = 0

    def covering(self, series: Shape, sizes: Collection[int]) -> set[int]:
        """Returns the buckets that must be tuned for these sizes of a series to find rows."""
        lookup, problem = self._deciding_lookup(series), series.problem
        # Both calls map each size to its bucket. A lookup gives None if the size is too large.
        bucket_by_size = lookup.buckets(problem, sizes) if lookup else buckets_of(sizes)
        buckets = list(bucket_by_size.values())
        self._sizes_without_bucket += buckets.count(None)
        if sizes and not lookup and self._is_aiter_installed:
            # The table may be exported to AITER, which looks for a row at finer sizes before the
            # power of two. If AITER ships a row at M = 48, a call at M = 40 would never reach our
            # row at 64. So 48 is tuned as well.
            aiter_buckets = self._untuned_lookup.buckets(problem, sizes).values()
            buckets += [size for size in aiter_buckets if size and size != next_power_of_two(size)]
        return {bucket for bucket in buckets if bucket}

    def takes_nearest(self, series: Shape) -> bool:
        """Returns whether the series is tuned for a consumer that uses the nearest row.

        The servers' Triton MoE does so, even if the nearest row is of a smaller size.
        """
        route = series.route
        if route is None or not self._options.tunes(route):
            return False
        return route.consumer not in (AITER, TUNABLEOP)  # the only other is a server's Triton MoE

    def shape_looked_up(self, series: Shape, size: int) -> Shape:
        """Returns the series' shape at `size`, rounded if no lookup would read a row there.

        For example, dispatch looks for a GEMM's row at M = 48, so that size stays. It looks up a
        MoE call of 48 tokens only at 64, so that size becomes 64.
        """
        shape = series.resized(size)
        if self._options.buckets is Buckets.NONE:  # the command wants the exact sizes
            return shape
        if lookup := self._deciding_lookup(series):
            looked_up = lookup.consumer.lookup_shape(shape.problem, lookup.device)
            return shape.resized(looked_up.size)
        return replace(shape, problem=in_bucket(shape.problem))  # rounded as dispatch does

    def take_oversized_count(self) -> int:
        """Returns how many sizes `covering` found no bucket for, and resets that count."""
        count, self._sizes_without_bucket = self._sizes_without_bucket, 0
        return count

    def _deciding_lookup(self, series: Shape) -> Lookup | None:
        """Returns the lookup that decides the series' buckets, or None for powers of two."""
        command_lookup = self._command_lookup
        if self._options.tunes(series.route):  # case 1
            # `lookup_for` keeps a lookup's tables and GPU, and swaps in the route's consumer.
            return lookup_for(command_lookup or self._untuned_lookup, series.route)
        if command_lookup and not isinstance(command_lookup.consumer, Dispatch):  # case 2
            return command_lookup
        return None

    @property
    def _is_aiter_installed(self) -> bool:
        return bool(
            self._untuned_lookup.aiter_consumer.install
        )  # a lookup's `aiter_consumer` is AITER

    @functools.cached_property
    def _untuned_lookup(self) -> Lookup:
        """AITER's lookup with only the rows that AITER ships, or dispatch's without any rows."""
        aiter = Aiter()
        consumer = aiter if aiter.install else Dispatch()
        # Detecting this machine's GPU is slow, and only AITER's and a server's buckets need it.
        needs_device = aiter.install or self._options.server
        device = self._options.device() if needs_device else DEFAULT_TARGET
        lookup = Lookup(consumer, results=None, device=device, aiter_consumer=aiter)
        lookup.tables = Tables(Path(), loose={})  # empty tables, in place of the results folder's
        return lookup
