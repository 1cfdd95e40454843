"""Which candidates to time next. A strategy proposes batches until it returns an empty one.

The guided strategy is Bayesian optimisation: a Gaussian process on log(time / estimate) corrects
the ranking by the times of this shape and of its nearest neighbours.
"""

import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol

import numpy as np

from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked
from tuner.ops.problem import Problem

Pools = Mapping[Family[Any], list[Ranked]]
Tried = Mapping[Candidate, float | None]
"""Each candidate's time in microseconds, or None if it failed."""
Timings = Mapping[Candidate, float]

POOL = 300
FIRST_BATCH = 7
LATER_BATCH = 4
MAX_TIMED = 16
"""For each family in the race."""
MAX_TRIED = 60
MIN_IMPROVEMENT = 0.002
# A kernel that another shape has built is worth this many times its expected improvement. In
# replays, 30 saves a sixth to a third of the builds, but the worst shape ends 2% slower.
BUILT_BONUS = 1.5
EXHAUSTIVE_BATCH = 256
NEAREST_SHAPES = 8
SAMPLES_PER_SHAPE = 24

# How far a standard normal value is expected to lie past each of these deviations.
_DEVIATIONS = np.linspace(0, 7, 701)
_EXCESS = np.array([NormalDist().pdf(z) - z * NormalDist().cdf(-z) for z in _DEVIATIONS])


class Observation(NamedTuple):
    """A candidate's measured time for a shape."""

    problem: Problem
    entry: Ranked
    time_us: float


@dataclass(frozen=True)
class Prior:
    """The Gaussian process's kernel: deviations of log(time), and length scales in log2 of a size.

    They were chosen by replaying the recorded H100 sweeps.
    """

    level: float = 0.3
    """The model's error that all kernels of a shape share."""
    tile: float = 0.10
    tile_length_scale: float = 0.9
    kernel: float = 0.07
    """What the tile's other parameters add."""
    details_length_scale: float = 0.5
    """The share of those parameters that may differ before kernels stop being alike."""
    own: float = 0.025
    noise: float = 0.015
    shape_length_scale: float = 2.5
    shared: float = 0.75
    """How much of a kernel's error carries over to a shape next door."""


class Surrogate:
    """The posterior over the times of one family's candidates for a shape."""

    def __init__(
        self,
        problem: Problem,
        pool: Sequence[Ranked],
        observations: Sequence[Observation],
        prior: Prior = Prior(),
    ) -> None:
        self._prior = prior
        entries = [*pool, *(observation.entry for observation in observations)]
        self._tiles = np.array([entry.tile for entry in entries])
        # Details are only compared, and most entries share theirs.
        self._details = np.array([_codes(entry.details) for entry in entries])
        runs = itertools.groupby(observation.problem for observation in observations)
        shapes = [(problem, len(pool)), *((shape, len(list(run))) for shape, run in runs)]
        numbers = {shape: number for number, (shape, _) in enumerate(shapes)}
        places = [(numbers[shape], *np.log2(shape.sizes())) for shape, _ in shapes]
        self._places = np.repeat(places, [count for _, count in shapes], axis=0)
        self._log_estimates = np.log([entry.estimate_us for entry in entries])
        self._pool = len(pool)

        seen = np.arange(len(pool), len(entries))
        errors = np.log([o.time_us for o in observations]) - self._log_estimates[seen]
        # A kernel that spills badly says little about its neighbours.
        errors = np.minimum(errors, np.median(errors) + 0.5) if len(seen) else errors
        across = self._covariance(seen)
        lower = np.linalg.cholesky(across[:, seen] + prior.noise**2 * np.eye(len(seen)))
        self._basis = np.linalg.solve(lower, across)
        self._mean = self._log_estimates + np.linalg.solve(lower, errors) @ self._basis

    @property
    def expected_us(self) -> Any:
        return np.exp(self._mean[: self._pool])

    def expected_improvement(self, best_us: float) -> Any:
        """For each candidate, by how much timing it would lower the log of the best time."""
        p = self._prior
        total = p.level**2 + p.tile**2 + p.kernel**2 + p.own**2
        spread = np.sqrt(np.maximum(total - (self._basis**2).sum(0), 1e-8))[: self._pool]
        z = (math.log(best_us) - self._mean[: self._pool]) / spread
        return spread * (np.maximum(z, 0) + np.interp(np.abs(z), _DEVIATIONS, _EXCESS))

    def assume_timed(self, index: int) -> None:
        """As if it took the expected time: its twins then have little left to promise."""
        row = self._covariance(np.array([index]))[0] - self._basis[:, index] @ self._basis
        scale = math.sqrt(max(row[index], 0) + self._prior.noise**2)
        self._basis = np.vstack([self._basis, row / scale])

    def _covariance(self, rows: Any) -> Any:
        p = self._prior
        tile_distance = _squared_distances(self._tiles[rows], self._tiles)
        near_tile = np.exp(-tile_distance / (2 * p.tile_length_scale**2))
        differing = (self._details[rows, None] != self._details[None]).sum(2)
        near_details = np.exp(-differing / max(1, self._details.shape[1]) / p.details_length_scale)
        same_kernel = (tile_distance < 1e-6) & (differing == 0)
        same_shape = self._places[rows, :1] == self._places[:, 0]
        shape_distance = _squared_distances(self._places[rows, 1:], self._places[:, 1:])
        near_shape = p.shared * np.exp(-shape_distance / (2 * p.shape_length_scale**2))
        kernels = near_tile * (p.tile**2 + p.kernel**2 * near_details) + p.own**2 * same_kernel
        return (p.level**2 + kernels) * (near_shape + (1 - p.shared) * same_shape)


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

    def nearest(
        self, problem: Problem, count: int, max_distance: float = math.inf
    ) -> list[Problem]:
        """Nearest first."""
        if not (shapes := self._shapes.get(kind := problem.kind)):
            return []
        offsets = self._logs[kind] - np.log2(problem.sizes())
        squares = np.einsum("ij,ij->i", offsets, offsets)
        last = min(count, len(shapes)) - 1
        near = np.flatnonzero(squares <= min(np.partition(squares, last)[last], max_distance**2))
        return [shapes[at] for at in sorted(near.tolist(), key=squares.__getitem__)[:count]]


