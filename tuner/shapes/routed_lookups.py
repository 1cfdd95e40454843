"""Finds the lookup that a server's route leads to, so that totals count only rows that it reads."""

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
        kind = _RoutedLookup if usual.exporter.install else _LookupWithoutAiter
        return kind(usual, usual.exporter)
    if route.can_move and usual.exporter.install:
        return _LookupOfMovingLayers(usual, CONSUMERS[TUNABLEOP]())
    return _RoutedLookup(usual, CONSUMERS[route.consumer]())


def sift(usual: Lookup, shapes: Sequence[Shape]) -> dict[Obstacle, list[Shape]]:
    """Finds each series' obstacle, if it has one, and groups the shapes by obstacle."""
    stopped: dict[Obstacle, list[Shape]] = {}
    for same in grouped(shapes, lambda s: (s.problem.op, s.problem.series, s.route)).values():
        smallest = min(same, key=lambda shape: shape.problem.size)
        if obstacle := lookup_for(usual, smallest.route).obstacle(smallest.problem):
            stopped.setdefault(obstacle, []).extend(same)
    return stopped


class _RoutedLookup(Lookup):
    """Another consumer's lookup in the same tables, for the same card."""

    def __init__(self, usual: Lookup, consumer: Consumer) -> None:
        super().__init__(consumer, None, usual.device, usual.exporter)
        self._usual = usual

    @functools.cached_property
    def tables(self) -> Tables:
        return self._usual.tables

    def obstacle(self, problem: Problem) -> Obstacle | None:
        if self.consumer.name == AITER:
            return super().obstacle(problem)
        try:
            problem.require_fit(self.device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        reason = self.consumer.why_no_table(problem, self.device)
        return Obstacle(Step.TUNED, str(reason)) if reason else None


class _LookupWithoutAiter(_RoutedLookup):
    """Stands for AITER's lookup on a machine that has no AITER to take the tables from."""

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
    """Stands for a call that reads none of our tables."""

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


class _LookupOfMovingLayers(_RoutedLookup):
    """Looks a layer up in AITER's table if an export moves it there, and else in TunableOp's."""

    def find(self, shape: Shape) -> ShapeAnswer:
        install = self.exporter.install
        assert install
        assert isinstance(shape.problem, Gemm)
        call = common.preshuffled(shape.problem)
        move = self._moves.get(call.resized(1))
        if move and (row := serving_row(move.serving, install, call)):
            tier = Tier.EXACT if row.problem.size == call.size else Tier.PADDED
            return ShapeAnswer(shape, tier, row, "an export moves this layer to AITER")
        found = super().find(shape)
        if move and move.why_not and not found.remark:
            return replace(found, remark=f"AITER's rows are held back: {move.why_not}")
        return found

    @functools.cached_property
    def _moves(self) -> dict[Problem, Move]:
        assert self.exporter.install
        offers = offers_of(self.tables, AITER, [self.device])
        moves = decide_moves(self.tables, offers, self.exporter.install, Permissions())
        return {move.offered[0][0].problem.resized(1): move for move in moves}
