"""Chooses the candidates to time next. A strategy proposes batches until it returns an empty one.

The guided strategy is Bayesian optimisation. It corrects the cost model's estimates by the measured
times of this shape and of similar shapes, and proposes the candidates that are most likely to beat
the best time so far. It starts with each family's opening, a fixed first batch that consists mostly
of kernels that have won other shapes. `screening.Screening` times the batches.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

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


class _Proposal(NamedTuple):
    """A candidate with its expected improvement. An infinite gain means that it must be timed."""

    gain: float
    candidate: Candidate


class Strategy(Protocol):
    """Chooses the next batch from the times so far."""

    def propose(self, tried: Tried) -> list[Candidate]: ...


class Exhaustive:
    """Proposes every candidate."""

    def __init__(self, pools: Pools, settings: SearchSettings) -> None:
        self._batch_size = settings.exhaustive_batch
        self._unproposed = (entry.candidate for pool in pools.values() for entry in pool)

    def propose(self, tried: Tried) -> list[Candidate]:
        untried = (candidate for candidate in self._unproposed if candidate not in tried)
        return list(itertools.islice(untried, self._batch_size))


class Guided:
    """Proposes the candidates with the largest expected improvement, until that is small.

    A `Surrogate` is the model that predicts each candidate's time, with an uncertainty.

    Args:
        lessons: The times that were measured on other shapes.
        max_timed: The budget of timings for each family. The families share the total.
    """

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
        # Only the shapes with the same op, types and layouts (the same `kind`) are learnt from.
        similar = {p: timings for p, timings in lessons.items() if p.kind == problem.kind}
        self._from_other_shapes = {
            family: self._observations(family, similar) for family in self._pools
        }
        self._built_kernels: set[str] = set()
        for timings in similar.values():
            self._built_kernels.update(candidate.kernel for candidate in timings)

    def propose(self, tried: Tried) -> list[Candidate]:
        """Returns the next batch, which is empty once the budget or the expected gain runs out.

        Each family proposes the rest of its opening, or else its most promising candidates. The
        batch takes the best proposals of all families.
        """
        settings = self._settings
        times_us = [time_us for time_us in tried.values() if time_us]
        timings_left = self._max_timed * len(self._pools) - len(times_us)
        if timings_left <= 0 or len(tried) >= settings.max_tried:
            return []
        proposals: list[_Proposal] = []
        for family, pool in self._pools.items():
            from_this_shape = []
            for entry in pool:
                if time_us := tried.get(entry.candidate):
                    from_this_shape.append(Observation(self._problem, entry, time_us))
            observations = self._from_other_shapes[family] + from_this_shape
            surrogate = Surrogate(self._problem, pool, observations)
            opening = [entry.candidate for entry in pool[: self._max_timed] if entry.is_in_opening]
            untried_opening = [candidate for candidate in opening if candidate not in tried]
            if untried_opening:
                proposals += [_Proposal(np.inf, candidate) for candidate in untried_opening]
            elif from_this_shape:
                count = settings.later_batch
                proposals += self._most_promising(pool, surrogate, tried, min(times_us), count)
            else:
                # The family has no time on this shape yet, so its estimates cannot be compared with
                # another family's. Its first batch is therefore mandatory.
                count = min(settings.first_batch, self._max_timed)
                first_batch = self._most_promising(pool, surrogate, tried, None, count)
                proposals += [_Proposal(np.inf, proposal.candidate) for proposal in first_batch]
        proposals.sort(key=lambda proposal: -proposal.gain)
        mandatory = [proposal for proposal in proposals if proposal.gain == np.inf]
        # A batch grows to hold every mandatory candidate, but never exceeds the budget.
        wanted_size = max(settings.later_batch, len(mandatory))
        batch_size = min(wanted_size, timings_left)
        batch = proposals[:batch_size]
        return [candidate for gain, candidate in batch if gain >= settings.min_improvement]

    def _observations(self, family: Family[Any], lessons: Lessons) -> list[Observation]:
        """Returns the fastest times of the family's kernels on each of the other shapes."""
        observations = []
        for problem, timings in lessons.items():
            of_backend = [c for c in timings if c.backend == family.backend]
            of_family = [c for c in of_backend if family.owns(problem, c.kernel)]
            of_family.sort(key=timings.__getitem__)
            fastest = tuple(of_family[: self._settings.samples_per_shape])
            for entry in _with_features(family, problem, self._device, fastest):
                observations.append(Observation(problem, entry, timings[entry.candidate]))
        return observations

    def _most_promising(
        self,
        pool: list[Ranked],
        surrogate: Surrogate,
        tried: Tried,
        best_us: float | None,
        count: int,
    ) -> list[_Proposal]:
        """Returns up to `count` untried candidates, each with its expected improvement.

        Without `best_us`, the first pick is the candidate with the lowest expected time, and that
        time becomes the one to beat.
        """
        is_untried = np.array([entry.candidate not in tried for entry in pool])
        # A kernel that another shape has built is preferred, because it may need no compile.
        is_built = [entry.candidate.kernel in self._built_kernels for entry in pool]
        bonus = np.where(is_built, self._settings.built_bonus, 1)
        proposals: list[_Proposal] = []
        while len(proposals) < count and is_untried.any():
            if best_us is None:
                index = int(np.argmin(np.where(is_untried, surrogate.expected_us, np.inf)))
                gain, best_us = np.inf, float(surrogate.expected_us[index])
            else:
                gains = np.where(is_untried, surrogate.expected_improvement(best_us), -1)
                index = int(np.argmax(gains * bonus))
                gain = gains[index]
            proposals.append(_Proposal(float(gain), pool[index].candidate))
            is_untried[index] = False
            surrogate.assume_timed(index)  # so that the next pick is not a near copy of this one
        return proposals


@functools.lru_cache(maxsize=256)
def _with_features(
    family: Family[Any], problem: Problem, device: Device, candidates: tuple[Candidate, ...]
) -> list[Ranked]:
    """Returns the candidates with their estimates and features, which the surrogate compares.

    The result is cached, because many shapes learn from the same neighbour.
    """
    return family.describe(problem, device, candidates) if candidates else []
