"""Chooses the candidates to time next. A strategy proposes batches until it returns an empty one.

The guided strategy is Bayesian optimisation. It corrects the ranking by the times of this shape and
of its neighbours, and proposes the candidates that are most likely to beat the best so far.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked
from tuner.ops.problem import Problem
from tuner.search.history import Lessons
from tuner.search.settings import SearchSettings
from tuner.search.surrogate import Observation, Surrogate

Pools = Mapping[Family[Any], list[Ranked]]
"""The candidates of each family that a strategy chooses from, with the best estimate first."""
Tried = Mapping[Candidate, float | None]
"""Each candidate's time in microseconds, or None if it failed."""


class Strategy(Protocol):
    """Chooses the next batch from the times so far."""

    def propose(self, tried: Tried) -> list[Candidate]: ...


class Exhaustive:
    """Proposes every candidate."""

    def __init__(self, pools: Pools, settings: SearchSettings) -> None:
        self._batch = settings.exhaustive_batch
        self._left = (entry.candidate for pool in pools.values() for entry in pool)

    def propose(self, tried: Tried) -> list[Candidate]:
        return list(itertools.islice((c for c in self._left if c not in tried), self._batch))


class Guided:
    """Proposes the candidates with the largest expected improvement, until that is small."""

    def __init__(
        self,
        problem: Problem,
        device: Device,
        pools: Pools,
        lessons: Lessons,
        settings: SearchSettings,
        max_timed: int,
    ) -> None:
        self._problem, self._device = problem, device
        self._pools = {family: pool for family, pool in pools.items() if pool}
        self._settings, self._max_timed = settings, max_timed
        # `lessons` holds other shapes' times. Only shapes with the same types and layouts count.
        kin = {p: timings for p, timings in lessons.items() if p.kind == problem.kind}
        self._past = {family: self._observations(family, kin) for family in self._pools}
        self._built = {candidate.kernel for timings in kin.values() for candidate in timings}

    def propose(self, tried: Tried) -> list[Candidate]:
        settings = self._settings
        times = [time_us for time_us in tried.values() if time_us]
        room = self._max_timed * len(self._pools) - len(times)
        if room <= 0 or len(tried) >= settings.max_tried:
            return []
        # An offer is an expected improvement and a candidate. Infinity means that it must be timed.
        offers: list[tuple[float, Candidate]] = []
        for family, pool in self._pools.items():
            own = [Observation(self._problem, e, t) for e in pool if (t := tried.get(e.candidate))]
            surrogate = Surrogate(self._problem, pool, self._past[family] + own)
            opening = [entry.candidate for entry in pool[: self._max_timed] if entry.opens]
            if opening := [candidate for candidate in opening if candidate not in tried]:
                offers += [(np.inf, candidate) for candidate in opening]
            elif own:
                offers += self._offers(pool, surrogate, tried, min(times), settings.later_batch)
            else:
                # Until a family has been timed on this shape, its estimates cannot be compared with
                # another family's, so its first batch is always timed.
                count = min(settings.first_batch, self._max_timed)
                first = self._offers(pool, surrogate, tried, None, count)
                offers += [(np.inf, candidate) for _, candidate in first]
        offers.sort(key=lambda offer: -offer[0])
        size = max(settings.later_batch, sum(gain == np.inf for gain, _ in offers))
        best = offers[: min(size, room)]
        return [candidate for gain, candidate in best if gain >= settings.min_improvement]

    def _observations(self, family: Family[Any], lessons: Lessons) -> list[Observation]:
        """Returns the fastest times of the family's kernels on each of the other shapes."""
        observations = []
        for problem, timings in lessons.items():
            own = [c for c in timings if c.backend == family.backend]
            own = sorted(
                (c for c in own if family.owns(problem, c.kernel)), key=timings.__getitem__
            )
            fastest = tuple(own[: self._settings.samples_per_shape])
            for entry in _described(family, problem, self._device, fastest):
                observations.append(Observation(problem, entry, timings[entry.candidate]))
        return observations

    def _offers(
        self,
        pool: list[Ranked],
        surrogate: Surrogate,
        tried: Tried,
        best_us: float | None,
        count: int,
    ) -> list[tuple[float, Candidate]]:
        """Returns up to `count` untried candidates, each with its expected improvement."""
        is_open = np.array([entry.candidate not in tried for entry in pool])
        bonus = [
            self._settings.built_bonus if e.candidate.kernel in self._built else 1 for e in pool
        ]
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


@functools.lru_cache(maxsize=256)
def _described(
    family: Family[Any], problem: Problem, device: Device, candidates: tuple[Candidate, ...]
) -> list[Ranked]:
    """Caches `family.describe` for a nearby shape's candidates, which many shapes ask for."""
    return family.describe(problem, device, candidates) if candidates else []
