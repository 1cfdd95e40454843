"""Which candidates to time next. A strategy proposes batches until it returns an empty one."""

import itertools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked
from tuner.ops.problem import Problem
from tuner.search.experience import Experience
from tuner.search.surrogate import Observation, Surrogate

Pools = Mapping[Family[Any], list[Ranked]]
Tried = Mapping[Candidate, float | None]
"""Each candidate's time in microseconds, or None if it failed."""

POOL = 300
FIRST_BATCH = 7
LATER_BATCH = 4
MAX_TIMED = 16
"""For each family in the race."""
MAX_TRIED = 60
MIN_GAIN = 0.002
# A kernel that another shape has built is worth this many times its expected gain. In replays, 30
# saves a sixth to a third of the builds, but the worst shape ends 2% further from its best.
BUILT_BONUS = 1.5
EXHAUSTIVE_BATCH = 256


class Strategy(Protocol):
    def propose(self, tried: Tried) -> list[Candidate]: ...


class Exhaustive:
    def __init__(self, pools: Pools) -> None:
        self._left = (entry.candidate for pool in pools.values() for entry in pool)

    def propose(self, tried: Tried) -> list[Candidate]:
        return list(itertools.islice((c for c in self._left if c not in tried), EXHAUSTIVE_BATCH))


class Guided:
    """Times what promises the largest gain over the best so far, until little is promised."""

    def __init__(
        self, problem: Problem, pools: Pools, experience: Experience, max_timed: int = MAX_TIMED
    ) -> None:
        self._problem = problem
        self._pools = {family: pool for family, pool in pools.items() if pool}
        self._experience = experience
        self._most_timed = max_timed

    def propose(self, tried: Tried) -> list[Candidate]:
        times = [time_us for time_us in tried.values() if time_us]
        room = self._most_timed * len(self._pools) - len(times)
        if room <= 0 or len(tried) >= MAX_TRIED:
            return []
        offers: list[tuple[float, Candidate]] = []
        for family, pool in self._pools.items():
            own = [Observation(self._problem, e, t) for e in pool if (t := tried.get(e.candidate))]
            past = self._experience.observations(self._problem, family)
            belief = Surrogate(self._problem, pool, past + own)
            if own:
                offers += self._offers(pool, belief, tried, min(times), LATER_BATCH)
            else:
                # Until a family has one time here, its estimates do not compare with another's.
                count = min(FIRST_BATCH, self._most_timed)
                opening = self._offers(pool, belief, tried, None, count)
                offers += [(np.inf, candidate) for _, candidate in opening]
        offers.sort(key=lambda offer: -offer[0])
        size = max(LATER_BATCH, sum(gain == np.inf for gain, _ in offers))
        batch = [candidate for gain, candidate in offers[: min(size, room)] if gain >= MIN_GAIN]
        self._experience.note_built(batch)
        return batch

    def _offers(
        self, pool: list[Ranked], belief: Surrogate, tried: Tried, best_us: float | None, count: int
    ) -> list[tuple[float, Candidate]]:
        is_open = np.array([entry.candidate not in tried for entry in pool])
        bonus = [BUILT_BONUS if self._experience.is_built(e.candidate) else 1 for e in pool]
        offers: list[tuple[float, Candidate]] = []
        while len(offers) < count and is_open.any():
            if best_us is None:
                index = int(np.argmin(np.where(is_open, belief.expected_us, np.inf)))
                gain, best_us = np.inf, float(belief.expected_us[index])
            else:
                gains = np.where(is_open, belief.expected_gain(best_us), -1)
                index = int(np.argmax(gains * bonus))
                gain = gains[index]
            offers.append((float(gain), pool[index].candidate))
            is_open[index] = False
            belief.assume_timed(index)
        return offers