class TimingHistory:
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

    def note_built(self, kernels: Iterable[str]) -> None:
        self._built.update(kernels)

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


class Strategy(Protocol):
    """Chooses the next batch from the times so far."""

    def propose(self, tried: Tried) -> list[Candidate]: ...


class Exhaustive:
    """Proposes every candidate."""

    def __init__(self, pools: Pools) -> None:
        self._left = (entry.candidate for pool in pools.values() for entry in pool)

    def propose(self, tried: Tried) -> list[Candidate]:
        return list(itertools.islice((c for c in self._left if c not in tried), EXHAUSTIVE_BATCH))


class Guided:
    """Proposes the candidates with the largest expected improvement, until that is small."""

    def __init__(
        self, problem: Problem, pools: Pools, history: TimingHistory, max_timed: int = MAX_TIMED
    ) -> None:
        self._problem = problem
        self._pools = {family: pool for family, pool in pools.items() if pool}
        self._history = history
        self._max_timed = max_timed

    def propose(self, tried: Tried) -> list[Candidate]:
        times = [time_us for time_us in tried.values() if time_us]
        room = self._max_timed * len(self._pools) - len(times)
        if room <= 0 or len(tried) >= MAX_TRIED:
            return []
        offers: list[tuple[float, Candidate]] = []
        for family, pool in self._pools.items():
            own = [Observation(self._problem, e, t) for e in pool if (t := tried.get(e.candidate))]
            past = self._history.observations(self._problem, family)
            surrogate = Surrogate(self._problem, pool, past + own)
            opening = [entry.candidate for entry in pool[: self._max_timed] if entry.opens]
            if opening := [candidate for candidate in opening if candidate not in tried]:
                offers += [(np.inf, candidate) for candidate in opening]
            elif own:
                offers += self._offers(pool, surrogate, tried, min(times), LATER_BATCH)
            else:
                # Until a family has one time here, its estimates do not compare with another's.
                count = min(FIRST_BATCH, self._max_timed)
                best = (c for _, c in self._offers(pool, surrogate, tried, None, count))
                offers += [(np.inf, candidate) for candidate in best]
        offers.sort(key=lambda offer: -offer[0])
        size = max(LATER_BATCH, sum(gain == np.inf for gain, _ in offers))
        batch = [
            candidate for gain, candidate in offers[: min(size, room)] if gain >= MIN_IMPROVEMENT
        ]
        self._history.note_built(candidate.kernel for candidate in batch)
        return batch

    def _offers(
        self,
        pool: list[Ranked],
        surrogate: Surrogate,
        tried: Tried,
        best_us: float | None,
        count: int,
    ) -> list[tuple[float, Candidate]]:
        is_open = np.array([entry.candidate not in tried for entry in pool])
        bonus = [BUILT_BONUS if self._history.is_built(e.candidate) else 1 for e in pool]
        offers: list[tuple[float, Candidate]] = []
        while len(offers) < count and is_open.any():
            if best_us is None:
                index = int(np.argmin(np.where(is_open, surrogate.expected_us, np.inf)))
                gain, best_us = np.inf, float(surrogate.expected_us[index])
            else:
                gains = np.where(is_open, surrogate.expected_improvement(best_us), -1)
                index = int(np.argmax(gains * bonus))
                gain = gains[index]
            offers.append((float(gain), pool[index].candidate))
            is_open[index] = False
            surrogate.assume_timed(index)
        return offers


@functools.lru_cache(maxsize=2**16)
def _codes(details: tuple[object, ...]) -> tuple[int, ...]:
    return tuple(map(hash, details))


def _squared_distances(some: Any, others: Any) -> Any:
    return (some**2).sum(1)[:, None] + (others**2).sum(1) - 2 * some @ others.T
