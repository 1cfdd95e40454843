"""Picks the lookup for each call of a server, so that only the rows which the server reads count.

A route is the op that a server calls for a layer, and the consumer whose table that op reads. In
one model, the experts may read AITER's table, `lm_head` may read TunableOp's, and a third layer may
read no table. `lookup_for` turns the command's own lookup, called `usual` here, into the route's.
A lookup's `exporter` is the consumer AITER, and `exporter.install` is None if no AITER was found.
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
def lookup_for(usual: Lookup, route: Route | None) -> Lookup:
    """Returns the lookup that a call on this route makes. Without a route, it is the usual one."""
    if route is None:
        return usual
    if not route.consumer:
        return _NoLookup(usual, route)
    if route.consumer == AITER:
        if not usual.exporter.install:
            return _LookupWithoutAiter(usual, usual.exporter)
        return _RoutedLookup(usual, usual.exporter)
    if route.can_move and usual.exporter.install:  # an export could switch the layer to AITER
        return _TunableOpOrAiterLookup(usual, CONSUMERS[TUNABLEOP]())
    return _RoutedLookup(usual, CONSUMERS[route.consumer]())


def sift(usual: Lookup, shapes: Sequence[Shape]) -> dict[Obstacle, list[Shape]]:
    """Returns the shapes that tuning cannot help, grouped by the obstacle that stops them."""
    stopped: dict[Obstacle, list[Shape]] = {}
    # An obstacle applies to a whole series, which is one layer's shape at any size.
    by_series = grouped(shapes, lambda shape: (shape.problem.op, shape.problem.series, shape.route))
    for series_shapes in by_series.values():
        smallest = min(series_shapes, key=lambda shape: shape.problem.size)
        if obstacle := lookup_for(usual, smallest.route).obstacle(smallest.problem):
            stopped.setdefault(obstacle, []).extend(series_shapes)
    return stopped


class _RoutedLookup(Lookup):
    """A lookup that shares the tables and the GPU of `usual`, but has the route's consumer."""

    def __init__(self, usual: Lookup, consumer: Consumer) -> None:
        super().__init__(consumer, None, usual.device, usual.exporter)
        self._usual = usual

    @functools.cached_property
    def tables(self) -> Tables:
        return self._usual.tables

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Returns why tuning cannot give the route's consumer a row for the shape, or None."""
        if self.consumer.name == AITER:
            return super().obstacle(problem)
        try:
            problem.require_fit(self.device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        reason = self.consumer.why_no_table(problem, self.device)
        return Obstacle(Step.TUNED, str(reason)) if reason else None


class _LookupWithoutAiter(_RoutedLookup):
    """Replaces AITER's lookup when no AITER is installed, and so finds no row."""

    def find(self, shape: Shape) -> ShapeAnswer:
        return ShapeAnswer(
            shape, Tier.DEFAULT, remark="no AITER is installed; name one with --aiter"
        )

    def buckets(self, problem: Problem, sizes: Collection[int]) -> Mapping[int, int | None]:
        return buckets_of(sizes)

    def series(self, problem: Problem) -> Series:
        return Series()

    def other_devices(self, problem: Problem) -> list[str]:
        return []


class _NoLookup(_RoutedLookup):
    """The lookup for a call that reads no table that tune writes. It finds no row."""

    def __init__(self, usual: Lookup, route: Route) -> None:
        super().__init__(usual, usual.consumer)
        self._route = route

    def find(self, shape: Shape) -> ShapeAnswer:
        return ShapeAnswer(shape, Tier.DEFAULT)

    def series(self, problem: Problem) -> Series:
        return Series()

    def obstacle(self, problem: Problem) -> Obstacle | None:
        return Obstacle(
            Step.REACHED, f"the server runs {self._route.today}, and {self._route.cause}"
        )


class _TunableOpOrAiterLookup(_RoutedLookup):
    """The lookup for a layer that an export can move from torch to AITER.

    vLLM runs a rowwise fp8 layer with torch, which reads TunableOp's table, until AITER's table has
    any row for the layer. It then runs the layer with AITER at every size. So this lookup uses our
    AITER rows if an export would include them, and otherwise uses TunableOp's rows.
    """

    def find(self, shape: Shape) -> ShapeAnswer:
        install = self.exporter.install
        assert install
        assert isinstance(shape.problem, Gemm)
        call = common.preshuffled(shape.problem)  # for AITER, vLLM preshuffles the weights
        move = self._moves.get(call.resized(1))
        row = serving_row(move.serving, install, call) if move else None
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
        assert self.exporter.install
        rows_to_export = offers_of(self.tables, AITER, [self.device])
        move_by_layer = {}
        for move in decide_moves(self.tables, rows_to_export, self.exporter.install, Permissions()):
            any_row = move.offered[0][0]  # `offered` has a list of rows for each size of the layer
            move_by_layer[any_row.problem.resized(1)] = move
        return move_by_layer
