"""Picks the `Lookup` for each call of a server, so that only the rows which the server reads count.

A `Lookup` says which tuned row a consumer would use for a shape, and why tuning could not help if
it has none. A command such as `tune coverage` opens one lookup, for one consumer. But a server's
layers take different routes: the experts may read AITER's table, `lm_head` may read TunableOp's,
and a third layer may read no table. `lookup_for` gives each route a lookup of its own.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tuner.aiter.export.plan import Permissions
from tuner.all_consumers import CONSUMERS
from tuner.consumers.base import Consumer
from tuner.consumers.export import offers_of
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Problem
from tuner.servers import common
from tuner.servers.moves import Move, decide_moves, serving_row
from tuner.servers.route import AITER, TUNABLEOP, Route
from tuner.shapes.lookups import Lookup, Obstacle, ShapeAnswer, Step
from tuner.shapes.shape import Shape, buckets_of
from tuner.tables.answer import Tier
from tuner.tables.series import Series
from tuner.tables.store import Tables


@functools.lru_cache(maxsize=64)
def lookup_for(base: Lookup, route: Route | None) -> Lookup:
    """Returns the lookup for a call on this route. `base` is the lookup that the command opened."""
    if route is None:
        return base
    if not route.consumer:  # the call reads no table
        return _NoLookup(base, route)
    aiter = base.aiter_consumer  # the consumer AITER, whose `install` is None if no AITER was found
    if route.consumer == AITER:
        return _RoutedLookup(base, aiter) if aiter.install else _LookupWithoutAiter(base, aiter)
    if route.can_move and aiter.install:  # an export could switch the layer from torch to AITER
        return _TunableOpOrAiterLookup(base, CONSUMERS[TUNABLEOP]())
    return _RoutedLookup(base, CONSUMERS[route.consumer]())


def group_by_obstacle(base: Lookup, shapes: Sequence[Shape]) -> dict[Obstacle, list[Shape]]:
    """Returns the shapes that tuning cannot help, grouped by the obstacle that stops them."""
    stopped: dict[Obstacle, list[Shape]] = {}
    # An obstacle applies to a whole series, which is one layer's shape at any size. The smallest
    # size stands for the series, because a larger one may just not fit in memory.
    by_series = grouped(shapes, lambda shape: (shape.problem.op, shape.problem.series, shape.route))
    for series_shapes in by_series.values():
        smallest = min(series_shapes, key=lambda shape: shape.problem.size)
        if obstacle := lookup_for(base, smallest.route).obstacle(smallest.problem):
            stopped.setdefault(obstacle, []).extend(series_shapes)
    return stopped


class _RoutedLookup(Lookup):
    """A lookup that shares the tables and the GPU of `base`, but has the route's consumer."""

    def __init__(self, base: Lookup, consumer: Consumer) -> None:
        super().__init__(
            consumer, results=None, device=base.device, aiter_consumer=base.aiter_consumer
        )
        self._base = base

    @functools.cached_property
    def tables(self) -> Tables:
        return self._base.tables

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Returns why tuning cannot give the route's consumer a row for the shape, or None."""
        if self.consumer.name == AITER:
            return super().obstacle(problem)  # this also checks that the row could be exported
        try:
            problem.require_fit(self.device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        reason = self.consumer.why_no_table(problem, self.device)
        return Obstacle(Step.TUNED, str(reason)) if reason else None


class _LookupWithoutAiter(_RoutedLookup):
    """Replaces AITER's lookup when no AITER is installed, and so finds no row.

    Each method here answers without the facts that the real lookup reads from AITER's files.
    """

    def find(self, shape: Shape) -> ShapeAnswer:
        """Answers that the shape runs the library's default kernel."""
        return ShapeAnswer(
            shape, Tier.DEFAULT, remark="no AITER is installed; name one with --aiter"
        )

    def buckets(self, problem: Problem, sizes: Collection[int]) -> Mapping[int, int | None]:
        """Maps each size to the size to tune for it, which is the next power of two."""
        return buckets_of(sizes)

    def series(self, problem: Problem) -> Series:
        """Returns the problem's rows at all sizes, of which there are none."""
        return Series()

    def other_devices(self, problem: Problem) -> list[str]:
        """Returns the other GPU models that have rows for the problem, of which none is known."""
        return []


class _NoLookup(_RoutedLookup):
    """The lookup for a call that reads no table that tune writes. It finds no row."""

    def __init__(self, base: Lookup, route: Route) -> None:
        super().__init__(base, base.consumer)
        self._route = route

    def find(self, shape: Shape) -> ShapeAnswer:
        """Answers that the shape runs the server's default kernel."""
        return ShapeAnswer(shape, Tier.DEFAULT)

    def series(self, problem: Problem) -> Series:
        """Returns the problem's rows at all sizes, of which there are none."""
        return Series()

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Returns which kernel the server runs, and why no tuned row can reach that kernel."""
        kernel, cause = self._route.server_op, self._route.cause
        return Obstacle(Step.REACHED, f"the server runs {kernel}, and {cause}")


class _TunableOpOrAiterLookup(_RoutedLookup):
    """The lookup for a layer that an export can move from torch to AITER.

    vLLM runs a rowwise fp8 layer with torch, which reads TunableOp's table, until AITER's table has
    any row for the layer. It then runs the layer with AITER at every size. So this lookup uses our
    AITER rows if an export would include them, and otherwise uses TunableOp's rows.
    """

    def find(self, shape: Shape) -> ShapeAnswer:
        """Returns our AITER row if an export would move the layer, or else TunableOp's answer."""
        install = self.aiter_consumer.install
        assert install
        assert isinstance(shape.problem, Gemm)
        call = common.preshuffled(shape.problem)  # for AITER, vLLM preshuffles the weights
        move = self._moves.get(call.resized(1))
        # `move.exported_rows` has the rows that the export would include, and is empty if the layer
        # stays with torch. `serving_row` picks the row that AITER would use at this M.
        row = serving_row(move.exported_rows, install, call) if move else None
        if row:
            tier = Tier.EXACT if row.problem.size == call.size else Tier.PADDED
            return ShapeAnswer(shape, tier, row, "an export moves this layer to AITER")
        answer = super().find(shape)
        if move and move.why_not and not answer.remark:
            return replace(answer, remark=f"AITER's rows are held back: {move.why_not}")
        return answer

    @functools.cached_property
    def _moves(self) -> dict[Problem, Move]:
        """An export's decision on each layer that could move to AITER.

        One decision covers all sizes of a layer, so the key is the layer's problem at M = 1.
        """
        assert self.aiter_consumer.install
        rows_to_export = offers_of(self.tables, AITER, [self.device])
        move_by_layer = {}
        no_flags = Permissions()  # decide as `tune export` does by default
        for move in decide_moves(
            self.tables, rows_to_export, self.aiter_consumer.install, no_flags
        ):
            any_row = move.offered[0][0]  # `offered` has a list of rows for each size of the layer
            move_by_layer[any_row.problem.resized(1)] = move
        return move_by_layer
